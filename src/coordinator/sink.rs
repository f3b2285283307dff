//! What a table owes to the Kafka Connect sink that it came from: its start, its key, its routing and its columns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use iceberg::spec::SnapshotRef;

use super::Coordinator;
use crate::change::{ChangeBatch, Column, Kind, Offsets, Op, Origin, Unit, cast};
use crate::config::{Config, Mode, Routing, Start, TableName, TableSettings, TakeoverSettings};
use crate::error::{Error, Result};
use crate::source::{Cluster, Handover, Source};
use crate::table::evolve::without_ids;
use crate::table::profile::{CREATED, identifier_names};
use crate::table::{Table, state};

/// The sinks record the control topic's offsets under this, followed by that topic and their group.
const OFFSETS_PROPERTY: &str = "kafka.connect.offsets.";
const REMEDY: &str = "if the whole topic belongs in one table, list it in that table's `topics`";

/// A sink upserts by the table's identifier fields, whatever the Kafka key is.
pub fn with_table_key(settings: Arc<TableSettings>, main: Option<&Table>) -> Arc<TableSettings> {
    let applies = settings.layout.is_some() && settings.mode == Some(Mode::Upsert) && settings.key.is_none();
    let adopted = main.filter(|main| !main.metadata().properties().contains_key(CREATED));
    match adopted.map(|main| identifier_names(main.metadata())).filter(|key| applies && !key.is_empty()) {
        Some(key) => Arc::new(TableSettings { key: Some(key), ..TableSettings::clone(&settings) }),
        None => settings,
    }
}

/// Where a table with `start = "connect"` begins.
enum Beginning {
    /// At the offsets where the stopped sink left it.
    Resume(Offsets),
    /// The sink has offsets, but there is no table that holds the records before them.
    Missing,
    /// The sink never got as far as this table.
    Fresh,
}

/// The properties that sinks left in the table's snapshots, newest first.
fn marks(main: Option<&Table>) -> Vec<(&String, &String)> {
    main.into_iter()
        .flat_map(|main| state::ancestry(main.metadata(), main.head()))
        .flat_map(|snapshot| &snapshot.summary().additional_properties)
        .filter(|(property, _)| property.starts_with(OFFSETS_PROPERTY))
        .collect()
}

fn own_mark(settings: &TakeoverSettings) -> String {
    format!("{OFFSETS_PROPERTY}{}.{}", settings.control_topic, settings.offsets_group)
}

/// Whether the sink that is taken over has committed to the table.
pub fn has_written(config: &Config, table: &Table) -> bool {
    let own = config.takeover.as_ref().map(own_mark);
    marks(Some(table)).into_iter().any(|(property, _)| Some(property) == own.as_ref())
}

/// A sink that runs again after the takeover adds records that Frazil has stored, or will store.
pub fn check_sink_stayed_stopped(table: &Table) -> Result<()> {
    let has = |snapshot: &SnapshotRef, prefix: &str| {
        snapshot.summary().additional_properties.keys().any(|property| property.starts_with(prefix))
    };
    let newer = state::ancestry(table.metadata(), table.head()).take_while(|own| !has(own, state::SUMMARY_KEY));
    let has_state = table.metadata().properties().contains_key(&state::copy_key(table.branch()));
    let is_taken_over = has_state && table.settings().start == Some(Start::Connect);
    match newer.filter(|own| is_taken_over && has(own, OFFSETS_PROPERTY)).last() {
        Some(snapshot) => Err(Error::stop(format!(
            "a Kafka Connect sink has written to it since the takeover, so it may hold records twice. Stop the connector, \
             and roll the table back to before snapshot {}, or run `frazil rebuild`",
            snapshot.snapshot_id()
        ))),
        None => Ok(()),
    }
}

fn handover(config: &Config, name: &TableName, main: Option<&Table>, topics: &BTreeSet<Arc<str>>) -> Result<Handover> {
    let settings = config.takeover.clone().ok_or_else(|| {
        Error::usage("start = \"connect\" needs the connector's name in `name`, or its group in `takeover.group`")
    })?;
    let own = own_mark(&settings);
    let committed: BTreeMap<i32, i64> = match marks(main).into_iter().find(|(property, _)| **property == own) {
        Some((_, json)) => serde_json::from_str(json).map_err(|error| Error::from(error).at(&own))?,
        None => BTreeMap::new(),
    };
    Ok(Handover { settings, table: name.clone(), topics: topics.clone(), committed })
}

/// `offsets` are those of the sink's `group`.
fn beginning(offsets: Offsets, main: Option<&Table>, group: &str) -> Result<Beginning> {
    let mark = marks(main).first().map(|(property, _)| (*property).clone());
    match (offsets.is_empty(), main, mark) {
        (false, Some(_), _) => Ok(Beginning::Resume(offsets)),
        (false, None, _) => Ok(Beginning::Missing),
        (true, _, Some(property)) => Err(Error::stop(format!(
            "a Kafka Connect sink wrote to it ({property}), but there are no offsets of consumer group {group} for its \
             topics, so records would be added twice. Check the connector's name. If the offsets have expired, set the \
             table's `start` to a time, or to \"earliest\" for a table that upserts"
        ))),
        (true, _, None) => Ok(Beginning::Fresh),
    }
}

/// The offsets at which the table begins, and whether the stopped sink left it there.
pub async fn take_over(
    config: &Config,
    source: &dyn Source,
    name: &TableName,
    main: Option<&Table>,
    topics: &BTreeSet<Arc<str>>,
) -> Result<(Offsets, bool)> {
    let handover = handover(config, name, main, topics)?;
    let (group, otherwise) = (handover.settings.offsets_group.clone(), handover.settings.otherwise);
    let found = source.take_over(handover).await?;
    let mut offsets = Offsets::default();
    match beginning(found, main, &group)? {
        Beginning::Resume(resumed) => {
            tracing::info!("table {name}: taking over from the offsets of consumer group {group}");
            return Ok((resumed, true));
        }
        Beginning::Missing => {
            tracing::warn!("table {name} does not exist, so it starts at the earliest offset, not at those of {group}");
        }
        Beginning::Fresh => {
            for topic in topics {
                offsets.raise_to(&source.resolve_start(topic, otherwise).await?);
            }
        }
    }
    Ok((offsets, false))
}

impl Coordinator {
    /// Makes the takeover's checks and changes nothing. Returns what a run would do; none if it has nothing to take over.
    pub async fn try_takeover(&self, cluster: Arc<Cluster>) -> Result<Option<String>> {
        if self.profile.is_some() || self.settings.start != Some(Start::Connect) {
            return Ok(None);
        }
        let handover = handover(&self.config, &self.name, self.main(), &self.topics)?;
        let group = handover.settings.offsets_group.clone();
        let found = tokio::task::spawn_blocking(move || crate::source::take_over(&cluster, &handover)).await??;
        Ok(Some(match beginning(found, self.main(), &group)? {
            Beginning::Resume(_) => {
                format!("the sink left no files uncommitted; would resume from consumer group {group}")
            }
            Beginning::Missing => format!("no such table; would start at the earliest offset, not at those of {group}"),
            Beginning::Fresh => format!("nothing to take over: consumer group {group} has no offsets for its topics"),
        }))
    }
}

fn column_at<'a>(batch: &'a ChangeBatch, path: &str) -> Option<&'a ArrayRef> {
    let mut steps = path.split('.');
    let first = steps.next()?;
    let top = batch.arrays.get(batch.columns.iter().position(|column| column.name == first)?)?;
    steps.try_fold(top, |array, step| array.as_struct_opt()?.column_by_name(step))
}

/// The table was picked by the topic's name, which is right only if every record agrees.
pub fn check_route(routing: &Routing, settings: &TableSettings, batch: &ChangeBatch) -> Result<()> {
    let Some(topic) = batch.events.first().map(|event| &*event.at.topic) else { return Ok(()) };
    if batch.origin == Origin::Unknown || settings.topics.iter().any(|listed| listed == topic) {
        return Ok(());
    }
    routing.table_for(topic).map_err(|problem| Error::usage(format!("topic {topic}: {problem}; {REMEDY}")))?;
    let (field, expected) = (&routing.field, routing.value_for(topic));
    let values = column_at(batch, field).and_then(|array| array.as_string_opt::<i32>());
    let mut values = values.into_iter().flatten();
    for event in &batch.events {
        let value = values.next().flatten();
        if event.op != Op::Truncate && value != Some(expected.as_str()) {
            let found = if value.is_some() { "different" } else { "missing" };
            return Err(Error::usage(format!(
                "{} offset {}: its {field} is {found}, where the topic's name implies {expected:?}; {REMEDY}",
                event.at, event.offset
            )));
        }
    }
    Ok(())
}

/// `incoming` without the fields that `own` lacks, whose paths go to `dropped`.
fn shared_part(incoming: &Kind, own: &Kind, path: &str, dropped: &mut Vec<String>) -> Kind {
    match (incoming, own) {
        (Kind::List(incoming), Kind::List(own)) => Kind::List(Box::new(shared_part(incoming, own, path, dropped))),
        (Kind::Map(key, incoming), Kind::Map(_, own)) => {
            Kind::Map(key.clone(), Box::new(shared_part(incoming, own, path, dropped)))
        }
        (Kind::Struct(incoming), Kind::Struct(own)) => {
            let mut fields = Vec::new();
            for field in incoming {
                let path = format!("{path}.{}", field.name);
                match own.iter().find(|known| known.name == field.name) {
                    Some(known) => fields
                        .push(Column { kind: shared_part(&field.kind, &known.kind, &path, dropped), ..field.clone() }),
                    None => dropped.push(path),
                }
            }
            Kind::Struct(if fields.is_empty() { own.iter().map(without_ids).collect() } else { fields })
        }
        _ => incoming.clone(),
    }
}

/// Leaves out the columns and fields that the table lacks, and returns their paths.
pub fn keep_known_columns(batch: &mut ChangeBatch, table: &[Column]) -> Result<Vec<String>> {
    let mut dropped = Vec::new();
    for (column, array) in std::mem::take(&mut batch.columns).into_iter().zip(std::mem::take(&mut batch.arrays)) {
        let Some(own) = table.iter().find(|own| own.name == column.name) else {
            dropped.push(column.name);
            continue;
        };
        let kind = shared_part(&column.kind, &own.kind, &column.name, &mut dropped);
        batch.arrays.push(cast(&array, &kind, Unit::Micros)?);
        batch.columns.push(Column { kind, ..column });
    }
    Ok(dropped)
}
