//! What is stored in a Hudi table's directory: instants, plans, claims and data files.

use std::collections::BTreeSet;

use serde_json::Value;

use super::describe::TABLE_UUID;
use super::plan::Plan;
use crate::error::{Error, ErrorKind, Result};
use crate::publish::log_position::{LogPosition, another_writer};
use crate::table::Table;
use crate::table::hudi_names::BaseFile;

const CONCURRENT_READS: usize = 16;

pub fn timeline_uri(table: &Table, name: &str) -> String {
    format!("{}/.hoodie/{name}", table.hudi_directory())
}

pub fn plan_uri(table: &Table, number: u64) -> String {
    timeline_uri(table, &format!(".frazil/{number:020}.plan"))
}

/// None if it is not there.
pub async fn read_plan(table: &Table, number: u64) -> Result<Option<Plan>> {
    let uri = plan_uri(table, number);
    match table.store().read(&uri).await {
        Err(error) if error.kind == ErrorKind::Stale => Ok(None),
        bytes => serde_json::from_slice::<Plan>(&bytes?).map(Some).map_err(|error| Error::from(error).at(&uri)),
    }
}

pub async fn base_files(table: &Table) -> Result<Vec<BaseFile>> {
    let listed = table.store().list(&table.hudi_directory()).await?;
    Ok(listed.iter().filter_map(|file| BaseFile::parse(file.uri.rsplit_once("/hudi/")?.1)).collect())
}

#[derive(Default)]
pub struct Listing {
    pub has_properties: bool,
    /// File names, in the order of time.
    pub instants: BTreeSet<String>,
    pub plans: BTreeSet<u64>,
    pub claims: Vec<BaseFile>,
}

impl Listing {
    pub async fn read(table: &Table) -> Result<Self> {
        let listed = table.store().list(&format!("{}/.hoodie", table.hudi_directory())).await?;
        let mut listing = Self::default();
        for (_, name) in listed.iter().filter_map(|file| file.uri.rsplit_once("/.hoodie/")) {
            if let Some(own) = name.strip_prefix(".frazil/") {
                listing.plans.extend(own.strip_suffix(".plan").and_then(|number| number.parse::<u64>().ok()));
                listing.claims.extend(own.strip_suffix(".claim").and_then(BaseFile::parse));
            } else if name.starts_with(|first: char| first.is_ascii_digit()) || name.starts_with("timeline/") {
                // Only another writer, Hudi 1.0 or later, has the second kind.
                listing.instants.insert(name.to_owned());
            }
            listing.has_properties |= name == "hoodie.properties";
        }
        Ok(listing)
    }

    /// The newest `count` plans, oldest first, as far as each follows the one before. A stalled process may have
    /// written one where another was archived.
    pub async fn chain(&self, table: &Table, count: usize) -> Result<Vec<(u64, Plan)>> {
        let numbers: Vec<u64> = self.plans.iter().rev().take(count).copied().collect();
        let mut chain: Vec<(u64, Plan)> = Vec::new();
        'reading: for batch in numbers.chunks(CONCURRENT_READS) {
            let reads: Vec<_> = batch.iter().map(|number| read_plan(table, *number)).collect();
            let plans = futures::future::try_join_all(reads).await?;
            for (number, plan) in batch.iter().zip(plans) {
                match plan.filter(|plan| chain.last().is_none_or(|(_, next)| next.follows == Some(plan.id))) {
                    Some(plan) => chain.push((*number, plan)),
                    None if chain.is_empty() => {
                        return Err(Error::stale("its Hudi timeline changed while it was read"));
                    }
                    None => break 'reading,
                }
            }
        }
        chain.reverse();
        Ok(chain)
    }

    /// Why no more instants can follow `last`. Those that are `known` to be Frazil's are not read.
    pub async fn problem(&self, table: &Table, last: Option<&Plan>, known: &BTreeSet<String>) -> Result<Option<Error>> {
        let foreign = |what: &str| Some(another_writer(&format!("{what} of its Hudi table"), &timeline_uri(table, "")));
        if last.is_some_and(|plan| !plan.published.is_of(table)) {
            return Ok(foreign("the timeline"));
        }
        let (uuid, unknown) = (table.metadata().uuid().to_string(), &self.instants - known);
        for name in unknown {
            let bytes = table.store().read(&timeline_uri(table, &name)).await?;
            if serde_json::from_slice::<Value>(&bytes).unwrap_or_default()["extraMetadata"][TABLE_UUID] != uuid {
                return Ok(foreign(&format!("instant {name}")));
            }
        }
        Ok(None)
    }
}

pub async fn log_position(table: &Table) -> Result<LogPosition> {
    let listing = Listing::read(table).await?;
    let chain = listing.chain(table, 2).await?;
    let last = chain.last().map(|(_, plan)| plan);
    // Another writer's instant is newer than ours, since a publisher stops when it sees one.
    let ours = last.map(Plan::commit_name);
    let earlier: BTreeSet<String> =
        listing.instants.iter().filter(|name| Some(*name) <= ours.as_ref()).cloned().collect();
    let mut log_position =
        LogPosition { problem: listing.problem(table, last, &earlier).await?, ..LogPosition::default() };
    for (_, plan) in chain.into_iter().filter(|(_, plan)| plan.published.is_of(table)) {
        if listing.instants.contains(&plan.commit_name()) {
            (log_position.visible, log_position.planned) = (Some(plan.published), None);
        } else {
            log_position.planned = Some(plan.published);
        }
    }
    Ok(log_position)
}

/// Nothing if the timeline is another table's, or has another writer's instants. Unless the table `is_alone` in its
/// location, data files and their claims may be the other's.
pub async fn files_to_drop(table: &Table, is_alone: bool) -> Result<Vec<Vec<String>>> {
    if log_position(table).await?.problem.is_some() {
        return Ok(Vec::new());
    }
    let (listing, directory) = (Listing::read(table).await?, table.hudi_directory());
    let mut files = Vec::new();
    if is_alone {
        files.extend(listing.claims.iter().map(|file| timeline_uri(table, &format!(".frazil/{file}.claim"))));
    }
    let Some(&newest) = listing.plans.last() else { return Ok(vec![files]) };
    files.extend(listing.instants.iter().map(|name| timeline_uri(table, name)));
    files.extend(listing.plans.range(..newest).map(|number| plan_uri(table, *number)));
    files.push(format!("{directory}/.hoodie_partition_metadata"));
    if is_alone {
        files.extend(base_files(table).await?.iter().map(|file| format!("{directory}/{file}")));
    }
    // Readers list the directory, and would take what is left for the whole table. Without its properties they fail.
    Ok(vec![vec![timeline_uri(table, "hoodie.properties")], files, vec![plan_uri(table, newest)]])
}
