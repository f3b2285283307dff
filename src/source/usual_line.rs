//! A fast reader for dump lines exactly as kcat writes them. Any other line is left to `dump_line`.

use crate::change::{Offset, PackedRecords};

const ONES: u64 = u64::MAX / 255;

pub struct Head<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: Offset,
    pub ts: Option<i64>,
    /// The members after these.
    rest: &'a [u8],
}

/// A whole number that is not negative, with the comma after it.
fn number(text: &[u8]) -> Option<(i64, &[u8])> {
    let (digits, rest) = text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let is_plain = (1..=18).contains(&digits.len()) && (digits[0] != b'0' || digits.len() == 1);
    let value = digits.iter().filter(|_| is_plain).fold(0, |value, digit| value * 10 + i64::from(digit - b'0'));
    Some((value, rest.strip_prefix(b",").filter(|_| is_plain)?))
}

/// The characters of a topic's name, with the quote and the comma after them.
fn name(text: &[u8]) -> Option<(&str, &[u8])> {
    let (name, rest) =
        text.split_at(text.iter().position(|byte| !byte.is_ascii_alphanumeric() && !b"._-".contains(byte))?);
    Some((str::from_utf8(name).ok()?, rest.strip_prefix(b"\",")?))
}

impl<'a> Head<'a> {
    /// It does not look at the rest of the line, except that it has an end.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let line = line.strip_suffix(b"\n")?.trim_ascii_end().strip_suffix(b"}")?;
        let (topic, rest) = name(line.strip_prefix(b"{\"topic\":\"")?)?;
        let (partition, rest) = number(rest.strip_prefix(b"\"partition\":")?)?;
        let (offset, rest) = number(rest.strip_prefix(b"\"offset\":")?)?;
        let (_, rest) = name(rest.strip_prefix(b"\"tstype\":\"")?)?;
        let (ts, rest) = number(rest.strip_prefix(b"\"ts\":")?)?;
        let (_, rest) = number(rest.strip_prefix(b"\"broker\":")?)?;
        Some(Self { topic, partition: partition.try_into().ok()?, offset, ts: Some(ts), rest })
    }
}

type Span = Option<std::ops::Range<usize>>;

/// A reusable buffer for one line's strings without their escapes.
#[derive(Default)]
pub struct Unescaper {
    bytes: Vec<u8>,
    used: usize,
    headers: Vec<Span>,
}

impl Unescaper {
    /// A string or null at the start of `text`, and what follows it.
    fn string<'a>(&mut self, text: &'a [u8]) -> Option<(Span, &'a [u8])> {
        let Some(text) = text.strip_prefix(b"\"") else { return Some((None, text.strip_prefix(b"null")?)) };
        let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word;
        let (start, mut from, mut to) = (self.used, 0, self.used);
        loop {
            // Eight bytes are copied, and as many kept as come before a quote, a backslash or a control character.
            if let Some(chunk) = text[from..].first_chunk::<8>() {
                self.bytes[to..to + 8].copy_from_slice(chunk);
                let word = u64::from_le_bytes(*chunk);
                let stops =
                    (below(word ^ (ONES * 0x22), 1) | below(word ^ (ONES * 0x5C), 1) | below(word, 0x20)) & (ONES << 7);
                let plain = stops.trailing_zeros() as usize / 8;
                (from, to) = (from + plain, to + plain);
                if stops == 0 {
                    continue;
                }
            }
            let (byte, length) = match text[from..] {
                [b'"', ..] => break,
                [b'\\', escaped @ (b'"' | b'\\' | b'/'), ..] => (escaped, 2),
                [b'\\', b'n', ..] => (b'\n', 2),
                [] | [b'\\' | ..0x20, ..] => return None,
                [byte, ..] => (byte, 1),
            };
            self.bytes[to] = byte;
            (from, to) = (from + length, to + 1);
        }
        self.used = to;
        Some((Some(start..to), &text[from + 1..]))
    }

    fn header_list<'a>(&mut self, text: &'a [u8]) -> Option<&'a [u8]> {
        let Some(mut text) = text.strip_prefix(b"\"headers\":[") else { return Some(text) };
        loop {
            let (name, rest) = self.string(text).filter(|(name, _)| name.is_some())?;
            let (value, rest) = self.string(rest.strip_prefix(b",")?)?;
            self.headers.extend([name, value]);
            match rest.strip_prefix(b",") {
                Some(rest) => text = rest,
                None => return rest.strip_prefix(b"],"),
            }
        }
    }

    /// Adds the line's record, or nothing.
    pub fn push(&mut self, head: &Head<'_>, records: &mut PackedRecords) -> Option<()> {
        self.bytes.resize(self.bytes.len().max(head.rest.len() + 8), 0);
        self.used = 0;
        self.headers.clear();
        let rest = self.header_list(head.rest)?;
        let (key, rest) = self.string(rest.strip_prefix(b"\"key\":")?)?;
        let (payload, []) = self.string(rest.strip_prefix(b",\"payload\":")?)? else { return None };
        let bytes = |span: &Span| span.clone().map(|span| &self.bytes[span]);
        let headers = self.headers.chunks(2).map(|pair| (bytes(&pair[0]).unwrap_or_default(), bytes(&pair[1])));
        records.push(head.offset, head.ts, bytes(&key), bytes(&payload), headers);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::PackedRecords;
    use crate::source::dump_line::{Place, push_record};

    fn described(records: &PackedRecords) -> String {
        let records = records.unpack().into_records();
        records
            .iter()
            .map(|one| {
                format!("{:?}", (one.offset, one.timestamp_ms, one.key, one.value, one.headers().collect::<Vec<_>>()))
            })
            .collect()
    }

    #[test]
    fn it_agrees_with_the_full_reader_or_gives_up() {
        let whole = r#"{"topic":"a.b","partition":3,"offset":70,"tstype":"create","ts":17,"broker":1,"headers":["h","v","n",null],"key":null,"payload":"{\"é\":\"a long text\\\"\/\n\"}"}"#;
        let mut taken = 0;
        for (at, odd) in
            (0..=whole.len()).flat_map(|at| [&b""[..], b"\"", b"\\", b"0", b"\t", b"}", b","].map(|odd| (at, odd)))
        {
            let line =
                [&whole.as_bytes()[..at], odd, whole.as_bytes().get(at + 1..).unwrap_or_default(), b"\n"].concat();
            let (mut quick, mut full) = (PackedRecords::default(), PackedRecords::default());
            let Some(head) = Head::parse(&line).filter(|head| Unescaper::default().push(head, &mut quick).is_some())
            else {
                continue;
            };
            let place = Place::parse(&line).unwrap();
            push_record(&line, place.offset, place.ts, &mut full).unwrap();
            assert_eq!(
                (head.topic, head.partition, described(&quick)),
                (&*place.topic, place.partition, described(&full))
            );
            taken += 1;
        }
        assert!(taken > 50, "{taken}");
    }
}
