//! The `[api]` section: where the HTTP server listens, who may change things, and what `frazil serve` adds.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use super::section::Section;
use crate::error::Result;

/// A shorter one could be guessed.
const MIN_TOKEN_CHARS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Listen {
    #[default]
    Unset,
    Off,
    At(SocketAddr),
}

#[derive(Clone, Default)]
pub struct ApiSettings {
    pub listen: Listen,
    pub token: Option<String>,
    /// The names under which the server may be asked, besides localhost and addresses.
    pub hosts: Vec<String>,
    pub config_topic: String,
    /// For credentials that may not ask whether that topic is compacted.
    pub assume_compacted: bool,
    /// What a posted configuration may read.
    pub allow_env: Vec<String>,
    pub allow_files: Vec<PathBuf>,
}

fn parse_listen(text: &str) -> Result<Listen, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(Listen::Off);
    }
    let on_loopback = text.trim_start_matches("localhost:").parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port));
    let address = on_loopback.map(SocketAddr::from).or_else(|_| text.parse::<SocketAddr>());
    address.map(Listen::At).map_err(|_| {
        format!("`{text}` is not an address; write it like \"127.0.0.1:8083\", \"0.0.0.0:8083\" or \"off\"")
    })
}

fn parse_token(text: &str) -> Result<String, String> {
    if text.len() < MIN_TOKEN_CHARS || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(format!("it needs {MIN_TOKEN_CHARS} or more ASCII characters, and no spaces"));
    }
    Ok(text.to_owned())
}

fn parse_topic(text: &str) -> Result<String, String> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-');
    if !(1..250).contains(&text.len()) || !text.bytes().all(is_legal) {
        return Err(format!("`{text}` is not a topic name"));
    }
    Ok(text.to_owned())
}

pub fn read_api(section: &mut Section) -> Result<ApiSettings> {
    Ok(ApiSettings {
        listen: section.parsed("listen", parse_listen)?.unwrap_or_default(),
        token: section.parsed("token", parse_token)?,

        hosts: section.list("hosts")?.unwrap_or_default(),
        config_topic: section.parsed("config_topic", parse_topic)?.unwrap_or_else(|| "_frazil-connectors".into()),
        assume_compacted: section.flag("assume_compacted")?.unwrap_or(false),
        allow_env: section.list("allow_env")?.unwrap_or_default(),
        allow_files: section.list("allow_files")?.unwrap_or_default().into_iter().map(PathBuf::from).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::config::document::Document;

    #[test]
    fn a_port_alone_means_loopback() {
        for text in ["9000", "localhost:9000", "127.0.0.1:9000"] {
            assert_eq!(parse_listen(text), Ok(Listen::At(SocketAddr::from(([127, 0, 0, 1], 9000)))));
        }
        assert_eq!(parse_listen("OFF"), Ok(Listen::Off));
        assert!(parse_listen("[::]:9000").is_ok());
        assert!(parse_listen(":9000").is_err());
    }

    #[test]
    fn no_pattern_matches_the_connectors_topic() {
        let config = Config::from_document(Document::parse("kafka.topics_regex = '.*'").unwrap()).unwrap();
        assert!(config.wants("_other") && !config.wants(&config.api.config_topic));
    }

    #[test]
    fn a_short_token_is_refused_and_not_quoted() {
        assert!(!parse_token("hunter2").unwrap_err().contains("hunter2"));
        assert!(parse_token("0123456789abcdef").is_ok());
    }
}
