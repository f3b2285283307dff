//! The actions of a Delta log that Frazil writes, and the state that they add up to. Pure.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Result;

pub type Strings = BTreeMap<String, Option<String>>;

/// One line of a commit, or one row of a checkpoint.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Action {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit_info: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta_data: Option<Metadata>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub add: Option<Add>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remove: Option<Remove>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Protocol {
    pub min_reader_version: i32,
    pub min_writer_version: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader_features: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer_features: Option<Vec<String>>,
}

impl Protocol {
    /// The lowest one with these features. Those of the `previous` one stay, since a protocol is never lowered.
    pub fn with(previous: Option<&Self>, needed: &[&str]) -> Self {
        let mut features = previous.and_then(|protocol| protocol.reader_features.clone()).unwrap_or_default();
        features.extend(needed.iter().copied().map(String::from));
        features.sort();
        features.dedup();
        let features = (!features.is_empty()).then_some(features);
        let (min_reader_version, min_writer_version) = if features.is_some() { (3, 7) } else { (1, 2) };
        Self { min_reader_version, min_writer_version, reader_features: features.clone(), writer_features: features }
    }

    pub fn has(&self, feature: &str) -> bool {
        self.reader_features.iter().flatten().any(|own| own == feature)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub id: String,
    pub format: FileFormat,
    pub schema_string: String,
    pub partition_columns: Vec<String>,
    pub configuration: Strings,
    pub created_time: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileFormat {
    pub provider: String,
    pub options: Option<Strings>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Add {
    pub path: String,
    pub partition_values: Strings,
    pub size: u64,
    pub modification_time: i64,
    pub data_change: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Strings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<Vector>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Remove {
    pub path: String,
    pub deletion_timestamp: Option<i64>,
    pub data_change: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<Vector>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Vector {
    pub storage_type: String,
    pub path_or_inline_dv: String,
    pub offset: usize,
    pub size_in_bytes: usize,
    pub cardinality: u64,
}

/// A version of the table.
#[derive(Debug, Default, PartialEq)]
pub struct State {
    pub protocol: Option<Protocol>,
    pub metadata: Option<Metadata>,
    pub files: BTreeMap<String, Add>,
}

impl State {
    /// The order of one commit's actions has no meaning, so a removal counts only for the vector that it names.
    pub fn apply(&mut self, action: Action) {
        self.protocol = action.protocol.or(self.protocol.take());
        self.metadata = action.meta_data.or(self.metadata.take());
        if let Some(remove) = action.remove
            && self.files.get(&remove.path).is_some_and(|add| add.deletion_vector == remove.deletion_vector)
        {
            self.files.remove(&remove.path);
        }
        self.files.extend(action.add.map(|add| (add.path.clone(), add)));
    }
}

pub fn to_lines(actions: &[Action]) -> Result<Vec<u8>> {
    let mut lines = Vec::new();
    for action in actions {
        serde_json::to_writer(&mut lines, action)?;
        lines.push(b'\n');
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_protocol_is_the_lowest_and_never_falls() {
        let plain = Protocol::with(None, &[]);
        assert_eq!((plain.min_reader_version, plain.reader_features.is_some()), (1, false));
        let raised = Protocol::with(Some(&plain), &["deletionVectors"]);
        assert!(raised.min_reader_version == 3 && raised.has("deletionVectors"));
        assert_eq!(Protocol::with(Some(&raised), &[]), raised);
    }

    #[test]
    fn a_new_vector_replaces_the_old_one_in_either_order() {
        let add = |vector: &str| {
            format!(
                r#"{{"add":{{"path":"a","partitionValues":{{}},"size":1,"modificationTime":1,"dataChange":true{vector}}}}}"#
            )
        };
        let marked = add(
            r#","deletionVector":{"storageType":"u","pathOrInlineDv":"x","offset":1,"sizeInBytes":9,"cardinality":2}"#,
        );
        let remove = r#"{"remove":{"path":"a","dataChange":true}}"#;
        for commit in [format!("{remove}\n{marked}\n"), format!("{marked}\n{remove}\n")] {
            let mut state = State::default();
            let log = format!("{}\n{commit}", add(""));
            for line in log.lines() {
                state.apply(serde_json::from_str(line).unwrap());
            }
            assert_eq!(state.files["a"].deletion_vector.as_ref().map(|vector| vector.cardinality), Some(2));
        }
    }
}
