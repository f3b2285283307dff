//! The Iceberg schema of a version, and the name mapping by which readers find its columns in files without ids. Pure.
//!
//! The mapping also records which id each name was given. It keeps dropped columns, since older snapshots use it too.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use iceberg::spec::{
    ListType, MapType, MappedField, NameMapping, NestedField, NestedFieldRef, Schema, StructType, Type,
};

use super::version::{SourceVersion, cannot_carry};
use crate::change::schema::primitive_of;
use crate::change::{Column, ColumnType};
use crate::error::{Error, Result};

/// What writers call a list's element. DuckDB reads nulls for a name that the mapping lacks.
const ELEMENT_NAMES: [&str; 4] = ["element", "array", "array_element", "item"];

/// From here on ids are for the columns that only files have. No source's ids reach it.
const FIRST_STRAY_ID: i32 = 1_000_000_000;

/// A file's column that is none of the table's: the id of its struct, and its name.
pub type Stray = (Option<i32>, String);

pub struct Layout {
    pub schema: Schema,
    pub mapping: NameMapping,
    /// The mapping's names, by id.
    pub names: HashMap<i32, Vec<String>>,
    pub has_ids_in_files: bool,
}

struct Builder<'a> {
    version: &'a SourceVersion,
    last_id: i32,
}

pub fn needs_new_table(what: impl std::fmt::Display) -> Error {
    Error::stop(format!("{what}, which this table's snapshots cannot follow; translate it to a new table"))
}

fn all_fields(fields: &[MappedField]) -> Vec<MappedField> {
    fields.iter().flat_map(|own| [vec![own.clone()], all_fields(&children(Some(own)))].concat()).collect()
}

fn children(field: Option<&MappedField>) -> Vec<MappedField> {
    field.into_iter().flat_map(MappedField::fields).map(|own| MappedField::clone(own)).collect()
}

impl Builder<'_> {
    fn fields(
        &mut self,
        columns: &[Column],
        mut known: Vec<MappedField>,
    ) -> Result<(Vec<NestedFieldRef>, Vec<MappedField>)> {
        let (mut fields, mut mapped) = (Vec::new(), Vec::new());
        for column in columns {
            let stored = column.id.and_then(|id| self.version.stored_names.get(&id));
            let mut names = stored.cloned().unwrap_or_else(|| vec![column.name.clone()]);
            let before = known.extract_if(.., |own| own.names().iter().any(|name| names.contains(name))).next();
            let id = match (
                column.id.filter(|_| self.version.has_ids_in_files),
                before.as_ref().and_then(MappedField::field_id),
            ) {
                (Some(id), Some(earlier)) if id != earlier => {
                    return Err(needs_new_table(format!(
                        "column mapping has given column {:?} another id",
                        column.name
                    )));
                }
                (Some(id), _) | (None, Some(id)) => id,
                (None, None) => {
                    self.last_id += 1;
                    self.last_id
                }
            };
            names.extend(before.iter().flat_map(MappedField::names).cloned());
            names.sort();
            names.dedup();
            let (kind, inner) = self.kind(column, children(before.as_ref()))?;
            fields.push(Arc::new(NestedField::optional(id, &column.name, kind)));
            mapped.push(MappedField::new(Some(id), names, inner));
        }
        Ok((fields, [mapped, known].concat()))
    }

    fn kind(&mut self, column: &Column, known: Vec<MappedField>) -> Result<(Type, Vec<MappedField>)> {
        let part = |name: &str, kind: &ColumnType| Column::new(name, kind.clone());
        let parts = match &column.kind {
            ColumnType::Struct(columns) => columns.clone(),
            ColumnType::List(element) => vec![part("element", element)],
            ColumnType::Map(key, value) => vec![part("key", key), part("value", value)],
            kind @ ColumnType::Timestamp { nanos: true, .. } => {
                return Err(cannot_carry(format!("column {:?} of type {kind} in format version 2", column.name)));
            }
            kind => return Ok((primitive_of(kind), known)),
        };
        let (fields, mut mapped) = self.fields(&parts, known)?;
        if let (ColumnType::List(_), Some(element)) = (&column.kind, mapped.first_mut()) {
            *element =
                MappedField::new(element.field_id(), ELEMENT_NAMES.map(String::from).into(), children(Some(element)));
        }
        let kind = match (&column.kind, fields.as_slice()) {
            (ColumnType::List(_), [element]) => Type::List(ListType::new(element.clone())),
            (ColumnType::Map(..), [key, value]) => {
                Type::Map(MapType::new(NestedField { required: true, ..NestedField::clone(key) }.into(), value.clone()))
            }
            _ => Type::Struct(StructType::new(fields)),
        };
        Ok((kind, mapped))
    }
}

fn with_strays(
    mut fields: Vec<MappedField>,
    parent: Option<i32>,
    strays: &BTreeSet<Stray>,
    next_id: &mut i32,
) -> Vec<MappedField> {
    for field in &mut fields {
        let inner = with_strays(children(Some(field)), field.field_id(), strays, next_id);
        *field = MappedField::new(field.field_id(), field.names().to_vec(), inner);
    }
    for (_, name) in strays.iter().filter(|(own, _)| *own == parent) {
        if !fields.iter().any(|own| own.names().contains(name)) {
            fields.push(MappedField::new(Some(*next_id), vec![name.clone()], Vec::new()));
            *next_id += 1;
        }
    }
    fields
}

impl Layout {
    /// DuckDB reads nulls for all columns that come after one which the mapping lacks.
    pub fn map_strays(&mut self, strays: &BTreeSet<Stray>) {
        let mut next_id = self.names.keys().map(|id| id.saturating_add(1)).fold(FIRST_STRAY_ID, i32::max);
        self.mapping = NameMapping::new(with_strays(self.mapping.fields().to_vec(), None, strays, &mut next_id));
    }

    /// `previous` is the table's name mapping so far.
    pub fn of(version: &SourceVersion, previous: &[MappedField]) -> Result<Self> {
        let last_id = all_fields(previous)
            .iter()
            .filter_map(MappedField::field_id)
            .filter(|id| *id < FIRST_STRAY_ID)
            .max()
            .unwrap_or(0);
        let (fields, mapped) = Builder { version, last_id }.fields(&version.columns, previous.to_vec())?;
        let (all, mut ids) = (all_fields(&mapped), HashSet::new());
        if let Some(repeated) = all.iter().find(|own| !ids.insert(own.field_id())) {
            return Err(needs_new_table(format!("column {:?} has taken another's id", repeated.names().join("/"))));
        }
        Ok(Self {
            schema: Schema::builder().with_fields(fields).build()?,
            names: all.iter().filter_map(|own| Some((own.field_id()?, own.names().to_vec()))).collect(),
            mapping: NameMapping::new(mapped),
            has_ids_in_files: version.has_ids_in_files,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each column is its name, and its id and stored name under column mapping.
    fn layout(columns: &[(&str, Option<(i32, &str)>)], previous: Option<&Layout>) -> Result<Layout> {
        let column = |(name, own): &(&str, Option<(i32, &str)>)| Column {
            id: own.map(|(id, _)| id),
            ..Column::new(*name, ColumnType::Int)
        };
        let stored = columns.iter().filter_map(|(_, own)| own.map(|(id, name)| (id, vec![name.to_owned()])));
        let version = SourceVersion {
            name: String::new(),
            columns: columns.iter().map(column).collect(),
            stored_names: stored.collect(),
            has_ids_in_files: columns[0].1.is_some(),
            partition_columns: Vec::new(),
            files: Vec::new(),
        };
        Layout::of(&version, previous.map_or(&[], |own| own.mapping.fields()))
    }

    #[test]
    fn a_name_keeps_its_id_also_once_it_is_dropped() {
        let first = layout(&[("a", None), ("b", None)], None).unwrap();
        let second = layout(&[("c", None), ("a", None)], Some(&first)).unwrap();
        assert_eq!(["a", "c"].map(|name| second.schema.field_id_by_name(name)), [Some(1), Some(3)]);
        assert_eq!(second.names[&2], ["b"]);
    }

    #[test]
    fn column_mapping_may_be_turned_on_only_with_the_same_ids() {
        let first = layout(&[("a", None), ("b", None)], None).unwrap();
        assert!(layout(&[("x", Some((1, "a"))), ("b", Some((2, "b")))], Some(&first)).is_ok());
        assert!(layout(&[("b", Some((1, "b")))], Some(&first)).is_err());
        assert!(layout(&[("a", Some((1, "a"))), ("c", Some((2, "c")))], Some(&first)).is_err());
    }
}
