//! The work of the one-off commands: `check`, `verify`, `rebuild`, `resnapshot`, `purge`, `maintain`, `publish`,
//! `translate`, `claim`, `dead-letters` and `drop`.
//!
//! It uses the catalog and the storage, reads Kafka and the schema registry without joining a consumer group, and keeps
//! temporary copies of tables in the state directory. Results go to the caller, which prints them.
//!
//! `check` and `verify` change no table. `rebuild` replaces a table's rows in one commit, so readers see the old rows
//! until then. Each step of `purge` can be repeated after a kill.

mod abandoned;
mod check;
mod check_group;
mod claim;
mod compare;
mod completeness;
mod drop_table;
mod erase;
mod erase_filter;
mod finding;
mod first_load;
mod forget;
mod letters;
mod maintain;
mod publish;
mod purge;
mod rebuild;
mod rebuild_shards;
mod refold;
mod replay;
mod resnapshot;
mod sample;
mod swap;
mod target;
#[cfg(feature = "sql")]
mod translate;
mod verify;

pub use self::abandoned::{Abandoned, Expiry, expire_abandoned};
pub use self::check::run_checks;
pub use self::claim::claim_table;
pub use self::drop_table::{DropPlan, drop_table, plan_drop};
pub use self::erase::{Erasure, erase_rows};
pub use self::finding::{Finding, Findings};
pub use self::letters::{LetterGroup, list_dead_letters};
pub use self::maintain::{Maintained, maintain_tables};
pub use self::publish::{find_table_to_publish, follow, publish_as};
pub use self::purge::{Purge, purge_table};
pub use self::rebuild::{RebuildRequest, Rebuilt, rebuild_table};
pub use self::rebuild_shards::{finish_rebuild, rebuild_shard};
pub use self::replay::{ReplayRequest, replay_dead_letters};
pub use self::resnapshot::answer_resnapshot;
#[cfg(feature = "sql")]
pub use self::translate::translate_table;
pub use self::verify::{VerifyRequest, verify_table};
