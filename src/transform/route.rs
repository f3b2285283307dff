//! Reads the value by which a record is routed, and finds the tables that are to be made on demand.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};

use crate::change::time::Unit;
use crate::change::{ChangeBatch, Column, ColumnType, Event, Offsets, RecordFormat, cast};
use crate::config::{Routing, TableName};
use crate::error::{Error, Result};

/// Those of the table of routes: a table's name, the topic that first had a row for it, and its `RouteStart`.
pub const ROUTE_COLUMNS: [&str; 4] = ["table", "topic", "start", "earliest"];

/// Where a table that is made on demand begins.
#[derive(Clone, Debug, Default)]
pub struct RouteStart {
    /// None of its rows lies before these offsets.
    pub start: Offsets,
    /// Nor does a change that undoes one, such as a truncate that was read before an older row of another partition.
    pub earliest: Offsets,
}

/// A field's values as text. Flattened columns have dots in their own names.
pub fn values_of(batch: &ChangeBatch, field: &str) -> Result<StringArray> {
    let nested = || {
        let mut steps = field.split('.');
        let column = &batch.arrays[batch.place_of(steps.next()?)?];
        steps.try_fold(column, |array, step| array.as_struct_opt()?.column_by_name(step))
    };
    match batch.place_of(field).map(|at| &batch.arrays[at]).or_else(nested) {
        Some(values) => Ok(cast(values, &ColumnType::String, Unit::Micros)?.as_string().clone()),
        None => Ok(StringArray::new_null(batch.events.len())),
    }
}

#[derive(Clone)]
pub struct RouteFinder {
    pub routing: Routing,
    /// The tables that are listed already.
    pub known: BTreeSet<TableName>,
    /// The tables that ask for topics themselves.
    pub reserved: BTreeSet<TableName>,
    /// Whether records that name no table go to the dead letters.
    pub skips_bad_records: bool,
}

#[derive(Default)]
pub struct FoundRoutes {
    /// Each new table, with its first event and that record's format.
    tables: Vec<(TableName, Event, RecordFormat)>,
    pub bad_records: Vec<(Event, String)>,
}

impl RouteFinder {
    /// An error comes with the index of its row. What came before that is noted.
    pub fn find(&mut self, batch: &ChangeBatch, found: &mut FoundRoutes) -> Result<(), (usize, Error)> {
        let field = &self.routing.field;
        let (values, mut seen) = (values_of(batch, field).map_err(|error| (0, error))?, BTreeMap::new());
        // An update that leaves the value out has not changed it.
        let may_name = |event: &Event| event.op.writes_row() && !event.unavailable().contains(field);
        for (row, (event, value)) in batch.events.iter().zip(&values).enumerate().filter(|(_, (own, _))| may_name(own))
        {
            let name = seen.entry(value).or_insert_with(|| match value {
                Some(value) => {
                    self.routing.template.name_for(value).and_then(|name| match self.reserved.contains(&name) {
                        true => Err(format!("{name} is fed by topics of its own")),
                        false => Ok(name),
                    })
                }
                None => Err("it is null or missing".into()),
            });
            match name {
                Ok(name) if self.known.contains(name) => {}
                Ok(_) if self.known.len() >= self.routing.max_tables => {
                    let cause =
                        format!("its {field:?} needs a new table, past the limit of {}", self.routing.max_tables);
                    return Err((row, Error::stop(format!("{cause}; raise `routing.max_tables`"))));
                }
                Ok(name) => {
                    self.known.insert(name.clone());
                    found.tables.push((name.clone(), event.clone(), batch.record_format));
                }
                Err(problem) if self.skips_bad_records => {
                    found.bad_records.push((event.clone(), format!("its {field:?} names no table: {problem}")));
                }
                Err(problem) => {
                    let remedy =
                        "With errors.tolerance = \"all\" such records go to the dead letters, and routing goes on";
                    return Err((row, Error::stop(format!("its {field:?} names no table: {problem}. {remedy}"))));
                }
            }
        }
        Ok(())
    }
}

impl FoundRoutes {
    /// The new rows of the table of routes. The search began at the offsets `origin`, and had reached `start`.
    pub fn rows(&self, origin: &str, start: &str) -> Option<ChangeBatch> {
        let texts = |text: &dyn Fn(&(TableName, Event, RecordFormat)) -> String| {
            Arc::new(StringArray::from_iter_values(self.tables.iter().map(text))) as ArrayRef
        };
        (!self.tables.is_empty()).then(|| ChangeBatch {
            columns: ROUTE_COLUMNS.map(|name| Column::new(name, ColumnType::String)).into(),
            arrays: vec![
                texts(&|own| own.0.to_string()),
                texts(&|own| own.1.at.topic.to_string()),
                texts(&|_| start.into()),
                texts(&|own| if own.2 == RecordFormat::Plain { start } else { origin }.into()),
            ],
            events: self.tables.iter().map(|(_, event, _)| Event { unavailable: None, ..event.clone() }).collect(),
            key: Vec::new(),
            record_format: RecordFormat::Plain,
        })
    }
}
