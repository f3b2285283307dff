//! What every stage of every table needs from its process. Clients that only one stage uses are that stage's own.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::budget::Budget;
use super::routes::Router;
use crate::change::TopicPartition;
use crate::config::{Config, TableName};
use crate::observe::TableStates;
use crate::source::{Source, View};

/// Each table and group has a copy, with the settings that it started with and a token that ends it alone.
#[derive(Clone)]
pub struct Process {
    pub config: Arc<Config>,
    pub source: Arc<dyn Source>,
    pub states: TableStates,
    pub budget: Arc<Budget>,
    pub router: Arc<Router>,
    pub shutdown: CancellationToken,
}

impl Process {
    pub fn ended_by(&self, shutdown: CancellationToken) -> Arc<Self> {
        Arc::new(Self { shutdown, ..self.clone() })
    }

    /// The transaction topic of the table's group.
    pub fn group_of(&self, table: &TableName) -> Option<Arc<str>> {
        self.router.topics_of(table).iter().find_map(|topic| self.config.group_of(table, topic).cloned())
    }

    pub fn view(&self) -> Arc<View> {
        self.source.view().borrow().clone()
    }

    /// Whether this process moves, maintains and publishes the group's tables. The transaction topic decides, once it is there.
    pub fn owns_group(&self, group: &Arc<str>) -> bool {
        let view = self.view();
        let first_table = || view.topics.keys().find(|topic| self.config.groups_of_topic(topic).contains(&group));
        let topic = view.topics.get_key_value(group).map(|(name, _)| name).or_else(first_table);
        topic.is_some_and(|topic| view.owned.contains(&TopicPartition { topic: topic.clone(), partition: 0 }))
    }

    /// What one holder of a table may keep of its snapshots between uses.
    pub fn snapshot_bytes(&self) -> usize {
        self.budget.snapshot_bytes(self.router.table_count())
    }
}
