//! The steps of a layout: what is done to each record, in order, before it becomes a row.

use regex::Regex;
use toml::Value;

use super::added::AddedColumn;
use super::rewrite::{Rewrite, whole_match};
use super::time_format::TimeFormat;
use crate::change::time::Unit;
use crate::config::section::{Section, choose};
use crate::error::Result;

const MAX_STEPS: usize = 200;

#[derive(Clone, Debug)]
pub struct Step {
    /// How errors name it.
    pub label: String,
    pub action: Action,
    pub condition: Option<Condition>,
    /// Whether it changes the Kafka key instead of the row.
    pub is_on_key: bool,
}

/// The flag is the outcome of the test for which the step is taken.
#[derive(Clone, Debug)]
pub enum Condition {
    TopicMatches(Regex, bool),
    HasHeader(String, bool),
}

/// An empty name stands for a key or value that has no fields.
#[derive(Clone, Debug)]
pub enum Action {
    Skip,
    /// The record is not unwrapped.
    KeepEnvelope,
    RenameTopic(Rewrite),
    Add(Vec<AddedColumn>),
    /// These fields of the row take the place of the Kafka key.
    KeyFrom(Vec<String>),
    Cast(Vec<(String, CastType)>),
    Timestamp(TimeConversion),
    Mask {
        fields: Vec<String>,
        replacement: Option<String>,
    },
    /// The lists have the names from before `rename`.
    Select {
        include: Vec<String>,
        exclude: Vec<String>,
        rename: Vec<(String, String)>,
    },
    Copy {
        from: String,
        to: String,
    },
    /// With the delimiter.
    Flatten(String),
    /// With the names on the way to the field.
    Extract(Vec<String>),
    Hoist(String),
    /// Unwraps a record of AWS's Database Migration Service.
    Dms,
    JsonToMap {
        is_one_column: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CastType {
    /// With its number of bits.
    Integer(u32),
    Float,
    Double,
    Boolean,
    String,
}

impl CastType {
    /// `FIELD:TYPE`, or a type alone for a value that has no fields.
    pub fn parse_pair(text: &str) -> Result<(String, Self), String> {
        let types = [
            ("int8", Self::Integer(8)),
            ("int16", Self::Integer(16)),
            ("int32", Self::Integer(32)),
            ("int64", Self::Integer(64)),
            ("float32", Self::Float),
            ("float64", Self::Double),
            ("boolean", Self::Boolean),
            ("string", Self::String),
        ];
        let (field, kind) = text.split_once(':').unwrap_or(("", text));
        Ok((field.trim().to_owned(), choose(kind.trim(), &types)?))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeType {
    String,
    Unix,
    Date,
    Time,
    Timestamp,
}

#[derive(Clone, Debug)]
pub struct TimeConversion {
    pub field: String,
    pub to: TimeType,
    /// Of text, be it read or written.
    pub format: Option<TimeFormat>,
    /// Of numbers, be they read or written.
    pub unit: Unit,
}

impl TimeConversion {
    pub const TYPES: [(&str, TimeType); 5] = [
        ("string", TimeType::String),
        ("unix", TimeType::Unix),
        ("date", TimeType::Date),
        ("time", TimeType::Time),
        ("timestamp", TimeType::Timestamp),
    ];
    pub const UNITS: [(&str, Unit); 4] = [
        ("seconds", Unit::Seconds),
        ("milliseconds", Unit::Millis),
        ("microseconds", Unit::Micros),
        ("nanoseconds", Unit::Nanos),
    ];

    fn read(section: &mut Section) -> Result<Self> {
        let conversion = Self {
            field: section.text("field")?.unwrap_or_default(),
            to: required(section, "to", |section, key| section.choice(key, &Self::TYPES))?,
            format: section.parsed("format", TimeFormat::parse)?,
            unit: section.choice("unit", &Self::UNITS)?.unwrap_or(Unit::Millis),
        };
        if conversion.to == TimeType::String && conversion.format.is_none() {
            return Err(section.invalid("format", "a time cannot become text without it"));
        }
        Ok(conversion)
    }
}

/// Reads `steps`, a table whose keys are the steps' numbers.
pub fn read(layout: &mut Section) -> Result<Vec<Step>> {
    let tables = layout.table("steps")?;
    if tables.len() > MAX_STEPS {
        return Err(layout.invalid("steps", format!("there are more than the limit of {MAX_STEPS}")));
    }
    let mut numbered = Vec::new();
    for (key, values) in tables {
        let (Ok(number), Value::Table(values)) = (key.parse::<u32>(), values) else {
            return Err(layout.invalid("steps", "give each step a number, like steps.1 = { do = \"flatten\" }"));
        };
        let mut section = Section::new(format!("{}.{key}", layout.path_of("steps")), values);
        numbered.push((number, read_step(&mut section, number)?));
        section.finish()?;
    }
    numbered.sort_by_key(|(number, _)| *number);
    Ok(numbered.into_iter().map(|(_, step)| step).collect())
}

fn required<T>(
    section: &mut Section,
    key: &'static str,
    read: impl FnOnce(&mut Section, &'static str) -> Result<Option<T>>,
) -> Result<T> {
    let value = read(section, key)?;
    value.ok_or_else(|| section.invalid(key, "the step needs it"))
}

fn names(section: &mut Section, key: &'static str) -> Result<Option<Vec<String>>> {
    Ok(section.list(key)?.filter(|names| !names.is_empty()))
}

fn parse_rename(text: &str) -> Result<(String, String), String> {
    match text.split_once(':') {
        Some((old, new)) if !new.is_empty() && !new.contains(':') => Ok((old.to_owned(), new.to_owned())),
        _ => Err(format!("write `{text}` as OLD:NEW")),
    }
}

fn read_step(section: &mut Section, number: u32) -> Result<Step> {
    let name = required(section, "do", Section::text)?;
    let action = read_action(section, &name)?;
    let mut conditions = Vec::new();
    for (topic, header, outcome) in [("if_topic", "if_header", true), ("unless_topic", "unless_header", false)] {
        conditions.extend(section.parsed(topic, whole_match)?.map(|pattern| Condition::TopicMatches(pattern, outcome)));
        conditions.extend(section.text(header)?.map(|name| Condition::HasHeader(name, outcome)));
    }
    if conditions.len() > 1 {
        return Err(section.invalid("do", "a step can have only one condition"));
    }
    if conditions.is_empty() && matches!(action, Action::Skip | Action::KeepEnvelope) {
        return Err(section.invalid("do", "it needs `if_topic`, `unless_topic`, `if_header` or `unless_header`"));
    }
    let is_on_key = section.choice("on", &[("row", false), ("key", true)])?.unwrap_or(false);
    Ok(Step { label: format!("step {number} ({name})"), action, condition: conditions.pop(), is_on_key })
}

fn read_action(section: &mut Section, name: &str) -> Result<Action> {
    Ok(match name {
        "skip" => Action::Skip,
        "keep_envelope" => Action::KeepEnvelope,
        "rename_topic" => {
            Action::RenameTopic(required(section, "rewrite", |section, key| section.parsed(key, Rewrite::parse))?)
        }
        "add" => {
            Action::Add(required(section, "columns", |section, key| section.parsed_list(key, AddedColumn::parse))?)
        }
        "key_from" => Action::KeyFrom(required(section, "fields", names)?),
        "cast" => {
            Action::Cast(required(section, "fields", |section, key| section.parsed_list(key, CastType::parse_pair))?)
        }
        "timestamp" => Action::Timestamp(TimeConversion::read(section)?),
        "mask" => {
            Action::Mask { fields: required(section, "fields", names)?, replacement: section.text("replacement")? }
        }
        "select" => Action::Select {
            include: section.list("include")?.unwrap_or_default(),
            exclude: section.list("exclude")?.unwrap_or_default(),
            rename: section.parsed_list("rename", parse_rename)?.unwrap_or_default(),
        },
        "copy" => Action::Copy {
            from: required(section, "from", Section::text)?,
            to: required(section, "to", Section::text)?,
        },
        "flatten" => Action::Flatten(section.text("delimiter")?.unwrap_or_else(|| ".".into())),
        "extract" => Action::Extract(required(section, "path", names)?),
        "hoist" => Action::Hoist(required(section, "field", Section::text)?),
        "dms" => Action::Dms,
        "json_to_map" => Action::JsonToMap { is_one_column: section.flag("one_column")?.unwrap_or(false) },
        _ => {
            let known = "skip, keep_envelope, rename_topic, add, key_from, cast, timestamp, mask, select, copy, \
                         flatten, extract, hoist, dms, json_to_map";
            return Err(section.invalid("do", format!("`{name}` is not one of {known}")));
        }
    })
}
