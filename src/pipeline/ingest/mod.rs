//! Reads, decodes and appends one table's records.
//!
//! After a failure, or when another worker has moved the offsets, it starts again from the stored offsets.

mod context;
mod flush;
mod parallel;
mod session;
mod shared;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use self::context::{IngestContext, IngestServices};
use self::session::{End, Ingest};
use crate::observe::Activity;
use crate::retry::Retries;

pub async fn ingest(context: Arc<IngestContext>) {
    let (run, channels) = (&context.run, &context.channels);
    let (mut retries, mut backoff, mut conflicts) = (Retries::new(run.targets.is_some()), Retries::for_conflicts(), 0);
    loop {
        let flushes = channels.flush_count();
        let ended = async { Ingest::open(&context).await?.run().await }.await;
        if channels.flush_count() > flushes {
            conflicts = 0;
        }
        if channels.flush_count() > flushes + 1 {
            retries.succeeded();
            backoff.succeeded();
        }
        channels.skips_gap.store(ended.is_err() && run.process.config.settings_of(&run.name).skips_gaps(), Relaxed);
        match ended {
            Ok(End::Finished) => return run.report_working(Activity::Ingest),
            Ok(End::Restart) if run.stop.is_cancelled() && context.must_discard() => return,
            Ok(End::Restart) => {
                run.count_conflict(Activity::Ingest, &mut conflicts);
                backoff.wait().await;
            }
            Err(error) => {
                if !run.recover(Activity::Ingest, &mut retries, error).await {
                    return;
                }
            }
        }
    }
}
