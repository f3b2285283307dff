//! Checks that a command may change the table that it names.

use crate::config::Config;
use crate::coordinator::adoption;
use crate::error::{Error, Result};
use crate::query::find_own_table;
use crate::table::Table;
use crate::table::profile::{self, Profile};

/// Whether the rules that a table was written under are known. For a table that does not store them yet, they must come
/// from the user's settings.
pub fn knows_rules(config: &Config, table: &Table) -> Result<bool> {
    let is_given = config.is_from_file || !table.settings().rules.is_empty();
    Ok(is_given || profile::rules(table.metadata())?.is_some() || Profile::of(table.metadata())?.is_none())
}

/// For a command that replaces the table's rows.
pub async fn find_table_to_rewrite(config: &Config, text: &str) -> Result<(Table, Profile)> {
    let (mut table, profile) = find_own_table(config, text).await?;
    let (name, columns) = (table.name.clone(), table.columns()?);
    let columns: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
    for unfed in config.unfed_tables(std::slice::from_ref(&name)) {
        if config.may_be_meant_for(&unfed, &name, &columns) && table.catalog().load(&unfed, None).await?.is_none() {
            return Err(config.unfed_error(&unfed, &[name]));
        }
    }
    if !knows_rules(config, &table)? {
        return Err(Error::bad_setting(format!(
            "table {name} does not store its rules yet, such as its excluded columns; pass the sink's --config, or run the \
             sink on it once"
        )));
    }
    let checked = async { adoption::check_branch(&table).and(table.check_owner().await) };
    checked.await.map_err(|error| error.at(format_args!("table {name}")))?;
    Ok((table, profile))
}
