//! A table's columns at an instant, and the names that they have in each file. Pure.
//!
//! Files have no field ids. A table whose columns can be renamed keeps a history of its schemas, which have them.

use std::collections::{BTreeMap, HashMap};

use arrow::datatypes::{DataType, TimeUnit};
use arrow_avro::reader::{Decoder, ReaderBuilder};
use arrow_avro::schema::{AvroSchema, Fingerprint, FingerprintAlgorithm, SchemaStore};
use serde_json::Value;

use super::properties::Properties;
use super::timeline::{CommitMetadata, Timeline};
use crate::change::time::Unit;
use crate::change::{Column, ColumnType};
use crate::error::{Error, Result};
use crate::formats::types::columns_of;

pub const COMMIT_TIME: &str = "_hoodie_commit_time";
pub const RECORD_KEY: &str = "_hoodie_record_key";
const META_COLUMNS: [&str; 5] =
    [COMMIT_TIME, "_hoodie_commit_seqno", RECORD_KEY, "_hoodie_partition_path", "_hoodie_file_name"];
/// Such a commit repeats the schema of the time when it was planned.
const SERVICES: [&str; 4] = ["COMPACT", "CLUSTER", "LOG_COMPACT", "INDEX"];
/// The decoder takes each record after the id of its schema, as Confluent frames it.
pub const AVRO_FRAME: [u8; 5] = [0; 5];

pub fn avro_decoder(schema: &str) -> Result<Decoder> {
    let mut store = SchemaStore::new_with_type(FingerprintAlgorithm::Id);
    store.set(Fingerprint::Id(0), AvroSchema::new(schema.to_owned()))?;
    Ok(ReaderBuilder::new().with_batch_size(8192).with_writer_schema_store(store).build_decoder()?)
}

/// The schemas, by the instants from which they hold.
#[derive(Default)]
pub struct History(BTreeMap<u64, Value>);

/// The fields of a struct, also of one inside lists and maps.
fn fields_in(kind: &Value) -> &[Value] {
    match ["element", "value"].into_iter().find_map(|part| kind.get(part)) {
        Some(inner) => fields_in(inner),
        None => kind["fields"].as_array().map_or(&[], Vec::as_slice),
    }
}

fn id_of(field: &Value) -> Option<i32> {
    field["id"].as_i64()?.try_into().ok()
}

fn assign_ids(kind: &mut ColumnType, stored: &Value) {
    match kind {
        ColumnType::Struct(columns) => {
            for column in columns {
                let Some(field) = fields_in(stored).iter().find(|own| own["name"] == column.name) else { continue };
                column.id = id_of(field);
                assign_ids(&mut column.kind, &field["type"]);
            }
        }
        ColumnType::List(inner) | ColumnType::Map(_, inner) => assign_ids(inner, stored),
        _ => {}
    }
}

/// Each field at any depth, as its parent's id, its own, and its name.
fn all_fields(kind: &Value, parent: Option<i32>) -> Vec<(Option<i32>, i32, &str)> {
    let named = fields_in(kind).iter().filter_map(|field| Some((field, id_of(field)?, field["name"].as_str()?)));
    named
        .flat_map(|(field, id, name)| [vec![(parent, id, name)], all_fields(&field["type"], Some(id))].concat())
        .collect()
}

impl History {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let all: Value = serde_json::from_slice(bytes)?;
        let versioned = |schema: &Value| Some((schema["version_id"].as_u64()?, schema.clone()));
        Ok(Self(all["schemas"].as_array().into_iter().flatten().filter_map(versioned).collect()))
    }

    /// The version that a commit wrote with. A compaction may run long after its instant.
    pub fn version_at(&self, timeline: &Timeline, instant: &str) -> Option<u64> {
        let recorded = timeline.commits.get(instant).and_then(|commit| commit.extra("latest_schema"));
        let recorded = recorded.and_then(|json| serde_json::from_str::<Value>(json).ok()?["version_id"].as_u64());
        let earlier = self.0.range(..=recorded.or(instant.parse().ok())?).next_back();
        earlier.or(self.0.first_key_value()).map(|(version, _)| *version)
    }

    /// Each field's name in that version. A field that it lacks has none.
    pub fn names_in(&self, version: Option<u64>) -> HashMap<i32, Vec<String>> {
        let mut names = HashMap::<i32, Vec<String>>::new();
        for (own, schema) in &self.0 {
            for (_, id, name) in all_fields(schema, None) {
                names.entry(id).or_default().extend((Some(*own) == version).then(|| name.to_owned()));
            }
        }
        names
    }

    /// All the names that each field has had, or else one that two fields of a struct have had.
    pub fn all_names(&self) -> Result<HashMap<i32, Vec<String>>, String> {
        let (mut owners, mut names) = (BTreeMap::new(), HashMap::<i32, Vec<String>>::new());
        for (parent, id, name) in self.0.values().flat_map(|schema| all_fields(schema, None)) {
            match owners.insert((parent, name), id) {
                None => names.entry(id).or_default().push(name.to_owned()),
                Some(other) if other != id => return Err(name.to_owned()),
                Some(_) => {}
            }
        }
        Ok(names)
    }
}

pub fn columns_at(
    properties: &Properties,
    timeline: &Timeline,
    history: &History,
    instant: &str,
) -> Result<Vec<Column>> {
    let commits = timeline.commits.iter().rev().filter(|(own, _)| own.as_str() <= instant);
    let mut with_schema = commits.filter_map(|(own, commit)| Some((own.as_str(), commit, commit.extra("schema")?)));
    let is_write = |commit: &CommitMetadata| !SERVICES.contains(&commit.operation_type.as_deref().unwrap_or_default());
    let newest = with_schema.clone().find(|(_, commit, _)| is_write(commit)).or(with_schema.next());
    let schema = newest.map(|(.., schema)| schema).or(properties.get("table.create.schema"));
    let stored = avro_decoder(schema.ok_or_else(|| Error::stop("no commit of its timeline has a schema"))?)?.schema();

    let mut columns = columns_of(stored.fields());
    for (column, field) in columns.iter_mut().zip(stored.fields()) {
        column.unit =
            matches!(field.data_type(), DataType::Timestamp(TimeUnit::Millisecond, _)).then_some(Unit::Millis);
    }
    columns.retain(|column| !META_COLUMNS.contains(&column.name.as_str()));
    let created = properties.get("table.create.schema").map(avro_decoder).transpose()?;
    let created = created.map(|own| columns_of(own.schema().fields())).unwrap_or_default();
    for name in properties.dropped_columns() {
        let column =
            created.iter().find(|own| own.name == name).cloned().unwrap_or(Column::new(name, ColumnType::String));
        columns.extend(columns.iter().all(|own| own.name != name).then_some(column));
    }
    let meta = META_COLUMNS.iter().filter(|_| properties.has_meta_columns());
    let mut row = ColumnType::Struct(meta.map(|name| Column::new(*name, ColumnType::String)).chain(columns).collect());
    let version = newest.and_then(|(own, ..)| history.version_at(timeline, own));
    assign_ids(&mut row, version.and_then(|own| history.0.get(&own)).unwrap_or(&Value::Null));
    Ok(if let ColumnType::Struct(columns) = row { columns } else { Vec::new() })
}
