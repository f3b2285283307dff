//! `frazil purge`: removes the stored values of a table's excluded columns.

use std::collections::BTreeSet;

use super::maintain::describe;
use super::output::print;
use super::publish::{follow, publish_as};
use super::scratch;
use super::tables::find_table_to_rewrite;
use crate::changelog;
use crate::config::{Config, DeadLetterTarget, PublishFormat, nearest};
use crate::coordinator::exclusion::{self, stored_in};
use crate::coordinator::setup::check_key_is_stored;
use crate::error::{Error, Result};
use crate::maintain::{Work, purge};
use crate::observe::{Board, safe_line};
use crate::publish::Standing;
use crate::table::Table;
use crate::table::profile::Profile;

async fn remove_values(
    config: &Config,
    main: &mut Table,
    profile: &Profile,
    columns: &BTreeSet<String>,
) -> Result<Work> {
    let mut work = Work::default();
    // The changelog goes first, since the table takes its columns from there.
    if let Some(mut changelog) = changelog::load(main).await? {
        purge::drop_columns(&mut changelog, columns).await?;
        purge::forget_columns(&mut changelog, columns, &mut work).await?;
    }
    purge::drop_columns(main, columns).await?;
    // A published version keeps its snapshot alive, whoever published it.
    for format in PublishFormat::ALL.into_iter().rev() {
        if Standing::read(main, format).await?.snapshot_id().is_some() {
            publish_as(config, main, format).await?;
        }
    }
    purge::forget_columns(main, columns, &mut work).await?;
    if let DeadLetterTarget::Table(name) = &config.dead_letter_target
        && let Some(mut letters) =
            Table::load(main.catalog(), name, &config.settings_of(name).for_internal_table()).await?
    {
        letters.check_owner().await?;
        purge::blank_dead_letters(&mut letters, &profile.topics, &mut work).await.map_err(|error| error.at(name))?;
    }
    scratch::remove_abandoned(&config.state_dir);
    Ok(work)
}

pub async fn purge(config: &Config, name: &str, dry_run: bool) -> Result<()> {
    let (mut main, profile) = find_table_to_rewrite(config, name).await?;
    let name = main.name.clone();
    let columns: BTreeSet<String> = main.settings().exclude.names().map(String::from).collect();
    if columns.is_empty() {
        return Err(Error::usage(format!("table {name} excludes no column; set its `exclude`")));
    }
    let findings = exclusion::examine(&main).await?;
    let stored = Vec::from_iter(&findings.stored | &stored_in(main.metadata(), main.metadata().snapshots(), &columns));
    let is_unknown = |name: &&String| findings.unknown.contains(*name);
    let own_columns = main.columns()?;
    let near = |name: &str| nearest(name, own_columns.iter().map(|column| column.name.as_str()));
    // A default name may be another table's column.
    let of_defaults = main.settings().exclude.of_defaults.iter().filter(|name| near(name).is_some());
    if let Some(unknown) = main.settings().exclude.of_table.iter().chain(of_defaults).find(is_unknown) {
        let hint = near(unknown).map(|near| format!("; did you mean {near:?}?")).unwrap_or_default();
        return Err(Error::usage(format!("`exclude` names {unknown:?}, which table {name} has never had{hint}")));
    }
    let in_table = |error: Error| error.at(format_args!("table {name}"));
    check_key_is_stored(main.settings(), &profile.key).and(purge::check(&main, &columns)).map_err(in_table)?;
    if dry_run {
        return print(safe_line(&match stored.as_slice() {
            [] => format!("{name}: no snapshot has an excluded column; would blank its dead letters"),
            _ => format!("{name}: would drop {stored:?}, expire every older snapshot, and blank its dead letters"),
        }));
    }
    main.set_properties(findings.properties).await?;
    let work = remove_values(config, &mut main, &profile, &columns).await.map_err(in_table)?;
    Board::new(Some(&config.state_dir)).forget(&name);
    follow(config, &mut main).await?;
    print(safe_line(&format!("{name}: no snapshot has {:?}; {}", Vec::from_iter(&columns), describe(&work, false))))?;
    print(
        "Out of reach: Kafka's topics, a bucket's older versions, and files that were imported from another location.",
    )
}
