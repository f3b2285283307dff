//! Rewrites one record: finds its rows, takes them through the steps, and gives them a schema and a key.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use super::apply::{Chosen, Outcome, Row, Run, mark_key};
use super::facts::Facts;
use super::field::{Field, Part, Role, object, struct_of};
use super::mongo::parse_documents;
use super::output::{Schemas, check_document_id, spell_times, stable_part, whole_key};
use super::shapes::merged;
use super::value::text_of;
use crate::change::{Cause, Column, Op, Record};
use crate::config::{Action, DELETED_COLUMN, Fact, Mode, OnDelete, SinkLayout};
use crate::decode::context::Placeholder;
use crate::decode::declared::{DeclaredField, DeclaredFields};
use crate::decode::exclusion::check_copied_key;
use crate::decode::fault::{Decoded, Fault};
use crate::decode::message::Schema;
use crate::decode::options::Options;
use crate::decode::source_column::is_zero_text;

pub struct Input<'a> {
    pub options: &'a Options,
    pub layout: &'a SinkLayout,
    pub steps: &'a [Chosen<'a>],
    pub placeholder: &'a Placeholder,
    pub record: &'a Record<'a>,
    pub partition: i32,
    pub value: Field<'a>,
    /// Null if it was not read.
    pub key: Field<'a>,
    pub declared: Option<&'a DeclaredFields>,
    /// The operation, if the record is an envelope that is unwrapped.
    pub op: Option<Op>,
    pub is_postgresql: bool,
    pub last_schema: Option<&'a Arc<Schema>>,
}

pub struct Rewritten {
    pub row: String,
    /// An update's old row, where the table can use it.
    pub before: Option<String>,
    pub key: Option<String>,
    pub schema: Option<Arc<Schema>>,
    /// Columns whose type the row's JSON does not show.
    pub new_columns: Vec<Column>,
    /// Whether the layout's `op_field` says that it is a delete.
    pub marks_delete: bool,
    /// For an update without its document: the table's columns that the row therefore lacks.
    pub unavailable: Vec<String>,
}

pub fn stores_key(layout: &SinkLayout) -> bool {
    layout.added.iter().any(|column| column.fact == Fact::Key)
}

pub fn rewrite<'a>(input: &'a Input<'a>) -> Decoded<Outcome<Rewritten>> {
    let (options, layout, settings) = (input.options, input.layout, &input.options.settings);
    let upserts = settings.mode == Some(Mode::Upsert);
    let mut value = Part::of(&input.value, input.value.shape.is_some())?;
    let mut key = Part::of(&input.key, input.key.shape.is_some())?;
    if let Some(arrays) = layout.documents {
        parse_documents(&mut value, &mut key, arrays)?;
    }
    let run = Run {
        steps: input.steps,
        facts: Facts {
            record: input.record,
            partition: input.partition,
            envelope: input.op.map(|op| (&value, op)),
            has_schema: value.has_schema,
        },
        placeholder: input.placeholder,
        exclude: &settings.exclude,
        needs_key: upserts && settings.key.is_none(),
        stores_key: stores_key(layout),
        has_documents: layout.documents.is_some(),
    };
    let mut row = match run.apply(prepared(input, written_row(input, &value, &key)?, &key)?)? {
        Outcome::Kept(row) => row,
        Outcome::Skipped(warning) => return Ok(Outcome::Skipped(warning)),
    };
    // An old row that fails a step counts as missing, which the decoder allows for.
    let old = value.field("before").filter(|own| upserts && input.op == Some(Op::Update) && !own.is_null());
    let old = old.map(|own| run.apply(prepared(input, Part::of(own, value.has_schema)?, &key)?));
    let mut before = if let Some(Ok(Outcome::Kept(old))) = old { Some(old.value) } else { None };

    let schemas = Schemas { last: input.last_schema, is_envelope: input.op.is_some(), options };
    let parses_text = |chosen: &Chosen<'_>| matches!(chosen.step.action, Action::JsonToMap { .. });
    let mut new_columns = Vec::new();
    let schema = if !row.value.has_schema {
        for part in std::iter::once(&mut row.value).chain(before.as_mut()) {
            new_columns.extend(spell_times(part, options)?);
        }
        None
    } else if layout.documents.is_some() || input.steps.iter().any(parses_text) {
        let own = struct_of(&row.value.fields);
        let both = before.as_ref().and_then(|old| merged(&own, &struct_of(&old.fields)));
        before = before.filter(|_| both.is_some());
        Some(schemas.inferred(both.unwrap_or(own), &row.value))
    } else {
        Some(schemas.declared(&row.value))
    };
    if upserts && layout.documents.is_some() {
        check_document_id(&row.value, options)?;
    }
    let table_key = match &settings.key {
        None if upserts => whole_key(&row)?,
        Some(names) if upserts && input.op.is_some() && !key.is_single => {
            Some(stable_part(&row.value, names, options)?)
        }
        _ => None,
    };
    Ok(Outcome::Kept(Rewritten {
        row: object(&row.value.fields)?,
        before: before.map(|old| object(&old.fields)).transpose()?,
        key: table_key,
        schema,
        new_columns,
        unavailable: if lacks_document(input, &value) { lacking_columns(&row.value, options)? } else { Vec::new() },
        marks_delete: input.op.is_none() && marks_delete(&row.value, layout)?,
    }))
}

fn marks_delete(row: &Part<'_>, layout: &SinkLayout) -> Decoded<bool> {
    let Some(path) = &layout.op_field else { return Ok(false) };
    // After a `flatten` step the path may be a column's name.
    let field = row.descend(path.split('.'))?.or_else(|| row.field(path).cloned());
    Ok(field.as_ref().and_then(text_of).is_some_and(|op| op.trim_start().starts_with(['d', 'D'])))
}

/// Debezium sends such an update if it is not told to look the document up, or if that has been deleted since.
fn lacks_document(input: &Input<'_>, value: &Part<'_>) -> bool {
    input.layout.documents.is_some() && input.op == Some(Op::Update) && value.field("after").is_none_or(Field::is_null)
}

/// An upsert waits for these, unless a later event replaces or deletes the row.
fn lacking_columns(row: &Part<'_>, options: &Options) -> Decoded<Vec<String>> {
    let (settings, cause) = (&options.settings, Cause::MissingDocument);
    let is_there = |name: &str| {
        row.fields.iter().any(|field| options.column_name(&field.name) == name)
            || settings.metadata_columns.iter().any(|column| column.column_name() == name)
            || name == DELETED_COLUMN
    };
    let mut names: Vec<String> = options.known.keys().filter(|name| !is_there(name)).cloned().collect();
    names.sort();
    if settings.accepts(cause) || (settings.mode == Some(Mode::Upsert) && !names.is_empty()) {
        return Ok(names);
    }
    Err(Fault::Undecided(format!(
        "the update has no document ({cause}); set the connector's capture.mode to change_streams_update_full, and accept = [\"{cause}\"] to go on without it"
    )))
}

/// A document's `_id` is `id` in its Kafka key.
fn name_in_row<'a>(input: &Input<'_>, key_field: &Field<'a>) -> Cow<'a, str> {
    if input.layout.documents.is_some() { Cow::Borrowed("_id") } else { key_field.name.clone() }
}

/// The record itself, or the row of its envelope that the table is to get.
fn written_row<'a>(input: &Input<'_>, value: &Part<'a>, key: &Part<'a>) -> Decoded<Part<'a>> {
    let Some(op) = input.op else { return Ok(value.clone()) };
    let side = if op == Op::Delete { "before" } else { "after" };
    if let Some(row) = value.field(side).filter(|row| !row.is_null()) {
        return Part::of(row, value.has_schema);
    }
    if (op != Op::Delete && !lacks_document(input, value)) || key.is_single {
        return Err(Fault::bad(format_args!("its `{side}` is null")));
    }
    let mut fields = key.fields.clone();
    for field in &mut fields {
        field.name = name_in_row(input, field);
        field.shape = field.shape.take().filter(|_| value.has_schema);
    }
    Ok(Part { fields, is_single: false, has_schema: value.has_schema })
}

/// Notes what the schema and the key say of the row's fields, and takes out the values that no step may move.
fn prepared<'a>(input: &Input<'a>, mut value: Part<'a>, key: &Part<'a>) -> Decoded<Row<'a>> {
    let declared: Option<&'a HashMap<String, DeclaredField>> =
        input.declared.map(|fields| if input.op.is_some() { &fields.of_row } else { &fields.of_record });
    for field in &mut value.fields {
        field.declared = declared.and_then(|by_name| by_name.get(&*field.name));
    }
    let key_width = if key.is_null() { 0 } else { key.fields.len() };
    let (exclude, unstored) = (&input.options.settings.exclude, &input.options.unstored);
    if !key.is_single {
        let names: Vec<String> = key.fields.iter().map(|field| name_in_row(input, field).into_owned()).collect();
        if stores_key(input.layout) {
            check_copied_key(exclude, &names)?;
        }
        mark_key(&mut value, names.iter().map(String::as_str));
        if input.is_postgresql && input.op == Some(Op::Delete) && input.layout.on_delete == OnDelete::Apply {
            forget_invented(&mut value);
        }
    } else if !key.is_null() && stores_key(input.layout) && exclude.hidden().next().is_some() {
        return Err(Fault::Refused(
            "a step would store its Kafka key, which may be a value that `exclude` or `mask` hides; remove that".into(),
        ));
    }
    // The field itself stays, so that the decoder sees that `exclude` names a real one.
    for field in &mut value.fields {
        if exclude.contains(&field.name) && !unstored.contains(&*field.name) {
            field.json = Cow::Borrowed("null");
        }
    }
    let mut key = key.clone();
    key.fields.retain(|field| !exclude.contains(&name_in_row(input, field)));
    Ok(Row { value, key, key_width })
}

/// Where PostgreSQL sends only a deleted row's key, Debezium fills its `NOT NULL` columns with zeros or defaults. After
/// the steps those would pass for real values, and could name another row.
fn forget_invented(row: &mut Part<'_>) {
    let may_be_invented = |field: &Field<'_>| {
        field.role != Role::Data || field.declared.is_some_and(|own| own.default.is_some()) || is_zero(field)
    };
    if row.fields.iter().all(may_be_invented) {
        for field in row.fields.iter_mut().filter(|field| field.role == Role::Data) {
            field.json = Cow::Borrowed("null");
        }
    }
}

fn is_zero(field: &Field<'_>) -> bool {
    match text_of(field) {
        Some(text) => is_zero_text(&text),
        None if field.is_struct() => field.members().is_ok_and(|members| members.iter().all(is_zero)),
        None => field.is_null() || field.json == "false" || is_zero_text(&field.json),
    }
}
