//! The last steps of `purge` and `erase`, and of a `rebuild` under a new mask: they remove what still shows old values.

use super::publish::publish_as;
use super::refold;
use crate::changelog;
use crate::config::{Config, DeadLetterTarget, PublishFormat};
use crate::error::{Error, Result};
use crate::maintain::forget::{self, Past};
use crate::maintain::{Work, purge};
use crate::publish::LogPosition;
use crate::table::Table;
use crate::table::profile::{self, Profile};

/// A published version keeps its snapshot alive, whoever published it.
pub async fn publish_again(config: &Config, main: &mut Table) -> Result<()> {
    for format in PublishFormat::ALL.into_iter().rev() {
        if LogPosition::read(main, format).await?.snapshot_id().is_some() {
            publish_as(config, main, format).await?;
        }
    }
    Ok(())
}

/// Blanks the table's dead letters, and deletes what the state directory has of it.
pub async fn forget_copies(config: &Config, main: &Table, profile: &Profile, work: &mut Work) -> Result<()> {
    if let DeadLetterTarget::Table(name) = &config.dead_letter_target
        && let Some(mut dead_letters) =
            Table::load(main.catalog(), name, &config.settings_of(name).for_internal_table()).await?
    {
        let blank = async {
            dead_letters.check_owner().await?;
            purge::blank_dead_letters(&mut dead_letters, &profile.topics, work).await?;
            Past::end(&mut dead_letters).await?.delete_orphans(&mut dead_letters, work).await
        };
        blank.await.map_err(|error| error.at(name))?;
    }
    refold::remove_abandoned(&config.state_dir);
    // The index of a table without a key has hashes of whole rows.
    let _ = std::fs::remove_dir_all(crate::materialize::index_directory(&config.state_dir, main.metadata().uuid()));
    Ok(())
}

/// Leaves only the current rows and events. With `keeps_history`, the main table's older snapshots stay.
pub async fn forget_past(
    config: &Config,
    main: &mut Table,
    profile: &Profile,
    keeps_history: bool,
    work: &mut Work,
) -> Result<()> {
    if let Some(mut log) = changelog::load(main).await? {
        let past = Past::end(&mut log).await?;
        past.expire_snapshots(&mut log, work).await?;
        past.delete_orphans(&mut log, work).await?;
    }
    let past = Past::end(main).await?;
    if !keeps_history {
        publish_again(config, main).await?;
        past.expire_snapshots(main, work).await?;
    }
    past.delete_orphans(main, work).await?;
    forget_copies(config, main, profile, work).await
}

/// Fails where older snapshots would stay all the same.
pub fn check_can_forget(main: &Table) -> Result<()> {
    forget::check_may_delete(main)?;
    match forget::foreign_refs(main).next() {
        Some((name, _)) => {
            Err(Error::stop(format!("its branch or tag {name:?} shows what is to be masked; remove it with an engine")))
        }
        None => Ok(()),
    }
}

/// Does nothing unless a rebuild has masked a column, and left this undone. Returns whether it had.
pub async fn forget_unmasked(config: &Config, main: &mut Table, profile: &Profile, work: &mut Work) -> Result<bool> {
    if main.property(profile::PURGE_DUE) != Some(true) {
        return Ok(false);
    }
    check_can_forget(main)?;
    // The rebuild may have been killed before it emptied the changelog.
    if let Some(log) = changelog::load(main).await? {
        changelog::open(main, Some(log)).await?;
    }
    forget_past(config, main, profile, false, work).await?;
    main.set_properties([(profile::PURGE_DUE.to_owned(), "false".to_owned())].into()).await.map(|()| true)
}
