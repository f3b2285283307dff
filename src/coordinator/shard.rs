//! Leaves other shards' events out of a flush, so that a shard's copy of a table takes only its share of the disk. Pure.

use arrow::array::BooleanArray;
use hashbrown::HashMap;

use crate::change::{ChangeBatch, Event, Key, Op, RowShard, SnapshotMark};
use crate::config::Mode;
use crate::error::Result;

pub fn keep_own(shard: &RowShard, mode: Mode, batches: &mut Vec<ChangeBatch>) -> Result<()> {
    for batch in batches.iter_mut() {
        let mut kept = match shard.columns.is_empty() {
            true => {
                batch.events.iter().map(|event| shard.shard.takes_key(Key::of(&event.offset.to_le_bytes()))).collect()
            }
            false => shard.takes(&batch.columns, &batch.arrays, batch.events.len())?,
        };
        if mode == Mode::Upsert {
            let mut first = 0;
            for events in batch.events.chunk_by(|a, b| a.at == b.at) {
                keep_context(events, &mut kept[first..first + events.len()]);
                first += events.len();
            }
        }
        let (mask, mut kept) = (BooleanArray::from(kept.clone()), kept.into_iter());
        batch.arrays =
            batch.arrays.iter().map(|array| arrow::compute::filter(array, &mask)).collect::<Result<_, _>>()?;
        batch.events.retain(|_| kept.next() == Some(true));
        batch.events.shrink_to_fit();
    }
    batches.retain(|batch| !batch.events.is_empty());
    Ok(())
}

/// Also keeps the events of one partition that say something about other rows than their own. The fold notes what they
/// say, and writes no row for them.
fn keep_context(events: &[Event], kept: &mut [bool]) {
    // Of each source table: its last event, and the last schema with columns.
    let mut last: HashMap<Option<&str>, (usize, Option<i64>)> = HashMap::new();
    let circumstances = |event: &Event| (event.run, event.log, event.is_in_full_snapshot());
    for (at, event) in events.iter().enumerate() {
        // What a tombstone means depends on the record before it, and an update may have changed its row's key.
        if at > 0 && kept[at] && (event.op == Op::Tombstone || events[at - 1].op == Op::Before) {
            kept[at - 1] = true;
        }
        let own_schema = event.schema.as_ref().filter(|schema| !schema.columns.is_empty()).map(|schema| schema.id);
        let before = last.get(&event.source.as_deref()).copied();
        let schema = own_schema.or(before.and_then(|(_, schema)| schema));
        match before {
            Some((other, known)) if known == schema && circumstances(&events[other]) == circumstances(event) => {}
            _ => before.into_iter().map(|(other, _)| other).chain([at]).for_each(|own| kept[own] = true),
        }
        kept[at] |= event.op == Op::Truncate || matches!(event.snapshot, SnapshotMark::First | SnapshotMark::Last);
        last.insert(event.source.as_deref(), (at, schema));
    }
    last.into_values().for_each(|(at, _)| kept[at] = true);
}
