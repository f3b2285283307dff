//! The command line's flags and commands.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::output::Format;
use crate::change::Shard;
use crate::config::PublishFormat;

const EXAMPLES: &str = "\
Examples:
  frazil demo
  frazil run --brokers localhost:9092 --topics-regex 'shop\\..*'
  frazil run shop.toml --set commit.interval=5s
  frazil run connector.json --worker worker.properties
  frazil run --from-file dump.jsonl --deletes vector
  frazil serve --brokers localhost:9092
  frazil status --watch
  frazil scan shop_public.orders --format csv

Exit status: 0 done, 1 failed, 2 bad usage or configuration.";

const RUN_EXAMPLES: &str = "\
Examples:
  frazil run --brokers localhost:9092 --topics-regex 'shop\\..*'
  frazil run shop.toml --listen 0.0.0.0:8083 --log-format json
  frazil run shop.toml --until-idle

The status page is at http://127.0.0.1:8083, or on the port that the log names.";

const SERVE_EXAMPLES: &str = "\
Examples:
  frazil serve --brokers localhost:9092
  frazil serve --worker connect-distributed.properties
  frazil serve --config worker.toml --listen 0.0.0.0:8083 --set 'api.token=${env:API_TOKEN}'
  curl --json @connector.json http://127.0.0.1:8083/connectors";

#[cfg(feature = "sql")]
const SQL_EXAMPLES: &str = "\
Examples:
  frazil sql \"SELECT count(*) FROM shop_public.orders FOR TIMESTAMP AS OF '2h ago'\"
  frazil sql \"SELECT * FROM delta_scan('s3://lake/visits')\" --format parquet > visits.parquet
  frazil sql --file report.sql --format csv";

const COMPLETION_EXAMPLES: &str = "\
Examples:
  frazil completions bash > ~/.local/share/bash-completion/completions/frazil
  frazil completions zsh > ~/.zfunc/_frazil
  frazil completions fish > ~/.config/fish/completions/frazil.fish";

/// Keeps Apache Iceberg tables equal to the source tables of Debezium topics, exactly once.
#[derive(Parser)]
#[command(name = "frazil", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Common {
    /// Settings, in TOML, or a Kafka Connect connector's .json or .properties
    #[arg(long, global = true, value_name = "FILE", env = "FRAZIL_CONFIG")]
    pub config: Option<PathBuf>,
    /// A Kafka Connect worker's properties, for a connector's brokers, converters and providers
    #[arg(long, global = true, value_name = "FILE", env = "FRAZIL_WORKER")]
    pub worker: Option<PathBuf>,
    /// With no catalog configured, the directory of the tables and their SQLite catalog [default: ./warehouse]
    #[arg(long, global = true, value_name = "DIR", env = "FRAZIL_WAREHOUSE")]
    pub warehouse: Option<String>,
    /// Local caches, safe to delete [default: .state in the warehouse directory]
    #[arg(long, global = true, value_name = "DIR", env = "FRAZIL_STATE_DIR")]
    pub state_dir: Option<String>,
    /// Any setting, by its TOML path
    #[arg(long, global = true, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The least that is logged: error, warn, info or debug
    #[arg(long, global = true, value_name = "LEVEL", env = "FRAZIL_LOG", default_value = "info")]
    pub log: tracing::level_filters::LevelFilter,
    /// The form of the log's lines
    #[arg(long, global = true, value_enum, ignore_case = true, env = "FRAZIL_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct Server {
    /// The address of the API, the metrics and the status page, or off [default: 127.0.0.1:8083]
    #[arg(long, value_name = "ADDRESS", env = "FRAZIL_LISTEN")]
    pub listen: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the whole pipeline on a built-in broker and a sample shop
    Demo {
        /// Serve the status page, and stay until Ctrl-C
        #[arg(long)]
        serve: bool,
        #[command(flatten)]
        server: Server,
    },
    /// Keep the tables equal to their topics
    #[command(after_help = RUN_EXAMPLES)]
    Run {
        #[command(flatten)]
        job: Job,
        /// Exit once all that the topics held at the start is in the tables
        #[arg(long)]
        until_idle: bool,
        #[command(flatten)]
        server: Server,
    },
    /// Run the connectors that Kafka Connect's REST API is given, and the one in its own settings
    #[command(after_help = SERVE_EXAMPLES)]
    Serve {
        /// Kafka or Redpanda brokers
        #[arg(long, value_name = "HOST:PORT,…", env = "FRAZIL_BROKERS")]
        brokers: Option<String>,
        #[command(flatten)]
        server: Server,
    },
    /// Try the brokers, registry, catalog and storage, and show what a run would make
    Check {
        #[command(flatten)]
        job: Job,
    },
    /// Print the TOML settings that equal a Kafka Connect connector's
    Convert {
        #[command(flatten)]
        job: Job,
    },
    /// Show each table's offsets, lag, staleness, files and state
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print it again every two seconds, with the trends of lag and rate
        #[arg(long)]
        watch: bool,
        /// Exit with 1 unless every table is known to be at most this far behind its source
        #[arg(long, value_name = "DURATION", conflicts_with = "watch", value_parser = crate::config::parse_duration)]
        max_staleness: Option<std::time::Duration>,
        #[command(flatten)]
        job: Job,
    },
    /// Print a table's rows
    Scan(Scan),
    /// Query Iceberg, Delta Lake and Hudi tables
    #[cfg(feature = "sql")]
    #[command(after_help = SQL_EXAMPLES)]
    Sql(Sql),
    /// List a table's snapshots, with their offsets and row counts
    History {
        /// The table, as namespace.table
        table: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the changes between two snapshots or times, from the changelog
    Changes {
        /// The table, as namespace.table
        table: String,
        /// A snapshot id, or a time such as 2026-01-31T12:00:00Z or "2h ago"
        #[arg(long, value_name = "SNAPSHOT|TIME")]
        since: String,
        /// [default: the current snapshot]
        #[arg(long, value_name = "SNAPSHOT|TIME")]
        until: Option<String>,
        #[arg(long, value_enum, ignore_case = true, default_value = "table")]
        format: Format,
    },
    /// Compact, trim, expire and remove orphans now; safe beside a running sink
    Maintain {
        /// The table, as namespace.table [default: all of Frazil's]
        table: Option<String>,
        /// Do part I of N, counted from 0, of the compaction. Part 0 also does the other maintenance
        #[arg(long, value_name = "I/N", default_value = "0/1")]
        shard: Shard,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
    },
    /// Make any Iceberg table readable as Delta Lake or Hudi too, as it is now
    Publish {
        /// The table, as namespace.table
        table: String,
        /// delta, hudi, or both
        #[arg(long, required = true, value_name = "FORMAT,…", value_delimiter = ',', value_parser = PublishFormat::parse)]
        to: Vec<PublishFormat>,
    },
    /// Make a Delta Lake or Hudi table an Iceberg table too, without copying its data
    #[cfg(feature = "sql")]
    Translate(Translate),
    /// Check a table's files, offsets and keys, and its rows against its changelog
    Verify {
        /// The table, as namespace.table
        table: String,
        /// Also fold the topic again, and compare the table with that
        #[arg(long)]
        against_kafka: bool,
        /// Check part I of N, counted from 0, of the keys. Part 0 also checks the files and offsets
        #[arg(long, value_name = "I/N", default_value = "0/1")]
        shard: Shard,
        /// Check this snapshot in place of the newest, so that all shards check the same
        #[arg(long, value_name = "ID")]
        snapshot: Option<i64>,
        #[command(flatten)]
        flags: JobFlags,
    },
    /// Fold a table again from Kafka's earliest offset; readers see the old rows until it is done
    Rebuild {
        /// The table, as namespace.table
        table: String,
        /// Go ahead although the topic holds no complete snapshot, and lose the rows that it lacks
        #[arg(long)]
        accept_loss: bool,
        /// Write part I of N, counted from 0, of the rows, and commit none. It creates a table that is missing
        #[arg(long, value_name = "I/N")]
        shard: Option<Shard>,
        /// Commit the rows of all shards
        #[arg(long, conflicts_with_all = ["shard", "accept_loss"])]
        finish: bool,
        #[command(flatten)]
        flags: JobFlags,
    },
    /// List the bad records that were set aside, or bring them back
    DeadLetters {
        #[command(subcommand)]
        action: LetterAction,
    },
    /// Say what becomes of the rows that a new snapshot of the source lacks, for a table that waits for that
    #[command(group = clap::ArgGroup::new("answer").required(true))]
    Resnapshot {
        /// The table, as namespace.table
        table: String,
        /// Delete them: the snapshot was whole, so they are gone at the source
        #[arg(long, group = "answer")]
        delete_missing: bool,
        /// Keep them: the snapshot was filtered
        #[arg(long, group = "answer")]
        keep_missing: bool,
    },
    /// Remove the stored values of a table's excluded columns, with all its older snapshots
    Purge {
        /// The table, as namespace.table
        table: String,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove rows from storage, with their earlier versions and the table's older snapshots; safe beside a running sink
    Erase {
        /// The table, as namespace.table
        table: String,
        /// Which rows, as a SQL expression such as "id = 42"
        #[arg(long = "where", value_name = "EXPRESSION", allow_hyphen_values = true)]
        filter: String,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
        /// Kafka or Redpanda brokers, so that records which the sink has not read yet are covered too
        #[arg(long, value_name = "HOST:PORT,…", env = "FRAZIL_BROKERS")]
        brokers: Option<String>,
    },
    /// Make this catalog the owner of a table's files, after it was moved or restored; any other is refused from then on
    Claim {
        /// The table, as namespace.table
        table: String,
    },
    /// Remove a table with its files, its changelog and its state, after asking
    Drop {
        /// The table, as namespace.table
        table: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Show which engine reads which delete format
    Readers,
    /// Print a shell's completion script
    #[command(after_help = COMPLETION_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum LetterAction {
    /// Show the dead letters by topic and cause
    List {
        /// The table, as namespace.table [default: all]
        table: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Apply their records under today's settings, never over a newer change
    Replay {
        /// The table, as namespace.table [default: all that have dead letters]
        table: Option<String>,
        #[command(flatten)]
        flags: JobFlags,
    },
}

#[derive(Args)]
pub struct Scan {
    /// The table, as namespace.table
    pub table: String,
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    pub format: Format,
    /// The table as of this snapshot
    #[arg(long, value_name = "ID", conflicts_with = "as_of")]
    pub snapshot: Option<i64>,
    /// The table as of this time, such as 2026-01-31T12:00:00Z or "2h ago"
    #[arg(long, value_name = "TIME")]
    pub as_of: Option<String>,
    /// Only these columns
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// At most this many rows
    #[arg(long, value_name = "ROWS")]
    pub limit: Option<usize>,
}

#[cfg(feature = "sql")]
#[derive(Args)]
pub struct Translate {
    /// The directory of the Delta Lake or Hudi table
    pub location: String,
    /// The Iceberg table, as namespace.table
    pub table: String,
    /// delta or hudi, for a directory that has both
    #[arg(long, value_name = "FORMAT", value_parser = PublishFormat::parse)]
    pub from: Option<PublishFormat>,
    /// Keep applying new versions
    #[arg(long)]
    pub watch: bool,
    /// How often --watch looks for them
    #[arg(long, value_name = "DURATION", default_value = "10s", requires = "watch", value_parser = crate::config::parse_duration)]
    pub interval: std::time::Duration,
}

#[cfg(feature = "sql")]
#[derive(Args)]
pub struct Sql {
    /// One statement, or several with semicolons between them [default: standard input, or a prompt]
    #[arg(value_name = "SQL")]
    pub statement: Option<String>,
    /// Read the statements from this file
    #[arg(long, short, value_name = "FILE", conflicts_with = "statement")]
    pub file: Option<PathBuf>,
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    pub format: SqlFormat,
}

#[cfg(feature = "sql")]
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum SqlFormat {
    Table,
    Jsonl,
    Csv,
    Parquet,
}

/// Where the records come from, and how they are written.
#[derive(Args, Default)]
pub struct Job {
    /// Settings, in TOML, or a Kafka Connect connector's .json or .properties
    #[arg(value_name = "CONFIG")]
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub flags: JobFlags,
}

#[derive(Args, Default)]
pub struct JobFlags {
    /// Kafka or Redpanda brokers
    #[arg(long, value_name = "HOST:PORT,…", env = "FRAZIL_BROKERS")]
    pub brokers: Option<String>,
    /// Topics, by name
    #[arg(long, value_name = "A,B", env = "FRAZIL_TOPICS")]
    pub topics: Option<String>,
    /// Topics whose whole name matches
    #[arg(long, value_name = "PATTERN", env = "FRAZIL_TOPICS_REGEX")]
    pub topics_regex: Option<String>,
    /// The schema registry, for Avro, Protobuf and JSON Schema
    #[arg(long, value_name = "URL", env = "FRAZIL_SCHEMA_REGISTRY", hide_env_values = true)]
    pub schema_registry: Option<String>,
    /// The delete format of tables that name none: position, vector, equality or rewrite
    #[arg(long, value_name = "FORMAT", env = "FRAZIL_DELETES")]
    pub deletes: Option<String>,
    /// Read a `kcat -J` dump in place of Kafka; - is standard input
    #[arg(long, value_name = "FILE")]
    pub from_file: Option<PathBuf>,
}

impl JobFlags {
    pub fn of_brokers(brokers: Option<String>) -> Self {
        Self { brokers, ..Self::default() }
    }
}
