//! The columns of one pair of key and value schemas, and the rows decoded into them so far.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::avro_schema::Wire;
use super::builder::Builder;
use super::context::Context;
use super::cursor::Cursor;
use super::fault::{Decoded, Fault, MAX_COLUMNS};
use super::frame::Body;
use super::json;
use super::options::{Options, WHOLE_KEY_COLUMN};
use super::outline::is_added_by_flattening;
use super::scalar::Scalar;
use super::shape::Shape;
use crate::change::time::Unit;
use crate::change::{ChangeBatch, Column, ColumnType, Event, RecordFormat, TypeSource};
use crate::config::MetadataColumn;
use crate::error::{Result, excerpt};

/// Where the parts of a key or of a row go.
#[derive(Clone, Default)]
pub struct Route {
    /// By the source's field names; a field that is left out has no column.
    fields: Vec<(String, Option<usize>)>,
    /// The column of a value that is not a struct.
    whole: Option<usize>,
    /// Whether fields may turn up that are not listed yet.
    open: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Row,
    /// Fills only the columns that the row left null.
    Key,
    /// Replaces what the row holds, since a delete's old row can have defaults in place of real values.
    KeyOfDelete,
}

#[derive(Clone)]
pub struct Plan {
    pub record_format: RecordFormat,
    pub columns: Vec<Column>,
    builders: Vec<Builder>,
    row: Route,
    key: Route,
    pub key_names: Vec<String>,
    pub events: Vec<Event>,
    /// The columns in which the current row held placeholders, and those in which it lost digits.
    unavailable: Vec<String>,
    pub rounded: BTreeMap<String, u64>,
}

/// What a plan is built from. Without a shape, the fields are learnt from the values.
pub struct Layout<'a> {
    pub record_format: RecordFormat,
    pub row: Option<&'a Shape>,
    pub key: Option<&'a Shape>,
    /// The source's names of the key's fields; none for a key that is a single value.
    pub key_fields: Option<&'a [String]>,
    /// The column for a key that is a single value.
    pub whole_key: Option<&'a str>,
    pub is_document: bool,
}

impl Plan {
    pub fn new(layout: &Layout<'_>, options: &Options) -> Decoded<Self> {
        let mut plan = Self {
            record_format: layout.record_format,
            columns: Vec::new(),
            builders: Vec::new(),
            row: Route::default(),
            key: Route::default(),
            key_names: Vec::new(),
            events: Vec::new(),
            unavailable: Vec::new(),
            rounded: BTreeMap::new(),
        };
        let key_column =
            |field: &String| if layout.is_document { "_id".to_owned() } else { options.column_name(field).to_owned() };
        plan.key_names =
            layout.key_fields.into_iter().flatten().map(key_column).chain(layout.whole_key.map(String::from)).collect();
        let text = Shape::plain(ColumnType::String);
        if layout.is_document {
            plan.column("_id", Some(&text), options)?;
            plan.row.whole = Some(plan.column("document", Some(&text), options)?);
        } else if let Some(shape) = layout.row {
            check_width(shape.fields().len())?;
            for (field, shape) in shape.fields() {
                plan.add_field(field, Some(shape), options)?;
            }
        } else {
            plan.row.open = true;
        }
        for (field, name) in layout.key_fields.into_iter().flatten().zip(plan.key_names.clone()) {
            let is_key = options.settings.key.as_ref().is_none_or(|key| key.contains(&name));
            let wanted = (is_key || options.selects(field, &name, false)) && !options.excludes(field, &name);
            let shape = layout.key.and_then(|key| key.field(field));
            let column = wanted.then(|| plan.column(&name, shape, options)).transpose()?;
            plan.key.fields.push((field.clone(), column));
        }
        if let Some(name) = layout.whole_key.filter(|name| !options.excludes(name, WHOLE_KEY_COLUMN)) {
            let untyped = (name == WHOLE_KEY_COLUMN).then_some(&text);
            plan.key.whole = Some(plan.column(name, layout.key.or(untyped), options)?);
        }
        check_width(plan.width()).map(|()| plan)
    }

    pub fn width(&self) -> usize {
        self.builders.iter().map(|builder| builder.width).sum()
    }

    /// Adds the names of the key's and the row's fields, as the source and as the table spell them.
    pub fn add_source_columns(&self, options: &Options, names: &mut BTreeSet<String>) {
        let fields = self.row.fields.iter().flat_map(|(field, _)| [field.as_str(), options.column_name(field)]);
        let whole_key = (self.key.fields.is_empty() && !self.key_names.is_empty()).then_some(WHOLE_KEY_COLUMN);
        for name in fields.chain(self.key_names.iter().map(String::as_str)).chain(whole_key) {
            if !names.contains(name) {
                names.insert(name.to_owned());
            }
        }
    }

    /// The columns that only the Kafka key fills.
    pub fn key_only_columns(&self) -> Vec<String> {
        let in_row = |at: usize| self.row.whole == Some(at) || self.row.fields.iter().any(|(_, to)| *to == Some(at));
        self.columns.iter().enumerate().filter(|(at, _)| !in_row(*at)).map(|(_, column)| column.name.clone()).collect()
    }

    fn add_field(&mut self, field: &str, shape: Option<&Shape>, options: &Options) -> Decoded<Option<usize>> {
        let name = options.column_name(field);
        let is_noise = self.record_format == RecordFormat::Flattened && is_added_by_flattening(field);
        let is_key = options.settings.key.as_ref().unwrap_or(&self.key_names).iter().any(|key| key == name);
        let wanted = (is_key || options.selects(field, name, is_noise)) && !options.excludes(field, name);
        let column = wanted.then(|| self.column(name, shape, options)).transpose()?;
        if column.is_some() && !self.row.open && self.row.fields.iter().any(|(_, taken)| *taken == column) {
            return Err(Fault::bad(format_args!("two of its fields become the column {:?}", excerpt(name, 60))));
        }
        self.row.fields.push((field.to_owned(), column));
        Ok(column)
    }

    /// Finds or adds a column. A setting outranks the schema, and the schema what is known from earlier values.
    fn column(&mut self, name: &str, shape: Option<&Shape>, options: &Options) -> Decoded<usize> {
        if let Some(found) = self.columns.iter().position(|column| column.name == name) {
            return Ok(found);
        }
        let known = options.known.get(name);
        let (mut builder, type_source) = match (options.settings.column_types.get(name), shape, known) {
            (Some(setting), ..) => {
                (Builder::for_setting(setting, shape).map_err(|fault| in_column(fault, name))?, TypeSource::Configured)
            }
            (None, Some(shape), _) => (
                Builder::for_shape(shape, known.map(|known| &known.kind), &options.settings.types),
                TypeSource::Declared,
            ),
            // A Kafka Connect sink reads numbers as milliseconds, and its structs lack the fields that were null when
            // it made them.
            (None, None, Some(known)) if options.settings.types.like_connect => {
                let type_source = if known.kind.is_nested() { TypeSource::Inferred } else { known.type_source };
                (Builder::for_kind(&known.kind, Unit::Millis, type_source == TypeSource::Inferred), type_source)
            }
            (None, None, Some(known)) => (
                Builder::for_kind(&known.kind, Unit::Micros, known.type_source == TypeSource::Inferred),
                known.type_source,
            ),
            (None, None, None) => (Builder::for_kind(&ColumnType::Unknown, Unit::Micros, true), TypeSource::Inferred),
        };
        for _ in self.events.iter() {
            builder.push_null();
        }
        self.columns.push(Column { type_source, ..Column::new(name, builder.kind.clone()) });
        self.builders.push(builder);
        Ok(self.columns.len() - 1)
    }

    pub fn read(&mut self, part: Part, body: Body<'_>, context: &mut Context<'_>) -> Decoded<()> {
        let Self { columns, builders, row, key, events, unavailable, rounded, .. } = self;
        let route = if part == Part::Row { row } else { key };
        let row = events.len();
        let mut cell =
            |column: Option<usize>, read: &mut dyn FnMut(Option<&mut Builder>, &mut Context<'_>) -> Decoded<()>| {
                let Some(column) = column.filter(|column| part != Part::Key || !builders[*column].is_valid(row)) else {
                    return read(None, context);
                };
                let (builder, name) = (&mut builders[column], &columns[column].name);
                if builder.len() > row {
                    builder.truncate(row);
                }
                read(Some(builder), context).map_err(|fault| in_column(fault, name))?;
                if std::mem::take(&mut context.unavailable)
                    || (part == Part::Row
                        && context.placeholder.is_some_and(|placeholder| placeholder.is_in(builder, row)))
                {
                    builder.truncate(row);
                    unavailable.push(name.clone());
                } else if part != Part::Row && !unavailable.is_empty() {
                    unavailable.retain(|column| column != name);
                }
                if std::mem::take(&mut context.rounded) {
                    *rounded.entry(name.clone()).or_default() += 1;
                }
                Ok(())
            };
        let mut json_cell = |column, cursor: &mut Cursor<'_>| {
            cell(column, &mut |builder, context| match builder {
                Some(builder) => json::read(cursor, builder, context),
                None => cursor.pass(),
            })
        };
        match body {
            Body::Json(text) if route.whole.is_some() => json_cell(route.whole, &mut Cursor::new(text)),
            Body::Json(text) => {
                let mut next = 0;
                Cursor::new(text).members(|cursor, name| match json::find(&mut route.fields, &name, &mut next) {
                    Some(column) => json_cell(*column, cursor),
                    None => Err(if route.open { Fault::Outgrown } else { json::not_in_schema(&name) }),
                })
            }
            Body::Text(text) => cell(route.whole, &mut |builder, context| {
                builder.map_or(Ok(()), |builder| builder.push_text(text, context))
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
                    cell(column, &mut |builder, context| match builder {
                        Some(builder) => input.read(wire, builder, context),
                        None => input.skip(wire),
                    })
                })
            }
        }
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

    /// Notes the columns that the current row did not mention: without a schema, that is how a dropped one shows.
    pub fn mark_absent_columns(&mut self) {
        let absent = self
            .columns
            .iter()
            .zip(&self.builders)
            .filter(|(_, builder)| self.row.open && builder.len() == self.events.len());
        self.unavailable.extend(absent.map(|(column, _)| column.name.clone()));
    }

    pub fn end_row(&mut self, mut event: Event) {
        event.unavailable = (!self.unavailable.is_empty()).then(|| Arc::from(std::mem::take(&mut self.unavailable)));
        self.events.push(event);
        self.builders.iter_mut().filter(|builder| builder.len() < self.events.len()).for_each(Builder::push_null);
    }

    pub fn roll_back(&mut self, rows: usize) {
        self.events.truncate(rows);
        self.unavailable.clear();
        for builder in self.builders.iter_mut() {
            builder.truncate(rows);
        }
    }

    /// This plan, widened to hold these schemaless values too. Fails with `Outgrown` if one of its rows would have to
    /// change.
    pub fn grown(self, bodies: &[(Part, Body<'_>)], context: &Context<'_>, options: &Options) -> Decoded<Self> {
        let mut plan = self;
        let mut fields_left = MAX_COLUMNS.saturating_sub(plan.width());
        for (part, body) in bodies {
            let grow =
                |plan: &mut Self, column: Option<usize>, cursor: &mut Cursor<'_>, fields_left: &mut usize| match column
                    .map(|at| &mut plan.columns[at])
                {
                    Some(column) if column.type_source == TypeSource::Inferred => {
                        json::grow(&mut column.kind, cursor, context, fields_left)
                    }
                    _ => cursor.pass(),
                };
            let whole = if *part == Part::Row { plan.row.whole } else { plan.key.whole };
            match *body {
                Body::Json(text) if whole.is_some() => {
                    grow(&mut plan, whole, &mut Cursor::new(text), &mut fields_left)?
                }
                Body::Text(text) => {
                    grow(&mut plan, whole, &mut Cursor::new(&super::key_form::text_as_json(text)), &mut fields_left)?
                }
                Body::Json(text) => {
                    json::check_member_count(&Cursor::new(text))?;
                    let mut next = 0;
                    Cursor::new(text).members(|cursor, name| {
                        let route = if *part == Part::Row { &mut plan.row } else { &mut plan.key };
                        let column = match json::find(&mut route.fields, &name, &mut next) {
                            Some(column) => *column,
                            None => {
                                fields_left = fields_left.checked_sub(1).ok_or_else(Fault::too_many_columns)?;
                                plan.add_field(&name, None, options)?
                            }
                        };
                        grow(&mut plan, column, cursor, &mut fields_left)
                    })?;
                }
                Body::Avro(..) => {}
            }
        }
        let widened = plan.columns.iter().zip(plan.builders).map(|(column, builder)| builder.widened(&column.kind));
        plan.builders = widened.collect::<Option<_>>().ok_or(Fault::Outgrown)?;
        Ok(plan)
    }

    /// Takes the rows out, with the columns in the order of the source's row.
    pub fn finish(&mut self) -> Result<ChangeBatch> {
        let mut order: Vec<usize> = (0..self.columns.len()).collect();
        if self.row.open {
            let mut rank = vec![usize::MAX; order.len()];
            for (at, column) in
                self.row.fields.iter().enumerate().filter_map(|(at, (_, column))| Some((at, (*column)?)))
            {
                rank[column] = at;
            }
            order.sort_by_key(|column| rank[*column]);
        }
        self.events.shrink_to_fit();
        Ok(ChangeBatch {
            arrays: order.iter().map(|column| self.builders[*column].finish()).collect::<Result<_, _>>()?,
            columns: order.iter().map(|column| self.columns[*column].clone()).collect(),
            events: std::mem::take(&mut self.events),
            key: self.key_names.clone(),
            record_format: self.record_format,
        })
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
}

fn check_width(columns: usize) -> Decoded<()> {
    if columns > MAX_COLUMNS { Err(Fault::too_many_columns()) } else { Ok(()) }
}

fn in_column(fault: Fault, name: &str) -> Fault {
    fault.within(format_args!("column {:?}", excerpt(name, 100)))
}
