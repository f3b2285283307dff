//! A first pass over a record's value: what kind of record it is, and where its rows are.

use super::avro::Input;
use super::cursor::Cursor;
use super::fault::{Decoded, Fault, MAX_COLUMNS};
use super::message::Body;
use super::scalar::Scalar;
use super::source_info::{SourceField, SourceInfo};
use super::transaction::BlockFields;
use super::unmarked::{Hints, has_context};
use super::wire::Wire;
use crate::change::{Op, Record, RecordFormat, TransactionBlock};

pub struct Outline<'a> {
    pub record_format: RecordFormat,
    pub op: Op,
    pub before: Option<Body<'a>>,
    /// For a record without an envelope, the record itself.
    pub after: Option<Body<'a>>,
    pub source: SourceInfo<'a>,
    pub transaction: Option<TransactionBlock>,
    /// Whether the record says its operation, and whether a delete would come with its row. A flattened one may not.
    pub names_its_op: bool,
    pub marks_deletes: bool,
}

impl Outline<'_> {
    /// For a record of which only the key is read.
    pub fn of_key(op: Op) -> Self {
        Self {
            record_format: RecordFormat::Unknown,
            op,
            before: None,
            after: None,
            source: SourceInfo::default(),
            transaction: None,
            names_its_op: true,
            marks_deletes: true,
        }
    }

    /// Debezium writes every column, nulls too. Another producer may leave nulls out, unless it has a schema.
    pub fn has_all_columns(&self, has_schema: bool, record: &Record<'_>) -> bool {
        match self.record_format {
            _ if self.source.is_mongo() => false,
            RecordFormat::Envelope => has_schema || (self.source.names_a_table() && !self.source.connector.is_empty()),
            RecordFormat::Flattened => has_schema || has_context(record),
            RecordFormat::Plain | RecordFormat::Unknown => false,
        }
    }
}

/// A record that changes no row by itself.
pub enum Control {
    /// Debezium's heartbeat, transaction or schema-change record, which has a topic of its own.
    OwnTopic,
    /// TiCDC sends a table's DDL among its rows.
    InlineDdl { keeps_rows: bool },
}

/// The members that tell the kinds of record apart.
#[derive(Default)]
struct Members<'a> {
    count: usize,
    op: Option<Scalar<'a>>,
    /// The outer `Option` says whether the member is there, the inner whether it is null.
    before: Option<Option<Body<'a>>>,
    after: Option<Option<Body<'a>>>,
    source: Option<SourceInfo<'a>>,
    flat_op: Option<Scalar<'a>>,
    flat_deleted: Option<Scalar<'a>>,
    flat_source: Option<SourceInfo<'a>>,
    /// The text of `after`, if nothing has checked yet that it is JSON.
    unchecked: Option<&'a str>,
    /// None where blocks are not wanted.
    transaction: Option<BlockFields>,
    control_names: u8,
    /// As JSON text.
    ddl: &'a str,
}

const CONTROL_NAMES: [&str; 7] =
    ["ddl", "tableChanges", "position", "status", "event_count", "data_collections", "ts_ms"];

/// What ExtractNewRecordState adds to a row.
pub fn is_added_by_flattening(name: &str) -> bool {
    let Some(rest) = name.strip_prefix("__") else { return false };
    let known = ["op", "deleted", "ts_us", "ts_ns", "db", "schema", "table", "name", "txId", "version"];
    known.contains(&rest)
        || SourceField::named(rest).is_some_and(SourceField::orders)
        || rest.starts_with("source_")
        || rest.starts_with("transaction_")
}

impl<'a> Members<'a> {
    fn wants_scalar(name: &str) -> bool {
        name == "op" || name.starts_with("__")
    }

    fn set_scalar(&mut self, name: &str, value: Scalar<'a>) {
        match name {
            "op" => self.op = Some(value),
            "__op" => self.flat_op = Some(value),
            "__deleted" => self.flat_deleted = Some(value),
            // The connector's own clock, not the source's.
            "__ts_ms" => {}
            "__transaction_id" | "__transaction_data_collection_order" => {
                self.set_in_block(name.trim_start_matches("__transaction_"), &value)
            }
            _ => self.set_flat_source(name.strip_prefix("__source_").unwrap_or(&name[2..]), value),
        }
    }

    fn set_flat_source(&mut self, name: &str, value: Scalar<'a>) {
        if let Some(field) = SourceField::named(name) {
            self.flat_source.get_or_insert_default().set(field, value);
        }
    }

    fn set_in_block(&mut self, name: &str, value: &Scalar<'_>) {
        if let Some(fields) = &mut self.transaction {
            fields.set(name, value);
        }
    }

    fn note(&mut self, name: &str) {
        self.control_names |= CONTROL_NAMES.iter().position(|known| *known == name).map_or(0, |bit| 1 << bit);
    }

    fn check_after(&mut self) -> Decoded<()> {
        self.unchecked.take().map_or(Ok(()), |text| Cursor::new(text).pass())
    }

    fn read_json(&mut self, text: &'a str) -> Decoded<()> {
        let mut cursor = Cursor::new(text);
        if cursor.peek() != b'{' {
            cursor.skip()?;
            cursor.end()?;
            return Err(Fault::bad("it is not a JSON object"));
        }
        cursor.members(|cursor, name| {
            self.count += 1;
            if self.count > MAX_COLUMNS {
                return Err(Fault::too_many_columns());
            }
            let row = |text: &'a str| Some((text != "null").then_some(Body::Json(text)));
            match &*name {
                "before" => self.before = row(cursor.skip()?),
                "after" => {
                    self.check_after()?;
                    self.unchecked = cursor.unchecked_flat_object();
                    self.after = row(self.unchecked.map_or_else(|| cursor.skip(), Ok)?);
                }
                "source" if cursor.peek() == b'{' => self.source.insert(SourceInfo::default()).read_json(cursor)?,
                "transaction" if self.transaction.is_some() && cursor.peek() == b'{' => {
                    cursor.members(|cursor, name| cursor.scalar().map(|value| self.set_in_block(&name, &value)))?
                }
                "ddl" => {
                    self.ddl = cursor.skip()?;
                    self.note("ddl");
                }
                name if Self::wants_scalar(name) => self.set_scalar(name, cursor.scalar()?),
                name => cursor.skip().map(|_| self.note(name))?,
            }
            Ok(())
        })?;
        cursor.end()
    }

    fn read_avro(&mut self, wire: &'a Wire, mut input: Input<'a>) -> Decoded<()> {
        let Wire::Record(fields) = input.resolve(wire)? else { return Err(Fault::bad("it is not an Avro record")) };
        self.count = fields.len();
        for (name, wire) in fields {
            let wire = input.resolve(wire)?;
            let row = Some((*wire != Wire::Null).then_some(Body::Avro(wire, input)));
            match (name.as_str(), wire) {
                ("before", _) => self.before = input.skip(wire).map(|()| row)?,
                ("after", _) => self.after = input.skip(wire).map(|()| row)?,
                ("source", Wire::Record(fields)) => {
                    let source = self.source.insert(SourceInfo::default());
                    for (name, wire) in fields {
                        match SourceField::named(name) {
                            Some(field) => source.set(field, input.scalar(wire)?),
                            None => input.skip(wire)?,
                        }
                    }
                }
                ("transaction", Wire::Record(fields)) if self.transaction.is_some() => {
                    for (name, wire) in fields {
                        self.set_in_block(name, &input.scalar(wire)?);
                    }
                }
                (name, _) if Self::wants_scalar(name) => self.set_scalar(name, input.scalar(wire)?),
                (name, _) => input.skip(wire).map(|()| self.note(name))?,
            }
        }
        input.end()
    }

    /// Whether it has `before`, `after` and `op` as an envelope does, and nothing else but perhaps `ts_ms`.
    fn is_bare_envelope(&self) -> bool {
        let is_row = |row: Option<Option<Body<'_>>>| match row {
            Some(Some(Body::Json(text))) => text.starts_with('{'),
            Some(Some(Body::Avro(wire, _))) => matches!(wire, Wire::Record(_)),
            row => matches!(row, Some(None)),
        };
        is_row(self.before)
            && is_row(self.after)
            && self.count == 3 + usize::from(self.control_names == 0b100_0000)
            && parse_op(self.op.as_ref()).is_ok()
    }

    fn control(&self) -> Control {
        if self.source.as_ref().is_none_or(|source| source.connector != "TiCDC") {
            return Control::OwnTopic;
        }
        let statement = self.ddl.trim_start_matches(['"', ' ']).to_uppercase();
        let alters_columns = statement.starts_with("ALTER ") && !statement.contains("PARTITION");
        Control::InlineDdl { keeps_rows: statement.starts_with("CREATE ") || alters_columns }
    }

    /// Schema changes and their history, transaction boundaries, and heartbeats, as they look without a schema.
    fn is_control(&self, record: &Record<'_>) -> bool {
        let has = |bits: u8| self.control_names & bits == bits;
        let keyed_by_server = || record.key.is_some_and(|key| memchr::memmem::find(key, b"\"serverName\"").is_some());
        (self.source.is_some() && (has(0b11) || has(0b101)))
            || (has(0b11_1000) && self.count <= 5)
            || (has(0b100_0000) && self.count == 1 && keyed_by_server())
    }
}

pub fn is_control_schema(name: &str) -> bool {
    name.starts_with("io.debezium.")
        && ["Heartbeat", "TransactionMetadataValue", "SchemaChangeValue"].iter().any(|end| name.ends_with(end))
}

fn parse_op(value: Option<&Scalar<'_>>) -> Decoded<Op> {
    let text = value.and_then(|value| value.as_text(false)).unwrap_or_default();
    let op = Op::from_code(&text).filter(|_| text.len() == 1);
    op.ok_or_else(|| Fault::bad("its op is none of c, r, u, d and t"))
}

pub fn outline<'a>(
    body: Body<'a>,
    record: &Record<'a>,
    hints: Hints,
    reads_block: bool,
) -> Decoded<Result<Outline<'a>, Control>> {
    let mut members = Members { transaction: reads_block.then(BlockFields::default), ..Members::default() };
    match body {
        Body::Json(text) | Body::Text(text) => members.read_json(text)?,
        Body::Avro(wire, input) => members.read_avro(wire, input)?,
    }
    // A row that is about to be read is checked then.
    let is_read = matches!(&members.op, Some(Scalar::Text(op)) if matches!(&**op, "c" | "u" | "r"));
    if !is_read || members.source.is_none() || members.flat_op.is_some() || members.flat_deleted.is_some() {
        members.check_after()?;
    }
    let has_rows = members.before.is_some() || members.after.is_some();
    let is_truncate = matches!(&members.op, Some(Scalar::Text(op)) if op == "t");
    let is_flat = members.flat_op.is_some() || members.flat_deleted.is_some();
    if members.source.is_none() && hints.takes_bare_envelopes() && members.is_bare_envelope() {
        members.source = Some(SourceInfo::default());
    }
    if members.op.is_some()
        && (has_rows || is_truncate)
        && !is_flat
        && let Some(source) = members.source.take()
    {
        return Ok(Ok(Outline {
            record_format: RecordFormat::Envelope,
            op: parse_op(members.op.as_ref())?,
            before: members.before.flatten(),
            after: members.after.flatten(),
            source,
            transaction: members.transaction.and_then(BlockFields::block),
            ..Outline::of_key(Op::Create)
        }));
    }
    if !is_flat && members.is_control(record) {
        return Ok(Err(members.control()));
    }
    let header_op = record.header("__op").map(|op| Scalar::Text(String::from_utf8_lossy(op)));
    if !is_flat && header_op.is_none() && !hints.is_flattened(record) {
        return Ok(Ok(Outline {
            record_format: RecordFormat::Plain,
            after: Some(body),
            ..Outline::of_key(Op::Create)
        }));
    }
    let context = |name: &str| Some(Scalar::Text(String::from_utf8_lossy(record.header(name)?)));
    for (header, field) in
        [("__debezium.context.connectorName", "connector"), ("__debezium.context.connectorLogicalName", "name")]
    {
        if let Some(value) = context(header) {
            members.set_flat_source(field, value);
        }
    }
    let named_op = members.flat_op.or(header_op).filter(|op| *op != Scalar::Null);
    let (names_its_op, marks_deletes) = (named_op.is_some(), members.flat_deleted.is_some());
    let op = match named_op {
        _ if members.flat_deleted.and_then(|deleted| deleted.as_bool()) == Some(true) => Op::Delete,
        Some(op) => parse_op(Some(&op))?,
        None if record.header("__debezium.oldkey").is_some() => Op::Create,
        None => Op::Update,
    };
    let (before, after) = if op == Op::Delete { (Some(body), None) } else { (None, Some(body)) };
    Ok(Ok(Outline {
        record_format: RecordFormat::Flattened,
        op,
        before,
        after,
        source: members.flat_source.unwrap_or_default(),
        transaction: members.transaction.and_then(BlockFields::block),
        names_its_op,
        marks_deletes,
    }))
}
