//! Iceberg's own transforms, and Debezium's that unwraps an envelope.

use super::transform::{Options, Transform};
use crate::connect::settings::converters::KeyFormat;

impl Transform<'_, '_> {
    fn unwrap_envelope(&mut self) {
        if self.chain.unwraps || self.chain.has_changed_rows || self.chain.reads_text {
            self.refuse("type", "it needs the envelope as it came; put it first, and only once");
        }
        // The layout unwraps every envelope, unless a step exempts it.
        if let Some(condition) = self.condition.clone() {
            self.condition = Some(condition.negated());
            self.step("keep_envelope", []);
            self.condition = Some(condition);
        }
        self.unwraps = true;
        self.chain.unwrap_envelope();
    }

    pub fn debezium(&mut self, key_format: KeyFormat) -> Options {
        self.unwrap_envelope();
        if key_format == KeyFormat::Bytes {
            self.refuse("type", "it stores the key, which needs another key.converter than ByteArrayConverter");
        }
        if self.chain.store_key() && key_format == KeyFormat::Text {
            self.refuse("type", "it stores the key, and Frazil does not transform one that StringConverter reads");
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
            self.add("type", &["_cdc", name], fact);
        }
        &["cdc.target.pattern"]
    }

    pub fn extract_new_record_state(&mut self) -> Options {
        self.unwrap_envelope();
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
            self.add("type", &["__deleted"], "deleted");
        }
        self.chain.drops_deletes = !rewrites_deletes;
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
            self.add("add.fields", &[&name], &format!("field:{path}"));
        }
        self.ignore("drop.tombstones", "tombstones are always skipped");
        self.chain.adds_headers |= self.keys.has(&self.key("add.headers"));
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

    pub fn kafka_metadata(&mut self) -> Options {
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
                self.add("field_name", &[&parent, name], fact);
            } else {
                self.add("field_name", &[&format!("{parent}_{name}")], fact);
            }
        }
        &["field_name", "nested", "external_field"]
    }

    pub fn mongo_debezium(&mut self) -> Options {
        if self.chain.unwraps || self.chain.has_changed_rows || self.chain.reads_text {
            self.refuse("type", "it needs the envelope as it came; put it first");
        }
        if self.condition.is_some() {
            self.refuse("predicate", "this transform must apply to every record, tombstones aside");
        }
        let key = self.key("array_handling_mode");
        let arrays = self.keys.choice(&key, &[("array", "lists"), ("document", "structs")]);
        self.chain.documents = Some(arrays.unwrap_or("lists"));
        &["array_handling_mode"]
    }

    pub fn copy_value(&mut self) -> Options {
        let (from, to) = (self.required("source.field"), self.required("target.field"));
        self.forget(std::slice::from_ref(&to));
        if self.condition.is_none() {
            self.chain.copy(&from, &to);
        }
        self.change("copy", [("from", from.into()), ("to", to.into())]);
        &["source.field", "target.field"]
    }

    pub fn dms(&mut self) -> Options {
        self.follow(|_| None);
        self.change("dms", []);
        &[]
    }

    pub fn json_to_map(&mut self) -> Options {
        if !self.chain.is_single_value {
            self.refuse("type", "it parses text; set value.converter to StringConverter");
        }
        let is_one_column = self.flag("json.root");
        self.follow(|_| None);
        self.change("json_to_map", [("one_column", is_one_column.into())]);
        self.chain.is_single_value = false;
        &["json.root"]
    }
}
