//! Reads one record's rows and key into a plan's columns.

use std::sync::Arc;

use super::{Part, Plan, in_column};
use crate::change::{Column, ColumnType, Event, InitialValue, Op};
use crate::config::MetadataColumn;
use crate::decode::builder::{Builder, Values};
use crate::decode::context::Context;
use crate::decode::cursor::Cursor;
use crate::decode::fault::{Decoded, Fault};
use crate::decode::message::Body;
use crate::decode::options::Options;
use crate::decode::scalar::Scalar;
use crate::decode::source_column::is_zero_text;
use crate::decode::wire::Wire;
use crate::decode::{cell, json};

/// The parts of a plan that a value goes to.
struct RowWriter<'a> {
    part: Part,
    row: usize,
    columns: &'a [Column],
    builders: &'a mut [Builder],
    wrapped: &'a [usize],
    unavailable: &'a mut Vec<String>,
    nanos: &'a mut Vec<(usize, u16)>,
}

impl RowWriter<'_> {
    /// `read` gets the column's builder and whether its values are wrapped, or none if it is to pass the value over.
    #[inline(always)]
    fn fill(
        &mut self,
        column: Option<usize>,
        context: &mut Context<'_>,
        read: impl FnOnce(Option<(&mut Builder, bool)>, &mut Context<'_>) -> Decoded<()>,
    ) -> Decoded<()> {
        let (part, row) = (self.part, self.row);
        let is_wanted = |builder: &Builder| match part {
            Part::Row => true,
            Part::Key => !builder.is_valid(row),
            // A masked column differs from the Kafka key's field, and the table has the masked value.
            Part::KeyOfDelete => !builder.has_text(row),
        };
        let Some(column) = column.filter(|column| is_wanted(&self.builders[*column])) else {
            return read(None, context);
        };
        let (builder, name) = (&mut self.builders[column], || &self.columns[column].name);
        if builder.len() > row {
            builder.truncate(row);
            self.nanos.retain(|(own, _)| *own != column);
        }
        let is_wrapped = !self.wrapped.is_empty() && self.wrapped.contains(&column);
        read(Some((builder, is_wrapped)), context).map_err(|fault| in_column(fault, name()))?;
        if std::mem::take(&mut context.unavailable)
            || (part == Part::Row && context.placeholder.is_some_and(|placeholder| placeholder.is_in(builder, row)))
        {
            builder.truncate(row);
            self.unavailable.push(name().clone());
        } else if part != Part::Row && !self.unavailable.is_empty() {
            self.unavailable.retain(|column| column != name());
        }
        if context.nanos > 0 {
            self.nanos.push((column, std::mem::take(&mut context.nanos)));
        }
        Ok(())
    }

    #[inline(always)]
    fn fill_from_json(
        &mut self,
        column: Option<usize>,
        cursor: &mut Cursor<'_>,
        context: &mut Context<'_>,
    ) -> Decoded<()> {
        self.fill(
            column,
            context,
            #[inline(always)]
            |builder, context| match builder {
                Some((builder, false)) => json::read(cursor, builder, context),
                Some((builder, true)) => cell::read_json(cursor, builder, context),
                None => cursor.pass(),
            },
        )
    }
}

impl Plan {
    pub fn read(&mut self, part: Part, body: Body<'_>, context: &mut Context<'_>) -> Decoded<()> {
        let Self { columns, builders, row, key, events, unavailable, nanos, cells, last_fields, .. } = self;
        let route = if part == Part::Row { row } else { key };
        let mut writer = RowWriter { part, row: events.len(), columns, builders, wrapped: cells, unavailable, nanos };
        match body {
            Body::Json(text) if route.whole.is_some() => {
                writer.fill_from_json(route.whole, &mut Cursor::new(text), context)
            }
            Body::Json(text) => {
                let mut next = 0;
                if route.open {
                    last_fields.clear();
                }
                Cursor::new(text).named_members(|cursor| {
                    if route.quoted.get(next).is_some_and(|name| name.as_ref().is_some_and(|own| cursor.eat_name(own)))
                    {
                        next += 1;
                    } else {
                        let name = cursor.name()?;
                        if json::find(&mut route.fields, &name, &mut next).is_none() {
                            return Err(if route.open { Fault::Outgrown } else { json::not_in_schema(&name) });
                        }
                    }
                    if route.open {
                        last_fields.push(next - 1);
                    }
                    writer.fill_from_json(route.fields[next - 1].1, cursor, context)
                })
            }
            Body::Text(text) => writer.fill(route.whole, context, |builder, context| {
                builder.map_or(Ok(()), |(builder, _)| builder.push_text(text, context))
            }),
            Body::Avro(wire, mut input) => {
                let wire = input.resolve(wire)?;
                let whole = [(route.whole, wire)].into_iter().filter(|_| route.whole.is_some());
                let fields = match wire {
                    Wire::Record(fields) if route.whole.is_none() => fields.as_slice(),
                    _ if route.whole.is_some() => &[],
                    _ => return Err(Fault::bad("its row is not a record")),
                };
                let fields = route.fields.iter().zip(fields).map(|((_, column), (_, wire))| (*column, wire));
                whole.chain(fields).try_for_each(|(column, wire)| {
                    writer.fill(column, context, |builder, context| match builder {
                        Some((builder, false)) => input.read(wire, builder, context),
                        Some((builder, true)) => cell::read_avro(&mut input, wire, builder, context),
                        None => input.skip(wire),
                    })
                })
            }
        }
    }

    /// Stores the current row's digits below a microsecond beside their timestamps.
    pub fn keep_nanos(&mut self, options: &Options, context: &mut Context<'_>) -> Decoded<()> {
        if self.nanos.is_empty() && self.nanos_columns.is_empty() {
            return Ok(());
        }
        let (row, mut found) = (self.events.len(), std::mem::take(&mut self.nanos));
        for &(column, beside) in &self.nanos_columns {
            if self.builders[column].is_valid(row) && !found.iter().any(|(own, _)| *own == column) {
                self.builders[beside].push(&Scalar::Int(0), context)?;
            }
        }
        // Only its values show that a timestamp in text has such digits, so there the column is null for none.
        for (column, digits) in found.drain(..) {
            let name = self.columns[column].name.clone();
            if self.columns[column].kind.is_nested() {
                return Err(Fault::Undecided(format!(
                    "column {name:?} has nested timestamps with nanoseconds; set `types.nanoseconds` for a new table, or `exclude` the column"
                )));
            }
            let beside = self.nanos_column(column, options)?;
            let key = options.settings.key.as_ref().unwrap_or(&self.key_names);
            if key.contains(&name) && !key.contains(&self.columns[beside].name) {
                // Beside a timestamp in text, that column is null in some rows, and so cannot be in a key.
                let is_filled = self.nanos_columns.iter().any(|(own, _)| *own == column);
                let remedy = format!("set the table's `key`, with {:?} in it, or ", self.columns[beside].name);
                let remedy = if is_filled { &remedy } else { "" };
                return Err(Fault::Undecided(format!(
                    "column {name:?} is part of the key, and has nanoseconds that may tell rows apart; {remedy}give it the type \"string\" in `column_types`"
                )));
            }
            self.builders[beside].push(&Scalar::Int(digits.into()), context)?;
        }
        Ok(())
    }

    /// The first of `names` that has no value in the current row.
    pub fn first_null<'a>(&self, names: &'a [String]) -> Option<&'a String> {
        let has_value = |name: &String| {
            self.columns
                .iter()
                .zip(&self.builders)
                .any(|(column, builder)| column.name == *name && builder.is_valid(self.events.len()))
        };
        names.iter().find(|name| !has_value(name) && *name != MetadataColumn::Topic.column_name())
    }

    /// Whether the current row has nothing beside the Kafka key that PostgreSQL's connector would not invent, which is
    /// a zero or the column's default. Without a schema any value may be a default, so the table's `key` decides.
    pub fn has_only_its_key(&self, key: &[String]) -> bool {
        let may_be_default = |name: &String| match self.declared.iter().find(|own| own.name == *name) {
            Some(declared) => matches!(declared.initial, InitialValue::Constant(_)),
            None => !key.contains(name),
        };
        self.columns.iter().zip(&self.builders).all(|(column, builder)| {
            self.key_names.contains(&column.name) || builder.is_zero(self.events.len()) || may_be_default(&column.name)
        })
    }

    /// The first column in which the current row held a placeholder.
    pub fn first_unavailable(&self) -> Option<&String> {
        self.unavailable.first()
    }

    /// Notes the columns that the current row did not mention: without a schema, that is how a dropped one shows.
    pub fn mark_absent_columns(&mut self) {
        let absent = self
            .columns
            .iter()
            .zip(&self.builders)
            .filter(|(_, builder)| self.row.open && builder.len() == self.events.len());
        self.unavailable.extend(absent.map(|(column, _)| column.name.clone()));
    }

    /// Notes the nulls that may stand for values which an update left as they are.
    pub fn mark_silent_nulls(&mut self) {
        let nulls = self.silent_nulls.iter().filter(|at| !self.builders[**at].is_valid(self.events.len()));
        let new: Vec<_> =
            nulls.map(|at| &self.columns[*at].name).filter(|name| !self.unavailable.contains(name)).cloned().collect();
        self.unavailable.extend(new);
    }

    pub fn mark_missing_document(&mut self) {
        self.unavailable.extend(self.row.whole.map(|at| self.columns[at].name.clone()));
    }

    pub fn end_row(&mut self, mut event: Event) {
        // Only an update leaves a cell as it is. Elsewhere one that is not set is null.
        if event.op != Op::Update && !self.cells.is_empty() {
            self.unavailable.clear();
        }
        for (column, beside) in &self.nanos_columns {
            if self.unavailable.contains(&self.columns[*column].name) {
                self.unavailable.push(self.columns[*beside].name.clone());
            }
        }
        event.unavailable = (!self.unavailable.is_empty()).then(|| Arc::from(std::mem::take(&mut self.unavailable)));
        for (at, _, lacking) in &mut self.defaulted {
            lacking.extend(Some(self.events.len()).filter(|row| self.builders[*at].len() == *row));
        }
        self.events.push(event);
        self.builders.iter_mut().filter(|builder| builder.len() < self.events.len()).for_each(Builder::push_null);
    }

    pub fn roll_back(&mut self, rows: usize) {
        self.events.truncate(rows);
        self.unavailable.clear();
        self.nanos.clear();
        for (_, _, lacking) in &mut self.defaulted {
            lacking.truncate(lacking.partition_point(|row| *row < rows));
        }
        for builder in self.builders.iter_mut() {
            builder.truncate(rows);
        }
    }
}

impl Builder {
    /// A key that is bare text fits a column of numbers if it spells one.
    fn push_text(&mut self, text: &str, context: &mut Context<'_>) -> Decoded<()> {
        match text.parse() {
            Ok(number) if !matches!(self.kind, ColumnType::String) => self.push(&Scalar::Int(number), context),
            _ => self.push(&Scalar::Text(text.into()), context),
        }
    }

    fn has_text(&self, row: usize) -> bool {
        self.kind == ColumnType::String && !self.is_zero(row)
    }

    /// Whether the value is null, or what Debezium puts in a `NOT NULL` column whose value it does not know.
    fn is_zero(&self, row: usize) -> bool {
        !self.is_valid(row)
            || match &self.values {
                Values::Bool(values) => !values[row],
                Values::I32(values) => values[row] == 0,
                Values::I64(values) => values[row] == 0,
                Values::F32(values) => values[row] == 0.0,
                Values::F64(values) => values[row] == 0.0,
                Values::I128(values) => values[row] == 0,
                Values::Fixed(width, bytes) => bytes[row * width..][..*width].iter().all(|byte| *byte == 0),
                Values::Bytes(ends, bytes) => {
                    let value = &bytes[ends[row] as usize..ends[row + 1] as usize];
                    std::str::from_utf8(value).is_ok_and(is_zero_text)
                }
                Values::Repeated(ends, _) => ends[row] == ends[row + 1],
                Values::Struct(fields) => fields.iter().all(|(_, field)| field.is_zero(row)),
            }
    }
}
