//! Debezium's decimal of variable scale, as JSON.

use super::cursor::Cursor;
use super::fault::{Decoded, Fault};
use super::scalar::{Meaning, Scalar};

pub fn variable_decimal<'a>(cursor: &mut Cursor<'a>) -> Decoded<Scalar<'a>> {
    let (mut scale, mut value) = (None, Scalar::Null);
    cursor.members(|cursor, name| {
        match (&*name, cursor.scalar()?) {
            ("scale", Scalar::Int(number)) => scale = i32::try_from(number).ok(),
            ("value", text) => value = text,
            _ => {}
        }
        Ok(())
    })?;
    let decimal = scale.and_then(|scale| Meaning::Decimal { scale: scale.into() }.apply(&value));
    decimal.ok_or_else(|| Fault::bad("expected a decimal's scale and value"))
}
