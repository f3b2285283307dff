//! What differs between two versions of the settings, and what it takes to go from one to the other.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

use super::naming::TableName;
use super::secrets::secrets_in;
use crate::error::{Error, Result};

/// The sections that every table's settings begin with.
const SHARED_SECTIONS: [&str; 5] = ["defaults", "maintenance", "changelog", "history", "types"];
/// Outside those and `[tables]`, what only tables use.
const OF_TABLES: [&str; 4] = ["kafka.topics", "kafka.topics_regex", "kafka.exclude_topics_regex", "commit.interval"];
/// What only the clients use, which all tables share.
const OF_CLIENTS: [&str; 5] =
    ["kafka.properties", "catalog.properties", "schema_registry", "mirror_catalogs", "errors"];
/// A larger file is no certificate or key, and is not read every second.
const MAX_KEY_FILE_BYTES: u64 = 4 << 20;

/// A hash of each certificate, key or store that the clients' settings name by its path, by the setting. A file that is
/// missing or empty has none.
pub type KeyFiles = BTreeMap<String, u64>;

/// The settings as they were given, with their references filled in. It holds secrets.
#[derive(PartialEq)]
pub struct Written {
    shared: [Option<Value>; 5],
    tables: BTreeMap<TableName, Table>,
    /// All others, by their dotted paths.
    others: BTreeMap<String, Value>,
    key_files: KeyFiles,
}

/// The names of changed settings that ending and starting single tables does not apply.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// These take new clients.
    pub of_clients: Vec<String>,
    /// These take a new process, and no table depends on them.
    pub of_api: Vec<String>,
    /// These take a new process.
    pub of_process: Vec<String>,
}

impl Written {
    pub fn new(mut root: Table, tables: BTreeMap<TableName, Table>) -> Self {
        root.remove("tables");
        let shared = SHARED_SECTIONS.map(|section| root.remove(section));
        let key_files = read_key_files(&root);
        Self { shared, tables, others: by_path(root), key_files }
    }

    pub fn has_same_table(&self, new: &Self, table: &TableName) -> bool {
        self.shared == new.shared
            && self.tables.get(table) == new.tables.get(table)
            && self.others.get("commit.interval") == new.others.get("commit.interval")
    }

    pub fn changes_to(&self, new: &Self) -> Changes {
        let mut changes = Changes::default();
        for path in self.others.keys().chain(new.others.keys()).collect::<BTreeSet<_>>() {
            let (before, after) = (self.others.get(path), new.others.get(path));
            // To give or to remove the token changes who may read, which is decided at the start.
            let is_new_token = path == "api.token" && before.is_some() && after.is_some();
            let is_same = before == after && self.key_files.get(path) == new.key_files.get(path);
            if is_same || is_new_token || OF_TABLES.contains(&path.as_str()) {
                continue;
            }
            let is_under = |section: &str| path == section || path.starts_with(&format!("{section}."));
            let is_new_password =
                path == "catalog.uri" && without_secrets(path, before) == without_secrets(path, after);
            if is_new_password || OF_CLIENTS.into_iter().any(is_under) {
                changes.of_clients.push(path.clone());
            } else if is_under("api") && path != "api.config_topic" {
                changes.of_api.push(path.clone());
            } else {
                changes.of_process.push(path.clone());
            }
        }
        changes
    }

    /// Refuses a secret that has become empty, as that of a file which is being written anew.
    pub fn check_keeps_secrets(&self, new: &Self) -> Result<()> {
        for (path, before) in &self.others {
            let texts = before.as_str().zip(new.others.get(path).and_then(Value::as_str));
            if texts.is_some_and(|(before, after)| has_lost_secret(path, before, after)) {
                return Err(needs_sighup(&format!("the secret in `{path}` has become empty")));
            }
            let is_same_path = new.others.get(path) == Some(before);
            if is_same_path && self.key_files.contains_key(path) && !new.key_files.contains_key(path) {
                return Err(needs_sighup(&format!("the file that `{path}` names is empty or cannot be read")));
            }
        }
        Ok(())
    }
}

/// A refusal of settings that may be meant, and may come from a file that is being written.
pub fn needs_sighup(what: &str) -> Error {
    Error::bad_setting(format!("{what}; if the file is complete, send SIGHUP or restart"))
}

fn by_path(root: Table) -> BTreeMap<String, Value> {
    let (mut pending, mut values) = (Vec::from_iter(root), BTreeMap::new());
    while let Some((path, value)) = pending.pop() {
        if let Value::Table(inner) = value {
            pending.extend(inner.into_iter().map(|(key, value)| (format!("{path}.{key}"), value)));
        } else {
            values.insert(path, value);
        }
    }
    values
}

fn names_key_file(path: &str) -> bool {
    match path.split_once('.') {
        Some(("kafka", rest)) => rest.starts_with("properties.") && rest.ends_with(".location"),
        Some(("schema_registry", rest)) => rest == "ca_file" || rest == "keystore",
        Some(("catalog" | "mirror_catalogs", rest)) => {
            rest.ends_with("properties.ssl.ca-file") || rest.ends_with("properties.gcp.auth.credentials-path")
        }
        _ => false,
    }
}

fn hash_of(file: &str) -> Option<u64> {
    let about = std::fs::metadata(file).ok()?;
    // A pipe gives its text only once, and that is for the client.
    if !about.is_file() || !(1..=MAX_KEY_FILE_BYTES).contains(&about.len()) {
        return None;
    }
    Some(xxhash_rust::xxh3::xxh3_64(&std::fs::read(file).ok()?))
}

pub fn read_key_files(root: &Table) -> KeyFiles {
    let named = by_path(root.clone()).into_iter().filter(|(path, _)| names_key_file(path));
    named.filter_map(|(path, value)| Some((path, hash_of(value.as_str()?)?))).collect()
}

/// Whether `after` is `before` with one of its secrets cut out.
fn has_lost_secret(path: &str, before: &str, after: &str) -> bool {
    secrets_in(path, before).iter().filter(|secret| !secret.is_empty()).any(|secret| {
        let mut places = before.match_indices(secret.as_str());
        places.any(|(at, _)| after.strip_prefix(&before[..at]) == Some(&before[at + secret.len()..]))
    })
}

fn without_secrets(path: &str, value: Option<&Value>) -> Option<String> {
    let text = value?.as_str()?;
    let secrets = secrets_in(path, text);
    Some(secrets.iter().fold(text.to_owned(), |text, secret| {
        text.replace(&format!(":{secret}@"), ":@").replace(&format!("={secret}"), "=")
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(before: &str, after: &str) -> [String; 3] {
        let written = |text: &str| Written::new(text.parse().unwrap(), BTreeMap::new());
        let Changes { of_clients, of_api, of_process } = written(before).changes_to(&written(after));
        [of_clients, of_api, of_process].map(|names| names.join(" "))
    }

    #[test]
    fn each_setting_takes_no_more_than_it_needs() {
        let uri = "catalog.uri = 'postgres://me:lake@db/lake'";
        for (before, after, expected) in [
            ("kafka.topics = ['a']", "kafka.topics = ['b']\ndefaults.mode = 'append'", ["", "", ""]),
            ("", "kafka.properties.'sasl.password' = 'x'", ["kafka.properties.sasl.password", "", ""]),
            (uri, "catalog.uri = 'postgres://me:new@db/lake'", ["catalog.uri", "", ""]),
            (uri, "catalog.uri = 'postgres://me:lake@other/lake'", ["", "", "catalog.uri"]),
            ("", "mirror_catalogs.m.type = 'glue'", ["mirror_catalogs.m.type", "", ""]),
            ("api.token = 'x'", "api.token = 'y'", ["", "", ""]),
            ("memory.limit = '1GiB'", "api.token = 'x'", ["", "api.token", "memory.limit"]),
        ] {
            assert_eq!(changes(before, after), expected, "{after}");
        }
    }

    #[test]
    fn a_file_that_is_named_by_its_path_counts_by_its_contents() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for path in ["kafka.properties.ssl.key.location", "schema_registry.keystore", "catalog.properties.ssl.ca-file"]
        {
            let written = |contents: &str| {
                std::fs::write(file.path(), contents).unwrap();
                Written::new(format!("{path} = '{}'", file.path().display()).parse().unwrap(), BTreeMap::new())
            };
            let first = written("first");
            assert_eq!(first.changes_to(&written("first")), Changes::default());
            assert_eq!(first.changes_to(&written("second")).of_clients, [path]);
            assert!(first.check_keeps_secrets(&written("second")).is_ok());
            assert!(first.check_keeps_secrets(&written("")).is_err());
        }
    }

    #[test]
    fn an_emptied_secret_is_told_from_a_rotated_one() {
        for (path, before, after, expected) in [
            ("schema_registry.token", "x", "", true),
            ("schema_registry.token", "x:y", "z", false),
            ("schema_registry.token", "", "", false),
            ("schema_registry.headers.authorization", "Bearer x", "Bearer ", true),
            ("catalog.uri", "postgres://lake:lake@db/lake", "postgres://lake:@db/lake", true),
            ("kafka.properties.client.id", "x", "", false),
        ] {
            assert_eq!(has_lost_secret(path, before, after), expected, "{before}");
        }
    }
}
