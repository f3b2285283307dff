//! Single message transforms, as a table's `layout`.

mod chain;
mod for_tables;
mod of_kafka;
mod predicates;
mod transform;

pub use self::chain::Chain;
use self::predicates::{Applies, Predicates};
use self::transform::{Options, Transform};
use super::converters::{Formats, KeyFormat};
use super::keys::Keys;

const KAFKAS: &str = "org.apache.kafka.connect.transforms";
const ICEBERGS: [&str; 2] = ["org.apache.iceberg.connect.transforms", "io.tabular.iceberg.connect.transforms"];
const SUPPORTED: &str = "Kafka's Cast, ExtractField, Filter, Flatten, HoistField, InsertField, MaskField, RegexRouter, \
                         ReplaceField, TimestampConverter and ValueToKey, Iceberg's own, and ExtractNewRecordState";

pub fn read(keys: &mut Keys<'_>, formats: Formats) -> Chain {
    let mut chain = Chain::new(formats.is_value_text);
    let predicates = Predicates::read(keys);
    let names = keys.list("transforms").unwrap_or_default();
    for name in &names {
        let mut transform = Transform::new(keys, &mut chain, format!("transforms.{name}."));
        read_one(&mut transform, &predicates, formats.key);
    }
    for (key, rest) in keys.under("transforms.") {
        let name = rest.split('.').next().unwrap_or_default();
        keys.judge_unlisted(&key, name, &names, "it belongs to no transform that `transforms` lists");
    }
    if formats.is_value_text && chain.is_single_value {
        keys.refuse("value.converter", "text is not a row; make one with JsonToMapTransform or HoistField$Value");
    }
    chain
}

fn read_one(transform: &mut Transform<'_, '_>, predicates: &Predicates, key_format: KeyFormat) {
    let (class, type_key) = (transform.required("type"), transform.key("type"));
    transform.ignore("plugin.version", "Frazil has no plugins");
    transform.ignore("replace.null.with.default", "a null always stays null");
    let (predicate, is_negated) = (transform.text("predicate"), transform.flag("negate"));
    match predicate.map(|name| predicates.applies(&name, is_negated)) {
        None | Some(Some(Applies::Always)) => {}
        Some(Some(Applies::Under(condition))) => transform.apply_under(condition),
        Some(Some(Applies::ToTombstones)) => {
            transform.keys.note(&type_key, "tombstones are always skipped");
            return transform.keys.discard(&transform.prefix);
        }
        Some(None) => transform.refuse("predicate", "it names none of the supported predicates in `predicates`"),
    }
    match read_options(transform, &class, key_format) {
        Some(options) => {
            transform.finish();
            transform.keys.refuse_unknown(&transform.prefix, options);
        }
        None => {
            transform.refuse("type", format!("`{class}` is not supported; the transforms are {SUPPORTED}"));
            transform.keys.discard(&transform.prefix);
        }
    }
}

/// None for a class that is not supported. Connect also takes a class's name without its package.
fn read_options(transform: &mut Transform<'_, '_>, class: &str, key_format: KeyFormat) -> Option<Options> {
    let (package, simple) = class.rsplit_once('.').unwrap_or(("", class));
    let (name, part) = simple.split_once('$').unwrap_or((simple, ""));
    // Other packages have transforms of these names that behave differently.
    let is_kafkas = package.is_empty() || package == KAFKAS;
    let is_icebergs = package.is_empty() || ICEBERGS.contains(&package);
    transform.is_on_key = part == "Key";
    Some(match (name, part) {
        ("DebeziumTransform", "") => transform.debezium(key_format),
        ("ExtractNewRecordState", "") => transform.extract_new_record_state(),
        ("KafkaMetadataTransform", "") => transform.kafka_metadata(),
        ("RegexRouter", "") => transform.regex_router(),
        ("InsertField", "Key" | "Value") => transform.insert_field(),
        ("CopyValue", "") if is_icebergs => transform.copy_value(),
        ("DmsTransform", "") if is_icebergs => transform.dms(),
        ("JsonToMapTransform", "") if is_icebergs => transform.json_to_map(),
        ("MongoDebeziumTransform", "") if is_icebergs => transform.mongo_debezium(),
        _ if !is_kafkas => return None,
        ("Filter", "") => transform.filter(),
        ("ValueToKey", "") => transform.value_to_key(),
        ("Cast", "Key" | "Value") => transform.cast(),
        ("ExtractField", "Key" | "Value") => transform.extract_field(),
        ("Flatten", "Key" | "Value") => transform.flatten(),
        ("HoistField", "Key" | "Value") => transform.hoist_field(),
        ("MaskField", "Key" | "Value") => transform.mask_field(),
        ("ReplaceField", "Key" | "Value") => transform.replace_field(),
        ("TimestampConverter", "Key" | "Value") => transform.timestamp_converter(),
        _ => return None,
    })
}
