//! Converters and their schema registry.
//!
//! The decoder tells JSON from Avro by itself, so a converter's class mostly needs only to be recognised.

use super::keys::Keys;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyFormat {
    Structured,
    Text,
    Bytes,
}

const DETECTED: &str = "Frazil sees from each record how it is written";
const FOR_WRITING: &str = "it concerns writing or caching schemas";
const KEEPS_NULLS: &str = "a null always stays null";
const WITHOUT_MEANING: [(&str, &str); 17] = [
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
    ("apicurio.registry.auto-register", FOR_WRITING),
    ("apicurio.registry.find-latest", FOR_WRITING),
    ("basic.auth.credentials.source", "the credentials that are given are used"),
    ("bearer.auth.credentials.source", "the credentials that are given are used"),
];

pub fn read<'a>(own: &mut Keys<'a>, worker: &mut Keys<'a>) -> KeyFormat {
    let (mut key_format, mut registry) = (KeyFormat::Structured, None);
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
        let class = keys.text(&class_key).unwrap_or_default();
        let (package, simple) = class.rsplit_once('.').unwrap_or(("", &class));
        match simple {
            "" | "JsonConverter" => {}
            "AvroConverter" if package.starts_with("io.apicurio.") => {
                keys.set(&["schema_registry", "framing"], "apicurio")
            }
            "AvroConverter" => {}
            "StringConverter" if part == "key" => key_format = KeyFormat::Text,
            "ByteArrayConverter" if part == "key" => key_format = KeyFormat::Bytes,
            _ => keys.refuse(&class_key, format!("Frazil reads JSON and Avro, and not what `{class}` does")),
        }
        read_registry(keys, &prefix, &mut registry);
        for (name, why) in WITHOUT_MEANING {
            keys.ignore(&format!("{prefix}{name}"), why);
        }
        let others = ["schema.registry.url", "apicurio.registry.url", "basic.auth.user.info", "bearer.auth.token"];
        let known: Vec<&str> = WITHOUT_MEANING.iter().map(|(name, _)| *name).chain(others).collect();
        keys.refuse_unknown(&prefix, &known);
    }
    key_format
}

/// `registry` is the URL that the other converter gave.
fn read_registry(keys: &mut Keys<'_>, prefix: &str, registry: &mut Option<String>) {
    let key = |name: &str| format!("{prefix}{name}");
    for key in [key("schema.registry.url"), key("apicurio.registry.url")] {
        let Some(urls) = keys.filled(&key) else { continue };
        // The others are the same registry's other servers.
        let url = urls.split(',').next().unwrap_or_default().trim().to_owned();
        if *registry.get_or_insert_with(|| url.clone()) != url {
            keys.refuse(&key, "keys and values must have the same schema registry");
        }
        keys.set(&["schema_registry", "url"], url);
    }
    for key in [key("basic.auth.user.info"), key("schema.registry.basic.auth.user.info")] {
        let Some(pair) = keys.filled(&key) else { continue };
        // A reference that is kept has colons of its own.
        let from = if pair.starts_with("${") && !keys.can_see(&pair) { pair.find('}').unwrap_or(0) } else { 0 };
        let (user, password) = match pair[from..].find(':') {
            Some(at) => (&pair[..from + at], &pair[from + at + 1..]),
            None if from > 0 => {
                keys.note(&key, "a provider holds all of it; set REGISTRY_USERNAME and REGISTRY_PASSWORD instead");
                ("${env:REGISTRY_USERNAME}", "${env:REGISTRY_PASSWORD}")
            }
            None => {
                keys.refuse(&key, "expected USER:PASSWORD");
                continue;
            }
        };
        keys.set(&["schema_registry", "username"], user);
        keys.set(&["schema_registry", "password"], password);
    }
    if let Some(token) = keys.filled(&key("bearer.auth.token")) {
        keys.set(&["schema_registry", "token"], token);
    }
    let location = key("schema.registry.ssl.truststore.location");
    let kind = keys.text(&key("schema.registry.ssl.truststore.type")).unwrap_or_default();
    if let Some(path) = keys.filled(&location) {
        if !kind.eq_ignore_ascii_case("PEM") {
            keys.refuse(
                &location,
                "Frazil reads only PEM; export the certificates, and set the truststore's type to PEM",
            );
        }
        keys.check_file(&location, &path);
        keys.set(&["schema_registry", "ca_file"], path);
    }
    keys.ignore(&key("schema.registry.ssl.truststore.password"), "no store needs it");
}
