//! How far the folds have got beyond a table's last commit, and what one step reads before it folds.

use iceberg::spec::SchemaRef;
use tokio::time::Instant;

use super::index::{Identity, identity};
use super::round::Staged;
use crate::change::{Column, Offsets, SourceOrder};
use crate::changelog::schemas::{self, Schemas};
use crate::config::{DeleteFormat, Rules};
use crate::error::Result;
use crate::table::profile::Profile;
use crate::table::state::State;
use crate::table::{Contents, Table};

pub struct Inputs {
    pub changelog: Table,
    pub profile: Profile,
    pub schemas: Schemas,
    pub contents: Contents,
    pub columns: Vec<Column>,
    pub identity: Identity,
    pub format: DeleteFormat,
    pub budget_bytes: usize,
}

impl Inputs {
    pub async fn load(
        main: &Table,
        changelog: Table,
        profile: Profile,
        format: DeleteFormat,
        budget_bytes: usize,
    ) -> Result<Self> {
        let (columns, contents, schemas) = (main.columns()?, main.contents().await?, schemas::stored_in(&changelog));
        let identity = identity(&columns, &profile.key, main.settings());
        Ok(Self { changelog, profile, schemas, contents, columns, identity, format, budget_bytes })
    }
}

pub struct Progress {
    /// With its fold memory filled in.
    pub state: State,
    pub staged: Staged,
    /// Whether it differs from what is committed.
    pub has_changed: bool,
    /// Whether it has been committed, or given up.
    pub is_spent: bool,
    /// Whether the last step had folded the whole changelog.
    pub has_caught_up: bool,
    /// The source time of the newest row of a snapshot that marks no end, and since when no snapshot has gone on.
    pub snapshot_ended: Option<(Option<i64>, Instant)>,
    /// What the last comparison with a snapshot saw of offsets and answers, and when the next is worth its cost.
    pub compared: Option<(Offsets, usize, Instant)>,
    /// The oldest unexplained event, and when it was first seen.
    pub unexplained: Option<(SourceOrder, Instant)>,
    pub written_with: SchemaRef,
    /// The table's head, its rules and its changelog, on which all this was worked out.
    base: (Option<i64>, Rules, uuid::Uuid),
}

fn base_of(main: &Table, changelog: &Table) -> (Option<i64>, Rules, uuid::Uuid) {
    (main.head().map(|head| head.snapshot_id()), main.settings().rules.clone(), changelog.metadata().uuid())
}

impl Progress {
    pub fn new(state: State, main: &Table, changelog: &Table) -> Self {
        let (staged, has_changed, is_spent, has_caught_up, snapshot_ended, compared, unexplained) = Default::default();
        let (written_with, base) = (main.schema().clone(), base_of(main, changelog));
        Self {
            state,
            staged,
            has_changed,
            is_spent,
            has_caught_up,
            snapshot_ended,
            compared,
            unexplained,
            written_with,
            base,
        }
    }

    /// `applied` is the changelog's sequence number up to which every file is before `cut`.
    pub fn reach(&mut self, cut: Offsets, applied: i64, changelog: &Table) {
        (self.state.offsets, self.state.applied) = (cut, Some((changelog.metadata().uuid(), applied)));
        self.has_changed = true;
    }

    pub fn still_holds(&self, main: &Table, changelog: &Table, ends: &Offsets) -> bool {
        self.base == base_of(main, changelog)
            && main.has_fields_of(&self.written_with)
            && ends.covers(&self.state.offsets)
    }

    /// Whether new events may show a doubt to be a misreading.
    pub fn is_worth_refolding(&self, ends: &Offsets) -> bool {
        self.staged.is_provisional && self.has_caught_up && !self.state.offsets.covers(ends)
    }
}
