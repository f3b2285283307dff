//! The ways by which an excluded or masked value could reach a table other than in its own column. Each is refused.

use super::cursor::Cursor;
use super::fault::{Decoded, Fault};
use super::message::Body;
use super::scalar::Scalar;
use super::wire::Wire;
use crate::config::Exclusions;

/// A shorter key can equal a value by chance.
const MIN_TELLING_BYTES: usize = 4;

/// For a table whose rows are found by the fields of the Kafka key.
pub fn check_key_fields(excluded: &Exclusions, key: &[String]) -> Decoded<()> {
    match key.iter().find(|name| excluded.contains(name)) {
        Some(name) => Err(Fault::Refused(format!(
            "`exclude` names the column {name:?}, which is part of the key; set the table's `key` to other columns"
        ))),
        None => Ok(()),
    }
}

/// For a table whose layout copies the Kafka key's fields into a column, which no mask of theirs reaches.
pub fn check_copied_key(excluded: &Exclusions, key: &[String]) -> Decoded<()> {
    match key.iter().find(|name| excluded.hides(name) && !excluded.contains(name)) {
        Some(name) => Err(Fault::Refused(format!(
            "`mask` names the column {name:?}, which `layout.added` or a transform stores as part of the key; remove that"
        ))),
        None => Ok(()),
    }
}

fn whole_value(body: Body<'_>) -> Option<Scalar<'_>> {
    match body {
        Body::Json(text) => Cursor::new(text).scalar().ok(),
        Body::Avro(wire, mut input) => input.scalar(wire).ok(),
        Body::Text(text) => Some(Scalar::Text(text.into())),
    }
}

/// A MongoDB document is stored whole, as JSON text.
pub fn check_documents(excluded: &Exclusions, documents: [Option<Body<'_>>; 2]) -> Decoded<()> {
    let documents: Vec<Scalar<'_>> = documents.into_iter().flatten().filter_map(whole_value).collect();
    let texts = || documents.iter().filter_map(|document| document.as_text(false));
    let has = |name: &str| texts().any(|text| text.contains(&format!("\"{name}\":")));
    // The two columns themselves can be masked.
    let is_column = |name: &str| ["_id", "document"].contains(&name);
    let is_exposed = |name: &&str| if is_column(name) { excluded.contains(name) } else { has(name) };
    let has_id_copy = || (excluded.hides("_id") && !excluded.hides("document")).then_some("_id");
    match excluded.hidden().find(is_exposed).or_else(has_id_copy) {
        Some(name) => Err(Fault::Refused(format!(
            "`{}` names {name:?}, but a MongoDB document is stored whole; leave the field out with the connector's \
             field.exclude.list, or flatten the documents",
            excluded.setting_of(name)
        ))),
        None => Ok(()),
    }
}

/// For a Kafka key that is a single value, and is stored. It may be a copy of an excluded column.
pub fn check_whole_key(excluded: &Exclusions, key: Body<'_>, row: Body<'_>) -> Decoded<()> {
    let key = whole_value(key);
    let Some(key) = key.as_ref().and_then(|key| key.as_text(false)).filter(|key| key.len() >= MIN_TELLING_BYTES) else {
        return Ok(());
    };
    let check = |name: &str, value: Decoded<Scalar<'_>>| match value {
        Ok(value) if value.as_text(false).is_some_and(|value| value == key) => Err(Fault::Refused(format!(
            "its Kafka key equals its column {name:?}, which `{}` names; mask \"_key\" too, or exclude it and set the \
             table's `key` to other columns",
            excluded.setting_of(name)
        ))),
        _ => Ok(()),
    };
    match row {
        Body::Json(text) => Cursor::new(text).members(|cursor, name| {
            if excluded.hides(&name) {
                check(&name, cursor.clone().scalar())?;
            }
            cursor.pass()
        }),
        Body::Avro(wire, mut input) => {
            let Wire::Record(fields) = input.resolve(wire)? else { return Ok(()) };
            for (name, wire) in fields {
                if excluded.hides(name) {
                    check(name, { input }.scalar(wire))?;
                }
                input.skip(wire)?;
            }
            Ok(())
        }
        Body::Text(_) => Ok(()),
    }
}
