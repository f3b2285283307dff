//! What a table's state records of the route, filter, computed columns and masks that its rows were made under.

use std::collections::{BTreeMap, BTreeSet};

use xxhash_rust::xxh3::xxh3_64;

use super::mask::Hasher;
use crate::config::{Mask, TableSettings};
use crate::error::Result;

/// From `route`, `where`, `compute.COLUMN` and `mask.COLUMN` to a short text that changes with each.
pub type Recorded = BTreeMap<String, String>;

pub fn record(settings: &TableSettings) -> Result<Recorded> {
    let (shaping, mut parts) = (&settings.shaping, Recorded::new());
    let short = |text: String| format!("{:016x}", xxh3_64(text.as_bytes()));
    // A Kafka Connect sink applies a changed route to later records only, and its tables have rows from before Frazil.
    let route = shaping.route.as_ref().filter(|_| settings.layout.is_none());
    parts.extend(route.map(|route| ("route".to_owned(), short(route.describe()))));
    parts.extend(shaping.filter.as_ref().map(|filter| ("where".to_owned(), short(filter.to_string()))));
    for (name, expression) in &shaping.computed {
        parts.insert(format!("compute.{name}"), short(expression.to_string()));
    }
    let check = settings.masking_secret()?.map(|secret| Hasher::new(secret.0.as_bytes()).hex(b"frazil.masking.secret"));
    for (name, mask) in &shaping.masks {
        let check = check.as_ref().filter(|_| *mask == Mask::Hash).map(|check| format!(" {}", &check[..16]));
        parts.insert(format!("mask.{name}"), format!("{}{}", mask.name(), check.unwrap_or_default()));
    }
    Ok(parts)
}

/// The names of the parts that differ. A mask follows its column through `renamed`.
pub fn changed_parts(stored: &Recorded, wanted: &Recorded, renamed: &BTreeMap<String, String>) -> Vec<String> {
    let new_name = |part: &String| match part.strip_prefix("mask.").and_then(|column| renamed.get(column)) {
        Some(column) => format!("mask.{column}"),
        None => part.clone(),
    };
    let stored: BTreeMap<String, &String> = stored.iter().map(|(part, text)| (new_name(part), text)).collect();
    let parts: BTreeSet<&String> = stored.keys().chain(wanted.keys()).collect();
    parts.into_iter().filter(|part| stored.get(*part).copied() != wanted.get(*part)).cloned().collect()
}

/// The columns of those parts, whose types may change with them.
pub fn changed_columns(parts: &[String]) -> BTreeSet<String> {
    parts.iter().filter_map(|part| Some(part.split_once('.')?.1.to_owned())).collect()
}

/// Whether older snapshots may show what is to be masked now.
pub fn has_new_mask(parts: &[String], wanted: &Recorded) -> bool {
    parts.iter().any(|part| part.starts_with("mask.") && wanted.contains_key(part))
}
