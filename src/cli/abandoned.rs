//! What `maintain` says of the changelogs whose tables are gone.

use super::output::print;
use crate::admin::{self, Abandoned, Expiry};
use crate::config::Config;
use crate::error::Result;
use crate::observe::safe_line;

pub async fn expire_abandoned(config: &Config, dry_run: bool) -> Result<()> {
    let report = |found: &Abandoned| {
        let Abandoned { changelog, main, expiry } = found;
        let outcome = match expiry {
            Expiry::Undecided(cause) => format!("may be gone; this changelog stays until that is certain: {cause}"),
            Expiry::Off => "is gone; this changelog stays, since trimming or expiry is off".to_owned(),
            Expiry::Registered => "is gone; this changelog stays, since it has a second name in the catalog".to_owned(),
            Expiry::At { due_ms } => {
                let due = chrono::DateTime::from_timestamp_millis(*due_ms)
                    .unwrap_or(chrono::DateTime::<chrono::Utc>::MAX_UTC);
                format!("is gone; this changelog expires at {}", due.format("%Y-%m-%dT%H:%M:%SZ"))
            }
            Expiry::Due if dry_run => "is gone; would remove this changelog and its state".to_owned(),
            Expiry::Due => "is gone; removed this changelog and its state".to_owned(),
        };
        print(safe_line(&format!("{changelog}: its table {main} {outcome}")))
    };
    admin::expire_abandoned(config, dry_run, &report).await
}
