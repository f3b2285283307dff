//! `frazil scan`: prints a table's rows.

use super::args::Scan;
use super::output::RowPrinter;
use crate::config::Config;
use crate::error::Result;
use crate::query::{AsOf, TableScan, find_table};

pub async fn scan(config: &Config, options: &Scan) -> Result<()> {
    let as_of = match (options.snapshot, &options.as_of) {
        (Some(id), _) => AsOf::Snapshot(id),
        (None, Some(time)) => AsOf::Time(time),
        (None, None) => AsOf::Head,
    };
    let scan = TableScan::open(find_table(config, &options.table).await?, as_of, &options.columns).await?;
    let mut printer = RowPrinter::new(options.format, scan.columns.clone())?;
    scan.read(options.limit.unwrap_or(usize::MAX), |arrays, row| printer.row(arrays, row)).await?;
    printer.finish()
}
