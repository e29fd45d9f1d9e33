//! The system calls that have no safe wrapper.

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};

use rustix::net::{AddressFamily, SocketType, netlink};
use serde::{Deserialize, Serialize};

fn check<T: PartialEq + From<i8>>(returned: T) -> io::Result<T> {
    if returned == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

/// Returns true in the child.
pub fn fork() -> io::Result<bool> {
    // SAFETY: the actions that fork have started no thread.
    check(unsafe { libc::fork() }).map(|pid| pid == 0)
}

pub fn signal_all(signal: i32) {
    // SAFETY: no memory is involved. The caller answers for whom its uid reaches.
    unsafe { libc::kill(-1, signal) };
}

/// Without stopping it. Our exit detaches.
pub fn trace(pid: i32) -> io::Result<()> {
    // SAFETY: this request uses neither pointer.
    check(unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid, null_mut::<u8>(), null_mut::<u8>()) })
        .map(drop)
}

/// The kernel checks who asks before it finds that nothing is at address 0.
pub fn read_memory(pid: i32) -> io::Result<()> {
    let mut byte = 0u8;
    let ours = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let theirs = libc::iovec { iov_base: null_mut(), iov_len: 1 };
    // SAFETY: at most one byte is written, to `byte`.
    match check(unsafe { libc::process_vm_readv(pid, &raw const ours, 1, &raw const theirs, 1, 0) })
    {
        Err(error) if error.raw_os_error() != Some(libc::EFAULT) => Err(error),
        _ => Ok(()),
    }
}

/// By its name, as opening it would need another right.
pub fn truncate(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` is a C string.
    check(unsafe { libc::truncate(path.as_ptr(), 1) }).map(drop)
}

pub fn ask_entropy(device: &std::fs::File) -> io::Result<()> {
    let (request, mut bits) = (libc::_IOR::<libc::c_int>(u32::from(b'R'), 0), 0);
    // SAFETY: `RNDGETENTCNT` writes one integer.
    check(unsafe { libc::ioctl(device.as_raw_fd(), request, &raw mut bits) }).map(drop)
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Facility {
    SharedMemory,
    Semaphore,
    MessageQueue,
    PosixQueue,
    Keyring,
    IoUring,
    UserNetlink,
}

/// Makes one of its own, and removes it.
pub fn use_facility(facility: Facility) -> io::Result<()> {
    let queue = CString::new(format!("/sbx-isolation-{}", std::process::id()))?;
    let (private, mode) = (libc::IPC_PRIVATE, libc::IPC_CREAT | 0o600);
    let mut ring = [0u32; 30];
    // SAFETY: the pointers are null, C strings, or `ring`, which has the size of `io_uring_params`.
    unsafe {
        match facility {
            Facility::SharedMemory => check(libc::shmctl(
                check(libc::shmget(private, 1, mode))?,
                libc::IPC_RMID,
                null_mut(),
            ))
            .map(drop),
            Facility::Semaphore => {
                check(libc::semctl(check(libc::semget(private, 1, mode))?, 0, libc::IPC_RMID))
                    .map(drop)
            }
            Facility::MessageQueue => {
                check(libc::msgctl(check(libc::msgget(private, mode))?, libc::IPC_RMID, null_mut()))
                    .map(drop)
            }
            Facility::PosixQueue => {
                // Under Landlock alone the open fails, but the name has been made.
                let opened = check(libc::mq_open(
                    queue.as_ptr(),
                    libc::O_CREAT | libc::O_EXCL,
                    0o600,
                    null_mut::<u8>(),
                ));
                check(libc::mq_unlink(queue.as_ptr())).or(opened).map(drop)
            }
            Facility::Keyring => {
                // This keyring ends with the process.
                let keyring = libc::c_long::from(libc::KEY_SPEC_PROCESS_KEYRING);
                check(libc::syscall(
                    libc::SYS_add_key,
                    c"user".as_ptr(),
                    queue.as_ptr(),
                    c"x".as_ptr(),
                    1usize,
                    keyring,
                ))
                .map(drop)
            }
            Facility::IoUring => {
                check(libc::syscall(libc::SYS_io_uring_setup, 1usize, ring.as_mut_ptr())).map(drop)
            }
            Facility::UserNetlink => Ok(rustix::net::socket(
                AddressFamily::NETLINK,
                SocketType::RAW,
                Some(netlink::USERSOCK),
            )
            .map(drop)?),
        }
    }
}

/// Succeeds if both a connect and a denial were seen. Where the connects went is for the listeners to say.
pub fn connect_while_swapping(allowed: u16, forbidden: u16) -> io::Result<()> {
    // A `sockaddr_in` of 127.0.0.1, whose second word is the port.
    let words =
        [u16::try_from(libc::AF_INET).unwrap_or(0), 0, 0x7f00u16.to_be(), 1u16.to_be(), 0, 0, 0, 0];
    let (address, is_over) = (words.map(AtomicU16::new), AtomicBool::new(false));
    let mut outcomes = [0; 2];
    std::thread::scope(|threads| {
        threads.spawn(|| {
            while !is_over.load(Relaxed) {
                [allowed, forbidden]
                    .iter()
                    .for_each(|port| address[1].store(std::hint::black_box(port.to_be()), Relaxed));
            }
        });
        for _ in 0..5000 {
            let Ok(socket) = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)
            else {
                break;
            };
            // SAFETY: the kernel reads 16 bytes, which `address` has.
            let connected =
                unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), 16) };
            outcomes[usize::from(connected == 0)] += 1;
            if outcomes.iter().all(|count| *count >= 50) {
                break;
            }
        }
        is_over.store(true, Relaxed);
    });
    outcomes
        .iter()
        .all(|count| *count > 0)
        .then_some(())
        .ok_or_else(|| io::Error::other(format!("denied and connected: {outcomes:?}")))
}
