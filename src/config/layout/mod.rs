//! The settings that give a table the rows and columns of a Kafka Connect sink.

mod added;
mod rewrite;
mod steps;
mod time_format;

use std::collections::BTreeMap;

pub use self::added::{AddedColumn, Fact};
pub use self::rewrite::{Rewrite, rewritten, whole_match};
pub use self::steps::{Action, CastType, Condition, Step, TimeConversion, TimeType};
pub use self::time_format::TimeFormat;
use super::partition::{PartitionTerm, parse_partition_term};
use super::section::Section;
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSource {
    /// The record's value as it is, even if that is an envelope.
    Record,
    /// An envelope's `after`, or its `before` for a delete.
    Unwrapped,
    /// The record's value as one text, of which the steps make a row.
    Text,
}

/// What the arrays of a MongoDB document become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrays {
    Lists,
    /// With the fields `_0`, `_1` and so on, whose types may differ.
    Structs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDelete {
    Apply,
    /// The delete's old row is written like any other.
    Write,
    Skip,
}

#[derive(Clone, Debug)]
pub struct SinkLayout {
    pub rows: RowSource,
    /// For an envelope that is unwrapped.
    pub on_delete: OnDelete,
    /// The path of a value that starts with D in a delete, for records that are not unwrapped.
    pub op_field: Option<String>,
    /// Where there are steps, those that the steps add.
    pub added: Vec<AddedColumn>,
    pub topic_rewrites: Vec<Rewrite>,
    /// Set if an envelope's `before` and `after` are MongoDB documents whose fields are wanted.
    pub documents: Option<Arrays>,
    pub steps: Vec<Step>,
    pub ignore_case: bool,
    pub evolve: NewFields,
}

/// What becomes of the fields for which a table has no column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NewFields {
    Added,
    LeftOut,
    /// Nobody has said whether they are wanted, so the table stops.
    Refused,
}

impl SinkLayout {
    pub fn read(section: &mut Section) -> Result<Option<Self>> {
        let sources = [("record", RowSource::Record), ("unwrapped", RowSource::Unwrapped), ("text", RowSource::Text)];
        let rows = section.choice("rows", &sources)?;
        let deletes = [("apply", OnDelete::Apply), ("write", OnDelete::Write), ("skip", OnDelete::Skip)];
        let new_fields = [("true", NewFields::Added), ("false", NewFields::LeftOut), ("stop", NewFields::Refused)];
        let is_set = !section.is_empty();
        let mut layout = Self {
            rows: rows.unwrap_or(RowSource::Record),
            on_delete: section.choice("on_delete", &deletes)?.unwrap_or(OnDelete::Apply),
            op_field: section.text("op_field")?,
            added: section.parsed_list("added", AddedColumn::parse)?.unwrap_or_default(),
            topic_rewrites: section.parsed_list("topic_rewrites", Rewrite::parse)?.unwrap_or_default(),
            documents: section.choice("documents", &[("lists", Arrays::Lists), ("structs", Arrays::Structs)])?,
            steps: steps::read(section)?,
            ignore_case: section.flag("ignore_case")?.unwrap_or(false),
            evolve: section.choice("evolve", &new_fields)?.unwrap_or(NewFields::Added),
        };
        if layout.has_steps() {
            layout.add_by_steps();
        }
        match rows {
            None if is_set => Err(section.invalid("rows", "a layout needs it, as \"record\" or \"unwrapped\"")),
            Some(RowSource::Text) if layout.steps.is_empty() || layout.documents.is_some() => {
                Err(section.invalid("rows", "\"text\" needs steps that make a row of it, and takes no `documents`"))
            }
            rows => Ok(rows.map(|_| layout)),
        }
    }

    /// Makes `added` the last step, and then lists in it what all the steps add.
    fn add_by_steps(&mut self) {
        let last = std::mem::take(&mut self.added);
        if !last.is_empty() {
            let label = "`layout.added`".to_owned();
            self.steps.push(Step { label, action: Action::Add(last), condition: None, is_on_key: false });
        }
        for step in &self.steps {
            if let Action::Add(columns) = &step.action {
                self.added.extend(columns.iter().cloned());
            }
        }
    }

    /// Whether each record is rewritten before it is decoded.
    pub fn has_steps(&self) -> bool {
        !self.steps.is_empty() || self.documents.is_some()
    }

    /// Whether some of a record's values must be stored nowhere.
    pub fn hides_values(&self) -> bool {
        self.steps.iter().any(|step| match &step.action {
            Action::Mask { .. } => true,
            Action::Select { include, exclude, .. } => !include.is_empty() || !exclude.is_empty(),
            _ => false,
        })
    }

    /// The fields that its steps mask or leave out by name.
    pub fn hidden(&self) -> impl Iterator<Item = &str> {
        let lists = self.steps.iter().filter_map(|step| match &step.action {
            Action::Mask { fields, .. } | Action::Select { exclude: fields, .. } => Some(fields),
            _ => None,
        });
        lists.flatten().map(String::as_str)
    }

    /// The lists of its steps that leave out every other field.
    pub fn include_lists(&self) -> impl Iterator<Item = &Vec<String>> {
        self.steps.iter().filter_map(|step| match &step.action {
            Action::Select { include, .. } if !include.is_empty() => Some(include),
            _ => None,
        })
    }

    /// Whether a column, or a dotted or flattened path, is among those that it adds.
    pub fn adds(&self, column: &str) -> bool {
        let of_steps = self.steps.iter().filter(|step| !step.is_on_key).flat_map(|step| match &step.action {
            Action::Add(columns) => columns.as_slice(),
            _ => &[],
        });
        let is_it =
            |added: &AddedColumn| added.parent.as_ref().map_or(column == added.name, |own| column.starts_with(own));
        self.added.iter().chain(of_steps).any(is_it)
    }

    /// Whether a column, or a dotted path, may hold anything but the record's own field of that name.
    pub fn may_make(&self, column: &str) -> bool {
        // A struct changes with its fields, and a field with its struct.
        let is_within = |path: &str, outer: &str| {
            let mut steps = path.split('.');
            outer.split('.').all(|step| steps.next().is_some_and(|own| own.eq_ignore_ascii_case(step)))
        };
        let overlaps = |name: &String| is_within(column, name) || is_within(name, column);
        let changes = |step: &Step| match &step.action {
            Action::Skip | Action::RenameTopic(_) | Action::KeyFrom(_) | Action::Add(_) => false,
            Action::Cast(casts) => casts.iter().any(|(field, _)| overlaps(field)),
            Action::Timestamp(conversion) => overlaps(&conversion.field),
            Action::Mask { fields, .. } => fields.iter().any(overlaps),
            Action::Copy { to, .. } => overlaps(to),
            Action::Select { include, exclude, rename } => {
                let is_left_out = !include.is_empty() && !include.iter().any(overlaps);
                is_left_out || exclude.iter().any(overlaps) || rename.iter().any(|(a, b)| overlaps(a) || overlaps(b))
            }
            Action::Flatten(delimiter) => column.contains(delimiter.as_str()) || column.contains('.'),
            Action::KeepEnvelope | Action::Extract(_) | Action::Hoist(_) | Action::Dms | Action::JsonToMap { .. } => {
                true
            }
        };
        self.documents.is_some()
            || self.added.iter().any(|added| overlaps(added.parent.as_ref().unwrap_or(&added.name)))
            || self.steps.iter().filter(|step| !step.is_on_key).any(changes)
    }
}

/// What applies only to a table that does not exist yet.
#[derive(Clone, Debug, Default)]
pub struct Creation {
    pub is_forbidden: bool,
    pub partition_by: Vec<PartitionTerm>,
    pub properties: BTreeMap<String, String>,
    pub version_3: bool,
}

impl Creation {
    pub fn read(section: &mut Section) -> Result<Self> {
        Ok(Self {
            is_forbidden: section.flag("enabled")? == Some(false),
            partition_by: section.parsed_list("partition_by", parse_partition_term)?.unwrap_or_default(),
            properties: section.pairs("properties")?,
            version_3: section.choice("format_version", &[("2", false), ("3", true)])?.unwrap_or(false),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(steps: &str) -> Result<Option<SinkLayout>> {
        SinkLayout::read(&mut Section::new("layout", format!("rows = 'record'\n{steps}").parse().unwrap()))
    }

    #[test]
    fn knows_which_columns_its_steps_make_and_hide() {
        for (steps, made, untouched, hides) in [
            ("added = ['_cdc.op = change']", "_cdc.op", "op", false),
            ("steps.1 = { do = 'mask', fields = 'user' }", "User.email", "user_id", true),
            ("steps.1 = { do = 'select', rename = 'a:b' }", "b", "c", false),
            ("steps.1 = { do = 'select', include = 'a' }", "b", "a", true),
            ("steps.1 = { do = 'flatten', delimiter = '_' }", "a_b", "a", false),
            ("steps.1 = { do = 'cast', on = 'key', fields = 'a:string' }\nadded = ['b = offset']", "b", "a", false),
        ] {
            let layout = layout(steps).unwrap().unwrap();
            assert!(layout.may_make(made) && !layout.may_make(untouched), "{steps}");
            assert_eq!(layout.hides_values(), hides, "{steps}");
        }
    }

    #[test]
    fn a_wrong_step_is_named() {
        for (steps, problem) in [
            ("steps.first = { do = 'dms' }", "`layout.steps`"),
            ("steps.1 = { do = 'mask' }", "`layout.steps.1.fields`"),
            ("steps.1 = { do = 'dms', fields = 'a' }", "`layout.steps.1.fields`"),
            ("steps.1 = { do = 'skip' }", "`layout.steps.1.do`"),
            ("steps.1 = { do = 'timestamp', field = 'a', to = 'string' }", "`layout.steps.1.format`"),
        ] {
            assert!(layout(steps).unwrap_err().to_string().contains(problem), "{steps}");
        }
    }
}
