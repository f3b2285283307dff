//! A private copy of a table on local disk, folded again from its topics or changelog, for `verify` and `rebuild`.

use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::catalog::{self, Access, NewTable};
use crate::change::{Column, ColumnType, Offsets, RowShard, Shard, with_write_defaults};
use crate::config::{
    Config, DeadLetterTarget, DeleteFormat, INTERNAL_NAMESPACE, Mode, TableName, TableSettings, nearest,
};
use crate::coordinator::setup::new_table;
use crate::dead_letters::{DeadLetter, DeadLetters, Failures, LetterCheck};
use crate::error::{Error, Result};
use crate::materialize::answers::ANSWERS;
use crate::materialize::{Identity, IndexBudget, Materializer, identity};
use crate::observe::TableStates;
use crate::pipeline::Pipeline;
use crate::source::{Input, View};
use crate::stored_state;
use crate::table::Table;
use crate::table::evolve::without_ids;
use crate::table::profile::{self, Profile};
use crate::table::state::State;

pub struct Refold {
    pub config: Arc<Config>,
    letter_check: Option<Arc<LetterCheck>>,
    directory: tempfile::TempDir,
    _lock: File,
}

const PREFIX: &str = "refold-";

/// Removes the copies that killed commands have left. A live one holds a lock on its directory.
pub fn remove_abandoned(state_dir: &Path) {
    let entries = std::fs::read_dir(state_dir).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)) {
        // It is locked before anything is put in it.
        let is_filled = entry.path().join("catalog.db").exists();
        if is_filled && File::open(entry.path()).is_ok_and(|directory| directory.try_lock().is_ok()) {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

/// Fails if `shard` is only a part of the table, and the rows of `main` cannot be split.
pub fn check_can_split(shard: Shard, main: &Table, profile: &Profile) -> Result<()> {
    if shard == Shard::WHOLE {
        return Ok(());
    }
    if profile.mode == Mode::Upsert && profile.key.is_empty() {
        return Err(Error::bad_setting(format!(
            "table {} has no key to split its changes by; run the command without --shard",
            main.name
        )));
    }
    if profile.keeps_versions {
        return Err(Error::bad_setting(format!("table {} keeps versions; run the command without --shard", main.name)));
    }
    if profile.renamed_key(main.settings()) != profile.key {
        return Err(Error::bad_setting(format!(
            "table {} has yet to rename its key; run the sink on it once",
            main.name
        )));
    }
    Ok(())
}

/// The rows of `main` that are a shard's, by their values in `columns`. None if that is all of them.
pub fn row_shard(shard: Shard, columns: &[Column], main: &Table, profile: &Profile) -> Result<Option<RowShard>> {
    check_can_split(shard, main, profile)?;
    if shard == Shard::WHOLE {
        return Ok(None);
    }
    let Identity { columns, is_key, .. } = identity(columns, &profile.key, main.settings());
    Ok(Some(RowShard::new(shard, columns, is_key)))
}

impl Refold {
    pub async fn new(config: &Config, main: &Table, profile: &Profile) -> Result<Self> {
        remove_abandoned(&config.state_dir);
        let make = || {
            crate::state_dir::create(&config.state_dir)?;
            let owner_only = Permissions::from_mode(0o700);
            let directory =
                tempfile::Builder::new().prefix(PREFIX).permissions(owner_only).tempdir_in(&config.state_dir)?;
            let lock = File::open(directory.path())?;
            lock.lock().map(|()| (directory, lock))
        };
        let (directory, lock) = make().map_err(|error: std::io::Error| {
            Error::bad_setting(format!("cannot use the state directory {}: {error}", config.state_dir.display()))
        })?;
        let topics = profile.topics.iter().cloned().collect();
        let settings = TableSettings {
            erased: Arc::new(stored_state::erased::load(main).await?),
            ..TableSettings::clone(main.settings())
        };
        let config = Arc::new(config.for_refold(&main.name, &settings, topics, directory.path()));
        Ok(Self { config, letter_check: None, directory, _lock: lock })
    }

    /// For a file that is to be removed with the copy.
    pub fn path_of(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The copy will hold only these rows of the table.
    pub fn keep_to(&mut self, table: &TableName, shard: Option<RowShard>) {
        let settings = TableSettings { shard, ..TableSettings::clone(&self.config.settings_of(table)) };
        Arc::make_mut(&mut self.config).tables.insert(table.clone(), Arc::new(settings));
    }

    /// Bad records will not stop the fold, whatever `errors.tolerance` is by now.
    pub fn tolerate_bad_records(&mut self) {
        let target = DeadLetterTarget::Table(TableName::new(INTERNAL_NAMESPACE, "dead_letters"));
        Arc::make_mut(&mut self.config).dead_letters = Some(target);
    }

    /// The fold will compare these letters with the records at their places.
    pub fn compare_with(&mut self, letters: &[DeadLetter]) -> Arc<LetterCheck> {
        self.letter_check.insert(Arc::new(LetterCheck::new(letters))).clone()
    }

    /// An empty table with the columns and key of `main`, which begins at `origin`. The columns in `untyped` take
    /// their types from its records.
    pub async fn create(
        &self,
        main: &Table,
        profile: &Profile,
        origin: &State,
        untyped: &BTreeSet<String>,
    ) -> Result<Table> {
        let mut table = self.describe(main, profile, origin, untyped)?;
        table.schema = with_write_defaults(&table.schema, main.schema())?;
        self.create_as(main, table).await
    }

    /// The rows of a changelog have their `write-default`s already.
    pub async fn create_for_changelog(&self, main: &Table, profile: &Profile, origin: &State) -> Result<Table> {
        self.create_as(main, self.describe(main, profile, origin, &BTreeSet::new())?).await
    }

    async fn create_as(&self, main: &Table, table: NewTable) -> Result<Table> {
        let catalog = catalog::connect(&self.config, Access::Create).await?;
        Table::create(&catalog, &main.name, &self.config.settings_of(&main.name), table).await
    }

    fn describe(
        &self,
        main: &Table,
        profile: &Profile,
        origin: &State,
        untyped: &BTreeSet<String>,
    ) -> Result<NewTable> {
        let column = |own: &Column| match untyped.contains(&own.name) {
            true => Column::inferred(&own.name, ColumnType::Unknown),
            false => without_ids(own),
        };
        let (settings, columns) =
            (self.config.settings_of(&main.name), main.columns()?.iter().map(column).collect::<Vec<_>>());
        let mut table =
            new_table(&settings, &Profile { deletes: DeleteFormat::Vector, ..profile.clone() }, &columns, origin)?;
        // A name that `defaults` excludes may be a column of other topics, which are not read here. So it is checked
        // only if it looks misspelt.
        let looks_misspelt = |name: &str| nearest(name, columns.iter().map(|column| column.name.as_str())).is_some();
        let mut checked = profile::checked_exclusions(main.metadata());
        checked.extend(settings.exclude.of_defaults.iter().filter(|name| !looks_misspelt(name)).cloned());
        let mut found = profile::names_in(main.metadata(), profile::FOUND);
        found.extend(settings.exclude.masks_of_defaults.iter().filter(|name| !looks_misspelt(name)).cloned());
        table.properties.insert(profile::FOUND.into(), serde_json::to_string(&found)?);
        table.properties.insert(profile::EXCLUDED.into(), serde_json::to_string(&checked)?);
        table
            .properties
            .extend(main.metadata().properties().get(ANSWERS).map(|json| (ANSWERS.to_owned(), json.clone())));
        Ok(table)
    }

    /// The table's topics, read without joining the consumer group.
    pub async fn open_source(&self, dump: Option<&Path>) -> Result<(Input, Arc<View>)> {
        let input = Input::open(&self.config, dump, true).await?;
        let view = input.source().view().borrow().clone();
        Ok((input, view))
    }

    /// Returns the bad records. Without `dead_letters`, they go to a table that ends with the copy.
    pub async fn fold_source(
        &self,
        table: &mut Table,
        input: Input,
        limit: Option<Offsets>,
        dead_letters: Option<DeadLetters>,
        shutdown: &CancellationToken,
    ) -> Result<Failures> {
        let (config, catalog) = (self.config.clone(), table.catalog().clone());
        let noted = Arc::new(tokio::sync::Mutex::new(Failures::new()));
        let dead_letters = dead_letters.or(DeadLetters::new(&config, &catalog)?).map(|own| own.noting_in(&noted));
        let folded = Pipeline {
            dead_letters,
            letter_check: self.letter_check.clone(),
            previous_sink: None,
            awaited: Vec::new(),
            config,
            catalog,
            source: input.source(),
            states: TableStates::new(None),
            until_idle: true,
            limit,
            shutdown: shutdown.clone(),
        }
        .run()
        .await;
        folded.and(input.close().await)?;
        if shutdown.is_cancelled() {
            return Err(Error::stop("interrupted; the table is unchanged"));
        }
        table.refresh().await?;
        let failures = std::mem::take(&mut *noted.lock().await);
        Ok(failures)
    }

    pub async fn fold_changelog(
        &self,
        table: Table,
        original: Table,
        changelog: Table,
        until: Offsets,
    ) -> Result<Table> {
        let limit = self.config.memory_limit;
        let mut materializer =
            Materializer::new(table, Arc::new(IndexBudget::new(limit / 4, self.config.state_dir.clone())))
                .replaying(original, changelog, until);
        while materializer.step(&Offsets::default(), limit / 8).await?.leaves_work() {}
        Ok(materializer.main)
    }
}
