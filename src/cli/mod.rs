//! The command line: it parses arguments, loads the settings, calls the other modules and prints their results.
//!
//! It reads the settings' files and the environment, handles signals, and writes to standard output and standard error.
//! Work on tables belongs in the other modules; only the demo and the benchmark's floor do any here.
//!
//! The exit status is 0 on success, 2 for a wrong flag or setting, and 1 for any other failure, a panic included.

mod abandoned;
mod admin;
mod allocator;
mod args;
mod convert;
mod dead_letters;
mod demo;
mod drop_table;
#[cfg(feature = "floor")]
pub mod floor;
mod history;
mod output;
mod reload;
mod run;
mod scan;
mod serve;
mod settings;
mod shutdown;
#[cfg(feature = "sql")]
mod sql;
mod status;
#[cfg(feature = "sql")]
mod translate;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tracing::level_filters::LevelFilter;

use self::args::{Cli, Command, Job, JobFlags, LetterAction, LogFormat};
use crate::admin::{RebuildRequest, VerifyRequest, run_checks, verify_table};
use crate::config::{DeleteFormat, READERS, Support};
use crate::error::{Error, ErrorKind, Result};
use crate::observe;

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // A crash loses nothing, and a supervisor sees it; a dead thread would leave a table silently stalled.
    std::panic::set_hook(Box::new(|panic| {
        // A message that was put together at run time can quote a record.
        let what = panic.payload().downcast_ref::<&str>().copied().unwrap_or_default();
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let _ = writeln!(std::io::stderr(), "internal error, please report it: panicked at {place}: {what}");
        std::process::exit(1);
    }));
    let is_quiet = matches!(cli.command, Command::Demo { .. }) && cli.common.log == LevelFilter::INFO;
    let logs_json = cli.common.log_format == LogFormat::Json;
    observe::init_logging(if is_quiet { LevelFilter::WARN } else { cli.common.log }, logs_json);
    // Each spilled index keeps a few files open, and the usual soft limit is 1,024.
    let _ = rlimit::increase_nofile_limit(1 << 16);
    let outcome = crate::cpu::start_pool()
        .and_then(|()| tokio::runtime::Builder::new_multi_thread().thread_stack_size(8 << 20).enable_all().build())
        .map_err(Error::stop)
        .and_then(|runtime| {
            let outcome = runtime.block_on(execute(cli));
            // Dropping it would wait for blocked calls. `shutdown_background` detaches threads while they end, and
            // glibc can then read a freed stack (its bug 19951).
            std::mem::forget(runtime);
            outcome
        });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if logs_json {
        tracing::error!("{error}");
    } else {
        let _ = writeln!(std::io::stderr(), "error: {}", observe::safe_line(&error.to_string()));
    }
    ExitCode::from(if error.kind == ErrorKind::BadSetting { 2 } else { 1 })
}

async fn execute(Cli { command, mut common }: Cli) -> Result<()> {
    if let Command::Run { server, .. } | Command::Serve { server, .. } | Command::Demo { server, .. } = &command {
        common.listen_as(server);
    }
    let config = || common.config(&Job::default());
    match command {
        Command::Demo { serve, .. } => demo::demo(&common, serve, shutdown::on_signal()?).await,
        Command::Run { job, until_idle, .. } => run::run(common, job, until_idle).await,
        Command::Serve { brokers, .. } => serve::serve(common, brokers, shutdown::on_signal()?).await,
        Command::Check { job } => {
            run_checks(common.config(&job)?, job.flags.from_file.as_deref(), admin::printed_findings()).await
        }
        Command::Status { json, watch, max_staleness, job } => {
            status::status(common.config(&job)?, json, watch, max_staleness).await
        }
        Command::Convert { job } => convert::convert(&common, &job),
        Command::Scan(options) => scan::scan(&*config()?, &options).await,
        #[cfg(feature = "sql")]
        Command::Sql(options) => {
            let config = config()?;
            allocator::fit_to(config.memory_limit);
            sql::sql(config, options).await
        }
        Command::History { table, json } => history::history(&*config()?, &table, json).await,
        Command::Changes { table, since, until, format } => {
            history::changes(&*config()?, &table, &since, until.as_deref(), format).await
        }
        Command::Maintain { table, shard, dry_run } => {
            admin::maintain(&*config()?, table.as_deref(), shard, dry_run).await
        }
        Command::Publish { table, to } => admin::publish(config()?, &table, &to).await,
        #[cfg(feature = "sql")]
        Command::Translate(options) => translate::translate(config()?, options).await,
        Command::Verify { table, against_kafka, shard, snapshot, flags } => {
            let (config, dump, shutdown) =
                (common.config_with(None, &flags)?, flags.from_file.as_deref(), shutdown::on_signal()?);
            let request = VerifyRequest { table: &table, against_kafka, dump, shard, snapshot, shutdown };
            let verified =
                request.shutdown.run_until_cancelled(verify_table(&config, &request, admin::printed_findings()));
            verified.await.unwrap_or_else(|| Err(Error::stop("interrupted")))
        }
        Command::Rebuild { table, accept_loss, shard, finish, flags } => {
            let (config, dump) = (common.config_with(None, &flags)?, flags.from_file.as_deref());
            let request = RebuildRequest { table: &table, dump, accept_loss, shutdown: shutdown::on_signal()? };
            match shard {
                Some(shard) => admin::rebuild_shard(&config, &request, shard).await,
                None => admin::rebuild(&config, &request, finish).await,
            }
        }
        Command::DeadLetters { action: LetterAction::List { table, json } } => {
            dead_letters::list(&*config()?, table.as_deref(), json).await
        }
        Command::DeadLetters { action: LetterAction::Replay { table, flags } } => {
            let config = common.config_with(None, &flags)?;
            dead_letters::replay(&config, table.as_deref(), flags.from_file.as_deref(), shutdown::on_signal()?).await
        }
        Command::Resnapshot { table, delete_missing, .. } => {
            admin::resnapshot(&*config()?, &table, delete_missing).await
        }
        Command::Purge { table, dry_run } => admin::purge(&*config()?, &table, dry_run).await,
        Command::Erase { table, filter, dry_run, brokers } => {
            admin::erase(&*common.config_with(None, &JobFlags::of_brokers(brokers))?, &table, &filter, dry_run).await
        }
        Command::Claim { table } => admin::claim(&*config()?, &table).await,
        Command::Drop { table, yes } => drop_table::drop_table(config()?, &table, yes).await,
        Command::Readers => readers(),
        Command::Completions { shell } => {
            let mut script: Vec<u8> = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "frazil", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())
        }
    }
}

fn readers() -> Result<()> {
    let formats = [DeleteFormat::Vector, DeleteFormat::Position, DeleteFormat::Equality, DeleteFormat::Rewrite];
    let cell = |support: Support| format!("{support:?}").to_lowercase();
    let header: Vec<String> =
        ["reader".to_owned()].into_iter().chain(formats.map(|format| format.to_string())).collect();
    output::print_table(
        &header,
        READERS.map(|reader| {
            [reader.name.to_owned()].into_iter().chain(formats.map(|format| cell(reader.support(format)))).collect()
        }),
    )?;
    output::print("\n`readers` picks the first of vector, position and rewrite for which each of them says yes.")
}
