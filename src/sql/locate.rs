//! Finds the table that a name or a location means.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::OnceCell;

use crate::catalog::{self, Access, Catalog, metadata_file};
use crate::config::{Config, PublishFormat, TableName, nearest};
use crate::error::{Error, Result};
use crate::formats::delta::DeltaTable;
use crate::formats::detect;
use crate::formats::hudi::HudiTable;
use crate::publish::LogPosition;
use crate::storage::{AnyStore, Listed, RecentFiles, Store, directory_uri};
use crate::stored_state::points;
use crate::table::Table;
use crate::table::state::ancestry;

pub enum Found {
    Iceberg(Table),
    Delta(DeltaTable),
    Hudi(Arc<HudiTable>),
}

/// Serves one statement, so that all its tables of a group are at one point.
pub struct Locator {
    config: Arc<Config>,
    store: Arc<AnyStore>,
    /// A statement that names only locations needs none.
    catalog: OnceCell<Arc<dyn Catalog>>,
    /// Each group's newest point, as the names and snapshots of its tables.
    points: OnceCell<BTreeSet<(String, i64)>>,
}

pub fn is_location(text: &str) -> bool {
    text.contains('/')
}

fn is_metadata_file(uri: &str) -> bool {
    uri.ends_with(".metadata.json") || uri.ends_with(".metadata.json.gz")
}

/// Each commit raises the number that a metadata file's name begins with. Only a catalog can decide a tie.
fn newest_metadata_file(location: &str, listed: Vec<Listed>) -> Result<String> {
    let numbered = |file: Listed| {
        let name = file.uri.rsplit('/').next().filter(|name| is_metadata_file(name))?;
        Some((name.trim_start_matches('v').split(['-', '.']).next()?.parse::<u64>().ok()?, file.modified_ms, file.uri))
    };
    let mut files: Vec<_> = listed.into_iter().filter_map(numbered).collect();
    files.sort();
    let Some((number, modified_ms, uri)) = files.last() else {
        return Err(Error::bad_setting(format!("there is no Iceberg table at {location}")));
    };
    // A table that was dropped and made again in its directory repeats the numbers.
    let is_rival =
        |[one, other]: &&[(u64, i64, String); 2]| one.0 == other.0 && (other.0 == *number || other.1 > *modified_ms);
    match files.array_windows().rfind(is_rival) {
        Some(_) => Err(Error::stop(format!(
            "only the catalog knows whether {uri} is the newest metadata file at {location}; name the table, or that file"
        ))),
        None => Ok(uri.clone()),
    }
}

impl Locator {
    pub fn new(config: &Arc<Config>) -> Self {
        let settings = &config.catalog;
        let store = AnyStore::new(settings.properties.clone(), None, &settings.access, RecentFiles::new(0));
        Self { config: config.clone(), store: Arc::new(store), catalog: OnceCell::new(), points: OnceCell::new() }
    }

    pub async fn catalog(&self) -> Result<&Arc<dyn Catalog>> {
        self.catalog.get_or_try_init(|| catalog::connect(&self.config, Access::Existing)).await
    }

    async fn load(&self, name: &TableName) -> Result<Option<Table>> {
        Table::load(self.catalog().await?, name, &self.config.settings_of(name)).await
    }

    /// The letter case and the namespace may be left open, where that leaves one table.
    pub async fn try_by_name(&self, text: &str) -> Result<Option<Table>> {
        if let Ok(name) = TableName::parse(text)
            && let Some(table) = self.load(&name).await?
        {
            return Ok(Some(table));
        }
        let mut names = self.catalog().await?.list().await?;
        names.retain(|name| name.to_string().eq_ignore_ascii_case(text) || name.table.eq_ignore_ascii_case(text));
        match names.as_slice() {
            [] => Ok(None),
            [name] => self.load(name).await,
            [one, other, ..] => Err(Error::bad_setting(format!(
                "{text} may mean {one} or {other}; write the whole name, in double quotes if it has capitals"
            ))),
        }
    }

    pub async fn by_name(&self, text: &str) -> Result<Table> {
        if let Some(table) = self.try_by_name(text).await? {
            return Ok(table);
        }
        let names: Vec<String> = self.catalog().await?.list().await?.iter().map(ToString::to_string).collect();
        let hint = nearest(text, names.iter().map(String::as_str))
            .map_or_else(|| "SHOW TABLES lists them".to_owned(), |near| format!("did you mean {near}?"));
        Err(Error::bad_setting(format!("there is no table {text}; {hint}")))
    }

    async fn newest_points(&self) -> Result<BTreeSet<(String, i64)>> {
        let mut snapshots = BTreeSet::new();
        if let Some(table) = points::load(self.catalog().await?, &self.config.settings_of(&points::name())).await? {
            for (group, newest) in points::newest_of_all(&table)? {
                let rows = points::rows_of(&table, &group, newest.number).await?;
                snapshots.extend(rows.into_iter().map(|row| (row.table, row.snapshot_id)));
            }
        }
        Ok(snapshots)
    }

    /// A table of a group gets its snapshot in the group's newest point as its head.
    pub async fn at_point(&self, mut table: Table) -> Result<Table> {
        if !table.state().is_ok_and(|state| state.point.is_some()) {
            return Ok(table);
        }
        let points = self.points.get_or_try_init(|| self.newest_points()).await?;
        // The point may be newer than the table was when it was loaded.
        table.refresh().await?;
        // A group that the table has left may list it too, with an older snapshot.
        let line = ancestry(table.metadata(), table.head()).map(|own| own.snapshot_id());
        let newest = { line }.find(|id| points.contains(&(table.name.to_string(), *id)));
        match newest {
            Some(id) => Ok(table.pinned_to(id)),
            None => {
                tracing::warn!("table {} is not in its group's newest point, and is read as it is now", table.name);
                Ok(table)
            }
        }
    }

    async fn list(&self, location: &str, directory: &str) -> Result<Vec<Listed>> {
        self.store.list(&format!("{location}/{directory}")).await
    }

    /// `location` is a metadata file, or a table's directory.
    pub async fn iceberg(&self, location: &str) -> Result<Table> {
        let (location, store) = (directory_uri(location), self.store.clone() as Arc<dyn Store>);
        let file = match is_metadata_file(&location) {
            true => location.clone(),
            false => newest_metadata_file(&location, self.list(&location, "metadata").await?)?,
        };
        let name = TableName::new("iceberg", location.rsplit('/').next().unwrap_or_default());
        let catalog = catalog::of_one_table(metadata_file::read(&store, file, None).await?);
        let table = Table::load(&catalog, &name, self.config.default_settings()).await?;
        table.ok_or_else(|| Error::stop(format!("there is no Iceberg table at {location}")))
    }

    pub async fn delta(&self, location: &str) -> Result<DeltaTable> {
        DeltaTable::open(&self.store, &directory_uri(location)).await
    }

    pub async fn hudi(&self, location: &str) -> Result<Arc<HudiTable>> {
        HudiTable::open(self.store.clone(), &directory_uri(location)).await
    }

    /// Where one directory has several formats, only the one that the others were made from is sure to be current.
    pub async fn any_format(&self, location: &str) -> Result<Found> {
        let uri = directory_uri(location);
        if is_metadata_file(&uri) {
            return self.iceberg(location).await.map(Found::Iceberg);
        }
        let is_iceberg = self.list(&uri, "metadata").await?.iter().any(|own| is_metadata_file(&own.uri));
        let ambiguous = || {
            Error::bad_setting(format!(
                "{uri} has tables of several formats; use iceberg_scan, delta_scan or hudi_scan"
            ))
        };
        match (is_iceberg, detect(&*self.store, &uri).await?.as_slice()) {
            (false, []) => Err(Error::bad_setting(format!("there is no Iceberg, Delta or Hudi table at {uri}"))),
            (true, []) => self.iceberg(location).await.map(Found::Iceberg),
            (false, [PublishFormat::Delta]) => self.delta(location).await.map(Found::Delta),
            (false, [PublishFormat::Hudi]) => self.hudi(location).await.map(Found::Hudi),
            (true, [PublishFormat::Delta]) => match self.iceberg(location).await? {
                // Delta's UniForm leaves this in its Iceberg metadata.
                table if table.metadata().properties().contains_key("delta-version") => {
                    self.delta(location).await.map(Found::Delta)
                }
                table if LogPosition::read(&table, PublishFormat::Delta).await?.visible.is_some() => {
                    Ok(Found::Iceberg(table))
                }
                _ => Err(ambiguous()),
            },
            _ => Err(ambiguous()),
        }
    }

    pub async fn by_name_or_location(&self, text: &str) -> Result<Found> {
        if is_location(text) { self.any_format(text).await } else { self.by_name(text).await.map(Found::Iceberg) }
    }
}
