//! An Iceberg table's changes: from its changelog where Frazil keeps one, and otherwise from its snapshots.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::stats::Precision;

use super::difference::Differences;
use super::version::{Version, shown_arrays, shown_columns};
use crate::change::Column;
use crate::config::Mode;
use crate::error::Result;
use crate::formats::AsOf;
use crate::query::{ChangeFeed, state_at};
use crate::sql::relation::{Output, Relation, Request, ScanPlan, Split};
use crate::table::Table;
use crate::table::profile::Profile;

struct Changelog(ChangeFeed);

/// Those after `since`, or all that are retained, up to `until`. Only a catalog can find a changelog.
pub async fn changes(table: Table, has_catalog: bool, since: Option<AsOf>, until: AsOf) -> Result<Arc<dyn Relation>> {
    let Some(profile) = Profile::of(table.metadata())?.filter(|own| has_catalog && own.mode != Mode::Append) else {
        return Ok(Arc::new(Differences::new(Version::of(table, &until)?, since)?));
    };
    let state = |as_of: &AsOf| match as_of {
        AsOf::Time(at_ms) => state_at(&table, &crate::change::time::format_millis(*at_ms)),
        _ => table.state_at(Version::of(table.clone(), as_of)?.snapshot.as_ref()),
    };
    let (from, to) = (since.as_ref().map(state).transpose()?, state(&until)?);
    Ok(Arc::new(Changelog(ChangeFeed::between(&table, &profile, from, to).await?)))
}

#[async_trait]
impl Relation for Changelog {
    fn columns(&self) -> Vec<Column> {
        shown_columns(&self.0.columns())
    }

    async fn plan(self: Arc<Self>, request: Request) -> Result<ScanPlan> {
        let read = |(own, request): (Arc<Self>, Arc<Request>), output: Output| async move {
            let (columns, mut reader) = (request.pick(&own.0.columns()), own.0.reader().await?);
            while let Some(batch) = reader.next().await? {
                let arrays = own.0.changes_in(batch)?;
                output.send(shown_arrays(&columns, request.pick(&arrays))?, arrays[0].len()).await?;
            }
            Ok(())
        };
        let splits = vec![Split::new(0, (self, Arc::new(request)), read)];
        Ok(ScanPlan { description: "changelog".into(), rows: Precision::Absent, splits })
    }
}
