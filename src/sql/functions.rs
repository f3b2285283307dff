//! Makes the relation that a table's name or a table function stands for.

use std::sync::Arc;

use super::listing::Listing;
use super::locate::{Found, Locator, is_location};
use super::relation::Relation;
use super::{delta, hudi, iceberg};
use crate::error::{Error, Result};
use crate::formats::AsOf;
use crate::query::parse_moment;

const METADATA_TABLES: [&str; 3] = ["snapshots", "files", "partitions"];

/// A call's arguments, each as text.
#[derive(Default)]
pub struct Arguments {
    pub unnamed: Vec<String>,
    pub named: Vec<(String, String)>,
}

impl Arguments {
    /// The values of `names`, which may be given in that order or by name.
    fn bind<const N: usize>(self, function: &str, names: [&str; N]) -> Result<[Option<String>; N]> {
        let (mut values, mut given) = ([const { None }; N], Vec::from_iter(self.unnamed.into_iter().enumerate()));
        given.extend(
            self.named.into_iter().map(|(name, value)| (names.iter().position(|own| *own == name).unwrap_or(N), value)),
        );
        for (at, value) in given {
            if values.get_mut(at).is_none_or(|own| own.replace(value).is_some()) {
                return Err(Error::bad_setting(format!("{function} takes at most one each of: {}", names.join(", "))));
            }
        }
        Ok(values)
    }
}

fn as_of(version: Option<String>, time: Option<String>) -> Result<AsOf> {
    match (version, time) {
        (None, None) => Ok(AsOf::Head),
        (Some(version), None) => Ok(AsOf::Version(version)),
        (None, Some(time)) => parse_moment(&time).map(AsOf::Time),
        (Some(_), Some(_)) => Err(Error::bad_setting("a table is read as of a version or a time, and not both")),
    }
}

/// A number is a version. Other text is a time if it can be, and else a tag.
fn version_or_time(text: String) -> AsOf {
    match parse_moment(&text) {
        Ok(at_ms) if text.parse::<i64>().is_err() => AsOf::Time(at_ms),
        _ => AsOf::Version(text),
    }
}

async fn rows(found: Found, as_of: AsOf) -> Result<Arc<dyn Relation>> {
    Ok(match found {
        Found::Iceberg(table) => Arc::new(iceberg::Rows(iceberg::Version::of(table, &as_of)?)),
        Found::Delta(table) => Arc::new(delta::Rows::new(table.at(as_of).await?)?),
        Found::Hudi(table) => Arc::new(hudi::Rows::new(table.at(&as_of)?)),
    })
}

async fn metadata(kind: &str, found: Found, as_of: AsOf) -> Result<Arc<dyn Relation>> {
    let files = match (found, kind) {
        (Found::Iceberg(table), "snapshots") => {
            return Ok(Arc::new(Listing::of_snapshots(&iceberg::snapshots(&table))?));
        }
        (Found::Delta(table), "snapshots") => {
            return Ok(Arc::new(Listing::of_snapshots(&delta::snapshots(&table).await?)?));
        }
        (Found::Hudi(table), "snapshots") => return Ok(Arc::new(Listing::of_snapshots(&hudi::snapshots(&table))?)),
        (Found::Hudi(table), _) => hudi::files(&table.at(&as_of)?),
        (Found::Iceberg(table), _) => iceberg::files(&iceberg::Version::of(table, &as_of)?).await?,
        (Found::Delta(table), _) => delta::files(&table.at(as_of).await?).await?,
    };
    Ok(Arc::new(if kind == "files" { Listing::of_files(&files)? } else { Listing::of_partitions(&files)? }))
}

/// A table of the catalog, or its metadata as Spark and Trino name that: `t.files` or `"t$files"`.
pub async fn named(locator: &Locator, name: &str, as_of: AsOf) -> Result<Arc<dyn Relation>> {
    if let Some((owner, kind)) = name.rsplit_once(['.', '$']).filter(|(_, kind)| METADATA_TABLES.contains(kind))
        && locator.try_by_name(name).await?.is_none()
        && let Some(table) = locator.try_by_name(owner).await?
    {
        return metadata(kind, Found::Iceberg(table), as_of).await;
    }
    let table = locator.by_name(name).await?;
    let table = if as_of == AsOf::Head { locator.at_point(table).await? } else { table };
    rows(Found::Iceberg(table), as_of).await
}

/// `name` is a function's, or that of a table with `AS OF`.
pub async fn called(locator: &Locator, name: &str, arguments: Arguments) -> Result<Arc<dyn Relation>> {
    let required = |table: Option<String>| table.ok_or_else(|| Error::bad_setting(format!("{name} needs a table")));
    if arguments.unnamed.is_empty() && arguments.named.iter().any(|(own, _)| own == "version" || own == "time") {
        let [version, time] = arguments.bind(name, ["version", "time"])?;
        return named(locator, name, as_of(version, time)?).await;
    }
    if name == "changes" {
        let [table, since, until] = arguments.bind(name, ["table", "since", "until"])?;
        let (since, until) = (since.map(version_or_time), until.map_or(AsOf::Head, version_or_time));
        let text = required(table)?;
        return match locator.by_name_or_location(&text).await? {
            Found::Iceberg(table) => iceberg::changes(table, !is_location(&text), since, until).await,
            Found::Delta(table) => Ok(Arc::new(delta::Changes::open(table, since, until).await?)),
            Found::Hudi(table) => Ok(Arc::new(hudi::Rows::changed(&table, since, &until)?)),
        };
    }
    let [table, version, time] = arguments.bind(name, ["table", "version", "time"])?;
    let (table, as_of) = (required(table), as_of(version, time)?);
    match name {
        "iceberg_scan" => rows(Found::Iceberg(locator.iceberg(&table?).await?), as_of).await,
        "delta_scan" => rows(Found::Delta(locator.delta(&table?).await?), as_of).await,
        "hudi_scan" => rows(Found::Hudi(locator.hudi(&table?).await?), as_of).await,
        "lake_scan" => rows(locator.any_format(&table?).await?, as_of).await,
        _ if METADATA_TABLES.contains(&name) => {
            metadata(name, locator.by_name_or_location(&table?).await?, as_of).await
        }
        _ => Err(Error::bad_setting(format!(
            "there is no table function {name}; there are iceberg_scan, delta_scan, hudi_scan, lake_scan, changes, {}",
            METADATA_TABLES.join(", ")
        ))),
    }
}
