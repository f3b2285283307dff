//! Which tables there are, how records reach them, and whether they are appended or upserted.

use super::keys::Keys;
use super::known::ONLY_TABULAR;
use super::transforms::Chain;
use crate::config::{TableName, parse_partition_term, whole_match};

const TABLES: &str = "iceberg.tables";
const ROUTE_FIELD: &str = "iceberg.tables.route-field";
const CDC_FIELD: &str = "iceberg.tables.cdc-field";
const UPSERT: &str = "iceberg.tables.upsert-mode-enabled";
const OF_ONE_TABLE: &str = "iceberg.table.";
const OPTIONS: [&str; 4] = ["id-columns", "partition-by", "commit-branch", "route-regex"];

pub fn read(keys: &mut Keys<'_>, chain: &Chain, is_tabular: bool) {
    let upserts = read_layout(keys, chain, is_tabular);
    let creates = keys.flag("iceberg.tables.auto-create-enabled");
    keys.set(&["defaults", "create", "enabled"], creates);
    read_properties(keys, "iceberg.tables.auto-create-props.", &["defaults", "create", "properties"]);
    read_properties(keys, "iceberg.tables.write-props.", &["defaults", "properties"]);
    if is_tabular {
        read_properties(keys, "iceberg.table.write-props.", &["defaults", "properties"]);
    } else {
        keys.ignore_all("iceberg.table.write-props.", "Apache's sink reads iceberg.tables.write-props instead");
    }
    let listed = read_routing(keys, chain);
    read_table(keys, chain, upserts, "iceberg.tables.default-", &["defaults"]);
    for (key, rest) in keys.under(OF_ONE_TABLE) {
        let (table, option) = rest.rsplit_once('.').unwrap_or(("", &rest));
        let is_written = match &listed {
            Some(listed) => listed.iter().any(|name| name == table),
            None => TableName::parse(table).is_ok() && table == table.to_lowercase(),
        };
        if !OPTIONS.contains(&option) {
            keys.refuse(&key, format!("Frazil does not know this key; those of one table are {}", OPTIONS.join(", ")));
        } else if !is_written {
            keys.refuse(&key, format!("the connector writes to no table `{table}`"));
        } else if option == "route-regex" {
            keys.ignore(&key, "the connector does not route by patterns");
        } else {
            read_table(keys, chain, upserts, &format!("{OF_ONE_TABLE}{table}."), &["tables", table]);
        }
    }
}

/// Returns whether the tables are upserted.
fn read_layout(keys: &mut Keys<'_>, chain: &Chain, is_tabular: bool) -> bool {
    if !is_tabular {
        keys.ignore(CDC_FIELD, ONLY_TABULAR);
        keys.ignore(UPSERT, ONLY_TABULAR);
    }
    let cdc_field = keys.text(CDC_FIELD);
    let upserts = keys.flag(UPSERT) || cdc_field.is_some();
    keys.set(&["defaults", "mode"], if upserts { "upsert" } else { "append" });
    keys.set(&["types", "mapping"], "connect");
    let mut applies_deletes = false;
    if let Some(field) = cdc_field {
        match chain.fact_of(&field) {
            Some("change" | "field:op") => applies_deletes = true,
            None if !chain.unwraps => applies_deletes = true,
            _ => keys.refuse(CDC_FIELD, "it must name the field in which the transform puts Debezium's operation"),
        }
        // Records that were flattened at the source pass the transform unchanged, and have the field already.
        keys.set(&["defaults", "layout", "op_field"], field);
    }
    let on_delete = match (chain.drops_deletes, applies_deletes) {
        (true, _) => "skip",
        (false, true) => "apply",
        (false, false) => "write",
    };
    // Where the key is missing, the sink drops new fields in silence. Frazil drops values only when it is told to.
    let evolves = keys.choice("iceberg.tables.evolve-schema-enabled", &[("true", true), ("false", false)]);
    let ignores_case = keys.flag("iceberg.tables.schema-case-insensitive");
    let added: Vec<String> = chain.added.iter().map(|(path, fact)| format!("{path} = {fact}")).collect();
    keys.set(&["defaults", "layout", "rows"], if chain.unwraps { "unwrapped" } else { "record" });
    keys.set(&["defaults", "layout", "on_delete"], on_delete);
    keys.set(&["defaults", "layout", "evolve"], evolves.map_or("stop".into(), toml::Value::from));
    if ignores_case {
        keys.set(&["defaults", "layout", "ignore_case"], true);
    }
    for (setting, items) in [("added", added), ("topic_rewrites", chain.rewrites.clone())] {
        if !items.is_empty() {
            keys.set(&["defaults", "layout", setting], items);
        }
    }
    upserts
}

/// Returns the tables, unless the records name them.
fn read_routing(keys: &mut Keys<'_>, chain: &Chain) -> Option<Vec<String>> {
    let (listed, field) = (keys.list(TABLES), keys.text(ROUTE_FIELD));
    for name in listed.iter().flatten() {
        keys.check(TABLES, TableName::parse(name));
    }
    match (listed.as_deref(), keys.flag("iceberg.tables.dynamic-enabled"), &field) {
        (Some(_), true, _) => keys.refuse(TABLES, "set either it or iceberg.tables.dynamic-enabled"),
        (None | Some([]), false, _) => keys.refuse(TABLES, "name the tables, or set iceberg.tables.dynamic-enabled"),
        (None, true, None) => keys.refuse(ROUTE_FIELD, "iceberg.tables.dynamic-enabled needs it"),
        (None, true, Some(_)) => {}
        (Some([only]), false, None) => keys.set(&["naming", "table"], only.as_str()),
        (Some(_), false, None) => keys.refuse(
            TABLES,
            "without a route field every record goes to every table, and here a topic feeds one; run a connector for each",
        ),
        (Some(names), false, Some(_)) => {
            for name in names {
                let key = format!("{OF_ONE_TABLE}{name}.route-regex");
                if let Some(pattern) = keys.required(&key) {
                    keys.check(&key, whole_match(&pattern));
                    keys.set(&["routing", "tables", name], pattern);
                }
            }
        }
    }
    if let Some(field) = field {
        match route_value(chain, &field) {
            Some(value) => keys.set(&["routing", "value"], value),
            None => keys.refuse(
                ROUTE_FIELD,
                "its value can differ within a topic, and here a topic feeds one table; route by the source's table, \
                 as _cdc.target does, or by a field that a transform fills with the topic",
            ),
        }
        keys.set(&["routing", "field"], field);
    }
    listed
}

/// How the field's value follows from the topic's name, if it does.
fn route_value<'a>(chain: &'a Chain, field: &str) -> Option<&'a str> {
    match (chain.fact_of(field), field) {
        (Some("topic"), _) => Some("{topic}"),
        (Some("field:source.table"), _) | (None, "__table" | "__source_table") => Some("{table}"),
        (None, "source.table") if !chain.unwraps => Some("{table}"),
        (Some(fact), _) => fact.strip_prefix("source:").or(fact.strip_prefix("text:")),
        (None, _) => None,
    }
}

/// Reads the options that follow `prefix` into the table of settings at `place`.
fn read_table(keys: &mut Keys<'_>, chain: &Chain, upserts: bool, prefix: &str, place: &[&str]) {
    let [id_key, partition_key, branch_key, _] = OPTIONS.map(|option| format!("{prefix}{option}"));
    if !upserts {
        keys.ignore(&id_key, "the connector appends");
    }
    if let Some(columns) = keys.list(&id_key) {
        if columns.iter().any(|column| column.contains('.') || chain.fact_of(column).is_some()) {
            keys.refuse(&id_key, "id columns must be top-level columns of the row itself");
        }
        keys.set(&[place, &["key"]].concat(), columns);
    }
    // A blank value overrides the default, and leaves the table without partitions.
    if keys.has(&partition_key) {
        let terms = keys.list(&partition_key).unwrap_or_default();
        for term in &terms {
            keys.check(&partition_key, parse_partition_term(term));
        }
        keys.set(&[place, &["create", "partition_by"]].concat(), terms);
    }
    if let Some(branch) = keys.filled(&branch_key) {
        keys.set(&[place, &["branch"]].concat(), branch);
    }
}

fn read_properties(keys: &mut Keys<'_>, prefix: &str, place: &[&str]) {
    for (key, name) in keys.under(prefix) {
        if name != "format-version" {
            let Some(value) = keys.passed(&key) else { continue };
            check_property(keys, &key, &name, &value);
            keys.set(&[place, &[name.as_str()]].concat(), value);
            continue;
        }
        match keys.choice(&key, &[("1", 1), ("2", 2), ("3", 3)]) {
            Some(_) if !place.contains(&"create") => keys.note(&key, "only a new table's version can be chosen"),
            Some(1) => keys.note(&key, "Frazil writes versions 2 and 3"),
            Some(version) => keys.set(&["defaults", "create", "format_version"], format!("{version}")),
            None => {}
        }
    }
}

/// For a table property, or a path of settings that may end in one.
pub fn check_property(keys: &mut Keys<'_>, key: &str, name: &str, value: &str) {
    if name.ends_with("write.data.path") || name.ends_with("write.metadata.path") {
        keys.check_location(key, value);
    }
    if name.ends_with("write.format.default") && keys.can_see(value) && !value.eq_ignore_ascii_case("parquet") {
        keys.refuse(key, "Frazil reads and writes only Parquet");
    }
}
