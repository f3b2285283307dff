//! Debezium's transaction metadata: the block in each change, and the records of the transaction topic.

use std::borrow::Cow;
use std::num::NonZeroU32;

use xxhash_rust::xxh3::xxh3_64;

/// The same for a transaction's BEGIN, changes and END.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransactionId(pub i64);

impl TransactionId {
    /// PostgreSQL's is `txid:LSN`, and its LSN differs from record to record.
    pub fn of(text: &str) -> Self {
        let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        let txid = text.split_once(':').filter(|(_, lsn)| is_number(lsn)).map_or(text, |(txid, _)| txid);
        Self(txid.parse().unwrap_or_else(|_| xxh3_64(text.as_bytes()).cast_signed()))
    }
}

/// A change's `transaction` block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TransactionBlock {
    pub id: TransactionId,
    /// `data_collection_order`: the change's number among those of its transaction and its source table, from 1.
    pub order: NonZeroU32,
}

/// A record of the transaction topic.
#[derive(Debug, Default, PartialEq)]
pub struct Boundary<'a> {
    pub is_end: bool,
    pub id: Cow<'a, str>,
    /// When the source committed.
    pub ts_ms: Option<i64>,
    /// For an END: how many changes each source table has.
    pub counts: Vec<(Cow<'a, str>, u64)>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_postgresql_ids_lose_their_second_part() {
        assert_eq!([TransactionId::of("571:53195528"), TransactionId::of("571")], [TransactionId(571); 2]);
        for (one, other) in [("3e11fa47-71ca:23", "3e11fa47-71ca:24"), ("25:1008:0025", "25:1008:0026")] {
            assert_ne!(TransactionId::of(one), TransactionId::of(other));
        }
    }
}
