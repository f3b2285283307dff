//! Writes stored letters as a `kcat -J` dump, so that they can be read like their topic.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::TimestampMicrosecondType;

use super::stored::{Place, letters_in, load};
use crate::catalog::Catalog;
use crate::change::Column;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::table::LiveRows;

/// As kcat does, it leaves bytes that are no UTF-8 as they are.
fn push_string(line: &mut Vec<u8>, bytes: Option<&[u8]>) {
    let Some(bytes) = bytes else {
        line.extend_from_slice(b"null");
        return;
    };
    line.push(b'"');
    for byte in bytes {
        if *byte < b' ' || *byte == b'"' || *byte == b'\\' {
            line.extend_from_slice(format!("\\u{byte:04x}").as_bytes());
        } else {
            line.push(*byte);
        }
    }
    line.push(b'"');
}

/// None if the letter has none of its record, or the table has other columns than its own.
fn line_of(columns: &[Column], arrays: &[ArrayRef], row: usize, place: &Place) -> Option<Vec<u8>> {
    let array = |name: &str| columns.iter().position(|column| column.name == name).and_then(|at| arrays.get(at));
    let (keys, values) = (array("key")?.as_binary_opt::<i32>()?, array("value")?.as_binary_opt::<i32>()?);
    let times = array("timestamp")?.as_primitive_opt::<TimestampMicrosecondType>()?;
    let headers = array("headers")?.as_list_opt::<i32>()?.value(row);
    let pairs = headers.as_struct_opt()?.columns();
    let (names, contents) = (pairs.first()?.as_string_opt::<i32>()?, pairs.get(1)?.as_binary_opt::<i32>()?);
    if keys.is_null(row) && values.is_null(row) {
        return None;
    }
    let mut line = format!("{{\"partition\":{},\"offset\":{},", place.0.partition, place.1).into_bytes();
    if times.is_valid(row) {
        line.extend_from_slice(format!("\"ts\":{},", times.value(row) / 1000).as_bytes());
    }
    line.extend_from_slice(b"\"topic\":");
    push_string(&mut line, Some(place.0.topic.as_bytes()));
    line.extend_from_slice(b",\"headers\":[");
    for (at, (name, content)) in names.iter().zip(contents.iter()).enumerate() {
        if at > 0 {
            line.push(b',');
        }
        push_string(&mut line, Some(name.unwrap_or_default().as_bytes()));
        line.push(b',');
        push_string(&mut line, content);
    }
    line.extend_from_slice(b"],\"key\":");
    push_string(&mut line, keys.is_valid(row).then(|| keys.value(row)));
    line.extend_from_slice(b",\"payload\":");
    push_string(&mut line, values.is_valid(row).then(|| values.value(row)));
    line.extend_from_slice(b"}\n");
    Some(line)
}

/// Returns those of `places` that it has written.
pub async fn write_dump(
    config: &Config,
    catalog: &Arc<dyn Catalog>,
    places: &BTreeSet<Place>,
    path: &Path,
) -> Result<BTreeSet<Place>> {
    let Some(table) = load(config, catalog).await? else { return Ok(BTreeSet::new()) };
    let (columns, contents) = (table.columns()?, table.contents().await?);
    let live = LiveRows::load(&table, &contents).await?;
    let mut lines = BTreeMap::<Place, Vec<Option<Vec<u8>>>>::new();
    for file in live.files.values() {
        let mut reader = file.open(&table, &columns).await?;
        while let Some(arrays) = reader.next().await? {
            for (row, letter) in letters_in(&columns, &arrays)?.into_iter().enumerate() {
                if places.contains(&letter.place) {
                    let line = line_of(&columns, &arrays, row, &letter.place);
                    lines.entry(letter.place).or_default().push(line);
                }
            }
        }
    }
    let (mut written, mut dump) = (BTreeSet::new(), Vec::new());
    for (place, own) in lines {
        // Of two letters at one place, one is from a topic that has been deleted since.
        if let [Some(line)] = own.as_slice() {
            dump.extend_from_slice(line);
            written.insert(place);
        }
    }
    std::fs::write(path, dump).map_err(|error| Error::stop(format!("cannot write {}: {error}", path.display())))?;
    Ok(written)
}
