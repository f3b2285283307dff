//! The catalog, store and topic that the workers share, and the check of every snapshot that lands there.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use iceberg::spec::{SnapshotRef, SnapshotReference, SnapshotRetention};
use iceberg::{TableRequirement, TableUpdate};
use serde_json::Value;

use super::bank::Bank;
use super::link::{Link, Power};
use super::model::{Expected, Message, Model, Stream, TOPIC};
use super::{group_check, pick};
use crate::catalog::{Catalog, Loaded, metadata_file};
use crate::change::{Offsets, TopicPartition, render, schema};
use crate::clock;
use crate::config::{Config, TableName};
use crate::error::{Error, Result, excerpt};
use crate::publish::audit::Audit;
use crate::storage::is_under;
use crate::table::profile::CHANGELOG_OF;
use crate::table::state::ancestry;
use crate::table::{LiveRows, Table};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    Catalog,
    Store,
    /// Without it the store can be read, and not written.
    DiskSpace,
    Broker,
}

pub struct Shared {
    pub model: Model,
    /// Where a group is simulated, this takes the model's place.
    pub bank: Option<Bank>,
    pub files: BTreeMap<String, (Bytes, i64)>,
    pub tables: BTreeMap<TableName, Loaded>,
    away_until_ms: BTreeMap<Service, i64>,
    /// None once the faults have ended.
    faults: Option<usize>,
    pub snapshots: Vec<String>,
    wrong: Option<String>,
    audit: Audit,
    /// The main table as it was last checked. Parsing its manifests anew each time would be most of the work.
    checked: Option<Table>,
}

pub struct World {
    pub config: Arc<Config>,
    shared: Mutex<Shared>,
}

fn main_table() -> TableName {
    TableName::new("db_public", "t")
}

impl Shared {
    pub fn partitions(&self) -> Vec<(TopicPartition, &[Message])> {
        let of_model =
            (0..).zip(&self.model.partitions).map(|(own, messages)| (TopicPartition::new(TOPIC, own), &**messages));
        of_model.chain(self.bank.iter().flat_map(|bank| &bank.topics).map(|(at, own)| (at.clone(), &**own))).collect()
    }
}

impl World {
    pub fn new(config: Config, model: Model) -> Arc<Self> {
        let (files, tables, away_until_ms, audit) = Default::default();
        let shared = Shared {
            model,
            bank: None,
            files,
            tables,
            away_until_ms,
            faults: Some(0),
            snapshots: Vec::new(),
            wrong: None,
            audit,
            checked: None,
        };
        Arc::new(Self { config: Arc::new(config), shared: shared.into() })
    }

    pub fn with<T>(&self, act: impl FnOnce(&mut Shared) -> T) -> T {
        act(&mut self.shared.lock().unwrap())
    }

    pub fn with_bank<T>(&self, act: impl FnOnce(&mut Bank) -> T) -> T {
        self.with(|shared| act(shared.bank.as_mut().unwrap()))
    }

    pub fn log_records(&self) {
        self.with(|shared| {
            for (at, messages) in shared.partitions() {
                for Message { offset, key, value, .. } in messages {
                    tracing::debug!("{at} offset {offset}: {key:?} {}", value.as_deref().unwrap_or("null"));
                }
            }
        });
    }

    pub async fn check_group(self: &Arc<Self>) -> Result<Option<(usize, i64)>> {
        let (states, is_atomic) = self.with_bank(|bank| (bank.states.clone(), bank.is_atomic));
        group_check::check(Link::with_power(self, Power::Flawless), &self.config, &states, is_atomic).await
    }

    async fn note_group(self: &Arc<Self>) {
        let checked = self.check_group().await;
        self.with(|shared| match checked.map(|point| point.map(|point| format!("{point:?}"))) {
            Ok(point) => shared.snapshots.extend(point.filter(|point| shared.snapshots.last() != Some(point))),
            Err(error) => _ = shared.wrong.get_or_insert(error.to_string()),
        });
    }

    pub fn partitions(&self) -> usize {
        self.with(|shared| shared.model.partitions.len())
    }

    pub fn produce(&self, changes: usize) {
        for _ in 0..changes {
            self.with(|shared| shared.model.change());
        }
    }

    /// Returns false once the faults have ended.
    pub fn count_fault(&self) -> bool {
        self.with(|shared| shared.faults.as_mut().map(|count| *count += 1).is_some())
    }

    pub fn fault(&self, one_in: usize) -> bool {
        pick(one_in) == 0 && self.count_fault()
    }

    pub fn end_faults(&self) -> usize {
        self.with(|shared| shared.away_until_ms.clear());
        self.with(|shared| shared.model.end_delay());
        self.with(|shared| shared.faults.take().unwrap())
    }

    pub fn take_away(&self, service: Service, seconds: usize) {
        self.count_fault();
        self.with(|shared| shared.away_until_ms.insert(service, clock::now_ms() + 1000 * seconds as i64));
    }

    pub fn is_away(&self, service: Service) -> bool {
        self.with(|shared| shared.away_until_ms.get(&service).is_some_and(|until| clock::now_ms() < *until))
    }

    /// With or without its files. Late events are judged by it, so it is dropped only where none can come.
    pub fn drop_changelog(&self) {
        if self.partitions() > 1 && self.with(|shared| shared.model.stream == Stream::MovingKeys) {
            return;
        }
        self.count_fault();
        let purges = pick(2) == 0;
        self.with(|shared| {
            let is_changelog = |loaded: &Loaded| loaded.metadata.properties().contains_key(CHANGELOG_OF);
            for (_, dropped) in shared.tables.extract_if(.., |_, loaded| is_changelog(loaded)) {
                shared.files.retain(|uri, _| !purges || !is_under(uri, dropped.metadata.location()));
            }
        });
    }

    /// As an engine does it: to one of the snapshots that the table still has.
    pub async fn roll_back(self: &Arc<Self>) {
        let Ok(Some(table)) = self.main().await else { return };
        let ancestors: Vec<_> = ancestry(table.metadata(), table.head()).skip(1).collect();
        let Some(target) = ancestors.get(pick(ancestors.len().max(1))) else { return };
        self.count_fault();
        tracing::debug!("rolling back to snapshot {}", target.snapshot_id());
        let reference = SnapshotReference::new(target.snapshot_id(), SnapshotRetention::branch(None, None, None));
        let update = TableUpdate::SetSnapshotRef { ref_name: "main".into(), reference };
        self.land(&main_table(), &[], vec![update]).await.unwrap();
    }

    /// Through a link that neither fails nor takes time.
    async fn main(self: &Arc<Self>) -> Result<Option<Table>> {
        if let Some(mut table) = self.with(|shared| shared.checked.clone()) {
            return table.refresh().await.map(|()| Some(table));
        }
        let catalog: Arc<dyn Catalog> = Link::with_power(self, Power::Flawless);
        let table = Table::load(&catalog, &main_table(), &self.config.settings_of(&main_table())).await?;
        self.with(|shared| shared.checked = table.clone());
        Ok(table)
    }

    /// The tables hold links to the world, so it is freed only after this.
    pub fn dissolve(&self) {
        self.with(|shared| (std::mem::take(&mut shared.tables), shared.checked.take()));
    }

    /// Compares a snapshot's rows with the model's, and returns its cut.
    async fn check(&self, table: &Table, snapshot: Option<&SnapshotRef>) -> Result<Offsets> {
        let schema = snapshot.map_or(Ok(table.schema().clone()), |snapshot| snapshot.schema(table.metadata()))?;
        let (columns, cut) = (schema::columns_of(&schema)?, table.state_at(snapshot)?.offsets);
        // This keeps the head's manifests for the next check.
        table.contents().await?;
        let mut rows = Vec::<Value>::new();
        for file in LiveRows::load(table, &table.contents_of(snapshot).await?).await?.files.values() {
            let arrays = file.open(table, &columns).await?.collect().await?;
            let cells = |row| {
                let valid = columns.iter().zip(&arrays).filter(move |(_, array)| array.is_valid(row));
                valid.map(move |(column, array)| (column.name.clone(), render::json(array, &column.kind, row)))
            };
            rows.extend(
                (0..arrays[0].len()).map(|row| serde_json::from_str::<Value>(&render::object(cells(row))).unwrap()),
            );
        }
        let Expected { rows: mut expected, replaying } = self.with(|shared| shared.model.expected_at(&cut));
        rows.retain(|row| !replaying.iter().any(|id| row["id"] == *id));
        for rows in [&mut rows, &mut expected] {
            rows.sort_by_key(|row| row["id"].as_u64());
        }
        let Some(at) = (0..rows.len().max(expected.len())).find(|at| rows.get(*at) != expected.get(*at)) else {
            return Ok(cut);
        };
        let [found, wanted] = [rows, expected].map(|rows| rows.get(at).map_or("no more rows".into(), Value::to_string));
        Err(Error::stop(format!("the table has {found} where the model has {wanted}, at {cut:?}")))
    }

    /// Checks what is published, and returns whether that has caught up with the table.
    pub async fn audit(self: &Arc<Self>) -> bool {
        let Ok(Some(table)) = self.main().await else { return false };
        let mut audit = self.with(|shared| std::mem::take(&mut shared.audit));
        let checked = audit.check(&table).await;
        self.with(|shared| {
            shared.audit = audit;
            shared.wrong = shared.wrong.take().or(checked.err().map(|error| error.to_string()));
        });
        Audit::has_caught_up(&table).await.unwrap()
    }

    pub fn verdict(&self) -> Result<(), String> {
        self.with(|shared| shared.wrong.clone()).map_or(Ok(()), |wrong| Err(excerpt(&wrong, 600)))
    }

    pub async fn has_caught_up(self: &Arc<Self>) -> Result<bool, String> {
        let cut = async { self.main().await?.map(|table| table.state()).transpose() }.await;
        let cut = cut.map_err(|error| error.to_string())?.unwrap_or_default().offsets;
        let is_read = |partition: usize| {
            cut.get(&TopicPartition::new(TOPIC, partition as i32)).unwrap_or(0)
                == self.with(|shared| shared.model.end(partition))
        };
        Ok((0..self.partitions()).all(is_read) && self.audit().await)
    }

    /// No clean-up may have harmed a snapshot that the table still lists. Returns all that it ever had.
    pub async fn check_history(self: &Arc<Self>) -> Result<Vec<String>, String> {
        self.with(|shared| shared.checked = None);
        let table = self.main().await.ok().flatten().ok_or("the table is gone")?;
        for snapshot in table.metadata().snapshots() {
            self.check(&table, Some(snapshot)).await.map_err(|error| format!("a retained snapshot: {error}"))?;
        }
        let mut released = table.clone();
        released.release_history(0);
        assert_eq!((released.metadata().snapshots().len(), released.state().unwrap()), (1, table.state().unwrap()));
        Ok(self.with(|shared| shared.snapshots.clone()))
    }

    /// All or none.
    pub async fn land_together(
        self: &Arc<Self>,
        commits: Vec<(TableName, Vec<TableRequirement>, Vec<TableUpdate>)>,
    ) -> Result<bool> {
        let mut staged = Vec::new();
        for (name, requirements, updates) in commits {
            let Some(loaded) = self.apply(&name, &requirements, updates).await? else { return Ok(false) };
            staged.push((name, loaded));
        }
        self.with(|shared| shared.tables.extend(staged));
        self.note_group().await;
        Ok(true)
    }

    /// Like a REST catalog, it applies the updates to whatever is current, so only the requirements guard a commit.
    async fn apply(
        self: &Arc<Self>,
        name: &TableName,
        requirements: &[TableRequirement],
        updates: Vec<TableUpdate>,
    ) -> Result<Option<Loaded>> {
        let Some(base) = self.with(|shared| shared.tables.get(name).cloned()) else { return Ok(None) };
        let base = Loaded { store: Link::with_power(self, Power::Flawless), ..base };
        // Such a catalog also answers with a conflict where a snapshot's sequence number is taken.
        let is_behind = |update: &TableUpdate| matches!(update, TableUpdate::AddSnapshot { snapshot } if snapshot.sequence_number() <= base.metadata.last_sequence_number());
        if updates.iter().any(is_behind) {
            return Ok(None);
        }
        Ok(metadata_file::stage_next(&base, requirements, updates)
            .await?
            .map(|staged| with_simulated_time(staged.loaded)))
    }

    pub async fn land(
        self: &Arc<Self>,
        name: &TableName,
        requirements: &[TableRequirement],
        updates: Vec<TableUpdate>,
    ) -> Result<Option<Loaded>> {
        let Some(loaded) = self.apply(name, requirements, updates).await? else { return Ok(None) };
        let base = self.with(|shared| shared.tables.insert(name.clone(), loaded.clone())).unwrap();
        if self.with(|shared| shared.bank.is_some()) && !loaded.metadata.properties().contains_key(CHANGELOG_OF) {
            self.note_group().await;
        }
        let head = loaded.metadata.current_snapshot_id();
        if let Some(table) =
            self.main().await?.filter(|_| *name == main_table() && head != base.metadata.current_snapshot_id())
        {
            let checked = self.check(&table, table.head()).await;
            self.with(|shared| match checked {
                Ok(cut) => shared.snapshots.push(format!("{head:?} {cut:?}")),
                Err(error) => {
                    tracing::debug!("a wrong snapshot has landed: {error}");
                    shared.wrong.get_or_insert(error.to_string());
                }
            });
        }
        Ok(Some(loaded))
    }
}

/// The iceberg crate dates metadata with the real time, which would leak into the next snapshot's.
pub fn with_simulated_time(loaded: Loaded) -> Loaded {
    let json = serde_json::to_string(&*loaded.metadata).unwrap();
    let now =
        clock::now_ms().max(loaded.metadata.snapshots().map(|snapshot| snapshot.timestamp_ms()).max().unwrap_or(0));
    let json = json.replace(&format!(":{}", loaded.metadata.last_updated_ms()), &format!(":{now}"));
    Loaded { metadata: Arc::new(serde_json::from_str(&json).unwrap()), ..loaded }
}
