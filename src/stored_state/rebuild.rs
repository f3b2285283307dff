//! What the shards of one rebuild agree on, and what each has written. docs/format.md describes the stored form.
//!
//! The plan replaces all rows, and is committed only on the head that was read, so shards that race get the same one.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use serde::{Deserialize, Serialize};

use crate::change::{Column, ColumnType, Offsets};
use crate::changelog::internal_name;
use crate::config::TableName;
use crate::error::{Error, Result};
use crate::table::state::State;
use crate::table::{Edit, FileList, FileReader, NewFile, Selection, Table, TableWriter};

const KIND: &str = "kind";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Plan {
    pub id: uuid::Uuid,
    pub created_ms: i64,
    pub shards: u16,
    /// Every shard folds the topics up to here.
    pub cut: Offsets,
    pub topic_ids: BTreeMap<Arc<str>, String>,
    /// The main table's schema, whose columns decide each row's shard.
    pub schema_id: i32,
    pub key: Vec<String>,
    /// The main table's epoch and rules.
    pub epoch: u32,
    pub rules: toml::Table,
    /// The settings that answer for undecided rows.
    pub answers: String,
}

/// One shard's result.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Part {
    pub plan: uuid::Uuid,
    pub shard: u16,
    pub files: FileList,
    /// The main table's schema that the files were written with.
    pub schema_id: i32,
    /// With its fold memory filled in.
    pub state: State,
    /// How many records the shard left to the dead letters.
    #[serde(default)]
    pub bad_records: usize,
}

pub fn name_of(main: &Table) -> TableName {
    internal_name(main, main.branch(), "_rebuild")
}

fn columns() -> [Column; 2] {
    [Column::new(KIND, ColumnType::String), Column::new("json", ColumnType::String)]
}

/// The rebuild table as of one snapshot.
pub struct Rebuild {
    table: Table,
    pub plan: Option<Plan>,
    /// The plan's, by shard, unless the main table has since replaced a column that they wrote.
    pub parts: BTreeMap<u16, Part>,
}

impl Rebuild {
    pub async fn load(main: &Table) -> Result<Option<Self>> {
        let Some(table) = super::internal_table::load(main, &name_of(main)).await? else { return Ok(None) };
        Self::read(main, table).await.map(Some)
    }

    pub async fn load_or_create(main: &Table) -> Result<Self> {
        Self::read(main, super::internal_table::load_or_create(main, &name_of(main), &columns(), KIND).await?).await
    }

    async fn read(main: &Table, table: Table) -> Result<Self> {
        let (mut plan, mut parts, columns) = (None::<Plan>, Vec::<Part>::new(), table.columns()?);
        for file in table.contents().await?.data() {
            let arrays = FileReader::open(&table, file, &columns, Selection::All).await?.collect().await?;
            let text = |at: usize| arrays.get(at).and_then(|array| array.as_string_opt::<i32>());
            let Some((kinds, values)) = text(0).zip(text(1)) else {
                return Err(Error::stop(format!("{} no longer has its own columns", table.name)));
            };
            for (kind, json) in kinds.iter().zip(values).filter_map(|(kind, json)| kind.zip(json)) {
                if kind == "plan" {
                    plan = Some(serde_json::from_str(json)?)
                } else {
                    parts.push(serde_json::from_str(json)?)
                }
            }
        }
        parts.retain(|part| {
            let schema = main.metadata().schema_by_id(part.schema_id);
            plan.as_ref().is_some_and(|plan| plan.id == part.plan) && schema.is_some_and(|own| main.has_fields_of(own))
        });
        Ok(Self { table, plan, parts: parts.into_iter().map(|part| (part.shard, part)).collect() })
    }

    async fn write_row(&self, kind: &str, json: String) -> Result<Vec<NewFile>> {
        let mut writer = TableWriter::new(&self.table, self.table.schema().clone(), false)?;
        writer.write(&[kind, &json].map(|text| Arc::new(StringArray::from(vec![text])) as ArrayRef), &[]).await?;
        writer.into_files().await
    }

    /// Drops the plan and its parts, and stores `plan` in their place. Returns false if another shard has committed first.
    pub async fn replace(mut self, plan: Option<&Plan>) -> Result<bool> {
        let added = match plan {
            Some(plan) => self.write_row("plan", serde_json::to_string(plan)?).await?,
            None => Vec::new(),
        };
        let edit = Edit { added, removed: self.table.contents().await?.files().cloned().collect(), ..Edit::default() };
        Ok(self.table.commit_on_head(edit).await?.is_some())
    }

    pub async fn add(mut self, part: &Part) -> Result<()> {
        let files = self.write_row("part", serde_json::to_string(part)?).await?;
        let stage = |_: &Table, _: &_| Ok(Some(Edit { added: files.clone(), ..Edit::default() }));
        self.table.commit_snapshot(&files, stage).await.map(drop)
    }
}
