//! The one pool of threads for the tables' work: decoding, folding, encoding, and the index's blocking file access.
//!
//! It touches nothing itself. The pool has a fixed size and drives no I/O: sockets, timers, signals and the API stay on
//! Tokio's main runtime, so they answer however busy the tables are.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::OnceLock;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;

/// With fewer, one long compaction could keep a table's commits waiting for a thread.
const MIN_THREADS: usize = 4;

static POOL: OnceLock<Runtime> = OnceLock::new();

/// Until this is called, work runs where it is spawned, as the simulation needs.
pub fn start_pool() -> std::io::Result<()> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).max(MIN_THREADS);
    let pool = Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("frazil-cpu")
        .thread_stack_size(8 << 20)
        .build()?;
    POOL.get_or_init(|| pool);
    Ok(())
}

/// Runs `work` in the pool. Its sockets and timers belong to the caller's runtime.
pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    let Some(pool) = POOL.get() else { return tokio::spawn(work) };
    let io = Handle::current();
    pool.spawn(async move {
        let mut work = pin!(work);
        poll_fn(|context| {
            let _entered = io.enter();
            work.as_mut().poll(context)
        })
        .await
    })
}
