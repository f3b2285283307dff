//! The settings of compaction and retention.

use std::time::Duration;

use super::section::Section;
use crate::error::Result;

#[derive(Clone, Debug)]
pub struct MaintenanceSettings {
    pub compact: bool,
    /// Unset means: only on tables that Frazil created.
    pub expire: Option<bool>,
    pub orphans: Option<bool>,
    pub trim: bool,
    pub orphan_grace: Duration,
    pub changelog_retention: Duration,
    pub min_age: Duration,
    pub max_age: Duration,
    pub max_snapshots: usize,
    pub daily_tags: usize,
    /// Whether snapshots expire early to keep the metadata file small. They do unless the user has set their retention.
    pub yields_to_size: bool,
}

pub fn read_maintenance(section: &mut Section) -> Result<MaintenanceSettings> {
    const HOUR: Duration = Duration::from_secs(3600);
    let changelog_retention =
        section.section("changelog", |changelog| changelog.duration("retention"))?.unwrap_or(24 * HOUR);
    let (min_age, max_age, max_snapshots, daily_tags) = section.section("history", |history| {
        Ok((
            history.duration("min_age")?,
            history.duration("max_age")?,
            history.count("max_snapshots", 1)?,
            history.count("daily_tags", 0)?,
        ))
    })?;
    section.section("maintenance", |maintenance| {
        Ok(MaintenanceSettings {
            compact: maintenance.flag("compact")?.unwrap_or(true),
            expire: maintenance.flag("expire")?,
            orphans: maintenance.flag("orphans")?,
            trim: maintenance.flag("trim")?.unwrap_or(true),
            orphan_grace: maintenance.duration("orphan_grace")?.unwrap_or(72 * HOUR),
            changelog_retention,
            min_age: min_age.unwrap_or(HOUR),
            max_age: max_age.unwrap_or(120 * HOUR),
            max_snapshots: max_snapshots.unwrap_or(1000),
            daily_tags: daily_tags.unwrap_or(0),
            yields_to_size: min_age.is_none() && max_age.is_none() && max_snapshots.is_none(),
        })
    })
}
