//! Drives a decoder over raw messages, for the tests and the fuzz targets.

use super::Decoder;
use super::fault::Fault;
use super::options::Options;
use crate::change::{Records, SchemaFormat, SchemaText, TopicPartition, render};
use crate::config::{Config, Document, TableName};

pub struct Harness {
    decoder: Decoder,
    avro_schema: SchemaText,
    offset: i64,
}

impl Harness {
    /// Every Avro message is read with `avro_schema`.
    pub fn new(settings: &str, avro_schema: &str) -> Self {
        let config = Config::from_document(Document::parse(settings).unwrap()).unwrap();
        let settings = config.settings_of(&TableName::new("a", "b"));
        let options = Options::without_table(settings, None);
        Self {
            decoder: Decoder::new(options),
            avro_schema: SchemaText {
                format: SchemaFormat::Avro,
                text: avro_schema.to_owned(),
                references: Vec::new(),
            },
            offset: 0,
        }
    }

    pub fn feed(&mut self, key: Option<&[u8]>, value: Option<&[u8]>) -> Result<(), Fault> {
        let mut records = Records::default();
        records.push(self.offset, None, key, value, []);
        self.offset += 1;
        let record = records.iter().next().unwrap();
        loop {
            match self.decoder.decode(&TopicPartition::new("a.b", 0), &record) {
                Err(Fault::NeedsSchema(id)) => self.decoder.learn(id, Ok(&self.avro_schema)),
                done => return done,
            }
        }
    }

    /// Like `feed` for each value in turn, but with parts of them on forks. Returns how many forks were joined.
    #[cfg(test)]
    pub fn feed_in_parts(&mut self, parts: &[Vec<Vec<u8>>]) -> usize {
        let (mut offset, mut joined) = (self.offset, 0);
        let mut decode = |part: &Vec<Vec<u8>>| {
            let mut records = crate::change::PackedRecords::default();
            for value in part {
                records.push(offset, None, None, Some(value), []);
                offset += 1;
            }
            self.decoder.fork().unwrap()?.decode(&TopicPartition::new("a.b", 0), &records)
        };
        let forks: Vec<_> = parts.iter().map(&mut decode).collect();
        for (part, fork) in parts.iter().zip(forks) {
            if fork.is_some_and(|fork| self.decoder.join(fork).unwrap()) {
                (self.offset, joined) = (self.offset + part.len() as i64, joined + 1);
            } else {
                part.iter().for_each(|value| _ = self.feed(None, Some(value)));
            }
        }
        joined
    }

    /// The rows so far, each with its offset, as JSON objects.
    pub fn rows(&mut self) -> Vec<(i64, String)> {
        let mut rows = Vec::new();
        for batch in self.decoder.take().unwrap().0 {
            for (column, array) in batch.columns.iter().zip(&batch.arrays) {
                assert_eq!((array.len(), array.data_type()), (batch.events.len(), &column.kind.arrow_type()));
                array.to_data().validate_full().unwrap();
            }
            let row = |row| {
                render::object(
                    batch
                        .columns
                        .iter()
                        .zip(&batch.arrays)
                        .map(|(column, array)| (column.name.clone(), render::json(array, &column.kind, row))),
                )
            };
            rows.extend(batch.events.iter().enumerate().map(|(at, event)| (event.offset, row(at))));
        }
        rows
    }
}
