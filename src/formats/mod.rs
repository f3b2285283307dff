//! Opens the Delta Lake and Hudi tables of other writers, at any of their versions.
//!
//! It only reads the storage. `delta_kernel` interprets Delta's log, and refuses the features that it lacks.

mod as_of;
pub mod delta;
mod detect;
pub mod hudi;
pub mod types;

pub use self::as_of::AsOf;
pub use self::detect::detect;
