//! The leaf of every query plan: it reads a relation's splits, spread over the query's partitions by their size.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};

use super::relation::{Output, ScanPlan, Shape, Split};

/// How many batches a partition reads ahead.
const QUEUED_BATCHES: usize = 2;
/// The share of rows that a filter is taken to pass, as by DataFusion's own.
const SELECTIVITY: f64 = 0.2;

pub struct Scan {
    description: String,
    rows: Precision<usize>,
    shape: Arc<Shape>,
    partitions: Vec<Arc<[Split]>>,
    properties: Arc<PlanProperties>,
}

/// The largest first, each to the partition that has least so far.
fn spread(mut splits: Vec<Split>, most_partitions: usize) -> Vec<Arc<[Split]>> {
    let count = splits.len().clamp(1, most_partitions.max(1));
    let mut partitions: Vec<(u64, Vec<Split>)> = (0..count).map(|_| (0, Vec::new())).collect();
    splits.sort_by_key(|split| Reverse(split.bytes));
    for split in splits {
        if let Some((bytes, own)) = partitions.iter_mut().min_by_key(|(bytes, own)| (*bytes, own.len())) {
            *bytes += split.bytes;
            own.push(split);
        }
    }
    partitions.into_iter().map(|(_, own)| own.into()).collect()
}

impl Scan {
    pub fn new(ScanPlan { description, rows, splits }: ScanPlan, shape: Shape, most_partitions: usize) -> Self {
        let partitions = spread(splits, most_partitions);
        let properties = PlanProperties::new(
            EquivalenceProperties::new(shape.wanted.clone()),
            Partitioning::UnknownPartitioning(partitions.len()),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        // DataFusion answers `count(*)` from an exact count.
        let rows =
            if shape.filters.is_empty() { rows } else { rows.to_inexact().with_estimated_selectivity(SELECTIVITY) };
        Self { description, rows, shape: shape.into(), partitions, properties: properties.into() }
    }
}

impl fmt::Debug for Scan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Scan: {}", self.description)
    }
}

impl DisplayAs for Scan {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{self:?}")
    }
}

impl ExecutionPlan for Scan {
    fn name(&self) -> &'static str {
        "Scan"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut stream = RecordBatchReceiverStreamBuilder::new(self.schema(), QUEUED_BATCHES);
        let (splits, output) =
            (self.partitions[partition].clone(), Output { shape: self.shape.clone(), sender: stream.tx() });
        stream.spawn(async move {
            for split in splits.iter() {
                (split.read)(output.clone()).await?;
            }
            Ok(())
        });
        Ok(stream.build())
    }

    /// The count of rows decides which side of a join is kept in memory.
    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let rows = if partition.is_none() { self.rows } else { Precision::Absent };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
