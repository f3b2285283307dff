//! The `frazil` command.

/// The system's allocator keeps freed memory for each thread, which `memory.limit` could not account for.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Memory that one stage frees must serve the next at once, or go back to the system: `memory.limit` counts on it.
///
/// jemalloc reads this symbol as a C string before its first allocation. Exporting it is sound, since nothing else
/// defines it strongly, and a reference to an array is one pointer. Its name has a prefix on some systems.
#[cfg_attr(target_os = "linux", unsafe(export_name = "malloc_conf"))]
#[cfg_attr(not(target_os = "linux"), unsafe(export_name = "_rjem_malloc_conf"))]
#[used]
static ALLOCATOR_SETTINGS: &[u8; 60] = b"narenas:1,oversize_threshold:0,dirty_decay_ms:500,thp:never\0";

fn main() -> std::process::ExitCode {
    frazil::main()
}
