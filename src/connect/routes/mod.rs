//! Kafka Connect's REST routes, and two that pause and resume a table. docs/api.md lists them.

mod connectors;
mod editing;
mod plugins;
mod tables;

use std::sync::Arc;

use axum::routing::{MethodRouter, get, post, put};

use super::worker::Worker;

pub fn connect_routes() -> Vec<(&'static str, MethodRouter<Arc<Worker>>)> {
    vec![
        ("/connectors", get(connectors::list).post(editing::create)),
        ("/connectors/{name}", get(connectors::info).delete(editing::delete)),
        ("/connectors/{name}/config", get(connectors::config).put(editing::replace).patch(editing::patch)),
        ("/connectors/{name}/status", get(connectors::status)),
        ("/connectors/{name}/pause", put(connectors::pause)),
        ("/connectors/{name}/resume", put(connectors::resume)),
        ("/connectors/{name}/stop", put(connectors::stop)),
        ("/connectors/{name}/restart", post(connectors::restart)),
        ("/connectors/{name}/tasks", get(connectors::tasks)),
        ("/connectors/{name}/tasks/{task}/status", get(connectors::task_status)),
        ("/connectors/{name}/tasks/{task}/restart", post(connectors::restart_task)),
        ("/connectors/{name}/topics", get(connectors::topics)),
        ("/connectors/{name}/topics/reset", put(connectors::reset_topics)),
        (
            "/connectors/{name}/offsets",
            get(connectors::offsets).patch(connectors::alter_offsets).delete(connectors::alter_offsets),
        ),
        ("/tables/{name}/pause", put(tables::pause)),
        ("/tables/{name}/resume", put(tables::resume)),
        ("/connector-plugins", get(plugins::list)),
        ("/connector-plugins/{plugin}/config", get(plugins::keys)),
        ("/connector-plugins/{plugin}/config/validate", put(plugins::validate)),
    ]
}
