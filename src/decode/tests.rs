//! The decoders against serde_json and apache-avro, on generated input.

use apache_avro::types::Value as Avro;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::cursor::Cursor;
use super::fault::Fault;
use super::harness::Harness;

fn text(rng: &mut StdRng) -> String {
    let pieces = ["a", "plain text", "\"", "\\", "/", "\n", "\u{1}", "\u{7f}", "é", "\u{2028}", "🎉", "{}"];
    (0..rng.random_range(0..6)).map(|_| *pieces.choose(rng).unwrap()).collect()
}

fn long(rng: &mut StdRng) -> i64 {
    rng.random::<i64>() >> rng.random_range(0..64)
}

fn double(rng: &mut StdRng) -> f64 {
    Some(f64::from_bits(rng.random()))
        .filter(|value| value.is_finite() && rng.random())
        .unwrap_or(rng.random_range(-9.0..9.0))
}

fn any_json(rng: &mut StdRng, depth: u32) -> Value {
    match rng.random_range(0..if depth == 0 { 5 } else { 7 }) {
        0 => Value::Null,
        1 => rng.random::<bool>().into(),
        2 => long(rng).into(),
        3 => double(rng).into(),
        4 => text(rng).into(),
        5 => (0..rng.random_range(0..4)).map(|_| any_json(rng, depth - 1)).collect(),
        _ => (0..rng.random_range(0..4)).map(|field| (format!("f{field}"), any_json(rng, depth - 1))).collect(),
    }
}

fn damage(rng: &mut StdRng, bytes: &mut Vec<u8>, alphabet: &[u8]) {
    let (at, byte) = (rng.random_range(0..bytes.len()), *alphabet.choose(rng).unwrap());
    match rng.random_range(0..3) {
        0 => bytes[at] = byte,
        1 => bytes.insert(at, byte),
        _ => drop(bytes.remove(at)),
    }
}

/// A column of mixed values holds their JSON text, and an absent field reads as null.
fn holds(got: &Value, sent: &Value) -> bool {
    match (got, sent) {
        (Value::Object(got), Value::Object(sent)) => got
            .keys()
            .chain(sent.keys())
            .all(|name| holds(got.get(name).unwrap_or(&Value::Null), sent.get(name).unwrap_or(&Value::Null))),
        (Value::Array(got), Value::Array(sent)) => {
            got.len() == sent.len() && got.iter().zip(sent).all(|(got, sent)| holds(got, sent))
        }
        (Value::Number(got), Value::Number(sent)) if sent.is_f64() => got.as_f64() == sent.as_f64(),
        (Value::String(got), sent) if !sent.is_string() => {
            serde_json::from_str::<Value>(got).is_ok_and(|got| got == *sent)
        }
        _ => got == sent,
    }
}

#[test]
fn accepts_the_json_that_serde_json_accepts() {
    let rng = &mut StdRng::seed_from_u64(1);
    let mut refused = 0;
    for _ in 0..20_000 {
        let value = json!([any_json(rng, 3)]);
        let mut bytes =
            if rng.random() { serde_json::to_vec(&value) } else { serde_json::to_vec_pretty(&value) }.unwrap();
        damage(rng, &mut bytes, b"{}[],:\"\\u0123456789deE+-. \tnx");
        let Ok(text) = std::str::from_utf8(&bytes) else { continue };
        let mut cursor = Cursor::new(text);
        let theirs = serde_json::from_str::<Value>(text);
        // Frazil keeps a number that no double holds as text.
        if !theirs.as_ref().is_err_and(|error| error.to_string().contains("out of range")) {
            assert_eq!(cursor.skip().and_then(|_| cursor.end()).is_ok(), theirs.is_ok(), "{text}");
        }
        refused += usize::from(theirs.is_err());
    }
    assert!((5000..18_000).contains(&refused), "{refused}");
}

#[test]
fn a_damaged_envelope_is_refused_or_read_as_serde_json_reads_it() {
    let (rng, mut taken) = (&mut StdRng::seed_from_u64(2), 0);
    for _ in 0..10_000 {
        let mut envelope = || {
            let after = json!({"id": 1, "a_rather_long_column": long(rng), "text": text(rng), "n": long(rng).abs()});
            let source = json!({"sequence": "[\"1234567\",\"123456789\"]", "lsn": 123_456_789, "ts_ms": 1});
            json!({"before": null, "after": after, "source": source, "op": *["c", "u", "d"].choose(rng).unwrap()})
        };
        let (first, mut bytes) = (envelope(), envelope().to_string().into_bytes());
        let mut harness = Harness::new("", "");
        assert_eq!(harness.feed(Some(b"{\"id\":1}"), Some(first.to_string().as_bytes())), Ok(()));
        harness.rows();
        damage(rng, &mut bytes, b"{}[],:\"\\0123456789e-. ");
        if harness.feed(Some(b"{\"id\":1}"), Some(&bytes)).is_err() {
            continue;
        }
        let sent = match serde_json::from_slice::<Value>(&bytes) {
            Err(error) if error.to_string().contains("out of range") => continue,
            sent => sent.unwrap_or_else(|error| panic!("{error}: {}", String::from_utf8_lossy(&bytes))),
        };
        let got: Value = serde_json::from_str(&harness.rows()[0].1).unwrap();
        for name in ["a_rather_long_column", "text", "n"].into_iter().filter(|_| sent["op"] != "d") {
            let is_exact = sent["after"][name].is_i64() || sent["after"][name].is_string();
            assert!(!is_exact || holds(&got[name], &sent["after"][name]), "{got} for {sent}");
        }
        taken += 1;
    }
    assert!((1000..9000).contains(&taken), "{taken}");
}

#[test]
fn schemaless_json_keeps_every_value_whatever_comes_between() {
    for seed in 0..300 {
        let (rng, mut harness) = (&mut StdRng::seed_from_u64(seed), Harness::new("", ""));
        let mut sent = Vec::new();
        for offset in 0..12 {
            let row: Value = (0..4).map(|column| (format!("c{column}"), any_json(rng, column))).collect();
            let bytes = row.to_string().into_bytes();
            if rng.random_bool(0.2) {
                assert!(matches!(harness.feed(None, Some(&bytes[..bytes.len() - 1])), Err(Fault::Bad(_))));
            } else {
                assert_eq!(harness.feed(None, Some(&bytes)), Ok(()), "seed {seed}: {row}");
                sent.push((offset, row));
            }
        }
        let rows = harness.rows();
        assert_eq!(rows.len(), sent.len());
        for ((offset, got), (sent_offset, sent)) in rows.iter().zip(&sent) {
            assert!(
                offset == sent_offset && holds(&serde_json::from_str(got).unwrap(), sent),
                "seed {seed}: {got} for {sent}"
            );
        }
    }
}

fn any_schema(rng: &mut StdRng, depth: u32, names: &mut u32) -> Value {
    *names += 1;
    let name = format!("T{names}");
    let schema = match rng.random_range(0..if depth == 0 { 8 } else { 11 }) {
        primitive @ 0..6 => ["boolean", "int", "long", "double", "string", "bytes"][primitive].into(),
        6 => json!({"type": "enum", "name": name, "symbols": ["A", "B", "C"]}),
        7 => json!({"type": "fixed", "name": name, "size": 3}),
        8 => json!({"type": "array", "items": any_schema(rng, depth - 1, names)}),
        9 => json!({"type": "map", "values": any_schema(rng, depth - 1, names)}),
        _ => any_record(rng, depth - 1, names),
    };
    [json!(["null", schema]), json!([schema, "null"]), schema].choose(rng).unwrap().clone()
}

fn any_record(rng: &mut StdRng, depth: u32, names: &mut u32) -> Value {
    *names += 1;
    let name = format!("R{names}");
    let fields: Vec<Value> = (0..rng.random_range(1..5))
        .map(|field| json!({"name": format!("f{field}"), "type": any_schema(rng, depth, names)}))
        .collect();
    json!({"type": "record", "name": name, "fields": fields})
}

fn any_datum(rng: &mut StdRng, schema: &Value) -> Avro {
    if let Some(branches) = schema.as_array() {
        let branch = rng.random_range(0..2);
        return Avro::Union(branch, Box::new(any_datum(rng, &branches[branch as usize])));
    }
    match schema.as_str().or(schema["type"].as_str()).unwrap() {
        "null" => Avro::Null,
        "boolean" => Avro::Boolean(rng.random()),
        "int" => Avro::Int(long(rng) as i32),
        "long" => Avro::Long(long(rng)),
        "double" => Avro::Double(double(rng)),
        "string" => Avro::String(text(rng)),
        "bytes" => Avro::Bytes(text(rng).into()),
        "enum" => Avro::Enum(1, "B".into()),
        "fixed" => Avro::Fixed(3, rng.random::<[u8; 3]>().into()),
        "array" => Avro::Array((0..rng.random_range(0..4)).map(|_| any_datum(rng, &schema["items"])).collect()),
        "map" => Avro::Map(
            (0..rng.random_range(0..2)).map(|key| (format!("k{key}"), any_datum(rng, &schema["values"]))).collect(),
        ),
        _ => Avro::Record(
            schema["fields"]
                .as_array()
                .unwrap()
                .iter()
                .map(|field| (field["name"].as_str().unwrap().into(), any_datum(rng, &field["type"])))
                .collect(),
        ),
    }
}

fn as_json(datum: Avro) -> Value {
    match datum {
        Avro::Bytes(bytes) | Avro::Fixed(_, bytes) => BASE64_STANDARD.encode(bytes).into(),
        Avro::Double(value) if !value.is_finite() => crate::change::number::format_double(value).into(),
        Avro::Union(_, inner) => as_json(*inner),
        Avro::Array(items) => items.into_iter().map(as_json).collect(),
        Avro::Map(entries) => entries.into_iter().map(|(key, value)| (key, as_json(value))).collect(),
        Avro::Record(fields) => fields.into_iter().map(|(name, value)| (name, as_json(value))).collect(),
        other => other.try_into().unwrap(),
    }
}

#[test]
fn avro_reads_as_apache_avro_does_also_after_damaged_messages() {
    let mut refused = 0;
    for seed in 0..400 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let document = any_record(rng, 3, &mut 0);
        let (schema, mut harness) =
            (apache_avro::Schema::parse(&document).unwrap(), Harness::new("", &document.to_string()));
        let mut expected = Vec::new();
        for offset in 0..10 {
            let (mut bytes, is_damaged) =
                (apache_avro::to_avro_datum(&schema, any_datum(rng, &document)).unwrap(), rng.random_bool(0.3));
            if is_damaged {
                damage(rng, &mut bytes, &[0, 1, 2, 4, 6, 0x7F, 0x80, 0xFF]);
            }
            match harness.feed(None, Some(&[&[0, 0, 0, 0, 1], &bytes[..]].concat())) {
                Ok(()) => expected
                    .push((offset, as_json(apache_avro::from_avro_datum(&schema, &mut &bytes[..], None).unwrap()))),
                Err(fault) => {
                    assert!(is_damaged, "seed {seed}: {fault:?}");
                    refused += 1;
                }
            }
        }
        let rows = harness.rows();
        assert_eq!(rows.len(), expected.len());
        for ((offset, got), (sent_offset, sent)) in rows.iter().zip(&expected) {
            assert!(
                offset == sent_offset && holds(&serde_json::from_str(got).unwrap(), sent),
                "seed {seed}: {got} for {sent}"
            );
        }
    }
    assert!(refused > 500, "{refused}");
}

#[test]
fn a_few_bytes_cannot_ask_for_much() {
    let nulls = r#"{"type":"record","name":"R","fields":[{"name":"a","type":{"type":"array","items":"null"}}]}"#;
    let huge_count = [0, 0, 0, 0, 1, 0xFE, 0xFF, 0xFF, 0xFF, 0xFF, 0x0F, 0];
    let recursive =
        r#"{"type":"record","name":"R","fields":[{"name":"a","type":["null","R"]},{"name":"b","type":["null","R"]}]}"#;
    for schema in [nulls, recursive] {
        assert!(matches!(Harness::new("", schema).feed(None, Some(&huge_count)), Err(Fault::Bad(_))));
    }
    let deep = format!("{{\"a\":{}", "[".repeat(100_000));
    assert!(
        matches!(Harness::new("", "").feed(None, Some(deep.as_bytes())), Err(Fault::Bad(cause)) if cause.contains("deeper"))
    );
}

#[test]
fn forks_give_the_rows_of_decoding_in_order() {
    const SETTINGS: &str = "defaults.column_types.price = 'decimal(9,2)'";
    let mut joined = 0;
    for seed in 0..200 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let record = |rng: &mut StdRng| {
            let row = match rng.random_range(0..60) {
                0 => return b"junk".to_vec(),
                1 => json!({"id": long(rng), "v": any_json(rng, 0)}),
                // Base64, digits, or either.
                2..6 => json!({"id": long(rng), "price": *["BNI=", "12.5", "1234"].choose(rng).unwrap()}),
                _ => json!({"id": long(rng), "v": rng.random_range(0..9)}),
            };
            row.to_string().into_bytes()
        };
        let (mut in_order, mut forked) = (Harness::new(SETTINGS, ""), Harness::new(SETTINGS, ""));
        for _ in 0..6 {
            let parts: Vec<Vec<_>> = (0..3).map(|_| (0..8).map(|_| record(rng)).collect()).collect();
            parts.iter().flatten().for_each(|value| _ = in_order.feed(None, Some(value)));
            joined += forked.feed_in_parts(&parts);
        }
        assert_eq!(forked.rows(), in_order.rows(), "seed {seed}");
    }
    assert!(joined > 1000, "{joined}");
}
