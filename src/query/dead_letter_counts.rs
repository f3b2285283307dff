//! How many dead letters each topic has. A file is read once, and again only after rows were deleted from it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::AsArray;

use crate::catalog::Catalog;
use crate::change::{Column, ColumnType};
use crate::config::{Config, DeadLetterTarget};
use crate::dead_letters;
use crate::error::{Error, Result};
use crate::table::{LiveFile, LiveRows, Table};

type ByTopic = BTreeMap<String, u64>;

#[derive(Default)]
pub struct DeadLetterCounts {
    /// Kept for the manifests that it has read.
    table: Option<Table>,
    /// The snapshot that was last counted to its end, with its counts.
    counted: Option<(i64, ByTopic)>,
    /// By a file's path and its number of live rows.
    files: HashMap<(String, u64), ByTopic>,
    /// None until a refresh has succeeded, and after one that has not.
    current: Option<ByTopic>,
}

impl DeadLetterCounts {
    /// Unknown where dead letters go to a topic.
    pub fn of_topics(&self, topics: &[String]) -> Option<u64> {
        let current = self.current.as_ref()?;
        Some(topics.iter().filter_map(|topic| current.get(topic)).sum())
    }

    /// A refresh that fails or is cancelled leaves the counts unknown. The next one goes on with the files not read yet.
    pub async fn refresh(&mut self, config: &Config, catalog: &Arc<dyn Catalog>) -> Result<()> {
        self.current = None;
        let DeadLetterTarget::Table(_) = &config.dead_letter_target else { return Ok(()) };
        let table = match self.table.take() {
            Some(mut table) => {
                table.refresh().await?;
                Some(table)
            }
            None => dead_letters::load_table(config, catalog).await?,
        };
        let counts = match &table {
            Some(table) => self.count(table).await?,
            None => ByTopic::new(),
        };
        (self.table, self.current) = (table, Some(counts));
        Ok(())
    }

    async fn count(&mut self, table: &Table) -> Result<ByTopic> {
        let Some(head) = table.head().map(|head| head.snapshot_id()) else { return Ok(ByTopic::new()) };
        if let Some((snapshot, counts)) = &self.counted
            && *snapshot == head
        {
            return Ok(counts.clone());
        }
        let is_topic = |column: &Column| column.name == "topic" && column.kind == ColumnType::String;
        let topic = table.columns()?.into_iter().find(is_topic);
        let topic = topic.ok_or_else(|| Error::bad_setting("it does not have the columns of dead letters"))?;
        let live = LiveRows::load(table, &table.contents().await?).await?;
        let (mut total, mut files) = (ByTopic::new(), HashMap::new());
        for file in live.files.values() {
            let key = (file.entry.path().to_owned(), file.live_rows());
            let counts = match self.files.get(&key) {
                Some(counts) => counts.clone(),
                None => count_file(table, file, &topic).await?,
            };
            for (name, count) in &counts {
                *total.entry(name.clone()).or_default() += count;
            }
            self.files.insert(key.clone(), counts.clone());
            files.insert(key, counts);
        }
        (self.files, self.counted) = (files, Some((head, total.clone())));
        Ok(total)
    }
}

async fn count_file(table: &Table, file: &LiveFile, topic: &Column) -> Result<ByTopic> {
    let mut counts = ByTopic::new();
    let mut reader = file.open(table, std::slice::from_ref(topic)).await?;
    while let Some(arrays) = reader.next().await? {
        for name in arrays[0].as_string::<i32>().iter().flatten() {
            *counts.entry(name.to_owned()).or_default() += 1;
        }
    }
    Ok(counts)
}
