//! Converters.
//!
//! The decoder tells the formats apart by itself, so a converter's class mostly needs only to be recognised.

use toml::{Table, Value};

use super::keys::Keys;
use super::registry;
use crate::config::merge;

const REGISTRY: &str = "schema_registry";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyFormat {
    Structured,
    Text,
    Bytes,
}

#[derive(Clone, Copy)]
pub struct Formats {
    pub key: KeyFormat,
    pub is_value_text: bool,
}

const DETECTED: &str = "Frazil sees from each record how it is written";
const FOR_WRITING: &str = "it concerns writing or caching schemas";
const KEEPS_NULLS: &str = "a null always stays null";
const WITHOUT_MEANING: [(&str, &str); 22] = [
    ("schemas.enable", DETECTED),
    ("decimal.format", DETECTED),
    ("converter.encoding", "text is always UTF-8"),
    ("replace.null.with.default", KEEPS_NULLS),
    ("ignore.default.for.nullables", KEEPS_NULLS),
    ("schemas.cache.size", FOR_WRITING),
    ("schemas.cache.config", FOR_WRITING),
    ("auto.register.schemas", FOR_WRITING),
    ("use.latest.version", FOR_WRITING),
    ("connect.meta.data", FOR_WRITING),
    ("enhanced.avro.schema.support", FOR_WRITING),
    ("key.subject.name.strategy", FOR_WRITING),
    ("value.subject.name.strategy", FOR_WRITING),
    ("latest.compatibility.strict", FOR_WRITING),
    ("normalize.schemas", FOR_WRITING),
    ("max.schemas.per.subject", FOR_WRITING),
    ("scrub.invalid.names", FOR_WRITING),
    ("enhanced.protobuf.schema.support", FOR_WRITING),
    ("optional.for.nullables", DETECTED),
    ("wrapper.for.nullables", DETECTED),
    ("use.optional.for.nonrequired", DETECTED),
    ("object.additional.properties", FOR_WRITING),
];

pub fn read<'a>(own: &mut Keys<'a>, worker: &mut Keys<'a>) -> Formats {
    let (mut formats, mut of_keys) = (Formats { key: KeyFormat::Structured, is_value_text: false }, Table::new());
    own.ignore_all("header.converter.", "headers never become columns");
    for part in ["key", "value"] {
        let (class_key, prefix) = (format!("{part}.converter"), format!("{part}.converter."));
        let keys = if own.has(&class_key) {
            &mut *own
        } else if worker.has(&class_key) {
            own.ignore_all(&prefix, "Connect reads it only beside the converter's class");
            &mut *worker
        } else {
            &mut *own
        };
        let earlier = keys.document.root.remove(REGISTRY);
        let class = keys.text(&class_key).unwrap_or_default();
        let (package, simple) = class.rsplit_once('.').unwrap_or(("", &class));
        // Connect also takes a name without its package, and without this ending.
        match simple.strip_suffix("Converter").unwrap_or(simple) {
            "" | "Json" => {}
            "AWSKafkaAvro" | "ProtobufSchema" => registry::read_glue(keys, &class_key, &prefix),
            "JsonSchema" if package.starts_with("com.amazonaws.") => registry::read_glue(keys, &class_key, &prefix),
            "Avro" | "Protobuf" | "JsonSchema" | "ExtJson" => {}
            "String" if part == "key" => formats.key = KeyFormat::Text,
            "String" => formats.is_value_text = true,
            "ByteArray" if part == "key" => formats.key = KeyFormat::Bytes,
            _ => keys.refuse(&class_key, format!("Frazil reads JSON, Avro and Protobuf, and not what `{class}` does")),
        }
        if package.starts_with("io.apicurio.") {
            keys.set(&["schema_registry", "framing"], "apicurio");
        }
        registry::read(keys, &prefix);
        let own = keys.document.root.get(REGISTRY).and_then(Value::as_table).cloned().unwrap_or_default();
        if let Some(setting) = disagreement(&of_keys, &own) {
            keys.refuse(
                &class_key,
                format!("keys and values must have the same schema registry, and their {setting} differs"),
            );
        }
        merge(&mut keys.document.root, earlier.map(|earlier| (REGISTRY.to_owned(), earlier)).into_iter().collect());
        of_keys = own;
        for (name, why) in WITHOUT_MEANING {
            keys.ignore(&format!("{prefix}{name}"), why);
        }
        let others = ["schema.registry.url", "apicurio.registry.url", "basic.auth.user.info", "bearer.auth.token"];
        let known: Vec<&str> = WITHOUT_MEANING.iter().map(|(name, _)| *name).chain(others).collect();
        keys.refuse_unknown(&prefix, &known);
    }
    formats
}

/// A setting on which the two converters differ, where both have a registry.
fn disagreement(of_keys: &Table, of_values: &Table) -> Option<String> {
    let is_glue = |own: &Table| own.get("framing").and_then(Value::as_str) == Some("glue");
    if !of_keys.is_empty() && !of_values.is_empty() && is_glue(of_keys) != is_glue(of_values) {
        return Some("framing".into());
    }
    let differs = |(name, value): &(&String, &Value)| of_values.get(*name).is_some_and(|other| other != *value);
    of_keys.iter().find(differs).map(|(name, _)| name.clone())
}
