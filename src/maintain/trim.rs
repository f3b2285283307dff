//! Trims a changelog behind its main table's cut.

use std::sync::Arc;

use crate::changelog;
use crate::error::Result;
use crate::stored_state::positions;
use crate::table::state::State;
use crate::table::{Contents, Edit, Entry, Table};

/// The oldest files, as far as they are applied and were stored before `before_ms`. A Debezium snapshot stays until
/// the table has been compared with it.
pub async fn due(changelog: &Table, main: &State, before_ms: i64) -> Result<Vec<Arc<Entry>>> {
    let applied = main.applied_sequence(changelog.metadata());
    let mut files = changelog::files_in_order(changelog).await?;
    let is_unordered = changelog::unordered_count(&files) > 0;
    if is_unordered {
        files.sort_by_cached_key(|file| changelog::stored_ms(changelog, file).unwrap_or(i64::MAX));
    }
    let is_due = |file: &Arc<Entry>| {
        file.sequence <= applied
            && changelog::stored_ms(changelog, file).is_some_and(|stored| stored <= before_ms)
            && main.snapshot_ms.is_none_or(|since_ms| changelog::latest_ms(changelog, file) < Some(since_ms))
    };
    let mut count = if changelog::continues(&changelog.state()?, main) {
        files.iter().take_while(|file| is_due(file)).count()
    } else {
        0
    };
    // Another engine may have joined old events and new ones in one file. None may stay that is older than a trimmed one.
    let mut oldest_kept_ms = files[count..].iter().map(|file| changelog::first_stored_ms(changelog, file)).min();
    while is_unordered
        && count > 0
        && oldest_kept_ms.is_some_and(|kept_ms| kept_ms <= changelog::stored_ms(changelog, &files[count - 1]))
    {
        count -= 1;
        oldest_kept_ms = oldest_kept_ms.min(Some(changelog::first_stored_ms(changelog, &files[count])));
    }
    files.truncate(count);
    files.sort_by_key(|file| file.sequence);
    Ok(files)
}

/// Returns whether it committed. The range's start moves past the last event in these files.
pub async fn trim(main: &Table, changelog: &mut Table, files: Vec<Arc<Entry>>, budget_bytes: usize) -> Result<bool> {
    // The positions are stored first. If the trim then fails, they are only stored twice.
    let start = positions::store(main, changelog, files.clone(), budget_bytes).await?;
    let latest_ms = files.iter().filter_map(|file| changelog::latest_ms(changelog, file)).max();
    let stage = |changelog: &Table, contents: &Contents| {
        let mut state = changelog.state()?;
        state.start.raise_to(&start);
        state.trimmed_ms = state.trimmed_ms.max(latest_ms);
        Ok(contents.has_all(&files).then(|| Edit { removed: files.clone(), state, ..Edit::default() }))
    };
    Ok(changelog.commit_snapshot(&[], stage).await?.is_some())
}
