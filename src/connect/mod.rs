//! Compatibility with Kafka Connect: its configuration files, its REST routes, the life cycle of connectors, and the
//! takeover of tables from its Iceberg sinks.
//!
//! It reads Kafka, the catalog, and the files and environment variables that a configuration names. It writes the
//! config topic of `frazil serve`, and may create an empty SQL catalog. Tables are written only by the pipeline that it
//! runs for each connector.
//!
//! Each key of a configuration is honoured, reported as having no meaning here, or refused. A posted configuration can
//! read only the files and variables that the operator allows, and the API shows it without its secrets.

mod answer;
mod cluster;
mod config_state;
mod config_topic;
mod connector;
mod connector_status;
mod monitor;
mod posted;
mod routes;
pub mod settings;
mod supervise;
mod takeover;
mod trend;
mod worker;

pub use self::answer::{Answer, Failure, in_connect_form};
pub use self::cluster::follow;
pub use self::config_topic::ConfigTopic;
pub use self::connector::Connector;
#[cfg(test)]
pub use self::connector_status::Phase;
pub use self::connector_status::{ConnectorStatus, ObservedTable};
pub use self::posted::{Loader, WorkerSettings};
pub use self::routes::connect_routes;
pub use self::supervise::{Ending, keep_running};
pub use self::takeover::{ConnectSink, try_takeover};
pub use self::worker::Worker;
