//! The commands that check, repair or maintain a table, and what they print.

use std::sync::Arc;

use super::output::print;
use crate::admin::{self, Erasure, Finding, Findings, Maintained, Purge, RebuildRequest, Rebuilt};
use crate::change::Shard;
use crate::config::{Config, PublishFormat, Resnapshot};
use crate::error::{ErrorKind, Result};
use crate::maintain::Work;
use crate::observe::safe_line;
use crate::publish::Mirrors;

fn describe(work: &Work, dry_run: bool) -> String {
    let parts = [
        (work.compacted_files, ["compacted", "compact"], "data files"),
        (work.removed_delete_files, ["folded or dropped", "fold or drop"], "delete files"),
        (work.trimmed_files, ["trimmed", "trim"], "changelog files"),
        (work.changed_tags, ["set or removed", "set or remove"], "daily tags"),
        (work.removed_refs, ["removed", "remove"], "outlived branches and tags"),
        (work.expired_snapshots, ["expired", "expire"], "snapshots"),
        (work.deleted_files, ["deleted", "delete"], "files that only those used"),
        (work.orphans.len(), ["removed", "remove"], "orphan files"),
    ];
    let done: Vec<String> = parts
        .iter()
        .filter(|(count, ..)| *count > 0)
        .map(|(count, verb, what)| format!("{} {count} {what}", verb[usize::from(dry_run)]))
        .collect();
    if done.is_empty() {
        "nothing to do".into()
    } else {
        format!("{}{}", if dry_run { "would " } else { "" }, done.join(", "))
    }
}

/// Findings that are printed as they come.
pub fn printed_findings() -> Findings {
    Findings::new(|finding: &Finding<'_>| {
        print(safe_line(&format!("{:<6} {}", if finding.is_ok { "ok" } else { "FAILED" }, finding.subject)))?;
        for problem in finding.problems {
            print(safe_line(&format!("         {problem}")))?;
        }
        if finding.omitted > 0 { print(format!("         and {} more", finding.omitted)) } else { Ok(()) }
    })
}

pub async fn maintain(config: &Config, name: Option<&str>, shard: Shard, dry_run: bool) -> Result<()> {
    const UNKNOWN_RETENTION: &str =
        "; nothing expires, since it does not store its retention yet: pass the sink's --config, or run the sink once";
    let report = |done: &Maintained| {
        let note = if done.knows_retention { "" } else { UNKNOWN_RETENTION };
        print(safe_line(&format!("{}: {}{note}", done.table, describe(&done.work, dry_run))))?;
        for orphan in done.work.orphans.iter().filter(|_| dry_run) {
            print(safe_line(&format!("  orphan {orphan}")))?;
        }
        Ok(())
    };
    let maintained = admin::maintain_tables(config, name, shard, dry_run, &report).await;
    if name.is_some() || !shard.is_first() || maintained.as_ref().is_err_and(|error| error.kind == ErrorKind::Outage) {
        return maintained;
    }
    maintained.and(super::abandoned::expire_abandoned(config, dry_run).await)
}

pub async fn publish(config: Arc<Config>, name: &str, formats: &[PublishFormat]) -> Result<()> {
    let mut table = admin::find_table_to_publish(&config, name).await?;
    // Hudi goes first, since it may add a snapshot.
    for format in PublishFormat::ALL.into_iter().rev().filter(|format| formats.contains(format)) {
        admin::publish_as(&config, &mut table, format).await?;
        print(safe_line(&format!(
            "{} is published as {format} at {}",
            table.name,
            crate::publish::location(&table, format)
        )))?;
    }
    Mirrors::new(config).update(&mut table).await
}

pub async fn rebuild_shard(config: &Config, request: &RebuildRequest<'_>, shard: Shard) -> Result<()> {
    let (table, rows) = admin::rebuild_shard(config, request, shard).await?;
    let done =
        rows.map_or_else(|| "had written its rows already".to_owned(), |rows| format!("has written {rows} rows"));
    print(safe_line(&format!(
        "{0}: shard {shard} {done}; once all have, run `frazil rebuild {0} --finish`",
        table.name
    )))
}

pub async fn rebuild(config: &Config, request: &RebuildRequest<'_>, finishes_shards: bool) -> Result<()> {
    let Rebuilt { mut table, rows, bad_records } = match finishes_shards {
        true => admin::finish_rebuild(config, request.table).await?,
        false => admin::rebuild_table(config, request).await?,
    };
    print(format!("{} is rebuilt, with {rows} rows", table.name))?;
    if bad_records > 0 {
        print(format!("It lacks the changes of {bad_records} records that are still dead letters."))?;
    }
    admin::follow(config, &mut table).await
}

pub async fn resnapshot(config: &Config, name: &str, deletes: bool) -> Result<()> {
    let (answer, verb) = if deletes { (Resnapshot::Replace, "deleted") } else { (Resnapshot::Merge, "kept") };
    let (mut table, count) = admin::answer_resnapshot(config, name, answer).await?;
    print(safe_line(&format!("{}: {verb} what the snapshot lacks: {count} of its rows", table.name)))?;
    admin::follow(config, &mut table).await
}

pub async fn purge(config: &Config, name: &str, dry_run: bool) -> Result<()> {
    let (name, purge) = admin::purge_table(config, name, dry_run).await?;
    let summary = match &purge {
        Purge::Planned { stored } if stored.is_empty() => {
            "no snapshot has an excluded column; would blank its dead letters".to_owned()
        }
        Purge::Planned { stored } => {
            format!("would drop {stored:?}, expire every older snapshot, and blank its dead letters")
        }
        Purge::Unmasked { columns, work: None } => {
            format!("would expire the snapshots from before {columns:?} were masked")
        }
        Purge::Unmasked { columns, work: Some(work) } => {
            format!("no snapshot shows {columns:?} unmasked; {}", describe(work, false))
        }
        Purge::Done { columns, work } => format!("no snapshot has {columns:?}; {}", describe(work, false)),
    };
    print(safe_line(&format!("{name}: {summary}")))?;
    if dry_run {
        return Ok(());
    }
    print(
        "Out of reach: Kafka's topics, a bucket's older versions, and files that were imported from another location.",
    )
}

pub async fn erase(config: &Config, name: &str, filter: &str, dry_run: bool) -> Result<()> {
    let (name, done) = admin::erase_rows(config, name, filter, dry_run).await?;
    let Erasure { keys, rows, files, events, spared, .. } = done;
    let verb =
        |past: &'static str, present: &'static str| if dry_run { format!("would {present}") } else { past.to_owned() };
    let mut lines = vec![format!(
        "{name}: {} {rows} rows, and what {files} files and {events} changelog events had of their {keys} keys",
        verb("erased", "erase")
    )];
    match (done.keeps_history, dry_run) {
        (true, _) => lines.push("No snapshot has the rows, so the table keeps its history.".into()),
        (false, true) => {
            lines.push("It would expire all older snapshots, with their Delta Lake and Hudi versions.".into())
        }
        (false, false) => {}
    }
    lines.extend((!dry_run).then(|| format!("Clean-up: {}.", describe(&done.work, false))));
    lines.extend(
        (!done.tags.is_empty()).then(|| format!("It {} the tags {}.", verb("removed", "remove"), done.tags.join(", "))),
    );
    lines.push(format!(
        "It {} its topics' records in the dead letters' table, and {} its key index.",
        verb("blanked", "blank"),
        verb("deleted", "delete")
    ));
    if spared > 0 {
        lines.push(format!("{spared} keys match only in an earlier version, and stay; erase them by their key."));
    }
    lines.push(
        "Out of reach: Kafka's topics, a bucket's older versions, and files that were imported from another location."
            .into(),
    );
    lines.extend(done.dead_letter_topic.map(|topic| format!("Out of reach: the dead letters in topic {topic}.")));
    lines.extend(done.unread.map(|why| format!("Out of reach: records that the sink has not read yet, since {why}.")));
    if done.is_behind {
        lines.push(
            "The table is behind its topics, and rows were picked as it had them; repeat this once it has caught up."
                .into(),
        );
    }
    lines.extend(
        done.siblings.iter().map(|other| format!("Table {other} has the same topic; erase the rows there too.")),
    );
    lines.iter().try_for_each(|line| print(safe_line(line)))
}

pub async fn claim(config: &Config, name: &str) -> Result<()> {
    let table = admin::claim_table(config, name).await?;
    let owner = table.catalog().identity();
    print(safe_line(&format!("{} now belongs to {owner}; Frazil refuses it through any other", table.name)))
}
