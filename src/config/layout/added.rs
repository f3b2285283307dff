//! The columns that a layout adds to a row, and what they hold.

use crate::config::section::choose;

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
    pub(super) fn parse(text: &str) -> Result<Self, String> {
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
