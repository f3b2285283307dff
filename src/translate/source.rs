//! The table that is translated, in either format.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use super::delta::{self, Vectors};
use super::hudi;
use super::version::SourceVersion;
use crate::config::{Config, PublishFormat};
use crate::error::{Error, Result};
use crate::formats::delta::DeltaTable;
use crate::formats::hudi::HudiTable;
use crate::formats::{AsOf, detect};
use crate::storage::{AnyStore, RecentFiles, Store, directory_uri};

pub struct Source {
    pub location: String,
    pub format: PublishFormat,
    pub store: Arc<AnyStore>,
}

/// Its versions, as they were when it was opened.
pub enum Versions {
    Delta(DeltaTable, Vectors),
    Hudi(Arc<HudiTable>),
}

impl Source {
    pub async fn find(config: &Config, location: &str, format: Option<PublishFormat>) -> Result<Self> {
        let (location, catalog) = (directory_uri(location), &config.catalog);
        let store = Arc::new(AnyStore::new(catalog.properties.clone(), None, &catalog.access, RecentFiles::new(0)));
        let mut found = detect(&*store, &location).await?;
        found.retain(|own| format.is_none_or(|wanted| wanted == *own));
        match found.as_slice() {
            [format] => Ok(Self { location, format: *format, store }),
            [] => {
                let wanted = format.map_or("Delta Lake or Hudi".to_owned(), |own| own.to_string());
                Err(Error::bad_setting(format!("there is no {wanted} table at {location}")))
            }
            _ => Err(Error::bad_setting(format!(
                "{location} has both a Delta log and a Hudi timeline; say with --from which one its writer keeps"
            ))),
        }
    }

    /// Changes with each commit, and costs one listing.
    pub async fn fingerprint(&self) -> Result<u128> {
        let directory = if self.format == PublishFormat::Delta { "_delta_log" } else { ".hoodie" };
        let listed = self.store.list(&format!("{}/{directory}", self.location)).await?;
        let hashes = listed.iter().map(|file| xxh3_128(format!("{} {}", file.uri, file.modified_ms).as_bytes()));
        Ok(hashes.fold(0, u128::wrapping_add))
    }

    pub async fn open(&self) -> Result<Versions> {
        Ok(match self.format {
            PublishFormat::Delta => {
                Versions::Delta(DeltaTable::open(&self.store, &self.location).await?, Vectors::new())
            }
            PublishFormat::Hudi => Versions::Hudi(HudiTable::open(self.store.clone(), &self.location).await?),
        })
    }
}

impl Versions {
    /// Those after `applied` and before the newest, oldest first.
    pub fn between(&self, applied: &str) -> Vec<String> {
        match self {
            Self::Delta(table, _) => {
                let first = applied.parse::<u64>().map_or(u64::MAX, |own| own.saturating_add(1));
                (first..table.snapshot.version()).map(|own| own.to_string()).collect()
            }
            Self::Hudi(table) => {
                let is_between = |own: &&String| own.as_str() > applied && own.as_str() < table.head();
                table.timeline.commits.keys().filter(is_between).cloned().collect()
            }
        }
    }

    pub async fn at(&mut self, as_of: AsOf) -> Result<SourceVersion> {
        match self {
            Self::Delta(table, vectors) => delta::version_of(&table.clone().at(as_of).await?, vectors).await,
            Self::Hudi(table) => hudi::version_of(table.at(&as_of)?).map_err(|error| table.error(error)),
        }
    }
}
