//! Creates the Iceberg table, and commits a snapshot for each of the source's new versions.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use iceberg::TableUpdate;
use iceberg::spec::{FormatVersion, TableMetadataBuilder, Transform, UnboundPartitionSpec};
use roaring::RoaringBitmap;

use super::plan::Plan;
use super::source::{Source, Versions};
use crate::catalog::{self, Access, Catalog, NewTable};
use crate::clock;
use crate::config::{Config, INTERNAL_NAMESPACE, PartitionTerm, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::formats::AsOf;
use crate::storage::{Store, canonical_uri, is_under};
use crate::table::delete_files::{write_positions, write_vectors};
use crate::table::partition::spec_for;
use crate::table::profile::{self, TRANSLATED_FROM, TRANSLATED_VERSION};
use crate::table::{Change, Edit, Entry, LiveRows, NAME_MAPPING, NewFile, Table};

const CONCURRENT_WRITES: usize = 16;

pub struct Translator {
    config: Arc<Config>,
    pub source: Source,
    name: TableName,
    /// The rows of the table's snapshot, as last loaded.
    live: LiveRows,
}

pub struct Translated {
    pub table: Table,
    pub version: String,
    pub new_snapshots: usize,
}

/// None before its first snapshot.
fn applied_version(table: &Table) -> Result<Option<String>> {
    let Some(head) = table.head() else { return Ok(None) };
    let version = head.summary().additional_properties.get(TRANSLATED_VERSION).cloned();
    version.map(Some).ok_or_else(|| {
        Error::stop(format!("its snapshot {} is another writer's; roll the table back, or drop it", head.snapshot_id()))
    })
}

/// Gives a table without snapshots the source's own field ids, which a catalog does not keep when it creates one.
fn first_layout(table: &Table, plan: &Plan) -> Result<Option<Change>> {
    let (metadata, (schema, mut updates)) = (table.metadata(), table.schema_updates(plan.layout.schema.clone())?);
    let term = |column: &String| PartitionTerm { column: column.clone(), transform: Transform::Identity };
    let terms: Vec<_> = plan.version.partition_columns.iter().map(term).collect();
    let current = metadata.default_partition_spec();
    let spec = spec_for(&terms, &schema, &[current], metadata.last_partition_id())?;
    if spec.fields() != (**current).clone().into_unbound().fields() {
        let spec = spec.with_spec_id(metadata.partition_specs_iter().map(|own| own.spec_id() + 1).max().unwrap_or(0));
        updates.extend([
            TableUpdate::AddSpec { spec },
            TableUpdate::SetDefaultSpec { spec_id: TableMetadataBuilder::LAST_ADDED },
        ]);
    }
    Ok(Change::metadata(vec![table.head_unchanged()], updates).filter(|_| table.head().is_none()))
}

async fn write_deletes(table: &Table, entry: &Entry, deleted: &RoaringBitmap) -> Result<Vec<NewFile>> {
    match table.is_version_3() {
        true => write_vectors(table, &[(entry, deleted)]).await,
        false => write_positions(table, vec![(entry, deleted)]).await.map(Vec::from_iter),
    }
}

/// Returns false if the table is at that version already.
async fn commit(table: &mut Table, Plan { version, layout, added, marked, removed }: Plan) -> Result<bool> {
    let is_same = added.is_empty() && marked.is_empty() && removed.is_empty();
    if is_same
        && applied_version(table)?.as_ref() == Some(&version.name)
        && table.schema().as_struct() == layout.schema.as_struct()
    {
        return Ok(false);
    }
    let (spec_id, generation) = (table.metadata().default_partition_spec_id(), table.generation());
    let (mut data, mut marked) = (Vec::new(), marked);
    for (at, mut file) in added {
        let file = file.partition_spec_id(spec_id).build().map_err(Error::stop)?;
        let new = NewFile { file, spec_id, started_ms: clock::now_ms(), generation, sequence: None };
        marked.extend((!version.files[at].deleted.is_empty()).then(|| (at, Arc::new(new.as_entry()))));
        data.push(new);
    }
    marked.retain(|(at, _)| !version.files[*at].deleted.is_empty());
    let writes: Vec<_> =
        marked.iter().map(|(at, entry)| write_deletes(table, entry, &version.files[*at].deleted)).collect();
    let deletes: Vec<NewFile> = futures::stream::iter(writes).buffered(CONCURRENT_WRITES).try_concat().await?;
    let edit = Edit {
        added: [data, deletes.clone()].concat(),
        removed,
        schema: Some(layout.schema),
        properties: [(NAME_MAPPING.to_owned(), serde_json::to_string(&layout.mapping)?)].into(),
        summary: [(TRANSLATED_VERSION.to_owned(), version.name)].into(),
        ..Edit::default()
    };
    // The driver deletes the files that it is given if the commit fails, so it is given none of the source's.
    let base = table.version();
    let landed =
        table.commit_snapshot(&deletes, |table, _| Ok((table.version() == base).then(|| edit.clone()))).await?;
    landed.map(|_| true).ok_or_else(|| Error::stale("another process has committed to it meanwhile"))
}

impl Translator {
    pub fn new(config: Arc<Config>, source: Source, name: &str) -> Result<Self> {
        let name = TableName::parse(name).map_err(Error::bad_setting)?;
        if name.namespace == INTERNAL_NAMESPACE || config.settings_of(&name).branch() != "main" {
            return Err(Error::bad_setting(format!(
                "a translated table cannot have a `branch`, or be in {INTERNAL_NAMESPACE}"
            )));
        }
        Ok(Self { config, source, name, live: LiveRows::default() })
    }

    /// Each table's clean-up deletes the files in its directory that it does not know.
    fn check_apart(&self, location: &str) -> Result<()> {
        let source = &self.source.location;
        match is_under(source, location)
            || is_under(location, source)
            || canonical_uri(source) == canonical_uri(location)
        {
            true => Err(Error::bad_setting(format!(
                "its directory {location} and the source's overlap; choose another name or warehouse"
            ))),
            false => Ok(()),
        }
    }

    async fn checked(&self, mut table: Table) -> Result<Table> {
        match table.metadata().properties().get(TRANSLATED_FROM) {
            Some(own) if canonical_uri(own) == canonical_uri(&self.source.location) => {}
            Some(other) => {
                return Err(Error::bad_setting(format!("it is translated from {other}; choose another name")));
            }
            None => return Err(Error::bad_setting("it exists, and is no translation; choose another name")),
        }
        for directory in [table.metadata().location(), &table.data_directory(), &table.metadata_directory()] {
            self.check_apart(directory)?;
        }
        table.check_owner().await?;
        Ok(table)
    }

    async fn create(&self, catalog: &Arc<dyn Catalog>, plan: &Plan) -> Result<Table> {
        if let Some((location, _)) = catalog.planned_location(&self.name).await? {
            self.check_apart(&location)?;
        }
        let (settings, mut properties) = (self.config.settings_of(&self.name), profile::defaults());
        properties.extend(settings.properties.clone());
        // Other engines would delete the source's files when they expire snapshots or drop the table.
        properties
            .extend([("gc.enabled".into(), "false".into()), (TRANSLATED_FROM.into(), self.source.location.clone())]);
        let (schema, spec) = (plan.layout.schema.clone(), UnboundPartitionSpec::builder().build());
        let new = NewTable { schema, spec, version: FormatVersion::V2, properties };
        self.checked(Table::create(catalog, &self.name, &settings, new).await?).await
    }

    async fn plan(&mut self, versions: &mut Versions, as_of: AsOf, table: Option<&Table>) -> Result<Plan> {
        let (table, mut live) = (table.filter(|own| own.head().is_some()), std::mem::take(&mut self.live));
        match table {
            Some(table) => live.advance(table, &table.contents().await?).await?,
            None => live = LiveRows::default(),
        }
        self.live = live;
        Plan::of(versions.at(as_of).await?, &(self.source.store.clone() as Arc<dyn Store>), table, &self.live).await
    }

    async fn advance(&mut self) -> Result<Translated> {
        let catalog = catalog::connect(&self.config, Access::Create).await?;
        let table = match Table::load(&catalog, &self.name, &self.config.settings_of(&self.name)).await? {
            Some(table) => Some(self.checked(table).await?),
            None => None,
        };
        let applied = table.as_ref().map(applied_version).transpose()?.flatten();
        // Opened after the table was loaded, so it is not behind a snapshot that another process has made.
        let mut versions = self.source.open().await?;
        // The newest version is planned first, so that nothing is written if it is refused.
        let mut newest = self.plan(&mut versions, AsOf::Head, table.as_ref()).await?;
        let mut table = match table {
            Some(table) => table,
            None => self.create(&catalog, &newest).await?,
        };
        if applied.is_none() {
            table.commit_metadata(|table| first_layout(table, &newest)).await?;
            if table.head().is_some() {
                return Err(Error::stale("another process has committed to it meanwhile"));
            }
        }
        let mut new_snapshots = 0;
        for version in applied.map(|own| versions.between(&own)).unwrap_or_default() {
            match self.plan(&mut versions, AsOf::Version(version.clone()), Some(&table)).await {
                Ok(plan) => new_snapshots += usize::from(commit(&mut table, plan).await?),
                Err(error) if matches!(error.kind, ErrorKind::Stop | ErrorKind::Stale) => {
                    tracing::warn!(table = %self.name, "table {}: version {version} gets no snapshot: {error}", self.name);
                }
                Err(error) => return Err(error),
            }
        }
        if new_snapshots > 0 {
            newest = self.plan(&mut versions, AsOf::Head, Some(&table)).await?;
        }
        let version = newest.version.name.clone();
        new_snapshots += usize::from(commit(&mut table, newest).await?);
        Ok(Translated { table, version, new_snapshots })
    }

    /// A new table starts at the source's newest version.
    pub async fn catch_up(&mut self) -> Result<Translated> {
        self.advance().await.map_err(|error| error.at(format!("table {}", self.name)))
    }
}
