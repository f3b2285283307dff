//! A version's whole state as one Parquet file. Pure.

use std::sync::Arc;

use arrow::datatypes::Schema;
use arrow::json::ReaderBuilder;
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::actions::{Action, Add, State, to_lines};
use crate::change::{Column, ColumnType};
use crate::error::Result;

const BATCH_ROWS: usize = 1024;

fn record<const N: usize>(fields: [(&str, ColumnType); N]) -> ColumnType {
    ColumnType::Struct(fields.into_iter().map(|(name, kind)| Column::new(name, kind)).collect())
}

fn schema() -> Arc<Schema> {
    use ColumnType::{Boolean, Int, Long};
    let text = || ColumnType::String;
    let (texts, pairs) =
        (|| ColumnType::List(Box::new(text())), || ColumnType::Map(Box::new(text()), Box::new(text())));
    let vector = record([
        ("storageType", text()),
        ("pathOrInlineDv", text()),
        ("offset", Int),
        ("sizeInBytes", Int),
        ("cardinality", Long),
    ]);
    let protocol = record([
        ("minReaderVersion", Int),
        ("minWriterVersion", Int),
        ("readerFeatures", texts()),
        ("writerFeatures", texts()),
    ]);
    let metadata = record([
        ("id", text()),
        ("format", record([("provider", text()), ("options", pairs())])),
        ("schemaString", text()),
        ("partitionColumns", texts()),
        ("configuration", pairs()),
        ("createdTime", Long),
    ]);
    let add = record([
        ("path", text()),
        ("partitionValues", pairs()),
        ("size", Long),
        ("modificationTime", Long),
        ("dataChange", Boolean),
        ("stats", text()),
        ("tags", pairs()),
        ("deletionVector", vector.clone()),
    ]);
    let remove =
        record([("path", text()), ("deletionTimestamp", Long), ("dataChange", Boolean), ("deletionVector", vector)]);
    let columns = [
        Column::new("protocol", protocol),
        Column::new("metaData", metadata),
        Column::new("add", add),
        Column::new("remove", remove),
        Column::new("txn", record([("appId", text()), ("version", Long)])),
    ];
    Arc::new(Schema::new(ColumnType::struct_fields(&columns)))
}

/// It has no tombstones: those only guide VACUUM, and here Iceberg's expiry deletes the files.
pub fn encode(state: &State) -> Result<Bytes> {
    let schema = schema();
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options)?;
    let heads = [
        Action { protocol: state.protocol.clone(), ..Action::default() },
        Action { meta_data: state.metadata.clone(), ..Action::default() },
    ];
    let restated = |add: &Add| Action { add: Some(Add { data_change: false, ..add.clone() }), ..Action::default() };
    let mut actions = heads.into_iter().chain(state.files.values().map(restated)).peekable();
    while actions.peek().is_some() {
        let lines = to_lines(&actions.by_ref().take(BATCH_ROWS).collect::<Vec<_>>())?;
        for batch in ReaderBuilder::new(schema.clone()).build(lines.as_slice())? {
            writer.write(&batch?)?;
        }
    }
    Ok(writer.into_inner()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::publish::delta::actions::{FileFormat, Metadata, Protocol, Strings, Vector};
    use crate::publish::delta::describe;
    use crate::publish::delta::replay::replay;

    #[tokio::test]
    async fn a_state_of_several_batches_round_trips() {
        let add = |number: usize| Add {
            path: format!("data/{number}.parquet"),
            partition_values: Strings::from([("region".to_owned(), (number > 0).then(|| "eu".to_owned()))]),
            size: 5_000_000_000,
            stats: Some(r#"{"numRecords":3}"#.into()),
            deletion_vector: (number == 1).then(|| Vector {
                storage_type: "u".into(),
                path_or_inline_dv: "x".into(),
                offset: 1,
                size_in_bytes: 9,
                cardinality: 2,
            }),
            ..Add::default()
        };
        let state = State {
            protocol: Some(Protocol::with(None, &["deletionVectors"])),
            metadata: Some(Metadata {
                id: "id".into(),
                format: FileFormat { provider: "parquet".into(), options: Some(Strings::new()) },
                schema_string: describe::struct_type(
                    &["id", "region"].map(|name| Column::new(name, ColumnType::String)),
                )
                .to_string(),
                partition_columns: vec!["region".into()],
                configuration: Strings::new(),
                created_time: Some(1),
            }),
            files: (0..BATCH_ROWS + 1).map(add).map(|add| (add.path.clone(), add)).collect(),
        };
        let files = vec![(format!("{:020}.checkpoint.parquet", 7), encode(&state).unwrap())];
        assert_eq!(replay(files).await.unwrap(), state);
    }
}
