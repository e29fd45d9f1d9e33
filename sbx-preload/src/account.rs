//! The sandbox's own user and group. Every other lookup goes on to libc.

use core::ffi::{CStr, c_char, c_int};
use core::mem::MaybeUninit;
use core::ptr::null_mut;

use crate::libc::{self, join};

#[repr(C)]
pub struct Passwd {
    name: *mut c_char,
    password: *mut c_char,
    uid: u32,
    gid: u32,
    gecos: *mut c_char,
    home: *mut c_char,
    shell: *mut c_char,
}

#[repr(C)]
pub struct Group {
    name: *mut c_char,
    password: *mut c_char,
    gid: u32,
    members: *const usize,
}

const PREFIX: &[u8] = b"sbx-";
static NO_MEMBERS: usize = 0;

fn passwd(room: &mut &mut [u8]) -> Option<Passwd> {
    let (name, uid) = (join(room, &[PREFIX, libc::sandbox_id()?])?, libc::getuid());
    // SAFETY: the path is a string.
    let has_bash = unsafe { libc::access(c"/bin/bash".as_ptr(), 1) } == 0;
    let shell: &[u8] = if has_bash { b"/bin/bash" } else { b"/bin/sh" };
    let (password, home) = (join(room, &[b"x"])?, join(room, &libc::home()?)?);
    Some(Passwd { name, password, uid, gid: uid, gecos: name, home, shell: join(room, &[shell])? })
}

fn group(room: &mut &mut [u8]) -> Option<Group> {
    let (name, password) = (join(room, &[PREFIX, libc::sandbox_id()?])?, join(room, &[b"x"])?);
    Some(Group { name, password, gid: libc::getuid(), members: &raw const NO_MEMBERS })
}

/// Its gid is its uid.
unsafe fn is_our_id(id: u32) -> bool {
    id == libc::getuid() && libc::sandbox_id().is_some()
}

unsafe fn is_our_name(name: *const c_char) -> bool {
    // SAFETY: libc's callers pass a string.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    libc::sandbox_id().is_some_and(|id| name.strip_prefix(PREFIX) == Some(id))
}

/// One of libc's lookups, and its reentrant twin.
macro_rules! lookup {
    ($plain:ident, $plain_name:literal, $reentrant:ident, $reentrant_name:literal, $key:ty, $is_ours:ident, $entry:ty, $ours:ident) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $plain(key: $key) -> *mut $entry {
            static mut ENTRY: (MaybeUninit<$entry>, [u8; 256]) = (MaybeUninit::uninit(), [0; 256]);
            // SAFETY: as with libc's own, callers take turns, and the next call overwrites the entry.
            unsafe {
                if !$is_ours(key) {
                    let next = libc::next::<unsafe extern "C" fn($key) -> *mut $entry>($plain_name);
                    return next.map_or(null_mut(), |next| next(key));
                }
                let stored = &raw mut ENTRY;
                let (entry, text) = &mut *stored;
                $ours(&mut &mut text[..]).map_or(null_mut(), |ours| entry.write(ours))
            }
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $reentrant(
            key: $key,
            entry: *mut $entry,
            text: *mut u8,
            len: usize,
            found: *mut *mut $entry,
        ) -> c_int {
            type Next =
                unsafe extern "C" fn($key, *mut $entry, *mut u8, usize, *mut *mut $entry) -> c_int;
            // SAFETY: the caller gives room for an entry, for `len` bytes of text and for a pointer.
            unsafe {
                *found = null_mut();
                if !$is_ours(key) {
                    let next = libc::next::<Next>($reentrant_name);
                    return next.map_or(libc::ENOSYS, |next| next(key, entry, text, len, found));
                }
                let Some(ours) = $ours(&mut core::slice::from_raw_parts_mut(text, len)) else {
                    return libc::ERANGE;
                };
                entry.write(ours);
                *found = entry;
                0
            }
        }
    };
}

lookup!(getpwuid, c"getpwuid", getpwuid_r, c"getpwuid_r", u32, is_our_id, Passwd, passwd);
lookup!(
    getpwnam,
    c"getpwnam",
    getpwnam_r,
    c"getpwnam_r",
    *const c_char,
    is_our_name,
    Passwd,
    passwd
);
lookup!(getgrgid, c"getgrgid", getgrgid_r, c"getgrgid_r", u32, is_our_id, Group, group);
lookup!(getgrnam, c"getgrnam", getgrnam_r, c"getgrnam_r", *const c_char, is_our_name, Group, group);
