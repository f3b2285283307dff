//! Takes one table's batches through its route, filter, erasures, computed columns and masks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::erased::{self, KeyHasher};
use super::evaluate::{AtRow, Evaluator};
use super::lacking::Needs;
use super::mask::{Hasher, masked, masked_defaults};
use super::renames::check_renames;
use super::route;
use super::step::{Rows, Step, select};
use crate::change::{Cause, ChangeBatch, Column, ErasedKeys, Event, Flag, Op, RecordFormat, SourceSchema};
use crate::config::{Mask, Mode, TableSettings};
use crate::decode::default_mode;
use crate::error::{Error, Result};

pub struct Shaper {
    settings: Arc<TableSettings>,
    filter: Option<Evaluator>,
    computed: Vec<(String, Evaluator)>,
    masking: Hasher,
}

/// What is known of the table.
pub struct Target<'a> {
    /// None while its first records are to decide.
    pub mode: Option<Mode>,
    pub key: &'a [String],
    /// The names of its columns, to which those of each batch are added.
    pub columns: BTreeSet<String>,
    pub erased: &'a ErasedKeys,
    pub topic_ids: &'a BTreeMap<Arc<str>, String>,
}

#[derive(Default)]
pub struct Shaped {
    pub batches: Vec<ChangeBatch>,
    /// How often null was taken for a value that an event lacks, as the user accepts.
    pub losses: BTreeMap<Cause, u64>,
    /// How many rows the filter has left out.
    pub filtered: u64,
    /// Why it ended early, and the records from there on.
    pub refusal: Option<(Error, Vec<ChangeBatch>)>,
}

impl Shaper {
    pub fn new(settings: &Arc<TableSettings>) -> Result<Self> {
        let shaping = &settings.shaping;
        let computed =
            |(name, own): (&String, _)| Ok((name.clone(), Evaluator::new(format!("`compute.{name}`"), own)?));
        Ok(Self {
            settings: settings.clone(),
            filter: shaping.filter.as_ref().map(|filter| Evaluator::new("`where`".into(), filter)).transpose()?,
            computed: shaping.computed.iter().map(computed).collect::<Result<_>>()?,
            masking: Hasher::new(settings.masking_secret()?.map_or(&[], |secret| secret.0.as_bytes())),
        })
    }

    /// The columns that it reads, and that the table does not store.
    pub fn unstored_columns(&self, erased: &ErasedKeys) -> BTreeSet<String> {
        let (settings, of_erasures) = (&self.settings, erased.lists.keys().flat_map(|list| &list.names));
        let is_stored = |name: &str| {
            let mut kept =
                settings.key.iter().flatten().chain(&settings.order_by).chain(settings.include.iter().flatten());
            let is_listed = kept.any(|own| own == name || settings.renamed.get(own).is_some_and(|new| new == name));
            !settings.exclude.contains(name) && (is_listed || settings.include.is_none())
        };
        let read = settings.shaping.read_columns().chain(of_erasures.map(String::as_str));
        read.filter(|name| !is_stored(name)).map(String::from).collect()
    }

    /// It stops before the first record that it cannot shape.
    pub fn shape(&self, batches: Vec<ChangeBatch>, target: &mut Target<'_>) -> Shaped {
        let shaping = &self.settings.shaping;
        if !shaping.picks_rows()
            && self.computed.is_empty()
            && shaping.masks.is_empty()
            && target.erased.lists.is_empty()
        {
            return Shaped { batches, ..Shaped::default() };
        }
        let (mut shaped, mut batches) = (Shaped::default(), batches.into_iter());
        while let Some(mut batch) = batches.next() {
            while !batch.events.is_empty() {
                match self.shape_batch(batch.clone(), target) {
                    Ok((done, losses, filtered)) => {
                        shaped.filtered += filtered;
                        for (cause, count) in losses {
                            *shaped.losses.entry(cause).or_default() += count;
                        }
                        target.columns.extend(done.columns.iter().map(|column| column.name.clone()));
                        shaped.batches.push(done);
                        break;
                    }
                    // An earlier row may still fail at a later step, so the rest is shaped again.
                    Err((row, error)) => {
                        let Event { at, offset, .. } = batch.events[row].clone();
                        let first = batch.events[..row].iter().rposition(|own| own.offset != offset || own.at != at);
                        let mut dropped = shaped.refusal.take().map_or_else(|| batches.by_ref().collect(), |own| own.1);
                        dropped.push(batch.split_off(first.map_or(0, |before| before + 1)));
                        shaped.refusal = Some((at.locate(error, offset), dropped));
                    }
                }
            }
        }
        shaped
    }

    fn shape_batch(
        &self,
        batch: ChangeBatch,
        target: &Target<'_>,
    ) -> Result<(ChangeBatch, BTreeMap<Cause, u64>, u64), AtRow> {
        let (settings, kafka_key) = (&self.settings, batch.key.clone());
        let own_key = settings.key.as_ref().unwrap_or(&kafka_key);
        let rows = match target.mode.unwrap_or(default_mode(batch.record_format)) {
            Mode::Append => Rows::Appended,
            Mode::Upsert if own_key.is_empty() => Rows::ByValues,
            Mode::Upsert => Rows::ByKey,
        };
        let key =
            own_key.iter().chain(target.key).chain(&settings.order_by).filter(|_| rows != Rows::Appended).collect();
        let mut step = Step { batch, rows, key, losses: BTreeMap::new(), filtered: 0 };
        self.check_key(own_key, rows).map_err(|error| (0, error))?;
        self.check_picked_key(&step, own_key).map_err(|error| (0, error))?;
        check_renames(settings, &mut step, &target.columns)?;
        self.pick_rows(&mut step)?;
        self.compute(&mut step)?;
        let key_only = self.mark_erased(&mut step, target);
        for name in self.unstored_columns(target.erased) {
            if !kafka_key.contains(&name) || settings.key.is_some() || settings.exclude.contains(&name) {
                step.remove_with_nanos(&name);
            }
        }
        step.blank(&key_only).map_err(|error| (0, error))?;
        self.mask(&mut step);
        Ok((step.batch, step.losses, step.filtered))
    }

    fn check_key(&self, key: &[String], rows: Rows) -> Result<()> {
        let shaping = &self.settings.shaping;
        for name in key.iter().filter(|_| rows == Rows::ByKey) {
            if shaping.computed.contains_key(name) {
                return Err(Error::bad_setting(format!("`compute` names {name:?}, which is part of the key")));
            }
            if shaping.masks.get(name).is_some_and(|mask| *mask != Mask::Hash) {
                return Err(Error::bad_setting(format!(
                    "`mask`: {name:?} is part of the key, which takes only \"hash\""
                )));
            }
        }
        Ok(())
    }

    /// A row that is left out deletes the one with its key, which must therefore be the same row of the source.
    fn check_picked_key(&self, step: &Step<'_>, key: &[String]) -> Result<()> {
        let is_checked = step.rows == Rows::ByKey && !self.routes_like_connect(&step.batch);
        let is_dropped =
            |name: &&str| step.batch.key.iter().any(|own| own == name) && key.iter().all(|own| own != name);
        match self.settings.shaping.deciding_columns().find(is_dropped).filter(|_| is_checked) {
            Some(name) => Err(Error::bad_setting(format!(
                "{name:?} picks the table's rows and is part of the source's key, so a row that is left out would delete \
                 another; add it to `key`"
            ))),
            None => Ok(()),
        }
    }

    fn routes_like_connect(&self, batch: &ChangeBatch) -> bool {
        self.settings.routes_like_connect(batch.record_format == RecordFormat::Plain)
    }

    fn pick_rows(&self, step: &mut Step<'_>) -> Result<(), AtRow> {
        let needs_old_row = step.rows == Rows::Appended;
        if let Some(route) = &self.settings.shaping.route {
            let column = if step.batch.place_of(&route.field).is_some() { &route.field } else { route.column() };
            let needs = Needs { reader: "`routing.field`", columns: &[column.to_owned()].into(), needs_old_row };
            step.check(&needs, &self.settings, |_| false)?;
            let values = route::values_of(&step.batch, &route.field).map_err(|error| (0, error))?;
            let passes: Vec<bool> = values.iter().map(|value| value.is_some_and(|value| route.takes(value))).collect();
            if step.rows != Rows::Appended && self.routes_like_connect(&step.batch) {
                step.drop_changes(|row| passes[row]);
            }
            step.leave_out(|row| passes[row]);
        }
        let Some(filter) = &self.filter else { return Ok(()) };
        let needs = Needs { reader: &filter.name, columns: &filter.expression.columns, needs_old_row };
        step.check(&needs, &self.settings, |_| false)?;
        let selection = select(&step.batch.events, |event| step.has_row(event));
        if selection.has_true() {
            let passes = filter.test((&step.batch.columns, &step.batch.arrays), &selection, &|_| false)?;
            let rows = |events: &[Event]| events.iter().filter(|event| event.leaves_row()).count() as u64;
            let before = rows(&step.batch.events);
            step.leave_out(|row| passes.value(row));
            step.filtered = before - rows(&step.batch.events);
        }
        Ok(())
    }

    fn compute(&self, step: &mut Step<'_>) -> Result<(), AtRow> {
        if step.batch.record_format == RecordFormat::Unknown {
            return Ok(());
        }
        let mut results = Vec::new();
        for (name, evaluator) in &self.computed {
            let needs = Needs { reader: &evaluator.name, columns: &evaluator.expression.columns, needs_old_row: false };
            if step.batch.place_of(name).is_some() && !needs.columns.contains(name) {
                let problem =
                    "the source has a column of that name, which the expression does not read; choose another";
                return Err((0, Error::bad_setting(format!("{}: {problem}", evaluator.name))));
            }
            let rows = step.rows;
            let keeps_value = |event: &Event| rows == Rows::ByKey && needs.are_unchanged(event);
            step.check(&needs, &self.settings, keeps_value)?;
            // A delete's old row can be made up, apart from its key.
            let events = &step.batch.events;
            let is_made_up = |row: usize| !events[row].op.writes_row() && rows != Rows::ByValues;
            let has_values = |own: &Event| matches!(own.op, Op::Delete | Op::Before) || own.op.writes_row();
            let selection = select(events, |own| has_values(own) && !own.has(Flag::LeftOut) && !keeps_value(own));
            let (column, array) =
                evaluator.evaluate((&step.batch.columns, &step.batch.arrays), &selection, &is_made_up)?;
            let unselected = arrow::compute::not(&selection).and_then(|rows| arrow::compute::nullif(&array, &rows));
            let kept: Vec<usize> = (0..events.len()).filter(|row| keeps_value(&events[*row])).collect();
            results.push((
                Column { name: name.clone(), ..column },
                unselected.map_err(|error| (0, error.into()))?,
                kept,
            ));
        }
        for (column, array, kept) in results {
            step.make_available(&column.name);
            for row in kept {
                let event = &mut step.batch.events[row];
                event.unavailable = Some(event.unavailable().iter().chain([&column.name]).cloned().collect());
            }
            match step.batch.place_of(&column.name) {
                Some(at) => (step.batch.columns[at], step.batch.arrays[at]) = (column, array),
                None => {
                    step.batch.columns.push(column);
                    step.batch.arrays.push(array);
                }
            }
        }
        Ok(())
    }

    /// Returns the later deletes of erased rows, whose old rows must go too.
    fn mark_erased(&self, step: &mut Step<'_>, target: &Target<'_>) -> Vec<usize> {
        let (hasher, mut key_only) = (KeyHasher::new(&target.erased.salt), Vec::new());
        for (list, keys) in &target.erased.lists {
            let (columns, arrays) = erased::values_of(list, &step.batch, &self.settings, &self.masking);
            for (row, event) in step.batch.events.iter_mut().enumerate().filter(|(_, event)| event.op != Op::Truncate) {
                match keys.get(&hasher.hash(&columns, &arrays, row)) {
                    Some(cutoff) if cutoff.covers(event, target.topic_ids) => {
                        event.flags |= Flag::Erased as u8 | Flag::LeftOut as u8;
                    }
                    Some(_) if event.op.writes_row() || event.has(Flag::LeftOut) => {}
                    // It needs its values to find a row that has come back since.
                    Some(_) if step.rows == Rows::ByValues => event.flags |= Flag::Erased as u8,
                    Some(_) => key_only.push(row),
                    None => {}
                }
            }
        }
        key_only
    }

    fn mask(&self, step: &mut Step<'_>) {
        let shaping = &self.settings.shaping;
        for (name, mask) in &shaping.masks {
            let Some(at) = step.batch.place_of(name) else { continue };
            let nanos = step.nanos_of(name);
            (step.batch.columns[at], step.batch.arrays[at]) =
                masked(*mask, &self.masking, &step.batch.columns[at], &step.batch.arrays[at]);
            if let Some(nanos) = nanos {
                step.remove_column(&nanos);
            }
            if *mask == Mask::Null {
                step.make_available(name);
            }
        }
        let mut last: Option<(i64, Option<Arc<SourceSchema>>)> = None;
        for schema in
            step.batch.events.iter_mut().filter_map(|event| event.schema.as_mut()).filter(|_| !shaping.masks.is_empty())
        {
            last.take_if(|(id, _)| *id != schema.id);
            let (_, masked) =
                last.get_or_insert_with(|| (schema.id, masked_defaults(schema, shaping, &self.masking).map(Arc::new)));
            if let Some(masked) = masked {
                *schema = masked.clone();
            }
        }
    }
}
