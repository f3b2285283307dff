//! Where a table begins that is taken over from a Kafka Connect sink.

mod checks;
mod control_event;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;

use self::checks::{TakeoverRequest, take_over};
use crate::change::Offsets;
use crate::config::TakeoverSettings;
use crate::coordinator::{PreviousSink, TakenTable, TakeoverStart, marks, own_mark};
use crate::error::{Error, Result};
use crate::source::{Cluster, Source};
use crate::table::Table;

/// Where a table with `start = "connect"` begins.
enum Beginning {
    /// At the offsets where the stopped sink left it.
    Resume(Offsets),
    /// The sink has offsets, but there is no table that holds the records before them.
    Missing,
    /// The sink never got as far as this table.
    Fresh,
}

fn request(table: &TakenTable<'_>) -> Result<TakeoverRequest> {
    let TakenTable { config, name, main, topics } = *table;
    let settings = config.takeover.clone().ok_or_else(|| {
        Error::bad_setting("start = \"connect\" needs the connector's name in `name`, or its group in `takeover.group`")
    })?;
    let own = own_mark(&settings);
    let committed: BTreeMap<i32, i64> = match marks(main).into_iter().find(|(property, _)| **property == own) {
        Some((_, json)) => serde_json::from_str(json).map_err(|error| Error::from(error).at(&own))?,
        None => BTreeMap::new(),
    };
    Ok(TakeoverRequest { settings, table: name.clone(), topics: topics.clone(), committed })
}

/// `offsets` are those of the sink's `group`.
fn beginning(offsets: Offsets, main: Option<&Table>, group: &str) -> Result<Beginning> {
    let mark = marks(main).first().map(|(property, _)| (*property).clone());
    match (offsets.is_empty(), main, mark) {
        (false, Some(_), _) => Ok(Beginning::Resume(offsets)),
        (false, None, _) => Ok(Beginning::Missing),
        (true, _, Some(property)) => Err(Error::stop(format!(
            "a Kafka Connect sink wrote to it ({property}), but there are no offsets of consumer group {group} for its \
             topics, so records would be added twice. Check the connector's name. If the offsets have expired, set the \
             table's `start` to a time, or to \"earliest\" for a table that upserts"
        ))),
        (true, _, None) => Ok(Beginning::Fresh),
    }
}

/// The stopped sink's offsets, once they are known to be the table's. A dump has no cluster, and so no such offsets.
async fn find_beginning(
    table: &TakenTable<'_>,
    cluster: Option<Arc<Cluster>>,
) -> Result<(Beginning, TakeoverSettings)> {
    let request = request(table)?;
    let settings = request.settings.clone();
    let offsets = match cluster {
        Some(cluster) => tokio::task::spawn_blocking(move || take_over(&cluster, &request)).await??,
        None => Offsets::default(),
    };
    Ok((beginning(offsets, table.main, &settings.offsets_group)?, settings))
}

/// Apache Iceberg's sink for Kafka Connect, or Tabular's.
pub struct ConnectSink;

#[async_trait]
impl PreviousSink for ConnectSink {
    async fn start_of(&self, table: &TakenTable<'_>, source: &dyn Source) -> Result<TakeoverStart> {
        let (beginning, settings) = find_beginning(table, source.cluster()).await?;
        let (name, group, mut offsets) = (table.name, &settings.offsets_group, Offsets::default());
        match beginning {
            Beginning::Resume(offsets) => {
                tracing::info!(table = %name, "table {name}: taking over from the offsets of consumer group {group}");
                return Ok(TakeoverStart { offsets, is_resumed: true });
            }
            Beginning::Missing => {
                tracing::warn!(table = %name, "table {name} does not exist, so it starts at the earliest offset, not at those of {group}");
            }
            Beginning::Fresh => {
                for topic in table.topics {
                    offsets.raise_to(&source.resolve_start(topic, settings.otherwise).await?);
                }
            }
        }
        Ok(TakeoverStart { offsets, is_resumed: false })
    }
}

/// Makes the takeover's checks and changes nothing. Returns what a run would do.
pub async fn try_takeover(table: &TakenTable<'_>, cluster: Arc<Cluster>) -> Result<String> {
    let (beginning, TakeoverSettings { offsets_group: group, .. }) = find_beginning(table, Some(cluster)).await?;
    Ok(match beginning {
        Beginning::Resume(_) => format!("the sink left no files uncommitted; would resume from consumer group {group}"),
        Beginning::Missing => format!("no such table; would start at the earliest offset, not at those of {group}"),
        Beginning::Fresh => format!("nothing to take over: consumer group {group} has no offsets for its topics"),
    })
}
