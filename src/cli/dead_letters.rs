//! `frazil dead-letters`: its two commands, and what they print.

use std::path::Path;

use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::output::{print, print_table, safe_json};
use crate::admin::{LetterGroup, ReplayRequest, list_dead_letters, replay_dead_letters};
use crate::config::Config;
use crate::error::{Error, Result};

fn print_groups(groups: &[LetterGroup]) -> Result<()> {
    let row = |group: &LetterGroup| {
        let first = group.offsets.first_key_value().map(|(partition, (first, _))| format!("{partition}:{first}"));
        let cause = group.cause.as_deref().unwrap_or("(blanked)");
        vec![group.topic.to_string(), group.count.to_string(), first.unwrap_or_default(), cause.to_owned()]
    };
    print_table(&["topic", "letters", "first", "cause"], groups.iter().map(row))
}

pub async fn list(config: &Config, table: Option<&str>, as_json: bool) -> Result<()> {
    let groups = list_dead_letters(config, table).await?;
    if as_json {
        let object = |group: &LetterGroup| {
            let topic: &str = &group.topic;
            json!({"topic": topic, "cause": group.cause, "count": group.count, "offsets": group.offsets})
        };
        let objects: Vec<_> = groups.iter().map(object).collect();
        return print(safe_json(serde_json::to_string_pretty(&json!({"dead_letters": objects}))?));
    }
    if groups.is_empty() { print("There are no dead letters.") } else { print_groups(&groups) }
}

pub async fn replay(
    config: &Config,
    table: Option<&str>,
    dump: Option<&Path>,
    shutdown: CancellationToken,
) -> Result<()> {
    let done = replay_dead_letters(config, &ReplayRequest { table, dump, shutdown }).await?;
    print(format!("replayed {} dead letters", done.count))?;
    if done.left.is_empty() {
        return Ok(());
    }
    print_groups(&done.left)?;
    Err(Error::stop(format!("{} dead letters stay", done.left.iter().map(|group| group.count).sum::<u64>())))
}
