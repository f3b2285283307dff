//! The keys that have fixed names, as Kafka Connect's API describes them.

use crate::config::secrets_in;

pub const CLASSES: &[&str] =
    &["org.apache.iceberg.connect.IcebergSinkConnector", "io.tabular.iceberg.connect.IcebergSinkConnector"];

pub struct KnownKey {
    pub name: &'static str,
    /// Connect's name for its type.
    pub kind: &'static str,
    pub default: Option<&'static str>,
    pub documentation: &'static str,
}

pub const ONLY_TABULAR: &str = "only Tabular's sink reads it; Apache's always appends";
const NO_TASKS: &str = "Frazil has no tasks; more processes with one name share the work";
const NO_COORDINATOR: &str = "Frazil commits without a control topic";
const ALWAYS_RETRIES: &str = "Frazil retries an outage until it ends, and never a bad record";
const ALWAYS_REPORTS: &str = "Frazil always reports bad records, and never logs their content";
const NO_HADOOP: &str = "Frazil does not use Hadoop; give the storage's properties under iceberg.catalog";

/// Keys that are reported whatever their value, and why.
pub const WITHOUT_MEANING: [(&str, &str); 22] = [
    ("tasks.max", NO_TASKS),
    ("tasks.max.enforce", NO_TASKS),
    ("connector.plugin.version", "Frazil has no plugins"),
    ("config.action.reload", "providers are asked once, at the start"),
    ("errors.retry.timeout", ALWAYS_RETRIES),
    ("errors.retry.delay.max.ms", ALWAYS_RETRIES),
    ("errors.log.enable", ALWAYS_REPORTS),
    ("errors.log.include.messages", ALWAYS_REPORTS),
    ("errors.deadletterqueue.topic.replication.factor", "Frazil does not create the topic"),
    ("errors.deadletterqueue.context.headers.enable", "dead letters always have these headers"),
    ("iceberg.control.group-id-prefix", NO_COORDINATOR),
    ("iceberg.control.commit.timeout-ms", NO_COORDINATOR),
    ("iceberg.control.commit.threads", NO_COORDINATOR),
    ("iceberg.control.commit.max-consecutive-failures", NO_COORDINATOR),
    ("iceberg.coordinator.transactional.prefix", NO_COORDINATOR),
    ("iceberg.coordinator.transactional.suffix", NO_COORDINATOR),
    ("iceberg.coordinator-executor-keep-alive-timeout-ms", NO_COORDINATOR),
    ("iceberg.hadoop-conf-dir", NO_HADOOP),
    ("iceberg.tables.schema-force-optional", "new columns are always optional, apart from a key's"),
    ("header.converter", "headers never become columns"),
    ("key.converter.plugin.version", "Frazil has no plugins"),
    ("value.converter.plugin.version", "Frazil has no plugins"),
];

const fn key(
    name: &'static str,
    kind: &'static str,
    default: Option<&'static str>,
    documentation: &'static str,
) -> KnownKey {
    KnownKey { name, kind, default, documentation }
}

const OFF: Option<&str> = Some("false");

static KNOWN: &[KnownKey] = &[
    key("name", "STRING", None, "The connector's name, and Frazil's consumer group."),
    key("connector.class", "STRING", None, "The class of Apache's or of Tabular's Iceberg sink."),
    key("tasks.max", "INT", Some("1"), NO_TASKS),
    key("topics", "LIST", Some(""), "Topics, by name."),
    key("topics.regex", "STRING", Some(""), "Topics whose whole name matches."),
    key("key.converter", "CLASS", None, "A converter for JSON, Avro, Protobuf, text or bytes."),
    key("value.converter", "CLASS", None, "A converter for JSON, Avro, Protobuf or text."),
    key("transforms", "LIST", Some(""), "The names of the transforms, in order."),
    key("predicates", "LIST", Some(""), "The names of the transforms' predicates."),
    key("errors.tolerance", "STRING", Some("none"), "none stops a table at a bad record; all makes a dead letter."),
    key("errors.deadletterqueue.topic.name", "STRING", Some(""), "The dead letters' topic; without it, a table."),
    key("iceberg.tables", "LIST", None, "The tables, as namespace.table."),
    key("iceberg.tables.dynamic-enabled", "BOOLEAN", OFF, "Whether the route field's value names the table."),
    key("iceberg.tables.route-field", "STRING", None, "The field whose value picks the tables."),
    key("iceberg.tables.default-commit-branch", "STRING", None, "The branch to commit to."),
    key("iceberg.tables.default-id-columns", "STRING", None, "The columns that identify a row, for upserts."),
    key("iceberg.tables.default-partition-by", "STRING", None, "The partition terms of new tables."),
    key("iceberg.tables.auto-create-enabled", "BOOLEAN", OFF, "Whether to create a table that does not exist."),
    key("iceberg.tables.evolve-schema-enabled", "BOOLEAN", None, "Whether to add missing columns; unset, they stop."),
    key("iceberg.tables.schema-case-insensitive", "BOOLEAN", OFF, "Whether to find columns in any letter case."),
    key("iceberg.tables.schema-force-optional", "BOOLEAN", OFF, "New columns are always optional, apart from a key's."),
    key("iceberg.tables.cdc-field", "STRING", None, "Tabular's sink: the field that starts with D in a delete."),
    key("iceberg.tables.upsert-mode-enabled", "BOOLEAN", OFF, "Tabular's sink: whether a row replaces its key's."),
    key("iceberg.catalog", "STRING", Some("iceberg"), "The catalog's name, which a JDBC catalog stores."),
    key("iceberg.catalog.type", "STRING", None, "rest, glue, jdbc, hive or nessie."),
    key("iceberg.catalog.uri", "STRING", None, "The catalog's address."),
    key("iceberg.catalog.warehouse", "STRING", None, "Where new tables go, or a REST catalog's warehouse."),
    key("iceberg.control.topic", "STRING", Some("control-iceberg"), "The old sink's control topic, for the takeover."),
    key("iceberg.control.group-id", "STRING", None, "Tabular's sink: the group that holds its offsets."),
    key("iceberg.connect.group-id", "STRING", None, "The old sink's consumer group, if not connect-NAME."),
    key("iceberg.control.commit.interval-ms", "INT", Some("300000"), "How often each table is committed to."),
    key("iceberg.control.commit.timeout-ms", "INT", Some("30000"), NO_COORDINATOR),
];

pub fn known_keys() -> &'static [KnownKey] {
    KNOWN
}

/// Whether the value must not be shown. A reference to a provider, with nothing around it, gives nothing away.
pub fn is_secret(key: &str, value: &str) -> bool {
    const MORE_WORDS: [&str; 3] = ["user.info", "keystore.key", "access.key"];
    let inside = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
    if value.is_empty() || inside.is_some_and(|inside| inside.contains(':') && !inside.contains('}')) {
        return false;
    }
    // A URL with a reference or a list in it does not parse, and may still hold a password.
    let has_user = value.split("://").skip(1).any(|rest| rest.split('/').next().is_some_and(|host| host.contains('@')));
    let is_named = |key: &str| MORE_WORDS.iter().any(|word| key.contains(word)) || !secrets_in(key, value).is_empty();
    let is_table = key.starts_with("frazil.") && value.trim_start().starts_with('{') && is_named(&value.to_lowercase());
    let has_password = value.to_lowercase().contains("password=");
    is_named(&key.to_lowercase()) || is_table || has_password || (has_user && !value.starts_with("abfs"))
}
