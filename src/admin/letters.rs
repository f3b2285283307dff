//! Which dead letters belong to which tables, and which of them a rebuild has settled.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::swap::epoch_of;
use crate::catalog::{self, Access, Catalog};
use crate::change::Offsets;
use crate::config::{Config, DeadLetterTarget, TableName};
use crate::dead_letters::{DeadLetter, Place, read_stored, remove_stored};
use crate::error::{Error, ErrorKind, Result};
use crate::query::{find_own_table, load_all};
use crate::table::Table;
use crate::table::profile::{LETTERS_EPOCH, Profile};

/// A table is made from its first good record, and until then each start reads its topics from their beginning.
const READ_AGAIN: &str = "start the sink, or pause and resume the table, so that it reads the topic again; then replay";

/// A table that reads some topics.
pub struct Reader {
    pub name: TableName,
    pub topics: BTreeSet<String>,
    pub has_route: bool,
    pub epoch: u32,
}

/// A letter does not name its table, so it belongs to all that read its topic.
pub struct Readers<'a> {
    config: &'a Config,
    pub tables: Vec<Reader>,
    /// A table that cannot be loaded may read any topic.
    unloadable: Option<String>,
}

impl<'a> Readers<'a> {
    pub async fn load(config: &'a Config, catalog: &Arc<dyn Catalog>) -> Result<Self> {
        let reader = async |table: Table, profile: Profile| Reader {
            name: table.name.clone(),
            topics: profile.topics,
            epoch: epoch_of(&table),
            has_route: table.settings().shaping.route.is_some(),
        };
        let (tables, unloadable) = load_all(config, catalog, reader).await?;
        Ok(Self { config, tables, unloadable: unloadable.into_iter().next().map(|first| first.table) })
    }

    pub fn of_topic(&self, topic: &str) -> Vec<&Reader> {
        self.tables.iter().filter(|table| table.topics.contains(topic)).collect()
    }

    /// Why a letter of the topic must stay, although the tables for which `has_it` holds have its change.
    pub fn why_it_stays(&self, topic: &str, has_it: impl Fn(&TableName) -> bool) -> Option<String> {
        let readers = self.of_topic(topic);
        let is_awaited = |name: &TableName| self.unloadable.is_none() && readers.iter().all(|own| own.name != *name);
        if let Some(name) = self.config.tables_fed_by(topic).into_iter().find(is_awaited) {
            Some(format!("table {name} has stored nothing of its topic yet; {READ_AGAIN}"))
        } else if readers.is_empty() {
            Some(format!("no table has stored anything of its topic yet; {READ_AGAIN}"))
        } else if let Some(other) = readers.iter().find(|table| !has_it(&table.name)) {
            Some(format!("table {} reads its topic too; replay without naming a table", other.name))
        } else if readers.iter().any(|table| table.has_route) {
            Some("the tables that exist have it, but its topic is routed, and it may name another".to_owned())
        } else {
            self.unloadable.as_ref().map(|table| format!("table {table} cannot be loaded, and may read its topic too"))
        }
    }
}

/// The letters of one topic that share a cause.
pub struct LetterGroup {
    pub topic: Arc<str>,
    pub cause: Option<String>,
    pub count: u64,
    /// The lowest and the highest offset in each partition.
    pub offsets: BTreeMap<i32, (i64, i64)>,
}

/// The largest group comes first.
pub fn group_by_cause(letters: Vec<DeadLetter>) -> Vec<LetterGroup> {
    let mut groups = BTreeMap::new();
    for DeadLetter { place: (at, offset), cause, .. } in letters {
        let group = groups.entry((at.topic.clone(), cause.clone())).or_insert_with(|| LetterGroup {
            topic: at.topic.clone(),
            cause,
            count: 0,
            offsets: BTreeMap::new(),
        });
        let (first, last) = group.offsets.entry(at.partition).or_insert((offset, offset));
        (*first, *last) = (offset.min(*first), offset.max(*last));
        group.count += 1;
    }
    let mut groups: Vec<LetterGroup> = groups.into_values().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.count));
    groups
}

/// The table of that name, and those of `topics` that the settings lead to it. None if there are none.
fn awaited_table(config: &Config, text: &str, topics: &BTreeSet<Arc<str>>) -> Option<(TableName, BTreeSet<String>)> {
    let name = TableName::parse(text).ok()?;
    let own = topics.iter().filter(|topic| config.tables_fed_by(topic).contains(&name));
    let own: BTreeSet<String> = own.map(ToString::to_string).collect();
    (!own.is_empty()).then_some((name, own))
}

/// The letters of the table that a user has named, or all.
pub async fn find_letters(
    config: &Config,
    table: Option<&str>,
) -> Result<(Arc<dyn Catalog>, Option<TableName>, Vec<DeadLetter>)> {
    if let DeadLetterTarget::Topic(topic) = &config.dead_letter_target {
        return Err(Error::bad_setting(format!(
            "the dead letters go to topic {topic}, where none can be marked as replayed; read them with a Kafka client, \
             and use `frazil rebuild` to bring their records back"
        )));
    }
    let catalog = catalog::connect(config, Access::Existing).await?;
    let mut letters = read_stored(config, &catalog).await?;
    let Some(text) = table else { return Ok((catalog, None, letters)) };
    let topics: BTreeSet<Arc<str>> = letters.iter().map(|letter| letter.place.0.topic.clone()).collect();
    let (name, topics) = match find_own_table(config, text).await {
        Ok((main, profile)) => (main.name.clone(), profile.topics),
        // A table that has had only bad records does not exist yet.
        Err(error) if error.kind == ErrorKind::BadSetting => awaited_table(config, text, &topics).ok_or(error)?,
        Err(error) => return Err(error),
    };
    letters.retain(|letter| topics.contains(&*letter.place.0.topic));
    Ok((catalog, Some(name), letters))
}

pub async fn list_dead_letters(config: &Config, table: Option<&str>) -> Result<Vec<LetterGroup>> {
    Ok(group_by_cause(find_letters(config, table).await?.2))
}

/// Takes out the letters between two offsets that a rebuild of `main` has not found `unsettled`, unless another table
/// still needs them.
pub async fn remove_rebuilt(
    config: &Config,
    main: &mut Table,
    (from, until): (&Offsets, &Offsets),
    unsettled: &BTreeSet<Place>,
) -> Result<()> {
    let letters = read_stored(config, main.catalog()).await?;
    let is_settled = |place: &Place| {
        until.passed(&place.0, place.1) && !from.passed(&place.0, place.1) && !unsettled.contains(place)
    };
    let mut places: BTreeSet<Place> = letters.into_iter().map(|letter| letter.place).filter(is_settled).collect();
    if !places.is_empty() {
        let readers = Readers::load(config, main.catalog()).await?;
        // A command that has followed may have found the records bad again.
        let is_current = readers.tables.iter().any(|own| own.name == main.name && own.epoch == epoch_of(main));
        places.retain(|(at, _)| is_current && readers.why_it_stays(&at.topic, |name| *name == main.name).is_none());
    }
    if !places.is_empty() {
        main.set_properties([(LETTERS_EPOCH.to_owned(), main.state()?.epoch.to_string())].into()).await?;
    }
    remove_stored(config, main.catalog(), &places).await
}
