//! The settings that give a table the rows and columns of a Kafka Connect sink.

use std::collections::BTreeMap;

use regex::Regex;

use super::partition::{PartitionTerm, parse_partition_term};
use super::section::{Section, choose};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSource {
    /// The record's value as it is, even if that is an envelope.
    Record,
    /// An envelope's `after`, or its `before` for a delete.
    Unwrapped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDelete {
    Apply,
    /// The delete's old row is written like any other.
    Write,
    Skip,
}

/// What an added column holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Fact {
    /// I, U or D.
    Change,
    /// The text `true` or `false`.
    Deleted,
    /// The envelope's own `ts_ms`.
    Ts,
    Key,
    KeyText,
    /// A value of the envelope, by its path.
    Field(String),
    /// A template of the source's `{db}` and `{table}`.
    Source(String),
    Topic,
    Partition,
    Offset,
    Timestamp,
    TimestampMs,
    Text(String),
}

impl Fact {
    fn parse(text: &str) -> Result<Self, String> {
        const PLAIN: [(&str, Fact); 10] = [
            ("change", Fact::Change),
            ("deleted", Fact::Deleted),
            ("ts", Fact::Ts),
            ("key", Fact::Key),
            ("key_text", Fact::KeyText),
            ("topic", Fact::Topic),
            ("partition", Fact::Partition),
            ("offset", Fact::Offset),
            ("timestamp", Fact::Timestamp),
            ("timestamp_ms", Fact::TimestampMs),
        ];
        match text.split_once(':') {
            Some(("field", path)) => Ok(Self::Field(path.to_owned())),
            Some(("source", template)) => Ok(Self::Source(template.to_owned())),
            Some(("text", text)) => Ok(Self::Text(text.to_owned())),
            _ => {
                let plain = PLAIN;
                let choices: Vec<(&str, &Self)> = plain.iter().map(|(name, fact)| (*name, fact)).collect();
                let chosen = choose(text, &choices).cloned();
                chosen.map_err(|problem| format!("{problem} (or field:PATH, source:TEMPLATE, text:TEXT)"))
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddedColumn {
    /// The struct that holds it, if any.
    pub parent: Option<String>,
    pub name: String,
    pub fact: Fact,
    /// Whether only Debezium envelopes get it: Connect's transform passes other records on unchanged.
    pub needs_envelope: bool,
}

impl AddedColumn {
    fn parse(text: &str) -> Result<Self, String> {
        let (path, fact) = text.split_once('=').ok_or_else(|| format!("write `{text}` as \"COLUMN = VALUE\""))?;
        let (path, fact) = (path.trim(), Fact::parse(fact.trim())?);
        let (parent, name) = path.split_once('.').map_or((None, path), |(parent, name)| (Some(parent), name));
        if name.is_empty() || name.contains('.') || parent == Some("") {
            return Err(format!("`{path}` is neither a column's name nor STRUCT.FIELD"));
        }
        let needs_envelope = matches!(fact, Fact::Change | Fact::Deleted | Fact::Ts | Fact::Field(_) | Fact::Source(_));
        Ok(Self { parent: parent.map(String::from), name: name.to_owned(), fact, needs_envelope })
    }
}

/// One step of Connect's RegexRouter.
#[derive(Clone, Debug)]
pub struct Rewrite {
    pattern: Regex,
    whole: Regex,
    replacement: String,
}

/// A pattern that must match all of a text, as Java's `matches` asks.
pub fn whole_match(pattern: &str) -> Result<Regex, String> {
    Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$"))).map_err(|error| error.to_string())
}

impl Rewrite {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (pattern, replacement) =
            text.rsplit_once("=>").ok_or_else(|| format!("write `{text}` as \"PATTERN => REPLACEMENT\""))?;
        let whole = whole_match(pattern.trim())?;
        let pattern = Regex::new(pattern.trim()).map_err(|error| error.to_string())?;
        let replacement = from_java(replacement.trim(), pattern.captures_len())?;
        Ok(Self { pattern, whole, replacement })
    }
}

/// Java ends a group's number at the last digit that still names a group, so `$1_x` is group 1 and then `_x`.
fn from_java(replacement: &str, groups: usize) -> Result<String, String> {
    let digit = |character: &char| character.to_digit(10).map(|digit| digit as usize);
    let (mut converted, mut rest) = (String::new(), replacement.chars().peekable());
    while let Some(character) = rest.next() {
        match character {
            '\\' if rest.next_if_eq(&'$').is_some() => converted.push_str("$$"),
            '\\' => converted.extend(rest.next()),
            '$' if rest.peek() != Some(&'{') => {
                let first = rest.next().as_ref().and_then(digit).filter(|group| *group < groups);
                let mut group = first.ok_or_else(|| format!("`{replacement}` names a group that the pattern lacks"))?;
                while let Some(next) = rest.peek().and_then(digit).filter(|next| group * 10 + next < groups) {
                    group = group * 10 + next;
                    rest.next();
                }
                converted.push_str(&format!("${{{group}}}"));
            }
            other => converted.push(other),
        }
    }
    Ok(converted)
}

pub fn rewritten(rewrites: &[Rewrite], topic: &str) -> String {
    rewrites.iter().fold(topic.to_owned(), |topic, step| {
        if step.whole.is_match(&topic) {
            step.pattern.replace(&topic, step.replacement.as_str()).into_owned()
        } else {
            topic
        }
    })
}

#[derive(Clone, Debug)]
pub struct SinkLayout {
    pub rows: RowSource,
    /// For an envelope that is unwrapped.
    pub on_delete: OnDelete,
    /// The path of a value that starts with D in a delete, for records that are not unwrapped.
    pub op_field: Option<String>,
    pub added: Vec<AddedColumn>,
    pub topic_rewrites: Vec<Rewrite>,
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
        let rows = section.choice("rows", &[("record", RowSource::Record), ("unwrapped", RowSource::Unwrapped)])?;
        let deletes = [("apply", OnDelete::Apply), ("write", OnDelete::Write), ("skip", OnDelete::Skip)];
        let new_fields = [("true", NewFields::Added), ("false", NewFields::LeftOut), ("stop", NewFields::Refused)];
        let is_set = !section.is_empty();
        let layout = Self {
            rows: rows.unwrap_or(RowSource::Record),
            on_delete: section.choice("on_delete", &deletes)?.unwrap_or(OnDelete::Apply),
            op_field: section.text("op_field")?,
            added: section.parsed_list("added", AddedColumn::parse)?.unwrap_or_default(),
            topic_rewrites: section.parsed_list("topic_rewrites", Rewrite::parse)?.unwrap_or_default(),
            ignore_case: section.flag("ignore_case")?.unwrap_or(false),
            evolve: section.choice("evolve", &new_fields)?.unwrap_or(NewFields::Added),
        };
        match rows {
            None if is_set => Err(section.invalid("rows", "a layout needs it, as \"record\" or \"unwrapped\"")),
            rows => Ok(rows.map(|_| layout)),
        }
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

    #[test]
    fn rewrites_topics_as_java_does() {
        let rewrite = |step: &str, topic: &str| rewritten(&[Rewrite::parse(step).unwrap()], topic);
        assert_eq!(rewrite(r"shop\.(\w+)\.(\w+) => $1_lake.$20", "shop.public.orders"), "public_lake.orders0");
        assert_eq!(rewrite(r"(?<all>.*) => lake.${all}\$", "orders"), "lake.orders$");
        assert_eq!(rewrite("shop => x", "shop.orders"), "shop.orders");
        assert!(Rewrite::parse("(a) => $2").is_err());
    }
}
