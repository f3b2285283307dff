//! Which tables there are, how records reach them, and whether they are appended or upserted.

use super::keys::Keys;
use super::known::ONLY_TABULAR;
use super::transforms::Chain;
use crate::config::{TableName, parse_partition_term, split_list, whole_match};

const TABLES: &str = "iceberg.tables";
const ROUTE_FIELD: &str = "iceberg.tables.route-field";
const CDC_FIELD: &str = "iceberg.tables.cdc-field";
const UPSERT: &str = "iceberg.tables.upsert-mode-enabled";
const OF_ONE_TABLE: &str = "iceberg.table.";
const OPTIONS: [&str; 4] = ["id-columns", "partition-by", "commit-branch", "route-regex"];

pub fn read(keys: &mut Keys<'_>, mut chain: Chain, is_tabular: bool) {
    let upserts = read_layout(keys, &chain, is_tabular);
    let may_need_key = upserts && keys.written("iceberg.tables.default-id-columns").trim().is_empty();
    let creates = keys.flag("iceberg.tables.auto-create-enabled");
    keys.set(&["defaults", "create", "enabled"], creates);
    read_properties(keys, "iceberg.tables.auto-create-props.", &["defaults", "create", "properties"]);
    read_properties(keys, "iceberg.tables.write-props.", &["defaults", "properties"]);
    if is_tabular {
        read_properties(keys, "iceberg.table.write-props.", &["defaults", "properties"]);
    } else {
        keys.ignore_all("iceberg.table.write-props.", "Apache's sink reads iceberg.tables.write-props instead");
    }
    let route_field = keys.text(ROUTE_FIELD);
    let listed = read_routing(keys, &chain, route_field.as_deref());
    read_table(keys, &mut chain, upserts, "iceberg.tables.default-", &["defaults"]);
    for (key, rest) in keys.under(OF_ONE_TABLE) {
        let (table, option) = rest.rsplit_once('.').unwrap_or(("", &rest));
        let is_written = match &listed {
            Some(listed) => listed.iter().any(|name| name == table),
            None => TableName::parse(table).is_ok() && table == table.to_lowercase(),
        };
        if !OPTIONS.contains(&option) {
            keys.refuse(&key, format!("Frazil does not know this key; those of one table are {}", OPTIONS.join(", ")));
        } else if !is_written {
            let meant = listed.clone().unwrap_or_else(|| vec![table.to_lowercase()]);
            keys.judge_unlisted(
                &key,
                &table.to_lowercase(),
                &meant,
                &format!("the connector writes to no table `{table}`"),
            );
        } else if option == "route-regex" {
            keys.ignore(&key, "the connector does not route by patterns");
        } else {
            read_table(keys, &mut chain, upserts, &format!("{OF_ONE_TABLE}{table}."), &["tables", table]);
        }
    }
    chain.write(keys, may_need_key, route_field.as_deref());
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
    keys.set(&["defaults", "layout", "on_delete"], on_delete);
    keys.set(&["defaults", "layout", "evolve"], evolves.map_or("stop".into(), toml::Value::from));
    if ignores_case {
        keys.set(&["defaults", "layout", "ignore_case"], true);
    }
    upserts
}

/// Returns the tables, unless the records name them.
fn read_routing(keys: &mut Keys<'_>, chain: &Chain, field: Option<&str>) -> Option<Vec<String>> {
    let listed = keys.list(TABLES);
    for name in listed.iter().flatten() {
        keys.check(TABLES, TableName::parse(name));
    }
    match (listed.as_deref(), keys.flag("iceberg.tables.dynamic-enabled"), field) {
        (Some(_), true, _) => keys.refuse(TABLES, "set either it or iceberg.tables.dynamic-enabled"),
        (None | Some([]), false, _) => keys.refuse(TABLES, "name the tables, or set iceberg.tables.dynamic-enabled"),
        (None, true, None) => keys.refuse(ROUTE_FIELD, "iceberg.tables.dynamic-enabled needs it"),
        (None, true, Some(_)) => {}
        (Some([only]), false, None) => keys.set(&["naming", "table"], only.as_str()),
        (Some(names), false, None) => feed_all(keys, names),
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
        if let Some(value) = route_value(chain, field) {
            keys.set(&["routing", "value"], value);
        }
        keys.set(&["routing", "field"], field);
    }
    listed
}

/// Without a route field, every record goes to every table.
fn feed_all(keys: &mut Keys<'_>, tables: &[String]) {
    for setting in ["topics", "topics_regex"] {
        let Some(value) = keys.document.root.get("kafka").and_then(|kafka| kafka.get(setting)).cloned() else {
            continue;
        };
        // A reference may stand for several topics, so it stays one text.
        let topics = value.as_str().filter(|text| setting == "topics" && keys.can_see(text)).map(split_list);
        let value = topics.map_or(value, toml::Value::from);
        for table in tables {
            keys.set(&["tables", table, setting], value.clone());
        }
    }
}

/// How the field's value follows from the topic's name, if it does.
fn route_value<'a>(chain: &'a Chain, field: &str) -> Option<&'a str> {
    match chain.fact_of(field)? {
        "topic" => Some("{topic}"),
        "field:source.table" => Some("{table}"),
        fact => fact.strip_prefix("source:").or(fact.strip_prefix("text:")),
    }
}

/// Reads the options that follow `prefix` into the table of settings at `place`.
fn read_table(keys: &mut Keys<'_>, chain: &mut Chain, upserts: bool, prefix: &str, place: &[&str]) {
    let [id_key, partition_key, branch_key, _] = OPTIONS.map(|option| format!("{prefix}{option}"));
    if !upserts {
        keys.ignore(&id_key, "the connector appends");
    }
    if let Some(columns) = keys.list(&id_key) {
        if !chain.has_dotted_columns && columns.iter().any(|column| column.contains('.')) {
            keys.refuse(&id_key, "id columns must be top-level columns; Flatten$Value makes a struct's fields such");
        }
        // `layout.added` comes after the key is read, and a step before.
        chain.needs_steps |= columns.iter().any(|column| chain.is_added(column));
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
