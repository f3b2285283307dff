//! The events on the control topic of Kafka Connect's Iceberg sinks, as far as a takeover needs them. Pure.
//!
//! An event is two magic bytes, its Avro schema after a length of two bytes, and its value. The fields that say whose
//! files it announces come first, and are the same in every version.

const MAGIC: [u8; 2] = [0xC2, 0x01];
const UUID_BYTES: usize = 16;
/// `DataWritten`, which Tabular's older releases call `CommitResponse`.
const DATA_WRITTEN: i64 = 1;

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        let (taken, rest) = self.0.split_at_checked(length)?;
        self.0 = rest;
        Some(taken)
    }

    fn long(&mut self) -> Option<i64> {
        let length = self.0.iter().take(10).position(|byte| *byte < 0x80)? + 1;
        let zigzag = self.take(length)?.iter().rev().fold(0_u64, |high, byte| (high << 7) | u64::from(byte & 0x7F));
        Some((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    fn text(&mut self) -> Option<&'a str> {
        let length = usize::try_from(self.long()?).ok()?;
        std::str::from_utf8(self.take(length)?).ok()
    }

    /// A namespace's levels, and then the table's own name.
    fn table(&mut self) -> Option<String> {
        let mut parts = Vec::new();
        loop {
            let count = self.long()?;
            if count == 0 {
                parts.push(self.text()?);
                return Some(parts.join("."));
            }
            if count < 0 {
                self.long()?;
            }
            for _ in 0..count.unsigned_abs() {
                parts.push(self.text()?);
            }
        }
    }
}

/// Whether the event announces files that the sink of `group` wrote for `table`. None if it is not an event.
pub fn announces_files(event: &[u8], group: &str, table: &str) -> Option<bool> {
    let (length, rest) = event.strip_prefix(&MAGIC)?.split_first_chunk::<2>()?;
    let mut reader = Reader(rest);
    let schema = reader.take(u16::from_be_bytes(*length).into())?;
    reader.take(UUID_BYTES)?;
    if reader.long()? != DATA_WRITTEN {
        return Some(false);
    }
    let _timestamp = reader.long()?;
    // Tabular's older releases name the group last, and no catalog.
    let is_ours = if memchr::memmem::find(schema, b"\"groupId\"").is_some() {
        reader.take(UUID_BYTES)?;
        event.ends_with(group.as_bytes())
    } else {
        let is_ours = reader.text()? == group;
        reader.take(UUID_BYTES)?;
        let _catalog = reader.text()?;
        is_ours
    };
    Some(is_ours && reader.table()?.eq_ignore_ascii_case(table))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(schema: &str, kind: u8, body: &[&[u8]]) -> Vec<u8> {
        let head: [&[u8]; 5] = [&MAGIC, &[0, schema.len() as u8], schema.as_bytes(), &[9; 16], &[kind * 2, 0x80, 0x01]];
        [head.concat(), body.concat()].concat()
    }

    #[test]
    fn finds_the_group_and_the_table() {
        let body: [&[u8]; 4] = [b"\x02g", &[9; 16], b"\x06cat", b"\x04\x02a\x02b\x00\x02t"];
        let written = event("{}", 1, &body);
        assert_eq!(announces_files(&written, "g", "a.b.t"), Some(true));
        assert_eq!(announces_files(&written, "h", "a.b.t"), Some(false));
        assert_eq!(announces_files(&written, "g", "a.b.u"), Some(false));
        assert_eq!(announces_files(&event("{}", 2, &body), "g", "a.b.t"), Some(false));
        for length in 0..written.len() {
            assert_eq!(announces_files(&written[..length], "g", "a.b.t"), None);
        }
    }

    #[test]
    fn reads_tabulars_older_events() {
        let written = event("\"groupId\"", 1, &[&[9; 16], b"\x02\x02a\x00\x02t", b"files", b"\x02g"]);
        assert_eq!(announces_files(&written, "g", "a.t"), Some(true));
        assert_eq!(announces_files(&written, "h", "a.t"), Some(false));
    }
}
