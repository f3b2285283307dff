//! Tests of how a connector's keys translate into settings.

use toml::{Table, Value};

use super::keys::Problem;
use super::known::{is_secret, known_keys};
use super::{load, translate, *};
use crate::config::{
    Access, ApicurioId, Config, Document, Framing, Mode, OnDelete, Properties, RegistryLogin, Start, TableName,
};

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
        ("value.converter=StringConverter", "text is not a row"),
        ("iceberg.catalog.type=hadoop", "not supported"),
        ("iceberg.catalog.token=${vault:a:b}", "provider `vault`"),
        ("consumer.override.ssl.truststore.type=BCFKS", "pkcs12"),
        ("value.converter=com.example.XmlConverter", "JSON, Avro and Protobuf"),
        ("iceberg.hadoop.fs.s3a.server-side-encryption-algorithm=SSE-KMS", "s3.sse"),
    ] {
        let problems = refused(line, &Access::All);
        assert_eq!(problems.len(), 1, "{problems:?}");
        assert!(line.starts_with(&format!("{}=", problems[0].key)), "{problems:?}");
        assert!(problems[0].message.contains(reason), "{problems:?}");
    }
}

#[test]
fn an_unlisted_transform_is_ignored_unless_it_looks_misspelt() {
    assert_eq!(accepted(&["transforms.x.type=RegexRouter"]).1, ["transforms.x.type"]);
    let problems = refused(&format!("{DEBEZIUM}transforms.CDC.type=RegexRouter"), &Access::All);
    assert!(problems[0].message.ends_with("no transform that `transforms` lists; did you mean cdc?"), "{problems:?}");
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

#[test]
fn an_alias_names_the_sink_unless_the_two_would_differ() {
    let offsets_group =
        |more: &str| accepted(&["connector.class=IcebergSink\n", more]).0.takeover.unwrap().offsets_group;
    assert_eq!(offsets_group("value.converter=Json"), "connect-orders");
    assert_eq!(offsets_group(&DEBEZIUM.replace("org.apache", "io.tabular")), "cg-control-orders");
    let problems = refused("connector.class=IcebergSinkConnector\niceberg.tables.cdc-field=op", &Access::All);
    assert!(problems[0].message.contains("io.tabular.iceberg.connect.IcebergSinkConnector"), "{problems:?}");
}

fn with_converter(class: &str, keys: &str) -> String {
    keys.lines()
        .fold(format!("value.converter={class}\n"), |all, line| format!("{all}value.converter.{}\n", line.trim()))
}

#[test]
fn confluents_registry_with_oauth_and_stores() {
    let keys = "schema.registry.url=https://registry
        optional.for.nullables=true
        bearer.auth.credentials.source=OAUTHBEARER
        bearer.auth.issuer.endpoint.url=https://issuer/token
        bearer.auth.client.id=frazil
        bearer.auth.client.secret=hunter2
        bearer.auth.logical.cluster=lsrc-1
        schema.registry.ssl.truststore.location=trust.jks
        schema.registry.ssl.keystore.location=client.p12
        schema.registry.ssl.keystore.password=changeit";
    let registry =
        accepted(&[&with_converter("io.confluent.connect.protobuf.ProtobufConverter", keys)]).0.registry.unwrap();
    assert!(matches!(registry.login, RegistryLogin::OAuth { client_secret, .. } if client_secret == "hunter2"));
    assert_eq!(registry.headers["target-sr-cluster"], "lsrc-1");
    assert_eq!(registry.truststore.unwrap().path, "trust.jks");
    assert_eq!(registry.keystore.unwrap().password.unwrap(), "changeit");
}

#[test]
fn apicurios_converter_says_which_id_it_writes() {
    let id = |version: &str, more: &str| {
        let keys = format!("apicurio.registry.url=http://r/apis/registry/{version}\napicurio.registry.{more}");
        accepted(&[&with_converter("io.apicurio.registry.utils.converter.AvroConverter", &keys)]).0.registry.unwrap().id
    };
    assert!(id("v2", "as-confluent=true") == Some(ApicurioId::Global));
    assert!(id("v2", "use-id=contentId") == Some(ApicurioId::Content));
    assert!(id("v3", "headers.enabled=false") == Some(ApicurioId::Content));
}

#[test]
fn a_posted_connector_gets_the_workers_aws_identity_only_where_that_is_allowed() {
    let glue = with_converter(
        "com.amazonaws.services.schemaregistry.kafkaconnect.AWSKafkaAvroConverter",
        "region=eu-west-1\nregistry.name=shop\navroRecordType=GENERIC_RECORD",
    );
    let msk = "consumer.override.sasl.mechanism=OAUTHBEARER
        consumer.override.sasl.login.callback.handler.class=software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler
        consumer.override.sasl.jaas.config=a.OAuthBearerLoginModule required awsRoleArn=\"arn:role\";";
    let (config, _) = accepted(&[&glue, msk]);
    assert!(config.registry.is_some_and(|own| own.framing == Framing::Glue && own.region.unwrap() == "eu-west-1"));
    assert_eq!(config.kafka.properties["sasl.mechanism"], "AWS_MSK_IAM");
    assert_eq!(config.kafka.properties["sasl.aws.role.arn"], "arn:role");
    let limited = Access::Only { variables: Vec::new(), paths: Vec::new() };
    for keys in [&glue, msk] {
        assert!(refused(keys, &limited)[0].message.contains("AWS_*"));
    }
}

#[test]
fn the_operators_registry_credentials_stay_with_its_registry() {
    let limited = Access::Only { variables: Vec::new(), paths: Vec::new() };
    let elsewhere = connector(&[&with_converter("AvroConverter", "schema.registry.url=http://other")]);
    for own in [
        "token_url = 'http://t'\nclient_id = 'a'\nclient_secret = 'b'\nheaders.k = 'v'\nkeystore = 'k'",
        "framing = 'glue'",
    ] {
        let base = Document::parse(&format!("[schema_registry]\nurl = 'http://own'\n{own}")).unwrap();
        let registry = load(&elsewhere, &Properties::new(), &base, &limited).unwrap().0.registry.unwrap();
        assert!(matches!(registry.login, RegistryLogin::None) && registry.framing == Framing::Confluent);
        assert!(registry.headers.is_empty() && registry.keystore.is_none());
    }
}

#[test]
fn kafkas_stores_and_oauth_extensions() {
    let (config, _) = accepted(&["consumer.override.ssl.truststore.location=trust.jks
        consumer.override.ssl.truststore.password=changeit
        consumer.override.sasl.jaas.config=a.B required extension_logicalCluster='lkc-1' extension_identityPoolId='pool-2';"]);
    assert_eq!(config.kafka.properties["ssl.truststore.password"], "changeit");
    assert_eq!(config.kafka.properties["sasl.oauthbearer.extensions"], "logicalCluster=lkc-1,identityPoolId=pool-2");
}

#[test]
fn the_two_converters_must_agree_on_their_registry() {
    let apicurio = "io.apicurio.registry.utils.converter.AvroConverter";
    let url = "apicurio.registry.url=http://r/apis/registry/v2";
    for (key, value, setting) in [
        (
            with_converter(apicurio, &format!("{url}\napicurio.registry.use-id=contentId")),
            with_converter(apicurio, url),
            "id",
        ),
        (with_converter("Avro", "schema.registry.url=http://r"), with_converter("AWSKafkaAvro", "region=a"), "framing"),
        (
            with_converter("Avro", "schema.registry.url=http://a"),
            with_converter("Avro", "schema.registry.url=http://b"),
            "url",
        ),
    ] {
        let problems = refused(&(key.replace("value.converter", "key.converter") + &value), &Access::All);
        assert!(problems[0].message.ends_with(&format!("their {setting} differs")), "{problems:?}");
    }
}

/// Each transform is a class, with its options after it.
fn chain(transforms: &[&[&str]]) -> String {
    let names: Vec<String> = (0..transforms.len()).map(|number| format!("t{number}")).collect();
    let mut text = format!("transforms={}\n", names.join(","));
    for (name, transform) in names.iter().zip(transforms) {
        text.push_str(&format!("transforms.{name}.type={}\n", transform[0]));
        for option in &transform[1..] {
            text.push_str(&format!("transforms.{name}.{option}\n"));
        }
    }
    text
}

fn translated(more: &[&str]) -> Table {
    translate(&connector(more), &Properties::new(), &Document::default(), None).unwrap().document.root
}

/// What the layout's steps do, in order.
fn steps(more: &[&str]) -> String {
    accepted(more);
    let root = translated(more);
    let steps = root["defaults"]["layout"].get("steps").and_then(Value::as_table).cloned().unwrap_or_default();
    steps.values().filter_map(|step| step["do"].as_str()).collect::<Vec<_>>().join(" ")
}

#[test]
fn only_what_can_change_a_row_becomes_a_step() {
    let to_key: &[&str] = &["ValueToKey", "fields=id"];
    let of_key: &[&str] = &["org.apache.kafka.connect.transforms.ExtractField$Key", "field=id"];
    let (debezium, insert): (&[&str], &[&str]) = (&["DebeziumTransform"], &["InsertField$Value", "offset.field=at"]);
    let upserts = format!("{TABULAR}iceberg.tables.upsert-mode-enabled=true\n");
    assert_eq!(steps(&[&chain(&[debezium, insert, to_key, of_key])]), "");
    assert_eq!(steps(&[&chain(&[of_key, debezium])]), "extract add");
    assert_eq!(steps(&[&chain(&[to_key, of_key]), &upserts]), "key_from extract");
    assert_eq!(steps(&[&chain(&[to_key]), &upserts, "iceberg.tables.default-id-columns=id"]), "");
    assert_eq!(steps(&[&chain(&[insert]), &upserts, "iceberg.tables.default-id-columns=at"]), "add");
    assert_eq!(steps(&[&chain(&[&["ReplaceField$Value", "whitelist=id"], insert])]), "select add");

    let predicates = "predicates=p,q\npredicates.p.type=TopicNameMatches\npredicates.p.pattern=a.*
                      predicates.q.type=RecordIsTombstone\n";
    let filters = chain(&[&["Filter", "predicate=q"], &["Filter", "predicate=p", "negate=true"]]);
    assert_eq!(steps(&[&filters, predicates]), "skip");
    assert_eq!(steps(&[&chain(&[&["DebeziumTransform", "predicate=p"]]), predicates]), "keep_envelope add");
}

#[test]
fn a_route_follows_from_the_topic_only_while_no_transform_changes_its_field() {
    let value = |later: &[&str], field: &str| {
        let transforms = chain(&[&["DebeziumTransform"], later]);
        let root = translated(&[&transforms, DYNAMIC, &format!("iceberg.tables.route-field={field}")]);
        root["routing"].get("value").and_then(Value::as_str).map(String::from)
    };
    assert_eq!(value(&["Flatten$Value", "delimiter=_"], "_cdc_target").as_deref(), Some("{db}.{table}"));
    assert_eq!(value(&["ReplaceField$Value", "renames=_cdc:c"], "c.target").as_deref(), Some("{db}.{table}"));
    assert_eq!(value(&["MaskField$Value", "fields=_cdc"], "_cdc.target"), None);
    assert_eq!(value(&["Flatten$Value"], "region"), None);
}

#[test]
fn without_a_route_field_every_table_has_the_topics() {
    let root = translated(&["iceberg.tables=a.b,a.c\ntopics=x, y"]);
    for table in ["a.b", "a.c"] {
        assert_eq!(root["tables"][table]["topics"], Value::from(vec!["x", "y"]));
    }
}

#[test]
fn refuses_a_transform_that_would_not_be_exact() {
    let cases: [(&[&[&str]], &str, &str); 7] = [
        (&[&["com.example.Cast$Value", "spec=a:string"]], "t0.type", "is not supported"),
        (&[&["Cast$Value", "spec=string"]], "t0.spec", "must name a field"),
        (&[&["TimestampConverter$Value", "field=a", "target.type=Date", "format=YYYY"]], "t0.format", "`Y`"),
        (&[&["Filter"]], "t0.type", "every record"),
        (&[&["JsonToMapTransform"]], "t0.type", "StringConverter"),
        (&[&["Flatten$Value"], &["DebeziumTransform"]], "t1.type", "put it first"),
        (&[&["ValueToKey", "fields=op"], &["DebeziumTransform"]], "t0.type", "after the unwrapping"),
    ];
    for (transforms, key, reason) in cases {
        let problems = refused(&chain(transforms), &Access::All);
        assert!(problems.len() == 1 && problems[0].key.ends_with(key), "{problems:?}");
        assert!(problems[0].message.contains(reason), "{problems:?}");
    }
}
