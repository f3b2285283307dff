//! Removes the stored values of a table's excluded columns, and the clear values of columns that are masked by now.

use std::collections::BTreeSet;

use super::forget::{forget_copies, forget_unmasked, publish_again};
use super::publish::follow;
use super::target::find_table_to_rewrite;
use crate::changelog;
use crate::config::{Config, TableName, nearest};
use crate::coordinator::exclusion::{self, stored_in};
use crate::coordinator::setup::check_key_is_stored;
use crate::error::{Error, Result};
use crate::maintain::{Work, purge};
use crate::observe::TableStates;
use crate::table::Table;
use crate::table::profile::{self, Profile};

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
    publish_again(config, main).await?;
    purge::forget_columns(main, columns, &mut work).await?;
    forget_copies(config, main, profile, &mut work).await?;
    Ok(work)
}

pub enum Purge {
    /// A dry run found these excluded columns in some snapshot.
    Planned { stored: Vec<String> },
    /// The snapshots from before these columns were masked are gone, or in a dry run would go.
    Unmasked { columns: Vec<String>, work: Option<Work> },
    /// No snapshot has these columns any more.
    Done { columns: Vec<String>, work: Work },
}

pub async fn purge_table(config: &Config, name: &str, dry_run: bool) -> Result<(TableName, Purge)> {
    let (mut main, profile) = find_table_to_rewrite(config, name).await?;
    let name = main.name.clone();
    let columns: BTreeSet<String> = main.settings().exclude.names().map(String::from).collect();
    let (in_table, mut work) = (|error: Error| error.at(format_args!("table {name}")), Work::default());
    let masked = Vec::from_iter(main.settings().shaping.masks.keys().cloned());
    if dry_run && main.property(profile::PURGE_DUE) == Some(true) {
        return Ok((name, Purge::Unmasked { columns: masked, work: None }));
    }
    if forget_unmasked(config, &mut main, &profile, &mut work).await.map_err(in_table)? && columns.is_empty() {
        TableStates::new(Some(&config.state_dir)).forget_stop(&name);
        follow(config, &mut main).await?;
        return Ok((name, Purge::Unmasked { columns: masked, work: Some(work) }));
    }
    if columns.is_empty() {
        return Err(Error::bad_setting(format!("table {name} excludes no column; set its `exclude`")));
    }
    let findings = exclusion::examine(&main).await?;
    let stored = Vec::from_iter(&findings.stored | &stored_in(main.metadata(), main.metadata().snapshots(), &columns));
    let is_unknown = |name: &&String| findings.unknown.contains(*name);
    let own_columns = main.columns()?;
    let near = |name: &str| nearest(name, own_columns.iter().map(|column| column.name.as_str()));
    // A name that `defaults` excludes may be another table's column.
    let of_defaults = main.settings().exclude.of_defaults.iter().filter(|name| near(name).is_some());
    if let Some(unknown) = main.settings().exclude.of_table.iter().chain(of_defaults).find(is_unknown) {
        let hint = near(unknown).map(|near| format!("; did you mean {near:?}?")).unwrap_or_default();
        return Err(Error::bad_setting(format!("`exclude` names {unknown:?}, which table {name} has never had{hint}")));
    }
    check_key_is_stored(main.settings(), &profile.key).and(purge::check(&main, &columns)).map_err(in_table)?;
    if dry_run {
        return Ok((name, Purge::Planned { stored }));
    }
    main.set_properties(findings.properties).await?;
    let work = remove_values(config, &mut main, &profile, &columns).await.map_err(in_table)?;
    TableStates::new(Some(&config.state_dir)).forget_stop(&name);
    follow(config, &mut main).await?;
    Ok((name, Purge::Done { columns: columns.into_iter().collect(), work }))
}
