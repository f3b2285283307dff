//! The catalog in SQLite or PostgreSQL, in the tables that Iceberg's JdbcCatalog and PyIceberg use.

mod jdbc;
mod mirror;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use iceberg::{TableRequirement, TableUpdate};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::any::{AnyPoolOptions, AnyRow};
use sqlx::{AnyPool, Executor, Row};

use super::interface::{Access, Catalog, JointResponse, Loaded, NewTable, Outcome, Response, TableCommit};
use super::metadata_file::{self, Staged, table_location};
use crate::config::{self, Config, TableName};
use crate::error::{Error, ErrorKind, Result};
use crate::storage::{AnyStore, CONCURRENT_FILES, RecentFiles, Store, directory_uri, is_under};

/// Longer than the wait for a connection, which it includes.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(50);
const LOCK_HINT: &str = "look for a lock on iceberg_tables";

const LAYOUT: [&str; 2] = [
    "CREATE TABLE IF NOT EXISTS iceberg_tables (catalog_name VARCHAR(255) NOT NULL, table_namespace VARCHAR(255) NOT NULL, \
     table_name VARCHAR(255) NOT NULL, metadata_location VARCHAR(1000), previous_metadata_location VARCHAR(1000), iceberg_type VARCHAR(5), \
     PRIMARY KEY (catalog_name, table_namespace, table_name))",
    "CREATE TABLE IF NOT EXISTS iceberg_namespace_properties (catalog_name VARCHAR(255) NOT NULL, namespace VARCHAR(255) NOT NULL, \
     property_key VARCHAR(255) NOT NULL, property_value VARCHAR(1000), PRIMARY KEY (catalog_name, namespace, property_key))",
];

const SWAP: &str = "UPDATE iceberg_tables SET metadata_location = $4, previous_metadata_location = $5 \
     WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3 AND metadata_location = $5";

pub struct SqlCatalog {
    /// None for a catalog that was never set up, which reads as empty.
    pool: Option<AnyPool>,
    /// The older layout has no `iceberg_type`, and no views.
    has_types: bool,
    identity: String,
    name: String,
    warehouse: String,
    store: Arc<dyn Store>,
}

fn failure(error: sqlx::Error) -> Error {
    // Statements that wait for a lock hold all connections. The pool says the same of a server that is down.
    if matches!(error, sqlx::Error::PoolTimedOut) {
        return Error::outage(format!("the SQL catalog has not answered in time; if its server is up, {LOCK_HINT}"));
    }
    let code = error.as_database_error().and_then(|error| error.code()).unwrap_or_default();
    let kind = match (&error, &*code) {
        (sqlx::Error::Configuration(_), _) | (_, "3D000") => ErrorKind::BadSetting,
        // PostgreSQL's codes for credentials and privileges; SQLite's for a file that is read-only or cannot be opened.
        (sqlx::Error::Tls(_), _) | (_, "28000" | "28P01" | "42501" | "8" | "14") => ErrorKind::Denied,
        // Too long a value in PostgreSQL; a file that is corrupt, or no database, in SQLite.
        (_, "22001" | "11" | "26") => ErrorKind::Stop,
        _ => ErrorKind::Outage,
    };
    Error::new(kind, format!("the SQL catalog: {error}"))
}

/// A statement that is given up keeps its connection until it ends, so a lock cannot use up the server's. It may still land.
async fn answer_to<T>(request: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let seconds = ANSWER_TIMEOUT.as_secs();
    let silence = |_| Error::outage(format!("the SQL catalog has not answered in {seconds} seconds; {LOCK_HINT}"));
    tokio::time::timeout(ANSWER_TIMEOUT, request).await.map_err(silence)?.map_err(failure)
}

/// What a URL leaves out, the driver takes from PostgreSQL's variables and `.pgpass`, and sends to the server.
fn withhold_environment(url: &mut url::Url, access: &config::Access) -> Result<()> {
    for (name, value) in url.query_pairs() {
        if (name.starts_with("ssl") && !name.ends_with("mode")) || (name == "host" && value.starts_with('/')) {
            access.check_path(std::path::Path::new(&*value)).map_err(Error::bad_setting)?;
        }
    }
    let given: Vec<String> = url.query_pairs().map(|(name, _)| name.into_owned()).collect();
    let has = |name: &str| given.iter().any(|known| known == name);
    let variables = [
        ("PGUSER", has("user") || !url.username().is_empty()),
        ("PGDATABASE", has("dbname") || !url.path().trim_start_matches('/').is_empty()),
        ("PGAPPNAME", has("application_name")),
        ("PGSSLCERT", has("sslcert")),
        ("PGSSLKEY", has("sslkey")),
        ("PGOPTIONS", false),
    ];
    for (variable, is_overridden) in variables {
        if !is_overridden && std::env::var_os(variable).is_some() {
            access
                .check_variable(variable)
                .map_err(|problem| Error::bad_setting(format!("the SQL catalog: {problem}")))?;
        }
    }
    if url.password().is_none() && !has("password") {
        url.query_pairs_mut().append_pair("password", "");
    }
    Ok(())
}

fn database_url(config: &Config, access: Access) -> Result<Option<String>> {
    let uri = config.catalog.uri.as_deref().map(|uri| uri.trim_start_matches("jdbc:"));
    let file = match uri.map(|uri| (uri, uri.split_once(':'))) {
        None => config.warehouse.join("catalog.db"),
        Some((_, Some(("sqlite", path)))) => path.strip_prefix("//").unwrap_or(path).into(),
        Some((uri, Some(("postgres" | "postgresql", _)))) => {
            let url = url::Url::parse(uri).map_err(|error| error.to_string());
            let url = url.and_then(|url| jdbc::with_native_parameters(url, &config.catalog.properties));
            let mut url = url.map_err(|problem| Error::bad_setting(format!("setting `catalog.uri`: {problem}")))?;
            if matches!(config.catalog.access, config::Access::Only { .. }) {
                withhold_environment(&mut url, &config.catalog.access)?;
            }
            return Ok(Some(url.into()));
        }
        Some(_) => {
            return Err(Error::bad_setting(
                "setting `catalog.uri`: a SQL catalog's starts with sqlite: or postgres://",
            ));
        }
    };
    if access == Access::Existing && !file.exists() {
        return Ok(None);
    }
    if let Some(directory) = file.parent() {
        std::fs::create_dir_all(directory).map_err(|error| {
            Error::bad_setting(format!("cannot create the directory {}: {error}", directory.display()))
        })?;
    }
    Ok(Some(format!("sqlite:{}?mode=rwc", utf8_percent_encode(&file.to_string_lossy(), NON_ALPHANUMERIC))))
}

async fn has_column(pool: &AnyPool, column: &str) -> Result<bool> {
    let statement = format!("SELECT {column} FROM iceberg_tables WHERE 1 = 0");
    answer_to(async {
        let Err(error) = pool.execute(statement.as_str()).await else { return Ok(true) };
        // No such table or column, in SQLite's and in PostgreSQL's words.
        let code = error.as_database_error().and_then(|error| error.code());
        let is_missing = code.is_some_and(|code| ["1", "42P01", "42703"].contains(&&*code));
        if is_missing { Ok(false) } else { Err(error) }
    })
    .await
}

async fn identity(pool: &AnyPool, config: &Config, url: &str) -> Result<String> {
    if !url.starts_with("sqlite") {
        return Ok(super::identity::of_address(&config.catalog, url, jdbc::current_schema(&config.catalog).as_deref()));
    }
    let row = pool.fetch_one("SELECT file FROM pragma_database_list").await;
    let file: String = row.and_then(|row| row.try_get(0)).map_err(failure)?;
    Ok(config.catalog.known_as.clone().or_else(|| sqlite_identity(file.as_ref())).unwrap_or(file))
}

impl SqlCatalog {
    pub async fn connect(config: &Config, access: Access) -> Result<Self> {
        let url = database_url(config, access)?;
        let mut catalog = Self {
            pool: None,
            has_types: true,
            identity: String::new(),
            name: config.catalog.name.clone(),
            warehouse: directory_uri(
                config.catalog.warehouse.as_deref().unwrap_or(&config.warehouse.to_string_lossy()),
            ),
            store: Arc::new(AnyStore::new(
                config.catalog.properties.clone(),
                None,
                &config.catalog.access,
                RecentFiles::new(config.catalog.recent_bytes),
            )),
        };
        let Some(url) = url else { return Ok(catalog) };
        sqlx::any::install_default_drivers();
        // A pool hides why it cannot connect behind its own timeout.
        drop(answer_to(<sqlx::AnyConnection as sqlx::Connection>::connect(&url)).await?);
        let connections = if url.starts_with("sqlite") { 1 } else { 4 };
        let pool = AnyPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(Duration::from_secs(30))
            .connect(&url)
            .await
            .map_err(failure)?;
        if !has_column(&pool, "table_name").await? {
            if let Some(schema) = jdbc::current_schema(&config.catalog) {
                catalog.check_not_in_public(&pool, &schema).await?;
            }
            if access == Access::Existing {
                return Ok(catalog);
            }
            // `iceberg_tables` is created last, so that another process which finds it also finds the rest.
            for statement in LAYOUT.iter().rev() {
                answer_to(pool.execute(*statement)).await?;
            }
        }
        catalog.identity = identity(&pool, config, &url).await?;
        catalog.has_types = has_column(&pool, "iceberg_type").await?;
        catalog.pool = Some(pool);
        Ok(catalog)
    }

    /// A second, empty catalog would have every table made anew, beside the files of the first.
    async fn check_not_in_public(&self, pool: &AnyPool, schema: &str) -> Result<()> {
        let statement = "SELECT metadata_location FROM public.iceberg_tables WHERE catalog_name = $1";
        let rows = self.query(statement, &[]).fetch_all(pool).await.unwrap_or_default();
        if rows.iter().filter_map(|row| row.try_get::<String, _>(0).ok()).any(|uri| is_under(&uri, &self.warehouse)) {
            return Err(Error::bad_setting(format!(
                "setting `catalog.uri`: currentSchema names {schema}, which has no catalog, while the schema public has \
                 this warehouse's tables; remove currentSchema"
            )));
        }
        Ok(())
    }

    fn query<'a>(
        &'a self,
        statement: &'a str,
        values: &[&'a str],
    ) -> sqlx::query::Query<'a, sqlx::Any, sqlx::any::AnyArguments<'a>> {
        values.iter().fold(sqlx::query(statement).bind(&self.name), |query, value| query.bind(*value))
    }

    async fn select(&self, columns: &str, condition: &str, values: &[&str]) -> Result<Vec<AnyRow>> {
        let Some(pool) = &self.pool else { return Ok(Vec::new()) };
        let tables_only = if self.has_types { "AND (iceberg_type IS NULL OR iceberg_type = 'TABLE')" } else { "" };
        let statement =
            format!("SELECT {columns} FROM iceberg_tables WHERE catalog_name = $1 {condition} {tables_only}");
        answer_to(self.query(&statement, values).fetch_all(pool)).await
    }

    async fn add_namespace(&self, name: &TableName) -> Result<()> {
        let insert =
            "INSERT INTO iceberg_namespace_properties VALUES ($1, $2, 'exists', 'true') ON CONFLICT DO NOTHING";
        self.change_one_row(insert, &[&name.namespace]).await?.landed().map(drop)
    }

    async fn add_table(&self, name: &TableName, location: &str) -> Result<Outcome<()>> {
        let (column, value) = if self.has_types { (", iceberg_type", ", 'TABLE'") } else { ("", "") };
        let insert = format!(
            "INSERT INTO iceberg_tables (catalog_name, table_namespace, table_name, metadata_location{column}) VALUES ($1, $2, $3, $4{value}) ON CONFLICT DO NOTHING"
        );
        self.change_one_row(&insert, &[&name.namespace, &name.table, location]).await
    }

    async fn swap_pointer(&self, name: &TableName, from: &str, to: &str) -> Result<Outcome<()>> {
        self.change_one_row(SWAP, &[&name.namespace, &name.table, to, from]).await
    }

    /// In one database transaction. Each is a name with its old and its new location.
    async fn swap_pointers(&self, mut swaps: Vec<(&TableName, &str, &str)>) -> Result<Outcome<()>> {
        let pool = self.pool.as_ref().ok_or_else(|| Error::stop("the SQL catalog does not exist"))?;
        // Two transactions that lock rows in the same order cannot deadlock.
        swaps.sort_unstable();
        let swap_all = async {
            let mut transaction = pool.begin().await?;
            for (name, from, to) in swaps {
                let query = self.query(SWAP, &[&name.namespace, &name.table, to, from]);
                if query.execute(&mut *transaction).await?.rows_affected() != 1 {
                    return transaction.rollback().await.map(|()| Outcome::Conflict);
                }
            }
            transaction.commit().await.map(Outcome::Committed)
        };
        match answer_to(swap_all).await {
            Err(error) if error.kind == ErrorKind::Outage => Ok(Outcome::Unknown(error)),
            outcome => outcome,
        }
    }

    async fn change_one_row(&self, statement: &str, values: &[&str]) -> Result<Outcome<()>> {
        let pool = self.pool.as_ref().ok_or_else(|| Error::stop("the SQL catalog does not exist"))?;
        match answer_to(self.query(statement, values).execute(pool)).await {
            Ok(done) if done.rows_affected() == 1 => Ok(Outcome::Committed(())),
            Ok(_) => Ok(Outcome::Conflict),
            Err(error) if error.kind == ErrorKind::Outage => Ok(Outcome::Unknown(error)),
            Err(error) => Err(error),
        }
    }
}

#[async_trait]
impl Catalog for SqlCatalog {
    fn identity(&self) -> String {
        self.identity.clone()
    }

    async fn load(&self, name: &TableName, known: Option<&Loaded>) -> Result<Option<Loaded>> {
        let rows = self
            .select(
                "metadata_location",
                "AND table_namespace = $2 AND table_name = $3",
                &[&name.namespace, &name.table],
            )
            .await?;
        let Some(row) = rows.first() else { return Ok(None) };
        metadata_file::read(&self.store, row.try_get(0).map_err(failure)?, known).await.map(Some)
    }

    async fn create(&self, name: &TableName, table: NewTable) -> Result<Response> {
        self.add_namespace(name).await?;
        let staged = metadata_file::stage_first(&self.store, table_location(&self.warehouse, name), table).await?;
        let swap = self.add_table(name, &staged.loaded.location).await?;
        Ok(staged.after_swap(swap).await)
    }

    async fn commit(
        &self,
        name: &TableName,
        base: &Loaded,
        requirements: Vec<TableRequirement>,
        updates: Vec<TableUpdate>,
    ) -> Result<Response> {
        let Some(staged) = metadata_file::stage_next(base, &requirements, updates).await? else {
            return Ok(Outcome::Conflict.into());
        };
        let swap = self.swap_pointer(name, &base.location, &staged.loaded.location).await?;
        Ok(staged.after_swap(swap).await)
    }

    fn is_atomic(&self) -> bool {
        true
    }

    async fn commit_together(&self, commits: Vec<TableCommit<'_>>) -> Result<JointResponse> {
        if commits.iter().any(|own| own.requirements.iter().any(|rule| rule.check(Some(&own.base.metadata)).is_err())) {
            return Ok((Outcome::Conflict, Vec::new()));
        }
        let stage = commits.iter().map(|own| metadata_file::stage_next(own.base, &[], own.updates.clone()));
        let staged: Vec<_> =
            futures::stream::iter(Vec::from_iter(stage)).buffered(CONCURRENT_FILES).try_collect().await?;
        let staged: Vec<_> = staged.into_iter().flatten().collect();
        let files: Vec<String> = staged.iter().map(|own| own.loaded.location.clone()).collect();
        let swaps = commits.iter().zip(&files).map(|(own, to)| (own.name, own.base.location.as_str(), to.as_str()));
        let outcome = match self.swap_pointers(swaps.collect()).await? {
            Outcome::Committed(()) => {
                Outcome::Committed(futures::future::join_all(staged.into_iter().map(Staged::has_landed)).await)
            }
            Outcome::Conflict => Outcome::Conflict,
            Outcome::Unknown(cause) => Outcome::Unknown(cause),
        };
        Ok((outcome, files))
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        let rows = self.select("table_namespace, table_name", "", &[]).await?;
        rows.iter()
            .map(|row| Ok(TableName { namespace: row.try_get(0)?, table: row.try_get(1)? }))
            .collect::<Result<_, _>>()
            .map_err(failure)
    }

    async fn drop_table(&self, name: &TableName) -> Result<()> {
        let delete = "DELETE FROM iceberg_tables WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3";
        self.change_one_row(delete, &[&name.namespace, &name.table]).await?.landed().map(drop)
    }

    async fn planned_location(&self, name: &TableName) -> Result<Option<(String, Arc<dyn Store>)>> {
        Ok(Some((table_location(&self.warehouse, name), self.store.clone())))
    }
}

/// The identity of the SQLite catalog in this file, if there is one.
pub fn sqlite_identity(file: &std::path::Path) -> Option<String> {
    Some(format!("the SQLite catalog {}", file.canonicalize().ok()?.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_without_a_free_connection_points_at_a_lock() {
        let error = failure(sqlx::Error::PoolTimedOut);
        assert_eq!(error.kind, ErrorKind::Outage);
        assert!(error.to_string().contains(LOCK_HINT), "{error}");
    }
}
