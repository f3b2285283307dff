//! Makes this catalog the owner of a table's files.

use crate::changelog;
use crate::config::Config;
use crate::error::Result;
use crate::observe::TableStates;
use crate::query::find_table;
use crate::table::Table;

pub async fn claim_table(config: &Config, name: &str) -> Result<Table> {
    let main = find_table(config, name).await?;
    for table in
        changelog::load(&main).await?.iter().chain(&crate::stored_state::tables_of(&main).await?).chain([&main])
    {
        table.claim_files().await?;
    }
    TableStates::new(Some(&config.state_dir)).forget_stop(&main.name);
    Ok(main)
}
