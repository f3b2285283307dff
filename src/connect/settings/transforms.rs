//! Single message transforms, as a table's `layout`.

use super::converters::KeyFormat;
use super::keys::Keys;
use crate::config::Rewrite;

/// What a connector's transforms do between them.
#[derive(Default)]
pub struct Chain {
    pub unwraps: bool,
    pub drops_deletes: bool,
    /// Each column's path and what it holds, as `layout.added` spells it.
    pub added: Vec<(String, String)>,
    /// Those before the transform that puts the topic into a column. No other can matter to an Iceberg sink.
    pub rewrites: Vec<String>,
    /// The routers since, each with its key.
    pending: Vec<(String, String)>,
}

impl Chain {
    pub fn fact_of(&self, path: &str) -> Option<&str> {
        self.added.iter().find(|(added, _)| added == path).map(|(_, fact)| fact.as_str())
    }
}

struct Transform<'a, 'b> {
    keys: &'a mut Keys<'b>,
    prefix: String,
}

const SUPPORTED: &str =
    "DebeziumTransform, ExtractNewRecordState, RegexRouter, KafkaMetadataTransform and InsertField$Value";

pub fn read(keys: &mut Keys<'_>, key_format: KeyFormat) -> Chain {
    let mut chain = Chain::default();
    let tombstone_tests = read_predicates(keys);
    for name in keys.list("transforms").unwrap_or_default() {
        let mut transform = Transform { keys: &mut *keys, prefix: format!("transforms.{name}.") };
        transform.apply(&mut chain, key_format, &tombstone_tests);
    }
    for (key, _) in keys.under("transforms.") {
        keys.refuse(&key, "it belongs to no transform that `transforms` lists");
    }
    for (key, _) in std::mem::take(&mut chain.pending) {
        keys.note(&key, "no later transform puts the topic into a field, and the sink routes only by fields");
    }
    chain
}

/// Returns the names of those that test for a tombstone.
fn read_predicates(keys: &mut Keys<'_>) -> Vec<String> {
    let mut names = keys.list("predicates").unwrap_or_default();
    names.retain(|name| {
        let key = format!("predicates.{name}.type");
        let is_supported = keys.required(&key).is_some_and(|class| class.ends_with("RecordIsTombstone"));
        if !is_supported {
            keys.refuse(&key, "the only predicate is RecordIsTombstone");
            keys.discard(&format!("predicates.{name}."));
        }
        is_supported
    });
    names
}

impl Transform<'_, '_> {
    fn key(&self, option: &str) -> String {
        format!("{}{option}", self.prefix)
    }

    fn text(&mut self, option: &str) -> Option<String> {
        let key = self.key(option);
        self.keys.text(&key)
    }

    fn flag(&mut self, option: &str) -> bool {
        let key = self.key(option);
        self.keys.flag(&key)
    }

    fn refuse(&mut self, option: &str, why: impl std::fmt::Display) {
        let key = self.key(option);
        self.keys.refuse(&key, why);
    }

    fn ignore(&mut self, option: &str, why: &str) {
        let key = self.key(option);
        self.keys.ignore(&key, why);
    }

    fn apply(&mut self, chain: &mut Chain, key_format: KeyFormat, tombstone_tests: &[String]) {
        let type_key = self.key("type");
        let class = self.keys.required(&type_key).unwrap_or_default();
        let (predicate, is_negated) = (self.text("predicate"), self.flag("negate"));
        let tests_tombstones = predicate.as_ref().is_some_and(|name| tombstone_tests.contains(name));
        self.ignore("plugin.version", "Frazil has no plugins");
        let simple = class.rsplit('.').next().unwrap_or_default();
        let drops_tombstones = simple == "Filter" && tests_tombstones && !is_negated;
        // A transform that runs on all but tombstones runs on all that a sink stores.
        if predicate.is_some() && !drops_tombstones && !(tests_tombstones && is_negated) {
            self.refuse("predicate", "a transform must apply to every record, tombstones aside");
        }
        let options = match simple {
            "DebeziumTransform" => self.debezium(chain, key_format),
            "ExtractNewRecordState" => self.extract_new_record_state(chain),
            "RegexRouter" => self.regex_router(chain),
            "KafkaMetadataTransform" => self.kafka_metadata(chain),
            "InsertField$Value" => self.insert_field(chain),
            _ if drops_tombstones => {
                self.keys.note(&type_key, "tombstones are always skipped");
                &[]
            }
            _ => {
                self.refuse("type", format!("`{class}` is not supported; the transforms are {SUPPORTED}"));
                return self.keys.discard(&self.prefix);
            }
        };
        self.keys.refuse_unknown(&self.prefix, options);
    }

    /// `option` is the one that names the column.
    fn add(&mut self, chain: &mut Chain, option: &str, path: &[&str], fact: &str) {
        if path.iter().any(|name| name.is_empty() || name.contains(['.', '='])) {
            self.refuse(option, "a new field's name cannot be empty, or hold `.` or `=`");
        }
        let path = path.join(".");
        if chain.fact_of(&path).is_some() {
            self.refuse(option, format!("the field {path} is added twice"));
        }
        if fact == "topic" {
            let routers: Vec<String> = chain.pending.drain(..).map(|(_, rewrite)| rewrite).collect();
            if !routers.is_empty() && chain.added.iter().any(|(_, known)| known == "topic") {
                self.refuse(option, "the topic can be a field before a RegexRouter or after it, but not both");
            }
            chain.rewrites.extend(routers);
        }
        chain.added.push((path, fact.to_owned()));
    }

    fn unwrap_envelope(&mut self, chain: &mut Chain) {
        if chain.unwraps || !chain.added.is_empty() {
            self.refuse("type", "it discards what earlier transforms made; put it first, and only once");
        }
        chain.unwraps = true;
    }

    fn debezium(&mut self, chain: &mut Chain, key_format: KeyFormat) -> &'static [&'static str] {
        self.unwrap_envelope(chain);
        if key_format == KeyFormat::Bytes {
            self.refuse("type", "it stores the key, which needs another key.converter than ByteArrayConverter");
        }
        let target = format!("source:{}", self.text("cdc.target.pattern").as_deref().unwrap_or("{db}.{table}"));
        let fields = [
            ("op", "change"),
            ("ts", "ts"),
            ("offset", "offset"),
            ("source", "source:{db}.{table}"),
            ("target", target.as_str()),
            ("key", if key_format == KeyFormat::Text { "key_text" } else { "key" }),
        ];
        for (name, fact) in fields {
            self.add(chain, "type", &["_cdc", name], fact);
        }
        &["cdc.target.pattern"]
    }

    fn extract_new_record_state(&mut self, chain: &mut Chain) -> &'static [&'static str] {
        self.unwrap_envelope(chain);
        let (new, old) = (self.key("delete.tombstone.handling.mode"), self.key("delete.handling.mode"));
        let modes = [
            ("drop", false),
            ("tombstone", false),
            ("delete-to-tombstone", false),
            ("rewrite", true),
            ("rewrite-with-tombstone", true),
        ];
        let older = self.keys.choice(&old, &[("drop", false), ("none", false), ("rewrite", true)]);
        let rewrites_deletes = self.keys.choice(&new, &modes).or(older).unwrap_or(false);
        if rewrites_deletes {
            self.add(chain, "type", &["__deleted"], "deleted");
        }
        chain.drops_deletes = !rewrites_deletes;
        let prefix_key = self.key("add.fields.prefix");
        let prefix = self.keys.passed(&prefix_key).unwrap_or_else(|| "__".into());
        let fields = self.text("add.fields").unwrap_or_default();
        for field in fields.split(',').map(str::trim).filter(|field| !field.is_empty()) {
            let (source, name) = field.split_once(':').unwrap_or((field, field));
            let path = match source {
                "op" | "ts_ms" | "ts_us" | "ts_ns" => source.to_owned(),
                "id" | "total_order" | "data_collection_order" => format!("transaction.{source}"),
                _ if source.starts_with("source.") || source.starts_with("transaction.") => source.to_owned(),
                _ if !source.contains('.') => format!("source.{source}"),
                _ => {
                    self.refuse("add.fields", format!("`{source}` is in neither `source` nor `transaction`"));
                    continue;
                }
            };
            let name = format!("{prefix}{}", name.replace('.', "_"));
            self.add(chain, "add.fields", &[&name], &format!("field:{path}"));
        }
        self.ignore("drop.tombstones", "tombstones are always skipped");
        self.ignore("replace.null.with.default", "a null always stays null");
        for option in ["add.headers", "add.headers.prefix"] {
            self.ignore(option, "headers never become columns");
        }
        for option in
            ["route.by.field", "drop.fields.header.name", "drop.fields.from.key", "drop.fields.keep.schema.compatible"]
        {
            if self.text(option).is_some() {
                self.refuse(option, "Frazil does not support this option");
            }
        }
        &[
            "delete.tombstone.handling.mode",
            "delete.handling.mode",
            "drop.tombstones",
            "add.fields",
            "add.fields.prefix",
        ]
    }

    fn regex_router(&mut self, chain: &mut Chain) -> &'static [&'static str] {
        let (regex_key, replacement_key) = (self.key("regex"), self.key("replacement"));
        if let (Some(regex), Some(replacement)) = (self.keys.required(&regex_key), self.keys.required(&replacement_key))
        {
            let rewrite = format!("{regex} => {replacement}");
            self.keys.check(&regex_key, Rewrite::parse(&rewrite));
            chain.pending.push((self.key("type"), rewrite));
        }
        &["regex", "replacement"]
    }

    fn kafka_metadata(&mut self, chain: &mut Chain) -> &'static [&'static str] {
        let parent = self.text("field_name").unwrap_or_else(|| "_kafka_metadata".into());
        let facts =
            [("topic", "topic"), ("partition", "partition"), ("offset", "offset"), ("timestamp", "timestamp_ms")];
        let mut fields = facts.map(|(name, fact)| (name.to_owned(), fact.to_owned())).to_vec();
        if let Some(external) = self.text("external_field") {
            match external.split_once(',').filter(|(_, value)| !value.contains(',')) {
                Some((name, value)) => fields.push((name.to_owned(), format!("text:{value}"))),
                None => self.refuse("external_field", "expected NAME,VALUE"),
            }
        }
        let is_nested = self.flag("nested");
        for (name, fact) in &fields {
            if is_nested {
                self.add(chain, "field_name", &[&parent, name], fact);
            } else {
                self.add(chain, "field_name", &[&format!("{parent}_{name}")], fact);
            }
        }
        &["field_name", "nested", "external_field"]
    }

    fn insert_field(&mut self, chain: &mut Chain) -> &'static [&'static str] {
        const OPTIONS: &[&str] =
            &["topic.field", "partition.field", "offset.field", "timestamp.field", "static.field", "static.value"];
        let text = self.text("static.value").map(|value| format!("text:{value}"));
        let facts = [Some("topic"), Some("partition"), Some("offset"), Some("timestamp"), text.as_deref()];
        for (option, fact) in OPTIONS.iter().zip(facts) {
            match (self.text(option), fact) {
                // The marks say whether the field is required.
                (Some(name), Some(fact)) => self.add(chain, option, &[name.trim_end_matches(['!', '?'])], fact),
                (Some(_), None) => self.refuse(option, "it needs static.value"),
                (None, _) => {}
            }
        }
        self.ignore("replace.null.with.default", "a null always stays null");
        OPTIONS
    }
}
