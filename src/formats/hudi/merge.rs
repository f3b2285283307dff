//! Decides between two records of one key, as Hudi's mergers do. Pure.

use std::mem::discriminant;

use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum OrderingValue {
    Null,
    Integer(i64),
    Float(f64),
    Text(String),
    /// A decimal, or a time in milliseconds. Writers differ in how a delete has those.
    Scaled(i128),
    /// A delete's value that compares with no row's.
    Unknown,
}

/// A value for each ordering field.
pub type Ordering = Vec<OrderingValue>;

/// A batch, and a row in it.
pub type Place = (usize, usize);

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    /// Without an ordering value it follows the order of the commits.
    Delete(Option<Ordering>),
    /// Each column comes from the first of `places` that has it. Only a partial update lacks some.
    Row { places: Vec<Place>, is_partial: bool, ordering: Ordering },
}

fn is_greater(older: &Ordering, newer: &Ordering) -> Result<bool> {
    use OrderingValue::{Null, Unknown};
    let compares = |pair: (&OrderingValue, &OrderingValue)| match pair {
        (Unknown, _) | (_, Unknown) => false,
        (Null, _) | (_, Null) => true,
        (one, other) => discriminant(one) == discriminant(other),
    };
    match older.len() == newer.len() && older.iter().zip(newer).all(compares) {
        true => Ok(older > newer),
        false => Err(Error::stop("a delete's ordering value has another type than its row's; compact the table")),
    }
}

pub fn merge(older: Record, newer: Record) -> Result<Record> {
    use Record::{Delete, Row};
    let keeps_older = match (&older, &newer) {
        (Delete(None), newer) => matches!(newer, Delete(_)),
        (_, Delete(None)) => false,
        (Delete(Some(older)) | Row { ordering: older, .. }, Delete(Some(newer)) | Row { ordering: newer, .. }) => {
            is_greater(older, newer)?
        }
    };
    Ok(match if keeps_older { (older, newer) } else { (newer, older) } {
        (Row { places, is_partial: true, ordering }, Row { places: others, is_partial, .. }) => {
            Row { places: [places, others].concat(), is_partial, ordering }
        }
        (winner, _) => winner,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(places: &[usize], is_partial: bool, at: i64) -> Record {
        let places = places.iter().map(|row| (0, *row)).collect();
        Record::Row { places, is_partial, ordering: vec![OrderingValue::Integer(at)] }
    }

    #[test]
    fn the_greater_ordering_value_wins_and_else_the_later_record() {
        let delete = |at: Option<i64>| Record::Delete(at.map(|at| vec![OrderingValue::Integer(at)]));
        for (older, newer, expected) in [
            (row(&[1], false, 5), row(&[2], false, 5), row(&[2], false, 5)),
            (row(&[1], false, 5), row(&[2], true, 4), row(&[1], false, 5)),
            (row(&[1], false, 5), row(&[2], true, 6), row(&[2, 1], false, 6)),
            (row(&[1], true, 5), row(&[2], true, 4), row(&[1, 2], true, 5)),
            (row(&[1], false, 5), delete(Some(4)), row(&[1], false, 5)),
            (row(&[1], false, 5), delete(None), delete(None)),
            (delete(Some(5)), row(&[2], false, 4), delete(Some(5))),
            (delete(None), row(&[2], false, -1), row(&[2], false, -1)),
        ] {
            assert_eq!(merge(older, newer).unwrap(), expected);
        }
        assert!(merge(row(&[1], false, 5), Record::Delete(Some(vec![OrderingValue::Text("5".into())]))).is_err());
    }
}
