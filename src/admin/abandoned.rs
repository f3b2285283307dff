//! Expires the changelogs whose main tables are gone.
//!
//! A table is known by its UUID, so one that was renamed is not gone, and one that was made again is another. The
//! retention counts from when the table was first missed, which leaves time to register it again.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::catalog::{self, Access, Catalog, Loaded};
use crate::clock;
use crate::config::{Config, INTERNAL_NAMESPACE, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::maintain::remove;
use crate::table::{Table, profile};

/// What the names of a main table's other internal tables add to that of its changelog.
pub const STATE_SUFFIXES: [&str; 4] = ["_state", "_keys", "_erased", "_rebuild"];

pub enum Expiry {
    /// The catalog did not show all its tables, so the main table may be among the others.
    Undecided(Error),
    /// The settings turn trimming or expiry off.
    Off,
    /// It is registered under a second name, which would be left without files.
    Registered,
    At {
        due_ms: i64,
    },
    /// It was removed, or in a dry run would be.
    Due,
}

pub struct Abandoned {
    pub changelog: TableName,
    pub main: TableName,
    pub expiry: Expiry,
}

/// The start of the main table's UUID, with which a changelog's name ends.
fn id_in(name: &TableName) -> Option<u32> {
    let (_, id) = name.table.rsplit_once('_').filter(|_| name.namespace == INTERNAL_NAMESPACE)?;
    u32::from_str_radix(id, 16).ok().filter(|_| id.len() == 8)
}

fn id_of(table: &Loaded) -> u32 {
    table.metadata.uuid().as_fields().0
}

/// Fails unless every table of the catalog could be loaded.
async fn all_ids(catalog: &Arc<dyn Catalog>) -> Result<BTreeSet<u32>> {
    let mut ids = BTreeSet::new();
    for name in catalog.list_all().await?.into_iter().filter(|name| name.namespace != INTERNAL_NAMESPACE) {
        let loaded = catalog.load(&name, None).await.map_err(|error| error.at(format_args!("table {name}")))?;
        ids.insert(id_of(&loaded.ok_or_else(|| Error::stale(format!("table {name} was moved meanwhile")))?));
    }
    Ok(ids)
}

async fn set_missed(changelog: &mut Table, value: String) -> Result<()> {
    changelog.check_owner().await?;
    changelog.set_properties([(profile::MISSED.to_owned(), value)].into()).await
}

/// For a changelog whose main table is known to be gone.
async fn expire(changelog: &mut Table, dry_run: bool) -> Result<Expiry> {
    let (settings, now_ms) = (changelog.settings().clone(), clock::now_ms());
    if !remove::has_begun(changelog) {
        if !settings.maintenance.trim || settings.maintenance.expire == Some(false) {
            return Ok(Expiry::Off);
        }
        // A later commit shows that the table was back for a while.
        let written_ms = changelog.head().map_or(0, |head| head.timestamp_ms());
        let missed_ms = changelog.property::<i64>(profile::MISSED).filter(|ms| *ms >= written_ms);
        let retention_ms = clock::millis(settings.maintenance.changelog_retention);
        let due_ms = missed_ms.unwrap_or(now_ms).saturating_add(retention_ms);
        if now_ms < due_ms {
            if missed_ms.is_none() && !dry_run {
                set_missed(changelog, now_ms.to_string()).await?;
            }
            return Ok(Expiry::At { due_ms });
        }
    }
    if dry_run {
        return Ok(Expiry::Due);
    }
    let mut states = Vec::new();
    for suffix in STATE_SUFFIXES {
        let name = TableName::new(INTERNAL_NAMESPACE, &format!("{}{suffix}", changelog.name.table));
        if let Some(mut table) = Table::load(changelog.catalog(), &name, &settings).await? {
            remove::check(&mut table).await.map_err(|error| error.at(&name))?;
            states.push(table);
        }
    }
    remove::begin(changelog).await?;
    // The changelog goes last, since the others are found through it.
    for table in &mut states {
        remove::remove_table(table).await?;
    }
    remove::remove_table(changelog).await.map(|()| Expiry::Due)
}

struct Search<'a> {
    config: &'a Config,
    catalog: Arc<dyn Catalog>,
    dry_run: bool,
    /// Loaded only once a main table is not under its name.
    ids: Option<Result<BTreeSet<u32>>>,
}

impl Search<'_> {
    async fn exists(&mut self, main: &TableName, id: u32) -> Result<bool> {
        if self.catalog.load(main, None).await?.is_some_and(|table| id_of(&table) == id) {
            return Ok(true);
        }
        self.has_table(id).await
    }

    /// Whether a table outside the internal namespace has this id.
    async fn has_table(&mut self, id: u32) -> Result<bool> {
        let ids = match self.ids.take() {
            Some(ids) => ids,
            None => all_ids(&self.catalog).await,
        };
        self.ids.insert(ids).as_ref().map(|ids| ids.contains(&id)).map_err(Error::clone)
    }

    async fn examine(&mut self, name: &TableName, id: u32) -> Result<Option<Abandoned>> {
        let changelog = match Table::load(&self.catalog, name, self.config.default_settings()).await {
            // A shared catalog has changelogs that are not ours to read.
            Err(error) if matches!(error.kind, ErrorKind::Denied | ErrorKind::BadSetting) => None,
            loaded => loaded?,
        };
        let Some(changelog) = changelog else { return Ok(None) };
        let main = changelog.metadata().properties().get(profile::CHANGELOG_OF);
        let Some(main) = main.and_then(|text| TableName::parse(text).ok()) else { return Ok(None) };
        let mut changelog = changelog.with_settings(&self.config.settings_of(&main).for_internal_table())?;
        let expiry = match self.exists(&main, id).await {
            Ok(true) => {
                if !self.dry_run && changelog.property::<i64>(profile::MISSED).is_some() {
                    set_missed(&mut changelog, String::new()).await?;
                }
                return Ok(None);
            }
            Ok(false) => match self.has_table(id_of(changelog.loaded())).await? {
                true => Expiry::Registered,
                false => expire(&mut changelog, self.dry_run).await?,
            },
            Err(error) if error.kind == ErrorKind::Outage => return Err(error),
            Err(error) => Expiry::Undecided(error),
        };
        Ok(Some(Abandoned { changelog: name.clone(), main, expiry }))
    }
}

/// One changelog that fails does not hold back the others.
pub async fn expire_abandoned(config: &Config, dry_run: bool, report: &dyn Fn(&Abandoned) -> Result<()>) -> Result<()> {
    let catalog = catalog::connect(config, Access::Existing).await?;
    let mut names = catalog.list().await?;
    names.sort();
    let (mut search, mut outcome) = (Search { config, catalog, dry_run, ids: None }, Ok(()));
    for name in &names {
        let Some(id) = id_in(name) else { continue };
        match search.examine(name, id).await {
            Ok(Some(abandoned)) => report(&abandoned)?,
            Ok(None) => {}
            Err(error) if error.kind == ErrorKind::Outage => return Err(error.at(name)),
            Err(error) => outcome = outcome.and(Err(error.at(name))),
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_changelogs_name_gives_an_id() {
        for (name, expected) in [
            ("frazil_internal.shop_orders_1a2b3c4d", Some(0x1a2b_3c4d)),
            ("frazil_internal.shop_orders_1a2b3c4d_keys", None),
            ("frazil_internal.routes_000000001a2b3c4d", None),
            ("frazil_internal.dead_letters", None),
            ("shop.orders_1a2b3c4d", None),
        ] {
            assert_eq!(id_in(&TableName::parse(name).unwrap()), expected, "{name}");
        }
    }
}
