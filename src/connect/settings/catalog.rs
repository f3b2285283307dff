//! The catalog and its storage, from `iceberg.catalog.*`.

use super::keys::Keys;

pub const PREFIX: &str = "iceberg.catalog.";
const URI: &str = "iceberg.catalog.uri";

/// The properties that docs/catalogs.md lists. One that ends in a dot stands for all that start with it.
const PASSED: &[&str] = &[
    "adls.account-key",
    "adls.account-name",
    "adls.auth.shared-key.account.key",
    "adls.auth.shared-key.account.name",
    "adls.client-id",
    "adls.client-secret",
    "adls.endpoint",
    "adls.sas-token",
    "adls.sas-token.",
    "adls.tenant-id",
    "adls.token",
    "audience",
    "client.access-key-id",
    "client.region",
    "client.secret-access-key",
    "client.session-token",
    "credential",
    "gcs.no-auth",
    "gcs.oauth2.token",
    "gcs.service.host",
    "glue.access-key-id",
    "glue.endpoint",
    "glue.id",
    "glue.region",
    "glue.secret-access-key",
    "glue.session-token",
    "header.",
    "jdbc.password",
    "jdbc.user",
    "location-root",
    "namespace-separator",
    "oauth2-server-uri",
    "prefix",
    "resource",
    "rest.access-key-id",
    "rest.auth.type",
    "rest.secret-access-key",
    "rest.session-token",
    "rest.signing-name",
    "rest.signing-region",
    "rest.sigv4-enabled",
    "s3.access-key-id",
    "s3.endpoint",
    "s3.path-style-access",
    "s3.region",
    "s3.secret-access-key",
    "s3.session-token",
    "s3.sse.key",
    "s3.sse.type",
    "scope",
    "ssl.ca-file",
    "token",
    "type",
    "catalog-impl",
    "uri",
    "warehouse",
];

/// These tune the Java libraries, and change neither what is written nor who writes it.
const TUNING: &[&str] = &[
    "cache-enabled",
    "cache.",
    "clients",
    "gcs.channel.",
    "gcs.project-id",
    "glue.skip-archive",
    "glue.skip-name-validation",
    "http-client.",
    "io-impl",
    "io.manifest.",
    "jdbc.init-catalog-tables",
    "jdbc.schema-version",
    "metrics-reporter-impl",
    "rest-metrics-reporting-enabled",
    "rest.client.",
    "s3.checksum-enabled",
    "s3.delete.",
    "s3.multipart.",
    "s3.retry.",
    "s3.staging-dir",
    "token-exchange-enabled",
    "token-refresh-enabled",
];

const FROM_HADOOP: [(&str, &str); 6] = [
    ("fs.s3a.access.key", "s3.access-key-id"),
    ("fs.s3a.secret.key", "s3.secret-access-key"),
    ("fs.s3a.session.token", "s3.session-token"),
    ("fs.s3a.endpoint", "s3.endpoint"),
    ("fs.s3a.endpoint.region", "s3.region"),
    ("fs.s3a.path.style.access", "s3.path-style-access"),
];

fn is_among(names: &[&str], name: &str) -> bool {
    names.iter().any(|known| if known.ends_with('.') { name.starts_with(known) } else { name == *known })
}

pub fn read(keys: &mut Keys<'_>) {
    for (name, native) in FROM_HADOOP {
        let key = format!("iceberg.hadoop.{name}");
        let Some(value) = keys.filled(&key) else { continue };
        if keys.is_limited() && keys.under(PREFIX).is_empty() {
            keys.refuse(&key, "the storage of the operator's catalog cannot be changed; name a catalog too");
        }
        let is_bare_host = native == "s3.endpoint" && keys.can_see(&value) && !value.contains("://");
        keys.set(&["catalog", "properties", native], if is_bare_host { format!("https://{value}") } else { value });
    }
    keys.ignore_all(
        "iceberg.hadoop.",
        "Frazil does not use Hadoop; give the storage's properties under iceberg.catalog",
    );
    if keys.under(PREFIX).is_empty() {
        keys.ignore("iceberg.catalog", "the connector configures no catalog");
        return;
    }
    let kind = read_kind(keys);
    let name = keys.filled("iceberg.catalog").unwrap_or_else(|| "iceberg".into());
    keys.set(&["catalog", "name"], name);
    keys.set(&["catalog", "type"], kind);
    match keys.filled(URI) {
        Some(uri) => {
            if kind == "sql" && keys.can_see(&uri) {
                check_database(keys, &uri);
            }
            keys.set(&["catalog", "uri"], uri);
        }
        None if matches!(kind, "sql" | "rest") => keys.refuse(URI, "it is required"),
        None => {}
    }
    if let Some(warehouse) = keys.filled("iceberg.catalog.warehouse") {
        // To a REST catalog it is a name, unless it is plainly a path.
        if kind != "rest" || warehouse.starts_with('/') || warehouse.starts_with("file:") {
            keys.check_location("iceberg.catalog.warehouse", &warehouse);
        }
        keys.set(&["catalog", "warehouse"], warehouse);
    }
    let has_sse_key = keys.has("iceberg.catalog.s3.sse.key");
    for (key, name) in keys.under(PREFIX) {
        read_property(keys, &key, &name, has_sse_key);
    }
    keys.refuse_unknown(PREFIX, PASSED);
}

fn read_kind(keys: &mut Keys<'_>) -> &'static str {
    const TYPE: &str = "iceberg.catalog.type";
    const CLASS: &str = "iceberg.catalog.catalog-impl";
    let (key, kind) = match (keys.text(TYPE), keys.text(CLASS)) {
        (Some(_), Some(_)) => {
            keys.refuse(CLASS, "set either it or iceberg.catalog.type");
            return "";
        }
        (None, Some(class)) => (CLASS, class.rsplit('.').next().unwrap_or_default().replace("Catalog", "")),
        (kind, None) => (TYPE, kind.unwrap_or_else(|| "hive".into())),
    };
    let why = match kind.to_lowercase().as_str() {
        "rest" => return "rest",
        "glue" => return "glue",
        "jdbc" => return "sql",
        "hive" => "Hive Metastore, which is also the sink's default, is supported only through its REST endpoint",
        "nessie" => "Nessie is supported through its Iceberg REST endpoint",
        _ => "this kind of catalog is not supported",
    };
    keys.refuse(key, format!("{why}; the types are rest, glue and jdbc"));
    ""
}

fn check_database(keys: &mut Keys<'_>, uri: &str) {
    let uri = uri.trim_start_matches("jdbc:");
    match uri.split_once(':') {
        // SQLite would take the rest for a URI, with another path in it.
        Some(("sqlite", path)) if keys.is_limited() && path.contains("file:") => keys.refuse(URI, "give a plain path"),
        Some(("sqlite", path)) => keys.check_file(URI, path.strip_prefix("//").unwrap_or(path)),
        Some(("postgres" | "postgresql", _)) => {
            let Ok(url) = url::Url::parse(uri) else { return keys.refuse(URI, "it is not a valid URL") };
            let host = percent_encoding::percent_decode_str(url.host_str().unwrap_or_default()).decode_utf8_lossy();
            if host.starts_with('/') {
                keys.check_file(URI, &host);
            } else if host.is_empty() && keys.is_limited() {
                keys.refuse(URI, "it must name a host");
            }
            for (name, value) in url.query_pairs() {
                let is_certificate = name.starts_with("ssl") && name != "ssl" && !name.ends_with("mode");
                if is_certificate || (name == "host" && value.starts_with('/')) {
                    keys.check_file(URI, &value);
                }
            }
        }
        _ => keys.refuse(URI, "a JDBC catalog can be in PostgreSQL or SQLite"),
    }
}

fn read_property(keys: &mut Keys<'_>, key: &str, name: &str, has_sse_key: bool) {
    if is_among(TUNING, name) {
        return keys.ignore(key, "it concerns Iceberg's Java libraries");
    }
    if name == "s3.remote-signing-enabled" {
        if keys.flag(key) {
            keys.refuse(key, "remote signing is not supported; use vended credentials");
        }
        return;
    }
    if name.starts_with("client.assume-role.") || name == "client.factory" || name == "client.credentials-provider" {
        return match keys.text(key) {
            Some(class) if class.ends_with(".DefaultCredentialsProvider") => {
                keys.note(key, "that chain is the default")
            }
            _ => keys.refuse(key, "Frazil takes AWS credentials from keys, a profile, a web identity or its own role"),
        };
    }
    if !is_among(PASSED, name) {
        return;
    }
    let Some(value) = keys.passed(key) else { return };
    let is_hidden = !keys.can_see(&value);
    let is_one_of = |choices: &[&str]| is_hidden || choices.contains(&value.as_str());
    match name {
        "rest.auth.type" if !is_one_of(&["none", "oauth2", "sigv4"]) => {
            keys.refuse(key, "it can be none, oauth2 or sigv4")
        }
        "s3.sse.type" if !is_one_of(&["none", "kms", "dsse-kms", "custom"]) => {
            keys.refuse(key, "it can be kms, dsse-kms or custom; for `s3`, remove it and rely on the bucket's default");
        }
        "s3.sse.type" if !has_sse_key && !is_one_of(&["none"]) => keys.refuse(key, "it needs s3.sse.key"),
        "ssl.ca-file" => keys.check_file(key, &value),
        "location-root" => keys.check_location(key, &value),
        _ => {}
    }
    keys.set(&["catalog", "properties", name], value);
}
