//! The steps that change one field's value: casts, conversions of times, and masks.
//!
//! They give what Connect's transforms give, except that a number which does not fit its new type is a fault.

use std::borrow::Cow;

use super::field::{Field, quoted};
use super::value::{
    DATE, MILLIS_PER_DAY, TIME, TIMESTAMP, Value, double_json, float_json, java_decimal, java_number, plain, text_of,
};
use crate::change::ColumnType;
use crate::change::number::special_double;
use crate::change::time::{FIRST_DAY, LAST_DAY, Unit, format_millis};
use crate::config::{CastType, TimeConversion, TimeType};
use crate::decode::context::Placeholder;
use crate::decode::cursor::Cursor;
use crate::decode::fault::Decoded;
use crate::decode::scalar::Scalar;
use crate::decode::shape::Shape;

/// A TOAST placeholder must reach the decoder as it is, which then marks its column as unavailable.
pub fn is_placeholder(field: &Field<'_>, placeholder: &Placeholder) -> bool {
    field.json.starts_with('"') && text_of(field).is_some_and(|text| placeholder.is_text(&text))
}

pub fn cast(field: &mut Field<'_>, to: CastType, has_schema: bool, placeholder: &Placeholder) -> Decoded<()> {
    let kind = match to {
        CastType::Integer(64) => ColumnType::Long,
        CastType::Integer(_) => ColumnType::Int,
        CastType::Float => ColumnType::Float,
        CastType::Double => ColumnType::Double,
        CastType::Boolean => ColumnType::Boolean,
        CastType::String => ColumnType::String,
    };
    let json = if field.is_null() || is_placeholder(field, placeholder) {
        field.json.to_string()
    } else {
        let value = Value::of(field)?;
        let json = match to {
            CastType::Integer(bits) => {
                let fits = |number: &i64| matches!(*number >> (bits - 1), -1 | 0);
                whole_number(&value).filter(fits).map(|number| number.to_string())
            }
            CastType::Float if has_schema => float(&value).map(float_json),
            // Without a schema the sinks have only doubles.
            CastType::Float => float(&value).map(|number| double_json(number.into())),
            CastType::Double => double(&value).map(double_json),
            CastType::Boolean => boolean(&value).map(|flag| flag.to_string()),
            CastType::String => text(value).map(|text| quoted(&text)),
        };
        let name = if let CastType::Integer(bits) = to { format!("int{bits}") } else { kind.to_string() };
        json.ok_or_else(|| field.fault(format!("its value cannot be cast to {name}")))?
    };
    field.set(has_schema.then(|| plain(kind)), json);
    Ok(())
}

/// A fraction is cut off.
fn whole_number(value: &Value) -> Option<i64> {
    let truncated = |number: f64| (number.abs() < 2_f64.powi(63)).then_some(number as i64);
    match value {
        Value::Bool(flag) => Some(i64::from(*flag)),
        Value::Int(number) | Value::Long(number) | Value::Time { count: number, .. } => Some(*number),
        Value::Float(number) => truncated(f64::from(*number)),
        Value::Double(number) => truncated(*number),
        Value::Decimal(digits) => digits.split('.').next()?.parse().ok(),
        Value::Text(text) => text.parse().ok(),
        Value::Null | Value::Bytes(_) | Value::Nested => None,
    }
}

fn double(value: &Value) -> Option<f64> {
    match value {
        Value::Float(number) => Some(f64::from(*number)),
        Value::Double(number) => Some(*number),
        Value::Decimal(text) | Value::Text(text) => {
            special_double(text.trim()).or_else(|| text.trim().parse::<f64>().ok().filter(|number| number.is_finite()))
        }
        other => whole_number(other).map(|number| number as f64),
    }
}

fn float(value: &Value) -> Option<f32> {
    let wide = double(value)?;
    // Going through a double would round twice.
    let narrow = match value {
        Value::Decimal(text) | Value::Text(text) if wide.is_finite() => text.trim().parse::<f32>().ok()?,
        Value::Long(number) => *number as f32,
        _ => wide as f32,
    };
    (narrow.is_finite() == wide.is_finite()).then_some(narrow)
}

fn boolean(value: &Value) -> Option<bool> {
    match value {
        Value::Text(text) => Some(text.eq_ignore_ascii_case("true")),
        other => whole_number(other).map(|number| number != 0),
    }
}

fn text(value: Value) -> Option<String> {
    Some(match value {
        Value::Bool(flag) => flag.to_string(),
        Value::Int(number) | Value::Long(number) => number.to_string(),
        Value::Float(number) => java_number(number),
        Value::Double(number) => java_number(number),
        Value::Decimal(digits) => java_decimal(&digits),
        Value::Text(text) | Value::Bytes(text) => text,
        // Connect picks the form by the value, and not by its type.
        Value::Time { millis, .. } if is_in_calendar(millis) => {
            let iso = format_millis(millis);
            match millis {
                0..MILLIS_PER_DAY => format!("{}Z", iso.get(11..23)?),
                _ if millis % MILLIS_PER_DAY == 0 => iso.get(..10)?.to_owned(),
                _ => format!("{}Z", iso.get(..23)?),
            }
        }
        Value::Null | Value::Time { .. } | Value::Nested => return None,
    })
}

fn is_in_calendar(millis: i64) -> bool {
    (i64::from(FIRST_DAY)..=i64::from(LAST_DAY)).contains(&millis.div_euclid(MILLIS_PER_DAY))
}

pub fn convert_time(
    field: &mut Field<'_>,
    conversion: &TimeConversion,
    has_schema: bool,
    placeholder: &Placeholder,
) -> Decoded<()> {
    let json = if field.is_null() || is_placeholder(field, placeholder) {
        field.json.to_string()
    } else {
        let millis = read_time(field, conversion)?;
        let written = write_time(millis, conversion, has_schema);
        written.ok_or_else(|| field.fault("its time cannot be written in that form"))?
    };
    let shape = match conversion.to {
        TimeType::String => has_schema.then(|| plain(ColumnType::String)),
        TimeType::Unix => has_schema.then(|| plain(ColumnType::Long)),
        TimeType::Date if has_schema => Some(Cow::Borrowed(&*DATE)),
        TimeType::Time if has_schema => Some(Cow::Borrowed(&*TIME)),
        // Without a schema the sinks cannot tell the three apart.
        TimeType::Date | TimeType::Time | TimeType::Timestamp => Some(Cow::Borrowed(&*TIMESTAMP)),
    };
    field.set(shape, json);
    Ok(())
}

/// In milliseconds, which is all that Connect's times hold.
fn read_time(field: &Field<'_>, conversion: &TimeConversion) -> Decoded<i64> {
    let millis = match (Value::of(field)?, &conversion.format) {
        (Value::Time { millis, .. }, _) => Some(millis),
        (Value::Long(count), _) => i64::try_from(conversion.unit.to_nanos(count) / 1_000_000).ok(),
        (Value::Text(text), Some(format)) => {
            Some(format.read(&text).ok_or_else(|| field.fault("its text is not a time in the step's `format`"))?)
        }
        (Value::Text(_), None) => return Err(field.fault("it is text, and the step has no `format`")),
        _ => return Err(field.fault("it is neither a time, nor text, nor a 64-bit whole number")),
    };
    millis.filter(|millis| is_in_calendar(*millis)).ok_or_else(|| {
        field.fault("its time is outside the years 1 to 9999; see that `unit`, or a connector's unix.precision, fits")
    })
}

fn write_time(millis: i64, conversion: &TimeConversion, has_schema: bool) -> Option<String> {
    let number = match conversion.to {
        TimeType::String => return conversion.format.as_ref()?.write(millis).map(|text| quoted(&text)),
        TimeType::Unix => i64::try_from(Unit::Millis.to_nanos(millis) / conversion.unit.to_nanos(1)).ok()?,
        TimeType::Date if has_schema => millis.div_euclid(MILLIS_PER_DAY),
        TimeType::Date => millis - millis.rem_euclid(MILLIS_PER_DAY),
        TimeType::Time => millis.rem_euclid(MILLIS_PER_DAY),
        TimeType::Timestamp => millis,
    };
    Some(number.to_string())
}

/// A null stays null. Any other value becomes the replacement, or else its type's zero.
pub fn mask(field: &mut Field<'_>, replacement: Option<&str>) -> Decoded<()> {
    let json = match (Value::of(field)?, replacement) {
        (Value::Null, _) => return Ok(()),
        (Value::Text(_), _) => Some(quoted(replacement.unwrap_or_default())),
        (Value::Int(_) | Value::Long(_), _) => {
            replacement.unwrap_or("0").parse::<i64>().ok().map(|number| number.to_string())
        }
        (Value::Float(_) | Value::Double(_), _) => {
            double(&Value::Text(replacement.unwrap_or("0").to_owned())).map(double_json)
        }
        (Value::Decimal(_), _) => Some(replacement.unwrap_or("0")).filter(|text| is_number(text)).map(String::from),
        (_, Some(_)) => None,
        (Value::Bool(_), None) => Some("false".to_owned()),
        (Value::Time { .. }, None) => Some("0".to_owned()),
        (Value::Bytes(_), None) => Some(quoted("")),
        (Value::Nested, None) => {
            let is_list =
                field.sink_shape().map_or(field.json.starts_with('['), |shape| matches!(shape, Shape::List(_)));
            Some(String::from(if is_list { "[]" } else { "{}" }))
        }
    };
    let json = json.ok_or_else(|| field.fault("the step's `replacement` does not fit its type"))?;
    let shape = field.shape.take();
    field.set(shape, json);
    Ok(())
}

fn is_number(text: &str) -> bool {
    let mut cursor = Cursor::new(text);
    matches!(cursor.scalar(), Ok(Scalar::Int(_) | Scalar::Number(_))) && cursor.end().is_ok()
}
