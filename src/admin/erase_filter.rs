//! What an erasure applies to: the filter that the user gave, and how far the table's topics have got.

use std::sync::Arc;

use super::sample::Sample;
use crate::change::{Cutoff, TopicPartition};
use crate::config::{
    Config, DELETED_COLUMN, Expression, MetadataColumn, Mode, SOURCE_TABLE_COLUMN, VERSION_COLUMNS, nearest,
};
use crate::coordinator::shaping::outdated_parts;
use crate::decode::{Decoder, Options};
use crate::error::{Error, Result};
use crate::source::{Cluster, Registry};
use crate::stored_state;
use crate::table::Table;
use crate::table::profile::{self, Profile};
use crate::transform::{Evaluator, Hasher, with_hashed_literals};

/// The filter on the table's stored rows, in which hashed columns have their hashes.
pub async fn stored_filter(main: &Table, profile: &Profile, text: &str) -> Result<Evaluator> {
    let (settings, columns) = (main.settings(), main.columns()?);
    let invalid = |problem: String| Error::bad_setting(format!("--where: {problem}"));
    let mut filter = Expression::parse(text).map_err(invalid)?;
    Evaluator::new("--where".into(), &filter)?;
    if filter.columns.is_empty() {
        return Err(invalid("it names no column".into()));
    }
    let mut added: Vec<&str> = settings.metadata_columns.iter().map(|fact| fact.column_name()).collect();
    added.extend(VERSION_COLUMNS.iter().filter(|_| profile.keeps_versions));
    added.extend(settings.soft_deletes.then_some(DELETED_COLUMN).into_iter().chain([SOURCE_TABLE_COLUMN]));
    added.extend(
        [MetadataColumn::Op, MetadataColumn::SourceTs]
            .map(MetadataColumn::column_name)
            .iter()
            .filter(|_| profile.mode == Mode::Append),
    );
    for name in &filter.columns {
        if !columns.iter().any(|column| column.name == *name) {
            let hint = nearest(name, columns.iter().map(|column| column.name.as_str()));
            let hint = hint.map_or("; text goes in single quotes".into(), |near| format!("; did you mean {near:?}?"));
            return Err(invalid(format!("the table has no column {name:?}{hint}")));
        }
        // Without a key these values stand for the rows, and a rebuild could compute others.
        if profile.key.is_empty() && settings.shaping.computed.contains_key(name) {
            return Err(invalid(format!(
                "{name:?} is computed, and the table has no key; use the source's own columns"
            )));
        }
        if added.contains(&name.as_str()) && name != MetadataColumn::Topic.column_name() {
            return Err(invalid(format!("Frazil adds the column {name:?}, and only the source's own can name rows")));
        }
    }
    let recorded = main.state()?.shaping;
    let is_masked =
        |name: &String| settings.shaping.masks.contains_key(name) || recorded.contains_key(&format!("mask.{name}"));
    if filter.columns.iter().any(is_masked) {
        if let Some(part) = outdated_parts(main).await?.iter().find(|part| part.starts_with("mask.")) {
            return Err(invalid(format!("the table's rows were made under another `{part}` or `masking.secret`")));
        }
        let hasher = Hasher::new(settings.masking_secret()?.map_or(&[], |secret| secret.0.as_bytes()));
        let refusal = |name| {
            invalid(format!("column {name:?} is masked; only a hashed one can be used, with = or IN and values"))
        };
        filter = with_hashed_literals(&filter, &settings.shaping, &hasher).map_err(refusal)?;
    }
    Evaluator::new("--where".into(), &filter)
}

/// What the table and its changelog have read.
pub async fn stored_cutoff(main: &Table, log: Option<&Table>) -> Result<Cutoff> {
    let state = stored_state::expand(main, main.state()?).await?;
    let read = log.map_or(Ok(state.clone()), Table::state)?;
    let number = main.property::<i64>(profile::ERASURES).unwrap_or(0) + 1;
    let mut cutoff = Cutoff { number, offsets: read.offsets, topic_ids: read.topic_ids, newest: None };
    cutoff.offsets.raise_to(&state.offsets);
    for mark in state.fold.values().flat_map(|memory| memory.partitions.values()) {
        cutoff.reach(mark.newest);
    }
    Ok(cutoff)
}

/// Takes the cutoff to the ends of the topics.
pub async fn reach_ends(config: &Config, main: &Table, profile: &Profile, cutoff: &mut Cutoff) -> Result<()> {
    let (cluster, wanted) = (Arc::new(Cluster::connect(config)?), profile.topics.clone());
    let asked = cluster.clone();
    let topics = tokio::task::spawn_blocking(move || asked.topics(|topic| wanted.contains(topic))).await??;
    let registry = config.registry.as_ref().map(Registry::new).transpose()?;
    let sample =
        Sample { sampler: Arc::new(cluster), registry: registry.as_ref(), skips_bad_records: true, is_from_end: true };
    for (name, topic) in &topics {
        // The offsets of a recreated topic say nothing of the table's.
        if cutoff.topic_ids.get(name).zip(topic.id.as_ref()).is_some_and(|(stored, now)| stored != now) {
            continue;
        }
        let framing = config.registry.as_ref().map(|registry| registry.framing);
        let mut decoder = Decoder::new(Options::without_table(main.settings().clone(), framing));
        for (&partition, held) in topic.partitions.iter().filter(|(_, held)| !held.is_empty()) {
            let at = TopicPartition { topic: name.clone(), partition };
            cutoff.offsets.raise(&at, held.end);
            sample.decode_partition(&mut decoder, &at, held).await?;
            for event in decoder.take()?.0.iter().flat_map(|batch| &batch.events) {
                if event.source_ts_ms.is_some() && event.offset < held.end {
                    cutoff.reach(event.source_order());
                }
            }
        }
    }
    Ok(())
}
