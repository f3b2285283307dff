//! Debezium's `source` block: when a change happened, and where in the database's log.

use std::borrow::Cow;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::cursor::Cursor;
use super::fault::Decoded;
use super::scalar::Scalar;
use crate::change::{Flag, Op, Position, SnapshotMark};

#[derive(Default)]
pub struct SourceInfo<'a> {
    pub ts_ms: Option<i64>,
    pub snapshot: SnapshotMark,
    /// Whether the event is part of a snapshot that is not incremental.
    pub in_snapshot: bool,
    is_last_of_all: bool,
    pub connector: Cow<'a, str>,
    /// The server's logical name, then the database, the schema, and the table or collection.
    names: [Cow<'a, str>; 4],
    /// Whether PostgreSQL's `sequence` names no earlier commit.
    is_first_transaction: bool,
    server_id: Option<i64>,
    has_gtid: bool,
    /// SQL Server sends some updates as a delete and an insert at one position. This is the second of those.
    pub is_second_half: bool,
    sequence: Option<[u64; 2]>,
    lsn: Option<u64>,
    binlog: [Option<u64>; 3],
    ord: Option<i64>,
    /// Oracle's, of the commit and of the change.
    scn: [Option<u64>; 2],
    /// SQL Server's LSNs have ten bytes.
    commit: Option<u128>,
    change: Option<u128>,
}

/// A member of the block that Frazil reads.
#[derive(Clone, Copy, PartialEq)]
pub enum SourceField {
    /// An index into `SourceInfo::names`.
    Name(usize),
    ServerId,
    Gtid,
    TsMs,
    Snapshot,
    Connector,
    Sequence,
    Lsn,
    File,
    Pos,
    Row,
    Ord,
    CommitLsn,
    ChangeLsn,
    EventSerialNo,
    CommitScn,
    Scn,
}

impl SourceField {
    #[inline(always)]
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "name" => Self::Name(0),
            "db" => Self::Name(1),
            "schema" => Self::Name(2),
            "table" | "collection" => Self::Name(3),
            "server_id" => Self::ServerId,
            "gtid" => Self::Gtid,
            "ts_ms" => Self::TsMs,
            "snapshot" => Self::Snapshot,
            "connector" => Self::Connector,
            "sequence" => Self::Sequence,
            "lsn" => Self::Lsn,
            "file" => Self::File,
            "pos" => Self::Pos,
            "row" => Self::Row,
            "ord" => Self::Ord,
            "commit_lsn" => Self::CommitLsn,
            "change_lsn" => Self::ChangeLsn,
            "event_serial_no" => Self::EventSerialNo,
            "commit_scn" => Self::CommitScn,
            "scn" => Self::Scn,
            _ => return None,
        })
    }

    /// Whether it says when the change happened, and not where.
    pub fn orders(self) -> bool {
        !matches!(self, Self::Name(_) | Self::ServerId | Self::Gtid)
    }
}

impl<'a> SourceInfo<'a> {
    #[inline(always)]
    pub fn set(&mut self, field: SourceField, value: Scalar<'a>) {
        use SourceField as Field;
        let sql_server_lsn = |text: &str| u128::from_str_radix(&text.replace(':', ""), 16).ok();
        match (field, value) {
            (Field::TsMs, Scalar::Int(millis)) => self.ts_ms = Some(millis),
            (Field::Snapshot, Scalar::Text(text)) => {
                (self.snapshot, self.is_last_of_all) = (SnapshotMark::from_code(&text), text == "last");
                self.in_snapshot = text == "true" || matches!(self.snapshot, SnapshotMark::First | SnapshotMark::Last);
            }
            (Field::Snapshot, flag) => self.in_snapshot = flag.as_bool() == Some(true),
            (Field::Connector, Scalar::Text(text)) => self.connector = text,
            (Field::Name(at), Scalar::Text(text)) => self.names[at] = text,
            (Field::ServerId, Scalar::Int(id)) => self.server_id = Some(id),
            (Field::Gtid, Scalar::Text(_)) => self.has_gtid = true,
            (Field::EventSerialNo, Scalar::Int(number)) => self.is_second_half = number > 1,
            (Field::Sequence, Scalar::Text(text)) => {
                (self.sequence, self.is_first_transaction) = (parse_sequence(&text), text.starts_with("[null"));
            }
            (Field::Lsn, Scalar::Int(lsn)) => self.lsn = Some(lsn.cast_unsigned()),
            (Field::File, Scalar::Text(text)) => {
                self.binlog[0] = text.rsplit('.').next().and_then(|number| number.parse().ok())
            }
            (Field::Pos, Scalar::Int(pos)) => self.binlog[1] = Some(pos.cast_unsigned()),
            (Field::Row, Scalar::Int(row)) => self.binlog[2] = Some(row.cast_unsigned()),
            (Field::Ord, Scalar::Int(ord)) => self.ord = Some(ord),
            (Field::CommitLsn, Scalar::Text(text)) => self.commit = sql_server_lsn(&text),
            (Field::ChangeLsn, Scalar::Text(text)) => self.change = sql_server_lsn(&text),
            (Field::CommitScn, Scalar::Text(text)) => self.scn[0] = text.parse().ok(),
            (Field::Scn, Scalar::Text(text)) => self.scn[1] = text.parse().ok(),
            _ => {}
        }
    }

    pub fn read_json(&mut self, cursor: &mut Cursor<'a>) -> Decoded<()> {
        cursor.members(|cursor, name| {
            let Some(field) = SourceField::named(&name) else { return cursor.pass() };
            if field != SourceField::Sequence || cursor.peek() != b'"' {
                return cursor.scalar().map(|value| self.set(field, value));
            }
            if let Some(pair) = cursor.quoted_pair() {
                (self.sequence, self.is_first_transaction) = (Some(pair), false);
                return Ok(());
            }
            // Escaped quotes do not disturb the search for its two numbers.
            let json = cursor.skip()?;
            let value = if json.contains("\\u") { Cursor::new(json).scalar()? } else { Scalar::Text(json[1..].into()) };
            self.set(field, value);
            Ok(())
        })
    }

    pub fn is_mongo(&self) -> bool {
        self.connector == "mongodb"
    }

    pub fn names_a_table(&self) -> bool {
        !self.names[3].is_empty()
    }

    /// The event's source table, which is `last` again if it can be.
    pub fn table(&self, last: &mut Option<Arc<str>>, buffer: &mut String) -> Option<Arc<str>> {
        let [server, db, schema, table] = self.names.each_ref().map(|name| &**name);
        if table.is_empty() {
            return None;
        }
        buffer.clear();
        buffer.extend([server, "/"]);
        // PostgreSQL's connector reads one database, and leaves it out of a table's name.
        let db = if self.connector == "postgresql" && !schema.is_empty() { "" } else { db };
        buffer.extend([db, schema].into_iter().filter(|part| !part.is_empty()).flat_map(|part| [part, "."]));
        buffer.push_str(table);
        if last.as_deref() != Some(buffer) {
            *last = Some(buffer.as_str().into());
        }
        last.clone()
    }

    /// MySQL without GTIDs, MariaDB and Oracle give an event the time of its statement, and not of its commit.
    pub fn log(&self) -> Option<u32> {
        match (&*self.connector, self.server_id) {
            _ if self.in_snapshot => None,
            ("mysql", Some(id)) if !self.has_gtid => Some(id as u32),
            ("mariadb", Some(id)) => Some(id as u32),
            ("oracle", _) => Some(xxh3_64(self.names[0].as_bytes()) as u32),
            _ => None,
        }
    }

    pub fn flags(&self, op: Op) -> u8 {
        match op {
            Op::Read | Op::Create if self.is_last_of_all => Flag::InSnapshot as u8 | Flag::LastOfAllTables as u8,
            Op::Read | Op::Create if self.in_snapshot => Flag::InSnapshot as u8,
            Op::Read => 0,
            _ if self.is_first_transaction => Flag::FirstTransaction as u8,
            _ => 0,
        }
    }

    /// For a table without a key, where inserts that share a position could pass for replays.
    pub fn op_without_key(&self, op: Op) -> Op {
        match op {
            // Older connectors send a snapshot's rows as inserts. Where inserts may tie, all are kept as they are.
            Op::Create if self.in_snapshot && self.position().is_some_and(|position| !position.may_tie(op)) => Op::Read,
            Op::Create if self.is_second_half => Op::Update,
            op => op,
        }
    }

    pub fn position(&self) -> Option<Position> {
        if let Some([commit, lsn]) = self.sequence.or(self.lsn.map(|lsn| [lsn, lsn])) {
            return Some(Position([commit, lsn, Position::INSERTS_TIE]));
        }
        if let [Some(file), Some(pos), row] = self.binlog {
            return Some(Position([file, pos, row.unwrap_or(0).saturating_add(1)]));
        }
        if let Some(commit) = self.scn[0].or(self.scn[1]) {
            return Some(Position([commit, self.scn[1].unwrap_or(0), Position::ALL_TIE]));
        }
        if let Some(commit) = self.commit.or(self.change) {
            let change = self.change.unwrap_or(0);
            return Some(Position([(commit >> 32) as u64, (commit << 32 | change >> 64) as u64, change as u64]));
        }
        // MongoDB numbers the operations within each second; a snapshot has -1.
        Some(Position([(self.ts_ms? / 1000).cast_unsigned(), self.ord?.max(0).cast_unsigned(), 0]))
    }
}

/// PostgreSQL's `[last commit's LSN, LSN]`. Before the first commit the LSN stands in for it.
fn parse_sequence(text: &str) -> Option<[u64; 2]> {
    let (commit, lsn) = text.as_bytes().split_at(text.bytes().position(|byte| byte == b',')?);
    let number = |bytes: &[u8]| {
        let mut digits =
            bytes.iter().skip_while(|byte| !byte.is_ascii_digit()).take_while(|byte| byte.is_ascii_digit());
        let first = u64::from(digits.next()? - b'0');
        digits.try_fold(first, |number, digit| number.checked_mul(10)?.checked_add((digit - b'0').into()))
    };
    let lsn = number(lsn)?;
    Some([number(commit).unwrap_or(lsn), lsn])
}
