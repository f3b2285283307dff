//! The HTTP server: Kafka Connect's REST API, metrics, health and the status page. docs/api.md lists the routes.
//!
//! It listens on one socket, and keeps its token in the state directory. Its own routes answer from what the worker
//! holds in memory. Connect's routes are in `connect`.
//!
//! Every request passes `guard`. A change always needs the token. So does a read, except of the probes and metrics, or
//! on a loopback address where `api.token` is not set.

mod gauges;
mod guard;
mod status;
mod table;
mod token;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::routing::get;
use axum::{Extension, Router, middleware};
use tokio::net::TcpListener;

use self::guard::AccessPolicy;
pub use self::token::Token;
use crate::config::{ApiSettings, Listen};
use crate::connect::{Worker, connect_routes};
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
        .map_err(|error| Error::bad_setting(format!("cannot listen on {wanted}: {error}; pass --listen ADDRESS")))
}

/// Serves until the process ends, so that probes and metrics also answer during the last commits.
pub fn start(
    listener: TcpListener,
    address: SocketAddr,
    settings: &ApiSettings,
    token: Token,
    worker: Arc<Worker>,
) -> Result<()> {
    let (metrics, on_loopback) = (crate::observe::metrics::install()?, address.ip().is_loopback());
    tracing::info!("serving the API and the status page at http://{address}");
    if let Some(file) = &token.file {
        let what = if on_loopback { "changes need" } else { "the page and the API need" };
        tracing::info!("{what} the token in {}, as a bearer token or as any user's password", file.display());
    }
    let policy = Arc::new(AccessPolicy { settings: settings.clone(), token: token.value, on_loopback });
    let router =
        router(worker).layer(Extension(metrics.clone())).layer(middleware::from_fn_with_state(policy, guard::guard));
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
    Ok(())
}

fn router(worker: Arc<Worker>) -> Router {
    let mut router: Router<Arc<Worker>> = Router::new()
        .route("/", get(status::root))
        .route("/healthz", get(status::alive))
        .route("/readyz", get(status::ready))
        .route("/metrics", get(status::metrics))
        .route("/status", get(status::overview))
        .route("/tables/{name}", get(table::show))
        .route("/ui", get(status::page))
        .route("/ui/", get(status::to_page))
        .route("/ui/{file}", get(status::asset));
    // Connect takes a slash at the end, and kcctl sends one.
    for (path, methods) in [("/health", get(status::health))].into_iter().chain(connect_routes()) {
        router = router.route(&format!("{path}/"), methods.clone()).route(path, methods);
    }
    router.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(worker)
}
