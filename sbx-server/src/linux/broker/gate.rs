//! One sandbox's side of the broker: its rules, and a handle on each of its IP sockets.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType};
use rustix::process::Pid;
use sbx_io::lock;
use sbx_protocol::network::Rules;

use super::Broker;
use super::handle::Handle;
use crate::linux::meter::Account;
use crate::linux::notify::Call;
use crate::linux::peer::Peer;
use crate::linux::{procfs, sys};

/// Calls of one sandbox that may be blocked in threads of ours.
const WORKERS: u32 = 256;

/// With no more sockets than this, closed ones are released before each new one is made, so that
/// a peer sees the end of one connection before the next.
const FEW: usize = 32;
/// After this many new sockets, closed ones are released whatever that costs.
const MANY: usize = 128;
/// How many descriptors are searched for sockets that have moved.
const SEARCHED: usize = 8192;
/// Searches that take longer get a tenth of the broker's time, which all sandboxes share.
const CHEAP: Duration = Duration::from_millis(1);
/// How many addresses one socket may be tried with.
const PEERS: usize = 16;

pub struct Gate {
    broker: Arc<Broker>,
    /// Only in a pool.
    account: Option<Arc<Account>>,
    supervisor: Mutex<Option<Peer>>,
    workers: AtomicU32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` is unrestricted.
    rules: Option<Rules>,
    /// By inode.
    sockets: BTreeMap<u64, Socket>,
    /// An epoll set, never waited on. It lists each socket for as long as anyone has it open.
    alive: Option<OwnedFd>,
    rests_until: Option<Instant>,
    made_since_release: usize,
}

struct Socket {
    /// Shared with each connect that is under way.
    handle: Arc<Handle>,
    is_tcp: bool,
    /// Where the sandbox last had it, and with which ids that can be seen.
    seen_at: (Pid, RawFd),
    owner: (u32, u32),
    peers: Vec<SocketAddr>,
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.broker.close_gate(self.account.as_ref().map(|account| account.uid));
    }
}

impl Gate {
    pub(super) fn new(
        broker: Arc<Broker>,
        account: Option<Arc<Account>>,
        rules: Option<Rules>,
    ) -> Self {
        let state = Mutex::new(State { rules, ..State::default() });
        Self { broker, account, supervisor: Mutex::default(), workers: AtomicU32::new(0), state }
    }

    pub fn follow(&self, supervisor: Peer) {
        *lock(&self.supervisor) = Some(supervisor);
    }

    pub(super) fn make_socket(&self, call: &Call, owner: (u32, u32)) {
        let (held, made) = {
            let state = lock(&self.state);
            (state.sockets.len(), state.made_since_release)
        };
        if held <= FEW || made >= MANY {
            self.release_closed();
        }
        if let Err(error) = self.try_socket(call, owner) {
            call.answer(Err(Errno::from_io_error(&error).unwrap_or(Errno::IO)));
        }
    }

    fn try_socket(&self, call: &Call, owner: (u32, u32)) -> io::Result<()> {
        let mut state = lock(&self.state);
        let kind = call.int(1) & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        let kind = match (kind, call.int(2)) {
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => SocketType::STREAM,
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) if state.rules.is_none() => SocketType::DGRAM,
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => return Err(Errno::ACCESS.into()),
            // Such as MPTCP and SCTP, which Landlock does not see.
            _ => return Err(Errno::PROTONOSUPPORT.into()),
        };
        let share = if self.account.is_some() { 4 } else { 1 };
        let most = self.broker.most_sockets;
        if state.sockets.len() as u64 >= most / share || self.broker.sockets.load(Relaxed) >= most {
            return Err(Errno::NFILE.into());
        }
        let family =
            if call.int(0) == libc::AF_INET { AddressFamily::INET } else { AddressFamily::INET6 };
        let mut flags = SocketFlags::CLOEXEC;
        flags.set(SocketFlags::NONBLOCK, call.int(1) & libc::SOCK_NONBLOCK != 0);
        let fd = sys::as_owner(owner.0, owner.1, || {
            rustix::net::socket_with(family, kind, flags, None)
        })?;
        let inode = rustix::fs::fstat(&fd)?.st_ino;
        let alive =
            state.alive.take().map_or_else(|| epoll::create(epoll::CreateFlags::CLOEXEC), Ok)?;
        epoll::add(
            state.alive.insert(alive),
            &fd,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::ONESHOT,
        )?;
        let seen_at =
            (call.thread, call.answer_with(fd.as_fd(), call.int(1) & libc::SOCK_CLOEXEC != 0)?);

        let (handle, is_tcp) =
            (Arc::new(Handle::new(fd, self.broker.clone())), kind == SocketType::STREAM);
        let socket = Socket { handle, is_tcp, seen_at, owner, peers: Vec::new() };
        state.sockets.insert(inode, socket);
        state.made_since_release += 1;
        Ok(())
    }

    pub(super) fn connect(self: &Arc<Self>, call: Call, inode: u64, peer: SocketAddr) {
        let is_guarded = self.broker.guarded.as_ref().is_some_and(|ports| ports.include(peer));
        let mut state = lock(&self.state);
        let is_allowed = !is_guarded && state.rules.as_ref().is_none_or(|rules| rules.allow(peer));
        let Some(socket) = state.sockets.get_mut(&inode).filter(|socket| socket.is_tcp) else {
            return call.proceed();
        };
        let is_new = !socket.peers.contains(&peer);
        if !is_allowed || (is_new && socket.peers.len() == PEERS) {
            return call.answer(Err(Errno::ACCESS));
        }
        socket.peers.extend(is_new.then_some(peer));
        let handle = socket.handle.clone();
        drop(state);
        // Never in the broker's own thread: the sandbox can make a socket blocking at any moment.
        self.in_worker(call, move |_, call| {
            if call.is_waiting() {
                // A signal makes the kernel drop our answer and ask again, unknown to the program.
                call.answer(match rustix::net::connect(&*handle, &peer) {
                    Err(Errno::ALREADY) if !is_new => Err(Errno::INPROGRESS),
                    Err(Errno::ISCONN) if !is_new => Ok(()),
                    outcome => outcome,
                });
            }
        });
    }

    /// `fallocate` takes disk faster than any meter looks. Its length is in a register, so it is
    /// safe to let the call go on.
    pub(super) fn allocate(self: &Arc<Self>, call: Call) {
        self.in_worker(call, |gate, call| {
            match gate
                .account
                .as_ref()
                .is_none_or(|account| account.reserve_disk(call.arguments[3]))
            {
                true => call.proceed(),
                false => call.answer(Err(Errno::DQUOT)),
            }
        });
    }

    fn in_worker(self: &Arc<Self>, call: Call, work: impl FnOnce(&Self, &Call) + Send + 'static) {
        let (gate, call) = (self.clone(), Arc::new(call));
        let taken = call.clone();
        let work = move || {
            work(&gate, &taken);
            gate.workers.fetch_sub(1, Relaxed);
        };

        if self.workers.fetch_add(1, Relaxed) >= WORKERS
            || crate::blocking::in_background(Box::new(work)).is_err()
        {
            self.workers.fetch_sub(1, Relaxed);
            call.answer(Err(Errno::AGAIN));
        }
    }

    /// Lets go of the sockets that the sandbox no longer has. Returns whether any are left.
    pub(super) fn release_closed(&self) -> bool {
        let (mut state, began) = (lock(&self.state), Instant::now());
        if state.made_since_release >= MANY || state.rests_until.is_none_or(|until| until <= began)
        {
            state.made_since_release = 0;
            self.release(&mut state.sockets);
            let cost = began.elapsed();
            state.rests_until = (cost > CHEAP).then(|| began + cost * 10);
        }
        !state.sockets.is_empty()
    }

    fn release(&self, sockets: &mut BTreeMap<u64, Socket>) {
        let Some((uid, gid)) = sockets.values().next().map(|socket| socket.owner) else { return };
        let mut missing = Vec::new();
        sys::as_owner(uid, gid, || {
            for (inode, socket) in &*sockets {
                let look = || procfs::open_file(socket.seen_at.0, socket.seen_at.1);
                let (other_uid, other_gid) = socket.owner;
                let found = if socket.owner == (uid, gid) {
                    look()
                } else {
                    sys::as_owner(other_uid, other_gid, look)
                };
                missing.extend(found.is_none_or(|file| file.st_ino != *inode).then_some(*inode));
            }
            let supervisor = lock(&self.supervisor).filter(|_| !missing.is_empty());
            let threads = supervisor
                .into_iter()
                .flat_map(Peer::descendants)
                .map(|pid| procfs::living_thread(pid).0);
            let files = threads.flat_map(|pid| {
                procfs::open_files(pid).map(move |(fd, file)| (pid, fd, file.st_ino))
            });
            for (pid, fd, inode) in files.take(SEARCHED) {
                if let (Ok(index), Some(socket)) =
                    (missing.binary_search(&inode), sockets.get_mut(&inode))
                {
                    socket.seen_at = (pid, fd);
                    missing.remove(index);
                }
            }
        });
        for inode in missing {
            match sockets.get(&inode).filter(|socket| socket.is_connecting()) {
                // Its caller is gone. It stays within reach of `restrict` until the connect has ended.
                Some(socket) => drop(rustix::net::connect_unspec(&*socket.handle)),
                None => drop(sockets.remove(&inode)),
            }
        }
    }

    /// Applies `rules`, and cuts what they do not allow. Returns whether that is sure to be all:
    /// it is not while a connect is under way, or a socket is open that we have no handle on.
    pub fn restrict(&self, rules: &Rules) -> io::Result<bool> {
        let (mut state, mut is_sure) = (lock(&self.state), true);
        state.rules = Some(rules.clone());
        for socket in state.sockets.values_mut() {
            if socket.is_tcp && socket.peers.iter().all(|peer| rules.allow(*peer)) {
                continue;
            }
            // Unlike a shutdown, this also drops what is waiting to be sent.
            let was_connecting = socket.is_connecting();
            if !socket.is_tcp || rustix::net::connect_unspec(&*socket.handle).is_err() {
                let _ = rustix::net::shutdown(&*socket.handle, Shutdown::Both);
            }
            is_sure &= !was_connecting;
            socket.peers.retain(|_| was_connecting);
        }
        let Some(alive) = &state.alive else { return Ok(true) };
        let listed = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", alive.as_raw_fd()))?;
        Ok(is_sure && listed.matches("tfd:").count() == state.sockets.len())
    }
}

impl Socket {
    fn is_connecting(&self) -> bool {
        Arc::strong_count(&self.handle) > 1
    }
}
