//! What every stage of every table needs from its process. Clients that only one stage uses are that stage's own.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::budget::Budget;
use super::routes::Router;
use crate::change::TopicPartition;
use crate::config::Config;
use crate::observe::TableStates;
use crate::source::{Source, View};

pub struct Process {
    pub config: Arc<Config>,
    pub source: Arc<dyn Source>,
    pub states: TableStates,
    pub budget: Budget,
    pub router: Router,
    pub shutdown: CancellationToken,
}

impl Process {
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
