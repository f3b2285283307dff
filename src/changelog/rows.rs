//! Events as the columns of a changelog, and back.

use std::num::NonZeroU32;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Int32Array, Int64Array, StringArray, TimestampMicrosecondArray,
};
use arrow::datatypes::{Int32Type, Int64Type, TimestampMicrosecondType};

use super::schemas::Schemas;
use crate::change::{
    Column, ColumnType, Event, Op, Position, SnapshotMark, SourceSchema, TopicPartition, TransactionBlock,
    TransactionId,
};
use crate::config::MetadataColumn;
use crate::error::{Error, Result};

const PREFIX: &str = "_frazil_";
/// Goes in front of a source column whose name starts with the prefix, so that none can collide with ours.
const ESCAPE: &str = "_frazil_row";
pub const SOURCE_TS: &str = "_frazil_source_ts";
pub const TIMESTAMP: &str = "_frazil_timestamp";
pub const STORED_AT: &str = "_frazil_stored_at";
pub const FLAGS: &str = "_frazil_flags";
pub const UNAVAILABLE: &str = "_frazil_unavailable";
pub const OFFSET: &str = "_frazil_offset";

const METADATA_COLUMNS: [(MetadataColumn, &str); 6] = [
    (MetadataColumn::Op, "_frazil_op"),
    (MetadataColumn::Topic, "_frazil_topic"),
    (MetadataColumn::Partition, "_frazil_partition"),
    (MetadataColumn::Offset, OFFSET),
    (MetadataColumn::Timestamp, TIMESTAMP),
    (MetadataColumn::SourceTs, SOURCE_TS),
];

pub fn stored_name(name: &str) -> String {
    if name.starts_with(PREFIX) { format!("{ESCAPE}{name}") } else { name.to_owned() }
}

/// None for one of the changelog's own columns.
pub fn source_name(stored: &str) -> Option<&str> {
    stored.strip_prefix(ESCAPE).or((!stored.starts_with(PREFIX)).then_some(stored))
}

pub fn metadata_type(column: MetadataColumn) -> ColumnType {
    match column {
        MetadataColumn::Op | MetadataColumn::Topic => ColumnType::String,
        MetadataColumn::Partition => ColumnType::Int,
        MetadataColumn::Offset => ColumnType::Long,
        MetadataColumn::Timestamp | MetadataColumn::SourceTs => ColumnType::TIMESTAMPTZ,
    }
}

pub fn metadata_array(column: MetadataColumn, events: &[Event]) -> ArrayRef {
    let times = |time: fn(&Event) -> Option<i64>| {
        Arc::new(
            events
                .iter()
                .map(|event| time(event)?.checked_mul(1000))
                .collect::<TimestampMicrosecondArray>()
                .with_timezone("+00:00"),
        )
    };
    match column {
        MetadataColumn::Op => Arc::new(StringArray::from_iter_values(events.iter().map(|event| event.op.code()))),
        MetadataColumn::Topic => Arc::new(StringArray::from_iter_values(events.iter().map(|event| &event.at.topic))),
        MetadataColumn::Partition => {
            Arc::new(Int32Array::from_iter_values(events.iter().map(|event| event.at.partition)))
        }
        MetadataColumn::Offset => Arc::new(Int64Array::from_iter_values(events.iter().map(|event| event.offset))),
        MetadataColumn::Timestamp => times(|event| event.timestamp_ms),
        MetadataColumn::SourceTs => times(|event| event.source_ts_ms),
    }
}

/// How many of `event_columns` every changelog has. One that an earlier release made gets the rest with its next rows.
pub const REQUIRED_COLUMNS: usize = 10;

pub fn event_columns() -> Vec<Column> {
    let others = [
        ("_frazil_position", ColumnType::Binary),
        ("_frazil_snapshot", ColumnType::String),
        ("_frazil_run", ColumnType::Long),
        (UNAVAILABLE, ColumnType::String),
        ("_frazil_source", ColumnType::String),
        ("_frazil_schema", ColumnType::Long),
        ("_frazil_log", ColumnType::Long),
        (FLAGS, ColumnType::Int),
    ];
    METADATA_COLUMNS
        .into_iter()
        .map(|(column, name)| (name, metadata_type(column)))
        .chain(others)
        .map(|(name, kind)| Column::new(name, kind))
        .collect()
}

/// They follow `event_columns`, in the changelog of a table that has waited for transactions.
pub fn transaction_columns() -> [Column; 2] {
    ["_frazil_transaction", "_frazil_transaction_order"].map(|name| Column::new(name, ColumnType::Long))
}

pub fn transaction_arrays(events: &[Event]) -> [ArrayRef; 2] {
    let longs = |value: fn(TransactionBlock) -> i64| {
        Arc::new(events.iter().map(|event| event.transaction.map(value)).collect::<Int64Array>()) as ArrayRef
    };
    [longs(|block| block.id.0), longs(|block| block.order.get().into())]
}

/// One array for each of `event_columns`.
pub fn event_arrays(events: &[Event]) -> Vec<ArrayRef> {
    let others: [ArrayRef; 8] = [
        Arc::new(events.iter().map(|event| event.position.map(Position::to_bytes)).collect::<BinaryArray>()),
        Arc::new(events.iter().map(|event| event.snapshot.code()).collect::<StringArray>()),
        Arc::new(events.iter().map(|event| event.run).collect::<Int64Array>()),
        Arc::new(
            events.iter().map(|event| serde_json::to_string(event.unavailable.as_ref()?).ok()).collect::<StringArray>(),
        ),
        Arc::new(events.iter().map(|event| event.source.as_deref()).collect::<StringArray>()),
        Arc::new(events.iter().map(|event| Some(event.schema.as_ref()?.id)).collect::<Int64Array>()),
        Arc::new(events.iter().map(|event| event.log.map(i64::from)).collect::<Int64Array>()),
        Arc::new(Int32Array::from_iter_values(events.iter().map(|event| event.flags.into()))),
    ];
    METADATA_COLUMNS.into_iter().map(|(column, _)| metadata_array(column, events)).chain(others).collect()
}

pub fn parse_events(arrays: &[ArrayRef], schemas: &Schemas) -> Result<Vec<Event>> {
    let [
        ops,
        topics,
        partitions,
        offsets,
        timestamps,
        source_times,
        positions,
        snapshots,
        runs,
        unavailable,
        rest @ ..,
    ] = arrays
    else {
        return Err(Error::stop("the changelog lacks some of its own columns"));
    };
    let (ops, topics, snapshots, unavailable) = (
        ops.as_string::<i32>(),
        topics.as_string::<i32>(),
        snapshots.as_string::<i32>(),
        unavailable.as_string::<i32>(),
    );
    let (partitions, offsets, runs, positions) = (
        partitions.as_primitive::<Int32Type>(),
        offsets.as_primitive::<Int64Type>(),
        runs.as_primitive::<Int64Type>(),
        positions.as_binary::<i32>(),
    );
    let [timestamps, source_times] =
        [timestamps, source_times].map(|array| array.as_primitive::<TimestampMicrosecondType>());
    let mut topic: Arc<str> = Arc::from("");
    let event = |row: usize| {
        if *topic != *topics.value(row) {
            topic = topics.value(row).into();
        }
        let millis = |times: &TimestampMicrosecondArray| times.is_valid(row).then(|| times.value(row) / 1000);
        Ok(Event {
            op: Op::from_code(ops.value(row))
                .ok_or_else(|| Error::stop("the changelog holds a row that Frazil did not write"))?,
            at: TopicPartition { topic: topic.clone(), partition: partitions.value(row) },
            offset: offsets.value(row),
            timestamp_ms: millis(timestamps),
            source_ts_ms: millis(source_times),
            position: Position::from_bytes(positions.value(row)),
            snapshot: SnapshotMark::from_code(snapshots.value(row)),
            run: runs.is_valid(row).then(|| runs.value(row)),
            unavailable: unavailable.is_valid(row).then(|| serde_json::from_str(unavailable.value(row))).transpose()?,
            source: None,
            schema: None,
            log: None,
            flags: 0,
            transaction: None,
        })
    };
    let mut events = (0..ops.len()).map(event).collect::<Result<Vec<_>>>()?;
    if let [sources, ids, logs, flags, ..] = rest {
        let (mut source, mut schema) = (None::<Arc<str>>, None::<Arc<SourceSchema>>);
        let names = sources.as_string::<i32>().iter().zip(ids.as_primitive::<Int64Type>());
        let numbers = logs.as_primitive::<Int64Type>().iter().zip(flags.as_primitive::<Int32Type>());
        for (event, ((name, id), (log, flags))) in events.iter_mut().zip(names.zip(numbers)) {
            if source.as_deref() != name {
                source = name.map(Arc::from);
            }
            if schema.as_ref().map(|schema| schema.id) != id {
                schema = id.and_then(|id| schemas.get(&id).cloned());
            }
            (event.source, event.schema) = (source.clone(), schema.clone());
            (event.log, event.flags) = (log.map(|log| log as u32), flags.unwrap_or(0) as u8);
        }
    }
    if let [_, _, _, _, ids, orders] = rest {
        let blocks = ids.as_primitive::<Int64Type>().iter().zip(orders.as_primitive::<Int64Type>());
        for (event, (id, order)) in events.iter_mut().zip(blocks) {
            let order = order.and_then(|order| NonZeroU32::new(order.try_into().ok()?));
            event.transaction = id.zip(order).map(|(id, order)| TransactionBlock { id: TransactionId(id), order });
        }
    }
    Ok(events)
}

/// The column `_source_table`: the name that each event's table has as a topic of its own.
pub fn source_tables(events: &[Event]) -> ArrayRef {
    Arc::new(events.iter().map(|event| event.source.as_deref().map(source_table)).collect::<StringArray>())
}

pub fn source_table(source: &str) -> String {
    source.trim_start_matches('/').replacen('/', ".", 1)
}
