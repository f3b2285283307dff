//! Times as text, by the patterns of Java's `SimpleDateFormat`, in UTC and in English.
//!
//! Java carries a number that is out of range over into the next field. Here such a text is not a time.

use chrono::{DateTime, Datelike, NaiveDate, Timelike};

const LETTERS: &str = "yMdEHkKhamsSzZX";
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

#[derive(Clone, Copy, Debug)]
enum Item {
    Literal(char),
    /// With the number of times that it is repeated.
    Letter(char, usize),
}

impl Item {
    fn is_number(self) -> bool {
        matches!(self, Self::Letter('M', ..=2) | Self::Letter('y' | 'd' | 'H' | 'k' | 'K' | 'h' | 'm' | 's' | 'S', _))
    }
}

#[derive(Clone, Debug)]
pub struct TimeFormat(Vec<Item>);

impl TimeFormat {
    pub fn parse(pattern: &str) -> Result<Self, String> {
        if pattern.len() > 200 {
            return Err("the pattern is longer than the limit of 200 bytes".into());
        }
        let (mut items, mut rest, mut is_quoted) = (Vec::new(), pattern.chars().peekable(), false);
        while let Some(character) = rest.next() {
            if character == '\'' && rest.next_if_eq(&'\'').is_none() {
                is_quoted = !is_quoted;
            } else if is_quoted || !character.is_ascii_alphabetic() {
                items.push(Item::Literal(character));
            } else if LETTERS.contains(character) {
                let repeats = std::iter::from_fn(|| rest.next_if_eq(&character)).count();
                items.push(Item::Letter(character, 1 + repeats));
            } else {
                return Err(format!("the pattern has the letter `{character}`; Frazil knows only those of {LETTERS}"));
            }
        }
        if is_quoted { Err("the pattern has a quote that is not closed".into()) } else { Ok(Self(items)) }
    }

    /// For a time in the year 1 or later.
    pub fn write(&self, millis: i64) -> Option<String> {
        let time = DateTime::from_timestamp_millis(millis)?.naive_utc();
        let (year, hour, fraction) = (time.year().unsigned_abs(), time.hour(), time.nanosecond() / 1_000_000);
        let part = |item: &Item| {
            let (letter, width) = match *item {
                Item::Literal(character) => return character.to_string(),
                Item::Letter(letter, width) => (letter, width),
            };
            let number = |value: u32| format!("{value:0width$}");
            let name = |full: &str| if width > 3 { full.to_owned() } else { full[..3].to_owned() };
            match letter {
                'y' => number(if width == 2 { year % 100 } else { year }),
                'M' if width > 2 => name(MONTHS[time.month0() as usize]),
                'M' => number(time.month()),
                'd' => number(time.day()),
                'E' => name(DAYS[time.weekday().num_days_from_monday() as usize]),
                'H' => number(hour),
                'k' => number((hour + 23) % 24 + 1),
                'K' => number(hour % 12),
                'h' => number((hour + 11) % 12 + 1),
                'a' => String::from(if hour < 12 { "AM" } else { "PM" }),
                'm' => number(time.minute()),
                's' => number(time.second()),
                'S' if width > 3 => format!("{fraction:03}{}", "0".repeat(width - 3)),
                'S' => number(fraction),
                'z' => String::from(if width > 3 { "Coordinated Universal Time" } else { "UTC" }),
                'Z' => String::from("+0000"),
                _ => String::from("Z"),
            }
        };
        Some(self.0.iter().map(part).collect())
    }

    /// The milliseconds since 1970. As in Java, the text may go on after the pattern's end.
    pub fn read(&self, text: &str) -> Option<i64> {
        let (mut year, mut month, mut day, mut minute, mut second, mut millis) = (1970, 1, 1, 0, 0, 0);
        let (mut hour_of_day, mut hour_of_half, mut half, mut offset_minutes) = (None, 0, 0, 0);
        let mut rest = text;
        for (at, item) in self.0.iter().enumerate() {
            let (letter, width) = match *item {
                Item::Literal(character) => {
                    rest = rest.strip_prefix(character)?;
                    continue;
                }
                Item::Letter(letter, width) => (letter, width),
            };
            rest = rest.trim_start_matches([' ', '\t']);
            if !item.is_number() {
                match letter {
                    'M' => month = take_name(&mut rest, &MONTHS)? + 1,
                    'E' => _ = take_name(&mut rest, &DAYS)?,
                    'a' => half = take_name(&mut rest, &["AM", "PM"])?,
                    _ => offset_minutes = take_zone(&mut rest)?,
                }
                continue;
            }
            // Only its width tells a number from one that follows it directly.
            let is_joined = self.0.get(at + 1).is_some_and(|next| next.is_number());
            let digits = take_digits(&mut rest, if is_joined { width } else { usize::MAX });
            let number: u32 = digits.parse().ok()?;
            match letter {
                // Java would take the century from today's date.
                'y' if width <= 2 && digits.len() == 2 => return None,
                'y' => year = number,
                'M' => month = number,
                'd' => day = number,
                'H' => hour_of_day = Some(number),
                'k' if (1..=24).contains(&number) => hour_of_day = Some(number % 24),
                'K' if number < 12 => hour_of_half = number,
                'h' if (1..=12).contains(&number) => hour_of_half = number % 12,
                'm' => minute = number,
                's' => second = number,
                'S' if width < 3 && digits.len() < 3 => millis = number,
                // Java counts these as milliseconds however many they are, so that `.123456` adds two minutes.
                'S' => millis = format!("{digits}00").get(..3)?.parse().ok()?,
                _ => return None,
            }
        }
        let hour = hour_of_day.unwrap_or(hour_of_half + 12 * half);
        let date = NaiveDate::from_ymd_opt(i32::try_from(year).ok()?, month, day)?;
        let time = date.and_hms_milli_opt(hour, minute, second, millis)?;
        Some(time.and_utc().timestamp_millis() - offset_minutes * 60_000)
    }
}

fn take_digits<'a>(rest: &mut &'a str, most: usize) -> &'a str {
    let text: &'a str = rest;
    let (digits, after) = text.split_at(text.bytes().take(most).take_while(u8::is_ascii_digit).count());
    *rest = after;
    digits
}

/// The place among `names` of the one that comes next, in full or as its first three letters.
fn take_name(rest: &mut &str, names: &[&str]) -> Option<u32> {
    let text = *rest;
    for (place, &full) in (0..).zip(names) {
        for name in [full, full.get(..3).unwrap_or(full)] {
            if let Some((own, after)) = text.split_at_checked(name.len())
                && own.eq_ignore_ascii_case(name)
            {
                *rest = after;
                return Some(place);
            }
        }
    }
    None
}

/// The minutes east of UTC. Other names than UTC's are not read, since several zones share one.
fn take_zone(rest: &mut &str) -> Option<i64> {
    let is_named = take_name(rest, &["UTC", "GMT", "Z"]).is_some();
    let text = *rest;
    let sign = match text.bytes().next() {
        Some(b'+') => 1,
        Some(b'-') => -1,
        _ => return is_named.then_some(0),
    };
    let mut after = &text[1..];
    let hours: i64 = take_digits(&mut after, 2).parse().ok()?;
    after = after.strip_prefix(':').unwrap_or(after);
    let minutes: i64 = match take_digits(&mut after, 2) {
        "" => 0,
        digits if digits.len() == 2 => digits.parse().ok()?,
        _ => return None,
    };
    *rest = after;
    (hours < 24 && minutes < 60).then_some(sign * (hours * 60 + minutes))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 2023-11-14T22:13:20Z.
    const TUESDAY: i64 = 1_700_000_000_000;

    #[test]
    fn reads_what_it_writes() {
        for (pattern, text, millis) in [
            ("yyyy-MM-dd'T'HH:mm:ss.SSSXXX", "2023-11-14T22:13:20.045Z", TUESDAY + 45),
            ("yyyyMMddHHmmss", "20231114221320", TUESDAY),
            ("EEE, d MMM yyyy h:mm:ss a Z", "Tue, 14 Nov 2023 10:13:20 PM +0000", TUESDAY),
            ("MMMM d, yyyy z", "December 31, 1969 UTC", -86_400_000),
            ("kk 'o''clock'", "24 o'clock", 0),
            ("ss.SSSSSS", "01.045000", 1045),
            ("s.S", "1.45", 1045),
        ] {
            let format = TimeFormat::parse(pattern).unwrap();
            assert_eq!((format.write(millis).as_deref(), format.read(text)), (Some(text), Some(millis)), "{pattern}");
        }
    }

    #[test]
    fn reads_only_what_decides_a_time() {
        for (pattern, text, millis) in [
            ("yyyy-MM-dd HH:mm:ssX", "2023-11-15 03:43:20+05:30", Some(TUESDAY)),
            ("HH:mm z", "00:00 GMT-1:00", Some(3_600_000)),
            ("yyyy-MM-dd", "1970-01-02T10:00", Some(86_400_000)),
            ("ss.SSS", "00.123456", Some(123)),
            ("ss.SSS", "00.5", Some(500)),
            ("yyyy-MM-dd", "2023-02-29", None),
            ("yy-MM-dd", "23-02-28", None),
            ("hh:mm", "13:00", None),
            ("HH:mm z", "10:00 IST", None),
            ("MMM", "Jé", None),
            ("yyyy", "", None),
        ] {
            assert_eq!(TimeFormat::parse(pattern).unwrap().read(text), millis, "{pattern} {text}");
        }
        assert!(TimeFormat::parse("YYYY").is_err() && TimeFormat::parse("'T").is_err());
    }
}
