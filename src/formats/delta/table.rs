//! Opens a Delta table at one of its versions.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;

use delta_kernel::expressions::PredicateRef;
use delta_kernel::history_manager::{HistoryCommitType, latest_version_as_of};
use delta_kernel::scan::state::{DvInfo, ScanFile};
use delta_kernel::{Engine, Snapshot};
use delta_kernel_default_engine::DefaultEngineBuilder;
use percent_encoding::percent_decode_str;
use roaring::RoaringBitmap;

use super::layout::Layout;
use crate::error::{Error, Result};
use crate::formats::AsOf;
use crate::storage::{AnyStore, Store};
use crate::table::{Footer, Format, ParquetFile, StoredFile};

/// How many files of the log are read at once.
const CONCURRENT_READS: NonZero<usize> = NonZero::new(32).unwrap();

#[derive(Clone)]
pub struct DeltaTable {
    pub location: String,
    pub store: Arc<dyn Store>,
    pub engine: Arc<dyn Engine>,
    pub snapshot: Arc<Snapshot>,
}

#[derive(Clone)]
pub struct DataFile {
    pub uri: String,
    pub bytes: u64,
    pub rows: Option<u64>,
    pub partition_values: HashMap<String, String>,
    pub vector: DvInfo,
}

/// The kernel blocks on its reads, so it runs beside the runtime.
async fn blocking<T: Send + 'static>(location: &str, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(|error| error.at(format!("the Delta table at {location}")))
}

impl DeltaTable {
    pub async fn open(store: &Arc<AnyStore>, location: &str) -> Result<Self> {
        let (client, url) = store.client_of(location).await?;
        let builder = DefaultEngineBuilder::new(client).with_buffer_size(CONCURRENT_READS);
        let engine: Arc<dyn Engine> =
            Arc::new(builder.with_task_executor(crate::publish::KERNEL_EXECUTOR.clone()).build());
        let (own, store) = (location.to_owned(), store.clone());
        let open =
            move || Ok(Self { snapshot: Snapshot::builder_for(url).build(&*engine)?, engine, store, location: own });
        blocking(location, open).await
    }

    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce(Self) -> Result<T> + Send + 'static) -> Result<T> {
        let own = self.clone();
        blocking(&self.location, move || work(own)).await
    }

    /// It blocks.
    pub fn version_of(&self, as_of: &AsOf) -> Result<u64> {
        match as_of {
            AsOf::Head => Ok(self.snapshot.version()),
            AsOf::Time(at_ms) => {
                Ok(latest_version_as_of(&self.snapshot, &*self.engine, *at_ms, HistoryCommitType::Recreatable)?.version)
            }
            AsOf::Version(text) => text.parse().ok().filter(|own| *own <= self.snapshot.version()).ok_or_else(|| {
                Error::stop(format!("it has no version {text:?}; its newest is {}", self.snapshot.version()))
            }),
        }
    }

    pub async fn at(self, as_of: AsOf) -> Result<Self> {
        if as_of == AsOf::Head {
            return Ok(self);
        }
        let past = move |own: Self| {
            let builder = Snapshot::builder_for(own.snapshot.table_root()).at_version(own.version_of(&as_of)?);
            Ok(Self { snapshot: builder.build(&*own.engine)?, ..own })
        };
        self.run(past).await
    }

    /// `path` is as the log has it.
    pub fn uri_of(&self, path: &str) -> Result<String> {
        let url = self.snapshot.table_root().join(path).map_err(Error::stop)?;
        Ok(percent_decode_str(url.as_str()).decode_utf8().map_err(Error::stop)?.into_owned())
    }

    /// Those that may have a row which passes the predicate.
    pub async fn files(&self, predicate: Option<PredicateRef>) -> Result<Vec<DataFile>> {
        let list = |own: Self| {
            let scan = own.snapshot.clone().scan_builder().with_predicate(predicate).build()?;
            let mut batches = scan.scan_metadata(&*own.engine)?;
            let files = batches.try_fold(Vec::new(), |files, batch| batch?.visit_scan_files(files, Vec::push))?;
            let describe = |ScanFile { path, size, stats, dv_info, partition_values, .. }| {
                let (uri, rows) = (own.uri_of(&path)?, stats.map(|stats| stats.num_records));
                Ok(DataFile { uri, bytes: size.unsigned_abs(), rows, partition_values, vector: dv_info })
            };
            files.into_iter().map(describe).collect()
        };
        self.run(list).await
    }

    pub async fn deleted_rows(&self, file: &DataFile) -> Result<RoaringBitmap> {
        let Some(vector) = file.vector.has_vector().then(|| file.vector.clone()) else {
            return Ok(RoaringBitmap::new());
        };
        let read = move |own: Self| {
            let rows = vector.get_row_indexes(&*own.engine, own.snapshot.table_root())?;
            rows.into_iter().flatten().map(|row| u32::try_from(row).map_err(Error::stop)).collect()
        };
        self.run(read).await
    }

    pub async fn footer(&self, layout: &Layout, file: &DataFile) -> Result<Footer> {
        let stored =
            ParquetFile::open(StoredFile::new(&self.store, &file.uri, file.bytes).fetched_if_small().await?).await?;
        Ok(Footer { path: file.uri.clone(), mapping: layout.mapping(stored.fields()), format: Format::Parquet(stored) })
    }
}
