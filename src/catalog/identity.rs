//! What tells a networked catalog from a copy of it: its address, which a copy cannot have too.

use url::Url;

use crate::config::CatalogSettings;

/// `part` names one of several catalogs at the address. Credentials, the query and the scheme are left out.
pub fn of_address(settings: &CatalogSettings, address: &str, part: Option<&str>) -> String {
    let place = |url: Url| {
        let port = url.port().filter(|port| *port != 5432).map(|port| format!(":{port}")).unwrap_or_default();
        format!("{}{port}{}", url.host_str().unwrap_or("localhost"), url.path().trim_end_matches('/'))
    };
    let part = part.map(|part| format!(" ({part})")).unwrap_or_default();
    settings.known_as.clone().unwrap_or_else(|| Url::parse(address).map(place).unwrap_or_default() + &part)
}
