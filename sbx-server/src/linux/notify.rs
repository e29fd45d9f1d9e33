//! Seccomp user notification: system calls of a sandbox that wait for our answer.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::Pid;

use super::sys::check;

/// Installs a filter that notifies, and returns its listener.
pub fn install(program: &[seccompiler::sock_filter]) -> io::Result<OwnedFd> {
    let len = u16::try_from(program.len()).map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: seccompiler's instructions have the kernel's layout and are only read, and the new
    // descriptor has no other owner.
    unsafe {
        let fd = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
        Ok(OwnedFd::from_raw_fd(check(i32::try_from(fd).unwrap_or(-1))?))
    }
}

/// One waiting call.
pub struct Call {
    listener: Arc<OwnedFd>,
    id: u64,
    pub thread: Pid,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
}

/// `request` must be one that takes a `T`.
unsafe fn control<T>(listener: impl AsFd, request: libc::Ioctl, data: &mut T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the type, and `data` outlives the call.
    check(unsafe { libc::ioctl(listener.as_fd().as_raw_fd(), request, std::ptr::from_mut(data)) })
}

impl Call {
    /// Fails if the caller has been interrupted since the listener turned readable.
    pub fn receive(listener: &Arc<OwnedFd>) -> io::Result<Self> {
        // SAFETY: it is plain integers, which the kernel wants zeroed and then fills in.
        let notice = unsafe {
            let mut notice: libc::seccomp_notif = std::mem::zeroed();
            control(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice)?;
            notice
        };
        Ok(Self {
            listener: listener.clone(),
            id: notice.id,
            thread: Pid::from_raw(notice.pid.cast_signed()).ok_or(Errno::SRCH)?,
            number: notice.data.nr.into(),
            arguments: notice.data.args,
        })
    }

    /// The kernel takes the lower half of an `int` argument.
    #[expect(clippy::cast_possible_truncation)]
    pub fn int(&self, argument: usize) -> i32 {
        self.arguments[argument] as i32
    }

    /// Whether `thread` has been this caller all along, and not a later owner of its id.
    pub fn is_waiting(&self) -> bool {
        // SAFETY: this request takes an id.
        unsafe { control(&self.listener, libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { self.id }) }
            .is_ok()
    }

    pub fn answer(&self, outcome: Result<(), Errno>) {
        self.respond(outcome.err().map_or(0, |errno| -errno.raw_os_error()), 0);
    }

    /// Lets the kernel run the call, with whatever its memory and descriptors hold by then.
    pub fn proceed(&self) {
        self.respond(0, u32::try_from(libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE).unwrap_or(0));
    }

    /// The caller may be gone.
    fn respond(&self, error: i32, flags: u32) {
        let mut response = libc::seccomp_notif_resp { id: self.id, val: 0, error, flags };
        // SAFETY: this request takes a response.
        let _ = unsafe { control(&self.listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Answers with a copy of `fd`, and returns its number in the caller.
    pub fn answer_with(&self, fd: BorrowedFd<'_>, closes_on_exec: bool) -> io::Result<i32> {
        let mut addition = libc::seccomp_notif_addfd {
            id: self.id,
            flags: u32::try_from(libc::SECCOMP_ADDFD_FLAG_SEND).unwrap_or(0),
            srcfd: fd.as_raw_fd().cast_unsigned(),
            newfd: 0,
            newfd_flags: if closes_on_exec { libc::O_CLOEXEC.cast_unsigned() } else { 0 },
        };
        // SAFETY: this request takes an addition.
        unsafe { control(&self.listener, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut addition) }
    }
}
