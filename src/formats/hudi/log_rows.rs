//! A slice's log records, merged by key in memory, and then with its base file's rows. Pure.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use arrow::compute::{cast, interleave};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};

use super::merge::{Ordering, OrderingValue, Place, Record, merge};
use super::properties::{Properties, unsupported};
use super::schema::RECORD_KEY;
use crate::change::time::Unit;
use crate::change::{Column, ColumnType, render};
use crate::error::{Error, Result};

const BATCH_ROWS: usize = 8192;
/// Stands for the batch of the base file that is being merged.
const BASE: usize = usize::MAX;

/// An array for each column, or none where a partial update lacks it.
pub type Batch = Vec<Option<ArrayRef>>;

pub struct LogRows {
    /// Those that the caller wants, and after them those that merging needs.
    pub columns: Vec<Column>,
    wanted: usize,
    key: Vec<usize>,
    /// Whether a key's text is sure to be the one that a delete block has for it.
    has_plain_keys: bool,
    ordering: Vec<usize>,
    orders_only_logs: bool,
    /// A column, and the value with which it makes a record a delete.
    delete_markers: Vec<(usize, String)>,
    batches: Vec<Batch>,
    /// None once a row of the base file has taken it.
    records: HashMap<String, Option<Record>>,
}

fn ordering_values(array: &ArrayRef, column: &Column) -> Result<Vec<OrderingValue>> {
    fn all<T>(values: impl IntoIterator<Item = Option<T>>, of: impl Fn(T) -> OrderingValue) -> Vec<OrderingValue> {
        values.into_iter().map(|value| value.map_or(OrderingValue::Null, &of)).collect()
    }
    Ok(match &column.kind {
        ColumnType::String => all(array.as_string::<i32>(), |text| OrderingValue::Text(text.to_owned())),
        ColumnType::Decimal { .. } => all(array.as_primitive::<Decimal128Type>(), OrderingValue::Scaled),
        ColumnType::Float | ColumnType::Double => {
            all(cast(array, &DataType::Float64)?.as_primitive::<Float64Type>(), OrderingValue::Float)
        }
        kind if kind.is_nested() || matches!(kind, ColumnType::Binary | ColumnType::Fixed(_)) => {
            return Err(unsupported(format!("log files that are ordered by a column of type {kind}")));
        }
        _ => all(cast(array, &DataType::Int64)?.as_primitive::<Int64Type>(), |value| match column.unit {
            Some(Unit::Millis) => OrderingValue::Scaled(value.into()),
            _ => OrderingValue::Integer(value),
        }),
    })
}

impl LogRows {
    pub fn new(properties: &Properties, all: &[Column], wanted: &[Column]) -> Result<Self> {
        let mut columns = wanted.to_vec();
        let mut add = |column: Column| {
            columns.push(column);
            columns.len() - 1
        };
        let named = |name: &str| {
            let column = all.iter().find(|own| own.name == name).cloned();
            column.ok_or_else(|| {
                unsupported(format!("log files that are merged by {name}, which is no top-level column"))
            })
        };
        let key = if properties.has_meta_columns() { vec![RECORD_KEY] } else { properties.key_fields() };
        let mut places =
            |names: Vec<&str>| names.into_iter().map(|name| named(name).map(&mut add)).collect::<Result<Vec<_>>>();
        let (key, ordering) = (places(key)?, places(properties.ordering_fields()?)?);
        if key.is_empty() {
            return Err(unsupported("log files without a record key"));
        }
        let markers = [("_hoodie_is_deleted", "true"), ("_hoodie_operation", "D"), ("_hoodie_operation", "-U")];
        let marker = |(name, value): (&str, &str)| {
            (add(named(name).unwrap_or(Column::new(name, ColumnType::String))), value.to_owned())
        };
        let delete_markers = markers.into_iter().chain(properties.delete_marker()).map(marker).collect();
        let (batches, records) = Default::default();
        let is_plain =
            |at: &usize| matches!(columns[*at].kind, ColumnType::String | ColumnType::Int | ColumnType::Long);
        // Versions of the complex generator differ in whether they name a single field.
        let has_plain_keys = properties.has_meta_columns()
            || (key.iter().all(is_plain) && (key.len() > 1 || !properties.key_generator().starts_with("complex")));
        let orders_only_logs = properties.orders_only_logs();
        Ok(Self {
            columns,
            wanted: wanted.len(),
            key,
            has_plain_keys,
            ordering,
            orders_only_logs,
            delete_markers,
            batches,
            records,
        })
    }

    fn text(&self, batch: &Batch, column: usize, row: usize) -> Option<String> {
        render::text(batch[column].as_ref()?, &self.columns[column].kind, row)
    }

    fn key_of(&self, batch: &Batch, row: usize) -> Result<String> {
        let part = |at: &usize| match self.text(batch, *at, row) {
            Some(text) if self.key.len() == 1 => Ok(text),
            None if self.key.len() == 1 => Err(Error::stop("a record has no key")),
            text => {
                let text = text.as_deref().map_or("__null__", |own| if own.is_empty() { "__empty__" } else { own });
                Ok(format!("{}:{text}", self.columns[*at].name))
            }
        };
        Ok(self.key.iter().map(part).collect::<Result<Vec<_>>>()?.join(","))
    }

    /// The values of each ordering field.
    fn orderings(&self, batch: &Batch) -> Result<Vec<Vec<OrderingValue>>> {
        let values = |at: &usize| match &batch[*at] {
            Some(array) => ordering_values(array, &self.columns[*at]),
            None => Err(unsupported("a partial update without its ordering field")),
        };
        self.ordering.iter().map(values).collect()
    }

    fn add(&mut self, key: String, newer: Record) -> Result<()> {
        let record = self.records.entry(key).or_default();
        *record = Some(match record.take() {
            Some(older) => merge(older, newer)?,
            None => newer,
        });
        Ok(())
    }

    pub fn add_deletes(&mut self, deletes: Vec<(String, Option<Ordering>)>) -> Result<()> {
        if !self.has_plain_keys {
            return Err(unsupported("deletes by this kind of key without the meta columns; compact the table"));
        }
        deletes.into_iter().try_for_each(|(key, ordering)| self.delete(key, ordering))
    }

    fn delete(&mut self, key: String, ordering: Option<Ordering>) -> Result<()> {
        self.add(key, Record::Delete(ordering.filter(|_| !self.ordering.is_empty())))
    }

    pub fn add_rows(&mut self, batch: Batch, rows: usize, is_partial: bool) -> Result<()> {
        let orderings = self.orderings(&batch)?;
        for row in 0..rows {
            let (key, ordering) = (self.key_of(&batch, row)?, orderings.iter().map(|own| own[row].clone()).collect());
            if self.delete_markers.iter().any(|(at, value)| self.text(&batch, *at, row).as_ref() == Some(value)) {
                self.delete(key, Some(ordering))?;
            } else {
                self.add(key, Record::Row { places: vec![(self.batches.len(), row)], is_partial, ordering })?;
            }
        }
        self.batches.push(batch);
        Ok(())
    }

    fn gather(&self, base: &Batch, rows: &[Vec<Place>]) -> Result<Vec<ArrayRef>> {
        let column = |at: usize| {
            let null = new_null_array(&self.columns[at].kind.arrow_type(), 1);
            let batches = || self.batches.iter().chain([base]).map(|batch| batch.get(at).and_then(Option::as_ref));
            let arrays: Vec<&dyn Array> = batches().map(|own| &**own.unwrap_or(&null)).chain([&*null]).collect();
            let has_column: Vec<bool> = batches().map(|own| own.is_some()).collect();
            let first = |places: &Vec<Place>| {
                let mut places = places.iter().map(|(batch, row)| (*batch.min(&self.batches.len()), *row));
                places.find(|(batch, _)| has_column[*batch]).unwrap_or((arrays.len() - 1, 0))
            };
            Ok(interleave(&arrays, &rows.iter().map(first).collect::<Vec<_>>())?)
        };
        (0..self.wanted).map(column).collect()
    }

    /// The wanted columns of these rows of the base file, after their log records.
    pub fn merge_base(&mut self, arrays: Vec<ArrayRef>) -> Result<Vec<ArrayRef>> {
        let (count, base): (usize, Batch) = (arrays[0].len(), arrays.into_iter().map(Some).collect());
        let (orderings, mut rows) = (self.orderings(&base)?, Vec::with_capacity(count));
        for row in 0..count {
            let (key, places) = (self.key_of(&base, row)?, vec![(BASE, row)]);
            let Some(logged) = self.records.get_mut(&key) else {
                rows.push(places);
                continue;
            };
            let newer = logged
                .take()
                .ok_or_else(|| unsupported("a log record whose key has several rows; compact the table"))?;
            let value =
                |own: &Vec<_>| if self.orders_only_logs { OrderingValue::Null } else { Clone::clone(&own[row]) };
            let ordering = orderings.iter().map(value).collect();
            if let Record::Row { places, .. } = merge(Record::Row { places, is_partial: false, ordering }, newer)? {
                rows.push(places);
            }
        }
        self.gather(&base, &rows)
    }

    /// The rows whose keys the base file lacks.
    pub fn into_new_rows(mut self) -> impl Iterator<Item = Result<Vec<ArrayRef>>> + Send {
        let records = std::mem::take(&mut self.records).into_values().flatten();
        let mut rows: Vec<_> =
            records.filter_map(|own| if let Record::Row { places, .. } = own { Some(places) } else { None }).collect();
        rows.sort_unstable();
        let firsts = (0..rows.len()).step_by(BATCH_ROWS);
        firsts.map(move |first| self.gather(&Batch::new(), &rows[first..rows.len().min(first + BATCH_ROWS)]))
    }
}
