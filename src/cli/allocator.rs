//! Fits the allocator to `memory.limit`.

use tikv_jemalloc_ctl::{Access, Name};

/// Kept pages raise the peak by up to a fifth. From this limit on the shares leave room for that.
const ROOMY_LIMIT: usize = 1 << 30;
const KEPT_MS: isize = 5000;

/// Keeps freed pages for longer where there is room, since each fresh one costs a page fault.
#[expect(unsafe_code, reason = "the crate has no wrapper for this setting")]
pub fn fit_to(memory_limit: usize) {
    // SAFETY: this setting is an `ssize_t`, and jemalloc checks its value.
    let setting = unsafe { Name::<isize>::from_c_str(c"arena.0.dirty_decay_ms") };
    let kept_ms = setting.and_then(|setting| {
        if memory_limit >= ROOMY_LIMIT {
            setting.write(KEPT_MS)?;
        }
        setting.read()
    });
    match kept_ms {
        Ok(kept_ms) => tracing::debug!("the allocator keeps freed pages for {kept_ms} ms"),
        Err(error) => tracing::debug!("cannot set how long the allocator keeps freed pages: {error}"),
    }
}
