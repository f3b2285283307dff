//! Stops a table whose rows were made under another route, filter or mask.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::config::{Config, Mask, TableName, TableSettings};
use crate::error::{Error, Result};
use crate::table::profile::{self, Profile};
use crate::table::state::State;
use crate::table::{Edit, Table};
use crate::{changelog, transform};

/// Loads the table under the route that `[routing]` gives it now, which may be none.
pub async fn load_routed(
    config: &Config,
    catalog: &Arc<dyn crate::catalog::Catalog>,
    name: &TableName,
    topics: &BTreeSet<Arc<str>>,
) -> Result<(Arc<TableSettings>, Option<Table>)> {
    let given = config.settings_for(name, topics)?;
    let Some(main) = Table::load(catalog, name, &given).await? else { return Ok((given, None)) };
    let is_routed = given.shaping.route.is_some();
    let own_topics = Profile::of(main.metadata())?.map(|profile| profile.topics).unwrap_or_default();
    if is_routed
        && config.routes_table().is_some()
        && !own_topics.is_empty()
        && !topics.iter().any(|own| own_topics.contains(&**own))
    {
        return Err(Error::stop("a record's value leads to it, and other topics feed it; mend `routing.table`"));
    }
    let has_lost_route = !is_routed && main.settings().shaping.route.is_some();
    let main = if has_lost_route { main.with_settings(&given.with_route(toml::Table::new())?)? } else { main };
    Ok((main.settings().clone(), Some(main)))
}

/// The parts of the settings that differ from those that the table's rows were made under, and that matter to them.
pub async fn outdated_parts(main: &Table) -> Result<Vec<String>> {
    let (settings, stored) = (main.settings(), main.state().map(|state| state.shaping).unwrap_or_default());
    let mut parts = transform::changed_parts(&stored, &transform::record(settings)?, &settings.renamed);
    if parts.is_empty() {
        return Ok(parts);
    }
    let log = changelog::load(main).await?;
    if main.head().is_none() && log.as_ref().is_none_or(|log| log.head().is_none()) {
        return Ok(Vec::new());
    }
    let has_had = |column: &str| {
        let is_its = |name: &str| name == column || settings.renamed.get(name).is_some_and(|new| new == column);
        let mut schemas = [main].into_iter().chain(&log).flat_map(|table| table.metadata().schemas_iter());
        schemas.any(|schema| schema.as_struct().fields().iter().any(|field| is_its(&field.name)))
    };
    parts.retain(|part| part.strip_prefix("mask.").is_none_or(has_had));
    Ok(parts)
}

pub async fn check(main: &Table) -> Result<()> {
    let (name, parts) = (&main.name, outdated_parts(main).await?);
    if !parts.is_empty() {
        let is_hashed =
            |(column, mask): (&String, &Mask)| *mask == Mask::Hash && parts.contains(&format!("mask.{column}"));
        let secret = if main.settings().shaping.masks.iter().any(is_hashed) { " or `masking.secret`" } else { "" };
        return Err(Error::stop(format!(
            "its rows were made under another `{}`{secret}. `frazil rebuild {name}` makes them again. Or else restore the old \
             setting; to have none, set where = \"\", compute = {{}} or mask = {{}}",
            parts.join("`, `")
        )));
    }
    match main.property::<bool>(profile::PURGE_DUE) {
        Some(true) => {
            Err(Error::stop(format!("its older snapshots still show what is masked now; run `frazil purge {name}`")))
        }
        _ => Ok(()),
    }
}

/// Checks the table, and records the changes that matter to none of its rows.
pub async fn align(main: &mut Table) -> Result<()> {
    check(main).await?;
    let shaping = transform::record(main.settings())?;
    if main.state()?.shaping != shaping {
        let edit = Edit { state: State { shaping, ..main.state()? }, keeps_rows: true, ..Edit::default() };
        main.commit_on_head(edit).await?.ok_or_else(|| Error::stale("it changed meanwhile"))?;
    }
    Ok(())
}
