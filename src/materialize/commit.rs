//! Turns the folded changes into an edit, and follows its commit. A group's tables leave the commit to their group.

use std::collections::HashSet;

use super::answers;
use super::deletes::remove_rows;
use super::follow_up::FollowUp;
use super::progress::{Inputs, Progress};
use super::round::Draft;
use super::{Materializer, StepOutcome};
use crate::change::FoldMemory;
use crate::error::Result;
use crate::stored_state;
use crate::table::state::State;
use crate::table::{Edit, Landed, profile};

impl Materializer {
    /// For one cut, with nothing staged before it.
    pub(super) async fn commit_draft(
        &mut self,
        inputs: &Inputs,
        progress: &mut Progress,
        draft: Draft,
        mut edit: Edit,
    ) -> Result<StepOutcome> {
        edit.added.extend(draft.written.iter().map(|file| file.new.clone()));
        edit.removed.extend(inputs.contents.files().filter(|_| draft.cleared).cloned());
        let written = draft.written.into_iter().map(|file| (file.new.file.file_path().to_owned(), file.keys)).collect();
        let follow_up = FollowUp { deleted: draft.deleted, written, gone: draft.gone, ..FollowUp::default() };
        self.commit(inputs, progress, edit, follow_up).await
    }

    pub(super) async fn commit_staged(&mut self, inputs: &Inputs, progress: &mut Progress) -> Result<StepOutcome> {
        let mut edit = Edit::default();
        let staged_index = self.index.take_if(|_| progress.staged.is_in_index);
        if let Some(index) = &staged_index {
            remove_rows(&self.main, &index.live, &progress.staged.deleted, inputs.format, &mut edit).await?;
        }
        // A staged file that has since been replaced was never in the table.
        let removed: HashSet<String> = edit.removed.iter().map(|entry| entry.path().to_owned()).collect();
        let (replaced, kept): (Vec<_>, Vec<_>) =
            progress.staged.added.drain(..).partition(|new| removed.contains(new.file.file_path()));
        let unused: HashSet<String> = replaced.iter().map(|new| new.file.file_path().to_owned()).collect();
        edit.removed.retain(|entry| !unused.contains(entry.path()));
        edit.added.extend(kept);
        let outcome = self.commit(inputs, progress, edit, FollowUp { staged_index, ..FollowUp::default() }).await;
        // What is left is an orphan.
        let _ = self.main.delete_files(unused.into_iter().collect()).await;
        outcome
    }

    /// From here on the staged files are the commit driver's, which knows when they may be deleted.
    async fn commit(
        &mut self,
        inputs: &Inputs,
        progress: &mut Progress,
        mut edit: Edit,
        follow_up: FollowUp,
    ) -> Result<StepOutcome> {
        progress.is_spent = true;
        let mut state = State {
            topic_ids: inputs.changelog.state()?.topic_ids,
            point: self.target.as_ref().map(|target| target.mark),
            ..std::mem::take(&mut progress.state)
        };
        let losses: Vec<_> = progress.staged.losses.drain(..).filter(|(_, count)| *count > 0).collect();
        for (cause, count) in &losses {
            state.count_loss(*cause, *count);
        }
        if self.settings.key.is_none() {
            edit.properties.insert(profile::KEY.to_owned(), serde_json::to_string(&inputs.profile.key)?);
            edit.properties.retain(|name, key| self.main.metadata().properties().get(name) != Some(key));
        }
        if !progress.staged.answers.is_empty() {
            edit.properties.extend([answers::property(&self.main, &progress.staged.answers)?]);
        }
        edit.state = stored_state::bound(&self.main, state.clone()).await?;
        let applied = state.applied_sequence(inputs.changelog.metadata());
        let follow_up = FollowUp { state, applied, losses, replayed: progress.staged.replayed, ..follow_up };
        if self.target.is_some() {
            self.prepared = Some((Some(edit), follow_up));
            return Ok(StepOutcome::Prepared);
        }
        match self.main.commit_on_head(edit).await? {
            Some(landed) => self.follow(&landed, follow_up),
            None => Ok(StepOutcome::Conflict),
        }
    }

    fn follow(&mut self, landed: &Landed, follow_up: FollowUp) -> Result<StepOutcome> {
        let FollowUp { state, applied, losses, replayed, staged_index, deleted, written, gone } = follow_up;
        self.backlog.release(applied);
        self.may_have_open_questions |= state.fold.values().any(FoldMemory::has_open_ended_snapshot);
        self.expanded = landed.edit.state.fold_id.clone().map(|id| State { fold_id: Some(id), ..state });
        self.refolds = 0;
        self.index = self.index.take().or(staged_index);
        if let Some(index) = &mut self.index {
            index.accept(landed, &deleted, written, &gone)?;
        }
        Ok(StepOutcome::CutApplied { losses, replayed })
    }

    /// After `StepOutcome::Prepared`: the edit to commit on `main` as it is loaded. Its files are then the caller's.
    pub fn take_edit(&mut self) -> Option<Edit> {
        self.prepared.as_mut()?.0.take()
    }

    /// Tells of that commit.
    pub fn has_landed(&mut self, landed: &Landed) -> Result<StepOutcome> {
        self.prepared.take().map_or(Ok(StepOutcome::Idle), |(_, follow_up)| self.follow(landed, follow_up))
    }

    /// Gives up an edit that is prepared, and deletes its files unless they were taken.
    pub async fn drop_prepared(&mut self) {
        let Some((Some(edit), _)) = self.prepared.take() else { return };
        let _ = self.main.delete_files(edit.added.iter().map(|new| new.file.file_path().to_owned()).collect()).await;
    }
}
