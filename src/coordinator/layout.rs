//! Applies a table's `layout` and `routing` settings to batches: its key, its route and its fixed columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};

use crate::change::time::Unit;
use crate::change::{ChangeBatch, Column, ColumnType, Flag, Op, RecordFormat, cast};
use crate::config::{Mode, Routing, TableSettings};
use crate::error::{Error, Result};
use crate::table::Table;
use crate::table::evolve::without_ids;
use crate::table::profile::{CREATED, identifier_names};

const REMEDY: &str = "if the whole topic belongs in one table, list it in that table's `topics`; to route its \
                      records one by one, set an empty `routing.value`";

/// A sink upserts by the table's identifier fields, whatever the Kafka key is.
pub fn with_table_key(settings: Arc<TableSettings>, main: Option<&Table>) -> Arc<TableSettings> {
    let applies = settings.layout.is_some() && settings.mode == Some(Mode::Upsert) && settings.key.is_none();
    let adopted = main.filter(|main| !main.metadata().properties().contains_key(CREATED));
    match adopted.map(|main| identifier_names(main.metadata())).filter(|key| applies && !key.is_empty()) {
        Some(key) => Arc::new(TableSettings { key: Some(key), ..TableSettings::clone(&settings) }),
        None => settings,
    }
}

fn column_at<'a>(batch: &'a ChangeBatch, path: &str) -> Option<&'a ArrayRef> {
    // Flattened columns have dots in their own names.
    if let Some(at) = batch.place_of(path) {
        return batch.arrays.get(at);
    }
    let mut steps = path.split('.');
    let first = steps.next()?;
    let top = batch.arrays.get(batch.columns.iter().position(|column| column.name == first)?)?;
    steps.try_fold(top, |array, step| array.as_struct_opt()?.column_by_name(step))
}

/// The table was picked by the topic's name, which is right only if every record agrees.
pub fn check_route(routing: &Routing, settings: &TableSettings, batch: &ChangeBatch) -> Result<()> {
    let Some(topic) = batch.events.first().map(|event| &*event.at.topic) else { return Ok(()) };
    let is_routed = batch.record_format != RecordFormat::Unknown && !settings.asks_for(topic);
    let Some(expected) = routing.value_for(topic).filter(|_| is_routed) else { return Ok(()) };
    routing.tables_for(topic).map_err(|problem| Error::bad_setting(format!("topic {topic}: {problem}; {REMEDY}")))?;
    let field = &routing.field;
    let values = column_at(batch, field).and_then(|array| array.as_string_opt::<i32>());
    let mut values = values.into_iter().flatten();
    for event in &batch.events {
        let value = values.next().flatten();
        if event.op != Op::Truncate && !event.has(Flag::LeftOut) && value != Some(expected.as_str()) {
            let found = if value.is_some() { "different" } else { "missing" };
            return Err(Error::bad_setting(format!(
                "{} offset {}: its {field} is {found}, where the topic's name implies {expected:?}; {REMEDY}",
                event.at, event.offset
            )));
        }
    }
    Ok(())
}

/// `incoming` without the fields that `own` lacks, whose paths go to `dropped`.
fn shared_part(incoming: &ColumnType, own: &ColumnType, path: &str, dropped: &mut Vec<String>) -> ColumnType {
    match (incoming, own) {
        (ColumnType::List(incoming), ColumnType::List(own)) => {
            ColumnType::List(Box::new(shared_part(incoming, own, path, dropped)))
        }
        (ColumnType::Map(key, incoming), ColumnType::Map(_, own)) => {
            ColumnType::Map(key.clone(), Box::new(shared_part(incoming, own, path, dropped)))
        }
        (ColumnType::Struct(incoming), ColumnType::Struct(own)) => {
            let mut fields = Vec::new();
            for field in incoming {
                let path = format!("{path}.{}", field.name);
                match own.iter().find(|known| known.name == field.name) {
                    Some(known) => fields
                        .push(Column { kind: shared_part(&field.kind, &known.kind, &path, dropped), ..field.clone() }),
                    None => dropped.push(path),
                }
            }
            ColumnType::Struct(if fields.is_empty() { own.iter().map(without_ids).collect() } else { fields })
        }
        _ => incoming.clone(),
    }
}

/// Leaves out the columns and fields that the table lacks, and returns their paths.
pub fn keep_known_columns(batch: &mut ChangeBatch, table: &[Column]) -> Result<Vec<String>> {
    let mut dropped = Vec::new();
    for (column, array) in std::mem::take(&mut batch.columns).into_iter().zip(std::mem::take(&mut batch.arrays)) {
        let Some(own) = table.iter().find(|own| own.name == column.name) else {
            dropped.push(column.name);
            continue;
        };
        let kind = shared_part(&column.kind, &own.kind, &column.name, &mut dropped);
        batch.arrays.push(cast(&array, &kind, Unit::Micros)?);
        batch.columns.push(Column { kind, ..column });
    }
    Ok(dropped)
}
