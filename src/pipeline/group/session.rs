//! What a group's task knows between rounds. It starts from the newest point, and ends when someone else changes a table.

use std::sync::{Arc, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use super::ends::RecentEnds;
use super::identity::Group;
use super::member::{Counted, Footing, Member, Part, Standing, footing};
use super::reader::{Reader, Shared};
use crate::change::Offsets;
use crate::config::{Shares, prefix_of};
use crate::error::{Error, Result};
use crate::observe::WaitingFor;
use crate::pipeline::materialize::{PRODUCER_DELAY, open_materializer};
use crate::stored_state::points::{self, Newest, Row};
use crate::table::Table;
use crate::table::profile::Profile;
use crate::transactions::{Contents, Log, REMEMBERED_RECORDS, Run, Scan, ScanLimits};
use crate::{changelog, clock, stored_state};

const MIN_RUNS: usize = 1024;

pub struct Session {
    pub group: Arc<Group>,
    /// None until the first point creates it.
    pub points: Option<Table>,
    /// Number 0 before the first.
    pub newest: Newest,
    pub rows: Vec<Row>,
    pub shared: Arc<Shared>,
    reader: Option<Reader>,
    pub ends: RecentEnds,
    /// Whether the END of every transaction after the newest point is still there to be read.
    has_all_ends: bool,
    pub waiting_for: Option<WaitingFor>,
    /// The last point that got a tag, and when.
    pub tagged: Option<(i64, Instant)>,
    pub orphans_sought: Option<Instant>,
    /// The table that kept the last point from being committed.
    pub blocked: Option<usize>,
    /// Since when it has waited for something without a new point.
    pub waits_since: Option<Instant>,
}

impl Session {
    pub async fn open(group: &Arc<Group>, members: &mut [Member]) -> Result<Self> {
        let points = points::load(&group.catalog, &group.process.config.settings_of(&points::name())).await?;
        let newest = points.as_ref().map(|table| points::newest(table, &group.topic)).transpose()?.flatten();
        let rows = match points.as_ref().zip(newest.as_ref()) {
            Some((table, newest)) => points::rows_of(table, &group.topic, newest.number).await?,
            None => Vec::new(),
        };
        for member in members.iter_mut().filter(|member| member.part().is_some()) {
            member.standing = Standing::Unknown;
        }
        let (shared, reader, ends, waiting_for, tagged, orphans_sought, blocked, waits_since) = Default::default();
        let newest = newest.unwrap_or(Newest { first_number: 1, ..Newest::default() });
        let has_all_ends = true;
        let mut session = Self {
            group: group.clone(),
            points,
            newest,
            rows,
            shared,
            reader,
            ends,
            has_all_ends,
            waiting_for,
            tagged,
            orphans_sought,
            blocked,
            waits_since,
        };
        session.sample().await?;
        session.check_topic()?;
        let start = session
            .ends
            .topics
            .get(&group.topic)
            .and_then(|topic| topic.partitions.get(&0))
            .map_or(0, |held| held.start);
        *session.shared.log() =
            Log::new(session.newest.offset, (session.newest.offset - REMEMBERED_RECORDS).max(start));
        Ok(session)
    }

    /// In a run that is meant to end, all that counts has been sent.
    pub fn producer_delay_ms(&self) -> i64 {
        if self.group.targets.is_some() { 0 } else { clock::millis(PRODUCER_DELAY) }
    }

    async fn sample(&mut self) -> Result<()> {
        let (group, now_ms) = (self.group.clone(), clock::now_ms());
        let interval_ms = clock::millis(group.process.config.commit_interval);
        let is_own = move |name: &str| {
            *name == *group.topic
                || group.process.config.wants_from_dump(name)
                    && group.process.config.groups_of_topic(name).contains(&&group.topic)
        };
        let (topics, at_ms) = match &self.group.targets {
            _ if self.ends.last_ms().is_some_and(|last_ms| now_ms.saturating_sub(last_ms) < interval_ms / 4) => {
                return Ok(());
            }
            Some(targets) => (targets.clone().into_iter().filter(|(name, _)| is_own(name)).collect(), i64::MAX),
            None => (self.group.process.source.current_topics(Arc::new(is_own)).await?, now_ms),
        };
        self.ends.add(topics, &self.group.topic, at_ms, now_ms - 4 * (interval_ms + self.producer_delay_ms()));
        Ok(())
    }

    /// Without its END records the tables cannot be told where the transactions are, and must join anew.
    fn check_topic(&mut self) -> Result<()> {
        let (name, newest) = (&self.group.topic, &mut self.newest);
        let Some(topic) = self.ends.topics.get(name) else { return Ok(()) };
        let (Some(held), 1) = (topic.partitions.get(&0), topic.partitions.len()) else {
            return Err(Error::bad_setting(format!(
                "topic {name} has several partitions, so it does not show the order of the commits; give the connector a \
                 transaction topic of one partition"
            )));
        };
        let is_another = newest.topic_id.as_ref().zip(topic.id.as_ref()).is_some_and(|(known, id)| known != id);
        let is_dump = self.group.process.source.cluster().is_none() && self.group.targets.is_some();
        if is_another || newest.offset < held.start || (newest.offset > held.end && !is_dump) {
            let loss = format!("topic {name} no longer has the transactions after point {}", newest.number);
            if newest.number > 0 && !self.group.process.config.transactions.proceeds {
                return Err(Error::stop(format!(
                    "{loss}; with transactions.on_timeout = \"proceed\" its tables catch up one by one, and then go on together"
                )));
            } else if newest.number > 0 {
                tracing::warn!("{loss}, so its tables catch up one by one");
            }
            (newest.first_number, newest.offset, newest.position) = (newest.number + 1, held.start, None);
            (self.has_all_ends, self.rows) = (false, Vec::new());
        }
        newest.topic_id.clone_from(&topic.id);
        Ok(())
    }

    /// Whether the transaction topic is read as far as it went a moment ago, or as far as there is room.
    pub fn is_read(&self) -> bool {
        let read = self.shared.log().read;
        read >= self.ends.transactions_end() || self.shared.is_full(&self.group)
    }

    /// Catches up with Kafka, the catalog and the changelogs. Returns false if the session is out of date.
    pub async fn refresh(&mut self, members: &mut [Member]) -> Result<bool> {
        let (group, had_topic) =
            (self.group.clone(), self.ends.topics.get(&self.group.topic).map(|own| own.id.clone()));
        self.sample().await?;
        let topic = self.ends.topics.get(&group.topic);
        if topic.is_some_and(|own| {
            had_topic.is_none_or(|id| id.is_some() && own.id.is_some() && id != own.id) || own.partitions.len() != 1
        }) {
            return Ok(false);
        }
        let held = topic.and_then(|topic| topic.partitions.get(&0)).cloned();
        // The source reads only the topics that its view has.
        if let Some(held) =
            held.filter(|_| self.reader.is_none() && group.process.view().topics.contains_key(&group.topic))
        {
            self.reader = Some(Reader::start(&group, &self.shared, group.targets.as_ref().map(|_| held.end)));
        }
        let failure = || self.shared.failure.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let patience =
            if group.targets.is_some() { Duration::from_secs(10) } else { group.process.config.commit_interval / 4 };
        let deadline = Instant::now() + patience;
        let has_enough = || self.is_read() || self.shared.has_plenty(&group);
        while self.reader.is_some() && !has_enough() && failure().is_none() && Instant::now() < deadline {
            let _ = tokio::time::timeout_at(deadline, self.shared.has_read.notified()).await;
        }
        failure().map_or(Ok(()), Err)?;
        match &mut self.points {
            Some(points) => points.refresh().await?,
            none => *none = points::load(&group.catalog, &group.process.config.settings_of(&points::name())).await?,
        }
        let stored = self.points.as_ref().map(|table| points::newest(table, &group.topic)).transpose()?.flatten();
        // `frazil drop` takes a table out of the points.
        let has_lost_a_table =
            stored.as_ref().is_some_and(|own| self.rows.iter().any(|row| !own.sequences.contains_key(&row.table)));
        if has_lost_a_table || stored.map_or(0, |stored| stored.number) != self.newest.number {
            return Ok(false);
        }
        for member in members.iter_mut().filter(|member| !member.has_failed()) {
            if !self.follow(member).await.map_err(|error| error.at(format_args!("table {}", member.run.name)))? {
                return Ok(false);
            }
        }
        let newest = members.iter().filter_map(|member| member.part()?.scan.snapshot.last).max();
        for member in members {
            if let Standing::In(part) = &mut member.standing {
                part.scan.snapshot.close_single_row(newest);
            }
        }
        Ok(true)
    }

    async fn follow(&self, member: &mut Member) -> Result<bool> {
        if matches!(member.standing, Standing::Outside) {
            return Ok(true);
        }
        let config = &self.group.process.config;
        if let Some(topic) =
            member.run.topics().iter().find(|own| config.group_of(&member.run.name, own) != Some(&self.group.topic))
        {
            return Err(Error::bad_setting(format!(
                "its topic {topic} is not of the connector of {}, and a table moves with one group only; give each \
                 connector a table of its own, or keep this one out under [transactions.tables]",
                self.group.topic
            )));
        }
        let uuid = member.channels.main.borrow().as_ref().map(|main| main.metadata().uuid());
        if member.materializer.take_if(|own| uuid.is_some_and(|uuid| uuid != own.main.metadata().uuid())).is_some() {
            member.standing = Standing::Unknown;
        }
        if member.materializer.is_none() {
            member.materializer = open_materializer(&member.run, &member.channels, &self.group.catalog).await?;
        }
        let Some(materializer) = &mut member.materializer else { return Ok(true) };
        let log = materializer.refresh().await?;
        let main = materializer.main.clone();
        let (Some(profile), state) = (Profile::of(main.metadata())?, main.state()?) else { return Ok(true) };
        match &member.standing {
            Standing::Unknown => {
                let row = self.rows.iter().find(|row| row.table == main.name.to_string());
                let counted = match footing(profile.records, &state, &self.newest, row, &self.starts(member)) {
                    Footing::At(offset) => Some(offset),
                    Footing::Empty if self.has_all_ends => Some(self.newest.offset),
                    Footing::Empty | Footing::Elsewhere => None,
                    Footing::Outside => {
                        member.release(Standing::Outside).await;
                        return Ok(true);
                    }
                };
                let Some(from) = counted else {
                    // Another worker may have moved the table by later points since they were read.
                    if !self.is_newest().await? {
                        return Ok(false);
                    }
                    self.let_catch_up(member).await;
                    return Ok(true);
                };
                member.standing = self.join(&main, Counted::From(from), state.point.is_none()).await?;
            }
            Standing::CatchingUp { goal, since } => {
                let is_near = since.elapsed() < 4 * (self.group.process.config.commit_interval + PRODUCER_DELAY);
                // A group that is far behind could not reach a point that has all which this table has applied.
                let is_group_near = !self.shared.has_plenty(&self.group) && self.is_read();
                if !state.offsets.covers(goal) || !is_group_near {
                    return Ok(true);
                } else if !is_near && !state.offsets.covers(&self.ends_of(member)) {
                    member.standing = Standing::CatchingUp { goal: self.ends_of(member), since: Instant::now() };
                    return Ok(true);
                }
                member.hold().await;
                let mut main = main;
                main.refresh().await?;
                member.standing = self.join(&main, Counted::After { ms: clock::now_ms() }, true).await?;
                tracing::info!(table = %main.name, "table {}: it joins the group of {}", main.name, self.group.topic);
                return Box::pin(self.follow(member)).await;
            }
            Standing::In(part) if part.scan.cut != state.offsets || (!part.is_new && state.point.is_none()) => {
                return Ok(false);
            }
            Standing::In(_) | Standing::Outside => {}
        }
        let Standing::In(part) = &mut member.standing else { return Ok(true) };
        if let Counted::After { ms } = part.counted {
            part.counted =
                self.ends.transactions_end_after(ms + self.producer_delay_ms()).map_or(part.counted, Counted::From);
        }
        if let Some(log) = log.filter(|log| log.state().is_ok_and(|own| changelog::continues(&own, &state))) {
            let (config, partitions) = (&self.group.process.config, self.ends.ends().iter().count().max(1));
            let bytes = Shares::of(config.memory_limit).transactions / 2 / config.transactions.topics.len();
            let (max_runs, applied) =
                ((bytes / size_of::<Run>() / partitions).max(MIN_RUNS), state.applied_sequence(log.metadata()));
            let limits = ScanLimits { max_runs, applied, now_ms: clock::now_ms() };
            part.scan.advance(&log, &member.channels.file_cache, &self.shared.tables, &limits).await?;
        }
        let is_untried = part.is_new && state.offsets.iter().all(|(_, offset)| offset == 0);
        if is_untried && self.has_past(&part.scan) {
            self.let_catch_up(member).await;
        }
        Ok(true)
    }

    /// Whether no point has been recorded after the session's.
    async fn is_newest(&self) -> Result<bool> {
        let (group, settings) = (&self.group, self.group.process.config.settings_of(&points::name()));
        let table = points::load(&group.catalog, &settings).await?;
        let stored = table.map(|table| points::newest(&table, &group.topic)).transpose()?.flatten();
        Ok(stored.map_or(0, |stored| stored.number) == self.newest.number)
    }

    /// Whether a new table's events begin before the newest point, so that the group would have to wait for its backlog.
    fn has_past(&self, scan: &Scan) -> bool {
        let is_past = |run: &Run| match run.contents {
            Contents::Transaction(_) => {
                self.newest.position.is_some_and(|position| run.newest.is_older_than(&position))
            }
            Contents::Snapshot => self.newest.position.is_some(),
            _ => false,
        };
        scan.runs.values().filter_map(|runs| runs.front()).any(is_past)
    }

    async fn let_catch_up(&self, member: &mut Member) {
        let name = &member.run.name;
        tracing::info!(table = %name, "table {name}: it catches up by itself, and then joins the group of {}", self.group.topic);
        member.release(Standing::CatchingUp { goal: self.ends_of(member), since: Instant::now() }).await;
    }

    async fn join(&self, main: &Table, counted: Counted, is_new: bool) -> Result<Standing> {
        let state = stored_state::expand(main, main.state()?).await?;
        let mut scan = Scan::new(state.offsets, prefix_of(&self.group.topic));
        // A renamed topic does not tell which source tables it has.
        let sources = state.fold.values().filter_map(|memory| memory.source.as_deref()?.split_once('/'));
        scan.tables.extend(sources.map(|(_, name)| self.shared.tables().find_or_add(name)));
        let went_alone = matches!(counted, Counted::After { .. });
        Ok(Standing::In(Box::new(Part { scan, counted, is_new, went_alone })))
    }

    fn ends_of(&self, member: &Member) -> Offsets {
        let topics = member.run.topics();
        self.ends.ends().iter().filter(|(at, _)| topics.contains(&at.topic)).collect()
    }

    fn starts(&self, member: &Member) -> Offsets {
        member.run.process.view().partitions(&member.run.topics()).map(|(at, held)| (at, held.start)).collect()
    }
}
