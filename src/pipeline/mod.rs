//! Runs each table's stages (ingest, materialize, maintain, publish), shares memory among them, and shuts them down.
//!
//! This is the only module that wires the stages together. Through them it uses Kafka or a dump, the schema registry,
//! the catalog, the storage and the state directory.
//!
//! What the stages tell each other is only a hint: the tables alone record progress, so the process may be killed at
//! any point. Offsets are acknowledged to Kafka only after a table has stored them. A table that fails does not stop
//! the others. Locks are taken in the order that `budget` states.

mod budget;
mod channels;
mod controls;
mod exclusions;
mod group;
mod ingest;
mod launch;
mod maintain;
mod materialize;
mod on_demand;
mod process;
mod progress;
mod publish;
mod reload;
mod routes;
mod signal;
#[cfg(test)]
mod simulation;
mod start;
mod table;
mod table_run;
mod tables;

pub use self::controls::{Controls, Reloaded};
pub use self::exclusions::{ExclusionCheck, Storing, awaited_tables};
pub use self::reload::check_reloaded;
pub use self::routes::route_topics;
pub use self::start::run;
pub use self::tables::Pipeline;
