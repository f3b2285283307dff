//! Single values: as they arrive, as what they mean, and as a column's type.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::change::number::{Digits, exact_double, format_double, long_as_double, signed_from_bytes, special_double};
use crate::change::time::{
    FIRST_DAY, LAST_DAY, NANOS_PER_DAY, Unit, format_date, format_time, format_timestamp, parse_time_nanos,
    parse_timestamp_nanos,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f32),
    Double(f64),
    /// A JSON number that is no `i64`, as it was written.
    Number(&'a str),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// A JSON object or array, as it was written.
    Json(&'a str),
    // The rest only come out of `Meaning::apply`.
    Decimal(Cow<'a, [u8]>, i64),
    Days(i64),
    TimeNanos(i128),
    InstantNanos(i128),
}

/// What a schema, or a setting, says that a value on the wire stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    Plain,
    Bytes,
    Decimal {
        scale: i64,
    },
    /// A struct of scale and bytes.
    VariableDecimal,
    Date,
    Time(Unit),
    Timestamp(Unit),
    Uuid,
}

const FIRST_INSTANT: i128 = FIRST_DAY as i128 * NANOS_PER_DAY;
const LAST_INSTANT: i128 = (LAST_DAY as i128 + 1) * NANOS_PER_DAY - 1000;

impl Meaning {
    /// `None` where the value cannot mean this.
    #[inline(always)]
    pub fn apply<'a>(self, value: &Scalar<'a>) -> Option<Scalar<'a>> {
        let base64 = |text: &str| BASE64_STANDARD.decode(text).ok().map(Cow::Owned);
        Some(match (self, value) {
            (Self::Bytes, Scalar::Text(text)) => Scalar::Bytes(base64(text)?),
            (Self::Decimal { scale }, Scalar::Text(text)) => Scalar::Decimal(base64(text)?, scale),
            (Self::Decimal { scale }, Scalar::Bytes(bytes)) => Scalar::Decimal(bytes.clone(), scale),
            // PostgreSQL's infinite dates overflow differently in a snapshot, in the log, and between releases.
            (Self::Date, Scalar::Int(-622_191_234 | -2_147_472_692 | 2_146_033_979)) => Scalar::Days(LAST_DAY.into()),
            (Self::Date, Scalar::Int(-625_821_272 | -2_147_472_691)) => Scalar::Days(FIRST_DAY.into()),
            (Self::Date, Scalar::Int(days)) => Scalar::Days(*days),
            (Self::Date, Scalar::Text(text)) => Scalar::Days(match parse_instant(text)? {
                LAST_INSTANT => LAST_DAY.into(),
                nanos => whole(nanos, NANOS_PER_DAY)?,
            }),
            (Self::Time(unit), Scalar::Int(count)) => Scalar::TimeNanos(unit.to_nanos(*count)),
            (Self::Time(_), Scalar::Text(text)) => Scalar::TimeNanos(parse_time_nanos(text.trim_end_matches('Z'))?),
            (Self::Timestamp(unit), Scalar::Int(count)) => Scalar::InstantNanos(match (unit, count) {
                (_, 9_223_372_036_825_200_000) | (Unit::Millis, 9_223_372_036_825_200) => LAST_INSTANT,
                (_, -9_223_372_036_832_400_000) | (Unit::Millis, -9_223_372_036_832_400) => FIRST_INSTANT,
                _ => unit.to_nanos(*count),
            }),
            (Self::Timestamp(_), Scalar::Text(text)) => Scalar::InstantNanos(parse_instant(text)?),
            (Self::Uuid, Scalar::Bytes(bytes)) => Scalar::Text(uuid::Uuid::from_slice(bytes).ok()?.to_string().into()),
            (Self::Plain, _)
            | (Self::Bytes, Scalar::Bytes(_))
            | (Self::Uuid, Scalar::Text(_))
            | (
                Self::Decimal { .. } | Self::VariableDecimal,
                Scalar::Int(_) | Scalar::Number(_) | Scalar::Decimal(..),
            ) => value.clone(),
            _ => return None,
        })
    }
}

fn parse_instant(text: &str) -> Option<i128> {
    match text {
        "infinity" => Some(LAST_INSTANT),
        "-infinity" => Some(FIRST_INSTANT),
        _ => parse_timestamp_nanos(text),
    }
}

pub fn whole(nanos: i128, step: i128) -> Option<i64> {
    (nanos % step == 0).then(|| (nanos / step).try_into().ok())?
}

/// Each of these gives the same value as another type, or nothing.
impl Scalar<'_> {
    pub fn as_bool(&self) -> Option<bool> {
        match self {
            Self::Bool(value) => Some(*value),
            Self::Int(value @ (0 | 1)) => Some(*value == 1),
            Self::Text(text) => text.parse().ok(),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn as_long(&self) -> Option<i64> {
        match self {
            Self::Int(value) => Some(*value),
            Self::Bool(value) => Some((*value).into()),
            _ => self.as_decimal(0)?.try_into().ok(),
        }
    }

    pub fn as_decimal(&self, scale: u8) -> Option<i128> {
        match self {
            Self::Decimal(bytes, own) if *own == i64::from(scale) && bytes.len() <= 16 => signed_from_bytes(bytes),
            Self::Decimal(bytes, own) => Digits::from_bytes(bytes, *own)?.rescaled(scale),
            _ => Digits::parse(&self.as_text(false)?)?.rescaled(scale),
        }
    }

    /// `declared`: the source's own type is a double, so the nearest one is what was meant.
    #[inline]
    pub fn as_double(&self, declared: bool) -> Option<f64> {
        match self {
            Self::Double(value) => Some(*value),
            Self::Float(value) => Some((*value).into()),
            Self::Int(value) if declared => Some(*value as f64),
            Self::Int(value) => long_as_double(*value),
            Self::Number(text) if declared => text.parse().ok().filter(|value: &f64| value.is_finite()),
            Self::Text(text) if declared => special_double(text),
            _ => self.as_text(false).and_then(|text| special_double(&text).or_else(|| exact_double(&text))),
        }
    }

    pub fn as_float(&self, declared: bool) -> Option<f32> {
        match self {
            Self::Float(value) => Some(*value),
            // Straight from the digits: going through a double would round twice.
            Self::Number(text) if declared => text.parse().ok().filter(|value: &f32| value.is_finite()),
            _ => {
                let double = self.as_double(declared)?;
                let float = double as f32;
                (declared
                    || double.is_nan()
                    || f64::from(float) == double
                    || format!("{float:e}").parse() == Ok(double))
                .then_some(float)
            }
        }
    }

    pub fn as_text(&self, zoned: bool) -> Option<Cow<'_, str>> {
        Some(match self {
            Self::Text(text) => Cow::Borrowed(text.as_ref()),
            Self::Number(text) | Self::Json(text) => Cow::Borrowed(*text),
            Self::Null => return None,
            Self::Bool(value) => value.to_string().into(),
            Self::Int(value) => value.to_string().into(),
            Self::Float(value) if value.is_finite() => format!("{value:?}").into(),
            Self::Float(value) => format_double((*value).into()).into(),
            Self::Double(value) => format_double(*value).into(),
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
            Self::Decimal(bytes, scale) => Digits::from_bytes(bytes, *scale)?.to_text().into(),
            Self::Days(days) => format_date(*days).into(),
            Self::TimeNanos(nanos) => format_time(*nanos).into(),
            Self::InstantNanos(nanos) => format_timestamp(*nanos, zoned).into(),
        })
    }
}
