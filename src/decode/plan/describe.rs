//! The source schema that a plan's events carry.

use std::sync::Arc;

use super::{Layout, Plan};
use crate::change::{ColumnType, RecordFormat, SourceColumn, SourceSchema, UnchangedValue};
use crate::decode::options::Options;
use crate::decode::outline::is_added_by_flattening;
use crate::decode::{cell, source_column};

impl Plan {
    fn is_source_column(&self, field: &str) -> bool {
        self.record_format != RecordFormat::Flattened || !is_added_by_flattening(field)
    }

    fn name_of(&self, (field, column): &(String, Option<usize>), options: &Options) -> String {
        column.map_or(options.column_name(field), |at| &self.columns[at].name).to_owned()
    }

    pub(super) fn describe_columns(&mut self, layout: &Layout<'_>, options: &Options) {
        for (route, (field, shape)) in self.row.fields.iter().zip(layout.row.map_or(&[][..], |row| row.fields())) {
            if !self.is_source_column(field) {
                continue;
            }
            let (name, builder) = (self.name_of(route, options), route.1.map(|at| &self.builders[at]));
            let declared = layout.declared.and_then(|declared| declared.get(field));
            let value =
                cell::value_of(shape, layout.connector).filter(|_| route.1.is_some_and(|at| self.cells.contains(&at)));
            let mut column =
                source_column::describe(&name, value.unwrap_or(shape), declared, builder, layout.connector);
            if value.is_some() {
                column.unchanged = UnchangedValue::UnsetCell;
            }
            self.silent_nulls.extend(route.1.filter(|_| column.unchanged == UnchangedValue::Null));
            self.declared.push(column);
        }
    }

    /// Without a schema, only its values show that a column is an array with no placeholder.
    pub(super) fn find_silent_nulls(&mut self) {
        if self.row.open && self.connector == "postgresql" {
            let has_no_placeholder = |at: &usize| matches!(&self.columns[*at].kind, ColumnType::List(element) if source_column::has_no_placeholder_as(element));
            self.silent_nulls = (0..self.columns.len()).filter(has_no_placeholder).collect();
            self.schemas.1 = None;
        }
    }

    /// The schema of the row that was just read. `is_whole` says that it has all of its table's columns.
    pub fn source_schema(&mut self, is_whole: bool, has_key: bool, options: &Options) -> Arc<SourceSchema> {
        let key = || (has_key && options.settings.key.is_none()).then(|| self.key_names.clone());
        // Each flattened MongoDB document has fields of its own.
        let is_whole = is_whole && self.key_names != ["_id"];
        let fits = |schema: &SourceSchema| schema.key.is_some() == (has_key && options.settings.key.is_none());
        match &self.schemas {
            (_, Some((fields, schema))) if is_whole && *fields == self.last_fields && fits(schema) => {
                return schema.clone();
            }
            (Some(schema), _) if !is_whole && fits(schema) => return schema.clone(),
            _ => {}
        }
        let undeclared = |at: &usize| {
            let route = &self.row.fields[*at];
            let unchanged = match route.1 {
                Some(column) if self.cells.contains(&column) => UnchangedValue::UnsetCell,
                Some(column) if self.silent_nulls.contains(&column) => UnchangedValue::Null,
                _ => UnchangedValue::Placeholder,
            };
            self.is_source_column(&route.0).then(|| SourceColumn {
                name: self.name_of(route, options),
                unchanged,
                ..SourceColumn::default()
            })
        };
        let columns = self.declared.iter().cloned().chain(self.last_fields.iter().filter_map(undeclared));
        let schema = Arc::new(SourceSchema::new(&self.connector, key(), columns.filter(|_| is_whole).collect()));
        if is_whole {
            self.schemas.1 = Some((self.last_fields.clone(), schema.clone()));
        } else {
            self.schemas.0 = Some(schema.clone());
        }
        schema
    }

    /// Equal for plans that put the same record into the same columns.
    pub fn description(&self) -> String {
        let routes = [&self.row, &self.key].map(|route| (&route.fields, route.whole, route.open));
        let defaulted: Vec<_> = self.defaulted.iter().map(|(at, column, _)| (at, &column.write_default)).collect();
        let special = (&self.nanos_columns, &self.cells, &self.silent_nulls, defaulted, self.learnt());
        format!(
            "{:?}",
            (self.record_format, &self.columns, routes, &self.key_names, &self.connector, &self.declared, special)
        )
    }

    /// Whether a key or a document is stored as one value.
    pub fn has_whole_values(&self) -> bool {
        self.row.whole.is_some() || self.key.whole.is_some()
    }

    pub fn has_key_fields(&self) -> bool {
        !self.key.fields.is_empty()
    }

    pub fn has_schema(&self) -> bool {
        !self.row.open
    }
}
