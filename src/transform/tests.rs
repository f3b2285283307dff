use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Int32Array, StringArray};

use super::*;
use crate::change::{
    ChangeBatch, Column, ColumnType, ErasedKeys, Event, Flag, Op, RecordFormat, TopicPartition, TypeSource, render,
};
use crate::config::{Config, Document, Expression, TableName, TableSettings};

fn settings(table: &str) -> Arc<TableSettings> {
    let text = format!("masking.secret = 'Jefe'\n[defaults]\n{table}");
    Config::from_document(Document::parse(&text).unwrap()).unwrap().settings_of(&TableName::new("a", "b"))
}

/// Three updates of rows with the ids 1 to 3.
fn batch() -> ChangeBatch {
    let prices = Decimal128Array::from(vec![1250, 300, 5]).with_precision_and_scale(9, 2).unwrap();
    let arrays: Vec<ArrayRef> = vec![
        Arc::new(Int32Array::from(vec![1, 2, 3])),
        Arc::new(StringArray::from(vec![Some("what do ya want for nothing?"), Some("US"), None])),
        Arc::new(prices),
        Arc::new(Int32Array::from(vec![2, 0, i32::MAX])),
    ];
    let price = ColumnType::Decimal { precision: 9, scale: 2 };
    let kinds = [("id", ColumnType::Int), ("Text", ColumnType::String), ("price", price), ("n", ColumnType::Int)];
    ChangeBatch {
        columns: kinds.into_iter().map(|(name, kind)| Column::new(name, kind)).collect(),
        arrays,
        events: (0..3).map(|offset| Event::new(Op::Update, TopicPartition::new("t", 0), offset)).collect(),
        key: vec!["id".into()],
        record_format: RecordFormat::Envelope,
    }
}

fn shape(table: &str, batch: ChangeBatch) -> Shaped {
    let (erased, topic_ids) = (ErasedKeys::default(), BTreeMap::new());
    let mut target =
        Target { mode: None, key: &[], columns: Default::default(), erased: &erased, topic_ids: &topic_ids };
    Shaper::new(&settings(table)).unwrap().shape(vec![batch], &mut target)
}

/// A column's values with spaces between, and then the error, if there is one.
fn outcome(shaped: &Shaped, column: &str) -> String {
    let cells = shaped.batches.iter().flat_map(|batch| {
        let at = batch.place_of(column).unwrap();
        (0..batch.events.len())
            .map(move |row| render::text(&batch.arrays[at], &batch.columns[at].kind, row).unwrap_or("-".into()))
    });
    cells.chain(shaped.refusal.iter().map(|(error, _)| error.to_string())).collect::<Vec<_>>().join(" ")
}

#[test]
fn an_expression_is_exact_or_stops_at_its_row() {
    let cases = [
        ("price * 1.1", "13.750 3.300 0.055"),
        ("coalesce(upper(substr(Text, 1, 2)), 'none')", "WH US none"),
        ("CAST(n AS BIGINT) + 1", "3 1 2147483648"),
        ("extract(year FROM CAST('2026-01-02' AS DATE)) + id", "2027 2028 2029"),
        ("price > 0.04 AND CAST(id AS DOUBLE) / power(10, 20) > 0.0", "true true true"),
        ("10 / n", "5 topic t partition 0 offset 1: `compute.x` fails: it divides by zero"),
        ("n + n", "4 0 topic t partition 0 offset 2: `compute.x` fails: its result overflows"),
        ("CAST(Text AS INT)", "topic t partition 0 offset 0: `compute.x` fails: a cast fails"),
    ];
    for (expression, expected) in cases {
        let found = outcome(&shape(&format!("compute.x = \"{expression}\""), batch()), "x");
        assert!(found.starts_with(expected) && !found.contains("nothing"), "{expression}: {found}");
    }
}

#[test]
fn a_row_that_is_left_out_keeps_only_its_key_and_is_not_computed() {
    let shaped = shape("where = 'n > 0 AND Text IS NOT NULL'\ncompute.x = '10 / n'", batch());
    assert_eq!(["id", "n", "x"].map(|column| outcome(&shaped, column)), ["1 2 3", "2 - -", "5 - -"]);
    assert!(shaped.batches[0].events.iter().map(|event| event.has(Flag::LeftOut)).eq([false, true, true]));
}

#[test]
fn a_value_that_an_update_leaves_out_is_kept_or_stops_the_table() {
    let mut batch = batch();
    batch.events[2].unavailable = Some(["Text".to_owned()].into());
    let kept = shape("compute.x = 'length(Text)'", batch.clone());
    assert_eq!(kept.batches[0].events[2].unavailable(), ["Text", "x"]);
    for table in ["compute.x = 'length(Text) + id'", "where = 'Text IS NULL'"] {
        assert!(outcome(&shape(table, batch.clone()), "id").starts_with("1 2 topic t partition 0 offset 2"), "{table}");
        let accepted = shape(&format!("{table}\naccept = 'unavailable_value'"), batch.clone());
        assert_eq!((outcome(&accepted, "id"), accepted.losses.values().sum()), ("1 2 3".into(), 1_u64));
    }
}

#[test]
fn whole_numbers_of_an_inferred_type_are_divided_only_after_a_cast() {
    let mut batch = batch();
    batch.columns[0].type_source = TypeSource::Inferred;
    assert!(outcome(&shape("compute.x = 'id / 2'", batch.clone()), "x").contains("CAST(id AS DOUBLE)"));
    assert_eq!(outcome(&shape("compute.x = 'CAST(id AS DOUBLE) / 2'", batch), "x"), "0.5 1 1.5");
}

#[test]
fn a_hash_is_the_hmac_of_the_value_whatever_its_type() {
    let shaped = shape("mask = { Text = 'hash', price = 'hash', id = 'hash', n = 'redact' }", batch());
    // RFC 4231, test case 2.
    assert!(outcome(&shaped, "Text").starts_with("5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843 "));
    let hashes = |texts: [&str; 3]| texts.map(|text| Hasher::new(b"Jefe").hex(text.as_bytes())).join(" ");
    assert_eq!(outcome(&shaped, "price"), hashes(["12.5", "3", "0.05"]));
    assert_eq!((outcome(&shaped, "id"), outcome(&shaped, "n")), (hashes(["1", "2", "3"]), "*** *** ***".into()));
}

#[test]
fn only_deterministic_functions_are_taken() {
    for call in ["now()", "current_date", "random()", "uuid()", "current_timestamp", "version()", "sum(n)", "uper(a)"] {
        assert!(Evaluator::new(String::new(), &Expression::parse(call).unwrap()).is_err(), "{call}");
    }
}

#[test]
fn what_a_table_records_does_not_change_with_spelling_or_releases() {
    let recorded = |table: &str| record(&settings(table)).unwrap();
    assert_eq!(recorded("where = 'a>1 and b'"), recorded("where = 'a > 1  AND b'"));
    let expected = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(b"a > 1 AND b"));
    assert_eq!(recorded("where = 'a>1 and b'")["where"], expected);
    let (stored, wanted) =
        (recorded("mask = { a = 'hash', b = 'null' }"), recorded("mask = { c = 'hash', b = 'redact' }"));
    assert_eq!(changed_parts(&stored, &wanted, &[("a".into(), "c".into())].into()), ["mask.b"]);
}

#[test]
fn a_hashed_column_is_compared_only_by_equality() {
    let (settings, hasher) = (settings("mask = { a = 'hash', b = 'redact' }"), Hasher::new(b"Jefe"));
    let rewritten = |text| with_hashed_literals(&Expression::parse(text).unwrap(), &settings.shaping, &hasher);
    assert_eq!(rewritten("42 = a AND c").unwrap().to_string(), format!("a IN ('{}') AND c", hasher.hex(b"42")));
    for text in ["a LIKE 'x%'", "a = c", "a = 1 OR a > 2", "b = 'x'"] {
        assert!(rewritten(text).is_err(), "{text}");
    }
}
