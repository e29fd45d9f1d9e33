//! The system calls that have no safe wrapper.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::process::Pid;

use super::filters::Pass;

pub fn check(returned: libc::c_int) -> io::Result<libc::c_int> {
    if returned == -1 { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

/// The kernel's Landlock ABI, or 0 without Landlock.
pub fn landlock_abi() -> u32 {
    const VERSION: libc::c_uint = 1;
    let no_ruleset = std::ptr::null::<libc::c_void>();
    // SAFETY: with this flag the kernel reads no memory and makes no descriptor.
    let abi =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, no_ruleset, 0usize, VERSION) };
    u32::try_from(abi).unwrap_or(0)
}

/// Children of this process leave no zombies, and their statuses are lost.
pub fn reap_children_automatically() {
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Gives every signal its default action, for commands to inherit, and blocks them all for this
/// process. The descriptor turns readable when a child ends.
pub fn block_signals_and_watch_children() -> io::Result<OwnedFd> {
    let mut set = MaybeUninit::<libc::sigset_t>::uninit();
    // SAFETY: `set` is filled before each use, default actions install no code, and the new
    // descriptor has no other owner.
    unsafe {
        libc::sigfillset(set.as_mut_ptr());
        check(libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), std::ptr::null_mut()))?;
        for signal in 1..=libc::SIGRTMAX() {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGCHLD);
        let fd = check(libc::signalfd(-1, set.as_ptr(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// Proof that this process has one thread, and so may fork.
pub struct SingleThreaded(());

impl SingleThreaded {
    /// The holder must start no thread afterwards.
    pub fn check() -> io::Result<Self> {
        match std::fs::read_dir("/proc/self/task")?.count() {
            1 => Ok(Self(())),
            _ => Err(io::Error::other("cannot fork from a process with threads")),
        }
    }

    /// Returns `None` in the child.
    pub fn fork(&self) -> Result<Option<Pid>, Errno> {
        // SAFETY: no other thread exists that could hold a lock.
        check(unsafe { libc::fork() }).map(Pid::from_raw).map_err(|_| last_errno())
    }
}

/// Keeps whatever the server's parent left open from reaching commands.
pub fn close_inherited_on_exec() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        if let Ok(fd @ 3..) = entry?.file_name().to_string_lossy().parse::<RawFd>() {
            // SAFETY: this only sets a flag, and fails harmlessly on a closed descriptor.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Signals every process that this one may.
pub fn signal_all(signal: libc::c_int) {
    // SAFETY: no memory is involved. The caller answers for whom its ids reach.
    unsafe { libc::kill(-1, signal) };
}

/// Locks or unlocks one byte of `file` until it is closed. False if another opener holds it.
pub fn lock_byte(file: impl AsFd, offset: u32, locked: bool) -> io::Result<bool> {
    // SAFETY: `flock` is plain integers, for which zero is valid.
    let mut range: libc::flock = unsafe { std::mem::zeroed() };
    range.l_type = i16::try_from(if locked { libc::F_WRLCK } else { libc::F_UNLCK }).unwrap_or(-1);
    range.l_start = offset.into();
    range.l_len = 1;
    // SAFETY: the descriptor is open, and `range` outlives the call.
    match check(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), libc::F_OFD_SETLK, &range) }) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        Err(error) => Err(error),
    }
}

pub fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::INVAL)
}

/// Sets this process's `RLIMIT_LOCKS`, past our own filter.
pub fn limit_locks(soft: u64, hard: Option<u64>, pass: Pass) -> Result<(), Errno> {
    let (limit, none) = ([soft, hard.unwrap_or(u64::MAX)], 0usize);
    let resource = libc::RLIMIT_LOCKS as usize;
    // SAFETY: an `rlimit64` is these two integers, which are only read.
    let set = unsafe {
        libc::syscall(libc::SYS_prlimit64, none, resource, limit.as_ptr(), none, none, pass.0)
    };
    if set == 0 { Ok(()) } else { Err(last_errno()) }
}

/// Keeps others of our uid out of this process's memory, past our own filter.
pub fn forbid_dumping(pass: Pass) -> io::Result<()> {
    let none = 0usize;
    // SAFETY: no memory is involved.
    unsafe {
        libc::syscall(libc::SYS_prctl, libc::PR_SET_DUMPABLE, none, none, none, none, pass.0)
    };
    let is_done =
        rustix::process::dumpable_behavior()? == rustix::process::DumpableBehavior::NotDumpable;
    is_done.then_some(()).ok_or_else(|| io::Error::other("the process stays dumpable"))
}

/// Runs `work` with this thread's file ids changed. Without `CAP_SYS_PTRACE`, only a process's own
/// ids open its entries in `/proc`.
pub fn as_owner<T>(uid: u32, gid: u32, work: impl FnOnce() -> T) -> T {
    // SAFETY: no memory is involved, and neither call reaches other threads.
    let switch = |uid, gid| unsafe {
        (libc::setfsuid(uid).cast_unsigned(), libc::setfsgid(gid).cast_unsigned())
    };
    let (own_uid, own_gid) = switch(uid, gid);
    let outcome = work();
    switch(own_uid, own_gid);
    outcome
}
