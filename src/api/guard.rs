//! Decides which requests may read and which may change things, and sets the security headers.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use subtle::ConstantTimeEq;
use tokio::sync::watch;

use crate::config::ApiSettings;
use crate::connect::{Answer, Failure, in_connect_form};

const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                              connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// Orchestrators and scrapers ask these without credentials, so they show no error's text.
const OPEN_PATHS: [&str; 5] = ["/healthz", "/readyz", "/health", "/health/", "/metrics"];

/// Whether the response may include error messages.
#[derive(Clone, Copy)]
pub struct MayRead(pub bool);

pub struct AccessPolicy {
    pub settings: ApiSettings,
    pub token: watch::Sender<String>,
    pub on_loopback: bool,
}

pub async fn guard(State(policy): State<Arc<AccessPolicy>>, mut request: Request, next: Next) -> Response {
    let mut response = match authorize(&policy, request.method(), request.uri().path(), request.headers()) {
        Ok(may_read) => {
            request.extensions_mut().insert(may_read);
            in_connect_form(next.run(request).await).await
        }
        Err(failure) => failure.into_response(),
    };
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(CONTENT_POLICY));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn authorize(policy: &AccessPolicy, method: &Method, path: &str, headers: &HeaderMap) -> Answer<MayRead> {
    let AccessPolicy { ref settings, ref token, on_loopback } = *policy;
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    let forbidden = |why: &str| Err(Failure::new(StatusCode::FORBIDDEN, why));
    // Against DNS rebinding: a browser treats a site whose name resolves to this address as the same origin.
    let checks_host = on_loopback || !settings.hosts.is_empty();
    if checks_host && text("host").is_some_and(|host| !is_known_host(host, &settings.hosts)) {
        return forbidden("this server is not known under that name; list the name in `api.hosts`");
    }
    let reads = *method == Method::GET || *method == Method::HEAD;
    let is_link = text("sec-fetch-mode") == Some("navigate");
    let other_site = matches!(text("sec-fetch-site"), Some("cross-site" | "same-site")) && !(reads && is_link);
    // The status page changes nothing, so no web page has a reason to send a change.
    let other_origin =
        text("origin").is_some_and(|origin| !reads || origin.split_once("://").map(|(_, host)| host) != text("host"));
    if other_site || other_origin {
        return forbidden("requests from other web pages are refused");
    }
    let has_token = text("authorization").is_some_and(|given| presents(given, &token.borrow()));
    let may_read = has_token || (on_loopback && settings.token.is_none());
    if has_token || (reads && (may_read || OPEN_PATHS.contains(&path))) {
        return Ok(MayRead(may_read));
    }
    let which =
        if settings.token.is_some() { "`api.token`" } else { "the token in the state directory's file api-token" };
    Err(Failure::new(
        StatusCode::UNAUTHORIZED,
        format!("this needs {which}, as a bearer token or as the password of any user"),
    ))
}

fn is_known_host(host: &str, known: &[String]) -> bool {
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || name.eq_ignore_ascii_case("localhost")
        || known.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// Basic authentication is the only kind that all of Connect's tools have.
fn presents(authorization: &str, token: &str) -> bool {
    let given = match authorization.split_once(' ') {
        Some((scheme, given)) if scheme.eq_ignore_ascii_case("bearer") => Some(given.trim().to_owned()),
        Some((scheme, pair)) if scheme.eq_ignore_ascii_case("basic") => {
            let pair = STANDARD.decode(pair.trim()).unwrap_or_default();
            String::from_utf8_lossy(&pair).split_once(':').map(|(_, password)| password.to_owned())
        }
        _ => None,
    };
    given.is_some_and(|given| bool::from(given.as_bytes().ct_eq(token.as_bytes())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = "0123456789abcdef";

    fn status(settings: &ApiSettings, on_loopback: bool, method: &Method, headers: &[(&'static str, &str)]) -> u16 {
        let mut map = HeaderMap::new();
        for &(name, value) in headers {
            map.insert(name, HeaderValue::from_str(value).unwrap());
        }
        authorize(
            &AccessPolicy { settings: settings.clone(), token: watch::Sender::new(TOKEN.into()), on_loopback },
            method,
            "/status",
            &map,
        )
        .map_or_else(|failure| failure.status.as_u16(), |_| 200)
    }

    #[test]
    fn without_the_token_only_a_local_default_server_can_be_read() {
        let (plain, with_token) =
            (ApiSettings::default(), ApiSettings { token: Some(TOKEN.into()), ..ApiSettings::default() });
        assert_eq!(status(&plain, true, &Method::GET, &[]), 200);
        assert_eq!(status(&plain, true, &Method::PUT, &[]), 401);
        assert_eq!(status(&plain, false, &Method::GET, &[("host", "frazil:8083")]), 401);
        assert_eq!(status(&with_token, true, &Method::GET, &[]), 401);
        let server = AccessPolicy { settings: plain, token: watch::Sender::new(TOKEN.into()), on_loopback: false };
        assert!(matches!(authorize(&server, &Method::GET, "/readyz", &HeaderMap::new()), Ok(MayRead(false))));
    }

    #[test]
    fn a_token_counts_as_bearer_or_as_password_on_any_address() {
        let settings = ApiSettings { token: Some(TOKEN.into()), ..ApiSettings::default() };
        let with = |given: &str| status(&settings, true, &Method::DELETE, &[("authorization", given)]);
        assert_eq!(with(&format!("Bearer {TOKEN}")), 200);
        assert_eq!(with(&format!("basic {}", STANDARD.encode(format!("anyone:{TOKEN}")))), 200);
        for wrong in ["", "Bearer ", "Bearer 0123456789abcde", "Basic !", TOKEN] {
            assert_eq!(with(wrong), 401, "{wrong}");
        }
        assert_eq!(status(&settings, true, &Method::DELETE, &[]), 401);
    }

    #[test]
    fn other_pages_are_refused_but_may_link_here() {
        let plain = ApiSettings::default();
        let own = [("host", "localhost:8083"), ("origin", "http://localhost:8083")];
        assert_eq!(status(&plain, true, &Method::GET, &own), 200);
        assert_eq!(status(&plain, true, &Method::POST, &own), 403);
        assert_eq!(status(&plain, true, &Method::GET, &[own[0], ("origin", "http://localhost:3000")]), 403);
        let link = [("sec-fetch-site", "cross-site"), ("sec-fetch-mode", "navigate")];
        assert_eq!(status(&plain, true, &Method::GET, &link), 200);
        assert_eq!(status(&plain, true, &Method::POST, &link), 403);
        assert_eq!(status(&plain, true, &Method::GET, &link[..1]), 403);
    }

    #[test]
    fn loopback_answers_only_to_known_names() {
        let settings = ApiSettings { hosts: vec!["lake.example".into()], ..ApiSettings::default() };
        for (host, expected) in
            [("[::1]:8083", 200), ("[::1]", 200), ("Lake.example:80", 200), ("localhost.example", 403)]
        {
            assert_eq!(status(&settings, true, &Method::GET, &[("host", host)]), expected, "{host}");
        }
    }
}
