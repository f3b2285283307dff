//! Errors in the form that Kafka Connect gives them.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::error::{Error, ErrorKind};
use crate::observe::safe_line;

pub type Answer<T> = Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn no_connector(name: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("Connector {name} not found"))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let is_outage = error.kind == ErrorKind::Outage;
        let status = if is_outage { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::INTERNAL_SERVER_ERROR };
        Self::new(status, error.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let message = self.message.lines().map(safe_line).collect::<Vec<_>>().join("\n");
        let body = json!({"error_code": self.status.as_u16(), "message": message});
        let mut response = (self.status, Json(body)).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"frazil\""));
        }
        response
    }
}

/// Gives that form to the errors that the router and the extractors make, which are text or empty.
pub async fn in_connect_form(response: Response) -> Response {
    let status = response.status();
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if is_json || !status.is_client_error() {
        return response;
    }
    let body = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
    let message = if body.is_empty() { format!("HTTP {status}") } else { String::from_utf8_lossy(&body).into_owned() };
    Failure::new(status, message).into_response()
}
