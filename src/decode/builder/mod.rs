//! Column builders that can roll a row back. A nested column is a tree of them.

mod types;

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Decimal128Array, FixedSizeBinaryArray, Float32Array,
    Float64Array, Int32Array, Int64Array, ListArray, MapArray, StringArray, StructArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::error::ArrowError;

use super::context::Context;
use super::cursor::Cursor;
use super::fault::{Decoded, Fault};
use super::scalar::{Meaning, Scalar, whole};
use crate::change::ColumnType;
use crate::change::number::{Digits, special_double};
use crate::change::time::{NANOS_PER_DAY, Unit};

#[derive(Clone)]
pub struct Builder {
    pub kind: ColumnType,
    pub meaning: Meaning,
    /// The type that the schema gives the values; none without a schema.
    declared: Option<ColumnType>,
    /// Whether a value that does not fit asks for a wider type instead of being an error.
    pub inferred: bool,
    /// Whether the strings of a schemaless decimal are base64, once that is known.
    base64: Option<bool>,
    /// Cells per value, which bounds what a short message can make us allocate.
    pub width: usize,
    valid: Vec<bool>,
    pub values: Values,
}

#[derive(Clone)]
pub enum Values {
    Bool(Vec<bool>),
    I32(Vec<i32>),
    I64(Vec<i64>),
    F32(Vec<f32>),
    F64(Vec<f64>),
    I128(Vec<i128>),
    Fixed(usize, Vec<u8>),
    Bytes(Vec<i32>, Vec<u8>),
    Struct(Vec<(String, Builder)>),
    /// Offsets, and the elements of a list or the keys and values of a map.
    Repeated(Vec<i32>, Vec<Builder>),
}

impl Builder {
    fn new(kind: ColumnType, meaning: Meaning, children: Vec<Self>) -> Self {
        let values = match &kind {
            ColumnType::Boolean => Values::Bool(Vec::new()),
            ColumnType::Int | ColumnType::Date => Values::I32(Vec::new()),
            ColumnType::Long | ColumnType::Time | ColumnType::Timestamp { .. } => Values::I64(Vec::new()),
            ColumnType::Float => Values::F32(Vec::new()),
            ColumnType::Double => Values::F64(Vec::new()),
            ColumnType::Decimal { .. } => Values::I128(Vec::new()),
            ColumnType::Uuid => Values::Fixed(16, Vec::new()),
            ColumnType::Fixed(length) => Values::Fixed(length.unsigned_abs() as usize, Vec::new()),
            ColumnType::Unknown | ColumnType::EmptyStruct | ColumnType::String | ColumnType::Binary => {
                Values::Bytes(vec![0], Vec::new())
            }
            ColumnType::Struct(fields) => {
                Values::Struct(fields.iter().map(|field| field.name.clone()).zip(children).collect())
            }
            ColumnType::List(_) | ColumnType::Map(..) => Values::Repeated(vec![0], children),
        };
        Self {
            width: kind.leaf_count(),
            kind,
            meaning,
            declared: None,
            inferred: false,
            base64: None,
            valid: Vec::new(),
            values,
        }
    }

    /// For how many of its decimals it is known whether their strings are base64.
    pub fn known_decimals(&self) -> usize {
        match &self.values {
            Values::Struct(fields) => fields.iter().map(|(_, field)| field.known_decimals()).sum(),
            Values::Repeated(_, parts) => parts.iter().map(Self::known_decimals).sum(),
            _ => self.base64.is_some().into(),
        }
    }

    /// What the values count, if they are times.
    pub fn unit(&self) -> Option<Unit> {
        if let Meaning::Time(unit) | Meaning::Timestamp(unit) = self.meaning { Some(unit) } else { None }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.valid.len()
    }

    /// Makes room for as many values as `full` has. Nested ones grow as they come.
    pub fn reserve_like(&mut self, full: &dyn Array) {
        let rows = full.len() + full.len() / 16;
        match &mut self.values {
            Values::I32(values) => values.reserve(rows),
            Values::I64(values) => values.reserve(rows),
            Values::F32(values) => values.reserve(rows),
            Values::F64(values) => values.reserve(rows),
            Values::I128(values) => values.reserve(rows),
            Values::Bytes(offsets, bytes) => {
                offsets.reserve(rows);
                bytes.reserve(full.as_string_opt::<i32>().map_or(0, |text| text.values().len() / 16 * 17));
            }
            _ => {}
        }
    }

    pub fn is_valid(&self, row: usize) -> bool {
        self.valid.get(row) == Some(&true)
    }

    pub fn push_null(&mut self) {
        self.valid.push(false);
        match &mut self.values {
            Values::Bool(values) => values.push(false),
            Values::I32(values) => values.push(0),
            Values::I64(values) => values.push(0),
            Values::F32(values) => values.push(0.0),
            Values::F64(values) => values.push(0.0),
            Values::I128(values) => values.push(0),
            Values::Fixed(width, bytes) => bytes.resize(bytes.len() + *width, 0),
            Values::Bytes(offsets, _) | Values::Repeated(offsets, _) => offsets.push(offsets[offsets.len() - 1]),
            Values::Struct(fields) => fields.iter_mut().for_each(|(_, field)| field.push_null()),
        }
    }

    /// Ends a nested value whose parts have been pushed.
    pub fn close(&mut self) -> Decoded<()> {
        self.valid.push(true);
        let rows = self.valid.len();
        match &mut self.values {
            Values::Struct(fields) => {
                for (_, field) in fields.iter_mut().filter(|(_, field)| field.len() < rows) {
                    field.push_null();
                }
            }
            Values::Repeated(offsets, parts) => {
                let (start, end) = (offsets[rows - 1] as usize, parts[0].len());
                offsets.push(end as i32);
                if parts.len() == 2 && !(start..end).all(|entry| parts[0].is_valid(entry)) {
                    return Err(Fault::bad("a map has a null key"));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Forgets everything from `rows` on, half-written values too.
    pub fn truncate(&mut self, rows: usize) {
        self.valid.truncate(rows);
        match &mut self.values {
            Values::Bool(values) => values.truncate(rows),
            Values::I32(values) => values.truncate(rows),
            Values::I64(values) => values.truncate(rows),
            Values::F32(values) => values.truncate(rows),
            Values::F64(values) => values.truncate(rows),
            Values::I128(values) => values.truncate(rows),
            Values::Fixed(width, bytes) => bytes.truncate(rows * *width),
            Values::Bytes(offsets, bytes) => {
                offsets.truncate(rows + 1);
                bytes.truncate(offsets[offsets.len() - 1] as usize);
            }
            Values::Struct(fields) => fields.iter_mut().for_each(|(_, field)| field.truncate(rows)),
            Values::Repeated(offsets, parts) => {
                offsets.truncate(rows + 1);
                for part in parts.iter_mut() {
                    part.truncate(offsets[offsets.len() - 1] as usize);
                }
            }
        }
    }

    pub fn push(&mut self, value: &Scalar<'_>, context: &mut Context<'_>) -> Decoded<()> {
        self.push_inline(value, context)
    }

    /// The same as `push`. The compiler leaves out all that other values need.
    pub fn push_int(&mut self, number: i64, context: &mut Context<'_>) -> Decoded<()> {
        self.push_inline(&Scalar::Int(number), context)
    }

    pub fn push_str(&mut self, text: &str, context: &mut Context<'_>) -> Decoded<()> {
        self.push_inline(&Scalar::Text(text.into()), context)
    }

    #[inline(always)]
    fn push_inline(&mut self, value: &Scalar<'_>, context: &mut Context<'_>) -> Decoded<()> {
        let stored = match (self.meaning, value) {
            (_, Scalar::Null) => {
                self.push_null();
                return Ok(());
            }
            (Meaning::Plain, _) if self.accepts(value) => self.store(value, context),
            (Meaning::Plain, _) => None,
            (meaning, _) => match meaning.apply(value) {
                Some(meant) => self.store(&meant, context),
                None => None,
            },
        };
        match stored {
            Some(extra_bytes) => {
                self.valid.push(true);
                context.charge(extra_bytes)
            }
            None => self.refuse(value, context),
        }
    }

    /// Whether the value is of the sort that the schema, or the values so far, promised.
    #[inline(always)]
    fn accepts(&self, value: &Scalar<'_>) -> bool {
        let promised = if self.inferred { &self.kind } else { self.declared.as_ref().unwrap_or(&ColumnType::Binary) };
        match (promised, value) {
            (ColumnType::Boolean, Scalar::Bool(_))
            | (ColumnType::Int | ColumnType::Long, Scalar::Int(_))
            | (ColumnType::String, Scalar::Text(_))
            | (ColumnType::Binary | ColumnType::EmptyStruct, _) => true,
            (ColumnType::Float | ColumnType::Double, Scalar::Text(text)) => special_double(text).is_some(),
            (ColumnType::Float | ColumnType::Double, value) => !matches!(value, Scalar::Bool(_) | Scalar::Json(_)),
            (ColumnType::String, _) => self.inferred,
            _ => false,
        }
    }

    /// Returns how many bytes of text it made.
    #[inline(always)]
    fn store(&mut self, value: &Scalar<'_>, context: &mut Context<'_>) -> Option<usize> {
        let declared_as = |kind: &ColumnType| self.declared.as_ref() == Some(kind);
        match (&mut self.values, &self.kind, value) {
            (Values::Bytes(offsets, bytes), ColumnType::String, Scalar::Text(text)) => {
                bytes.extend_from_slice(text.as_bytes());
                offsets.push(bytes.len() as i32);
                return Some(text.len());
            }
            (Values::Bytes(offsets, bytes), ColumnType::String, _) => {
                let text = value.as_text(declared_as(&ColumnType::TIMESTAMPTZ))?;
                bytes.extend_from_slice(text.as_bytes());
                offsets.push(bytes.len() as i32);
                return Some(text.len());
            }
            (Values::Bytes(offsets, bytes), ColumnType::EmptyStruct, Scalar::Json(text))
                if text.strip_prefix('{')?.trim_start() == "}" =>
            {
                bytes.extend_from_slice(b"{}");
                offsets.push(bytes.len() as i32);
            }
            (Values::Bytes(offsets, bytes), ColumnType::Binary, Scalar::Bytes(value)) => {
                bytes.extend_from_slice(value);
                offsets.push(bytes.len() as i32);
            }
            (Values::I64(values), ColumnType::Long, _) => values.push(value.as_long()?),
            (Values::I32(values), ColumnType::Int, _) => values.push(value.as_long()?.try_into().ok()?),
            (Values::Bool(values), ..) => values.push(value.as_bool()?),
            (Values::F64(values), ..) if declared_as(&ColumnType::Float) => values.push(value.as_float(true)?.into()),
            (Values::F64(values), ..) => values.push(value.as_double(declared_as(&ColumnType::Double))?),
            (Values::F32(values), ..) => values.push(value.as_float(declared_as(&ColumnType::Float))?),
            (Values::I128(values), ColumnType::Decimal { precision, scale }, _) => {
                let unscaled = if self.declared.is_none() {
                    schemaless_decimal(value, *scale, &mut self.base64)
                } else {
                    value.as_decimal(*scale)
                };
                values.push(unscaled.filter(|value| value.unsigned_abs() < 10_u128.pow((*precision).into()))?);
            }
            (Values::I32(values), ColumnType::Date, Scalar::Days(days)) => values.push((*days).try_into().ok()?),
            (Values::I32(values), ColumnType::Date, Scalar::InstantNanos(nanos)) => {
                values.push(whole(*nanos, NANOS_PER_DAY)?.try_into().ok()?)
            }
            (Values::I64(values), ColumnType::Time, Scalar::TimeNanos(nanos @ 0..NANOS_PER_DAY))
            | (Values::I64(values), ColumnType::Timestamp { nanos: false, .. }, Scalar::InstantNanos(nanos)) => {
                // Dividing 128 bits is slow, and most values need only 64.
                let micros = i64::try_from(*nanos)
                    .map_or_else(|_| nanos.div_euclid(1000), |nanos| nanos.div_euclid(1000).into());
                values.push(micros.try_into().ok()?);
                context.nanos = context.nanos.max((*nanos - micros * 1000) as u16);
            }
            (Values::I64(values), ColumnType::Timestamp { .. }, Scalar::InstantNanos(nanos)) => {
                values.push((*nanos).try_into().ok()?)
            }
            (Values::I64(values), ColumnType::Timestamp { nanos, .. }, Scalar::Days(days)) => {
                values.push(whole(i128::from(*days) * NANOS_PER_DAY, if *nanos { 1 } else { 1000 })?)
            }
            (Values::Fixed(_, bytes), ColumnType::Uuid, Scalar::Text(text)) => {
                bytes.extend(uuid::Uuid::parse_str(text).ok()?.as_bytes())
            }
            (Values::Fixed(width, bytes), _, Scalar::Bytes(value)) if value.len() == *width => {
                bytes.extend_from_slice(value)
            }
            _ => return None,
        }
        Some(0)
    }

    #[cold]
    fn refuse(&mut self, value: &Scalar<'_>, context: &mut Context<'_>) -> Decoded<()> {
        let text = value.as_text(false).unwrap_or_default();
        if context.placeholder.is_some_and(|placeholder| placeholder.is_text(&text)) {
            context.unavailable = true;
            self.push_null();
            return Ok(());
        }
        if self.inferred {
            return Err(Fault::Outgrown);
        }
        let remedy = match (&self.kind, &self.declared) {
            (ColumnType::Decimal { precision, scale }, None) if self.base64.is_none() => {
                format!(
                    "; say how it is written, as decimal_base64({precision},{scale}) or decimal_text({precision},{scale}) in `column_types`"
                )
            }
            (kind, Some(declared)) if kind == declared => String::new(),
            _ => "; `column_types` can give the column another type".into(),
        };
        Err(Fault::bad(format_args!("its value is not a valid {}{remedy}", self.kind)))
    }

    /// Takes the values out, leaving the builder empty.
    pub fn finish(&mut self) -> Result<ArrayRef, ArrowError> {
        fn take<T>(values: &mut Vec<T>) -> Vec<T> {
            values.shrink_to_fit();
            std::mem::take(values)
        }
        let offsets = |offsets: &mut Vec<i32>| OffsetBuffer::new(std::mem::replace(offsets, vec![0]).into());
        let nulls = self.valid.contains(&false).then(|| NullBuffer::from(self.valid.as_slice()));
        self.valid.clear();
        let array: ArrayRef = match (&mut self.values, &self.kind) {
            (Values::Bool(values), _) => Arc::new(BooleanArray::new(take(values).into(), nulls)),
            (Values::I32(values), _) => Arc::new(Int32Array::try_new(take(values).into(), nulls)?),
            (Values::I64(values), _) => Arc::new(Int64Array::try_new(take(values).into(), nulls)?),
            (Values::F32(values), _) => Arc::new(Float32Array::try_new(take(values).into(), nulls)?),
            (Values::F64(values), _) => Arc::new(Float64Array::try_new(take(values).into(), nulls)?),
            (Values::I128(values), kind) => {
                Arc::new(Decimal128Array::try_new(take(values).into(), nulls)?.with_data_type(kind.arrow_type()))
            }
            (Values::Fixed(width, bytes), _) => {
                Arc::new(FixedSizeBinaryArray::try_new(*width as i32, take(bytes).into(), nulls)?)
            }
            (Values::Bytes(ends, bytes), ColumnType::Binary) => {
                Arc::new(BinaryArray::try_new(offsets(ends), take(bytes).into(), nulls)?)
            }
            (Values::Bytes(ends, bytes), _) => {
                Arc::new(StringArray::try_new(offsets(ends), take(bytes).into(), nulls)?)
            }
            (Values::Struct(fields), ColumnType::Struct(columns)) => Arc::new(StructArray::try_new(
                ColumnType::struct_fields(columns),
                fields.iter_mut().map(|(_, field)| field.finish()).collect::<Result<_, _>>()?,
                nulls,
            )?),
            (Values::Repeated(ends, parts), ColumnType::List(element)) => {
                Arc::new(ListArray::try_new(element.element_field(), offsets(ends), parts[0].finish()?, nulls)?)
            }
            (Values::Repeated(ends, parts), ColumnType::Map(key, value)) => {
                let entries = StructArray::try_new(
                    ColumnType::entry_fields(key, value),
                    vec![parts[0].finish()?, parts[1].finish()?],
                    None,
                )?;
                Arc::new(MapArray::try_new(
                    ColumnType::entries_field(key, value),
                    offsets(ends),
                    entries,
                    nulls,
                    false,
                )?)
            }
            (_, kind) => {
                return Err(ArrowError::InvalidArgumentError(format!("a builder does not match its type {kind}")));
            }
        };
        // Dates and times are integers under another name.
        arrow::compute::cast(&array, &self.kind.arrow_type())
    }
}

/// A decimal with no schema may be a number, digits in a string, base64, or Debezium's pair of scale and base64.
/// "1234" is both digits and base64: there the column's earlier values decide, and nothing is guessed.
fn schemaless_decimal(value: &Scalar<'_>, scale: u8, base64: &mut Option<bool>) -> Option<i128> {
    match value {
        Scalar::Text(text) => {
            let encoded = Meaning::Decimal { scale: scale.into() }.apply(value);
            let is_base64 =
                base64.or((encoded.is_some() != Digits::parse(text).is_some()).then_some(encoded.is_some()))?;
            let unscaled = if is_base64 { encoded?.as_decimal(scale) } else { value.as_decimal(scale) }?;
            *base64 = Some(is_base64);
            Some(unscaled)
        }
        Scalar::Json(text) => super::decimal::variable_decimal(&mut Cursor::new(text)).ok()?.as_decimal(scale),
        _ => value.as_decimal(scale),
    }
}
