//! Chooses the plan that fits a record, and widens it where the record has no schema.

use std::collections::HashMap;
use std::sync::Arc;

use super::context::Context;
use super::document::{is_keyed_by_document_id, with_open_types};
use super::fault::{Decoded, Fault, MAX_SPARSE_COLUMNS};
use super::key_form::{KeyForm, PlanId, key_form};
use super::message::{Body, Message, Schema};
use super::outline::Outline;
use super::plan::{Layout, Part, Plan};
use super::rows::Rows;
use super::shape::Shape;
use super::{BATCH_BYTES, Decoder};
use crate::change::{Column, Event, Op, RecordFormat, TypeSource};

const MANY_BATCHES: usize = 16;
/// A bad record must not change the table's columns, and no stored row has a key that would.
const NAMES_NO_ROW: &str = "its key does not fit the table";

impl Decoder {
    /// Makes the current plan one that fits the record, and returns the key in the form that the plan reads.
    pub(super) fn choose_plan<'a>(
        &mut self,
        outline: &Outline<'_>,
        schema: Option<&Arc<Schema>>,
        key: Option<&'a Message<'_>>,
    ) -> Decoded<Option<Body<'a>>> {
        let same = |a: Option<&Arc<Schema>>, b: Option<&Arc<Schema>>| a.map(Arc::as_ptr) == b.map(Arc::as_ptr);
        let key_schema = key.and_then(|key| key.schema.as_ref());
        let known_form =
            self.current.as_ref().filter(|(id, _)| same(id.key.as_ref(), key_schema)).map(|(id, _)| &id.key_form);
        let (key_body, new_form) = match (key_form(key, known_form), key.map(Message::body)) {
            // A producer's own key may be any text.
            (Err(_), Some(Body::Json(text)))
                if outline.record_format != RecordFormat::Envelope
                    && self.options.record_format != RecordFormat::Envelope =>
            {
                (Some(Body::Text(text)), (known_form != Some(&KeyForm::Whole)).then_some(KeyForm::Whole))
            }
            (form, _) => form.map_err(|fault| fault.within("its key"))?,
        };
        let may_be_document = outline.record_format == RecordFormat::Flattened
            && schema.is_some_and(|schema| schema.shape.field("_id").is_some())
            && is_keyed_by_document_id(outline, key_body);
        let open =
            schema.zip(outline.after.or(outline.before)).filter(|_| may_be_document).and_then(|(schema, row)| {
                with_open_types(schema, row, self.current.as_ref().and_then(|(id, _)| id.value.as_ref()))
            });
        let schema = open.as_ref().or(schema);
        let has_no_row = matches!(outline.op, Op::Tombstone | Op::Truncate | Op::Skipped);
        let fits = |(id, plan): &(PlanId, Plan)| {
            has_no_row
                || (same(id.value.as_ref(), schema)
                    && plan.record_format == outline.record_format
                    && plan.connector == outline.source.connector)
        };
        if self.current.as_ref().is_some_and(fits) && (new_form.is_none() || outline.op == Op::Truncate) {
            return Ok(key_body);
        }
        let key_form = new_form.or(known_form.cloned()).unwrap_or_default();
        let no_fields = Shape::Struct(Vec::new());
        let row = match schema.map(|schema| &schema.shape) {
            _ if has_no_row => Some(&no_fields),
            Some(shape) if outline.record_format == RecordFormat::Envelope => {
                shape.field("after").or(shape.field("before"))
            }
            shape => shape,
        };
        let table_key_is_id = self.options.key.as_ref().is_some_and(|key| *key == ["_id"])
            || self.current.as_ref().is_some_and(|(_, plan)| plan.key_names == ["_id"]);
        let has_id = key_form == KeyForm::Fields(vec!["id".into()]);
        let is_document = match has_no_row {
            true => table_key_is_id && has_id && self.options.record_format != RecordFormat::Flattened,
            false => outline.source.is_mongo() && outline.record_format == RecordFormat::Envelope,
        };
        let is_new = self.options.key.is_none() && outline.record_format == RecordFormat::Flattened;
        let has_document_key = is_document
            || (has_id
                && self.options.settings.key.is_none()
                && (table_key_is_id || (is_new && is_keyed_by_document_id(outline, key_body))));
        let is_envelope = outline.record_format == RecordFormat::Envelope;
        let layout = Layout {
            record_format: if has_no_row { RecordFormat::Unknown } else { outline.record_format },
            row,
            key: key_schema.map(|schema| &schema.shape),
            key_fields: if let KeyForm::Fields(fields) = &key_form { Some(fields) } else { None },
            whole_key: (key_form == KeyForm::Whole).then(|| self.options.whole_key_column()),
            is_document,
            has_document_key,
            connector: &outline.source.connector,
            declared: schema.map(|schema| if is_envelope { &schema.fields.of_row } else { &schema.fields.of_record }),
        };
        let plan = Plan::new(&layout, &self.options)?;
        if outline.op == Op::Skipped && plan.columns.iter().any(|own| !self.options.known.contains_key(&own.name)) {
            return Err(Fault::bad(NAMES_NO_ROW));
        }
        plan.add_source_columns(&self.options, &mut self.source_columns);
        // Remembered, so that a later schema gets the same types as it would after a restart.
        for column in plan.columns.iter().filter(|column| column.type_source == TypeSource::Declared) {
            let known = self.options.known.entry(column.name.clone()).or_insert_with(|| column.clone());
            if known.type_source == TypeSource::Inferred {
                *known = column.clone();
            }
            known.unit = column.unit.or(known.unit);
        }
        self.seal().map_err(Fault::bad)?;
        (self.width, self.plan_count) = (plan.width(), self.plan_count + 1);
        self.current = Some((PlanId { value: schema.cloned(), key: key_schema.cloned(), key_form }, plan));
        Ok(key_body)
    }

    /// `event` is called again where the first attempt shows that the types must widen.
    pub(super) fn add(&mut self, rows: &Rows<'_>, event: impl Fn() -> Event) -> Decoded<()> {
        let Some((_, plan)) = &mut self.current else { return Ok(()) };
        match rows.add_to(plan, event(), &self.options, &self.placeholder) {
            Err(Fault::Outgrown) => self.add_with_wider_types(rows, &event())?,
            added => added?,
        }
        self.open_bytes += size_of::<Event>() + 8 * self.width + rows.data_bytes();
        Ok(())
    }

    /// The wider plan replaces the current one only once the record has decoded without a fault.
    #[cold]
    fn add_with_wider_types(&mut self, rows: &Rows<'_>, event: &Event) -> Decoded<()> {
        // A change of columns ends the batch, unless there are many batches already. In that case the open rows get
        // nulls in the new columns, whose number the record's size bounds.
        let open_rows = self.current.as_ref().map_or(0, |(_, plan)| plan.events.len());
        if self.sealed.len() >= MANY_BATCHES && open_rows * rows.bytes <= BATCH_BYTES {
            match self.widen_and_add(rows, event) {
                Err(Fault::Outgrown) => {}
                added => return added,
            }
        }
        self.seal().map_err(Fault::bad)?;
        self.widen_and_add(rows, event)
            .map_err(|fault| if fault == Fault::Outgrown { Fault::bad("its values fit no type") } else { fault })
    }

    fn widen_and_add(&mut self, rows: &Rows<'_>, event: &Event) -> Decoded<()> {
        let Some((_, plan)) = &mut self.current else { return Ok(()) };
        let bodies: Vec<_> = [(Part::Row, rows.before), (Part::Row, rows.row), (Part::Key, rows.key)]
            .into_iter()
            .filter_map(|(part, body)| Some((part, body?)))
            .collect();
        let context = Context::new(rows.is_debezium.then_some(&self.placeholder), rows.bytes);
        // Twice, since a list's later element can widen the type past what an earlier one fits.
        let mut wider =
            plan.clone().grown(&bodies, &context, &self.options)?.grown(&bodies, &context, &self.options)?;
        let is_new = |own: &Column| {
            let mut others = plan.columns.iter().chain(self.options.known.get(&own.name));
            !others.any(|other| other.name == own.name && other.kind == own.kind)
        };
        if event.op == Op::Skipped && wider.columns.iter().any(is_new) {
            return Err(Fault::bad(NAMES_NO_ROW));
        }
        wider.add_source_columns(&self.options, &mut self.source_columns);
        check_sparseness(&wider, &self.options.known, rows)?;
        rows.add_to(&mut wider, event.clone(), &self.options, &self.placeholder)?;
        let inferred = wider.columns.iter().filter(|column| column.type_source == TypeSource::Inferred);
        let changed: Vec<_> = inferred.filter(|column| self.options.known.get(&column.name) != Some(column)).collect();
        self.options.known.extend(changed.into_iter().map(|column| (column.name.clone(), column.clone())));
        let width = wider.width();
        self.open_bytes += 8 * width.saturating_sub(self.width) * wider.events.len();
        (*plan, self.width, self.plan_count) = (wider, width, self.plan_count + 1);
        Ok(())
    }
}

/// Refuses a record that widens a table whose rows would then be nearly all nulls.
fn check_sparseness(wider: &Plan, known: &HashMap<String, Column>, rows: &Rows<'_>) -> Decoded<()> {
    let before: usize = known.values().map(|column| column.kind.leaf_count()).sum();
    let gain = |column: &Column| {
        column.kind.leaf_count().saturating_sub(known.get(&column.name).map_or(0, |own| own.kind.leaf_count()))
    };
    let added: usize = wider.columns.iter().map(gain).sum();
    // Each field has a colon, so this is an upper bound on the number of fields.
    let fields =
        if let Some(Body::Json(text)) = rows.row { memchr::memchr_iter(b':', text.as_bytes()).count() } else { 0 };
    if before == 0 || added == 0 || (added <= MAX_SPARSE_COLUMNS && before + added <= fields + MAX_SPARSE_COLUMNS) {
        return Ok(());
    }
    Err(Fault::bad(format_args!(
        "it adds columns, and the table's rows would then lack more than the limit of {MAX_SPARSE_COLUMNS} columns; give an \
         object that is used as a map the type \"string\" in `column_types`, or name the wanted columns in `include`"
    )))
}
