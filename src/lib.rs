//! Frazil reads Debezium topics from Kafka and keeps Apache Iceberg tables equal to the source tables, exactly once.
//!
//! The product is the `frazil` command, and this library exposes only its entry point.
//! docs/design.md describes the modules.

#![deny(unsafe_code)]

mod admin;
mod api;
mod catalog;
mod change;
mod changelog;
mod cli;
mod clock;
mod config;
mod connect;
mod coordinator;
mod cpu;
mod dead_letters;
mod decode;
mod error;
#[cfg(feature = "sql")]
mod formats;
mod http;
mod key_store;
mod maintain;
mod materialize;
mod observe;
mod pipeline;
mod publish;
mod query;
mod retry;
mod safeguard;
mod source;
#[cfg(feature = "sql")]
mod sql;
mod state_dir;
mod storage;
mod stored_state;
mod table;
mod transactions;
mod transform;
#[cfg(feature = "sql")]
mod translate;

#[cfg(feature = "floor")]
#[doc(hidden)]
pub use cli::floor::floor;
pub use cli::main;
