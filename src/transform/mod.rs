//! Applies a table's route, filter, computed columns, masks and erasures to decoded batches. Pure.
//!
//! No event is taken out here. One whose row is not the table's is marked as left out and loses its values, so that
//! transactions, snapshots and replays can still be followed. No error quotes a value.

mod erased;
mod evaluate;
mod floats;
mod lacking;
mod mask;
mod plan;
mod record;
mod renames;
mod route;
mod shaper;
mod step;
#[cfg(test)]
mod tests;

pub use self::erased::{KeyHasher, check_masks, key_columns};
pub use self::evaluate::Evaluator;
#[cfg(feature = "sql")]
pub use self::floats::with_standard_floats;
pub use self::mask::{Hasher, with_hashed_literals};
pub use self::record::{changed_columns, changed_parts, has_new_mask, record};
pub use self::route::{FoundRoutes, ROUTE_COLUMNS, RouteFinder, RouteStart};
pub use self::shaper::{Shaped, Shaper, Target};
