//! The settings that decide columns' types.

use std::collections::BTreeMap;

use super::section::{Section, choose};
use crate::change::ColumnType;
use crate::change::time::Unit;
use crate::error::Result;

/// A column's type as the user states it. The unit says what a bare number counts.
#[derive(Clone, Debug, PartialEq)]
pub struct TypeOverride {
    pub kind: ColumnType,
    pub unit: Unit,
    /// Whether a decimal's strings are base64, where the user says so.
    pub base64: Option<bool>,
}

#[derive(Clone, Debug)]
pub struct TypeSettings {
    pub time: bool,
    pub uuid: bool,
    pub nanoseconds: bool,
    pub placeholder: String,
    /// The types that Kafka Connect's sinks choose, in place of ours.
    pub like_connect: bool,
}

pub fn read_types(section: &mut Section) -> Result<TypeSettings> {
    let not_empty =
        |text: &str| if text.is_empty() { Err("it cannot be empty".to_owned()) } else { Ok(text.to_owned()) };
    Ok(TypeSettings {
        time: section.flag("time")?.unwrap_or(false),
        uuid: section.flag("uuid")?.unwrap_or(false),
        nanoseconds: section.flag("nanoseconds")?.unwrap_or(false),
        placeholder: section.parsed("placeholder", not_empty)?.unwrap_or_else(|| "__debezium_unavailable_value".into()),
        like_connect: section.choice("mapping", &[("frazil", false), ("connect", true)])?.unwrap_or(false),
    })
}

pub fn read_column_types(section: &mut Section) -> Result<BTreeMap<String, TypeOverride>> {
    let pairs = section.pairs("column_types")?;
    let parse = |(column, text): (String, String)| match parse_column_type(&text) {
        Ok(parsed) => Ok((column, parsed)),
        Err(problem) => Err(section.invalid(&format!("column_types.{column}"), problem)),
    };
    pairs.into_iter().map(parse).collect()
}

fn parse_column_type(text: &str) -> Result<TypeOverride, String> {
    let text = text.to_lowercase().replace(' ', "");
    if let Some(arguments) = text.strip_prefix("decimal") {
        let encodings = [("_base64", true), ("_text", false)].into_iter();
        let encoded =
            encodings.filter_map(|(suffix, base64)| Some((arguments.strip_prefix(suffix)?, Some(base64)))).next();
        let (arguments, base64) = encoded.unwrap_or((arguments, None));
        let numbers = arguments.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')?.split_once(','));
        return match numbers.and_then(|(precision, scale)| Some((precision.parse().ok()?, scale.parse().ok()?))) {
            Some((precision @ 1..=38, scale)) if scale <= precision => {
                Ok(TypeOverride { kind: ColumnType::Decimal { precision, scale }, unit: Unit::Micros, base64 })
            }
            _ => Err("write a decimal as decimal(precision, scale), with at most 38 digits".into()),
        };
    }
    let (name, unit) = match text.rsplit_once('_') {
        Some((name, unit)) if name.starts_with("time") => (
            name,
            choose(unit, &[("s", Unit::Seconds), ("ms", Unit::Millis), ("us", Unit::Micros), ("ns", Unit::Nanos)])?,
        ),
        _ => (text.as_str(), Unit::Micros),
    };
    let kinds = [
        ColumnType::String,
        ColumnType::Boolean,
        ColumnType::Int,
        ColumnType::Long,
        ColumnType::Float,
        ColumnType::Double,
        ColumnType::Binary,
        ColumnType::Date,
        ColumnType::Time,
        ColumnType::Uuid,
        ColumnType::TIMESTAMP,
        ColumnType::TIMESTAMPTZ,
    ];
    let names = kinds.each_ref().map(ColumnType::to_string);
    let choices: Vec<(&str, &ColumnType)> = names.iter().map(String::as_str).zip(&kinds).collect();
    Ok(TypeOverride { kind: choose(name, &choices)?.clone(), unit, base64: None })
}
