//! The settings of Kafka and the catalog. Neither derives Debug, since both hold secrets.

use regex::Regex;

use super::catalog_properties::{CatalogKind, check_properties};
use super::section::Section;
use super::text::Properties;
use super::{access, layout};
use crate::error::Result;

#[derive(Clone)]
pub struct KafkaSettings {
    pub brokers: Option<String>,
    pub topics: Vec<String>,
    pub topics_regex: Option<Regex>,
    pub exclude_topics_regex: Option<Regex>,
    /// KIP-848's protocol in place of the classic one.
    pub consumer_protocol: bool,
    /// Without it, a process reads every partition and commits no offsets to Kafka.
    pub joins_group: bool,
    pub properties: Properties,
}

impl KafkaSettings {
    pub fn excludes(&self, topic: &str) -> bool {
        self.exclude_topics_regex.as_ref().is_some_and(|pattern| pattern.is_match(topic))
    }
}

#[derive(Clone)]
pub struct CatalogSettings {
    pub kind: CatalogKind,
    pub uri: Option<String>,
    pub name: String,
    pub warehouse: Option<String>,
    /// What the tables' owner files call this catalog, where it is reached under another address here.
    pub known_as: Option<String>,
    pub properties: Properties,
    /// Limited where a connector posted to the API names its own catalog, whose answers are then not trusted either.
    pub access: access::Access,
    /// For the metadata files and manifests that the process has just written.
    pub recent_bytes: usize,
}

pub fn read_kafka(section: &mut Section) -> Result<KafkaSettings> {
    Ok(KafkaSettings {
        brokers: section.list("brokers")?.map(|brokers| brokers.join(",")).filter(|brokers| !brokers.is_empty()),
        topics: section.list("topics")?.unwrap_or_default(),
        joins_group: true,
        topics_regex: section.parsed("topics_regex", layout::whole_match)?,
        exclude_topics_regex: section.parsed("exclude_topics_regex", layout::whole_match)?,
        consumer_protocol: section
            .choice("group_protocol", &[("classic", false), ("consumer", true)])?
            .unwrap_or(false),
        properties: section.pairs("properties")?,
    })
}

pub fn http_url(text: &str) -> Result<url::Url, String> {
    let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "expected a URL that starts with http:// or https://".to_owned())
}

/// Each `host:port` in a list of `thrift://` URIs.
pub fn thrift_addresses(uris: &str) -> Result<Vec<String>, String> {
    let address = |uri: &str| {
        let url = url::Url::parse(uri.trim()).ok().filter(|url| url.scheme() == "thrift")?;
        Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(9083)))
    };
    let addresses: Option<Vec<String>> = uris.split(',').map(address).collect();
    addresses.ok_or_else(|| "expected thrift://HOST:PORT, or several with commas between them".to_owned())
}

pub fn read_catalog(section: &mut Section) -> Result<CatalogSettings> {
    let kinds = [
        ("sql", CatalogKind::Sql),
        ("rest", CatalogKind::Rest),
        ("glue", CatalogKind::Glue),
        ("hive", CatalogKind::Hive),
    ];
    let (kind, uri) = (section.choice("type", &kinds)?, section.text("uri")?);
    let address = uri.as_deref().unwrap_or_default();
    let kind = kind.unwrap_or(match address.split_once(':') {
        Some(("thrift", _)) => CatalogKind::Hive,
        Some(("http" | "https", _)) => CatalogKind::Rest,
        _ => CatalogKind::Sql,
    });
    match kind {
        CatalogKind::Rest => http_url(address).map(drop),
        CatalogKind::Hive => thrift_addresses(address).map(drop),
        CatalogKind::Sql | CatalogKind::Glue => Ok(()),
    }
    .map_err(|problem| section.invalid("uri", problem))?;
    let properties = section.pairs("properties")?;
    check_properties(&properties, kind).map_err(|problem| section.invalid("properties", problem))?;
    let name = section.text("name")?.unwrap_or_else(|| "frazil".into());
    Ok(CatalogSettings {
        kind,
        uri,
        name,
        warehouse: section.text("warehouse")?,
        known_as: section.text("known_as")?,
        properties,
        access: access::Access::All,
        recent_bytes: 0,
    })
}
