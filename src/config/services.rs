//! The settings of Kafka, the schema registry and the catalog. None derives Debug, since all hold secrets.

use regex::Regex;

use super::section::{self, Section};
use super::text::Properties;
use super::{access, layout};
use crate::error::Result;

#[derive(Clone)]
pub struct KafkaSettings {
    pub brokers: Option<String>,
    pub topics: Vec<String>,
    pub topics_regex: Option<Regex>,
    /// KIP-848's protocol in place of the classic one.
    pub consumer_protocol: bool,
    /// Without it, a process reads every partition and commits no offsets to Kafka.
    pub joins_group: bool,
    pub properties: Properties,
}

#[derive(Clone)]
pub struct RegistrySettings {
    pub url: url::Url,
    pub username: Option<String>,
    pub password: Option<String>,
    pub token: Option<String>,
    pub ca_file: Option<String>,
    pub apicurio: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CatalogKind {
    Sql,
    Rest,
    Glue,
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
}

pub fn read_kafka(section: &mut Section) -> Result<KafkaSettings> {
    Ok(KafkaSettings {
        brokers: section.list("brokers")?.map(|brokers| brokers.join(",")).filter(|brokers| !brokers.is_empty()),
        topics: section.list("topics")?.unwrap_or_default(),
        joins_group: true,
        topics_regex: section.parsed("topics_regex", layout::whole_match)?,
        consumer_protocol: section
            .choice("group_protocol", &[("classic", false), ("consumer", true)])?
            .unwrap_or(false),
        properties: section.pairs("properties")?,
    })
}

fn http_url(text: &str) -> Result<url::Url, String> {
    let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "expected a URL that starts with http:// or https://".to_owned())
}

pub fn read_registry(section: &mut Section) -> Result<Option<RegistrySettings>> {
    let url = section.parsed("url", http_url)?;
    let (username, password) = (section.text("username")?, section.text("password")?);
    let (token, ca_file) = (section.text("token")?, section.text("ca_file")?);
    let framing =
        section.choice("framing", &[("auto", None), ("confluent", Some(false)), ("apicurio", Some(true))])?.flatten();
    Ok(url.map(|url| {
        let apicurio = framing.unwrap_or_else(|| url.path().contains("/apis/registry/"));
        RegistrySettings { url, username, password, token, ca_file, apicurio }
    }))
}

pub fn read_catalog(section: &mut Section) -> Result<CatalogSettings> {
    const NO_HIVE: &str = "Hive Metastore's Thrift protocol is not supported; Hive 4.1 and later also serve Iceberg's REST protocol, \
                           so set type = \"rest\" and point `uri` at that endpoint";
    let kind = section.parsed("type", |text| match text.to_lowercase().as_str() {
        "hive" | "hms" => Err(NO_HIVE.to_owned()),
        _ => section::choose(
            text,
            &[("sql", CatalogKind::Sql), ("rest", CatalogKind::Rest), ("glue", CatalogKind::Glue)],
        ),
    })?;
    let uri = section.text("uri")?;
    let scheme = uri.as_deref().and_then(|uri| uri.split_once(':')).map(|(scheme, _)| scheme);
    let kind = match (kind, scheme) {
        (_, Some("thrift")) => return Err(section.invalid("uri", NO_HIVE)),
        (None, Some("http" | "https")) => CatalogKind::Rest,
        (kind, _) => kind.unwrap_or(CatalogKind::Sql),
    };
    if kind == CatalogKind::Rest {
        http_url(uri.as_deref().unwrap_or_default()).map_err(|problem| section.invalid("uri", problem))?;
    }
    let name = section.text("name")?.unwrap_or_else(|| "frazil".into());
    Ok(CatalogSettings {
        kind,
        uri,
        name,
        warehouse: section.text("warehouse")?,
        known_as: section.text("known_as")?,
        properties: section.pairs("properties")?,
        access: access::Access::All,
    })
}
