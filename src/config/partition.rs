//! The terms of `partition_by`.

use iceberg::spec::Transform;

use super::section::choose;
use crate::error::Result;

#[derive(Clone, Debug, PartialEq)]
pub struct PartitionTerm {
    pub column: String,
    pub transform: Transform,
}

pub fn parse_partition_term(text: &str) -> Result<PartitionTerm, String> {
    let Some((function, arguments)) = text.strip_suffix(')').and_then(|call| call.split_once('(')) else {
        return Ok(PartitionTerm { column: text.to_owned(), transform: Transform::Identity });
    };
    let function = function.trim().to_lowercase();
    let sized = |transform: fn(u32) -> Transform| {
        // Spark puts the number first, Trino and Kafka Connect last.
        let size = |text: &str| text.trim().parse::<i32>().ok().filter(|size| *size > 0).map(i32::unsigned_abs);
        let found = arguments.split_once(',').and_then(|(a, b)| size(a).map(|n| (b, n)).or(size(b).map(|n| (a, n))));
        found.map(|(column, size)| (column, transform(size))).ok_or(format!("write `{text}` as {function}(16, column)"))
    };
    let (column, transform) = match function.as_str() {
        "bucket" => sized(Transform::Bucket)?,
        "truncate" => sized(Transform::Truncate)?,
        other => {
            let plain = [
                ("identity", Transform::Identity),
                ("year", Transform::Year),
                ("month", Transform::Month),
                ("day", Transform::Day),
                ("hour", Transform::Hour),
            ];
            (
                arguments,
                choose(other.trim_end_matches('s'), &plain)
                    .map_err(|problem| format!("{problem} (or bucket, truncate)"))?,
            )
        }
    };
    Ok(PartitionTerm { column: column.trim().to_owned(), transform })
}
