//! `frazil claim`.

use super::output::print;
use super::tables::find_table;
use crate::changelog;
use crate::config::Config;
use crate::error::Result;
use crate::observe::{Board, safe_line};

pub async fn claim(config: &Config, name: &str) -> Result<()> {
    let main = find_table(config, name).await?;
    for table in
        changelog::load(&main).await?.iter().chain(&crate::stored_state::tables_of(&main).await?).chain([&main])
    {
        table.claim_files().await?;
    }
    Board::new(Some(&config.state_dir)).forget(&main.name);
    print(safe_line(&format!(
        "{} now belongs to {}; Frazil refuses it through any other",
        main.name,
        main.catalog().identity()
    )))
}
