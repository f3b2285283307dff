//! `frazil demo`: the real pipeline on librdkafka's built-in broker, checked against the shop that feeds it.

mod shop;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::shop::{ITEMS, Message, Shop, TABLES, TRANSACTIONS, topic};
use super::args::{Common, JobFlags, Scan};
use super::output::{Format, print};
use super::{scan, settings};
use crate::catalog::{self, Access, Catalog};
use crate::change::render;
use crate::config::{CatalogKind, Config, TableName};
use crate::connect::{Connector, Ending, keep_running};
use crate::error::{Error, Result};
use crate::source::{Context, KafkaClient};
use crate::stored_state::points;
use crate::table::profile::Profile;
use crate::table::{LiveRows, Table};

const NAMESPACE: &str = "frazil_demo";
const ROUNDS: u32 = 6;
const TRANSACTIONS_A_ROUND: u32 = 200;

fn broken(error: rdkafka::error::KafkaError) -> Error {
    Error::stop(format!("the built-in broker: {error}"))
}

async fn load(config: &Config, catalog: &Arc<dyn Catalog>, table: &str) -> Result<Option<Table>> {
    let name = TableName::new(NAMESPACE, table);
    Table::load(catalog, &name, &config.settings_of(&name)).await
}

async fn rows_by_id(table: &Table) -> Result<Vec<(i64, Value)>> {
    let (columns, mut rows) = (table.columns()?, Vec::new());
    for file in LiveRows::load(table, &table.contents().await?).await?.files.values() {
        let arrays = file.open(table, &columns).await?.collect().await?;
        for row in 0..arrays[0].len() {
            let row: Value = serde_json::from_str(&render::object(
                columns
                    .iter()
                    .zip(&arrays)
                    .map(|(column, array)| (column.name.clone(), render::json(array, &column.kind, row))),
            ))?;
            rows.push((row["id"].as_i64().unwrap_or_default(), row));
        }
    }
    rows.sort_by_key(|(id, _)| *id);
    Ok(rows)
}

/// The broker is new each time, so the tables of an earlier demo cannot be continued.
async fn remove_earlier_tables(config: &Config, catalog: &Arc<dyn Catalog>) -> Result<()> {
    for name in TABLES {
        let Some(main) = load(config, catalog, name).await? else { continue };
        if Profile::of(main.metadata())?.is_none_or(|profile| !profile.topics.contains(&topic(name))) {
            return Err(Error::bad_setting(format!(
                "table {} exists and is not the demo's; pass another --warehouse",
                main.name
            )));
        }
        let state_tables = crate::stored_state::tables_of(&main).await?;
        for mut table in crate::changelog::load(&main).await?.into_iter().chain(state_tables).chain([main]) {
            // In a copy of a warehouse, the files are the original's.
            let files = if table.check_owner().await.is_ok() { table.named_files().await? } else { Vec::new() };
            catalog.drop_table(&table.name).await?;
            table.delete_files(files).await?;
        }
    }
    if let Some(mut table) = points::load(catalog, &config.settings_of(&points::name())).await? {
        points::forget(&mut table, TRANSACTIONS).await?;
    }
    Ok(())
}

async fn trade(config: &Config, catalog: &Arc<dyn Catalog>, shutdown: &CancellationToken) -> Result<Shop> {
    let producer: Arc<BaseProducer<Context>> = KafkaClient::new(&config.kafka)?
        .create(&[("enable.idempotence", "true"), ("compression.type", "zstd")], &[])?;
    let (mut shop, mut sent) = (Shop::default(), BTreeMap::<String, u64>::new());
    let send = |Message { topic, key, value }: &Message| {
        let record = BaseRecord { payload: value.as_ref(), ..BaseRecord::<String, String>::to(topic).key(key) };
        producer.send(record).map_err(|(error, _)| broken(error))
    };
    let (mut first, mut already_sent) = (Vec::from_iter(shop.snapshot().into_iter().chain(shop.order())), 0);
    for round in 1..=ROUNDS {
        let started = Instant::now();
        let trades = (1..TRANSACTIONS_A_ROUND).flat_map(|_| shop.trade());
        let whole: Vec<Message> = first.into_iter().chain(trades).collect();
        whole[already_sent..].iter().try_for_each(send)?;
        whole.iter().for_each(|message| *sent.entry(message.topic.clone()).or_default() += 1);
        // Kafka gets the BEGIN and the order of one more transaction. The change of the stock follows in the next round.
        (first, already_sent) = if round < ROUNDS { (shop.order(), 2) } else { (Vec::new(), 0) };
        first[..already_sent].iter().try_for_each(send)?;
        producer.flush(Duration::from_secs(30)).map_err(broken)?;
        let (mut line, mut items) = (format!("{:>5} transactions sent", sent[TRANSACTIONS] / 2), 0);
        for (name, column) in TABLES.into_iter().zip(["stock", "quantity"]) {
            let is_applied = |table: &Table| {
                table.state().is_ok_and(|state| {
                    state.offsets.iter().map(|(_, offset)| offset.unsigned_abs()).sum::<u64>() >= sent[&topic(name)]
                })
            };
            let table = loop {
                match load(config, catalog, name).await?.filter(is_applied) {
                    Some(table) => break table,
                    None if shutdown.is_cancelled() || started.elapsed() > Duration::from_secs(120) => {
                        return Err(Error::stop("the demo ended before its tables were complete"));
                    }
                    None => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            };
            let rows = rows_by_id(&table).await?;
            items += rows.iter().filter_map(|(_, row)| row[column].as_i64()).sum::<i64>();
            line += &format!("   {}: {:>3} rows", table.name, rows.len());
        }
        if items != ITEMS {
            return Err(Error::stop("the tables show a part of a transaction; please report this as a bug"));
        }
        print(format!("{line}   in stock or ordered: {items}"))?;
    }
    Ok(shop)
}

pub async fn demo(common: &Common, serves: bool, shutdown: CancellationToken) -> Result<()> {
    let broker = MockCluster::new(1).map_err(broken)?;
    TABLES.iter().try_for_each(|table| broker.create_topic(&topic(table), 3, 1)).map_err(broken)?;
    broker.create_topic(TRANSACTIONS, 1, 1).map_err(broken)?;
    let mut document = common.document(None, &JobFlags::default())?;
    for key in ["topics_regex", "properties"] {
        document.remove("kafka", key);
    }
    document.set(&["kafka", "brokers"], broker.bootstrap_servers());
    document.set(&["kafka", "topics"], TABLES.map(topic).join(","));
    document.set(&["kafka", "group_protocol"], "consumer");
    document.set(&["naming", "table"], format!("{NAMESPACE}.{{table}}"));
    document.set(&["transactions", "topics"], TRANSACTIONS);
    document.set(&["commit", "interval"], "500ms");
    let config = settings::finish(document)?;
    if config.catalog.kind != CatalogKind::Sql {
        return Err(Error::bad_setting(
            "the demo replaces its tables each time, so it runs only on a SQL catalog; leave out the catalog settings",
        ));
    }
    let catalog = catalog::connect(&config, Access::Create).await?;
    remove_earlier_tables(&config, &catalog).await?;

    print("A small shop is trading. Its Debezium changes go through a built-in Kafka broker into Iceberg tables.")?;
    print(
        "An order takes its items from the stock in one transaction. Each round but the last stops halfway through one,\n\
         and the tables show both changes or neither.\n",
    )?;
    let connector = Arc::new(Connector::of_settings(&config, serves, &shutdown));
    if serves {
        let (address, _) = super::run::start_api(&config, &connector).await?;
        print(format!("The status page is at http://{address}/ui\n"))?;
    }
    let running = async {
        let ran = keep_running(&connector, Ending::Exit { until_idle: false }, |_| Ok(config.clone())).await;
        ran.inspect_err(|_| shutdown.cancel())
    };
    let trading = async {
        let _stop_the_run = shutdown.clone().drop_guard();
        let shop = trade(&config, &catalog, &shutdown).await?;
        if serves {
            print("\nThe shop has closed. The status page stays until Ctrl-C.")?;
            shutdown.cancelled().await;
        }
        Ok(shop)
    };
    let (ran, shop) = tokio::join!(running, trading);
    let mut location = String::new();
    for (name, expected) in TABLES.into_iter().zip(ran.and(shop)?.tables) {
        let table = load(&config, &catalog, name).await?.ok_or_else(|| Error::stop(format!("table {name} is gone")))?;
        if !rows_by_id(&table).await?.into_iter().eq(expected) {
            return Err(Error::stop(format!(
                "table {} differs from the shop's; please report this as a bug",
                table.name
            )));
        }
        location.clone_from(&table.loaded().location);
    }
    print("\nBoth tables match the shop, row for row. Some of the orders:\n")?;
    let orders = format!("{NAMESPACE}.orders");
    scan::scan(
        &config,
        &Scan {
            table: orders.clone(),
            format: Format::Table,
            snapshot: None,
            as_of: None,
            columns: Vec::new(),
            limit: Some(5),
        },
    )
    .await?;
    let warehouse = if config.warehouse.as_os_str() == "warehouse" {
        String::new()
    } else {
        format!(" --warehouse '{}'", config.warehouse.display())
    };
    print(format!(
        "\nQuery them:\n  frazil status{warehouse}\n  frazil scan {orders}{warehouse}\n  duckdb -c \"FROM iceberg_scan('{location}')\"\n\n\
         Point Frazil at your own brokers:\n  frazil run --brokers localhost:9092 --topics-regex 'shop\\..*'\n\n\
         From a checkout, `cargo run --` stands for `frazil`."
    ))
}
