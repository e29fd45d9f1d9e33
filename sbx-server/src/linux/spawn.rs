//! Starting one command from a supervisor, for less than a bare `posix_spawn`.
//!
//! As with `vfork`, the child borrows our memory and we sleep until it has executed or ended.
//! Unlike `posix_spawn`, it can set its real uid and its limits, and it can be made before its
//! command is known. `vfork` itself would count each such wait into the load average.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{Mode, OFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Resource, Rlimit, Signal, Uid, WaitId, WaitIdOptions};
use rustix::thread::futex;

use super::descendants;
use super::filters::Pass;
use super::invocation::{CStrings, Failure, Invocation, Step};
use super::sys::last_errno;
use crate::seams::User;

const NICE: i32 = 10;
/// How often a supervisor looks whether its sandbox has stopped a child that has yet to execute.
const STOP_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// What a child needs, whatever its command. None of the descriptors may be 0, 1 or 2.
pub struct Setting<'a> {
    pub null: BorrowedFd<'a>,
    /// The child's ends for stdin, stdout and stderr, used if the command asks for them.
    pub pipes: [BorrowedFd<'a>; 3],
    /// In a pool: the real, effective and saved uid, and how many processes it may have.
    pub member: Option<(Uid, u64)>,
    /// The sandbox has no other process.
    pub is_alone: bool,
    pub supervisor: Pid,
    pub pass: Pass,
}

/// Far more than the child uses. Only the pages that it touches cost memory.
pub struct Stack(Box<[MaybeUninit<u128>]>);

impl Stack {
    pub fn new() -> Self {
        Self(Box::new_uninit_slice(16 * 1024))
    }
}

struct Shared<'a> {
    setting: &'a Setting<'a>,
    wait_for_command: &'a mut dyn FnMut() -> Option<Invocation>,
    invocation: Option<Invocation>,
    /// Here, because the child never returns to free them.
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<Failure>,
}

pub type Attempt = (Invocation, Result<Pid, Failure>);

/// Makes a child that calls `wait_for_command` and executes the result.
///
/// For a tool it executes nothing, and ends.
///
/// The caller must have one thread, with every signal blocked and none handled, and must reap the
/// child. `None` means that the child got no command or was killed while it waited, perhaps in the
/// middle of changing our memory: the caller should exit.
pub fn spawn(
    stack: &mut Stack,
    setting: &Setting<'_>,
    wait_for_command: &mut dyn FnMut() -> Option<Invocation>,
) -> Result<Option<Attempt>, Errno> {
    let (argv, env) = (Vec::new(), Vec::new());
    let mut shared =
        Shared { setting, wait_for_command, invocation: None, argv, env, failure: None };
    // The kernel zeroes this, and wakes us, when the child lets go of our memory.
    let borrowed = AtomicU32::new(1);
    let flags = libc::CLONE_VM | libc::CLONE_CHILD_CLEARTID | libc::SIGCHLD;
    let (top, unused) = (stack.0.as_mut_ptr_range().end, std::ptr::null_mut::<c_void>());
    // SAFETY: the child has a stack of its own. Until it lets go, we only make raw system
    // calls that touch neither the heap nor thread-local storage, so it may use both in our place.
    let pid = unsafe {
        libc::clone(
            child,
            top.cast(),
            flags,
            (&raw mut shared).cast(),
            unused,
            unused,
            borrowed.as_ptr(),
        )
    };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(last_errno)?;
    while borrowed.load(Ordering::Acquire) != 0 {
        let timeout = (!setting.is_alone).then_some(&STOP_CHECK);
        let is_late =
            futex::wait(&borrowed, futex::Flags::empty(), 1, timeout) == Err(Errno::TIMEDOUT);
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG;
        if is_late && matches!(rustix::process::waitid(WaitId::Pid(pid), stopped), Ok(Some(_))) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
    }
    if shared.failure.is_some()
        || shared.invocation.as_ref().is_some_and(|asked| asked.tool.is_some())
    {
        // Until it is reaped, it counts as one of the sandbox's processes.
        let _ = rustix::process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED);
    }
    Ok(shared.invocation.map(|invocation| (invocation, shared.failure.map_or(Ok(pid), Err))))
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passed a live `Shared`, and leaves it alone until we are gone.
    let shared = unsafe { &mut *shared.cast::<Shared<'_>>() };
    let prepared = prepare(shared.setting.member.is_some(), shared.setting.supervisor);
    if prepared == Err(Errno::SRCH) {
        // While we held its socket open, the server would not learn that the supervisor is gone.
        return 1;
    }
    let Some(invocation) = (shared.wait_for_command)() else { return 1 };
    let pointers =
        |strings: &CStrings| strings.iter().map(|s| s.as_ptr()).chain([std::ptr::null()]).collect();
    (shared.argv, shared.env) = (pointers(&invocation.argv), pointers(&invocation.env));
    // From here on the sandbox may be able to kill us, so the heap is left alone.
    let invocation = &*shared.invocation.insert(invocation);
    if invocation.tool.is_some() {
        return 0;
    }
    let entered = prepared
        .and_then(|()| become_command(shared.setting, invocation))
        .map_err(|errno| Step::Setup.failed(errno))
        .and_then(|()| {
            invocation
                .cwd
                .iter()
                .try_for_each(rustix::process::chdir)
                .map_err(|e| Step::Cwd.failed(e))
        });
    shared.failure = entered
        .err()
        .or_else(|| Some(Step::Exec.failed(execute(invocation, &shared.argv, &shared.env))));
    127
}

/// `SRCH` if the supervisor has died already.
pub fn prepare(is_pooled: bool, supervisor: Pid) -> Result<(), Errno> {
    if is_pooled {
        // However busy sandboxes are, the server must get to measure them and a supervisor to end them.
        rustix::process::setpriority_process(
            None,
            rustix::process::getpriority_process(None)?.max(NICE),
        )?;
    }
    // Without its supervisor a command could be neither awaited nor killed.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::process::getppid() != Some(supervisor) {
        return Err(Errno::SRCH);
    }
    rustix::process::setpgid(None, None)
}

fn become_command(setting: &Setting<'_>, invocation: &Invocation) -> Result<(), Errno> {
    let terminal = invocation.terminal.iter().next().map(take_terminal).transpose()?;
    let streams = [0, 1, 2].map(|index| match &terminal {
        Some(terminal) => terminal.as_fd(),
        None if invocation.pipes()[index] => setting.pipes[index],
        None => setting.null,
    });
    take_streams(streams)?;
    descendants::tag_self(invocation.id, setting.pass)?;
    let limit = |resource, soft, hard| {
        rustix::process::setrlimit(resource, Rlimit { current: Some(soft), maximum: Some(hard) })
    };
    if invocation.allowance.is_overdrawn {
        limit(Resource::Fsize, 0, 0)?;
    }
    let Some((uid, processes)) = setting.member else {
        return invocation.user.iter().try_for_each(|user| become_user(user, setting, invocation));
    };
    // A fork may go one past the quota, which is how the meter knows. A command that we start
    // must not: the kernel notes at a change of uid how many others there are, and says so at exec.
    limit(
        Resource::Nproc,
        if setting.is_alone { processes + 1 } else { processes - 1 },
        processes + 1,
    )?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    if setting.is_alone {
        return Ok(());
    }
    let nothing = [c"".as_ptr(), std::ptr::null()];
    // SAFETY: the array ends in null. A directory cannot be executed, so this always returns.
    unsafe { libc::execve(c"/".as_ptr(), nothing.as_ptr(), nothing.as_ptr()) };
    match last_errno() {
        Errno::AGAIN => Err(Errno::AGAIN),
        _ => limit(Resource::Nproc, processes + 1, processes + 1),
    }
}

pub fn take_streams([stdin, stdout, stderr]: [BorrowedFd<'_>; 3]) -> Result<(), Errno> {
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)
}

fn take_terminal(path: &CStr) -> Result<std::os::fd::OwnedFd, Errno> {
    // The leader of a group cannot start a session. Our parent leads a group too.
    rustix::process::setpgid(None, rustix::process::getppid())?;
    rustix::process::setsid()?;
    let terminal =
        rustix::fs::open(path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::process::ioctl_tiocsctty(&terminal).map(|()| terminal)
}

/// Only in a dedicated sandbox, whose commands could harm our heap anyway.
fn become_user(user: &User, setting: &Setting<'_>, invocation: &Invocation) -> Result<(), Errno> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    // So that it can reopen them as `/dev/stdout`.
    for (pipe, _) in setting.pipes.iter().zip(invocation.pipes()).filter(|(_, is_used)| *is_used) {
        rustix::fs::fchown(pipe, Some(uid), Some(gid))?;
    }
    let groups: Vec<Gid> = user.groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
    match rustix::thread::set_thread_groups(&groups) {
        // A job that maps a single uid may not, and has no other groups to drop.
        Err(Errno::PERM) if uid == rustix::process::geteuid() => {}
        outcome => outcome?,
    }
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    // A change of the effective uid clears it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
}

/// Returns only if no candidate could be executed, with the most telling error.
fn execute(invocation: &Invocation, argv: &[*const c_char], env: &[*const c_char]) -> Errno {
    let mut none = MaybeUninit::<libc::sigset_t>::uninit();
    // SAFETY: `none` is filled before it is used. No signal has a handler to run on this stack.
    unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), std::ptr::null_mut());
    }
    let mut reported = Errno::NOENT;
    for file in invocation.candidates.iter() {
        // SAFETY: both arrays end in null and point into the invocation's strings.
        unsafe { libc::execve(file.as_ptr(), argv.as_ptr(), env.as_ptr()) };
        match last_errno() {
            Errno::NOENT | Errno::NOTDIR => {}
            // A directory of PATH that we cannot search does not make a missing program "denied".
            Errno::ACCESS if rustix::fs::stat(file).is_err() => {}
            Errno::ACCESS => reported = Errno::ACCESS,
            other => return other,
        }
    }
    reported
}
