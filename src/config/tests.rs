//! Examples of settings as people write them, and of the errors that they get.

use std::time::Duration;

use super::Config;
use super::document::Document;
use super::naming::TableName;
use super::readers::DeleteFormat;
use crate::error::{ErrorKind, Result};

fn load(text: &str, sets: &[&str]) -> Result<Config> {
    let mut document = Document::parse(text)?;
    for set in sets {
        document.assign(set)?;
    }
    Config::from_document(document)
}

fn refusal(text: &str) -> String {
    let error = load(text, &[]).err().expect("it is refused");
    assert_eq!(error.kind, ErrorKind::BadSetting);
    error.to_string()
}

#[test]
fn accepts_settings_as_people_write_them() {
    let config = load("[commit]\r\ninterval = '10 Seconds'\r\n[memory]\r\nlimit = '1GB'\r\n[kafka]\r\ntopics = 'a, b'\r\n[defaults]\r\ndeletes = 'Vector'\r\npartition_by = 'bucket(4, id), days(at)'", &[]).unwrap();
    assert_eq!(config.commit_interval, Duration::from_secs(10));
    assert_eq!(config.memory_limit, 1_000_000_000);
    assert_eq!(config.kafka.topics, ["a", "b"]);
    assert_eq!(config.defaults.deletes, Some(DeleteFormat::Vector));
    assert_eq!(config.defaults.partition_by.as_ref().unwrap().len(), 2);
}

#[test]
fn suggests_the_nearest_key() {
    assert!(refusal("[commit]\nintervall = '1s'").contains("did you mean `commit.interval`"));
    assert!(refusal("[history]\ndaily_tag = 1").contains("did you mean `history.daily_tags`"));
}

#[test]
fn a_syntax_error_does_not_quote_its_line() {
    let message = refusal("\n\npassword = \"hunter2");
    assert!(message.starts_with("line 3") && !message.contains("hunter2"), "{message}");
}

#[test]
fn set_overrides_the_file_with_or_without_quotes() {
    let file =
        "[kafka]\nproperties = { 'sasl.password' = 'old' }\n[tables.'a.b']\ndeletes = 'vector'\nsoft_deletes = true";
    let config = load(file, &["kafka.properties.sasl.password=1e3", "tables.a.b.deletes=rewrite"]).unwrap();
    assert_eq!(config.kafka.properties["sasl.password"], "1e3");
    let table = config.settings_of(&TableName::new("a", "b"));
    assert_eq!((table.deletes, table.soft_deletes), (Some(DeleteFormat::Rewrite), true));
}

#[test]
fn readers_pick_the_format() {
    let pick = |readers: &str| load("", &[&format!("defaults.readers={readers}")]).unwrap().defaults.deletes.unwrap();
    assert_eq!(pick("snowflake,clickhouse"), DeleteFormat::Position);
    assert_eq!(pick("databricks"), DeleteFormat::Vector);
    assert_eq!(pick("databricks,athena"), DeleteFormat::Rewrite);
    assert!(
        refusal("[defaults]\nreaders = 'snowflake'\ndeletes = 'equality'").contains("snowflake cannot read equality")
    );
}

#[test]
fn topics_become_portable_names() {
    let config = load("", &[]).unwrap();
    for (topic, table) in [
        ("shop.public.orders", "shop_public.orders"),
        ("cdc.My-Schema.a.b", "cdc_my_schema.a_b"),
        ("a.b", "a.b"),
        ("clicks", "default.clicks"),
        ("../../x", "___.____x"),
    ] {
        assert_eq!(config.table_for(topic).to_string(), table);
    }
}
