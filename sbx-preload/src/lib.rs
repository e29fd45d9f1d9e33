//! What ordinary programs need and a pooled sandbox lacks: an account, and a place for named
//! shared memory and semaphores. Isolation does not depend on any of this.
//!
//! Every dynamic program of a sandbox loads it, so it is tiny, runs nothing at load, and names no
//! library: the few functions that it calls come from whichever libc is there, glibc or musl.
#![no_std]
#![allow(unsafe_code, clippy::missing_safety_doc, reason = "each function has libc's contract")]

mod account;
mod libc;
mod shared_memory;

#[cfg(sbx_preloaded)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    libc::abort()
}
