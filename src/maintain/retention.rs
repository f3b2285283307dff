//! Which snapshots, branches and tags expire, and which snapshots get a daily tag. Pure.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use iceberg::spec::{MAIN_BRANCH, Snapshot, SnapshotReference, SnapshotRetention, TableMetadata};

use crate::change::time::format_date;
use crate::clock::millis;
use crate::config::MaintenanceSettings;
use crate::stored_state::points::POINT_TAG;
use crate::table::profile::TRANSLATED_VERSION;
use crate::table::state::{SUMMARY_KEY, ancestry, copy_key};

const DAY_MS: i64 = 86_400_000;
pub const DAILY_TAG: &str = "frazil-daily-";

/// BigLake refuses a metadata file past 1 MB. By default a branch keeps as many snapshots as fit in a file of this size,
const USUAL_FILE_BYTES: usize = 650_000;
/// and a writer does not let the file grow by more than this while it waits for maintenance.
const SLACK_BYTES: usize = 150_000;
/// Where schemas alone fill the file, expiring every snapshot would only break running queries.
const MIN_SNAPSHOTS_BYTES: usize = 100_000;

fn entries_bytes(entries: &HashMap<String, String>) -> usize {
    let escaped = |text: &String| text.len() + text.bytes().filter(|byte| *byte == b'"').count() + 3;
    entries.iter().map(|(name, value)| escaped(name) + escaped(value)).sum()
}

/// What a snapshot takes in the metadata file, with its entry in the log, about.
fn metadata_bytes(snapshot: &Snapshot) -> usize {
    300 + snapshot.manifest_list().len() + entries_bytes(&snapshot.summary().additional_properties)
}

/// What is left for snapshots beside the schemas, the properties and the next snapshot.
fn room_for_snapshots(metadata: &TableMetadata) -> usize {
    let fields = metadata.schemas_iter().flat_map(|schema| schema.field_id_to_fields().values());
    let schemas: usize = fields.map(|field| 70 + field.name.len() + field.doc.as_ref().map_or(0, String::len)).sum();
    let next = metadata.current_snapshot().map_or(0, |head| metadata_bytes(head));
    USUAL_FILE_BYTES.saturating_sub(schemas + entries_bytes(metadata.properties()) + next).max(MIN_SNAPSHOTS_BYTES)
}

pub fn is_overfull(metadata: &TableMetadata) -> bool {
    let bytes: usize = metadata.snapshots().map(|snapshot| metadata_bytes(snapshot)).sum();
    bytes > MIN_SNAPSHOTS_BYTES + SLACK_BYTES && bytes > room_for_snapshots(metadata) + SLACK_BYTES
}

pub type Refs = BTreeMap<String, SnapshotReference>;

/// The tags to set, and those to remove: one on the first snapshot of each of the last `days` days.
pub fn daily_tags(
    metadata: &TableMetadata,
    refs: &Refs,
    branch: &str,
    days: usize,
    now_ms: i64,
) -> (BTreeMap<String, i64>, Vec<String>) {
    let name = |day: i64| format!("{DAILY_TAG}{}", format_date(day));
    let first_day = now_ms / DAY_MS + 1 - days as i64;
    let recent = ancestry(metadata, metadata.snapshot_for_ref(branch))
        .filter(|snapshot| days > 0 && snapshot.timestamp_ms() / DAY_MS >= first_day);
    let mut set: BTreeMap<String, i64> =
        recent.map(|snapshot| (name(snapshot.timestamp_ms() / DAY_MS), snapshot.snapshot_id())).collect();
    set.retain(|name, _| !refs.contains_key(name));
    // Without the setting they are left alone: one run with the wrong file must not end an audit trail.
    (
        set,
        refs.keys().filter(|tag| days > 0 && tag.starts_with(DAILY_TAG) && **tag < name(first_day)).cloned().collect(),
    )
}

pub fn is_own_tag(name: &str) -> bool {
    name.starts_with(DAILY_TAG) || name.starts_with(POINT_TAG)
}

/// `pinned` is the sequence number from which points need the table's snapshots, if any do.
pub fn tags_of_old_points(metadata: &TableMetadata, refs: &Refs, pinned: Option<i64>) -> Refs {
    let sequence = |tag: &SnapshotReference| metadata.snapshot_by_id(tag.snapshot_id).map(|own| own.sequence_number());
    let old =
        refs.iter().filter(|(name, tag)| name.starts_with(POINT_TAG) && (pinned.is_none() || sequence(tag) < pinned));
    old.map(|(name, tag)| (name.clone(), tag.clone())).collect()
}

fn expiry_property(metadata: &TableMetadata, name: &str) -> Option<i64> {
    metadata.properties().get(&format!("history.expire.{name}"))?.parse().ok()
}

/// The branches and tags that are past the age that they or the table state. Frazil's own have rules of their own.
pub fn outlived_refs(metadata: &TableMetadata, refs: &Refs, branch: &str, now_ms: i64) -> Refs {
    let is_outlived = |reference: &SnapshotReference| {
        let (SnapshotRetention::Branch { max_ref_age_ms, .. } | SnapshotRetention::Tag { max_ref_age_ms }) =
            reference.retention;
        let limit = max_ref_age_ms.or(expiry_property(metadata, "max-ref-age-ms"));
        limit
            .zip(metadata.snapshot_by_id(reference.snapshot_id))
            .is_some_and(|(limit, snapshot)| now_ms - snapshot.timestamp_ms() > limit)
    };
    refs.iter()
        .filter(|(name, _)| ![MAIN_BRANCH, branch].contains(&name.as_str()) && !is_own_tag(name))
        .filter(|(name, _)| !metadata.properties().contains_key(&copy_key(name)))
        .filter(|(_, reference)| is_outlived(reference))
        .map(|(name, reference)| (name.clone(), reference.clone()))
        .collect()
}

fn has_state(snapshot: &Snapshot) -> bool {
    let summary = &snapshot.summary().additional_properties;
    summary.contains_key(SUMMARY_KEY) || summary.contains_key(TRANSLATED_VERSION)
}

pub fn expired(
    metadata: &TableMetadata,
    refs: &Refs,
    branch: &str,
    settings: &MaintenanceSettings,
    now_ms: i64,
) -> BTreeSet<i64> {
    let property = |name: &str| expiry_property(metadata, name);
    let default_age = property("max-snapshot-age-ms").unwrap_or(millis(settings.max_age.max(settings.min_age)));
    let (room, mut kept, mut on_branches) = (room_for_snapshots(metadata), BTreeSet::new(), BTreeSet::new());
    for (name, reference) in refs {
        kept.insert(reference.snapshot_id);
        let SnapshotRetention::Branch { min_snapshots_to_keep, max_snapshot_age_ms, .. } = reference.retention else {
            continue;
        };
        let least = min_snapshots_to_keep.map(i64::from).or(property("min-snapshots-to-keep")).unwrap_or(1);
        // The table's own retention outranks Frazil's settings, which are only for the branches that it writes.
        let is_own = name == branch || metadata.properties().contains_key(&copy_key(name));
        let stated_age = max_snapshot_age_ms.or(property("max-snapshot-age-ms")).or((!is_own).then_some(default_age));
        let snapshots = || ancestry(metadata, metadata.snapshot_by_id(reference.snapshot_id));
        // All snapshots back to the newest state stay. A branch that never had one, such as a keys table's, waits for none.
        let is_stateful = metadata.properties().contains_key(&copy_key(name)) || snapshots().any(|own| has_state(own));
        let (mut replaced_ms, mut awaits_state, mut bytes) = (now_ms, is_own && is_stateful, 0);
        for (newer, snapshot) in (0..).zip(snapshots()) {
            let age = now_ms - snapshot.timestamp_ms();
            // `min_age` counts from when a snapshot was replaced, since until then queries started on it.
            let by_settings = now_ms - replaced_ms < millis(settings.min_age)
                || (newer < settings.max_snapshots as i64 && age <= millis(settings.max_age));
            bytes += metadata_bytes(snapshot);
            let fits = !settings.yields_to_size || bytes <= room;
            if awaits_state || newer < least || stated_age.map_or(by_settings && fits, |limit| age <= limit) {
                kept.insert(snapshot.snapshot_id());
            }
            on_branches.insert(snapshot.snapshot_id());
            awaits_state &= !has_state(snapshot);
            replaced_ms = snapshot.timestamp_ms();
        }
    }
    // A snapshot on no branch was rolled back, or is staged by someone; it goes by age alone.
    let is_spent = |id: i64, made_ms: i64| {
        !kept.contains(&id)
            && Some(id) != metadata.current_snapshot_id()
            && (on_branches.contains(&id) || now_ms - made_ms > default_age)
    };
    metadata
        .snapshots()
        .filter(|snapshot| is_spent(snapshot.snapshot_id(), snapshot.timestamp_ms()))
        .map(|snapshot| snapshot.snapshot_id())
        .collect()
}
