//! Finds the tables that a user has named, or all that Frazil writes.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use serde::Serialize;

use crate::catalog::{self, Access, Catalog};
use crate::config::{Config, INTERNAL_NAMESPACE, TableName, nearest, portable};
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{TableStates, safe_line};
use crate::table::Table;
use crate::table::profile::Profile;

/// The table that a user has named, by its own name or by its topic's.
pub async fn find_table(config: &Config, text: &str) -> Result<Table> {
    let catalog = catalog::connect(config, Access::Existing).await?;
    // A topic's name stands for its table only where it has just one.
    let by_topic = config.tables_for(text).into_iter().map(|name| (name, true)).collect::<Vec<_>>();
    let by_topic = if by_topic.len() == 1 { by_topic } else { Vec::new() };
    for (name, is_by_topic) in TableName::parse(text).map(|name| (name, false)).into_iter().chain(by_topic) {
        let Some(table) = Table::load(&catalog, &name, &config.settings_of(&name)).await? else { continue };
        let topics = Profile::of(table.metadata())?.map(|profile| profile.topics).unwrap_or_default();
        // A template can give one table for any text, a mistyped name too.
        if is_by_topic && !topics.contains(text) {
            continue;
        }
        return match config
            .tables
            .keys()
            .find(|own| **own != name && topics.contains(&own.to_string()) && config.unfed_tables(&[]).contains(own))
        {
            Some(misplaced) => Err(config.unfed_error(misplaced, &[name])),
            None => Ok(table),
        };
    }
    let names: Vec<String> = catalog.list().await?.iter().map(ToString::to_string).collect();
    let same_table = names.iter().map(String::as_str).find(|name| name.rsplit('.').next() == Some(text));
    let hint = same_table
        .or(nearest(text, names.iter().map(String::as_str)))
        .map_or_else(|| "`frazil status` lists the tables".to_owned(), |near| format!("did you mean {near}?"));
    Err(Error::bad_setting(format!("there is no table {text}; {hint}")))
}

pub async fn find_own_table(config: &Config, text: &str) -> Result<(Table, Profile)> {
    let table = find_table(config, text).await?;
    let profile = Profile::of(table.metadata())?
        .ok_or_else(|| Error::bad_setting(format!("Frazil does not write table {}", table.name)))?;
    Ok((table, profile))
}

#[derive(Serialize)]
pub struct Unloadable {
    pub table: String,
    pub error: String,
}

/// What `keep` takes from each table that Frazil writes, and those that may be its own and cannot be loaded.
pub async fn load_all<T>(
    config: &Config,
    catalog: &Arc<dyn Catalog>,
    keep: impl AsyncFn(Table, Profile) -> T,
) -> Result<(Vec<T>, Vec<Unloadable>)> {
    let (internal, mut names): (Vec<_>, Vec<_>) =
        catalog.list().await?.into_iter().partition(|name| name.namespace == INTERNAL_NAMESPACE);
    names.sort();
    let load = async |name: &TableName| {
        let Some(table) = Table::load(catalog, name, &config.settings_of(name)).await? else { return Ok(None) };
        let Some(profile) = Profile::of(table.metadata())? else { return Ok(None) };
        Ok::<_, Error>(Some(keep(table, profile).await))
    };
    let unless_outage = async |name| match load(name).await {
        Err(error) if error.kind == ErrorKind::Outage => Err(error),
        loaded => Ok((name, loaded)),
    };
    let loaded: Vec<_> =
        futures::stream::iter(&names).map(|name| unless_outage(name)).buffered(8).try_collect().await?;
    let reports = TableStates::reports(&config.state_dir).unwrap_or_default();
    let is_frazils = |name: &TableName| {
        let text = name.to_string();
        config.tables.contains_key(name)
            || config.listed_topics().iter().any(|topic| config.tables_for(topic).contains(name))
            || reports.iter().any(|report| report.table == text)
            || internal.iter().any(|own| own.table.rsplit_once('_').is_some_and(|(main, _)| main == portable(&text)))
    };
    let (mut tables, mut unloadable) = (Vec::new(), Vec::new());
    for (name, outcome) in loaded {
        match outcome {
            Ok(table) => tables.extend(table),
            // A shared catalog has tables that are not ours to read.
            Err(error) if matches!(error.kind, ErrorKind::Denied | ErrorKind::BadSetting) && !is_frazils(name) => {
                tracing::warn!(table = %name, "table {name} cannot be loaded: {error}");
            }
            Err(error) => unloadable.push(Unloadable { table: name.to_string(), error: safe_line(&error.to_string()) }),
        }
    }
    Ok((tables, unloadable))
}
