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
pub use self::connector::{Connector, DesiredState};
#[cfg(test)]
pub use self::connector_status::Phase;
pub use self::connector_status::{ConnectorStatus, ObservedTable};
pub use self::posted::Loader;
pub use self::routes::connect_routes;
pub use self::supervise::{Ending, keep_running, summary};
pub use self::takeover::{ConnectSink, try_takeover};
pub use self::worker::Worker;
