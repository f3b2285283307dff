//! The command `drop`, which asks first.

use std::io::{IsTerminal, Write};
use std::sync::Arc;

use super::output::print;
use crate::admin::{self, DropPlan};
use crate::config::{Config, DeadLetterTarget};
use crate::error::{Error, Result};
use crate::observe::safe_line;

fn describe(config: &Config, plan: &DropPlan) -> Vec<String> {
    let location = plan.main.metadata().location();
    let mut lines = vec![match plan.keeps_files {
        true => format!("Its files in {location} stay, since its property gc.enabled is false."),
        false => format!("Its files in {location} go with it, and so do its Delta Lake and Hudi versions."),
    }];
    if plan.is_adopted {
        lines.push("Frazil did not create it. The rows of its other writers go too.".to_owned());
    }
    lines.extend(plan.foreign_refs.iter().map(|name| format!("Its branch or tag {name:?} goes.")));
    lines.extend(plan.internal.iter().map(|table| format!("Its internal table {} goes.", table.name)));
    if let DeadLetterTarget::Topic(topic) = &config.dead_letter_target {
        lines.push(format!("Its dead letters in topic {topic} stay."));
    } else {
        lines.extend(plan.own_topics.iter().map(|topic| format!("Any dead letters of topic {topic} go.")));
        for topic in &plan.shared_topics {
            lines.push(format!("Any dead letters of topic {topic} stay, since another table may need them."));
        }
    }
    if plan.has_erased_keys {
        lines.push(
            "Its erased keys are forgotten, so a new table of its topics would have their rows again.".to_owned(),
        );
    }
    if let Some(topic) = &plan.remade_from {
        lines.push(format!("These settings still lead topic {topic} to it, so the next run would make it again."));
    }
    lines
}

fn ask(question: &str) -> std::io::Result<bool> {
    write!(std::io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

pub async fn drop_table(config: Arc<Config>, name: &str, is_confirmed: bool) -> Result<()> {
    let mut plan = admin::plan_drop(&config, name).await?;
    let name = plan.main.name.clone();
    if !is_confirmed && !std::io::stdin().is_terminal() {
        return Err(Error::bad_setting(format!("there is no terminal to ask on; pass --yes to drop table {name}")));
    }
    print(safe_line(&format!("Table {name}:")))?;
    for line in describe(&config, &plan) {
        print(safe_line(&format!("  {line}")))?;
    }
    if !is_confirmed && !ask(&safe_line(&format!("Drop {name} for good?"))).map_err(Error::stop)? {
        return Err(Error::stop("nothing was dropped"));
    }
    admin::drop_table(&config, &mut plan).await?;
    print(safe_line(&format!("{name} is dropped")))
}
