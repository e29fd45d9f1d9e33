//! The parts of libc that are alike in glibc and musl, on x86-64 and AArch64.

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};

pub const ENOENT: c_int = 2;
pub const EEXIST: c_int = 17;
pub const EINVAL: c_int = 22;
pub const ERANGE: c_int = 34;
pub const ENAMETOOLONG: c_int = 36;
pub const ENOSYS: c_int = 38;

unsafe extern "C" {
    #[cfg(sbx_preloaded)]
    pub safe fn abort() -> !;
    pub safe fn getuid() -> u32;
    pub safe fn getpid() -> c_int;
    pub fn close(fd: c_int) -> c_int;
    pub fn ftruncate(fd: c_int, len: i64) -> c_int;
    pub fn link(from: *const c_char, to: *const c_char) -> c_int;
    pub fn lseek(fd: c_int, offset: i64, whence: c_int) -> i64;
    pub fn mkdir(path: *const c_char, mode: c_uint) -> c_int;
    pub fn mmap(
        at: *mut c_void,
        len: usize,
        access: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
    pub fn munmap(at: *mut c_void, len: usize) -> c_int;
    pub fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    pub fn access(path: *const c_char, mode: c_int) -> c_int;
    pub fn unlink(path: *const c_char) -> c_int;
    fn getenv(name: *const c_char) -> *const c_char;
    safe fn __errno_location() -> *mut c_int;
}

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
type OldDlsym = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_void) -> *mut c_void;

// Before 2.34, glibc has `dlsym` in a library that a program may not load, and `_dl_sym` in itself.
core::arch::global_asm!(
    ".weak dlsym, _dl_sym",
    ".globl sbx_lookups",
    ".hidden sbx_lookups",
    ".pushsection .data.rel.ro, \"aw\"",
    ".balign 8",
    "sbx_lookups: .quad dlsym, _dl_sym",
    ".popsection",
);

#[repr(C)]
struct Lookups(Option<Dlsym>, Option<OldDlsym>);

unsafe extern "C" {
    safe static sbx_lookups: Lookups;
}

/// The function of this name that a program would get without us. `F` must be its pointer type.
pub unsafe fn next<F>(name: &CStr) -> Option<F> {
    let after_us = core::ptr::without_provenance_mut(usize::MAX);
    // SAFETY: both take a name and `RTLD_NEXT`, and the caller vouches for `F`.
    unsafe {
        let found = match sbx_lookups {
            Lookups(Some(dlsym), _) => dlsym(after_us, name.as_ptr()),
            Lookups(_, old) => old?(after_us, name.as_ptr(), home as *const c_void),
        };
        (!found.is_null()).then(|| core::mem::transmute_copy(&found))
    }
}

pub fn errno() -> c_int {
    // SAFETY: it is this thread's own.
    unsafe { *__errno_location() }
}

pub fn fail<T>(errno: c_int, returned: T) -> T {
    // SAFETY: it is this thread's own.
    unsafe { *__errno_location() = errno };
    returned
}

/// Not `USER` or `HOME`, which programs change.
pub fn sandbox_id() -> Option<&'static [u8]> {
    // SAFETY: `getenv` gives null or a string, which lasts while nobody changes this variable.
    unsafe { getenv(c"SBX_SANDBOX_ID".as_ptr()).as_ref().map(|id| CStr::from_ptr(id).to_bytes()) }
}

pub fn home() -> Option<[&'static [u8]; 2]> {
    Some([b"/sbx/homes/", sandbox_id()?])
}

/// Writes `parts` as one C string, and leaves `room` at what follows it.
pub fn join(room: &mut &mut [u8], parts: &[&[u8]]) -> Option<*mut c_char> {
    let start = room.as_mut_ptr();
    for byte in parts.iter().copied().flatten().chain(&[0]) {
        let (slot, rest) = core::mem::take(room).split_first_mut()?;
        (*slot, *room) = (*byte, rest);
    }
    Some(start.cast())
}
