//! Whether a group's tables can move by whole transactions.

use std::sync::Arc;

use super::sample::Sample;
use crate::catalog::Catalog;
use crate::change::{Event, Op, RecordFormat};
use crate::config::{Config, prefix_of};
use crate::coordinator::Coordinator;
use crate::error::{Error, Result};
use crate::pipeline::route_topics;
use crate::source::Topics;

const REMEDY: &str = "set the connector's provide.transaction.metadata to true";

/// `sample` takes each topic's last records.
pub async fn check_group(
    config: &Arc<Config>,
    catalog: &Arc<dyn Catalog>,
    group: &Arc<str>,
    topics: &Topics,
    sample: &Sample<'_>,
) -> Result<((), String)> {
    let routes = route_topics(config, topics.keys().filter(|topic| config.groups_of_topic(topic).contains(&group)));
    for (name, own) in &routes {
        // The table's own check reports why it does not load.
        let Ok(coordinator) = Coordinator::inspect(config, catalog, name, own).await else { continue };
        for topic in own {
            let (mut batches, _) = sample.decode(&coordinator, topic, &topics[topic]).await?.take()?;
            batches.retain(|batch| batch.record_format != RecordFormat::Plain);
            let is_change = |event: &&Event| {
                matches!(event.op, Op::Create | Op::Update | Op::Delete) && !event.is_in_full_snapshot()
            };
            let last = batches.iter().flat_map(|batch| &batch.events).rfind(is_change);
            if last.is_some_and(|event| event.transaction.is_none()) {
                return Err(Error::stop(format!(
                    "the source sends no transaction metadata: the last change in topic {topic} has no transaction block; \
                     {REMEDY}, and where records are flattened add the fields transaction.id and \
                     transaction.data_collection_order"
                )));
            }
        }
    }
    match topics.get(group).map(|topic| topic.partitions.len()) {
        None => Err(Error::stop(format!(
            "the source sends no transaction metadata, or has had no transaction yet: there is no topic {group}; {REMEDY}"
        ))),
        Some(count) if count > 1 || !topics[group].partitions.contains_key(&0) => Err(Error::stop(format!(
            "topic {group} has several partitions, so it does not show the order of the commits; give the connector a \
             transaction topic of one partition"
        ))),
        Some(_) if routes.is_empty() => Err(Error::stop(format!(
            "no topic that is read begins with \"{}.\"; name the group's tables under [transactions.tables]",
            prefix_of(group)
        ))),
        Some(_) => {
            let how = match catalog.is_atomic() {
                true => "this catalog is atomic, so they move in one commit",
                false => {
                    "this catalog is not atomic, so they move one after another, and readers must pin a recorded point"
                }
            };
            Ok(((), format!("{} tables; {how}", routes.len())))
        }
    }
}
