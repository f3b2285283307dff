//! The benchmark's baseline: it only consumes one topic, decodes it and writes it as Parquet, with Frazil's own code.
//!
//! With `--parse-only` first it only consumes the topic and parses its JSON with simd-json, which owes nothing to Frazil.

use std::process::ExitCode;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema};
use clap::Parser;
use parquet::arrow::ArrowWriter;

use super::args::{Cli, Command};
use crate::change::{ChangeBatch, Column, Offsets, conform};
use crate::config::Config;
use crate::decode::{Decoder, Fault, Options};
use crate::error::{Error, Result};
use crate::source::{Chunk, Delivery, Inbox, Input, Registry};

/// Takes the flags of `frazil run`, and writes floor.parquet in the warehouse, or the number of values to parsed.txt.
pub fn floor() -> ExitCode {
    let mut given = std::env::args().skip(1).peekable();
    let only_parses = given.next_if_eq("--parse-only").is_some();
    let arguments = ["floor".to_owned(), "run".to_owned()].into_iter().chain(given);
    let Cli { command: Command::Run { job, .. }, common } = Cli::parse_from(arguments) else {
        return ExitCode::FAILURE;
    };
    let run = || {
        let mut config = Config::clone(&*common.config(&job)?);
        config.kafka.joins_group = false;
        let (config, runtime) = (Arc::new(config), tokio::runtime::Runtime::new().map_err(Error::stop)?);
        if only_parses { runtime.block_on(parse(&config)) } else { runtime.block_on(copy(&config)) }
    };
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Shows `visit` every chunk of the topics, and whether it is the last.
async fn consume(config: &Arc<Config>, mut visit: impl AsyncFnMut(Chunk, bool) -> Result<()>) -> Result<()> {
    let (source, mut inbox) = (Input::open(config, None, true).await?.source(), Inbox::new(16 << 20));
    let (ends, mut reached) = (source.view().borrow().all_ends(), Offsets::default());
    for (at, _) in ends.iter() {
        source.read(&at, None, &inbox.outbox);
    }
    while !reached.covers(&ends) {
        let chunk = match inbox.receive().await {
            Delivery::Chunk(chunk) => chunk,
            Delivery::Failed { cause, .. } => return Err(cause),
        };
        reached.set(&chunk.at, chunk.to);
        visit(chunk, reached.covers(&ends)).await?;
    }
    Ok(())
}

async fn parse(config: &Arc<Config>) -> Result<()> {
    let (mut buffers, mut text, mut values) = (simd_json::Buffers::default(), Vec::new(), 0);
    let mut spare = Some(simd_json::Tape::null());
    let visit = async |chunk: Chunk, _| {
        let mut records = chunk.records.unpack();
        while let Some(record) = records.next_record() {
            for json in record.key.into_iter().chain(record.value) {
                // It parses in place.
                json.clone_into(&mut text);
                let mut tape = spare.take().unwrap_or_else(simd_json::Tape::null).reset();
                simd_json::fill_tape(&mut text, &mut buffers, &mut tape).map_err(Error::stop)?;
                spare = Some(tape.reset());
            }
            values += usize::from(record.value.is_some());
        }
        Ok(())
    };
    consume(config, visit).await?;
    std::fs::write(config.warehouse.join("parsed.txt"), values.to_string()).map_err(Error::stop)
}

async fn copy(config: &Arc<Config>) -> Result<()> {
    let registry = config.registry.as_ref().map(Registry::new).transpose()?;
    let mut decoder = Decoder::new(Options::without_table(
        config.settings_of(&config.table_for("")),
        config.registry.as_ref().map(|own| own.framing),
    ));
    let mut output = None;
    let visit = async |chunk: Chunk, is_last: bool| {
        let mut records = chunk.records.unpack();
        while let Some(record) = records.next_record() {
            while let Some(Err(fault)) = record.value.map(|_| decoder.decode(&chunk.at, &record)) {
                let (Fault::NeedsSchema(id), Some(registry)) = (&fault, &registry) else {
                    return Err(Error::stop(format!("{fault:?}")));
                };
                decoder.learn(*id, registry.fetch(*id, &chunk.at.topic).await?.as_ref().map_err(String::as_str));
            }
        }
        if decoder.memory_size() >= 2 << 20 || is_last {
            write(&mut output, &decoder.take()?.0, config)?;
        }
        Ok(())
    };
    consume(config, visit).await?;
    output.map_or(Ok(()), |(_, writer)| Ok(writer.close().map(drop)?))
}

type Output = (Vec<Column>, ArrowWriter<std::fs::File>);

fn write(output: &mut Option<Output>, batches: &[ChangeBatch], config: &Config) -> Result<()> {
    let Some(last) = batches.last() else { return Ok(()) };
    let (columns, writer) = match output {
        Some(output) => output,
        None => {
            let field = |column: &Column| Field::new(&column.name, column.kind.arrow_type(), true);
            let fields: Vec<Field> = last.columns.iter().map(field).collect();
            let properties = crate::table::usual_properties(&fields).build();
            std::fs::create_dir_all(&config.warehouse).map_err(Error::stop)?;
            let file = std::fs::File::create(config.warehouse.join("floor.parquet")).map_err(Error::stop)?;
            let writer = ArrowWriter::try_new(file, Arc::new(Schema::new(fields)), Some(properties))?;
            output.insert((last.columns.clone(), writer))
        }
    };
    for batch in batches {
        let arrays = conform(&batch.columns, &batch.arrays, columns, batch.events.len())?;
        writer.write(&RecordBatch::try_from_iter(arrays.into_iter().map(|array| ("", array)))?)?;
    }
    Ok(())
}
