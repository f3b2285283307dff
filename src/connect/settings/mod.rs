//! Translates the configuration of a Kafka Connect Iceberg sink into ordinary settings.
//!
//! docs/migration.md lists the keys.
//!
//! Each part takes the keys that it knows out of [`Keys`], and what is left at the end is reported, or refused if it
//! may be meant to change the rows.

mod catalog;
mod converters;
mod file;
mod kafka;
mod keys;
mod known;
mod nessie;
mod providers;
mod registry;
mod stray;
mod tables;
#[cfg(test)]
mod tests;
mod transforms;
mod worker;

use toml::{Table, Value};

pub use self::file::{is_connector_file, read_properties};
use self::keys::Keys;
pub use self::keys::Problem;
pub use self::known::{CLASSES, is_secret, known_keys};
use self::providers::Providers;
pub use self::worker::worker_document;
use crate::config::{Access, Config, Document, Properties, merge};

pub struct Translation {
    pub document: Document,
    /// The connector's keys that have no meaning here, and why.
    pub notes: Vec<Problem>,
    pub worker_notes: Vec<Problem>,
    /// What the providers gave.
    provided: Vec<String>,
}

/// The sections that `frazil.*` keys may set where access is limited. The others name files, or are the operator's.
const OPEN_SECTIONS: [&str; 11] = [
    "changelog",
    "commit",
    "defaults",
    "errors",
    "history",
    "maintenance",
    "naming",
    "routing",
    "tables",
    "takeover",
    "types",
];

/// The settings of a connector, and the names of its keys that have no meaning here.
/// `base` holds the operator's own settings, which lie over the worker's and under the connector's.
pub fn load(
    connector: &Properties,
    worker: &Properties,
    base: &Document,
    access: &Access,
) -> Result<(Config, Vec<String>), Vec<Problem>> {
    let general = |message: String| vec![Problem { key: "connector.class".into(), message }];
    let mut base = base.clone();
    base.resolve().map_err(|error| general(error.to_string()))?;
    let Translation { mut document, notes, provided, .. } = translate(connector, worker, &base, Some(access))?;
    // It is not resolved, since text that a provider gave must not be taken for another reference.
    document.find_secrets();
    // Whoever posted the connector can put a provider's secret under any key.
    let posted = provided.iter().filter(|_| matches!(access, Access::Only { .. }));
    for secret in document.secrets().iter().chain(posted) {
        crate::observe::keep_secret(secret);
    }
    let mut config = Config::from_document(document).map_err(|error| general(hidden(error.to_string(), &provided)))?;
    config.connector = Some(connector.clone());
    if connector.keys().any(|key| key.starts_with(catalog::PREFIX)) {
        config.catalog.access = access.clone();
    }
    Ok((config, notes.into_iter().map(|note| note.key).collect()))
}

/// Without `access` no provider is asked, and the references to them stay in the document.
pub fn translate(
    connector: &Properties,
    worker: &Properties,
    base: &Document,
    access: Option<&Access>,
) -> Result<Translation, Vec<Problem>> {
    let providers = Providers::new(worker, connector);
    let everything = Access::All;
    let mut own = Keys::new(connector, &providers, access);
    let mut workers = Keys::new(worker, &providers, access.and(Some(&everything)));
    // The sink's defaults give way to the operator's settings, as the worker's do.
    workers.set(&["commit", "interval"], "5m");
    workers.set(&["defaults", "start"], "connect");
    let is_tabular = read_class(&mut own);
    read_subscription(&mut own);
    read_errors(&mut own);
    let groups = [kafka::read(&mut own, kafka::OF_CONNECTOR), kafka::read(&mut workers, kafka::OF_WORKER)];
    read_takeover(&mut own, groups.into_iter().flatten().next(), is_tabular);
    let formats = converters::read(&mut own, &mut workers);
    catalog::read(&mut own);
    let chain = transforms::read(&mut own, formats);
    tables::read(&mut own, chain, is_tabular);
    read_native(&mut own);
    finish_providers(&mut own);
    finish_providers(&mut workers);
    own.judge_the_rest();
    workers.ignore_all("", "it configures Kafka Connect's worker");

    let in_worker =
        |problem: Problem| Problem { message: format!("in the worker's settings: {}", problem.message), ..problem };
    let mut problems = own.problems;
    problems.extend(workers.problems.into_iter().map(in_worker));
    let provided = providers.provided();
    if !problems.is_empty() {
        let hide = |problem: Problem| Problem { message: hidden(problem.message, &provided), key: problem.key };
        return Err(problems.into_iter().map(hide).collect());
    }
    let mut document = workers.document;
    merge(&mut document.root, base.root.clone());
    for key in ["topics", "topics_regex"] {
        document.remove("kafka", key);
    }
    if matches!(access, Some(Access::Only { .. })) {
        withhold_credentials(&mut document.root, &own.document.root);
    }
    merge(&mut document.root, own.document.root);
    document.is_from_file = true;
    Ok(Translation { document, notes: own.notes, worker_notes: workers.notes, provided })
}

fn hidden(message: String, provided: &[String]) -> String {
    provided.iter().fold(message, |message, value| crate::observe::hide(message, value))
}

/// The operator's credentials are for the operator's services, not for an address that a connector names.
fn withhold_credentials(operators: &mut Table, connectors: &Table) {
    let at = |root: &Table, path: &[&str]| {
        let (first, rest) = path.split_first()?;
        rest.iter().try_fold(root.get(*first)?, |value, step| value.get(*step)).cloned()
    };
    let addresses: [&[&str]; 4] = [
        &["schema_registry", "token_url"],
        &["kafka", "brokers"],
        &["kafka", "properties", "sasl.oauthbearer.token.endpoint.url"],
        &["schema_registry", "url"],
    ];
    for path in addresses {
        let named = at(connectors, path);
        if named.is_none() || named == at(operators, path) {
            continue;
        }
        if let Some(Value::Table(section)) = operators.get_mut(path[0]) {
            // Glue's framing brings the process's own credentials.
            let is_glue =
                section.get("framing").and_then(Value::as_str).is_some_and(|own| own.eq_ignore_ascii_case("glue"));
            let is_harmless = |key: &str| match key {
                "framing" => !is_glue,
                _ => ["brokers", "group_protocol", "url", "id", "ca_file", "ca_file_password"].contains(&key),
            };
            section.retain(|key, _| is_harmless(key));
        }
    }
    if at(connectors, &["catalog", "type"]).is_some() {
        operators.remove("catalog");
    }
}

fn finish_providers(keys: &mut Keys<'_>) {
    for (key, rest) in keys.under(providers::KEYS) {
        if rest.contains(".param.") {
            keys.ignore(&key, "providers take no parameters here");
        } else if rest.is_empty() || rest.ends_with(".class") {
            keys.passed(&key);
        }
    }
}

/// Returns whether it is Tabular's sink.
fn read_class(keys: &mut Keys<'_>) -> bool {
    let class = keys.required("connector.class").unwrap_or_default();
    // Connect takes a class's simple name too, which both sinks share.
    let is_alias = matches!(class.as_str(), "IcebergSinkConnector" | "IcebergSink");
    let is_tabular = class.starts_with("io.tabular.") || (is_alias && keys.mentions("io.tabular."));
    let of_tabular = ["iceberg.tables.cdc-field", "iceberg.tables.upsert-mode-enabled", "iceberg.control.group-id"];
    if is_alias && !is_tabular && !keys.mentions("org.apache.iceberg.connect.") {
        match of_tabular.iter().find(|key| keys.has(key)) {
            Some(key) => keys.refuse(
                "connector.class",
                format!("only one of the sinks of that name obeys {key}; write {}", CLASSES.join(" or ")),
            ),
            None => {
                keys.note("connector.class", "it is taken for Apache's sink; for Tabular's, write the class in full")
            }
        }
    }
    if !class.is_empty() && !is_alias && !CLASSES.contains(&class.as_str()) {
        keys.refuse(
            "connector.class",
            format!("`{class}` is not an Iceberg sink; Frazil runs {}", CLASSES.join(" and ")),
        );
    }
    for (key, why) in known::WITHOUT_MEANING {
        keys.ignore(key, why);
    }
    is_tabular
}

fn read_subscription(keys: &mut Keys<'_>) {
    match (keys.filled("topics"), keys.filled("topics.regex")) {
        (Some(topics), None) => keys.set(&["kafka", "topics"], topics),
        (None, Some(pattern)) => {
            if keys.can_see(&pattern) {
                keys.check("topics.regex", crate::config::whole_match(&pattern));
            }
            keys.set(&["kafka", "topics_regex"], pattern);
        }
        _ => keys.refuse("topics", "set exactly one of topics and topics.regex"),
    }
    if let Some(millis) = keys.text("iceberg.control.commit.interval-ms") {
        match millis.parse::<u32>() {
            Ok(millis) => keys.set(&["commit", "interval"], format!("{millis}ms")),
            Err(_) => keys.refuse("iceberg.control.commit.interval-ms", "expected a number of milliseconds"),
        }
    }
}

fn read_errors(keys: &mut Keys<'_>) {
    const TOPIC: &str = "errors.deadletterqueue.topic.name";
    if let Some(tolerance) = keys.choice("errors.tolerance", &[("none", "none"), ("all", "all")]) {
        keys.set(&["errors", "tolerance"], tolerance);
    }
    if let Some(topic) = keys.filled(TOPIC) {
        keys.set(&["errors", "topic"], topic);
    }
}

fn read_takeover(keys: &mut Keys<'_>, consumer_group: Option<String>, is_tabular: bool) {
    let name = keys.filled("name").unwrap_or_else(|| {
        keys.refuse("name", "it is required");
        String::new()
    });
    let declared = keys.filled("iceberg.connect.group-id");
    if declared.is_some() && consumer_group.is_some() && declared != consumer_group {
        keys.refuse("iceberg.connect.group-id", "it differs from the consumer's group.id");
    }
    let group = consumer_group.or(declared).unwrap_or_else(|| format!("connect-{name}"));
    if is_tabular {
        let holder = keys.filled("iceberg.control.group-id").unwrap_or_else(|| format!("cg-control-{name}"));
        keys.set(&["takeover", "offsets_group"], holder);
    } else {
        keys.ignore("iceberg.control.group-id", known::ONLY_TABULAR);
    }
    if let Some(topic) = keys.filled("iceberg.control.topic") {
        keys.set(&["takeover", "control_topic"], topic);
    }
    // The old group must stay empty, and its offsets as they are.
    keys.set(&["name"], if name == group { format!("frazil-{name}") } else { name });
    keys.set(&["takeover", "group"], group);
}

/// `frazil.PATH` sets any of Frazil's own settings, as `--set` does.
fn read_native(keys: &mut Keys<'_>) {
    for (key, path) in keys.under("frazil.") {
        let Some(value) = keys.passed(&key) else { continue };
        let mut setting = Document::default();
        if setting.assign(&format!("{path}={value}")).is_err() {
            keys.refuse(&key, "expected the path of a setting after `frazil.`, like frazil.defaults.deletes");
        }
        if keys.is_limited() && !setting.root.keys().all(|section| OPEN_SECTIONS.contains(&section.as_str())) {
            keys.refuse(&key, format!("here a connector may set only {}", OPEN_SECTIONS.join(", ")));
        }
        let mut pending: Vec<(String, &Value)> =
            setting.root.iter().map(|(name, value)| (name.clone(), value)).collect();
        while let Some((path, value)) = pending.pop() {
            match value {
                Value::Table(table) => {
                    pending.extend(table.iter().map(|(name, value)| (format!("{path}.{name}"), value)))
                }
                Value::String(text) => tables::check_property(keys, &key, &path, text),
                other => tables::check_property(keys, &key, &path, &other.to_string()),
            }
        }
        merge(&mut keys.document.root, setting.root);
    }
}
