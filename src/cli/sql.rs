//! `frazil sql`: takes statements from its argument, a file, standard input or a prompt, and prints their rows.

use std::io::{IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tokio::runtime::{Builder, Runtime};

use super::args::{Sql, SqlFormat};
use super::output::{Format, RowPrinter, print};
use crate::change::render;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::observe::safe_line;
use crate::sql::{Answer, MAX_TEXT_BYTES, Session, is_finished, statements};

/// Plans are walked by recursion. Only the pages that a query touches take memory.
const STACK_BYTES: usize = 256 << 20;
const ROW_GROUP_BYTES: usize = 32 << 20;

async fn write_parquet(mut answer: Answer) -> Result<()> {
    let properties = WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default())).build();
    let schema = answer.schema();
    let mut writer = ArrowWriter::try_new(std::io::stdout(), schema.clone(), Some(properties))?;
    while let Some(arrays) = answer.next().await? {
        writer.write(&RecordBatch::try_new(schema.clone(), arrays)?)?;
        if writer.memory_size() >= ROW_GROUP_BYTES {
            writer.flush()?;
        }
    }
    writer.into_inner()?.flush().map_err(|error| Error::stop(format!("cannot write the output: {error}")))
}

/// A plan has several lines, which a table's cell would cut short.
async fn print_plans(mut answer: Answer) -> Result<()> {
    while let Some(arrays) = answer.next().await? {
        for row in 0..arrays[0].len() {
            let cells =
                arrays.iter().zip(&answer.columns).filter_map(|(own, column)| render::text(own, &column.kind, row));
            for line in cells.collect::<Vec<_>>().join(":\n").lines() {
                print(safe_line(line))?;
            }
        }
    }
    Ok(())
}

async fn print_rows(mut answer: Answer, format: Format) -> Result<()> {
    let mut printer = RowPrinter::new(format, answer.columns.clone())?;
    while let Some(arrays) = answer.next().await? {
        printer.rows(&arrays)?;
    }
    printer.finish()
}

async fn run_all(session: Arc<Session>, text: String, format: SqlFormat) -> Result<()> {
    let all = statements(&text)?;
    if format == SqlFormat::Parquet && all.len() != 1 {
        return Err(Error::bad_setting("--format parquet takes one statement"));
    }
    for statement in all {
        let answer = session.run(statement).await?;
        let is_plan = answer.columns.iter().map(|column| column.name.as_str()).eq(["plan_type", "plan"]);
        match format {
            SqlFormat::Parquet => write_parquet(answer).await?,
            SqlFormat::Table if is_plan => print_plans(answer).await?,
            SqlFormat::Table => print_rows(answer, Format::Table).await?,
            SqlFormat::Jsonl => print_rows(answer, Format::Jsonl).await?,
            SqlFormat::Csv => print_rows(answer, Format::Csv).await?,
        }
    }
    Ok(())
}

struct Shell {
    runtime: Runtime,
    session: Arc<Session>,
    format: SqlFormat,
}

impl Shell {
    /// Ctrl-C ends the statements, and their spill files go with them.
    fn run(&self, text: String) -> Result<()> {
        self.runtime.block_on(async {
            let mut work = tokio::spawn(run_all(self.session.clone(), text, self.format));
            tokio::select! {
                done = &mut work => return done?,
                _ = tokio::signal::ctrl_c() => work.abort(),
            }
            // It may be stuck in a write to a full pipe.
            let _ = tokio::time::timeout(std::time::Duration::from_secs(1), work).await;
            Err(Error::stop("interrupted"))
        })
    }

    fn prompt(&self) -> Result<()> {
        let (mut editor, history, mut text) =
            (DefaultEditor::new().map_err(Error::stop)?, history_file(), String::new());
        // The prompt works without its history too.
        let _ = history.as_ref().map(|path| editor.load_history(path));
        print("End a statement with a semicolon. Ctrl-C ends a query, and Ctrl-D the prompt.")?;
        loop {
            match editor.readline(if text.is_empty() { "frazil> " } else { "   ...> " }) {
                Ok(line) if text.is_empty() && ["exit", "quit", "\\q"].contains(&line.trim().trim_end_matches(';')) => {
                    return Ok(());
                }
                Ok(line) => text += &(line + "\n"),
                Err(ReadlineError::Interrupted) => text.clear(),
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(Error::stop(error)),
            }
            if is_finished(&text) {
                let _ = editor.add_history_entry(text.trim());
                let _ = history.as_ref().map(|path| editor.append_history(path));
                if let Err(error) = self.run(std::mem::take(&mut text)) {
                    let _ = writeln!(std::io::stderr(), "error: {}", safe_line(&error.to_string()));
                }
            }
        }
    }
}

/// It is the user's, and so not in the state directory, which workers share.
fn history_file() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".frazil_history"))
}

fn read_text(path: &Path) -> Result<String> {
    let unreadable = |error| Error::bad_setting(format!("cannot read {}: {error}", path.display()));
    let input: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(std::io::stdin()),
        false => Box::new(std::fs::File::open(path).map_err(unreadable)?),
    };
    let mut bytes = Vec::new();
    // UTF-16 takes twice the room, and what is still too long is refused later.
    input.take(2 * MAX_TEXT_BYTES as u64 + 4).read_to_end(&mut bytes).map_err(unreadable)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (.., true) => Err(Error::bad_setting(format!("{} is not text in UTF-8", path.display()))),
    }
}

fn run(config: Arc<Config>, Sql { statement, file, format }: Sql) -> Result<()> {
    if format == SqlFormat::Parquet && std::io::stdout().is_terminal() {
        return Err(Error::bad_setting("--format parquet writes a file; add > result.parquet"));
    }
    let text = match (statement.filter(|own| own != "-"), file) {
        (Some(text), _) => Some(text),
        (None, None) if std::io::stdin().is_terminal() && format != SqlFormat::Parquet => None,
        (None, file) => Some(read_text(&file.unwrap_or("-".into()))?),
    };
    let runtime =
        Builder::new_multi_thread().thread_stack_size(STACK_BYTES).enable_all().build().map_err(Error::stop)?;
    let shell = Shell { runtime, session: Arc::new(Session::new(config)?), format };
    let outcome = text.map_or_else(|| shell.prompt(), |text| shell.run(text));
    shell.runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    outcome
}

pub async fn sql(config: Arc<Config>, options: Sql) -> Result<()> {
    tokio::task::spawn_blocking(move || run(config, options)).await?
}
