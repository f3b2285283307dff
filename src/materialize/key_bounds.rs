//! Which data files can hold a cut's keys, by the bounds in their manifest entries. Pure.

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Int64Type};

use super::index::Identity;
use crate::change::{ColumnType, Op};
use crate::changelog::Window;
use crate::error::Result;
use crate::table::Entry;

/// Takes out the files whose bounds show that they have no key of the window's events.
///
/// Only whole numbers and text count, since writers have disagreed on the order of other types, such as UUIDs.
pub fn retain_candidates<T>(files: &mut Vec<(T, &Entry)>, window: &Window, identity: &Identity) -> Result<()> {
    files.retain(|_| !window.events.is_empty());
    for (column, place) in identity.columns.iter().zip(&identity.places).filter(|_| identity.is_key) {
        let is_ordered = matches!(column.kind, ColumnType::Int | ColumnType::Long | ColumnType::String);
        let Some(id) = column.id.filter(|_| is_ordered && !files.is_empty()) else { continue };
        let keyed = (0..window.events.len()).filter(|at| window.events[*at].op != Op::Truncate);
        let values = window.gather(*place, keyed)?;
        // Bounds say nothing of nulls.
        if values.null_count() > 0 {
            continue;
        }
        if let Some(texts) = values.as_string_opt::<i32>() {
            retain_within(files, texts.iter().flatten().collect(), |file| file.text_bounds(id));
        } else {
            let numbers = arrow::compute::cast(&values, &DataType::Int64)?;
            retain_within(files, numbers.as_primitive::<Int64Type>().values().to_vec(), |file| file.integer_bounds(id));
        }
    }
    Ok(())
}

fn retain_within<'a, T, V: Ord>(
    files: &mut Vec<(T, &'a Entry)>,
    mut values: Vec<V>,
    bounds: impl Fn(&'a Entry) -> Option<(V, V)>,
) {
    values.sort_unstable();
    files.retain(|(_, file)| {
        bounds(file).filter(|(lower, upper)| lower <= upper).is_none_or(|(lower, upper)| {
            values.get(values.partition_point(|value| *value < lower)).is_some_and(|value| *value <= upper)
        })
    });
}
