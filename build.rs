//! Packs the binary's relocations where the C library can read them so. That keeps 8 MiB out of a process's memory.

use std::env::var;
use std::process::Command;

/// None for another C library.
fn glibc_version() -> Option<(u32, u32)> {
    let printed = String::from_utf8(Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout).ok()?;
    let mut numbers = printed.trim().strip_prefix("glibc ")?.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if var("TARGET") == var("HOST") && glibc_version() >= Some((2, 36)) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}
