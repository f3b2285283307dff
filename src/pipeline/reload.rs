//! Checks new settings, and tells which tables and groups they concern.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::controls::Reloaded;
use super::exclusions::awaited_tables;
use crate::catalog::{self, Access};
use crate::config::{Config, TableName};
use crate::dead_letters::DeadLetters;
use crate::error::{Error, Result};
use crate::source::{Cluster, Registry, find_topics};

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// Makes the checks of a start, with clients of its own. So no table ends for settings that could not run.
///
/// What is masked or left out under `hides_like` must stay so.
pub async fn check_reloaded(config: Arc<Config>, hides_like: Option<&Config>) -> Result<Reloaded> {
    let check = async {
        let cluster = Arc::new(Cluster::connect(&config)?);
        let (topics, problem) = find_topics(&config, &cluster).await?;
        if let Some(old) = hides_like {
            config.check_still_hides(old, &topics.keys().cloned().collect::<Vec<_>>())?;
        }
        let catalog = catalog::connect(&config, Access::Create).await?;
        config.registry.as_ref().map(Registry::new).transpose()?;
        DeadLetters::new(&config, &catalog)?;
        let awaited = awaited_tables(&config, &*catalog, &topics, false).await?;
        if let Some(problem) = problem {
            tracing::warn!("{problem}; waiting for it");
        }
        Ok::<_, Error>(awaited)
    };
    let checked = tokio::time::timeout(CHECK_TIMEOUT, check).await;
    let awaited = checked.map_err(|_| Error::outage("Kafka or the catalog does not answer in time"))??;
    Ok(Reloaded { config, awaited })
}

/// Whether a table that reads `topics` does the same under both settings.
pub fn is_same_table(old: &Config, new: &Config, table: &TableName, topics: &BTreeSet<Arc<str>>) -> bool {
    // What another table of the topic hides must stay out of this one's dead letters too.
    old.written.has_same_table(&new.written, table)
        && topics.iter().all(|topic| old.hides_values_of(topic) == new.hides_values_of(topic))
}

/// Whether the table differs under the new settings, and these hide values of it or of one of its topics.
pub fn may_hide_more(old: &Config, new: &Config, table: &TableName, topics: &BTreeSet<Arc<str>>) -> bool {
    !is_same_table(old, new, table, topics)
        && (new.settings_of(table).hides_values() || topics.iter().any(|topic| new.hides_values_of(topic)))
}

/// Whether a group waits for the same tables under both settings, be their topics there or not.
pub fn is_same_group(old: &Config, new: &Config, group: &Arc<str>, topics: &[Arc<str>]) -> bool {
    let listed = [old.listed_topics(), new.listed_topics()].concat();
    let tables = |config: &Config, topic: &str| {
        let mut tables = config.tables_fed_by(topic);
        tables.retain(|table| config.group_of(table, topic) == Some(group));
        tables
    };
    let mut names = topics.iter().map(|topic| &**topic).chain(listed.iter().map(String::as_str));
    old.has_same_patterns(new) && names.all(|topic| tables(old, topic) == tables(new, topic))
}
