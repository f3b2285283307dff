//! A field's value as Connect's transforms see it, and the types that they give to what they make.

use std::borrow::Cow;
use std::fmt::{Display, LowerExp};
use std::sync::LazyLock;

use super::field::{Field, quoted};
use crate::change::ColumnType;
use crate::change::number::{Digits, format_double};
use crate::decode::cursor::Cursor;
use crate::decode::fault::Decoded;
use crate::decode::scalar::{Meaning, Scalar};
use crate::decode::shape::Shape;

pub const MILLIS_PER_DAY: i64 = 86_400_000;

/// Connect's logical types. Their JSON counts days, milliseconds of the day, and milliseconds since 1970.
pub static DATE: LazyLock<Shape> = LazyLock::new(|| logical("Date"));
pub static TIME: LazyLock<Shape> = LazyLock::new(|| logical("Time"));
pub static TIMESTAMP: LazyLock<Shape> = LazyLock::new(|| logical("Timestamp"));

fn logical(name: &str) -> Shape {
    let (name, wire) = (format!("org.apache.kafka.connect.data.{name}"), Shape::plain(ColumnType::Long));
    match Shape::logical(&name, &serde_json::Value::Null) {
        Some(shape) => shape.or_in_a_sink(&name, wire),
        None => wire,
    }
}

pub fn plain<'a>(kind: ColumnType) -> Cow<'a, Shape> {
    Cow::Owned(Shape::plain(kind))
}

#[derive(Debug, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    Int(i64),
    Long(i64),
    Float(f32),
    Double(f64),
    /// Its digits, without an exponent.
    Decimal(String),
    Text(String),
    /// In base64.
    Bytes(String),
    /// A date, a time of day or a timestamp. `count` is in its own unit.
    Time {
        millis: i64,
        count: i64,
    },
    Nested,
}

impl Value {
    pub fn of(field: &Field<'_>) -> Decoded<Self> {
        let scalar = Cursor::new(&field.json).scalar()?;
        let value = match (field.sink_shape(), &scalar) {
            (_, Scalar::Null) => Some(Self::Null),
            (Some(Shape::Scalar(meaning, kind)), _) => Self::declared(&scalar, *meaning, kind),
            (Some(_), _) => Some(Self::Nested),
            (None, Scalar::Bool(value)) => Some(Self::Bool(*value)),
            (None, Scalar::Int(value)) => Some(Self::Long(*value)),
            (None, Scalar::Number(text)) if !text.contains(['.', 'e', 'E']) => Some(Self::Decimal(text.to_string())),
            (None, Scalar::Number(_)) => scalar.as_double(true).map(Self::Double),
            (None, Scalar::Text(text)) => Some(Self::Text(text.to_string())),
            (None, _) => Some(Self::Nested),
        };
        value.ok_or_else(|| field.fault("its value does not fit its type"))
    }

    fn declared(scalar: &Scalar<'_>, meaning: Meaning, kind: &ColumnType) -> Option<Self> {
        let text = |scalar: &Scalar<'_>| scalar.as_text(false).map(Cow::into_owned);
        Some(match (meaning.apply(scalar)?, meaning, kind) {
            (Scalar::Days(days), ..) => Self::Time { millis: days.checked_mul(MILLIS_PER_DAY)?, count: days },
            (Scalar::TimeNanos(nanos) | Scalar::InstantNanos(nanos), ..) => {
                let millis = i64::try_from(nanos.div_euclid(1_000_000)).ok()?;
                Self::Time { millis, count: millis }
            }
            (bytes @ Scalar::Bytes(_), ..) => Self::Bytes(text(&bytes)?),
            (decimal @ Scalar::Decimal(..), ..) => Self::Decimal(text(&decimal)?),
            (number, Meaning::Decimal { scale }, _) => {
                Self::Decimal(Digits::new(number.as_decimal(u8::try_from(scale).ok()?)?, scale).to_text())
            }
            (Scalar::Bool(value), _, ColumnType::Boolean) => Self::Bool(value),
            (Scalar::Int(value), _, ColumnType::Int) => Self::Int(value),
            (Scalar::Int(value), _, ColumnType::Long) => Self::Long(value),
            (number, _, ColumnType::Float) => Self::Float(number.as_float(true)?),
            (number, _, ColumnType::Double) => Self::Double(number.as_double(true)?),
            (Scalar::Text(own), _, ColumnType::String) => Self::Text(own.into_owned()),
            _ => return None,
        })
    }
}

/// The field's value, if that is written as a JSON string.
pub fn text_of(field: &Field<'_>) -> Option<String> {
    match Cursor::new(&field.json).scalar() {
        Ok(Scalar::Text(text)) => Some(text.into_owned()),
        _ => None,
    }
}

/// It has a point or an exponent, so that without a schema it is still taken for a double.
pub fn double_json(value: f64) -> String {
    if value.is_finite() { format!("{value:?}") } else { quoted(&format_double(value)) }
}

pub fn float_json(value: f32) -> String {
    if value.is_finite() { format!("{value:?}") } else { double_json(value.into()) }
}

/// As Java prints a float or a double.
pub fn java_number<T: Copy + Display + LowerExp + Into<f64>>(value: T) -> String {
    let wide: f64 = value.into();
    let with_point = |digits: &str| if digits.contains('.') { digits.to_owned() } else { format!("{digits}.0") };
    match format!("{value:e}").split_once('e') {
        _ if !wide.is_finite() => format_double(wide),
        Some((digits, exponent)) if wide != 0.0 && !(1e-3..1e7).contains(&wide.abs()) => {
            format!("{}E{exponent}", with_point(digits))
        }
        _ => with_point(&value.to_string()),
    }
}

/// As Java prints a decimal: with an exponent where it is smaller than a millionth.
pub fn java_decimal(digits: &str) -> String {
    let sign = if digits.starts_with('-') { "-" } else { "" };
    let fraction = digits.trim_start_matches('-').strip_prefix("0.").unwrap_or_default();
    let zeros = fraction.bytes().take_while(|digit| *digit == b'0').count().min(fraction.len().saturating_sub(1));
    if zeros < 6 {
        return digits.to_owned();
    }
    let (first, rest) = fraction[zeros..].split_at(1);
    format!("{sign}{first}{}{rest}E-{}", if rest.is_empty() { "" } else { "." }, zeros + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_numbers_as_java_does() {
        for (value, text) in [(1.0, "1.0"), (-0.0, "-0.0"), (0.001, "0.001"), (1e7, "1.0E7"), (-1.5e-4, "-1.5E-4")] {
            assert_eq!(java_number::<f64>(value), text);
        }
        assert_eq!(java_number(1.1_f32), "1.1");
        for (digits, text) in
            [("1.50", "1.50"), ("0.000001", "0.000001"), ("-0.00000012", "-1.2E-7"), ("0.00000000", "0E-8")]
        {
            assert_eq!(java_decimal(digits), text);
        }
    }
}
