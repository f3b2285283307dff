//! Events for the tests of the ordering and folding rules, written as short lines.

use crate::change::{Event, Key, Op, Position, TopicPartition};

/// Each line is `PARTITION OP KEY POSITION`, like `0 u a 7`. A `?` after it says that the column `body` is unavailable.
///
/// An event's offset is its line's index, and its source time is its position. A tombstone has neither: write `-`.
pub fn events(lines: &[&str]) -> (Vec<Event>, Vec<Key>) {
    let parse = |(offset, line): (i64, &&str)| {
        let words: Vec<&str> = line.split(' ').collect();
        let (at, position) = (TopicPartition::new("t", words[0].parse().unwrap()), words[3].parse::<u64>().ok());
        let event = Event {
            source_ts_ms: position.map(u64::cast_signed),
            position: position.map(|position| Position([position, position, 1])),
            unavailable: words.get(4).map(|_| ["body".to_owned()].into()),
            ..Event::new(Op::from_code(words[1]).unwrap(), at, offset)
        };
        (event, key(words[2]))
    };
    (0..).zip(lines).map(parse).unzip()
}

pub fn key(name: &str) -> Key {
    Key(name.bytes().map(u64::from).sum(), 0)
}
