//! Named shared memory and semaphores, as files in the home in place of `/dev/shm`.

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::ptr::null_mut;

use crate::libc::{self, fail, join};

const O_RDWR: c_int = 2;
const O_CREAT: c_int = 0o100;
const O_EXCL: c_int = 0o200;
const O_CLOEXEC: c_int = 0o2_000_000;
/// glibc's `sem_t` takes 32, and musl's 128.
const SEMAPHORE_BYTES: u8 = 128;
const DIR: &[u8] = b"/.sbx/shm";

type PathRoom = [u8; 384];

/// Where the object `name` is. On a failure, errno is set.
unsafe fn locate(room: &mut PathRoom, prefix: &[u8], name: *const c_char) -> Option<*mut c_char> {
    // SAFETY: libc's callers pass a string.
    let mut name = unsafe { CStr::from_ptr(name) }.to_bytes();
    while let [b'/', rest @ ..] = name {
        name = rest;
    }
    if name.is_empty() || name.contains(&b'/') {
        return fail(libc::EINVAL, None);
    }
    let [homes, id] = libc::home().or_else(|| fail(libc::ENOSYS, None))?;
    join(&mut &mut room[..], &[homes, id, DIR, b"/", prefix, name])
        .or_else(|| fail(libc::ENAMETOOLONG, None))
}

unsafe fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    let mut room = [0; 128];
    let dir = libc::home().and_then(|[homes, id]| join(&mut &mut room[..], &[homes, id, DIR]));
    // SAFETY: both paths are strings.
    unsafe {
        if let Some(dir) = dir.filter(|_| flags & O_CREAT != 0) {
            libc::mkdir(dir, 0o700);
        }
        libc::open(path, flags | O_CLOEXEC, mode)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shm_open(name: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the name is a string, and so is the path.
    unsafe { locate(&mut [0; _], b"", name).map_or(-1, |path| open(path, flags, mode)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shm_unlink(name: *const c_char) -> c_int {
    // SAFETY: the name is a string, and so is the path.
    unsafe { locate(&mut [0; _], b"", name).map_or(-1, |path| libc::unlink(path)) }
}

/// Takes `fd`. Null on a failure.
unsafe fn map(fd: c_int) -> *mut c_void {
    const READ_AND_WRITE: c_int = 3;
    const SHARED: c_int = 1;
    const END: c_int = 2;
    if fd < 0 {
        return null_mut();
    }
    // SAFETY: the mapping is new, and its file is long enough.
    unsafe {
        let at = match libc::lseek(fd, 0, END) >= SEMAPHORE_BYTES.into() {
            true => libc::mmap(null_mut(), SEMAPHORE_BYTES.into(), READ_AND_WRITE, SHARED, fd, 0),
            false => fail(libc::EINVAL, null_mut()),
        };
        libc::close(fd);
        if at.addr() == usize::MAX { null_mut() } else { at }
    }
}

/// It gets its name only once it has its value, so that nobody can open it half made.
unsafe fn make_semaphore(path: *const c_char, mode: c_uint, value: c_uint) -> Option<*mut c_void> {
    let mut room: PathRoom = [0; _];
    // No other thread has this pid and this stack.
    let unique = (u128::from(libc::getpid().cast_unsigned()) << 64) | room.as_ptr().addr() as u128;
    let name: [u8; 25] = core::array::from_fn(|index| {
        if index < 24 { b'a' + ((unique >> (4 * index)) & 15) as u8 } else { 0 }
    });
    // SAFETY: the paths are strings, `sem_init` has this type, and the mapping has room for a `sem_t`.
    unsafe {
        let init =
            libc::next::<unsafe extern "C" fn(*mut c_void, c_int, c_uint) -> c_int>(c"sem_init");
        let (init, draft) = (
            init.or_else(|| fail(libc::ENOSYS, None))?,
            locate(&mut room, b"draft.", name.as_ptr().cast())?,
        );
        libc::unlink(draft);
        let fd = Some(open(draft, O_RDWR | O_CREAT | O_EXCL, mode)).filter(|fd| *fd >= 0)?;
        libc::ftruncate(fd, SEMAPHORE_BYTES.into());
        let at = map(fd);
        let is_made = !at.is_null() && init(at, 1, value) == 0 && libc::link(draft, path) == 0;
        let errno = libc::errno();
        libc::unlink(draft);
        if !is_made && !at.is_null() {
            sem_close(at);
        }
        if is_made { Some(at) } else { fail(errno, None) }
    }
}

/// libc's is variadic, but its last two arguments arrive in the same registers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sem_open(
    name: *const c_char,
    flags: c_int,
    mode: c_uint,
    value: c_uint,
) -> *mut c_void {
    let (mut room, must_be_new) = ([0; _], flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL);
    // SAFETY: the name is a string, and so is the path.
    unsafe {
        let Some(path) = locate(&mut room, b"sem.", name) else { return null_mut() };
        loop {
            if !must_be_new {
                let fd = open(path, O_RDWR, 0);
                if fd >= 0 || libc::errno() != libc::ENOENT || flags & O_CREAT == 0 {
                    return map(fd);
                }
            }
            match make_semaphore(path, mode, value) {
                None if libc::errno() == libc::EEXIST && !must_be_new => {}
                made => return made.unwrap_or_default(),
            }
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sem_close(semaphore: *mut c_void) -> c_int {
    // SAFETY: it came from `sem_open`, and is not used again.
    unsafe { libc::munmap(semaphore, SEMAPHORE_BYTES.into()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sem_unlink(name: *const c_char) -> c_int {
    // SAFETY: the name is a string, and so is the path.
    unsafe { locate(&mut [0; _], b"sem.", name).map_or(-1, |path| libc::unlink(path)) }
}

/// Python's multiprocessing and joblib put files in `/dev/shm` themselves, unless it looks full.
unsafe fn describe(function: &CStr, path: *const c_char, counts: *mut [u64; 5]) -> c_int {
    // SAFETY: the path is a string, and a `statvfs` begins with five counts, the last two of free blocks.
    unsafe {
        let next =
            libc::next::<unsafe extern "C" fn(*const c_char, *mut [u64; 5]) -> c_int>(function);
        let outcome = next.map_or_else(|| fail(libc::ENOSYS, -1), |next| next(path, counts));
        if outcome == 0 && CStr::from_ptr(path) == c"/dev/shm" {
            ((*counts)[3], (*counts)[4]) = (0, 0);
        }
        outcome
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn statvfs(path: *const c_char, counts: *mut [u64; 5]) -> c_int {
    // SAFETY: the arguments are passed on.
    unsafe { describe(c"statvfs", path, counts) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn statvfs64(path: *const c_char, counts: *mut [u64; 5]) -> c_int {
    // SAFETY: the arguments are passed on, and on 64 bits the two functions are one.
    unsafe { statvfs(path, counts) }
}
