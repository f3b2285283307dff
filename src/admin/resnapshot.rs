//! Answers a table that waits because a new snapshot of its source lacks rows.

use std::sync::Arc;

use super::target::find_table_to_rewrite;
use crate::change::{Cause, Offsets};
use crate::config::{Config, Resnapshot};
use crate::error::{Error, Result};
use crate::materialize::{IndexBudget, Materializer, StepOutcome};
use crate::observe::TableStates;
use crate::retry::Retries;
use crate::table::Table;

/// Folds the changelog as far as that goes, and returns why it went no further.
async fn catch_up(materializer: &mut Materializer, config: &Config) -> Result<StepOutcome> {
    let mut retries = Retries::for_conflicts();
    loop {
        match materializer.step(&Offsets::default(), config.memory_limit / 8).await? {
            StepOutcome::Conflict => retries.after_conflict().await?,
            outcome if !outcome.leaves_work() => return Ok(outcome),
            _ => {}
        }
    }
}

async fn answer_and_apply(materializer: &mut Materializer, config: &Config, answer: Resnapshot) -> Result<u64> {
    let name = materializer.main.name.clone();
    let count = match catch_up(materializer, config).await? {
        StepOutcome::Waiting(wait) if wait.cause == Cause::MissingRows => materializer.answer(answer).await?,
        StepOutcome::Waiting(wait) => {
            return Err(Error::stop(format!("table {name} needs no such answer: {}", wait.message)));
        }
        _ => {
            return Err(Error::stop(format!(
                "table {name} needs no such answer: no snapshot in its changelog lacks rows"
            )));
        }
    };
    match catch_up(materializer, config).await? {
        StepOutcome::Waiting(wait) => {
            Err(Error::stop(format!("the answer is stored, but table {name} has not gone on: {}", wait.message)))
        }
        _ => Ok(count),
    }
}

/// Returns the table, and how many rows the snapshot lacked. It is safe beside a running sink.
pub async fn answer_resnapshot(config: &Config, name: &str, answer: Resnapshot) -> Result<(Table, u64)> {
    let (main, _) = find_table_to_rewrite(config, name).await?;
    let mut materializer =
        Materializer::new(main, Arc::new(IndexBudget::new(config.memory_limit / 4, config.state_dir.clone())));
    let answered = answer_and_apply(&mut materializer, config, answer).await;
    materializer.unstage().await;
    let count = answered?;
    TableStates::new(Some(&config.state_dir)).forget_stop(&materializer.main.name);
    Ok((materializer.main, count))
}
