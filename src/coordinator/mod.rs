//! The coordinator: it ties a table's Kafka offsets to Iceberg snapshots, and decides where reading resumes.
//!
//! It creates or adopts the main table, and appends decoded batches to the changelog, or in append mode to the main
//! table. It uses the catalog and the storage, and asks the source about topics and offsets. It does not consume the
//! topics.
//!
//! Records and their offsets are committed in one snapshot. An append commits only if each partition that it advances
//! was read from the stored offset. That check is the fence: two workers that read the same partition cannot store a
//! record twice. If Kafka no longer has the stored offsets, the table stops, unless `accept_gap` is set.

pub mod adoption;
mod append;
mod decide;
pub mod exclusion;
mod extras;
mod layout;
mod prepare;
mod previous_sink;
pub mod setup;
pub mod shaping;
mod shard;
mod write_defaults;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use iceberg::TableUpdate;

use self::append::{Appended, evolve_for};
use self::decide::{Fence, fence, find_gap_before_dump, find_loss, past_loss, start_on_demand, stop_before};
pub use self::decide::{Span, Spans};
use self::extras::add_extra_columns;
pub use self::extras::free_name;
pub use self::previous_sink::{PreviousSink, TakenTable, TakeoverStart, marks, own_mark};
use crate::catalog::Catalog;
use crate::change::{Cause, ChangeBatch, Column, ErasedKeys, Flag, Offsets, RecordFormat};
use crate::changelog::{self, CachedFile};
use crate::config::{Config, Mode, NewFields, Start, TableName, TableSettings, prefix_of};
use crate::decode::Options;
use crate::error::{Error, Result};
use crate::source::Source;
use crate::stored_state;
use crate::table::evolve::Evolution;
use crate::table::profile::{self, Profile};
use crate::table::state::State;
use crate::table::{Change, Edit, Table};
use crate::transform::{self, RouteFinder, RouteStart, Shaper};

pub enum Flushed {
    /// With the rows of the changelog's new file, if they can be cached for the materializer.
    Stored(Option<CachedFile>),
    /// There is no table yet, and these batches cannot make one.
    Waiting(Vec<ChangeBatch>),
    /// Someone else has moved the offsets.
    Fenced,
    /// What came before the offending batch is stored.
    Refused(Error),
}

#[derive(Clone)]
pub struct Coordinator {
    name: TableName,
    config: Arc<Config>,
    settings: Arc<TableSettings>,
    catalog: Arc<dyn Catalog>,
    topics: BTreeSet<Arc<str>>,
    main: Option<Table>,
    /// None until Frazil has created or adopted the table.
    pub profile: Option<Profile>,
    changelog: Option<Table>,
    /// Where a table that has no offsets begins.
    origin: State,
    /// Whether the user or a takeover has decided that.
    has_start: bool,
    /// The first offset of each partition that has lost its start, for a table that is to hold all of its topics.
    expired: Offsets,
    /// The columns that `layout.evolve` has kept out, each of which is reported once.
    left_out: BTreeSet<String>,
    shaper: Arc<Shaper>,
    erased: Arc<ErasedKeys>,
    /// That of the table that flushes go to, from before `erased` was loaded.
    generation: u32,
    /// Only for the table of routes.
    finder: Option<RouteFinder>,
}

impl Coordinator {
    /// Loads the table and changes nothing.
    pub async fn inspect(
        config: &Arc<Config>,
        catalog: &Arc<dyn Catalog>,
        name: &TableName,
        topics: &BTreeSet<Arc<str>>,
    ) -> Result<Self> {
        let (settings, mut main) = shaping::load_routed(config, catalog, name, topics).await?;
        let profile = main.as_ref().map(|main| Profile::of(main.metadata())).transpose()?.flatten();
        if let Some(main) = &mut main {
            if profile.is_none() {
                adoption::check_consent(config, main)?;
                adoption::check_file_formats(&main.contents().await?)?;
            }
            main.check_unencrypted()?;
            adoption::check_branch(main)?;
            previous_sink::check_sink_stayed_stopped(main)?;
            main.check_owner().await?;
        }
        profile::check_unencrypted(
            &settings.creation.properties.clone().into_iter().chain(settings.properties.clone()).collect(),
        )?;
        setup::check_catalog(&**catalog, &settings, main.as_ref())?;
        let earlier = profile.iter().flat_map(|profile| &profile.topics).map(String::as_str);
        Config::check_sharing(name, &settings, topics.iter().map(AsRef::as_ref).collect(), earlier.collect())?;
        let settings = layout::with_table_key(settings, main.as_ref());
        Ok(Self {
            name: name.clone(),
            config: config.clone(),
            has_start: settings.start.is_some(),
            shaper: Arc::new(Shaper::new(&settings)?),
            erased: settings.erased.clone(),
            generation: 0,
            finder: Self::finder_for(config, name),
            settings,
            catalog: catalog.clone(),
            topics: topics.clone(),
            main,
            profile,
            changelog: None,
            origin: State::default(),
            expired: Offsets::default(),
            left_out: BTreeSet::new(),
        })
    }

    /// Prepares the table for flushes. For one that Frazil has not written, it decides the starting offsets.
    /// `found_at` is for one that is made on demand.
    pub async fn open(
        &mut self,
        source: &dyn Source,
        previous_sink: Option<&dyn PreviousSink>,
        found_at: Option<RouteStart>,
    ) -> Result<()> {
        if self.profile.is_some() {
            return self.align_table(None).await;
        }
        let found_at = found_at.filter(|found| !found.start.is_empty());
        if let Some((table, sink)) =
            self.to_take_over().zip(previous_sink).filter(|_| found_at.is_none() || self.main.is_some())
        {
            let start = sink.start_of(&table, source).await?;
            (self.origin.offsets, self.has_start) = (start.offsets, start.is_resumed);
            self.origin.offsets.raise_to(&found_at.unwrap_or_default().start);
        } else if let Some(found) = found_at {
            self.origin.offsets = match self.settings.mode {
                Some(Mode::Append) => found.start,
                _ => start_on_demand(&found, &source.view().borrow().topics, source.cluster().is_none()),
            };
        } else if let Some(start) = self.settings.start.filter(|start| *start != Start::Earliest) {
            for topic in &self.topics {
                self.origin.offsets.raise_to(&source.resolve_start(topic, start).await?);
            }
        } else {
            let view = source.view().borrow().clone();
            self.expired = view
                .partitions(&self.topics)
                .filter(|(_, held)| held.start > 0)
                .map(|(at, held)| (at, held.start))
                .collect();
            return Ok(());
        }
        self.pin_origin().await
    }

    /// None unless the table is still to be taken over from another sink.
    pub fn to_take_over(&self) -> Option<TakenTable<'_>> {
        let table = TakenTable { config: &self.config, name: &self.name, main: self.main(), topics: &self.topics };
        (self.profile.is_none() && self.settings.start == Some(Start::Connect)).then_some(table)
    }

    /// Stores the starting offsets in a table that exists. The first ones stay, unless they are a previous sink's,
    /// which may have run again since.
    async fn pin_origin(&mut self) -> Result<()> {
        let (origin, follows_sink) = (self.origin.to_json(None)?, self.settings.start == Some(Start::Connect));
        let is_pinned = |main: &Table| {
            main.metadata().properties().get(profile::ORIGIN).is_some_and(|pinned| !follows_sink || *pinned == origin)
        };
        let Some(main) = &mut self.main else { return Ok(()) };
        let pin = |main: &Table| {
            if Profile::of(main.metadata())?.is_some() {
                return Err(Error::stale("another worker adopted it first"));
            }
            let updates =
                vec![TableUpdate::SetProperties { updates: [(profile::ORIGIN.to_owned(), origin.clone())].into() }];
            Ok(Change::metadata(vec![main.head_unchanged()], updates).filter(|_| !is_pinned(main)))
        };
        main.commit_metadata(pin).await.map(drop)
    }

    async fn align_table(&mut self, adopted: Option<&Profile>) -> Result<()> {
        let is_in_group = self.is_in_group();
        let Some(main) = &mut self.main else { return Ok(()) };
        main.check_unencrypted()?;
        let exclusions = exclusion::examine(main).await?;
        // The rules are stored even if the table then stops, so that `frazil purge` and every later command know them.
        let profile = setup::align(main, &self.settings, &self.topics, adopted, &exclusions.properties).await?;
        main.update_owner().await?;
        exclusions.check(main)?;
        if !self.settings.is_copy {
            shaping::align(main).await?;
        }
        if profile.mode == Mode::Upsert || (is_in_group && profile.records != RecordFormat::Plain) {
            let loaded = changelog::load(main).await?;
            if let Some(changelog) = loaded.as_ref().filter(|_| profile.mode == Mode::Upsert) {
                stored_state::positions::store_after_rollback(main, changelog, self.config.memory_limit / 32).await?;
            }
            let mut changelog = changelog::open(main, loaded).await?;
            // Nanosecond columns go through the changelog too.
            let format_version = main.metadata().format_version();
            let upgrade = |changelog: &Table| {
                let is_behind = changelog.metadata().format_version() < format_version;
                Ok(Change::metadata(Vec::new(), vec![TableUpdate::UpgradeFormatVersion { format_version }])
                    .filter(|_| is_behind))
            };
            changelog.commit_metadata(upgrade).await?;
            self.changelog = Some(changelog);
        }
        self.profile = Some(profile);
        self.load_for_shaping().await
    }

    fn is_in_group(&self) -> bool {
        self.topics.iter().any(|topic| self.config.group_of(&self.name, topic).is_some())
    }

    /// A table whose topic was renamed on its way would otherwise run ahead of its group, and nobody would know.
    fn check_group(&self, batches: &[ChangeBatch]) -> Result<()> {
        let settings = &self.config.transactions;
        if settings.topics.is_empty() || settings.lists(&self.name) || self.finder.is_some() {
            return Ok(());
        }
        let mut events = batches.iter().filter_map(|batch| batch.events.iter().find(|own| own.transaction.is_some()));
        let stray = events.find_map(|event| {
            let group = settings.topics.iter().find(|group| Some(prefix_of(group)) == event.server())?;
            (self.config.group_of(&self.name, &event.at.topic) != Some(group)).then_some((group, &event.at.topic))
        });
        let Some((group, topic)) = stray else { return Ok(()) };
        Err(Error::bad_setting(format!(
            "topic {topic} has changes of the transactions in {group}, which its name does not show; under \
             [transactions.tables], set \"{}\" = \"{group}\", or \"\" to leave the table out of that group",
            self.name
        )))
    }

    pub fn has_changelog(&self) -> bool {
        self.changelog.is_some()
    }

    pub fn settings(&self) -> &Arc<TableSettings> {
        &self.settings
    }

    /// The names in the settings that need no search among the source's columns.
    pub fn checked_names(&self) -> BTreeSet<String> {
        let Some(metadata) = self.main.as_ref().map(Table::metadata) else { return BTreeSet::new() };
        let mut found = profile::names_in(metadata, profile::FOUND);
        found.retain(|name| !self.settings.exclude.contains(name));
        &found | &profile::checked_exclusions(metadata)
    }

    /// Remembers that these names are columns of the source, which may drop them later.
    pub async fn record_names(&mut self, found: BTreeSet<String>) -> Result<()> {
        let Some(main) = self.main.as_mut().filter(|_| !found.is_empty() && self.profile.is_some()) else {
            return Ok(());
        };
        let (excluded, others): (BTreeSet<_>, _) =
            found.into_iter().partition(|name| self.settings.exclude.contains(name));
        let mut properties = HashMap::new();
        for (property, names) in
            [(profile::EXCLUDED, excluded), (profile::FOUND, others)].into_iter().filter(|own| !own.1.is_empty())
        {
            let all = &profile::names_in(main.metadata(), property) | &names;
            properties.insert(property.to_owned(), serde_json::to_string(&all)?);
        }
        main.set_properties(properties).await
    }

    pub fn main(&self) -> Option<&Table> {
        self.main.as_ref()
    }

    pub fn release_history(&mut self, allowed_bytes: usize) {
        for table in self.changelog.iter_mut().chain(&mut self.main) {
            table.release_history(allowed_bytes);
        }
    }

    /// The table that flushes go to.
    pub fn target_mut(&mut self) -> Option<&mut Table> {
        self.changelog.as_mut().or(self.main.as_mut())
    }

    fn target(&self) -> Option<&Table> {
        self.changelog.as_ref().or(self.main.as_ref())
    }

    /// The offsets that are stored, from which reading resumes.
    pub fn stored(&self) -> Result<State> {
        self.target().map_or_else(|| Ok(self.origin.clone()), Table::state)
    }

    /// Stops the table if Kafka no longer has what comes after its offsets.
    pub async fn check_log(&mut self, source: &dyn Source) -> Result<()> {
        for name in self.topics.clone() {
            let stored = self.stored()?;
            let seen = source.view().borrow().topics.get(&name).cloned();
            // The view may be slightly out of date, so a loss that it shows is confirmed with Kafka.
            let Some(seen) = seen.filter(|topic| find_loss(&stored, &name, topic).is_some()) else { continue };
            let (loss, topic) = match source.current(&name).await? {
                Some(topic) => (find_loss(&stored, &name, &topic), topic),
                None => (find_gap_before_dump(&stored, &name, &seen), seen),
            };
            let Some(loss) = loss else { continue };
            if self.main.is_none() {
                return Err(Error::bad_setting(format!(
                    "`start` names an offset that topic {name} does not have; use \"earliest\""
                )));
            }
            let Some(main) = self.main.as_mut().filter(|_| self.settings.skips_gaps()) else {
                return Err(loss.to_error(&name));
            };
            main.reload_history().await?;
            if !main.state()?.offsets.covers(&stored.offsets) {
                return Err(Error::outage("it skips a gap in its topic once its changelog is applied"));
            }
            tracing::warn!(table = %self.name, topic = %name, "table {}: skipping a gap in topic {name}, as its settings allow; changes in it are lost",
                self.name
            );
            let state = past_loss(stored_state::expand(main, main.state()?).await?, &name, &topic, &loss);
            let edit =
                Edit { state: stored_state::bound(main, State { point: None, ..state }).await?, ..Edit::default() };
            main.commit_on_head(edit).await?.ok_or_else(|| Error::stale("it changed while a gap was being skipped"))?;
            self.align_table(None).await?;
        }
        Ok(())
    }

    /// Catches up with other writers, and with a rollback or a dropped changelog. Returns whether what was decoded
    /// still fits.
    pub async fn refresh(&mut self) -> Result<bool> {
        let (Some(main), Some(_)) = (&mut self.main, &self.profile) else {
            let now = Self::inspect(&self.config, &self.catalog, &self.name, &self.topics).await?;
            return Ok(now.profile.is_none() && now.main.is_some() == self.main.is_some());
        };
        main.refresh().await?;
        main.check_unencrypted()?;
        if main.settings().rules != self.settings.rules {
            return Ok(false);
        }
        let Some(changelog) = &mut self.changelog else { return Ok(main.generation() == self.generation) };
        changelog.refresh().await?;
        Ok(changelog.generation() == self.generation && changelog::continues(&changelog.state()?, &main.state()?))
    }

    /// The source's columns as they are stored.
    fn known_columns(&self) -> Result<Vec<Column>> {
        match (&self.changelog, &self.main) {
            (Some(changelog), _) => changelog::row_columns(changelog),
            (None, main) => main.as_ref().map_or(Ok(Vec::new()), Table::columns),
        }
    }

    pub fn decoder_options(&self) -> Result<Options> {
        let framing = self.config.registry.as_ref().map(|registry| registry.framing);
        if let Some(finder) = &self.finder {
            return Ok(self.options_of_finder(finder, framing));
        }
        let mut known = Evolution::new(self.known_columns()?, &self.settings.renamed).columns;
        known.retain(|column| !self.settings.shaping.retypes(&column.name));
        let of_main = self.main.as_ref().map(Table::columns).transpose()?.unwrap_or_default();
        for column in of_main.into_iter().filter(|column| column.write_default.is_some()) {
            if let Some(own) = known.iter_mut().find(|own| own.name == column.name) {
                own.write_default = column.write_default;
            }
        }
        let identifiers =
            self.main.as_ref().map(|main| profile::identifier_names(main.metadata())).filter(|names| !names.is_empty());
        Ok(Options {
            settings: self.settings.clone(),
            framing,
            unstored: self.shaper.unstored_columns(&self.erased),
            known: known.into_iter().map(|column| (column.name.clone(), column)).collect(),
            record_format: self.profile.as_ref().map_or(RecordFormat::Unknown, |profile| profile.records),
            mode: self.profile.as_ref().map(|profile| profile.mode).or(self.settings.mode),
            key: self.profile.as_ref().map(|profile| profile.key.clone()).or(identifiers),
            follows_kafka_key: self.main.as_ref().is_none_or(|main| main.property(profile::CREATED) == Some(true)),
            reads_transactions: !self.config.transactions.topics.is_empty(),
        })
    }

    /// The profile and columns that the table has, or would get from these batches. None if they do not tell.
    pub async fn plan(&self, batches: &[ChangeBatch]) -> Result<Option<(Profile, Vec<Column>)>> {
        let mut telling: Vec<ChangeBatch> = batches
            .iter()
            .filter(|batch| batch.record_format != RecordFormat::Unknown && !batch.columns.is_empty())
            .map(ChangeBatch::emptied)
            .collect();
        let profile = match (&self.profile, &self.main, telling.first()) {
            (Some(profile), Some(main), _) => setup::wanted_profile(main, &self.settings, &self.topics, profile)?,
            (.., None) => return Ok(None),
            (_, None, Some(first)) => setup::first_profile(&self.settings, &self.topics, first, Vec::new()),
            (None, Some(main), Some(first)) => {
                let profile = setup::first_profile(
                    &self.settings,
                    &self.topics,
                    first,
                    profile::identifier_names(main.metadata()),
                );
                adoption::check_start(main, &profile, batches, self.has_start)?;
                setup::wanted_profile(
                    main,
                    &self.settings,
                    &self.topics,
                    &Profile { deletes: setup::existing_format(main).await?, ..profile },
                )?
            }
        };
        if profile.mode == Mode::Upsert && profile.key.is_empty() {
            // A delete that misses its row asks which columns came later, so they must not be in the first schema.
            telling.truncate(1);
        }
        let (source, _) = evolve_for(
            self.known_columns()?,
            &self.settings,
            telling.iter().map(|batch| batch.columns.as_slice()),
            &BTreeSet::new(),
        );
        let mut whole = ChangeBatch {
            columns: source.columns,
            arrays: Vec::new(),
            events: Vec::new(),
            key: Vec::new(),
            record_format: profile.records,
        };
        if self.main.is_none() {
            add_extra_columns(&mut whole, &self.settings, &profile)?;
            whole.columns.extend(extras::version_columns().into_iter().filter(|_| profile.keeps_versions));
        }
        Ok(Some((profile, whole.columns)))
    }

    /// Creates or adopts the table, if the batches tell what it is.
    pub async fn establish(&mut self, batches: &[ChangeBatch]) -> Result<()> {
        let Some((profile, columns)) = self.plan(batches).await? else { return Ok(()) };
        if self.main.is_none() {
            let is_debezium = profile.mode == Mode::Upsert && profile.records != RecordFormat::Plain;
            let origin = State {
                expired: if is_debezium { self.expired.clone() } else { Offsets::default() },
                shaping: transform::record(&self.settings)?,
                ..self.origin.clone()
            };
            let table = setup::new_table(&self.settings, &profile, &columns, &origin)?;
            let main = Table::create(&self.catalog, &self.name, &self.settings, table).await?;
            if Profile::of(main.metadata())?.is_none() {
                return Err(Error::stale("someone else created it first"));
            }
            self.main = Some(main);
        }
        self.align_table(Some(&profile)).await?;
        tracing::info!(table = %self.name,
            "table {}: writing {} ({})",
            self.name,
            profile.topics.iter().cloned().collect::<Vec<_>>().join(", "),
            profile.describe()
        );
        // The winner of a race may have seen other records first.
        if self.profile.as_ref().is_some_and(|won| won.mode != profile.mode) {
            Err(Error::stale("another worker created it first"))
        } else {
            Ok(())
        }
    }

    fn keep_known_columns(&mut self, batches: &mut [ChangeBatch]) -> Result<()> {
        let new_fields = self.settings.layout.as_ref().map_or(NewFields::Added, |layout| layout.evolve);
        let Some(main) = self.main.as_ref().filter(|_| new_fields != NewFields::Added) else { return Ok(()) };
        let columns = Evolution::new(main.columns()?, &self.settings.renamed).columns;
        for batch in batches {
            for path in layout::keep_known_columns(batch, &columns)? {
                if new_fields == NewFields::Refused {
                    return Err(Error::stop(format!(
                        "its records have the field {path:?}, and it has no such column; set \
                         iceberg.tables.evolve-schema-enabled (or `layout.evolve`) to true to add such columns, or to \
                         false to leave their values out"
                    )));
                }
                if self.left_out.insert(path.clone()) {
                    tracing::warn!(table = %self.name,
                        "table {}: it has no column {path:?}, and its schema may not evolve, so those values are left out",
                        self.name
                    );
                }
            }
        }
        Ok(())
    }

    /// Stores batches that are prepared, and the offsets up to which they were read. `spans` ends up at what was stored.
    pub async fn flush(
        &mut self,
        mut batches: Vec<ChangeBatch>,
        losses: BTreeMap<Cause, u64>,
        spans: &mut Spans,
        topic_ids: &BTreeMap<Arc<str>, String>,
    ) -> Result<Flushed> {
        if let Some(routing) = &self.config.routing {
            for batch in batches.iter() {
                layout::check_route(routing, &self.settings, batch)?;
            }
        }
        self.check_group(&batches)?;
        let generation = self.generation;
        if self.profile.is_none() {
            self.establish(&batches).await?;
        }
        let Some(profile) = self.profile.clone() else { return Ok(Flushed::Waiting(batches)) };
        let epoch = self.stored()?.epoch;
        if let Some(target) = self.changelog.as_mut().or(self.main.as_mut()) {
            target.reload_history().await?;
        }
        let has_erasure = self.target().is_some_and(|target| target.generation() != generation);
        if fence(&self.stored()?.offsets, spans) == Fence::Moved || self.stored()?.epoch != epoch || has_erasure {
            return Ok(Flushed::Fenced);
        }
        if let Some(main) = &self.main {
            // These batches were decoded under rules that someone has changed since.
            if main.settings().rules != self.settings.rules {
                return Ok(Flushed::Fenced);
            }
            previous_sink::check_sink_stayed_stopped(main)?;
        }
        self.keep_known_columns(&mut batches)?;
        for batch in batches.iter_mut() {
            if self.changelog.is_none() {
                batch.retain(|event| !event.has(Flag::LeftOut))?;
            }
            add_extra_columns(batch, &self.settings, &profile)?;
        }
        batches.retain(|batch| !batch.events.is_empty());
        if let Some(own) = &self.settings.shard {
            shard::keep_own(own, profile.mode, &mut batches)?;
        }
        let (evolution, refusal) = evolve_for(
            self.known_columns()?,
            &self.settings,
            batches.iter().map(|batch| batch.columns.as_slice()),
            &BTreeSet::new(),
        );
        let refusal = refusal.map(|(at, error)| {
            let dropped = batches.split_off(at);
            stop_before(spans, &dropped);
            dropped[0].events.first().map_or(error.clone(), |event| event.at.locate(error, event.offset))
        });
        if let Some(changelog) = &mut self.changelog {
            changelog::schemas::store(changelog, &batches).await?;
            let names: Vec<String> = evolution.columns.into_iter().map(|column| column.name).collect();
            let has_no_key =
                |batch: &&mut ChangeBatch| self.settings.key.as_ref().map_or(batch.key.is_empty(), Vec::is_empty);
            for batch in batches.iter_mut().filter(has_no_key) {
                extras::mark_dropped_columns(batch, &names);
            }
            if let Some(main) = &self.main {
                write_defaults::apply(&mut batches, &main.columns()?, &self.settings)?;
            }
            batches = batches.into_iter().map(changelog::with_event_columns).collect();
        }
        let main = self.main.as_ref().filter(|_| self.changelog.is_some() && !profile.keeps_versions);
        let sharing = main.map(|main| append::sharing_with(main, &profile.key, &batches)).unwrap_or_default();
        let Some(target) = self.changelog.as_mut().or(self.main.as_mut()) else { return Ok(Flushed::Fenced) };
        let Appended::Stored(cached) =
            append::append(target, &self.settings, batches, sharing, losses, spans, topic_ids).await?
        else {
            return Ok(Flushed::Fenced);
        };
        for span in spans.values_mut() {
            span.from = span.to;
        }
        Ok(refusal.map_or(Flushed::Stored(cached.filter(|_| self.changelog.is_some())), Flushed::Refused))
    }
}
