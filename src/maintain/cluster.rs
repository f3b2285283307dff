//! The order in which compaction writes rows: `sort_by` or `zorder_by`. Pure.

use arrow::array::{ArrayRef, UInt32Array};
use arrow::row::{RowConverter, Rows, SortField};

use crate::change::Column;
use crate::config::TableSettings;
use crate::error::Result;
use crate::table::partition::no_such_column;

fn comparable(arrays: &[ArrayRef]) -> Result<Rows> {
    Ok(RowConverter::new(arrays.iter().map(|array| SortField::new(array.data_type().clone())).collect())?
        .convert_columns(arrays)?)
}

fn sorted(rows: usize, compare: impl Fn(usize, usize) -> std::cmp::Ordering) -> Vec<u32> {
    let mut order: Vec<u32> = (0..rows as u32).collect();
    order.sort_by(|a, b| compare(*a as usize, *b as usize));
    order
}

/// Each value's rank as a fraction of 2³², so that columns of any type and range weigh the same.
fn fractions(array: &ArrayRef) -> Result<Vec<u32>> {
    let (values, mut fractions, mut rank) = (comparable(std::slice::from_ref(array))?, vec![0; array.len()], 0_u64);
    for equal in sorted(array.len(), |a, b| values.row(a).cmp(&values.row(b)))
        .chunk_by(|a, b| values.row(*a as usize) == values.row(*b as usize))
    {
        for row in equal.iter() {
            fractions[*row as usize] = ((rank << 32) / array.len() as u64) as u32;
        }
        rank += equal.len() as u64;
    }
    Ok(fractions)
}

/// None where the settings ask for no order.
pub fn row_order(settings: &TableSettings, columns: &[Column], arrays: &[ArrayRef]) -> Result<Option<UInt32Array>> {
    let pick = |setting: &str, names: &[String]| {
        let place = |name: &String| {
            columns
                .iter()
                .position(|column| column.name == *name)
                .ok_or_else(|| no_such_column(setting, name, columns.iter().map(|column| column.name.as_str())))
        };
        names.iter().map(|name| Ok(arrays[place(name)?].clone())).collect::<Result<Vec<_>>>()
    };
    let rows = arrays[0].len();
    if !settings.sort_by.is_empty() {
        let values = comparable(&pick("sort_by", &settings.sort_by)?)?;
        return Ok(Some(sorted(rows, |a, b| values.row(a).cmp(&values.row(b))).into()));
    }
    let axes: Vec<Vec<u32>> = pick("zorder_by", &settings.zorder_by)?.iter().map(fractions).collect::<Result<_>>()?;
    let bits = || (0..32).rev().flat_map(|bit| axes.iter().map(move |axis| (axis, bit))).take(64);
    let curve: Vec<u64> =
        (0..rows).map(|row| bits().fold(0, |code, (axis, bit)| code << 1 | u64::from(axis[row] >> bit & 1))).collect();
    Ok((!axes.is_empty()).then(|| sorted(rows, |a, b| curve[a].cmp(&curve[b])).into()))
}
