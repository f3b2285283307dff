//! The inputs and the result of applying one cut, for tables with and without a key.

use std::sync::Arc;

use hashbrown::HashMap;

use super::answers::Answer;
use super::deletes::Touched;
use super::doubts::{self, Doubt, Doubts};
use super::history::{Found, History};
use super::index::{Identity, KeyIndex};
use super::index_budget::IndexBudget;
use super::key_bounds;
use super::lineage::RowIds;
use super::location::Location;
use super::order::{Barrier, Selected};
use super::sources::{self, Memories};
use super::transitions::Context;
use crate::change::{Cause, Column, Event, Key, Offsets, SourceOrder};
use crate::changelog::schemas::Schemas;
use crate::changelog::{Projection, Window};
use crate::config::{DELETED_COLUMN, DeleteFormat, SOURCE_TABLE_COLUMN, TableSettings, VERSION_COLUMNS};
use crate::error::{Error, Result};
use crate::table::profile::Profile;
use crate::table::{Contents, Edit, LiveRows, NewFile, Table, Written};

/// Changes that are written and not committed. Only the key index shows them, so they end with the process, and are
/// worked out from the changelog again.
#[derive(Default)]
pub struct Staged {
    /// Whether the key index has been told of any.
    pub is_in_index: bool,
    pub added: Vec<NewFile>,
    pub deleted: Touched,
    pub doubts: Doubts,
    /// The losses that the user's settings have accepted.
    pub losses: Vec<(Cause, u64)>,
    /// How many changes were dropped as replays.
    pub replayed: u64,
    pub answers: Vec<Answer>,
    /// Whether events that are about to arrive may show a doubt to be a misreading, which only a new fold corrects.
    pub is_provisional: bool,
}

pub struct Round<'a> {
    pub table: &'a Table,
    pub changelog: &'a Table,
    /// The table that the changelog belongs to, where `table` is only a copy of it.
    pub original: Option<&'a Table>,
    pub contents: &'a Contents,
    pub settings: &'a TableSettings,
    /// With the key that the table has at this point of the stream.
    pub profile: &'a Profile,
    pub schemas: &'a Schemas,
    pub columns: &'a [Column],
    pub identity: &'a Identity,
    pub format: DeleteFormat,
    /// The cut that the table has now.
    pub cut: &'a Offsets,
    /// What the fold remembers. Applying the cut brings it up to date.
    pub memory: &'a mut Memories,
    pub staged: &'a mut Staged,
    /// Up to date with `contents` and `staged`, if there is one.
    pub index: &'a mut Option<KeyIndex>,
    pub index_budget: &'a Arc<IndexBudget>,
    pub row_ids: &'a mut RowIds,
    pub budget_bytes: usize,
    /// The cut ends short of the point that the table is to reach.
    pub must_stage: bool,
}

/// The changes of one cut.
#[derive(Default)]
pub struct Draft {
    /// Whether it removes every row that the table has.
    pub cleared: bool,
    pub deleted: Touched,
    pub written: Vec<Written>,
    /// The keys that it deletes for good.
    pub gone: Vec<Key>,
    /// The keys of written rows that are in doubt.
    pub doubted: Vec<(Doubt, Key)>,
    /// The deletes in the table's format. None where the changes must be staged.
    pub deletes: Option<Edit>,
}

impl Draft {
    pub fn removes(&self, location: Location) -> bool {
        self.cleared || self.deleted.get(&location.slot).is_some_and(|rows| rows.contains(location.position))
    }
}

impl<'a> Round<'a> {
    pub fn history<'t>(&self, topic: &'t str) -> History<'t>
    where
        'a: 't,
    {
        History { changelog: self.changelog, topic, cut: self.cut, identity: self.identity }
    }

    /// The index, with every file's keys.
    pub async fn index(&mut self) -> Result<&mut KeyIndex> {
        let (table, index) = (self.table, self.open_index().await?);
        index.index_new_files(table).await.map(|()| index)
    }

    /// The index, for lookups of the window's keys alone. The files that cannot hold those may stay unread.
    pub async fn index_for(&mut self, window: &Window) -> Result<&mut KeyIndex> {
        let (table, identity, index) = (self.table, self.identity, self.open_index().await?);
        let mut files = index.new_files();
        key_bounds::retain_candidates(&mut files, window, identity)?;
        index.index_files(table, files.into_iter().map(|(slot, _)| slot).collect()).await.map(|()| index)
    }

    pub async fn live(&mut self) -> Result<&LiveRows> {
        Ok(&self.open_index().await?.live)
    }

    /// Made on first use: a table that is only ever loaded needs none.
    async fn open_index(&mut self) -> Result<&mut KeyIndex> {
        let is_new = self.index.is_none();
        let index =
            self.index.get_or_insert_with(|| KeyIndex::new(self.table, self.identity.clone(), self.index_budget));
        if is_new {
            index.catch_up(self.table, self.contents).await?;
        }
        Ok(index)
    }

    pub async fn load(&self, window: &mut Window, found: &Found) -> Result<()> {
        let first = window.events.len();
        if !found.is_empty() {
            window.load(self.changelog, &Projection::new(self.changelog, self.columns)?, found).await?;
        }
        self.translate(window, first).map(drop)
    }

    pub fn context(&self) -> Context<'a> {
        Context { schemas: self.schemas, settings: self.settings, key: &self.profile.key }
    }

    pub fn places_by_name(&self) -> HashMap<&'a str, usize> {
        let mut by_name: HashMap<&str, usize> =
            self.columns.iter().enumerate().map(|(at, column)| (column.name.as_str(), at)).collect();
        // Events name the columns that they lack as those were called then.
        by_name.extend(self.settings.renamed.iter().filter_map(|(old, new)| {
            Some((old.as_str(), self.columns.iter().position(|column| column.name == *new)?))
        }));
        by_name
    }

    pub fn has_rows(&self) -> bool {
        self.contents.data().next().is_some() || !self.staged.added.is_empty()
    }

    /// Whether the user takes the loss, which is then counted.
    pub fn takes_loss(&mut self, cause: Cause, count: u64) -> bool {
        let accepts = self.settings.accepts(cause);
        match self.staged.losses.last_mut() {
            Some((last, total)) if accepts && *last == cause => *total += count,
            _ => self.staged.losses.extend(accepts.then_some((cause, count))),
        }
        accepts
    }

    pub fn doubt_rows(&mut self, doubt: Doubt, rows: &Touched) {
        if !self.takes_loss(doubt.cause, doubts::count(rows)) {
            self.staged.doubts.add_rows(doubt, rows);
        }
    }

    pub fn doubt_since(&mut self, doubt: Doubt, since: SourceOrder, count: u64) {
        if !self.takes_loss(doubt.cause, count) {
            self.staged.doubts.add_since(doubt, since, count);
        }
    }

    /// For a doubt that only a later truncate or snapshot of the event's source table ends.
    pub fn doubt_event(&mut self, cause: Cause, what: &str, event: &Event, since: SourceOrder) {
        self.doubt_since(Doubt::new(cause, &sources::name_of(self.memory, event), what), since, 1);
    }

    /// The places of the columns that the source's rows fill.
    pub fn source_columns(&self) -> Vec<usize> {
        let is_added = |name: &str| {
            (self.profile.keeps_versions && VERSION_COLUMNS.contains(&name))
                || (self.settings.soft_deletes && name == DELETED_COLUMN)
                || name == SOURCE_TABLE_COLUMN
                || self.settings.metadata_columns.iter().any(|fact| fact.column_name() == name)
        };
        (0..self.columns.len()).filter(|at| !is_added(&self.columns[*at].name)).collect()
    }

    /// Counts the doubted rows whose loss is accepted. Returns whether the changes can be committed as they are.
    pub fn may_commit(&mut self, draft: &mut Draft) -> bool {
        draft.doubted.retain(|(doubt, _)| !self.takes_loss(doubt.cause, 1));
        self.staged.doubts.lift(self.index.as_ref().map(|index| &index.live), self.memory);
        let may_become_doubt = self.memory.values().any(|memory| {
            memory.oldest_unexplained().is_some() || memory.snapshot.is_some_and(|own| own.awaits_comparison())
        });
        !self.must_stage
            && !self.staged.is_in_index
            && self.staged.doubts.is_empty()
            && draft.doubted.is_empty()
            && !may_become_doubt
    }

    /// Adds the changes to those that are staged. Returns the rows that they added.
    pub async fn stage(&mut self, mut draft: Draft) -> Result<Touched> {
        let (table, added) = (self.table, draft.written.iter().map(|file| file.new.clone()).collect::<Vec<_>>());
        if draft.cleared {
            draft.deleted = self.all_rows().await?;
        }
        self.index().await?;
        let Some(index) = self.index.as_mut() else { return Ok(Touched::new()) };
        self.staged.is_in_index = true;
        self.staged.added.extend(added);
        doubts::add_to(&mut self.staged.deleted, &draft.deleted);
        let slots = index.stage(&draft.deleted, draft.written)?;
        index.index_new_files(table).await?;
        self.staged.doubts.lift(Some(&index.live), self.memory);
        draft.doubted.sort_unstable();
        for group in draft.doubted.chunk_by(|a, b| a.0 == b.0) {
            let mut rows = Touched::new();
            for (_, location) in index.find(&group.iter().map(|(_, key)| *key).collect::<Vec<_>>())? {
                rows.entry(location.slot).or_default().insert(location.position);
            }
            self.staged.doubts.add_rows(group[0].0.clone(), &rows);
        }
        Ok(slots.into_iter().map(|slot| (slot, index.live.files[&slot].live_positions())).collect())
    }

    /// The applied events that a late truncate must not remove: the table is emptied, and they are folded again.
    pub async fn survivors(
        &self,
        topic: &str,
        selected: &Selected,
        counts: impl FnMut(&Event) -> bool,
    ) -> Result<Found> {
        let Some(barrier) = selected.barriers.last().filter(|barrier| barrier.is_late(&selected.before)) else {
            return Ok(Found::new());
        };
        self.applied_since(topic, barrier, counts).await
    }

    /// The applied events that count, from a little before a late truncate on.
    pub async fn applied_since(
        &self,
        topic: &str,
        barrier: &Barrier,
        mut counts: impl FnMut(&Event) -> bool,
    ) -> Result<Found> {
        if self.changelog.state()?.trimmed_ms >= Some(barrier.source_order.ts_ms) {
            return Err(Error::stop(
                "a truncate arrived after newer changes that the changelog no longer holds; run `frazil rebuild`, and raise `changelog.retention` above the longest lag of a partition",
            ));
        }
        // An event with a higher position is newer even where its time is earlier, and sources' clocks do step back.
        let since_ms = barrier.source_order.ts_ms.saturating_sub(3_600_000);
        self.history(topic).search(since_ms, |event, _| counts(event)).await
    }
}

pub fn unavailable_value(source: &Arc<str>, column: &str) -> Doubt {
    let what = format!("an update left the TOAST value of column {column:?} out, and no earlier event decides it");
    Doubt::new(Cause::UnavailableValue, source, what).in_column(column)
}
