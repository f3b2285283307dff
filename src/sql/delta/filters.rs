//! Translates a query's filters for the kernel, which skips files by them. Pure.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use delta_kernel::expressions::{Expression, Predicate, Scalar};
use delta_kernel::schema::{DataType, StructType};

/// Floating-point numbers are left out, since their bounds need not cover NaN.
fn scalar(value: &Expr) -> Option<Scalar> {
    let Expr::Literal(value, _) = value else { return None };
    Some(match value {
        ScalarValue::Boolean(Some(value)) => Scalar::Boolean(*value),
        ScalarValue::Int32(Some(value)) => Scalar::Integer(*value),
        ScalarValue::Int64(Some(value)) => Scalar::Long(*value),
        ScalarValue::Utf8(Some(value)) => Scalar::String(value.clone()),
        ScalarValue::Date32(Some(value)) => Scalar::Date(*value),
        ScalarValue::TimestampMicrosecond(Some(value), Some(_)) => Scalar::Timestamp(*value),
        ScalarValue::TimestampMicrosecond(Some(value), None) => Scalar::TimestampNtz(*value),
        ScalarValue::Decimal128(Some(value), precision, scale) => {
            Scalar::decimal(*value, *precision, (*scale).try_into().ok()?).ok()?
        }
        _ => return None,
    })
}

fn column<'a>(operand: &Expr, schema: &'a StructType) -> Option<(Expression, &'a DataType)> {
    let field =
        schema.field(&operand.try_as_col()?.name).filter(|own| matches!(own.data_type, DataType::Primitive(_)))?;
    Some((Expression::column([field.name.as_str()]), &field.data_type))
}

fn comparison(left: &Expr, operator: Operator, right: &Expr, schema: &StructType) -> Option<Predicate> {
    let (column, kind) = column(left, schema)?;
    let value = Expression::literal(scalar(right).filter(|own| own.data_type() == *kind)?);
    Some(match operator {
        Operator::Eq => column.eq(value),
        Operator::Lt => column.lt(value),
        Operator::LtEq => column.le(value),
        Operator::Gt => column.gt(value),
        Operator::GtEq => column.ge(value),
        _ => return None,
    })
}

/// A predicate that every row passes which passes the filter.
fn implied_by(filter: &Expr, schema: &StructType) -> Option<Predicate> {
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => all_of([&**left, &**right], schema),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            Some(Predicate::or(implied_by(left, schema)?, implied_by(right, schema)?))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            comparison(left, *op, right, schema).or_else(|| comparison(right, op.swap()?, left, schema))
        }
        Expr::InList(InList { expr, list, negated: false }) => {
            let equals = list.iter().map(|value| comparison(expr, Operator::Eq, value, schema));
            Some(Predicate::or_from(equals.collect::<Option<Vec<_>>>()?))
        }
        // An empty partition value is null, which the kernel's pruning does not know.
        Expr::IsNull(operand) => {
            let may_be_empty = |kind: &DataType| [DataType::STRING, DataType::BINARY].contains(kind);
            Some(column(operand, schema).filter(|(_, kind)| !may_be_empty(kind))?.0.is_null())
        }
        Expr::IsNotNull(operand) => Some(column(operand, schema)?.0.is_not_null()),
        _ => None,
    }
}

pub fn all_of<'a>(filters: impl IntoIterator<Item = &'a Expr>, schema: &StructType) -> Option<Predicate> {
    filters.into_iter().filter_map(|filter| implied_by(filter, schema)).reduce(Predicate::and)
}
