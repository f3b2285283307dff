//! The HTTP server: Kafka Connect's REST API, metrics, health and the status page. docs/api.md lists the routes.

mod answer;
mod connector;
mod connectors;
mod editing;
mod gauges;
mod guard;
mod host;
mod ledger;
mod monitor;
mod picture;
mod plugins;
mod posted;
mod status;
pub mod tables;
mod token;
mod trend;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::routing::{MethodRouter, get, post, put};
use axum::{Router, middleware};
use tokio::net::TcpListener;

pub use self::connector::{Connector, Order, Phase, Target};
pub use self::host::Host;
pub use self::monitor::Monitor;
pub use self::posted::Loader;
pub use self::token::Token;
use crate::config::Listen;
use crate::error::{Error, Result};

/// Kafka Connect's, where its tools look first.
const DEFAULT_PORT: u16 = 8083;
/// What is posted has to fit into one Kafka record.
const MAX_BODY_BYTES: usize = 256 << 10;

/// With `may_move`, a default port that is taken gives way to any free one.
pub async fn bind(listen: Listen, may_move: bool) -> Result<(TcpListener, SocketAddr)> {
    let wanted = match listen {
        Listen::At(address) => address,
        Listen::Unset | Listen::Off => SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)),
    };
    let bound = match TcpListener::bind(wanted).await {
        Err(error) if error.kind() == ErrorKind::AddrInUse && may_move && listen == Listen::Unset => {
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await
        }
        bound => bound,
    };
    bound
        .and_then(|listener| listener.local_addr().map(|address| (listener, address)))
        .map_err(|error| Error::usage(format!("cannot listen on {wanted}: {error}; pass --listen ADDRESS")))
}

/// Serves until the process ends, so that probes and metrics also answer during the last commits.
pub fn start(listener: TcpListener, host: &Arc<Host>) {
    tracing::info!("serving the API and the status page at http://{}", host.address);
    if let Some(file) = &host.token.file {
        let what = if host.address.ip().is_loopback() { "changes need" } else { "the page and the API need" };
        tracing::info!("{what} the token in {}, as a bearer token or as any user's password", file.display());
    }
    let (router, metrics) = (router(host.clone()), host.metrics.clone());
    tokio::spawn(async move {
        if let Err(error) = axum::serve(listener, router).await {
            tracing::error!("the API has ended: {error}");
        }
    });
    // Timings pile up until they are sorted into buckets, whether or not anyone asks for them.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            metrics.run_upkeep();
        }
    });
}

fn connect_routes() -> Vec<(&'static str, MethodRouter<Arc<Host>>)> {
    vec![
        ("/health", get(status::health)),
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
        ("/connector-plugins", get(plugins::list)),
        ("/connector-plugins/{plugin}/config", get(plugins::keys)),
        ("/connector-plugins/{plugin}/config/validate", put(plugins::validate)),
    ]
}

fn router(host: Arc<Host>) -> Router {
    let mut router: Router<Arc<Host>> = Router::new()
        .route("/", get(status::root))
        .route("/healthz", get(status::alive))
        .route("/readyz", get(status::ready))
        .route("/metrics", get(status::metrics))
        .route("/status", get(status::overview))
        .route("/ui", get(status::page))
        .route("/ui/{file}", get(status::asset));
    // Connect takes a slash at the end, and kcctl sends one.
    for (path, methods) in connect_routes() {
        router = router.route(&format!("{path}/"), methods.clone()).route(path, methods);
    }
    router
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(host.clone(), guard::guard))
        .with_state(host)
}
