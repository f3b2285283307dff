//! Where a table that has no offsets begins.

use super::section::choose;
use crate::error::Result;

/// Where a table with no stored offsets begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    #[default]
    Earliest,
    Latest,
    Group,
    /// Where a stopped Kafka Connect sink left off.
    Connect,
    TimeMs(i64),
}

pub fn parse_start(text: &str) -> Result<Start, String> {
    let named = choose(
        text,
        &[
            ("earliest", Start::Earliest),
            ("latest", Start::Latest),
            ("group", Start::Group),
            ("connect", Start::Connect),
        ],
    );
    named.or_else(|problem| {
        parse_time_ms(text).map(Start::TimeMs).ok_or(format!("{problem}, or a time such as 2026-01-31T12:00:00Z"))
    })
}

/// A date, a time (UTC unless it has an offset), or milliseconds since 1970.
pub fn parse_time_ms(text: &str) -> Option<i64> {
    if let Ok(millis) = text.parse::<i64>() {
        // A smaller number is a year or a count of seconds, which would silently mean 1970.
        return (millis >= 100_000_000_000).then_some(millis);
    }
    i64::try_from(crate::change::time::parse_timestamp_nanos(text)?.div_euclid(1_000_000)).ok()
}
