//! A validating JSON reader that builds no tree.

use std::borrow::Cow;

use super::fault::{Decoded, Fault, deeper};
use super::quoted_name::QuotedName;
use super::scalar::Scalar;

const ONES: u64 = u64::MAX / 255;
const HIGH_HALVES: u64 = ONES * 0xF0;

#[derive(Clone)]
pub struct Cursor<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, depth: 0 }
    }

    #[cold]
    fn expected(&self, what: &str) -> Fault {
        if self.at >= self.text.len() {
            return Fault::bad("invalid JSON: it ends too early");
        }
        Fault::bad(format_args!("invalid JSON: expected {what} at byte {}", self.at))
    }

    #[cold]
    fn expected_token(&self, token: u8) -> Fault {
        self.expected(&format!("`{}`", char::from(token)))
    }

    #[inline(always)]
    fn byte(&self) -> u8 {
        self.text.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn word_ahead(&self) -> Option<u64> {
        Some(u64::from_le_bytes(self.text.as_bytes().get(self.at..self.at + 8)?.try_into().ok()?))
    }

    /// The first byte of the next token, or 0 at the end.
    #[inline(always)]
    pub fn peek(&mut self) -> u8 {
        match self.byte() {
            ..=b' ' => self.skip_spaces(),
            byte => byte,
        }
    }

    /// Cold, since Connect's converters write no white space.
    #[cold]
    fn skip_spaces(&mut self) -> u8 {
        while matches!(self.byte(), b' ' | b'\t' | b'\n' | b'\r') {
            self.at += 1;
        }
        self.byte()
    }

    #[inline(always)]
    pub fn eat(&mut self, token: u8) -> bool {
        // Adding the comparison's result would be shorter, but Rust 1.95 miscompiles that in optimised builds.
        if self.peek() != token {
            return false;
        }
        self.at += 1;
        true
    }

    #[inline(always)]
    pub fn expect(&mut self, token: u8) -> Decoded<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected_token(token)) }
    }

    pub fn end(&mut self) -> Decoded<()> {
        self.peek();
        if self.at >= self.text.len() { Ok(()) } else { Err(self.expected("the end")) }
    }

    #[inline]
    pub fn members(&mut self, mut visit: impl FnMut(&mut Self, Cow<'a, str>) -> Decoded<()>) -> Decoded<()> {
        self.sequence(b'{', b'}', |cursor| {
            let name = cursor.name()?;
            visit(cursor, name)
        })
    }

    /// For an object whose `visit` reads each name too, with `eat_name` or `name`.
    #[inline]
    pub fn named_members(&mut self, visit: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        self.sequence(b'{', b'}', visit)
    }

    #[inline(always)]
    pub fn eat_name(&mut self, name: &QuotedName) -> bool {
        if !name.begins(&self.text.as_bytes()[self.at..]) {
            return false;
        }
        self.at += name.len;
        true
    }

    #[inline(always)]
    pub fn name(&mut self) -> Decoded<Cow<'a, str>> {
        let name = self.string()?;
        self.expect(b':').map(|()| name)
    }

    #[inline]
    pub fn items(&mut self, visit: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        self.sequence(b'[', b']', visit)
    }

    #[inline]
    fn sequence(&mut self, open: u8, close: u8, mut visit: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        self.expect(open)?;
        self.depth = deeper(self.depth)?;
        if !self.eat(close) {
            // One call of `visit`, so that it is inlined.
            loop {
                visit(self)?;
                if !self.eat(b',') {
                    break;
                }
            }
            self.expect(close)?;
        }
        self.depth -= 1;
        Ok(())
    }

    /// Moves to the next quote, backslash or control character, eight bytes at a time.
    #[inline(always)]
    fn skip_plain_text(&mut self) {
        let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word;
        while let Some(word) = self.word_ahead() {
            let stops =
                (below(word ^ (ONES * 0x22), 1) | below(word ^ (ONES * 0x5C), 1) | below(word, 0x20)) & (ONES << 7);
            if stops != 0 {
                self.at += stops.trailing_zeros() as usize / 8;
                return;
            }
            self.at += 8;
        }
        while !matches!(self.byte(), b'"' | b'\\' | 0..0x20) {
            self.at += 1;
        }
    }

    #[inline(always)]
    fn string(&mut self) -> Decoded<Cow<'a, str>> {
        self.expect(b'"')?;
        let start = self.at;
        self.skip_plain_text();
        let plain = &self.text[start..self.at];
        if self.byte() == b'"' {
            self.at += 1;
            return Ok(Cow::Borrowed(plain));
        }
        self.unescaped(plain).map(Cow::Owned)
    }

    /// The string that begins here, unless it has escapes.
    #[inline(always)]
    pub fn plain_string(&mut self) -> Option<&'a str> {
        let start = self.at;
        self.at += 1;
        self.skip_plain_text();
        if self.byte() != b'"' {
            self.at = start;
            return None;
        }
        self.at += 1;
        self.text.get(start + 1..self.at - 1)
    }

    /// The number that begins here, if it is whole, not negative, and has at most 16 digits.
    #[inline(always)]
    pub fn short_number(&mut self) -> Option<i64> {
        const POWERS: [u64; 9] = [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];
        let text = &self.text.as_bytes()[self.at..];
        let (mut number, mut length) = leading_digits(u64::from_le_bytes(*text.first_chunk()?));
        if length == 8 {
            let (rest, more) = leading_digits(u64::from_le_bytes(*text[8..].first_chunk()?));
            (number, length) = (number * POWERS[more] + rest, 8 + more);
        }
        if length == 0
            || (text[0] == b'0' && length > 1)
            || matches!(text.get(length)?, b'0'..=b'9' | b'.' | b'e' | b'E')
        {
            return None;
        }
        self.at += length;
        Some(number.cast_signed())
    }

    /// The string `["1","2"]`, as PostgreSQL's connector writes its `sequence`.
    #[inline]
    pub fn quoted_pair(&mut self) -> Option<[u64; 2]> {
        let mut ahead = self.clone();
        let mut after = |text: &str| ahead.eat_text(text).then(|| ahead.short_number())?;
        let pair = [after(r#""[\""#)?, after(r#"\",\""#)?];
        ahead.eat_text(r#"\"]""#).then_some(())?;
        *self = ahead;
        Some(pair.map(i64::cast_unsigned))
    }

    /// The text of an object that has no object and no escape in it. It is not checked, so the caller must read it.
    #[inline]
    pub fn unchecked_flat_object(&mut self) -> Option<&'a str> {
        let inside = self.text.as_bytes().get(self.at..)?.strip_prefix(b"{")?;
        let end = memchr::memchr3(b'}', b'{', b'\\', inside)?;
        // After an odd number of quotes, the brace is part of a string.
        if inside[end] != b'}' || memchr::memchr_iter(b'"', &inside[..end]).count() % 2 == 1 {
            return None;
        }
        let start = self.at;
        self.at += end + 2;
        self.text.get(start..self.at)
    }

    #[inline(never)]
    fn unescaped(&mut self, plain: &str) -> Decoded<String> {
        let mut text = String::with_capacity(plain.len() + 64);
        text.push_str(plain);
        self.rest_of_string(|part| text.push_str(part)).map(|()| text)
    }

    #[inline(always)]
    fn skip_string(&mut self) -> Decoded<()> {
        self.expect(b'"')?;
        self.skip_plain_text();
        if self.byte() != b'"' {
            return self.rest_of_string(|_| ());
        }
        self.at += 1;
        Ok(())
    }

    #[inline(never)]
    fn rest_of_string(&mut self, mut keep: impl FnMut(&str)) -> Decoded<()> {
        loop {
            let start = self.at;
            self.skip_plain_text();
            keep(&self.text[start..self.at]);
            match self.byte() {
                b'"' => break,
                b'\\' => keep(self.escape()?.encode_utf8(&mut [0; 4])),
                _ => return Err(self.expected("an escape in place of a control character")),
            }
        }
        self.at += 1;
        Ok(())
    }

    fn escape(&mut self) -> Decoded<char> {
        self.at += 1;
        if let Some(found) = b"\"\\/bfnrt".iter().position(|letter| *letter == self.byte()) {
            self.at += 1;
            return Ok(b"\"\\/\x08\x0c\n\r\t"[found].into());
        }
        let first = self.code_unit("u")?;
        let second = if (0xD800..0xDC00).contains(&first) { Some(self.code_unit("\\u")?) } else { None };
        let character = char::decode_utf16([first].into_iter().chain(second)).next().and_then(Result::ok);
        character.ok_or_else(|| self.expected("a whole surrogate pair"))
    }

    fn code_unit(&mut self, prefix: &str) -> Decoded<u16> {
        let digits = self.text[self.at..]
            .strip_prefix(prefix)
            .and_then(|rest| rest.get(..4))
            .filter(|digits| !digits.starts_with('+'));
        let unit =
            digits.and_then(|digits| u16::from_str_radix(digits, 16).ok()).ok_or_else(|| self.expected("an escape"))?;
        self.at += prefix.len() + 4;
        Ok(unit)
    }

    #[inline(always)]
    fn digits(&mut self) -> Decoded<()> {
        let start = self.at;
        while let Some(count) = self.word_ahead().map(count_digits) {
            self.at += count;
            if count < 8 {
                break;
            }
        }
        while self.byte().is_ascii_digit() {
            self.at += 1;
        }
        if self.at > start { Ok(()) } else { Err(self.expected("a value")) }
    }

    /// A number's text, and whether it is written as a whole number.
    #[inline(always)]
    fn number(&mut self) -> Decoded<(&'a str, bool)> {
        let start = self.at;
        self.at += usize::from(self.byte() == b'-');
        if self.byte() == b'0' {
            self.at += 1;
        } else {
            self.digits()?;
        }
        let whole_end = self.at;
        if self.byte() == b'.' {
            self.at += 1;
            self.digits()?;
        }
        if matches!(self.byte(), b'e' | b'E') {
            self.at += 1;
            self.at += usize::from(matches!(self.byte(), b'+' | b'-'));
            self.digits()?;
        }
        Ok((&self.text[start..self.at], self.at == whole_end))
    }

    #[inline(always)]
    fn eat_text(&mut self, text: &str) -> bool {
        if self.text.as_bytes().get(self.at..self.at + text.len()) != Some(text.as_bytes()) {
            return false;
        }
        self.at += text.len();
        true
    }

    #[inline(always)]
    fn word<T>(&mut self, word: &str, value: T) -> Decoded<T> {
        if self.eat_text(word) { Ok(value) } else { Err(self.expected("a value")) }
    }

    /// The next value; an object or an array comes as its text.
    #[inline(always)]
    pub fn scalar(&mut self) -> Decoded<Scalar<'a>> {
        match self.peek() {
            b'"' => self.string().map(Scalar::Text),
            b'n' => self.word("null", Scalar::Null),
            b't' => self.word("true", Scalar::Bool(true)),
            b'f' => self.word("false", Scalar::Bool(false)),
            b'{' | b'[' => self.skip().map(Scalar::Json),
            _ => {
                if let Some(number) = self.short_number() {
                    return Ok(Scalar::Int(number));
                }
                let (text, whole) = self.number()?;
                Ok(whole.then(|| text.parse().ok()).flatten().map_or(Scalar::Number(text), Scalar::Int))
            }
        }
    }

    /// Passes over the next value, and returns its text.
    #[inline(always)]
    pub fn skip(&mut self) -> Decoded<&'a str> {
        self.peek();
        let start = self.at;
        self.pass()?;
        Ok(&self.text[start..self.at])
    }

    #[inline(always)]
    pub fn pass(&mut self) -> Decoded<()> {
        match self.peek() {
            b'"' => self.skip_string(),
            b'{' | b'[' => self.pass_nested(),
            b'n' => self.word("null", ()),
            b't' => self.word("true", ()),
            b'f' => self.word("false", ()),
            _ => self.number().map(drop),
        }
    }

    fn pass_nested(&mut self) -> Decoded<()> {
        let (open, close) = if self.byte() == b'{' { (b'{', b'}') } else { (b'[', b']') };
        self.sequence(open, close, |cursor| {
            if open == b'{' {
                cursor.skip_string()?;
                cursor.expect(b':')?;
            }
            cursor.pass()
        })
    }

    /// Skips a schema without the depth limit, since a schema takes two levels for each level of its values.
    pub fn skip_schema(&mut self) -> Decoded<&'a str> {
        let mut values =
            serde_json::Deserializer::from_str(&self.text[self.at..]).into_iter::<&serde_json::value::RawValue>();
        let schema = values.next().and_then(Result::ok).ok_or_else(|| self.expected("a schema"))?;
        self.at += values.byte_offset();
        Ok(schema.get())
    }
}

/// How many of the first bytes are digits. A byte is one if its high half is 3, and still is with 6 added.
#[inline(always)]
fn count_digits(word: u64) -> usize {
    let others = ((word & HIGH_HALVES) ^ (ONES * 0x30)) | ((word.wrapping_add(ONES * 6) & HIGH_HALVES) ^ (ONES * 0x30));
    others.trailing_zeros() as usize / 8
}

/// The number that those digits spell, and their count.
#[inline(always)]
fn leading_digits(word: u64) -> (u64, usize) {
    let count = count_digits(word);
    // Zeros go in front. Neighbours are then joined in pairs, in fours, and all eight.
    let ones = (word & (ONES * 0x0F)).unbounded_shl(64 - 8 * count as u32);
    let pairs = (ones * 10 + (ones >> 8)) & 0x00FF_00FF_00FF_00FF;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_FFFF_0000_FFFF;
    ((fours & 0xFFFF_FFFF) * 10_000 + (fours >> 32), count)
}
