//! `frazil translate`, and what it prints.

use std::sync::Arc;

use super::args::Translate;
use super::output::print;
use super::shutdown::on_signal;
use crate::admin::translate_table;
use crate::config::Config;
use crate::error::Result;
use crate::observe::safe_line;
use crate::translate::{Source, Translated, Translator};

pub async fn translate(
    config: Arc<Config>,
    Translate { location, table, from, watch, interval }: Translate,
) -> Result<()> {
    let watch = if watch { Some((interval, on_signal()?)) } else { None };
    let source = Source::find(&config, &location, from).await?;
    let original = format!("the {} table at {}", source.format, source.location);
    let report = |Translated { table, version, new_snapshots }: &Translated| {
        let snapshots = if *new_snapshots == 1 { "snapshot" } else { "snapshots" };
        print(safe_line(&format!(
            "{} is at version {version} of {original}; {new_snapshots} new {snapshots}",
            table.name
        )))
    };
    translate_table(&config, Translator::new(config.clone(), source, &table)?, watch, &report).await
}
