//! The columns of one pair of key and value schemas, and the rows decoded into them so far.

mod describe;
mod read;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};

use super::builder::Builder;
use super::cell;
use super::context::Context;
use super::cursor::Cursor;
use super::declared::DeclaredField;
use super::document;
use super::fault::{Decoded, Fault, MAX_COLUMNS};
use super::json;
use super::message::Body;
use super::names::{Field, free_of_clashes};
use super::options::{Options, WHOLE_KEY_COLUMN};
use super::outline::is_added_by_flattening;
use super::quoted_name::QuotedName;
use super::scalar::Meaning;
use super::shape::Shape;
use crate::change::time::Unit;
use crate::change::{
    ChangeBatch, Column, ColumnType, Event, RecordFormat, SourceColumn, SourceSchema, TypeSource, absent,
};
use crate::error::{Result, excerpt};

/// Where the parts of a key or of a row go.
#[derive(Clone, Default)]
pub struct Route {
    /// By the source's field names; a field that is left out has no column.
    fields: Vec<(String, Option<usize>)>,
    /// One for each of `fields`.
    quoted: Vec<Option<QuotedName>>,
    /// The column of a value that is not a struct.
    whole: Option<usize>,
    /// Whether fields may turn up that are not listed yet.
    open: bool,
}

impl Route {
    fn add(&mut self, field: &str, column: Option<usize>) {
        self.fields.push((field.to_owned(), column));
        self.quoted.push(QuotedName::new(field));
    }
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
    /// The columns in which the current row held placeholders.
    unavailable: Vec<String>,
    /// The columns in which it had digits below a microsecond, with those.
    nanos: Vec<(usize, u16)>,
    /// Each timestamp column that has another for those digits, with that one.
    nanos_columns: Vec<(usize, usize)>,
    /// The columns whose values come in cells.
    cells: Vec<usize>,
    /// The columns in which an update's null may be a large value that it left as it is.
    silent_nulls: Vec<usize>,
    /// Without a schema: each column that has a `write-default`, with that and the rows that have lacked it.
    defaulted: Vec<(usize, Column, Vec<usize>)>,
    pub connector: String,
    /// The source's columns, where a schema declares them.
    declared: Vec<SourceColumn>,
    /// Without a schema: the fields of the last row that was read, as indexes into the route.
    last_fields: Vec<usize>,
    /// The last source schemas, without columns and with them.
    schemas: (Option<Arc<SourceSchema>>, Option<SchemaOfFields>),
}

/// Indexes into a route, and the source schema that those fields make.
type SchemaOfFields = (Vec<usize>, Arc<SourceSchema>);

/// Beside a timestamp, this ends the name of the column with its digits below a microsecond.
const NANOS_SUFFIX: &str = "_nanos";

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
    /// Whether the Kafka key's one field holds a MongoDB document's `_id`.
    pub has_document_key: bool,
    pub connector: &'a str,
    pub declared: Option<&'a HashMap<String, DeclaredField>>,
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
            nanos: Vec::new(),
            nanos_columns: Vec::new(),
            cells: Vec::new(),
            silent_nulls: Vec::new(),
            defaulted: Vec::new(),
            connector: layout.connector.to_owned(),
            declared: Vec::new(),
            last_fields: Vec::new(),
            schemas: (None, None),
        };
        let siblings = layout.row.map_or(&[][..], Shape::fields);
        let key_column = |field: &String| match layout.has_document_key {
            true => "_id".to_owned(),
            false => plan.name_for(field, layout.key.and_then(|key| key.field(field)), siblings, options),
        };
        plan.key_names =
            layout.key_fields.into_iter().flatten().map(key_column).chain(layout.whole_key.map(String::from)).collect();
        let text = Shape::plain(ColumnType::String);
        if layout.is_document {
            plan.column("_id", Some(&text), options)?;
            plan.row.whole = Some(plan.column("document", Some(&text), options)?);
        } else if let Some(shape) = layout.row {
            check_width(shape.fields().len())?;
            for (field, shape) in shape.fields() {
                plan.add_field(field, Some(shape), siblings, options)?;
            }
            plan.describe_columns(layout, options);
        } else {
            plan.row.open = true;
        }
        for (field, name) in layout.key_fields.into_iter().flatten().zip(plan.key_names.clone()) {
            let is_key = options.settings.key.as_ref().is_none_or(|key| key.contains(&name));
            let wanted = (is_key || options.selects(field, &name, false)) && !options.excludes(field, &name);
            let shape = layout.key.and_then(|key| key.field(field));
            let value = shape.and_then(|shape| cell::value_of(shape, layout.connector));
            let column = wanted.then(|| plan.column(&name, value.or(shape), options)).transpose()?;
            plan.cells.extend(column.filter(|_| value.is_some()));
            plan.key.add(field, column);
        }
        if let Some(name) = layout.whole_key.filter(|name| !options.excludes(name, WHOLE_KEY_COLUMN)) {
            let untyped = (name == WHOLE_KEY_COLUMN).then_some(&text);
            plan.key.whole = Some(plan.column(name, layout.key.or(untyped), options)?);
        }
        plan.add_nanos_columns(options)?;
        check_width(plan.width()).map(|()| plan)
    }

    /// Gives each timestamp that counts nanoseconds a column for its last three digits. In a key it joins the key.
    fn add_nanos_columns(&mut self, options: &Options) -> Decoded<()> {
        for at in 0..self.columns.len() {
            if !matches!(self.builders[at].meaning, Meaning::Timestamp(Unit::Nanos) | Meaning::Time(Unit::Nanos))
                || !matches!(self.columns[at].kind, ColumnType::Timestamp { nanos: false, .. } | ColumnType::Time)
            {
                continue;
            }
            let added = self.nanos_column(at, options)?;
            self.nanos_columns.push((at, added));
            if self.key_names.contains(&self.columns[at].name) {
                self.key_names.push(self.columns[added].name.clone());
            }
        }
        Ok(())
    }

    fn nanos_column(&mut self, of: usize, options: &Options) -> Decoded<usize> {
        let name = format!("{}{NANOS_SUFFIX}", self.columns[of].name);
        if self.row.fields.iter().any(|(field, _)| options.column_name(field) == name) {
            return Err(Fault::Refused(format!(
                "the source has a column {name:?}, which is needed for the nanoseconds of {:?}; give that timestamp another name with `renamed`",
                self.columns[of].name
            )));
        }
        self.column(&name, Some(&Shape::plain(ColumnType::Int)), options)
    }

    /// Rises whenever a value adds a column, or shows how a column's values are written.
    pub fn learnt(&self) -> usize {
        self.columns.len() + self.builders.iter().map(Builder::known_decimals).sum::<usize>()
    }

    /// For another thread, which would otherwise count its events' references to the same source schemas.
    pub fn with_own_schemas(self) -> Self {
        Self { schemas: Default::default(), ..self }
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

    /// `siblings` are all the fields of the record.
    fn name_for(&self, field: &str, shape: Option<&Shape>, siblings: &[(String, Shape)], options: &Options) -> String {
        let name = options.column_name(field);
        if options.known.contains_key(name) || options.excludes(field, name) {
            return name.to_owned();
        }
        let may_nest = |column: &Column| column.kind.is_nested() || column.type_source == TypeSource::Inferred;
        let columns =
            options.known.values().chain(&self.columns).map(|column| (column.name.as_str(), may_nest(column)));
        // A plain record without a schema may lack a field, so there another spelling is another field, unless a
        // catalog may have made the column's name lower case.
        let is_lowered = |twin: &str| {
            options.known.get(twin).is_some_and(|own| own.type_source != TypeSource::Inferred)
                && twin == name.to_lowercase()
        };
        let is_renamed = |twin: &str| {
            (shape.is_some() || self.record_format != RecordFormat::Plain || is_lowered(twin))
                && !siblings.iter().any(|(sibling, _)| sibling != field && options.column_name(sibling) == twin)
        };
        let may_nest = shape.is_none_or(|shape| !matches!(shape.ours(), Shape::Scalar(..)));
        free_of_clashes(&Field { name, may_nest }, columns, is_renamed)
    }

    fn add_field(
        &mut self,
        field: &str,
        shape: Option<&Shape>,
        siblings: &[(String, Shape)],
        options: &Options,
    ) -> Decoded<Option<usize>> {
        let name = &self.name_for(field, shape, siblings, options);
        // A table that has stored the cells as they are goes on so.
        let keeps_cells = options
            .known
            .get(name)
            .is_some_and(|known| matches!(&known.kind, ColumnType::Struct(fields) if fields[0].name == "value"));
        let value = shape.and_then(|shape| cell::value_of(shape, &self.connector)).filter(|_| !keeps_cells);
        let is_cell = value.is_some() || (shape.is_none() && cell::wraps_values(&self.connector) && !keeps_cells);
        let is_noise = self.record_format == RecordFormat::Flattened && is_added_by_flattening(field);
        let is_key = options.settings.key.as_ref().unwrap_or(&self.key_names).iter().any(|key| key == name);
        let wanted = (is_key || options.selects(field, name, is_noise)) && !options.excludes(field, name);
        let wanted = wanted || options.unstored.contains(name);
        let column = wanted.then(|| self.column(name, value.or(shape), options)).transpose()?;
        self.cells.extend(column.filter(|_| is_cell));
        if column.is_some() && !self.row.open && self.row.fields.iter().any(|(_, taken)| *taken == column) {
            return Err(Fault::bad(format_args!("two of its fields become the column {:?}", excerpt(name, 60))));
        }
        self.row.add(field, column);
        Ok(column)
    }

    /// Finds or adds a column. A setting outranks the schema, and the schema what is known from earlier values.
    fn column(&mut self, name: &str, shape: Option<&Shape>, options: &Options) -> Decoded<usize> {
        if let Some(found) = self.columns.iter().position(|column| column.name == name) {
            return Ok(found);
        }
        let (known, shape) = (options.known.get(name), shape.filter(|shape| !document::is_open(shape)));
        let (mut builder, type_source) = match (options.settings.column_types.get(name), shape, known) {
            (Some(setting), ..) => {
                (Builder::for_setting(setting, shape).map_err(|fault| in_column(fault, name))?, TypeSource::Configured)
            }
            (None, Some(shape), _) => {
                // Without a schema a decimal was stored as its base64, which is not the text of a number.
                let is_decimal = matches!(shape.ours(), Shape::Scalar(Meaning::Decimal { .. }, _));
                let kept = known.filter(|known| !is_decimal || known.type_source != TypeSource::Inferred);
                (
                    Builder::for_shape(shape, kept.map(|known| &known.kind), &options.settings.types),
                    TypeSource::Declared,
                )
            }
            // A Kafka Connect sink reads numbers as milliseconds, and its structs lack the fields that were null when
            // it made them.
            (None, None, Some(known)) if options.settings.types.like_connect => {
                let type_source = if known.kind.is_nested() { TypeSource::Inferred } else { known.type_source };
                (Builder::for_kind(&known.kind, Unit::Millis, type_source == TypeSource::Inferred), type_source)
            }
            (None, None, Some(known)) => (Builder::for_column(known), known.type_source),
            (None, None, None) => (Builder::for_kind(&ColumnType::Unknown, Unit::Micros, true), TypeSource::Inferred),
        };
        for _ in self.events.iter() {
            builder.push_null();
        }
        if let Some(known) = known.filter(|known| shape.is_none() && known.write_default.is_some()) {
            self.defaulted.push((self.columns.len(), known.clone(), (0..self.events.len()).collect()));
        }
        let unit = builder
            .unit()
            .filter(|_| shape.is_some())
            .or(known.and_then(|known| known.unit).filter(|_| shape.is_none()));
        self.columns.push(Column { type_source, unit, ..Column::new(name, builder.kind.clone()) });
        self.builders.push(builder);
        Ok(self.columns.len() - 1)
    }

    /// This plan, widened to hold these schemaless values too. Fails with `Outgrown` if one of its rows would have to
    /// change.
    pub fn grown(self, bodies: &[(Part, Body<'_>)], context: &Context<'_>, options: &Options) -> Decoded<Self> {
        let mut plan = self;
        let mut fields_left = MAX_COLUMNS.saturating_sub(plan.width());
        for (part, body) in bodies {
            let grow =
                |plan: &mut Self, column: Option<usize>, cursor: &mut Cursor<'_>, fields_left: &mut usize| match column
                    .map(|at| (plan.cells.contains(&at), &mut plan.columns[at]))
                {
                    Some((true, column)) if column.type_source == TypeSource::Inferred => {
                        let value = cell::json_value(cursor)?.unwrap_or("null");
                        json::grow(&mut column.kind, &mut Cursor::new(value), context, fields_left)
                    }
                    Some((_, column)) if column.type_source == TypeSource::Inferred => {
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
                    let (mut next, mut siblings) = (0, Vec::new());
                    Cursor::new(text).members(|cursor, name| {
                        siblings.push((name.into_owned(), Shape::plain(ColumnType::Unknown)));
                        cursor.pass()
                    })?;
                    Cursor::new(text).members(|cursor, name| {
                        let route = if *part == Part::Row { &mut plan.row } else { &mut plan.key };
                        let column = match json::find(&mut route.fields, &name, &mut next) {
                            Some(column) => *column,
                            None => {
                                fields_left = fields_left.checked_sub(1).ok_or_else(Fault::too_many_columns)?;
                                plan.add_field(&name, None, &siblings, options)?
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
        plan.find_silent_nulls();
        Ok(plan)
    }

    /// Makes room for another batch of the size of `full`.
    pub fn reserve_like(&mut self, full: &ChangeBatch) {
        self.events.reserve(full.events.len() + full.events.len() / 16);
        let same = self.columns.iter().zip(&full.columns).map(|(own, other)| own.name == other.name);
        for ((builder, array), _) in self.builders.iter_mut().zip(&full.arrays).zip(same).filter(|(_, same)| *same) {
            builder.reserve_like(array);
        }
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
        let mut arrays: Vec<ArrayRef> = self.builders.iter_mut().map(Builder::finish).collect::<Result<_, _>>()?;
        for (at, known, lacking) in &mut self.defaulted {
            let (rows, column) = (arrays[*at].len(), Column { kind: self.columns[*at].kind.clone(), ..known.clone() });
            let is_lacking: BooleanArray = (0..rows).map(|row| Some(lacking.binary_search(&row).is_ok())).collect();
            arrays[*at] = arrow::compute::kernels::zip::zip(&is_lacking, &absent(&column, rows)?, &arrays[*at])?;
            lacking.clear();
        }
        Ok(ChangeBatch {
            arrays: order.iter().map(|column| arrays[*column].clone()).collect(),
            columns: order.iter().map(|column| self.columns[*column].clone()).collect(),
            events: std::mem::take(&mut self.events),
            key: self.key_names.clone(),
            record_format: self.record_format,
        })
    }
}

fn check_width(columns: usize) -> Decoded<()> {
    if columns > MAX_COLUMNS { Err(Fault::too_many_columns()) } else { Ok(()) }
}

fn in_column(fault: Fault, name: &str) -> Fault {
    fault.within(format_args!("column {:?}", excerpt(name, 100)))
}
