//! Tests of how a connector's keys translate into settings.

use super::keys::Problem;
use super::known::{is_secret, known_keys};
use super::{load, translate, *};
use crate::config::{Access, Config, Document, Mode, OnDelete, Properties, Start, TableName};

const APACHE: &str = "name=orders
connector.class=org.apache.iceberg.connect.IcebergSinkConnector
topics=shop.public.orders
iceberg.tables=Lake.Orders
iceberg.catalog.type=rest
iceberg.catalog.uri=http://localhost:8181
";
const TABULAR: &str = "connector.class=io.tabular.iceberg.connect.IcebergSinkConnector\n";
const DEBEZIUM: &str = "transforms=cdc\ntransforms.cdc.type=org.apache.iceberg.connect.transforms.DebeziumTransform\n";
const DYNAMIC: &str = "iceberg.tables=\niceberg.tables.dynamic-enabled=true\n";

fn properties(text: &str) -> Properties {
    crate::config::parse_properties(text).unwrap()
}

fn connector(more: &[&str]) -> Properties {
    properties(&format!("{APACHE}{}", more.concat()))
}

fn accepted(more: &[&str]) -> (Config, Vec<String>) {
    load(&connector(more), &Properties::new(), &Document::default(), &Access::All).unwrap()
}

fn refused(more: &str, access: &Access) -> Vec<Problem> {
    load(&connector(&[more]), &Properties::new(), &Document::default(), access).err().expect("it is refused")
}

#[test]
fn a_plain_connector_appends_and_takes_over() {
    let (config, unused) = accepted(&["tasks.max=2\niceberg.tables.upsert-mode-enabled=true\n"]);
    assert_eq!(unused, ["tasks.max", "iceberg.tables.upsert-mode-enabled"]);
    let table = config.table_for("shop.public.orders");
    assert_eq!(table, TableName::new("Lake", "Orders"));
    let settings = config.settings_of(&table);
    assert_eq!((settings.mode, settings.start), (Some(Mode::Append), Some(Start::Connect)));
    assert!(settings.creation.is_forbidden);
    assert_eq!((config.commit_interval.as_secs(), config.catalog.name.as_str()), (300, "iceberg"));
    assert_eq!(config.takeover.unwrap().offsets_group, "connect-orders");
    assert_eq!(config.connector.unwrap()["tasks.max"], "2");
}

#[test]
fn tabular_upserts_and_keeps_its_offsets_elsewhere() {
    let on_delete = |more: &str| {
        let (config, _) = accepted(&[TABULAR, DEBEZIUM, more]);
        assert_eq!(config.takeover.as_ref().unwrap().offsets_group, "cg-control-orders");
        let settings = config.settings_of(&TableName::new("Lake", "Orders"));
        assert_eq!(settings.mode, Some(Mode::Upsert));
        settings.layout.as_ref().unwrap().on_delete
    };
    assert_eq!(on_delete("iceberg.tables.cdc-field=_cdc.op"), OnDelete::Apply);
    assert_eq!(on_delete("iceberg.tables.upsert-mode-enabled=true"), OnDelete::Write);
}

#[test]
fn routes_by_the_target() {
    let pattern = "transforms.cdc.cdc.target.pattern=Lake.{db}_{table}\niceberg.tables.route-field=_cdc.target\n";
    let (config, _) = accepted(&[DEBEZIUM, DYNAMIC, pattern]);
    assert_eq!(config.table_for("erp.Sales.dbo.Items").to_string(), "lake.dbo_items");
    let (config, _) =
        accepted(&[DEBEZIUM, pattern, "topics=\ntopics.regex=.*\niceberg.table.Lake.Orders.route-regex=.*_orders"]);
    assert_eq!(config.table_for("shop.public.orders").to_string(), "Lake.Orders");
    assert!(config.wants("shop.public.orders") && !config.wants("shop.public.items"));
}

#[test]
fn refuses_with_the_key_and_the_reason() {
    for (line, reason) in [
        ("iceberg.tables.evolve-schema-enable=true", "did you mean iceberg.tables.evolve-schema-enabled"),
        ("iceberg.catalog.s3.endpont=x", "did you mean iceberg.catalog.s3.endpoint"),
        ("consumer.override.max.pol.records=1", "did you mean consumer.override.max.poll.records"),
        ("iceberg.table.Lake.Order.commit-branch=x", "no table `Lake.Order`"),
        ("iceberg.tables=a.b,a.c", "every table"),
        ("iceberg.catalog.type=hive", "REST endpoint"),
        ("iceberg.catalog.token=${vault:a:b}", "provider `vault`"),
        ("consumer.override.ssl.truststore.location=trust.jks", "PEM"),
        ("value.converter=io.confluent.connect.protobuf.ProtobufConverter", "JSON and Avro"),
        ("transforms.x.type=RegexRouter", "no transform"),
    ] {
        let problems = refused(line, &Access::All);
        assert_eq!(problems.len(), 1, "{problems:?}");
        assert!(line.starts_with(&format!("{}=", problems[0].key)), "{problems:?}");
        assert!(problems[0].message.contains(reason), "{problems:?}");
    }
}

#[test]
fn the_connector_outranks_the_operator_who_outranks_the_worker() {
    let worker = properties(
        "bootstrap.servers=worker:9092\nsecurity.protocol=SSL\nconsumer.security.protocol=SASL_SSL\ngroup.id=cluster
         consumer.sasl.jaas.config=a.PlainLoginModule required username='u' password=\"p;\\\\\"é=\";",
    );
    let base = Document::parse("[kafka]\nbrokers = 'operator:9092'\n[commit]\ninterval = '7s'").unwrap();
    let (config, _) = load(&connector(&[]), &worker, &base, &Access::All).unwrap();
    assert_eq!((config.kafka.brokers.as_deref(), config.commit_interval.as_secs()), (Some("operator:9092"), 7));
    assert_eq!(config.kafka.properties["security.protocol"], "SASL_SSL");
    assert_eq!(config.kafka.properties["sasl.password"], "p;\"é=");
    assert_eq!(config.takeover.unwrap().group, "connect-orders");

    let limited = Access::Only { variables: Vec::new(), paths: Vec::new() };
    let elsewhere = connector(&["consumer.override.bootstrap.servers=other:9092"]);
    let (config, _) = load(&elsewhere, &worker, &base, &limited).unwrap();
    assert_eq!(config.kafka.brokers.as_deref(), Some("other:9092"));
    assert!(config.kafka.properties.is_empty());
}

#[test]
fn limited_access_covers_every_local_file() {
    let directory = tempfile::tempdir().unwrap();
    let (open, closed) = (directory.path().join("open"), directory.path().join("closed"));
    for place in [&open, &closed] {
        std::fs::create_dir(place).unwrap();
        std::fs::write(place.join("keys"), "token=from a file").unwrap();
    }
    std::os::unix::fs::symlink(&closed, open.join("link")).unwrap();
    std::os::unix::fs::symlink(closed.join("new"), open.join("dangling")).unwrap();
    let access = Access::Only { variables: vec!["SHOP_*".into()], paths: vec![open.clone()] };
    let open = open.display().to_string();
    for line in [
        "iceberg.catalog.token=${env:PATH}",
        "iceberg.catalog.token=${file:OPEN/../closed/keys:token}",
        "iceberg.catalog.token=${file:OPEN/link/keys:token}",
        "iceberg.catalog.token=${dir:OPEN:../closed/keys}",
        "iceberg.catalog.ssl.ca-file=OPEN-not/keys",
        "iceberg.catalog.location-root=file://OPEN/missing/../../closed",
        "iceberg.catalog.type=jdbc\niceberg.catalog.uri=jdbc:sqlite:OPEN/dangling",
        "iceberg.catalog.type=jdbc\niceberg.catalog.uri=jdbc:postgresql://localhost/a?sslkey=OPEN/link/keys",
        "iceberg.tables.write-props.write.data.path=OPEN/link/data",
        "iceberg.kafka.ssl.keystore.type=PEM\niceberg.kafka.ssl.keystore.location=OPEN/link/keys",
        "frazil.defaults={properties = {'write.metadata.path' = 'OPEN/link'}}",
    ] {
        let problems = refused(&line.replace("OPEN", &open), &access);
        assert!(problems[0].message.contains("has not allowed"), "{line}: {problems:?}");
    }
    assert!(refused("frazil.kafka.properties.plugin.library.paths=x", &access)[0].message.contains("may set only"));
    let allowed =
        format!("iceberg.catalog.token=${{file:{open}/keys:token}}\niceberg.catalog.location-root={open}/a/b");
    let (config, _) = load(&connector(&[&allowed]), &Properties::new(), &Document::default(), &access).unwrap();
    assert_eq!(config.catalog.properties["token"], "from a file");
    assert!(config.catalog.access.check_path(&closed).is_err());
}

#[test]
fn the_operators_catalog_is_trusted_and_stays_as_it_is() {
    let access = Access::Only { variables: vec!["AWS_*".into(), "AZURE_TENANT_ID".into()], paths: Vec::new() };
    assert!(access.check_identity("AWS_*").is_ok() && access.check_identity("AZURE_*").is_err());
    let mut keys = connector(&[]);
    keys.retain(|key, _| !key.starts_with("iceberg.catalog."));
    let (config, _) = load(&keys, &Properties::new(), &Document::default(), &access).unwrap();
    assert!(matches!(config.catalog.access, Access::All));
    keys.insert("iceberg.hadoop.fs.s3a.endpoint".into(), "http://localhost:9000".into());
    assert!(load(&keys, &Properties::new(), &Document::default(), &access).is_err());
    let hostless = "iceberg.catalog.type=jdbc\niceberg.catalog.uri=jdbc:postgresql:///lake";
    assert!(refused(hostless, &access)[0].message.contains("name a host"));
}

#[test]
fn without_access_references_stay_references() {
    let keys = connector(&[
        "iceberg.catalog.token=${file:/nowhere:token}\nvalue.converter.basic.auth.user.info=${env:U}:${env:P}",
    ]);
    let toml = translate(&keys, &Properties::new(), &Document::default(), None).unwrap().document.to_toml().unwrap();
    for line in ["token = \"${properties:/nowhere:token}\"", "username = \"${env:U}\"", "password = \"${env:P}\""] {
        assert!(toml.contains(line), "{toml}");
    }
}

#[test]
fn reads_the_three_forms_of_a_file() {
    let expected = properties("name : a\ntasks.max = \\\n  2\n# a comment");
    assert_eq!(file::parse_json(r#"{"name": "a", "config": {"tasks.max": 2}}"#).unwrap(), expected);
    assert_eq!(file::parse_json(r#"{"name": "a", "tasks.max": "2", "topics": null}"#).unwrap(), expected);
    assert!(file::parse_json(r#"{"name": "a", "config": {"name": "b"}}"#).is_err());
}

#[test]
fn knows_a_secret() {
    assert!(is_secret("iceberg.catalog.s3.secret-access-key", "x"));
    assert!(is_secret("value.converter.basic.auth.user.info", "${env:USER}:x"));
    assert!(is_secret("iceberg.catalog.uri", "jdbc:postgresql://u:x@${env:HOST}/a"));
    assert!(!is_secret("iceberg.catalog.token", "${env:TOKEN}") && !is_secret("key.converter", "JsonConverter"));
}

#[test]
fn the_manual_lists_every_known_key() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/migration.md")).unwrap();
    let names = known_keys().iter().map(|key| key.name).chain(known::WITHOUT_MEANING.map(|(name, _)| name));
    let missing: Vec<&str> = names.filter(|name| !manual.contains(&format!("`{name}`"))).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
