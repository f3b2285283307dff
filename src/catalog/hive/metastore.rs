//! The metastore's databases and tables, through the methods that every version from 2.3 to 4 has. Its calls block.

use std::sync::atomic::Ordering::Relaxed;

use super::connections::{Connections, Exception, RESULT, Reply};
use super::entry::{Entry, POINTER};
use super::lock::Lock;
use super::structs::{Struct, Value};
use crate::catalog::interface::Outcome;
use crate::config::{Properties, TableName};
use crate::error::{Error, ErrorKind, Result};

const TABLES_PER_CALL: usize = 100;

pub struct Metastore(pub Connections);

/// None where the method throws the exception of that number.
fn unless(number: i16, reply: Reply) -> Result<Option<Struct>> {
    match reply? {
        Err(exception) if exception.number == number => Ok(None),
        reply => Ok(Some(reply?)),
    }
}

fn outcome(reply: Reply, is_conflict: impl Fn(&Exception) -> bool) -> Result<Outcome<()>> {
    let error = match reply {
        Ok(Ok(_)) => return Ok(Outcome::Committed(())),
        Ok(Err(exception)) if is_conflict(&exception) => return Ok(Outcome::Conflict),
        Ok(Err(exception)) => exception.into(),
        Err(lost) => lost,
    };
    if error.kind == ErrorKind::Outage { Ok(Outcome::Unknown(error)) } else { Err(error) }
}

/// Derby keeps a table's parameters in a column of a type that SQL cannot compare.
fn cannot_compare(exception: &Exception) -> bool {
    exception.message.contains("TABLE_PARAMS") && exception.message.contains("CLOB")
}

fn names(reply: &Struct) -> Vec<String> {
    reply.items(RESULT).iter().filter_map(Value::as_text).map(String::from).collect()
}

impl Metastore {
    pub fn entry(&self, name: &TableName) -> Result<Option<Entry>> {
        let request = Struct::of(1, name.namespace.as_str()).with(2, name.table.as_str());
        let reply = unless(2, self.0.call("get_table_req", &Struct::of(1, request)))?;
        Ok(reply.map(|reply| Entry(reply.inner(RESULT).inner(1))))
    }

    /// None if there is no such database.
    pub fn database_location(&self, database: &str) -> Result<Option<String>> {
        let reply = unless(1, self.0.call("get_database", &Struct::of(1, database)))?;
        Ok(reply.map(|reply| reply.inner(RESULT).text(3).unwrap_or_default().to_owned()))
    }

    /// Unless it exists. Without a location the metastore picks one.
    pub fn create_database(&self, database: &str, location: Option<&str>) -> Result<()> {
        if self.database_location(database)?.is_some() {
            return Ok(());
        }
        let new = Struct::of(1, database).with(4, Properties::new());
        let new = location.into_iter().fold(new, |new, location| new.with(3, location));
        match unless(1, self.0.call("create_database", &Struct::of(1, new))) {
            // Of two that create it at once, one gets an error from the metastore's own database.
            Err(error) if self.database_location(database)?.is_none() => Err(error),
            _ => Ok(()),
        }
    }

    pub fn iceberg_tables(&self, needs_all: bool) -> Result<Vec<TableName>> {
        let mut tables = Vec::new();
        for database in names(&self.0.call("get_all_databases", &Struct::default())??) {
            match self.iceberg_tables_in(&database) {
                Err(error) if error.kind == ErrorKind::Denied && !needs_all => {}
                found => tables.extend(found?),
            }
        }
        Ok(tables)
    }

    fn iceberg_tables_in(&self, database: &str) -> Result<Vec<TableName>> {
        let mut tables = Vec::new();
        for some in names(&self.0.call("get_all_tables", &Struct::of(1, database))??).chunks(TABLES_PER_CALL) {
            let request = Struct::of(1, Struct::of(1, database).with(2, some));
            let entries = self.0.call("get_table_objects_by_name_req", &request)??.inner(RESULT).structs(1);
            let entries = entries.into_iter().map(Entry).filter(|entry| entry.pointer().is_some());
            tables.extend(entries.map(|entry| TableName::new(database, entry.table_name())));
        }
        Ok(tables)
    }

    /// A conflict means that the table exists.
    pub fn create(&self, name: &TableName, entry: Entry) -> Result<Outcome<()>> {
        match outcome(self.0.call_once("create_table", &Struct::of(1, entry.0)), |exception| exception.number == 1) {
            Err(_) if self.entry(name)?.is_some() => Ok(Outcome::Conflict),
            outcome => outcome,
        }
    }

    /// Leaves the table's files.
    pub fn drop_table(&self, name: &TableName) -> Result<()> {
        let deletes_data = Value::Bool(false);
        let arguments = Struct::of(1, name.namespace.as_str()).with(2, name.table.as_str()).with(3, deletes_data);
        unless(1, self.0.call_once("drop_table", &arguments)).map(drop)
    }

    /// Changes an entry that still points to `from`. The lock keeps out the writers that take it, on any version. The
    /// condition on the update also keeps out those that do not, from Hive 2.3.10 and 4 on.
    pub fn replace(
        &self,
        name: &TableName,
        from: Option<&str>,
        takes_lock: bool,
        edit: impl FnOnce(Entry) -> Result<Entry>,
    ) -> Result<Outcome<()>> {
        let lock = takes_lock.then(|| Lock::acquire(&self.0, name)).transpose()?;
        let Some(current) = self.entry(name)?.filter(|entry| entry.pointer().as_deref() == from) else {
            return Ok(Outcome::Conflict);
        };
        let new = edit(current.clone())?;
        let condition = from.filter(|_| !takes_lock || !self.0.lacks_conditions.load(Relaxed));
        let alter = |entry: Entry| {
            lock.iter().try_for_each(Lock::confirm)?;
            Ok::<_, Error>(self.alter(name, condition, entry))
        };
        let mut reply = alter(new.clone())?;
        // Hive compares the old and the new types by position, although the columns only describe an Iceberg table.
        if matches!(&reply, Ok(Err(exception)) if exception.message.contains("types incompatible")) {
            reply = alter(current.with_columns_shared_with(&new))?;
            if matches!(reply, Ok(Ok(_))) {
                reply = alter(new)?;
            }
        }
        if condition.is_some() && matches!(&reply, Ok(Err(exception)) if cannot_compare(exception)) {
            if !takes_lock {
                return Err(Error::bad_setting(
                    "Hive Metastore's database cannot make a conditional update, so commits need locks; remove \
                     `iceberg.engine.hive.lock-enabled` and the table's `engine.hive.lock-enabled`",
                ));
            }
            tracing::warn!(
                "Hive Metastore's database cannot make a conditional update, so every writer must take locks"
            );
            self.0.lacks_conditions.store(true, Relaxed);
            return Ok(Outcome::Conflict);
        }
        outcome(reply, |exception| exception.message.contains("The table has been modified"))
    }

    fn alter(&self, name: &TableName, from: Option<&str>, entry: Entry) -> Reply {
        let mut context = Properties::from([("DO_NOT_UPDATE_STATS".into(), "true".into())]);
        if let Some(from) = from {
            context.insert("expected_parameter_key".into(), POINTER.into());
            context.insert("expected_parameter_value".into(), from.into());
        }
        let arguments = Struct::of(1, name.namespace.as_str()).with(2, name.table.as_str()).with(3, entry.0);
        self.0.call_once("alter_table_with_environment_context", &arguments.with(4, Struct::of(1, context)))
    }
}
