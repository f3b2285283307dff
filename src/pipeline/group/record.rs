//! Commits a point: the tables' snapshots, and its rows in the table of points. Then it tags them.

use std::time::Duration;

use async_trait::async_trait;
use iceberg::TableUpdate;
use iceberg::spec::{SnapshotReference, SnapshotRetention};
use tokio::time::Instant;

use super::member::{Member, Standing};
use super::plan::Plan;
use super::session::Session;
use crate::error::{Error, Result};
use crate::maintain;
use crate::pipeline::materialize::{bound_metadata, report_outcome};
use crate::stored_state::points::{self, Newest, POINT_TAG, Row};
use crate::table::state::{PointMark, State};
use crate::table::{Change, Edit, Landed, NewFile, Recorder, Table, Writer, commit_together};

/// A tag takes a commit on every table, also on those that have not changed.
const TAG_EVERY: Duration = Duration::from_secs(60);

/// A point's rows, some of which still lack their snapshots.
struct Entry<'a> {
    group: &'a str,
    point: &'a mut Newest,
    rows: Vec<Row>,
    /// The rows of the tables that get a new snapshot.
    changed: Vec<usize>,
    files: Vec<NewFile>,
}

#[async_trait]
impl Recorder for Entry<'_> {
    async fn stage(&mut self, table: &Table, snapshots: &[(i64, i64)]) -> Result<Option<Edit>> {
        for (at, snapshot) in self.changed.iter().zip(snapshots) {
            (self.rows[*at].snapshot_id, self.rows[*at].sequence) = *snapshot;
        }
        let edit = points::stage(table, self.group, self.point, &self.rows).await?;
        self.files.extend(edit.iter().flat_map(|edit| edit.added.clone()));
        Ok(edit)
    }
}

#[async_trait]
impl Writer for Entry<'_> {
    async fn stage(&mut self, table: &Table) -> Result<Option<Change>> {
        Ok(Recorder::stage(self, table, &[]).await?.map(Change::from))
    }

    fn files(&self) -> Vec<&NewFile> {
        self.files.iter().collect()
    }
}

/// For a catalog that is not atomic. Only the rows make it a point, so they go last.
async fn commit_in_turn(
    changes: Vec<(&mut Table, Edit)>,
    points: &mut Table,
    entry: &mut Entry<'_>,
) -> Result<Option<Vec<Landed>>> {
    let (mut landed, mut changes) = (Vec::new(), changes.into_iter());
    while let Some((table, edit)) = changes.next() {
        let outcome = table.commit_on_head(edit).await;
        if !matches!(outcome, Ok(Some(_))) {
            for (table, edit) in changes {
                // What is left is an orphan.
                let _ =
                    table.delete_files(edit.added.iter().map(|new| new.file.file_path().to_owned()).collect()).await;
            }
            return outcome.map(|_| None);
        }
        landed.extend(outcome?);
    }
    for (at, own) in entry.changed.iter().zip(&landed) {
        (entry.rows[*at].snapshot_id, entry.rows[*at].sequence) = (own.snapshot_id, own.sequence);
    }
    Ok(points.commit(entry).await?.map(|_| landed))
}

impl Session {
    /// Returns false if someone else has changed a table or recorded a point meanwhile.
    pub async fn commit(&mut self, members: &mut [Member], plan: &mut Plan, has_edit: &[bool]) -> Result<bool> {
        let group = self.group.clone();
        if let (None, Some(any)) = (&self.points, members.iter().find_map(|member| member.materializer.as_ref())) {
            self.points = Some(points::load_or_create(&any.main).await?);
        }
        // A table whose topics this run does not have, or that it has not opened yet, is still part of the lake.
        let is_away = |row: &&Row| match members.iter().find(|member| member.run.name.to_string() == row.table) {
            Some(member) => matches!(member.standing, Standing::Unknown),
            None => row.cut.iter().any(|(at, _)| self.awaits(&at.topic)),
        };
        let (rows, mark) = (
            self.rows.iter().filter(is_away).cloned().collect(),
            PointMark { number: plan.point.number, offset: plan.point.offset },
        );
        let mut entry =
            Entry { group: &group.topic, point: &mut plan.point, rows, changed: Vec::new(), files: Vec::new() };
        let (mut changes, mut committing) = (Vec::new(), Vec::new());
        for (at, (member, cut)) in members.iter_mut().zip(&plan.cuts).enumerate() {
            let is_new = member.part().is_some_and(|part| part.is_new);
            let (Some(materializer), Some(cut)) = (&mut member.materializer, cut) else { continue };
            let edit = match materializer.take_edit().filter(|_| has_edit[at]) {
                // The mark is what lets a later start trust the table's cut.
                None if is_new => {
                    Some(Edit { state: State { point: Some(mark), ..materializer.main.state()? }, ..Edit::default() })
                }
                edit => edit,
            };
            let main = &mut materializer.main;
            let (snapshot_id, sequence) =
                main.head().map_or((0, 0), |head| (head.snapshot_id(), head.sequence_number()));
            entry.rows.push(Row { table: main.name.to_string(), snapshot_id, sequence, cut: cut.clone() });
            if let Some(edit) = edit {
                entry.changed.push(entry.rows.len() - 1);
                changes.push((main, edit));
                committing.push(at);
            }
        }
        let points = self.points.as_mut().ok_or_else(|| Error::stale("no table of the group is open"))?;
        let landed = match group.catalog.is_atomic() {
            true => commit_together(changes, points, &mut entry).await?,
            false => commit_in_turn(changes, points, &mut entry).await?,
        };
        let Some(landed) = landed else { return Ok(false) };
        self.rows = entry.rows;
        tracing::debug!("the group of {}: recorded point {}", group.topic, mark.number);
        for (at, landed) in committing.into_iter().zip(&landed) {
            let Member { run, channels, materializer: Some(materializer), .. } = &mut members[at] else { continue };
            report_outcome(run, channels, &materializer.has_landed(landed)?);
        }
        Ok(true)
    }

    /// Failures are left for later rounds and for maintenance, since they cost space and never rows.
    pub async fn tidy(&mut self, members: &mut [Member], has_edit: &[bool]) {
        for (member, _) in members.iter_mut().zip(has_edit).filter(|(_, has_edit)| **has_edit) {
            if let Some(materializer) = &mut member.materializer {
                bound_metadata(&mut materializer.main).await;
            }
        }
        let Some(points) = &mut self.points else { return };
        let pause = points.settings().maintenance.orphan_grace / 3;
        let seeks_orphans = self.orphans_sought.is_none_or(|last| last.elapsed() >= pause);
        match maintain::clean_points(points, seeks_orphans).await {
            Ok(()) if seeks_orphans => self.orphans_sought = Some(Instant::now()),
            Ok(()) => {}
            Err(error) => tracing::warn!("{} is not cleaned up yet: {error}", points.name),
        }
    }

    /// Gives the newest point's snapshots one tag, if it is complete and the last tag is old enough.
    pub async fn tag(&mut self, members: &mut [Member], is_last: bool) -> Result<()> {
        let number = self.newest.number;
        let is_due = self.tagged.is_none_or(|(tagged, at)| tagged != number && (is_last || at.elapsed() >= TAG_EVERY));
        if !is_due || !self.newest.is_complete || self.rows.is_empty() || !self.group.catalog.takes_tags() {
            return Ok(());
        }
        let name = format!("{POINT_TAG}{number}");
        for Member { channels, materializer, .. } in members {
            let Some(main) = materializer.as_mut().map(|own| &mut own.main) else { continue };
            let Some(row) = self.rows.iter().find(|row| row.table == main.name.to_string()) else { continue };
            let reference = SnapshotReference::new(row.snapshot_id, SnapshotRetention::Tag { max_ref_age_ms: None });
            let stage = |table: &Table| {
                let is_missing = table.loaded().refs.get(&name) != Some(&reference)
                    && table.metadata().snapshot_by_id(row.snapshot_id).is_some();
                let update = TableUpdate::SetSnapshotRef { ref_name: name.clone(), reference: reference.clone() };
                Ok(Change::metadata(Vec::new(), Vec::from_iter(is_missing.then_some(update))))
            };
            let _commit_guard = channels.commit_lock.lock().await;
            main.commit_metadata(stage).await?;
        }
        self.tagged = Some((number, Instant::now()));
        Ok(())
    }
}
