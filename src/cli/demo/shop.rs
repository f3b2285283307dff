//! A small shop whose tables change at random, and the Debezium events for those changes.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rand::Rng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::change::time::format_millis;
use crate::clock;

pub const TABLES: [&str; 2] = ["products", "orders"];
pub const TRANSACTIONS: &str = "demo.transaction";
const STATUSES: [&str; 3] = ["placed", "paid", "shipped"];

/// Of each product, at first.
const STOCK: i64 = 500;
/// In stock or ordered, after any transaction.
pub const ITEMS: i64 = 20 * STOCK;

pub fn topic(table: &str) -> String {
    format!("demo.shop.{table}")
}

pub struct Message {
    pub topic: String,
    pub key: String,
    pub value: Option<String>,
}

/// Rows are kept as `frazil scan --format jsonl` prints them.
#[derive(Default)]
pub struct Shop {
    pub tables: [BTreeMap<i64, Value>; 2],
    lsn: u64,
    last_order: i64,
    /// The number of the open transaction, and its changes of each table so far.
    transaction: (u64, [u64; 2]),
}

fn money(cents: i64) -> String {
    format!("{}.{:02}", cents / 100, cents % 100)
}

fn field(name: &str) -> Value {
    let mut field = match name {
        "id" | "product_id" | "ts_ms" | "lsn" | "data_collection_order" => json!({"type": "int64"}),
        "stock" | "quantity" => json!({"type": "int32"}),
        "price" => {
            json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2", "connect.decimal.precision": "10"}})
        }
        "placed_at" => json!({"type": "string", "name": "io.debezium.time.ZonedTimestamp"}),
        _ => json!({"type": "string"}),
    };
    field["field"] = name.into();
    field
}

fn structure(name: &str, value: &Value) -> Value {
    json!({"type": "struct", "field": name, "optional": true, "fields": value.as_object().into_iter().flatten().map(|(name, _)| field(name)).collect::<Vec<_>>()})
}

impl Shop {
    /// Stores the row, or deletes it for `d`, and returns what Debezium would send.
    fn change(&mut self, table: usize, op: &str, row: Value) -> Vec<Message> {
        let id = row["id"].as_i64().unwrap_or_default();
        let mut sent = row.clone();
        if let Some(cents) = row["price"].as_str().and_then(|price| price.replace('.', "").parse::<i32>().ok()) {
            sent["price"] = BASE64_STANDARD.encode(cents.to_be_bytes()).into();
        }
        self.lsn += 1;
        self.transaction.1[table] += 1;
        let source = json!({"connector": "postgresql", "ts_ms": clock::now_ms(), "lsn": self.lsn});
        let block = (op != "r")
            .then(|| json!({"id": self.transaction.0.to_string(), "data_collection_order": self.transaction.1[table]}));
        let block_schema = json!({"type": "struct", "field": "transaction", "optional": true, "fields": [{"field": "id", "type": "string"}, field("data_collection_order")]});
        let schema = json!({"type": "struct", "fields": [structure("before", &row), structure("after", &row), structure("source", &source), block_schema, field("op")]});
        let (before, after) = if op == "d" { (sent, Value::Null) } else { (Value::Null, sent) };
        let value = json!({"schema": schema, "payload": {"before": before, "after": after, "source": source, "transaction": block, "op": op}});
        let key = json!({"schema": {"type": "struct", "fields": [field("id")]}, "payload": {"id": id}}).to_string();
        if op == "d" {
            self.tables[table].remove(&id)
        } else {
            self.tables[table].insert(id, row)
        };
        let values = [Some(value.to_string())].into_iter().chain((op == "d").then_some(None));
        values.map(|value| Message { topic: topic(TABLES[table]), key: key.clone(), value }).collect()
    }

    pub fn snapshot(&mut self) -> Vec<Message> {
        let names = ["wool", "felt", "canvas", "down"].iter().flat_map(|material| {
            ["hat", "mittens", "scarf", "boots", "parka"].map(|thing| format!("{material} {thing}"))
        });
        let product = |(name, id): (String, i64)| json!({"id": id, "name": name, "price": money(rand::rng().random_range(500..20_000)), "stock": STOCK});
        names.zip(1..).map(product).flat_map(|row| self.change(0, "r", row)).collect()
    }

    fn boundary(&self, status: &str) -> Message {
        let (id, counts) = self.transaction;
        let tables = TABLES.iter().zip(counts).filter(|(_, count)| *count > 0);
        let tables = Vec::from_iter(
            tables.map(|(name, count)| json!({"data_collection": format!("shop.{name}"), "event_count": count})),
        );
        let value =
            json!({"status": status, "id": id.to_string(), "data_collections": tables, "ts_ms": clock::now_ms()});
        Message {
            topic: TRANSACTIONS.into(),
            key: json!({"id": id.to_string()}).to_string(),
            value: Some(value.to_string()),
        }
    }

    /// One transaction, between its BEGIN and its END.
    fn transact(&mut self, changes: fn(&mut Self) -> Vec<Message>) -> Vec<Message> {
        self.transaction = (self.transaction.0 + 1, [0; 2]);
        let (begin, changes) = (self.boundary("BEGIN"), changes(self));
        [begin].into_iter().chain(changes).chain([self.boundary("END")]).collect()
    }

    pub fn trade(&mut self) -> Vec<Message> {
        self.transact(Self::changes)
    }

    pub fn order(&mut self) -> Vec<Message> {
        self.transact(Self::place_order)
    }

    /// An order is placed, moves on, or is cancelled. What it takes from the stock, it gives back then.
    fn changes(&mut self) -> Vec<Message> {
        let rng = &mut rand::rng();
        let order = self.tables[1].get(&rng.random_range(0..=self.last_order)).cloned();
        match order.filter(|_| rng.random_bool(0.6)) {
            Some(order) if rng.random_bool(0.2) => {
                let [product_id, quantity] =
                    ["product_id", "quantity"].map(|name| order[name].as_i64().unwrap_or_default());
                self.change(1, "d", order).into_iter().chain(self.add_stock(product_id, quantity)).collect()
            }
            Some(mut order) => {
                order["status"] = STATUSES[1..].choose(rng).copied().into();
                self.change(1, "u", order)
            }
            None => self.place_order(),
        }
    }

    fn place_order(&mut self) -> Vec<Message> {
        let rng = &mut rand::rng();
        let (product_id, quantity) = (rng.random_range(1..=self.tables[0].len() as i64), rng.random_range(1..=3));
        self.last_order += 1;
        let order = json!({"id": self.last_order, "product_id": product_id, "quantity": quantity, "status": STATUSES[0], "placed_at": format_millis(clock::now_ms())});
        self.change(1, "c", order).into_iter().chain(self.add_stock(product_id, -quantity)).collect()
    }

    fn add_stock(&mut self, product_id: i64, quantity: i64) -> Vec<Message> {
        let mut product = self.tables[0][&product_id].clone();
        product["stock"] = product["stock"].as_i64().map(|stock| stock + quantity).into();
        self.change(0, "u", product)
    }
}
