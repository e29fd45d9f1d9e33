//! The broker: it makes a sandbox's IP sockets, and connects them on the sandbox's behalf.
//!
//! Landlock denies the sandbox every TCP connect. The broker connects its own handle on the socket
//! to its own copy of the address, so swapping either after the check gains nothing. Whatever it
//! does not recognise goes on to the kernel, and there meets Landlock.

mod address;
mod gate;
mod handle;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::Timespec;
use rustix::io::Errno;
use rustix::process::Resource;
use sbx_io::lock;
use sbx_protocol::network::Rules;

pub use self::address::GuardedPorts;
pub use self::gate::Gate;
use super::meter::Account;
use super::notify::Call;
use super::sys;

/// A socket that the sandbox has closed stays open for up to this long.
const RELEASE_EVERY: Duration = Duration::from_millis(20);

pub struct Broker {
    /// Only on a host.
    guarded: Option<GuardedPorts>,
    /// By uid on a host. A dedicated sandbox's is under `None`, whatever uids it takes.
    gates: Mutex<HashMap<Option<u32>, Weak<Gate>>>,
    /// Our handles may take half of the server's descriptors.
    most_sockets: u64,
    sockets: AtomicU64,
}

impl Broker {
    pub fn new(guarded: Option<GuardedPorts>) -> Arc<Self> {
        let most_sockets =
            rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
        Arc::new(Self {
            guarded,
            gates: Mutex::default(),
            most_sockets,
            sockets: AtomicU64::new(0),
        })
    }

    pub fn open_gate(
        self: &Arc<Self>,
        account: Option<Arc<Account>>,
        rules: Option<Rules>,
    ) -> Arc<Gate> {
        let uid = account.as_ref().map(|account| account.uid);
        let gate = Arc::new(Gate::new(self.clone(), account, rules));
        lock(&self.gates).insert(uid, Arc::downgrade(&gate));
        gate
    }

    fn close_gate(&self, uid: Option<u32>) {
        let mut gates = lock(&self.gates);
        if gates.get(&uid).is_some_and(|gate| gate.strong_count() == 0) {
            gates.remove(&uid);
        }
    }

    /// Answers in a thread of its own, until no process has that filter any more.
    pub fn listen(self: Arc<Self>, listener: OwnedFd) -> io::Result<()> {
        crate::blocking::in_background(Box::new(move || self.serve(&Arc::new(listener))))
    }

    fn serve(&self, listener: &Arc<OwnedFd>) {
        let (mut holding, mut released) = (Vec::<Weak<Gate>>::new(), Instant::now());
        loop {
            let mut ready = [PollFd::new(listener, PollFlags::IN)];
            let timeout = Timespec::try_from(RELEASE_EVERY).ok().filter(|_| !holding.is_empty());
            let _ = rustix::event::poll(&mut ready, timeout.as_ref());
            if ready[0].revents().contains(PollFlags::HUP) {
                return;
            }
            if ready[0].revents().contains(PollFlags::IN)
                && let Ok(call) = Call::receive(listener)
                && let Some(gate) = self.dispatch(call).as_ref().map(Arc::downgrade)
                && !holding.iter().any(|known| known.ptr_eq(&gate))
            {
                holding.push(gate);
            }
            if released.elapsed() >= RELEASE_EVERY {
                holding.retain(|gate| gate.upgrade().is_some_and(|gate| gate.release_closed()));
                released = Instant::now();
            }
        }
    }

    /// Returns the caller's gate.
    fn dispatch(&self, call: Call) -> Option<Arc<Gate>> {
        let owner = std::fs::metadata(format!("/proc/{}", call.thread.as_raw_pid())).ok();
        let gate = owner.as_ref().and_then(|owner| {
            lock(&self.gates).get(&self.guarded.as_ref().map(|_| owner.uid()))?.upgrade()
        });
        let Some((gate, owner)) = gate.zip(owner) else {
            call.answer(Err(Errno::ACCESS));
            return None;
        };
        match call.number {
            libc::SYS_socket => gate.make_socket(&call, (owner.uid(), owner.gid())),
            libc::SYS_connect => {
                match sys::as_owner(owner.uid(), owner.gid(), || address::of_connect(&call)) {
                    Some((socket, peer)) => gate.connect(call, socket, peer),
                    None => call.proceed(),
                }
            }
            _ => gate.allocate(call),
        }
        Some(gate)
    }
}
