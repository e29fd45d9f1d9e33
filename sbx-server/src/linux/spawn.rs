//! Starting one command from a supervisor, at the cost of a bare `posix_spawn`.
//!
//! `posix_spawn` itself cannot set the real uid or a limit. The child here shares our memory
//! until it executes, so everything is prepared first and the child makes only system calls.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, Signal, Uid};

pub struct Plan<'a> {
    /// The files to try, in the order of `PATH`.
    pub candidates: &'a [CString],
    pub argv: &'a [CString],
    pub env: &'a [CString],
    pub cwd: &'a Option<CString>,
    /// None of them may be descriptor 0, 1 or 2.
    pub stdio: [BorrowedFd<'a>; 3],
    pub limits: &'a [(Resource, Rlimit)],
    /// Becomes the real, effective and saved uid.
    pub uid: Option<Uid>,
}

#[derive(Debug, Clone, Copy)]
pub enum Failure {
    Setup(Errno),
    Cwd(Errno),
    Exec(Errno),
}

struct Shared<'a> {
    plan: &'a Plan<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<Failure>,
}

#[repr(align(16))]
struct Stack(#[expect(dead_code, reason = "only its room is used")] [u8; 32 * 1024]);

/// The caller must have one thread, with every signal blocked and none handled. The child of a
/// failed start is left for it to reap.
pub fn spawn(plan: &Plan<'_>) -> Result<Pid, Failure> {
    let pointers = |strings: &[CString]| {
        strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let mut shared =
        Shared { plan, argv: pointers(plan.argv), env: pointers(plan.env), failure: None };
    let mut stack = MaybeUninit::<Stack>::uninit();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the child runs on `stack`, which grows down from its end. CLONE_VFORK suspends us
    // until it has executed or exited, so `stack` and `shared` outlive its use of them.
    let pid = unsafe {
        libc::clone(child, stack.as_mut_ptr().add(1).cast(), flags, (&raw mut shared).cast())
    };
    match (Pid::from_raw(pid.max(0)), shared.failure) {
        (None, _) => Err(Failure::Setup(last_errno())),
        (Some(_), Some(failure)) => Err(failure),
        (Some(pid), None) => Ok(pid),
    }
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passed a live `Shared`, and is suspended.
    let shared = unsafe { &mut *shared.cast::<Shared<'_>>() };
    shared.failure = Some(match prepare(shared.plan) {
        Ok(()) => Failure::Exec(execute(shared)),
        Err(failure) => failure,
    });
    127
}

fn prepare(plan: &Plan<'_>) -> Result<(), Failure> {
    let identity = || {
        let [stdin, stdout, stderr] = plan.stdio;
        rustix::stdio::dup2_stdin(stdin)?;
        rustix::stdio::dup2_stdout(stdout)?;
        rustix::stdio::dup2_stderr(stderr)?;
        rustix::process::setpgid(None, None)?;
        for (resource, limit) in plan.limits {
            rustix::process::setrlimit(*resource, *limit)?;
        }
        if let Some(uid) = plan.uid {
            rustix::thread::set_thread_res_uid(uid, uid, uid)?;
        }
        // Without its supervisor a command could be neither awaited nor killed.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
    };
    identity().map_err(Failure::Setup)?;
    plan.cwd.as_deref().map_or(Ok(()), rustix::process::chdir).map_err(Failure::Cwd)
}

/// Returns only if no candidate could be executed, with the most telling error.
fn execute(shared: &Shared<'_>) -> Errno {
    let mut none = MaybeUninit::<libc::sigset_t>::uninit();
    // SAFETY: `none` is filled before it is used. No signal has a handler to run on this stack.
    unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), std::ptr::null_mut());
    }
    let mut reported = Errno::NOENT;
    for file in shared.plan.candidates {
        // SAFETY: both arrays end in null and point into the plan's strings.
        unsafe { libc::execve(file.as_ptr(), shared.argv.as_ptr(), shared.env.as_ptr()) };
        match last_errno() {
            Errno::NOENT | Errno::NOTDIR => {}
            // A directory of PATH that we cannot search does not make a missing program "denied".
            Errno::ACCESS if rustix::fs::stat(file.as_c_str()).is_err() => {}
            Errno::ACCESS => reported = Errno::ACCESS,
            other => return other,
        }
    }
    reported
}

fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL)
}
