mod changes;
mod lookup;
mod overview;
mod scan;
pub mod status;
mod time_travel;

pub use self::changes::ChangeFeed;
pub use self::lookup::{Unloadable, find_own_table, find_table, load_all};
pub use self::overview::{Overview, gather};
pub use self::scan::{AsOf, TableScan};
