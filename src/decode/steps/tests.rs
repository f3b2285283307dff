//! Tests of the steps, through a decoder.

use serde_json::{Value, json};

use crate::decode::Fault;
use crate::decode::harness::Harness;

const APPEND: &str = "mode = 'append'\nlayout.rows = 'record'";
const UPSERT: &str = "mode = 'upsert'\nlayout.rows = 'unwrapped'";

fn harness(settings: &str, steps: &[&str], avro_schema: &str) -> Harness {
    let mut toml = format!("types.mapping = 'connect'\n[defaults]\n{settings}\n");
    for (number, step) in steps.iter().enumerate() {
        toml.push_str(&format!("layout.steps.{number} = {{ {step} }}\n"));
    }
    Harness::new(&toml, avro_schema)
}

fn rows(harness: &mut Harness) -> Vec<Value> {
    harness.rows().iter().map(|(_, row)| serde_json::from_str(row).unwrap()).collect()
}

fn row(settings: &str, steps: &[&str], value: &str) -> Result<Value, Fault> {
    let mut harness = harness(settings, steps, "");
    harness.feed(None, Some(value.as_bytes()))?;
    Ok(rows(&mut harness).pop().unwrap_or_default())
}

fn envelope(op: &str, row: &str) -> Vec<u8> {
    let side = if op == "d" { "before" } else { "after" };
    let source = r#""source":{"connector":"postgresql","db":"shop","schema":"public","table":"orders"}"#;
    format!(r#"{{"{side}":{row},{source},"op":"{op}","ts_ms":5}}"#).into_bytes()
}

#[test]
fn each_step_gives_what_its_transform_gives() {
    let time = |more: &str| format!("do = 'timestamp', field = 'a', {more}");
    let cases: Vec<(String, &str, Value)> = vec![
        (time("to = 'timestamp', unit = 'seconds'"), r#"{"a":90}"#, json!({"a": "1970-01-01T00:01:30.000000+00:00"})),
        (time("to = 'date'"), r#"{"a":-1}"#, json!({"a": "1969-12-31T00:00:00.000000+00:00"})),
        (time("to = 'string', format = 'yyyy/MM/dd'"), r#"{"a":86400000}"#, json!({"a": "1970/01/02"})),
        (time("to = 'unix', format = 'HH:mm', unit = 'seconds'"), r#"{"a":"01:00"}"#, json!({"a": 3600})),
        (
            "do = 'cast', fields = 'a:int32,b:string,c:boolean,d:float64,e:int8'".into(),
            r#"{"a":-1.9,"b":1e7,"c":"TRUE","d":" 2.5","e":true}"#,
            json!({"a": -1, "b": "1.0E7", "c": true, "d": 2.5, "e": 1}),
        ),
        (
            "do = 'mask', fields = 'a,b,c,d'".into(),
            r#"{"a":"x","b":7,"c":true,"d":null,"e":1}"#,
            json!({"a": "", "b": 0, "c": false, "e": 1}),
        ),
        ("do = 'mask', fields = 'a,b', replacement = '9'".into(), r#"{"a":"x","b":7}"#, json!({"a": "9", "b": 9})),
        (
            "do = 'select', exclude = 'c', rename = 'a:b,b:a'".into(),
            r#"{"a":1,"b":"x","c":3}"#,
            json!({"b": 1, "a": "x"}),
        ),
        ("do = 'flatten', delimiter = '_'".into(), r#"{"a":{"b":{"c":1},"d":[2]}}"#, json!({"a_b_c": 1, "a_d": [2]})),
        ("do = 'extract', path = 'a,b'".into(), r#"{"a":{"b":{"c":1}}}"#, json!({"c": 1})),
        ("do = 'extract', path = 'a'".into(), r#"{"a":null}"#, Value::Null),
        ("do = 'hoist', field = 'w'".into(), r#"{"a":1}"#, json!({"w": {"a": 1}})),
        ("do = 'copy', from = 'a', to = 'b'".into(), r#"{"a":1}"#, json!({"a": 1, "b": 1})),
        ("do = 'skip', if_topic = 'a\\..'".into(), "not JSON", Value::Null),
        ("do = 'mask', fields = 'a', if_header = 'h'".into(), r#"{"a":1}"#, json!({"a": 1})),
        (
            "do = 'dms'".into(),
            r#"{"data":{"a":1},"metadata":{"operation":"load","timestamp":"t","schema-name":"s","table-name":"n"}}"#,
            json!({"a": 1, "_cdc": {"op": "I", "ts": "t", "source": "s.n"}}),
        ),
    ];
    for (step, value, expected) in cases {
        assert_eq!(row(APPEND, &[step.as_str()], value), Ok(expected), "{step}");
    }
}

#[test]
fn a_value_that_fails_a_step_is_a_bad_record_and_is_not_quoted() {
    for (step, value, cause) in [
        ("do = 'cast', fields = 'a:int8'", r#"{"a":777}"#, "cannot be cast to int8"),
        ("do = 'cast', fields = 'a:int64'", r#"{"a":"777x"}"#, "cannot be cast to int64"),
        ("do = 'cast', fields = 'a:float32'", r#"{"a":777e70}"#, "cannot be cast to float"),
        ("do = 'timestamp', field = 'a', to = 'timestamp'", r#"{"a":1777000000000000}"#, "years 1 to 9999"),
        ("do = 'timestamp', field = 'a', to = 'date', format = 'yyyy-MM'", r#"{"a":"1777-13"}"#, "`format`"),
        ("do = 'mask', fields = 'a', replacement = 'x'", r#"{"a":777}"#, "`replacement`"),
        ("do = 'select', rename = 'b:a'", r#"{"a":777,"b":1}"#, "the same name"),
    ] {
        let Err(Fault::Bad(said)) = row(APPEND, &[step], value) else { panic!("{step}") };
        assert!(said.contains("\"a\"") && said.contains(cause) && !said.contains("777"), "{said}");
    }
}

#[test]
fn a_time_gets_its_type_after_nulls() {
    let mut harness = harness(APPEND, &["do = 'timestamp', field = 'a', to = 'timestamp'"], "");
    for value in [r#"{"n":1,"a":null}"#, r#"{"n":2,"a":1}"#] {
        harness.feed(None, Some(value.as_bytes())).unwrap();
    }
    assert_eq!(rows(&mut harness), [json!({"n": 1}), json!({"n": 2, "a": "1970-01-01T00:00:00.001000+00:00"})]);
}

#[test]
fn text_becomes_maps() {
    let text = "mode = 'append'\nlayout.rows = 'text'";
    let value = r#"{"n":1,"none":null,"o":{"a":{ "b" : 1.50 },"c":null},"mixed":[1,"x"],"op":"c"}"#;
    let expected = json!({"n": 1, "o": {"a": "{\"b\":1.5}", "c": "null"}, "mixed": ["1", "x"], "op": "c"});
    assert_eq!(row(text, &["do = 'json_to_map'"], value), Ok(expected));
    assert_eq!(row(text, &["do = 'hoist', field = 'line'"], "a \"b"), Ok(json!({"line": "a \"b"})));
}

#[test]
fn a_document_gets_its_own_types() {
    let text = |name: &str| json!({"type": "string", "field": name});
    let source = json!({"type": "struct", "field": "source", "fields": [text("connector")]});
    let schema = json!({"type": "struct", "fields": [text("before"), text("after"), source, text("op")]});
    let event = |op: &str, after: Option<&str>| {
        let payload = json!({"before": null, "after": after, "source": {"connector": "mongodb"}, "op": op});
        json!({"schema": schema, "payload": payload}).to_string()
    };
    let document = r#"{"_id": {"$oid": "a1"},"n": {"$numberLong": "5"},"x": NaN,"s": "NaN",
        "in": [{"at": {"$date": -1000}},{"at": null}],"none": null}"#;
    let mut harness = harness("mode = 'append'\nlayout.rows = 'unwrapped'\nlayout.documents = 'lists'", &[], "");
    harness.feed(None, Some(event("c", Some(document)).as_bytes())).unwrap();
    let times = json!([{"at": "1969-12-31T23:59:59.000000+00:00"}, {"at": null}]);
    assert_eq!(rows(&mut harness), [json!({"_id": "a1", "n": 5, "x": "NaN", "s": "NaN", "in": times})]);
    assert!(harness.feed(None, Some(event("u", None).as_bytes())).is_err());
    assert!(harness.feed(None, Some(event("c", Some(r#"{"l": [1,"a"]}"#)).as_bytes())).is_err());
}

#[test]
fn avro_decodes_as_it_does_without_steps() {
    use apache_avro::types::Value as Avro;
    let schema = r#"{"type":"record","name":"r","fields":[
        {"name":"u","type":["null","int","string"]},
        {"name":"m","type":{"type":"map","values":"bytes"}},
        {"name":"l","type":{"type":"array","items":"float"}},
        {"name":"t","type":{"type":"long","logicalType":"timestamp-millis"}}]}"#;
    let value = Avro::Record(vec![
        ("u".into(), Avro::Union(2, Box::new(Avro::String("é\"".into())))),
        ("m".into(), Avro::Map([("k".to_owned(), Avro::Bytes(vec![0, 255]))].into())),
        ("l".into(), Avro::Array(vec![Avro::Float(1.1), Avro::Float(-0.0), Avro::Float(f32::NAN)])),
        ("t".into(), Avro::TimestampMillis(-1)),
    ]);
    let datum = apache_avro::to_avro_datum(&apache_avro::Schema::parse_str(schema).unwrap(), value).unwrap();
    let message = [&[0_u8, 0, 0, 0, 1][..], &datum[..]].concat();
    let decoded = |steps: &[&str]| {
        let mut harness = harness(APPEND, steps, schema);
        harness.feed(None, Some(message.as_slice())).unwrap();
        harness.rows()
    };
    assert_eq!(decoded(&["do = 'select'"]), decoded(&[]));
}

#[test]
fn the_kafka_key_follows_a_rename_and_fills_no_masked_column() {
    let key = Some(&br#"{"id":7}"#[..]);
    let mut renamed = harness(UPSERT, &["do = 'select', rename = 'id:n'"], "");
    renamed.feed(key, Some(envelope("c", r#"{"id":7,"v":1}"#).as_slice())).unwrap();
    assert_eq!(rows(&mut renamed), [json!({"n": 7, "v": 1})]);

    let (mask, delete) = (["do = 'mask', fields = 'id'"], envelope("d", r#"{"id":7,"v":1}"#));
    assert!(matches!(harness(UPSERT, &mask, "").feed(key, Some(delete.as_slice())), Err(Fault::Refused(_))));
    let mut masked = harness(&format!("{UPSERT}\nkey = 'v'"), &mask, "");
    masked.feed(key, Some(delete.as_slice())).unwrap();
    assert_eq!(rows(&mut masked), [json!({"id": 0, "v": 1})]);
}
