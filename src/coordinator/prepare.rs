//! Makes a table's rows of decoded batches: it has them shaped, or searched for the names of new tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Coordinator;
use super::decide::{Spans, stop_before};
use crate::change::{Cause, ChangeBatch, Event, Flag, RecordFormat};
use crate::config::{Config, Framing, Mode, TableName, TableSettings};
use crate::decode::Options;
use crate::error::{Error, Result};
use crate::stored_state;
use crate::table::{Table, profile};
use crate::transform::{self, FoundRoutes, RouteFinder, Shaped, Target};

/// Batches that are ready for `Coordinator::flush`.
#[derive(Default)]
pub struct Prepared {
    pub batches: Vec<ChangeBatch>,
    pub losses: BTreeMap<Cause, u64>,
    pub filtered: u64,
    /// Records that name no table, each with the cause.
    pub bad_records: Vec<(Event, String)>,
    /// Why the spans end early.
    pub refusal: Option<Error>,
}

impl Coordinator {
    /// Loads what shaping needs beside the settings. The generation is read first, since an erasure raises that last.
    pub(super) async fn load_for_shaping(&mut self) -> Result<()> {
        self.generation = self.target().map_or(0, Table::generation);
        let Some(main) = &mut self.main else { return Ok(()) };
        if self.generation > 0 {
            main.refresh().await?;
        }
        if !self.settings.is_copy {
            self.erased = Arc::new(stored_state::erased::load(main).await?);
        }
        transform::check_masks(&self.erased, &self.settings, &transform::record(&self.settings)?)?;
        if main.property::<i64>(profile::ERASING).is_some_and(|first| first > 0) {
            tracing::warn!(table = %self.name, "table {}: an erasure has not ended; unless `frazil erase` is running, run it again", self.name);
        }
        if let Some(finder) = &mut self.finder {
            finder.known = stored_state::routes::read(main, &self.topics).await?.into_keys().collect();
        }
        Ok(())
    }

    pub(super) fn finder_for(config: &Config, name: &TableName) -> Option<RouteFinder> {
        let routing = config.routing.clone().filter(|_| config.routes_table() == Some(name))?;
        let reserved = config.tables_with_own_topics().cloned().collect();
        Some(RouteFinder {
            routing,
            known: BTreeSet::new(),
            reserved,
            skips_bad_records: config.dead_letters.is_some(),
        })
    }

    /// The table of routes needs only one field, and must not refuse what a table's own settings would take.
    pub(super) fn options_of_finder(&self, finder: &RouteFinder, framing: Option<Framing>) -> Options {
        let mut settings = TableSettings::clone(self.config.default_settings());
        settings.accept.extend(self.config.tables.values().flat_map(|own| own.accept.iter().copied()));
        if settings.layout.is_some() && settings.key.is_none() {
            // Each table may have id columns of its own.
            settings.mode = Some(Mode::Append);
            settings.accept.extend([Cause::UnavailableValue, Cause::MissingDocument]);
        }
        let field = &finder.routing.field;
        let unstored = [field.as_str()].into_iter().chain(field.split('.').next()).map(String::from).collect();
        Options { unstored, ..Options::without_table(Arc::new(settings), framing) }
    }

    /// A bad record may be a replay of an erased row.
    pub fn has_erasures(&self) -> bool {
        !self.erased.lists.is_empty()
    }

    /// Where the table of routes began, and how far it is, as JSON.
    fn searched_offsets(&self) -> Result<[String; 2]> {
        let origin = self.main().map_or_else(|| Ok(self.origin.clone()), |main| profile::origin(main.metadata()))?;
        Ok([serde_json::to_string(&origin.offsets)?, serde_json::to_string(&self.stored()?.offsets)?])
    }

    fn find_routes(
        finder: &mut RouteFinder,
        batches: Vec<ChangeBatch>,
        [origin, start]: &[String; 2],
    ) -> (Shaped, Vec<(Event, String)>) {
        let (mut found, mut batches, mut refusal) = (FoundRoutes::default(), batches.into_iter(), None);
        while let Some(mut batch) = batches.next() {
            if let Err((row, error)) = finder.find(&batch, &mut found) {
                let error = batch.events[row].at.locate(error, batch.events[row].offset);
                refusal = Some((error, batches.by_ref().chain([batch.split_off(row)]).collect()));
            }
        }
        (Shaped { batches: Vec::from_iter(found.rows(origin, start)), refusal, ..Shaped::default() }, found.bad_records)
    }

    /// Makes the table's rows of decoded batches. `spans` end before a record that stops the table.
    pub fn prepare(
        &mut self,
        batches: Vec<ChangeBatch>,
        spans: &mut Spans,
        topic_ids: &BTreeMap<Arc<str>, String>,
    ) -> Result<Prepared> {
        let mode = self.profile.as_ref().map(|profile| profile.mode).or(self.settings.mode);
        let searched = if self.finder.is_some() { self.searched_offsets()? } else { Default::default() };
        let (mut shaped, bad_records) = match &mut self.finder {
            Some(finder) => Self::find_routes(finder, batches, &searched),
            None => {
                let columns = self
                    .known_columns()?
                    .into_iter()
                    .map(|own| self.settings.renamed.get(&own.name).cloned().unwrap_or(own.name));
                let key = self.profile.as_ref().map(|profile| profile.renamed_key(&self.settings)).unwrap_or_default();
                let mut target =
                    Target { mode, key: &key, columns: columns.collect(), erased: &self.erased, topic_ids };
                (self.shaper.shape(batches, &mut target), Vec::new())
            }
        };
        // Records of other kinds, which go to other tables, must not give this one its columns.
        if self.settings.shaping.route.is_some() && !self.is_in_group() {
            let appends =
                |batch: &ChangeBatch| mode.unwrap_or(crate::decode::default_mode(batch.record_format)) == Mode::Append;
            let is_others = |batch: &ChangeBatch| {
                (appends(batch) || self.settings.routes_like_connect(batch.record_format == RecordFormat::Plain))
                    && batch.events.iter().all(|event| event.has(Flag::LeftOut))
            };
            shaped.batches.retain(|batch| !is_others(batch));
        }
        let refusal = shaped.refusal.map(|(error, dropped)| {
            stop_before(spans, &dropped);
            error
        });
        Ok(Prepared { batches: shaped.batches, losses: shaped.losses, filtered: shaped.filtered, bad_records, refusal })
    }

    /// The rows that a sample of records would give.
    pub fn prepare_sample(&mut self, batches: Vec<ChangeBatch>) -> Result<Vec<ChangeBatch>> {
        let Prepared { batches, refusal, .. } = self.prepare(batches, &mut Spans::new(), &BTreeMap::new())?;
        refusal.map_or(Ok(batches), Err)
    }
}
