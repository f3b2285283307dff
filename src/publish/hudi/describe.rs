//! A copy-on-write table of version 6 in Hudi's terms: its properties, its schema and its commits. Pure.

use serde_json::{Value, json};

use super::plan::{Added, Plan};
use crate::change::{Column, ColumnType};
use crate::config::{TableName, portable};

/// The key in a commit's `extraMetadata` that tells Frazil's commits from others'.
pub const TABLE_UUID: &str = "iceberg.table-uuid";

/// It is unpartitioned whatever the Iceberg table is, since Hudi's partitions are directories.
pub fn properties(name: &TableName) -> String {
    let (database, table) = (portable(&name.namespace), portable(&name.table));
    let checksum = crc32fast::hash(format!("{database}.{table}").as_bytes());
    format!(
        "hoodie.database.name={database}\n\
         hoodie.table.name={table}\n\
         hoodie.table.type=COPY_ON_WRITE\n\
         hoodie.table.version=6\n\
         hoodie.timeline.layout.version=1\n\
         hoodie.table.timeline.timezone=UTC\n\
         hoodie.table.base.file.format=PARQUET\n\
         hoodie.populate.meta.fields=false\n\
         hoodie.archivelog.folder=archived\n\
         hoodie.table.keygenerator.class=org.apache.hudi.keygen.NonpartitionedKeyGenerator\n\
         hoodie.table.checksum={checksum}\n"
    )
}

pub fn avro_schema(columns: &[Column]) -> String {
    record(columns, &mut 0).to_string()
}

/// Avro wants a name of its own for each record and each fixed type.
fn next_name(named: &mut usize) -> String {
    *named += 1;
    format!("type{named}")
}

fn record(columns: &[Column], named: &mut usize) -> Value {
    let (name, mut fields) = (next_name(named), Vec::new());
    for column in columns {
        let kind = optional(&column.kind, named);
        fields.push(json!({"name": column.name, "type": kind, "default": null}));
    }
    json!({"type": "record", "name": name, "fields": fields})
}

fn optional(kind: &ColumnType, named: &mut usize) -> Value {
    let present = match kind {
        ColumnType::Struct(columns) => record(columns, named),
        ColumnType::List(element) => json!({"type": "array", "items": optional(element, named)}),
        ColumnType::Map(_, value) => json!({"type": "map", "values": optional(value, named)}),
        ColumnType::Decimal { precision, scale } => {
            let name = next_name(named);
            json!({"type": "fixed", "name": name, "size": 16, "logicalType": "decimal", "precision": precision, "scale": scale})
        }
        ColumnType::Fixed(size) => json!({"type": "fixed", "name": next_name(named), "size": size}),
        ColumnType::Date => json!({"type": "int", "logicalType": "date"}),
        // hudi-rs fails on Avro's local timestamps, so one without a zone reads as the same clock time in UTC.
        ColumnType::Timestamp { .. } => json!({"type": "long", "logicalType": "timestamp-micros"}),
        ColumnType::Binary => "bytes".into(),
        ColumnType::Unknown => "string".into(),
        same => same.to_string().into(),
    };
    json!(["null", present])
}

fn write_stat(added: &Added) -> Value {
    let id = added.name.split('_').next();
    json!({
        "fileId": id, "path": added.name, "partitionPath": "", "prevCommit": "null",
        "numWrites": added.rows, "numInserts": added.rows,
        "totalWriteBytes": added.bytes, "fileSizeInBytes": added.bytes,
    })
}

pub fn commit(plan: &Plan) -> String {
    let stats: Vec<Value> = plan.changes.added.iter().map(write_stat).collect();
    let struck_out: Vec<&String> = plan.changes.struck_out().collect();
    let mut commit = json!({"partitionToWriteStats": {}, "compacted": false, "operationType": "INSERT"});
    commit["extraMetadata"] =
        json!({"schema": plan.schema, "iceberg.snapshot-id": plan.published.snapshot_id.to_string()});
    commit["extraMetadata"][TABLE_UUID] = plan.published.table_uuid.as_str().into();
    if !stats.is_empty() {
        commit["partitionToWriteStats"] = json!({"": stats});
    }
    if !struck_out.is_empty() {
        commit["operationType"] = "INSERT_OVERWRITE".into();
        commit["partitionToReplaceFileIds"] = json!({"": struck_out});
    }
    commit.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn avro_accepts_the_schema() {
        let price = || ColumnType::Decimal { precision: 38, scale: 2 };
        let inner = ColumnType::Struct(vec![Column::new("price", price()), Column::new("at", ColumnType::TIMESTAMP)]);
        let kinds = [
            price(),
            inner.clone(),
            ColumnType::List(Box::new(inner)),
            ColumnType::Map(Box::new(ColumnType::String), Box::new(ColumnType::Fixed(4))),
            ColumnType::Boolean,
            ColumnType::Int,
            ColumnType::Float,
            ColumnType::Binary,
            ColumnType::Date,
            ColumnType::Unknown,
        ];
        let columns: Vec<Column> =
            kinds.into_iter().enumerate().map(|(at, kind)| Column::new(format!("c{at}"), kind)).collect();
        let parsed = apache_avro::Schema::parse_str(&avro_schema(&columns)).unwrap();
        assert!(matches!(parsed, apache_avro::Schema::Record(row) if row.fields.len() == columns.len()));
    }
}
