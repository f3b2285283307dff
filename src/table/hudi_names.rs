//! Names for data files under which Hudi's readers can share them.
//!
//! Those readers list a directory, and read each file whose instant the timeline has passed, unless a replace commit
//! hides it. So a file is named with an instant that no commit can have passed yet, and a claim file records the name
//! before the data is written. Whoever publishes that instant finds the claim, and either adds the file or hides it.

use std::fmt;

use bytes::Bytes;
use chrono::{DateTime, NaiveDateTime};
use iceberg::spec::TableMetadata;

use super::Table;
use crate::clock;
use crate::config::PublishFormat;
use crate::error::Result;

const INSTANT: &str = "%Y%m%d%H%M%S%3f";
const CLAIM_TRIES: usize = 3;

/// How a file came to be, as the write token in its name says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Written,
    /// A copy of a data file whose own name does not suit Hudi.
    Copy,
    /// An empty file, which hides the older one with its id.
    Mask,
}

impl Role {
    fn token(self) -> &'static str {
        match self {
            Self::Written => "0-0-0",
            Self::Copy => "0-1-0",
            Self::Mask => "0-2-0",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseFile {
    pub id: String,
    pub role: Role,
    pub instant_ms: i64,
}

impl BaseFile {
    pub fn parse(name: &str) -> Option<Self> {
        let (id, rest) = name.strip_suffix(".parquet").filter(|stem| !stem.contains('/'))?.split_once('_')?;
        let (token, instant) = rest.split_once('_')?;
        let role = [Role::Written, Role::Copy, Role::Mask].into_iter().find(|role| role.token() == token)?;
        Some(Self { id: id.to_owned(), role, instant_ms: parse_instant(instant)? })
    }
}

impl fmt::Display for BaseFile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}_{}_{}.parquet", self.id, self.role.token(), instant_text(self.instant_ms))
    }
}

pub fn parse_instant(text: &str) -> Option<i64> {
    Some(NaiveDateTime::parse_from_str(text, INSTANT).ok()?.and_utc().timestamp_millis())
}

pub fn instant_text(instant_ms: i64) -> String {
    DateTime::from_timestamp_millis(instant_ms).unwrap_or_default().format(INSTANT).to_string()
}

/// The instant of the files that are begun now. Only earlier ones may be published, and it never goes back.
pub fn open_instant_ms(metadata: &TableMetadata) -> Option<i64> {
    let newest = metadata.snapshots().map(|snapshot| (snapshot.sequence_number(), snapshot.timestamp_ms())).max();
    // It would go back where the newest snapshot was rolled back and has expired.
    if newest.map_or(0, |(sequence, _)| sequence) != metadata.last_sequence_number() {
        return None;
    }
    let latest_ms = metadata.snapshots().map(|snapshot| snapshot.timestamp_ms()).max();
    Some(latest_ms.unwrap_or(metadata.last_updated_ms() - 1))
}

impl Table {
    /// Hudi's readers fail on a Parquet file with any other name, so these files have a directory to themselves.
    pub fn hudi_directory(&self) -> String {
        format!("{}/hudi", self.metadata().location().trim_end_matches('/'))
    }

    pub fn claim_uri(&self, file: &BaseFile) -> String {
        format!("{}/.hoodie/.frazil/{file}.claim", self.hudi_directory())
    }

    /// Where a claim fails, the file gets a plain name, and publishing copies it later.
    pub async fn path_for_rows(&self) -> String {
        if self.settings().publish.contains(&PublishFormat::Hudi) {
            match self.claim().await {
                Ok(Some(file)) => return format!("{}/{file}", self.hudi_directory()),
                Ok(None) => {}
                Err(error) => {
                    tracing::debug!(table = %self.name, "table {}: a file gets no name for Hudi: {error}", self.name)
                }
            }
        }
        self.new_data_path(".parquet")
    }

    async fn claim(&self) -> Result<Option<BaseFile>> {
        let mut current = self.clone();
        for _ in 0..CLAIM_TRIES {
            let Some(instant_ms) = open_instant_ms(current.metadata()) else { break };
            let file = BaseFile { id: clock::new_uuid().to_string(), role: Role::Written, instant_ms };
            let uri = self.claim_uri(&file);
            self.store().write(&uri, Bytes::new()).await?;
            // If the instant is still open now, whoever publishes it lists the claims after this one was stored.
            current.refresh().await?;
            if open_instant_ms(current.metadata()) == Some(instant_ms) {
                return Ok(Some(file));
            }
            self.store().delete(&uri).await?;
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip() {
        let file = BaseFile { id: "a-1".into(), role: Role::Mask, instant_ms: 1_600_000_000_007 };
        assert_eq!(file.to_string(), "a-1_0-2-0_20200913122640007.parquet");
        assert_eq!(BaseFile::parse(&file.to_string()), Some(file));
        assert_eq!(BaseFile::parse("a_7-7-7_20200913122640007.parquet"), None);
        assert_eq!(BaseFile::parse("below/a_0-0-0_20200913122640007.parquet"), None);
    }
}
