//! Wiring and shutdown: the only module that knows every stage.

mod budget;
mod channels;
mod exclusions;
mod ingest;
mod maintain;
mod materialize;
mod process;
mod progress;
mod publish;
mod routes;
#[cfg(test)]
mod simulation;
mod start;
mod table;
mod table_run;
mod tables;

pub use self::exclusions::{ExclusionCheck, Storing, awaited_tables};
pub use self::routes::route_topics;
pub use self::start::run;
pub use self::tables::Pipeline;
