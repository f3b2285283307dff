//! Tests that a batch which is decoded once can be appended to several tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::link::{Link, Power};
use super::model::{Model, Stream, TOPIC};
use super::world::World;
use crate::catalog::Catalog;
use crate::change::{Records, TopicPartition};
use crate::config::{Config, Document, TableName};
use crate::coordinator::{Coordinator, Flushed, Span, Spans};
use crate::decode::Decoder;
use crate::table::{LiveRows, Table};

#[tokio::test(start_paused = true)]
async fn one_decoded_batch_fills_two_tables() {
    crate::clock::seeded::install(0);
    let config = Config::from_document(Document::parse("defaults.mode = 'append'").unwrap()).unwrap();
    let world = World::new(config, Model::new(1, Stream::Plain));
    world.end_faults();
    let catalog: Arc<dyn Catalog> = Link::with_power(&world, Power::Flawless);
    let (at, topics) = (TopicPartition::new(TOPIC, 0), BTreeSet::from([TOPIC.into()]));
    let open = async |name: &TableName| Coordinator::inspect(&world.config, &catalog, name, &topics).await.unwrap();
    let names = [TableName::new("lake", "a"), TableName::new("lake", "b")];

    let mut decoder = Decoder::new(open(&names[0]).await.decoder_options().unwrap());
    let mut records = Records::default();
    for offset in 0..3 {
        records.push(offset, None, None, Some(format!(r#"{{"id": {offset}}}"#).as_bytes()), []);
    }
    assert!(records.iter().all(|record| decoder.decode(&at, &record).is_ok()));
    let (batches, _) = decoder.take().unwrap();

    for name in &names {
        let mut spans = Spans::from([(at.clone(), Span { from: None, to: Some(3) })]);
        let flushed = open(name).await.flush(batches.clone(), &mut spans, &BTreeMap::new()).await.unwrap();
        assert!(matches!(flushed, Flushed::Stored(_)));

        let table = Table::load(&catalog, name, &world.config.settings_of(name)).await.unwrap().unwrap();
        let live = LiveRows::load(&table, &table.contents().await.unwrap()).await.unwrap();
        assert_eq!(live.files.values().map(|file| file.live_rows()).sum::<u64>(), 3);
        assert_eq!(table.state().unwrap().offsets.get(&at), Some(3));
    }
}
