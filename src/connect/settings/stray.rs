//! Judges a key that nothing has taken. Kafka Connect ignores such keys, also where they are misspelt. Pure.

use strsim::damerau_levenshtein;

use super::known::known_keys;

/// The beginnings of the keys that decide which rows are stored, and where, in the form of `letters`.
const DECIDING: [&str; 9] = [
    "errorstolerance",
    "frazil",
    "icebergcatalog",
    "icebergtable",
    "keyconverter",
    "predicate",
    "topicsregex",
    "transform",
    "valueconverter",
];

#[derive(Debug, PartialEq)]
pub enum Stray {
    Harmless,
    /// It may be meant to change the rows, perhaps as this key.
    NearMiss(Option<&'static str>),
}

/// So that `cdcField` and `cdc_field` are taken for `cdc-field`.
fn letters(key: &str) -> String {
    key.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}

fn begins_like_a_deciding_key(key: &str) -> bool {
    let lengths = |start: &str| start.len() - 1..=start.len() + 1;
    let is_near = |start: &str, length| key.get(..length).is_some_and(|own| damerau_levenshtein(own, start) <= 1);
    DECIDING.iter().any(|start| lengths(start).any(|length| is_near(start, length)))
}

pub fn judge(key: &str) -> Stray {
    let own = letters(key);
    let deciding =
        known_keys().iter().filter(|known| known.name == "topics" || begins_like_a_deciding_key(&letters(known.name)));
    let distance = |name: &str| {
        // A table's option without its prefix, such as `iceberg.cdc-field`.
        let option = name.strip_prefix("iceberg.tables.").map(|option| letters(option.trim_start_matches("default-")));
        let known = letters(name);
        let edits =
            if option.is_some_and(|option| own.ends_with(&option)) { 0 } else { strsim::levenshtein(&own, &known) };
        (edits <= (known.len() / 5).min(4)).then_some(edits)
    };
    match deciding.filter_map(|known| Some((distance(known.name)?, known.name))).min() {
        Some((_, name)) => Stray::NearMiss(Some(name)),
        None if begins_like_a_deciding_key(&own) => Stray::NearMiss(None),
        None => Stray::Harmless,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_looks_like_a_key_that_changes_the_rows_is_a_near_miss() {
        for (key, meant) in [
            ("iceberg.tables.cdcField", Some("iceberg.tables.cdc-field")),
            ("iceberg.upsert-mode-enabled", Some("iceberg.tables.upsert-mode-enabled")),
            ("id_columns", Some("iceberg.tables.default-id-columns")),
            ("topic", Some("topics")),
            ("error.tolerance", Some("errors.tolerance")),
            ("iceberg.tables.a-newer-option", None),
            ("tranforms.mask.type", None),
            ("value.convertor.schemas.enable", None),
            ("frazli.defaults.exclude", None),
        ] {
            assert_eq!(judge(key), Stray::NearMiss(meant), "{key}");
        }
        for key in
            ["schemas.enable", "flush.size", "iceberg.control.commitIntervalMs", "consumer.max.poll.records", "é", ""]
        {
            assert_eq!(judge(key), Stray::Harmless, "{key}");
        }
    }
}
