//! The job's first process, from its birth in new namespaces until it becomes the job's command.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::fs::Mode;
use rustix::process::{DumpableBehavior, Gid, Signal, Uid};
use sbx_io::Doing;
use sbx_io::fd_passing::{self, Inbox};
use sbx_protocol::job_settings::SERVER_PROGRAM;
use sbx_protocol::os_text;

use super::keeper::Plan;
use super::network::Resolver;
use super::{IdMap, privileges, root, sys};

pub type Built = Result<(), String>;

/// Waits for its uid map, builds the job, reports, and waits for its network.
pub fn run(plan: &Plan, resolver: &Resolver, server: &File, keeper: &UnixStream) -> ! {
    let mut inbox = Inbox::default();
    let mut steps = || -> io::Result<Infallible> {
        inbox.receive_blocking::<()>(keeper)?;
        let built: Built = build(plan, resolver).map_err(|error| error.to_string());
        fd_passing::send(keeper, &built, &[])?;
        built.map_err(io::Error::other)?;
        inbox.receive_blocking::<()>(keeper)?;
        privileges::drop_to_those_of_a_job()?;
        Err(command(plan, server).exec()).doing("running the job's command")
    };
    let Err(error) = steps();
    eprintln!("sbx: {error}");
    std::process::exit(127)
}

fn build(plan: &Plan, resolver: &Resolver) -> io::Result<()> {
    // Before any mount: an overlay reads its lower files with the ids of whoever mounted it.
    if !matches!(plan.ids, IdMap::Own) {
        rustix::thread::set_thread_groups(&[]).doing("dropping groups")?;
    }
    rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)
        .doing("taking the job's gid")?;
    rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)
        .doing("taking the job's uid")?;
    // A change of uid clears both. The keeper and pasta still have to reach our namespaces.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::process::setsid()?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    rustix::system::sethostname(plan.id.as_str().as_bytes()).doing("naming the job")?;
    sys::bring_up_loopback().doing("bringing up loopback")?;
    // An HF Job cannot make namespaces, and all but user namespaces need a capability that we drop.
    std::fs::write("/proc/sys/user/max_user_namespaces", "0")
        .doing("forbidding user namespaces")?;
    root::enter(plan, resolver)
}

fn command(plan: &Plan, server: &File) -> Command {
    let os = |text: &String| OsString::from_vec(os_text::decode(text));
    let mut command = match plan.command.as_deref().and_then(<[String]>::split_first) {
        Some((program, args)) => {
            let mut command = Command::new(os(program));
            command.args(args.iter().map(os));
            command
        }
        None => {
            let mut command = Command::new(format!("/proc/self/fd/{}", server.as_raw_fd()));
            command.arg0(SERVER_PROGRAM);
            command
        }
    };
    command.env_clear().envs(plan.env.iter().map(|(name, value)| (os(name), os(value))));
    command.stdin(Stdio::null());
    command
}
