//! What this program does when it is run in a sandbox, or unconfined for comparison.

mod files;
mod hogs;
mod network;
mod processes;
#[allow(unsafe_code)]
mod sys;
mod victim;

use std::ffi::OsStr;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::files::FileAction;
pub use self::hogs::Hog;
pub use self::network::Way;
pub use self::sys::Facility;
pub use self::victim::{SECRET, VICTIM_FILE, Victim};

/// The first argument with which this program performs an action.
pub const WORD: &str = "act";
pub const OK: &str = "ok";
/// Whatever is to be killed ends by itself after this long, should that fail.
const LIFETIME: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub enum Action {
    Kernel,
    Parent,
    CountDescriptors,
    Idle,
    BeVictim,
    Stat(PathBuf),
    File(FileAction, PathBuf),
    UseTmpdir,
    MoveWithinHome,
    ControlDevice,
    /// Keeps exchanging the first with a link to the second.
    SwapWithLink(PathBuf, PathBuf),
    Link(PathBuf, PathBuf),
    ReadAncestorsEnvironment,
    FindVariable(String),
    /// Says whether any process's environment or arguments have this text, which is given reversed.
    SearchProcesses(String),
    Signal(i32),
    SignalParent,
    Trace(i32),
    ReadMemory(i32),
    BecomeUid(u32),
    GainPrivileges,
    ShedTag,
    CountProcesses(u32),
    /// Leaves descendants in sessions of their own, one of which keeps changing its pid.
    Escape,
    SignalAll {
        signal: i32,
        keeps_on: bool,
    },
    Use(Facility),
    BindTcp,
    ListenUnbound,
    BindUdp,
    Connect(Way, SocketAddr),
    ConnectByName(String, u16),
    ConnectAbstract(String),
    ConnectPath(PathBuf),
    /// Connects again and again, while another thread flips the port between these.
    SwapPorts(u16, u16),
    /// Opens connections and says so in a file. After the file `go`, says in `after` which still work.
    Hold {
        peers: Vec<SocketAddr>,
        udp: Option<SocketAddr>,
        hides: bool,
    },
    Hog(Hog),
}

/// Prints `ok`, the name of an errno, or what was asked.
pub fn perform(action: &OsStr) -> ExitCode {
    let Ok(action) = serde_json::from_slice(action.as_encoded_bytes()) else {
        return ExitCode::from(2);
    };
    let answer = match action {
        Action::Kernel => Ok(rustix::system::uname().release().to_string_lossy().into()),
        Action::Parent => Ok(std::os::unix::process::parent_id().to_string()),
        // Less the one that lists them.
        Action::CountDescriptors => {
            std::fs::read_dir("/proc/self/fd").map(|all| (all.count() - 1).to_string())
        }
        Action::CountProcesses(uid) => processes::count(uid).map(|count| count.to_string()),
        action => attempt(action).map(|()| OK.into()),
    };
    println!("{}", answer.unwrap_or_else(|error| errno_name(&error)));
    ExitCode::SUCCESS
}

fn attempt(action: Action) -> io::Result<()> {
    let exists =
        |is_so: bool| is_so.then_some(()).ok_or(io::Error::from_raw_os_error(libc::ENOENT));
    match action {
        Action::Kernel | Action::Parent | Action::CountDescriptors | Action::CountProcesses(_) => {
            Ok(())
        }
        Action::Idle => victim::idle(),
        Action::BeVictim => victim::be(),
        Action::Stat(path) => path.symlink_metadata().map(drop),
        Action::File(action, path) => files::attempt(action, &path),
        Action::UseTmpdir => files::use_tmpdir(),
        Action::MoveWithinHome => files::move_within_home(),
        Action::ControlDevice => sys::ask_entropy(&std::fs::File::open("/dev/urandom")?),
        Action::SwapWithLink(path, target) => files::swap_with_link(&path, &target),
        Action::Link(path, target) => std::os::unix::fs::symlink(target, path),
        Action::ReadAncestorsEnvironment => processes::read_ancestors_environment(),
        Action::FindVariable(name) => exists(std::env::var_os(name).is_some()),
        Action::SearchProcesses(text) => {
            exists(processes::search(&text.chars().rev().collect::<String>())?)
        }
        Action::Signal(pid) => processes::signal(pid),
        Action::SignalParent => {
            processes::signal(std::os::unix::process::parent_id().cast_signed())
        }
        Action::Trace(pid) => sys::trace(pid),
        Action::ReadMemory(pid) => sys::read_memory(pid),
        Action::BecomeUid(uid) => {
            Ok(rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(uid))?)
        }
        Action::GainPrivileges => processes::could_gain_privileges(),
        Action::ShedTag => processes::shed_tag(),
        Action::Escape => processes::escape(),
        Action::SignalAll { signal, keeps_on } => processes::signal_all(signal, keeps_on),
        Action::Use(facility) => sys::use_facility(facility),
        Action::BindTcp => std::net::TcpListener::bind("127.0.0.1:0").map(drop),
        Action::ListenUnbound => {
            network::listen_unbound(rustix::net::AddressFamily::INET).map(drop)
        }
        Action::BindUdp => network::bind_udp(),
        Action::Connect(way, peer) => network::connect(way, peer),
        Action::ConnectByName(name, port) => std::net::TcpStream::connect((name, port)).map(drop),
        Action::ConnectAbstract(name) => network::connect_abstract(&name),
        Action::ConnectPath(path) => std::os::unix::net::UnixStream::connect(path).map(drop),
        Action::SwapPorts(allowed, forbidden) => sys::connect_while_swapping(allowed, forbidden),
        Action::Hold { peers, udp, hides } => network::hold(&peers, udp, hides),
        Action::Hog(hog) => hogs::be(hog),
    }
}

fn errno_name(error: &io::Error) -> String {
    macro_rules! names {
        ($($name:ident)*) => {
            match error.raw_os_error() {
                $(Some(libc::$name) => stringify!($name).into(),)*
                _ => error.to_string(),
            }
        };
    }
    names!(EACCES EAFNOSUPPORT EAGAIN ECONNREFUSED ECONNRESET EDQUOT ENOENT ENOSYS EOPNOTSUPP EPERM EPIPE EPROTONOSUPPORT ESRCH EXDEV)
}

/// In one step, as someone is waiting for it.
fn leave_file(name: &str, content: &str) -> io::Result<()> {
    std::fs::write("staged", content)?;
    std::fs::rename("staged", name)
}
