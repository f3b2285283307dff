//! The inputs and the result of applying one cut, for tables with and without a key.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::deletes::Touched;
use super::entries::IndexBudget;
use super::history::{Found, History};
use super::index::{Identity, KeyIndex};
use super::lineage::RowIds;
use super::order::Barrier;
use crate::change::{Column, Event, FoldMemory, Key, Offsets};
use crate::changelog::{Projection, Window};
use crate::config::{DeleteFormat, TableSettings};
use crate::error::{Error, Result};
use crate::table::profile::Profile;
use crate::table::{Contents, Edit, Table, Written};

pub struct Round<'a> {
    pub table: &'a Table,
    pub changelog: &'a Table,
    /// The table that the changelog belongs to, where `table` is only a copy of it.
    pub original: Option<&'a Table>,
    pub contents: &'a Contents,
    pub settings: &'a TableSettings,
    pub profile: &'a Profile,
    pub columns: &'a [Column],
    pub identity: &'a Identity,
    pub format: DeleteFormat,
    /// The cut that the table has now.
    pub cut: &'a Offsets,
    /// By topic, what the fold remembers. Applying the cut brings it up to date.
    pub memory: &'a mut BTreeMap<Arc<str>, FoldMemory>,
    /// Up to date with `contents`, if there is one.
    pub index: &'a mut Option<KeyIndex>,
    pub index_budget: &'a Arc<IndexBudget>,
    pub row_ids: &'a mut RowIds,
    pub budget_bytes: usize,
}

/// A commit that is ready, with what the index needs in order to follow it.
#[derive(Default)]
pub struct Draft {
    pub edit: Edit,
    /// Whether the commit removes every file that the table has.
    pub cleared: bool,
    pub deleted: Touched,
    pub written: Vec<(String, Vec<Key>)>,
    pub gone: Vec<Key>,
    pub warnings: Vec<(String, u64)>,
}

impl Draft {
    pub fn add_rows(&mut self, files: Vec<Written>) {
        for Written { new, keys } in files {
            self.written.push((new.file.file_path().to_owned(), keys));
            self.edit.added.push(new);
        }
    }

    pub fn warn_of_placeholders(&mut self, column: &str, count: u64) {
        self.warnings.push((placeholder_warning(column), count));
    }
}

pub fn placeholder_warning(column: &str) -> String {
    format!(
        "column {column:?} had a TOAST placeholder with no earlier value to take, and is null there; REPLICA IDENTITY FULL avoids placeholders"
    )
}

impl<'a> Round<'a> {
    pub fn history<'t>(&self, topic: &'t str) -> History<'t>
    where
        'a: 't,
    {
        History { changelog: self.changelog, topic, cut: self.cut, identity: self.identity }
    }

    /// Built on first use: a table that is only ever loaded, or has plain equality deletes, needs none.
    pub async fn index(&mut self) -> Result<&mut KeyIndex> {
        let is_new = self.index.is_none();
        let index = self.index.get_or_insert_with(|| KeyIndex::new(self.identity.clone(), self.index_budget));
        if is_new {
            index.catch_up(self.table, self.contents).await?;
        }
        Ok(index)
    }

    pub async fn load(&self, window: &mut Window, found: &Found) -> Result<()> {
        window.load(self.changelog, &Projection::new(self.changelog, self.columns)?, found).await
    }

    /// A draft that starts by removing every file, if the table is `cleared`.
    pub fn draft(&self, cleared: bool) -> Draft {
        let removed = self.contents.files().filter(|_| cleared).cloned().collect();
        Draft { cleared, edit: Edit { removed, ..Edit::default() }, ..Draft::default() }
    }

    /// The applied events that a late truncate must not remove: the table is emptied, and they are folded again.
    pub async fn survivors(
        &self,
        topic: &str,
        before: &FoldMemory,
        barriers: &[Barrier],
        mut counts: impl FnMut(&Event) -> bool,
    ) -> Result<Found> {
        let Some(barrier) = barriers.last().filter(|barrier| barrier.is_late(before)) else {
            return Ok(Found::new());
        };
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
