//! Carries out a change of columns: in the metadata where Iceberg allows it, and otherwise by rewriting the files.

use std::collections::{BTreeSet, HashMap};

use iceberg::spec::Schema;

use super::Table;
use super::commit::Change;
use super::evolve::Evolution;
use super::profile::{CHANGELOG_OF, identifier_names};
use super::type_rewrite::TypeRewrite;
use crate::change::schema::{SchemaBuilder, can_identify};
use crate::change::{Column, ColumnType};
use crate::config::TableSettings;
use crate::error::{Error, Result};
use crate::retry::Retries;

#[must_use]
pub enum Altered {
    Done,
    /// Someone else changed the table: reload and decide again.
    Conflict,
    /// This inferred column has a whole number that a double cannot hold: decide again, with it marked as inexact.
    Inexact(String),
}

/// What a caller that repeats [`Table::alter`] carries from one attempt to the next.
pub struct AlterAttempts {
    /// The columns that the next evolution must treat as inexact.
    pub inexact: BTreeSet<String>,
    retries: Retries,
}

impl Default for AlterAttempts {
    fn default() -> Self {
        Self { inexact: BTreeSet::new(), retries: Retries::for_conflicts() }
    }
}

impl AlterAttempts {
    /// Returns whether the change is done. If it is not, this prepares the next attempt.
    pub async fn conclude(&mut self, altered: Altered, table: &mut Table) -> Result<bool> {
        match altered {
            Altered::Done => return Ok(true),
            Altered::Inexact(column) if self.inexact.insert(column.clone()) => {}
            Altered::Inexact(column) => return Err(fits_no_type(&column)),
            // Workers and shards add the same columns at about the same time.
            Altered::Conflict => {
                self.retries.after_conflict().await?;
                table.refresh().await?;
            }
        }
        Ok(false)
    }
}

/// For a column that still fails to convert after it was marked as inexact.
pub fn fits_no_type(column: &str) -> Error {
    Error::stop(format!(
        "column {column:?} holds values that fit no one type; give it the type \"string\" in `column_types`"
    ))
}

/// Nanosecond timestamps came with version 3.
pub fn check_version(columns: &[Column], is_version_3: bool) -> Result<()> {
    match columns
        .iter()
        .find(|column| column.kind.contains(&|kind| matches!(kind, ColumnType::Timestamp { nanos: true, .. })))
    {
        Some(column) if !is_version_3 => Err(Error::bad_setting(format!(
            "column {:?}: `types.nanoseconds` needs table version 3; set deletes = \"vector\"",
            column.name
        ))),
        _ => Ok(()),
    }
}

impl Table {
    /// The schema that `alter` would give the table.
    pub fn schema_for(
        &self,
        evolution: &Evolution,
        settings: &TableSettings,
        nullable: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Schema> {
        check_version(&evolution.columns, self.is_version_3())?;
        let renamed = |name: &String| {
            if self.schema().field_by_name(name).is_some() {
                settings.renamed.get(name).unwrap_or(name).clone()
            } else {
                name.clone()
            }
        };
        let mut identifiers: Vec<String> = identifier_names(self.metadata()).iter().map(renamed).collect();
        if evolution
            .columns
            .iter()
            .any(|column| identifiers.contains(&column.name) && (!can_identify(&column.kind) || nullable(&column.name)))
        {
            identifiers.clear();
        }
        let fields = self.schema().as_struct().fields().iter();
        let required: Vec<String> = fields
            .filter(|field| field.required)
            .map(|field| renamed(&field.name))
            .filter(|name| !nullable(name))
            .collect();
        let schema = SchemaBuilder::new(Some(self.schema()), self.metadata().last_column_id()).build(
            &evolution.columns,
            &required,
            &identifiers,
        )?;
        self.check_layout_survives(&schema).map(|()| schema)
    }

    /// `nullable` says which columns are about to get nulls: those stop being required.
    pub async fn alter(
        &mut self,
        evolution: &Evolution,
        settings: &TableSettings,
        nullable: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Altered> {
        let schema = self.schema_for(evolution, settings, nullable)?;
        let before = self.columns()?;
        let altered = match evolution.rewrites && self.head().is_some() {
            true => self.rewrite_as(schema, evolution, settings).await?,
            false => self.change_metadata(schema, evolution).await?,
        };
        if matches!(altered, Altered::Done) && self.property::<String>(CHANGELOG_OF).is_none() {
            self.log_changes(&before, evolution);
        }
        Ok(altered)
    }

    fn log_changes(&self, before: &[Column], evolution: &Evolution) {
        let by_name: HashMap<&str, &Column> = before.iter().map(|column| (column.name.as_str(), column)).collect();
        for Column { name, kind, .. } in &evolution.columns {
            let old_name = evolution.sources.get(name).and_then(|sources| sources.last());
            let change = match (by_name.get(name.as_str()), old_name) {
                (_, Some(old)) => format!("column {old:?} is now called {name:?}"),
                (None, _) => format!("column {name:?} is added, as {kind}"),
                (Some(old), _) if old.kind.arrow_type() != kind.arrow_type() => {
                    format!("column {name:?} changes from {} to {kind}", old.kind)
                }
                _ => continue,
            };
            tracing::info!(table = %self.name, "table {}: {change}", self.name);
        }
    }

    async fn change_metadata(&mut self, schema: Schema, evolution: &Evolution) -> Result<Altered> {
        let (_, updates) = self.schema_updates(schema.clone())?;
        if updates.is_empty() {
            return Ok(Altered::Done);
        }
        // A column takes a new id without a rewrite only while it has no values, so no commit may slip in between.
        let drops_ids =
            evolution.rewrites || self.schema().field_id_to_name_map().len() > count_ids(&evolution.columns);
        let ids = |table: &Self| {
            (table.schema().schema_id(), table.metadata().last_column_id(), table.metadata().schemas_iter().len())
        };
        let (base, base_ids) = (self.version(), ids(self));
        let stage = |table: &Self| {
            let fits = if drops_ids { table.version() == base } else { ids(table) == base_ids };
            let requirements = drops_ids.then(|| table.head_unchanged()).into_iter().collect();
            Ok(Change::metadata(requirements, updates.clone()).filter(|_| fits))
        };
        // A change that landed and was answered with a conflict shows only in the schema itself.
        let is_done = self.commit_metadata(stage).await? || self.schema_updates(schema)?.1.is_empty();
        Ok(if is_done { Altered::Done } else { Altered::Conflict })
    }

    /// The updates that make `key` the identifier fields, or remove those where it cannot be.
    pub fn identify_by(&self, key: &[String]) -> Result<Vec<iceberg::TableUpdate>> {
        let fit = |name: &String| {
            self.schema().field_by_name(name).filter(|field| {
                field.required && crate::change::schema::column_of(field).is_ok_and(|column| can_identify(&column.kind))
            })
        };
        let ids: Option<Vec<i32>> = key.iter().map(|name| fit(name).map(|field| field.id)).collect();
        let schema = Schema::builder()
            .with_fields(self.schema().as_struct().fields().iter().cloned())
            .with_identifier_field_ids(ids.unwrap_or_default())
            .build()?;
        Ok(self.schema_updates(schema)?.1)
    }

    fn check_layout_survives(&self, schema: &Schema) -> Result<()> {
        let partitioned =
            self.metadata().partition_specs_iter().flat_map(|spec| spec.fields()).map(|field| field.source_id);
        let mut used =
            partitioned.chain(self.metadata().default_sort_order().fields.iter().map(|field| field.source_id));
        match used.find_map(|id| self.schema().name_by_field_id(id).filter(|_| schema.field_by_id(id).is_none())) {
            Some(name) => Err(Error::stop(format!(
                "column {name:?} needs another type or is to be dropped, but the table is partitioned or sorted by it; keep it, with its type in `column_types`, or write to a new table"
            ))),
            None => Ok(()),
        }
    }

    /// The schema and the rewritten files arrive in one commit, so no reader sees the column empty.
    async fn rewrite_as(&mut self, schema: Schema, evolution: &Evolution, settings: &TableSettings) -> Result<Altered> {
        tracing::info!(table = %self.name,
            "table {}: rewriting its files, since a column changed in a way that metadata alone cannot",
            self.name
        );
        let mut rewrite = TypeRewrite::new(self, schema, evolution, settings)?;
        let landed = self.commit(&mut rewrite).await?;
        Ok(rewrite.inexact_column().map_or(landed.map_or(Altered::Conflict, |_| Altered::Done), Altered::Inexact))
    }
}

fn count_ids(columns: &[Column]) -> usize {
    fn inside(kind: &ColumnType) -> usize {
        match kind {
            ColumnType::Struct(fields) => count_ids(fields),
            ColumnType::List(element) => 1 + inside(element),
            ColumnType::Map(key, value) => 2 + inside(key) + inside(value),
            _ => 0,
        }
    }
    columns.iter().filter(|column| column.id.is_some()).map(|column| 1 + inside(&column.kind)).sum()
}
