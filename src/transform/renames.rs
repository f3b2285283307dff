//! Notices that the source may have renamed a masked column, which would then be stored in the clear.

use std::collections::BTreeSet;

use arrow::array::{Array, ArrayRef};

use super::evaluate::AtRow;
use super::lacking::is_not_a_column;
use super::step::{Rows, Step};
use crate::change::{Column, Event, Op, RecordFormat, TypeSource};
use crate::config::TableSettings;
use crate::error::Error;

fn has_value(array: &ArrayRef, row: usize) -> bool {
    array.logical_nulls().is_none_or(|nulls| nulls.is_valid(row))
}

/// Without a schema, a batch that was cut short keeps the columns of the rows that it lost. A table with a key can do
/// without those that only its deletes have, too.
fn unused_columns(Step { batch, rows, .. }: &Step<'_>, known: &BTreeSet<String>) -> Vec<String> {
    let is_unused = |(column, array): &(&Column, &ArrayRef)| {
        !known.contains(&column.name)
            && column.type_source == TypeSource::Inferred
            && (*rows == Rows::ByKey && !batch.key.contains(&column.name) || array.logical_null_count() == array.len())
            && (batch.events.iter()).all(|event| !event.op.writes_row() || is_not_a_column(batch, event, &column.name))
    };
    let unused = batch.columns.iter().zip(&batch.arrays).filter(is_unused);
    unused.map(|(column, _)| column.name.clone()).collect()
}

/// `known` are the table's columns.
pub fn check_renames(settings: &TableSettings, step: &mut Step<'_>, known: &BTreeSet<String>) -> Result<(), AtRow> {
    let (shaping, exclude) = (&settings.shaping, &settings.exclude);
    if !shaping.masks.keys().any(|name| known.contains(name) || step.batch.place_of(name).is_some()) {
        return Ok(());
    }
    // The rows before a refused one must not make its new column known.
    for name in unused_columns(step, known) {
        step.remove_column(&name);
    }
    let batch = &step.batch;
    let is_new = |column: &&Column| {
        !known.contains(&column.name) && !exclude.hides(&column.name) && !shaping.unmasked.contains(&column.name)
    };
    let Some(new) = batch.columns.iter().find(is_new).filter(|_| batch.record_format != RecordFormat::Unknown) else {
        return Ok(());
    };
    let has_schema = batch.columns.iter().all(|column| column.type_source != TypeSource::Inferred);
    for name in shaping.masks.keys().filter(|name| known.contains(*name) && !shaping.computed.contains_key(*name)) {
        let has_value = |name: &str, row| batch.place_of(name).is_some_and(|at| has_value(&batch.arrays[at], row));
        let is_gone = |(row, event): (usize, &Event)| match event.op {
            _ if has_schema && batch.place_of(name).is_none() => true,
            Op::Delete if step.rows == Rows::ByKey => false,
            Op::Delete => {
                let is_absent = batch.place_of(name).is_none() || event.unavailable().contains(name);
                has_value(&new.name, row) && (is_absent || is_not_a_column(batch, event, name))
            }
            op => op.writes_row() && is_not_a_column(batch, event, name),
        };
        if let Some(row) = batch.events.iter().enumerate().position(is_gone) {
            let cause = format!(
                "the masked column {name:?} is gone, and {0:?} may be its new name. If it is, set renamed = {{ {name:?} = \
                     {0:?} }}; if not, give {0:?} a mask, which may be \"none\"",
                new.name
            );
            return Err((row, Error::stop(cause)));
        }
    }
    Ok(())
}
