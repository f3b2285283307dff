//! Reads JSON values into builders, and works out types where there is no schema.

use super::builder::{Builder, Values};
use super::context::Context;
use super::cursor::Cursor;
use super::decimal::variable_decimal;
use super::fault::{Decoded, Fault, MAX_COLUMNS};
use super::scalar::{Meaning, Scalar};
use crate::change::number::special_double;
use crate::change::{Column, ColumnType};
use crate::error::excerpt;

#[inline(always)]
pub fn read(cursor: &mut Cursor<'_>, builder: &mut Builder, context: &mut Context<'_>) -> Decoded<()> {
    let first = cursor.peek();
    if first == b'"'
        && let Some(text) = cursor.plain_string()
    {
        builder.push_str(text, context)
    } else if first.is_ascii_digit()
        && let Some(number) = cursor.short_number()
    {
        builder.push_int(number, context)
    } else {
        read_any(cursor, builder, context)
    }
}

fn read_any(cursor: &mut Cursor<'_>, builder: &mut Builder, context: &mut Context<'_>) -> Decoded<()> {
    let (row, inferred) = (builder.len(), builder.inferred);
    match (cursor.peek(), &mut builder.values) {
        (b'{', Values::Struct(fields)) => {
            let (mut next, mut has_twin) = (0, false);
            cursor.members(|cursor, name| {
                let found = match find(fields, &name, &mut next) {
                    // The table may have the field in another case.
                    None if !inferred => {
                        has_twin = true;
                        fields.iter_mut().find(|(own, _)| own.eq_ignore_ascii_case(&name)).map(|(_, field)| field)
                    }
                    found => found,
                };
                let Some(found) = found.filter(|found| !has_twin || found.len() <= row) else {
                    if context.placeholder.is_some_and(|placeholder| placeholder.is_text(&name)) {
                        context.unavailable = true;
                        return cursor.pass();
                    }
                    return Err(if inferred { Fault::Outgrown } else { not_in_schema(&name) });
                };
                if found.len() > row {
                    found.truncate(row);
                }
                read(cursor, found, context)
            })?;
        }
        (b'[', Values::Repeated(_, parts)) => cursor.items(|cursor| match parts.as_mut_slice() {
            // Connect writes a map whose keys are not strings as a list of pairs.
            [key, value] => {
                context.charge(key.width + value.width)?;
                if cursor.peek() == b'{' {
                    return read_entry(cursor, key, value, context);
                }
                cursor.expect(b'[')?;
                read(cursor, key, context)?;
                cursor.expect(b',')?;
                read(cursor, value, context)?;
                cursor.expect(b']')
            }
            parts => context.charge(parts[0].width).and_then(|()| read(cursor, &mut parts[0], context)),
        })?,
        (b'{', Values::Repeated(_, parts)) if parts.len() == 2 => cursor.members(|cursor, name| {
            context.charge(parts[1].width)?;
            parts[0].push(&Scalar::Text(name), context)?;
            read(cursor, &mut parts[1], context)
        })?,
        (b'{', Values::Bytes(..))
            if builder.meaning == Meaning::Plain && !inferred && builder.kind == ColumnType::String =>
        {
            // The column was declared before schemas were turned off.
            let text = cursor.skip()?;
            let is_decimal = text.starts_with("{\"scale\"") && text.matches(':').count() == 2;
            let decimal = is_decimal.then(|| variable_decimal(&mut Cursor::new(text)).ok()).flatten();
            return builder.push(&decimal.map_or_else(|| Cursor::new(text).scalar(), Ok)?, context);
        }
        (b'{', _) if builder.meaning == Meaning::VariableDecimal => {
            return builder.push(&variable_decimal(cursor)?, context);
        }
        _ => return builder.push(&cursor.scalar()?, context),
    }
    builder.close()
}

/// The converters for JSON Schema write such a pair as an object.
fn read_entry(
    cursor: &mut Cursor<'_>,
    key: &mut Builder,
    value: &mut Builder,
    context: &mut Context<'_>,
) -> Decoded<()> {
    let (mut key_text, mut value_text) = (None, "null");
    cursor.members(|cursor, name| match &*name {
        "key" => cursor.skip().map(|text| key_text = Some(text)),
        "value" => cursor.skip().map(|text| value_text = text),
        other => Err(not_in_schema(other)),
    })?;
    read(&mut Cursor::new(key_text.ok_or_else(|| Fault::bad("a map's entry has no key"))?), key, context)?;
    read(&mut Cursor::new(value_text), value, context)
}

pub fn not_in_schema(name: &str) -> Fault {
    Fault::bad(format_args!("the field {:?} is not in the schema", excerpt(name, 60)))
}

/// Members nearly always come in the same order, so the search starts after the last hit.
#[inline]
pub fn find<'a, T>(fields: &'a mut [(String, T)], name: &str, next: &mut usize) -> Option<&'a mut T> {
    let found = (*next..fields.len()).chain(0..*next).find(|&at| fields[at].0 == name)?;
    *next = found + 1;
    Some(&mut fields[found].1)
}

/// Widens an inferred type so that it holds the next value too. `fields_left` counts the fields that may still be
/// added.
pub fn grow(
    kind: &mut ColumnType,
    cursor: &mut Cursor<'_>,
    context: &Context<'_>,
    fields_left: &mut usize,
) -> Decoded<()> {
    let is_placeholder = |text: &str| context.placeholder.is_some_and(|placeholder| placeholder.is_text(text));
    match (cursor.peek(), &*kind) {
        (b'{', ColumnType::Unknown | ColumnType::EmptyStruct) => *kind = ColumnType::Struct(Vec::new()),
        (b'[', ColumnType::Unknown) => *kind = ColumnType::List(Box::new(ColumnType::Unknown)),
        _ => {}
    }
    match (cursor.peek(), &mut *kind) {
        (b'{', ColumnType::Struct(fields)) => {
            check_member_count(cursor)?;
            cursor.members(|cursor, name| {
                if is_placeholder(&name) {
                    return cursor.pass();
                }
                let at = match fields.iter().position(|field| field.name == name) {
                    Some(at) => at,
                    None => add_field(fields, &name, fields_left)?,
                };
                grow(&mut fields[at].kind, cursor, context, fields_left)
            })?;
            if fields.is_empty() {
                *kind = ColumnType::EmptyStruct;
            }
        }
        (b'[', ColumnType::List(element)) => cursor.items(|cursor| grow(element, cursor, context, fields_left))?,
        _ => {
            let value = cursor.scalar()?;
            let own = match &value {
                Scalar::Null => ColumnType::Unknown,
                Scalar::Text(text) if is_placeholder(text) => ColumnType::Unknown,
                Scalar::Bool(_) => ColumnType::Boolean,
                Scalar::Int(_) if *kind != ColumnType::Double => ColumnType::Long,
                Scalar::Text(text) if special_double(text).is_some() => ColumnType::Double,
                // A whole number beyond 64 bits is an id or an amount, which a double would print differently.
                Scalar::Number(text) if !text.contains(['.', 'e', 'E']) => ColumnType::String,
                Scalar::Int(_) | Scalar::Number(_) if value.as_double(false).is_some() => ColumnType::Double,
                _ => ColumnType::String,
            };
            *kind = kind.grown(&own, true);
        }
    }
    Ok(())
}

/// Counting first makes the refusal quick, since finding each name among the others is not.
pub fn check_member_count(object: &Cursor<'_>) -> Decoded<()> {
    let mut count = 0;
    object.clone().members(|cursor, _| {
        count += 1;
        if count > MAX_COLUMNS { Err(Fault::too_many_columns()) } else { cursor.pass() }
    })
}

fn add_field(fields: &mut Vec<Column>, name: &str, fields_left: &mut usize) -> Decoded<usize> {
    *fields_left = fields_left.checked_sub(1).ok_or_else(Fault::too_many_columns)?;
    fields.push(Column::inferred(name, ColumnType::Unknown));
    Ok(fields.len() - 1)
}
