//! The three masks, and the bytes by which a value is hashed.

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, StringBuilder, new_null_array};
use datafusion_sql::sqlparser::ast::{
    BinaryOperator, Expr, UnaryOperator, Value, visit_expressions, visit_expressions_mut,
};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::change::{Column, ColumnType, InitialValue, SourceSchema, TypeSource, render};
use crate::config::{Expression, Mask, Shaping};

const REDACTED: &str = "***";

/// HMAC-SHA-256 under one key.
#[derive(Clone)]
pub struct Hasher(Hmac<Sha256>);

impl Hasher {
    pub fn new(key: &[u8]) -> Self {
        Self(Hmac::new_from_slice(key).expect("HMAC takes a key of any length"))
    }

    pub fn hash(&self, bytes: &[u8]) -> [u8; 32] {
        self.0.clone().chain_update(bytes).finalize().into_bytes().into()
    }

    pub fn hex(&self, bytes: &[u8]) -> String {
        hex::encode(self.hash(bytes))
    }
}

/// A number's type can widen, and its hash must stay the same.
fn without_trailing_zeros(number: &str) -> &str {
    if number.contains('.') && !number.contains(['e', 'E']) {
        number.trim_end_matches('0').trim_end_matches('.')
    } else {
        number
    }
}

/// What stands for a value in a hash. None for null.
pub fn value_bytes<'a>(array: &'a dyn Array, kind: &ColumnType, row: usize) -> Option<Cow<'a, [u8]>> {
    array.is_valid(row).then_some(())?;
    Some(match kind {
        ColumnType::String => array.as_string::<i32>().value(row).as_bytes().into(),
        ColumnType::Binary => array.as_binary::<i32>().value(row).into(),
        ColumnType::Fixed(_) => array.as_fixed_size_binary().value(row).into(),
        ColumnType::Float | ColumnType::Double | ColumnType::Decimal { .. } => {
            without_trailing_zeros(&render::text(array, kind, row)?).as_bytes().to_vec().into()
        }
        _ => render::text(array, kind, row)?.into_bytes().into(),
    })
}

/// The column and its values under a mask.
pub fn masked(mask: Mask, hasher: &Hasher, column: &Column, array: &ArrayRef) -> (Column, ArrayRef) {
    let text = Column { type_source: TypeSource::Declared, ..Column::new(&column.name, ColumnType::String) };
    match mask {
        Mask::Null => (column.clone(), new_null_array(array.data_type(), array.len())),
        Mask::Redact => {
            let values: StringArray = (0..array.len()).map(|row| array.is_valid(row).then_some(REDACTED)).collect();
            (text, Arc::new(values))
        }
        Mask::Hash => {
            let (mut hashes, mut digits) =
                (StringBuilder::with_capacity(array.len(), 64 * (array.len() - array.null_count())), [0; 64]);
            for row in 0..array.len() {
                let hash = value_bytes(array, &column.kind, row).map(|bytes| hasher.hash(&bytes));
                let is_written = hash.is_some_and(|hash| hex::encode_to_slice(hash, &mut digits).is_ok());
                hashes.append_option(str::from_utf8(&digits).ok().filter(|_| is_written));
            }
            (text, Arc::new(hashes.finish()))
        }
    }
}

/// The materializer fills older rows with a new column's default, so that is masked too. None if nothing changes.
pub fn masked_defaults(schema: &SourceSchema, shaping: &Shaping, hasher: &Hasher) -> Option<SourceSchema> {
    let mut columns = schema.columns.clone();
    for column in &mut columns {
        let is_number =
            column.digits.is_some() && column.kind.as_deref().is_some_and(|kind| kind.starts_with(['d', 'f']));
        column.initial = match (shaping.masks.get(&column.name), &column.initial) {
            (Some(Mask::Null), _) => InitialValue::Null,
            (Some(Mask::Redact), InitialValue::Constant(_)) => InitialValue::Constant(REDACTED.into()),
            // Its text is base64, and not the bytes that are hashed.
            (Some(Mask::Hash), InitialValue::Constant(_)) if column.kind.as_deref() == Some("binary") => {
                InitialValue::Unknown
            }
            (Some(Mask::Hash), InitialValue::Constant(text)) => InitialValue::Constant(
                hasher.hex(if is_number { without_trailing_zeros(text) } else { text }.as_bytes()),
            ),
            _ => continue,
        };
    }
    (columns != schema.columns).then(|| SourceSchema::new(&schema.connector, schema.key.clone(), columns))
}

fn literal_text(literal: &Expr) -> Option<String> {
    match literal {
        Expr::Value(value) => match &value.value {
            Value::SingleQuotedString(text) => Some(text.clone()),
            Value::Number(digits, _) => Some(without_trailing_zeros(digits).to_owned()),
            _ => None,
        },
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => Some(format!("-{}", literal_text(expr)?)),
        _ => None,
    }
}

/// For an expression on stored rows: where it compares a hashed column with values, their hashes count too. Fails with
/// the name of a masked column that it reads in another way.
pub fn with_hashed_literals(expression: &Expression, shaping: &Shaping, hasher: &Hasher) -> Result<Expression, String> {
    let mask_of = |part: &Expr| match part {
        Expr::Identifier(name) => Some((name.value.clone(), *shaping.masks.get(&name.value)?)),
        Expr::CompoundIdentifier(path) => Some((path[0].value.clone(), *shaping.masks.get(&path[0].value)?)),
        _ => None,
    };
    let (mut expression, mut unexplained) = (expression.clone(), Vec::new());
    let _ = visit_expressions(&expression.tree, |part| {
        unexplained.extend(mask_of(part).map(|(name, _)| name));
        ControlFlow::<()>::Continue(())
    });
    let _ = visit_expressions_mut(&mut expression.tree, |part| {
        let (column, values) = match &*part {
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } if mask_of(left).is_some() => (left, vec![&**right]),
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => (right, vec![&**left]),
            Expr::InList { expr, list, negated: false } => (expr, list.iter().collect()),
            _ => return ControlFlow::<()>::Continue(()),
        };
        let texts: Option<Vec<String>> = values.into_iter().map(literal_text).collect();
        if let (Some((name, Mask::Hash)), Some(texts)) = (mask_of(column), texts) {
            let is_hash = |text: &&String| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            let hashes =
                texts.iter().map(|text| hasher.hex(text.as_bytes())).chain(texts.iter().filter(is_hash).cloned());
            let list = hashes.map(|hash| Expr::value(Value::SingleQuotedString(hash))).collect();
            *part = Expr::InList { expr: column.clone(), list, negated: false };
            unexplained.iter().position(|own| *own == name).map(|at| unexplained.remove(at));
        }
        ControlFlow::Continue(())
    });
    unexplained.pop().map_or(Ok(expression), Err)
}
