//! Handing out uids, so that no two sandboxes on a machine ever share one.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::process::Uid;
use sbx_io::lock;
use serde::{Deserialize, Serialize};

use super::sys;

const FIRST: u32 = 20_000;
/// Sandboxes take the lower half of 20000..65000, and their supervisors the upper.
const PAIRS: u32 = 22_500;

/// A sandbox's uid, and the service uid that keeps its supervisor out of its reach.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UidPair(u32);

impl UidPair {
    pub fn sandbox(self) -> u32 {
        FIRST + self.0 % PAIRS
    }

    pub fn service(self) -> u32 {
        self.sandbox() + PAIRS
    }
}

/// Whether the kernel knows no process of `uid`, not even a zombie.
pub fn has_no_process(uid: u32) -> bool {
    rustix::process::getpriority_user(Uid::from_raw(uid)) == Err(Errno::SRCH)
}

pub struct Uids {
    /// Every server on the machine locks here the byte of each pair that it uses.
    claims: File,
    /// The uids of the machine's own users.
    named: HashSet<u32>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next: u32,
    taken: HashSet<UidPair>,
}

impl Uids {
    pub fn open(claims: &Path) -> io::Result<Self> {
        let claims =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(claims)?;
        let passwd = std::fs::read("/etc/passwd").unwrap_or_default();
        let passwd = String::from_utf8_lossy(&passwd);
        let named =
            passwd.lines().filter_map(|line| line.split(':').nth(2)?.parse().ok()).collect();
        Ok(Self { claims, named, state: Mutex::default() })
    }

    /// Goes round the range, so that a uid rests for as long as possible.
    pub fn take(&self) -> io::Result<UidPair> {
        let mut state = lock(&self.state);
        let is_unused = |uid| !self.named.contains(&uid) && has_no_process(uid);
        for _ in 0..PAIRS {
            let pair = UidPair(state.next);
            state.next = (state.next + 1) % PAIRS;
            if state.taken.contains(&pair) || !sys::lock_byte(&self.claims, pair.0, true)? {
                continue;
            }
            if is_unused(pair.sandbox()) && is_unused(pair.service()) {
                state.taken.insert(pair);
                return Ok(pair);
            }
            sys::lock_byte(&self.claims, pair.0, false)?;
        }
        Err(io::Error::other("no uid is free"))
    }

    /// Only once the sandbox's processes and home are proven gone.
    pub fn give_back(&self, pair: UidPair) -> io::Result<()> {
        let mut state = lock(&self.state);
        sys::lock_byte(&self.claims, pair.0, false)?;
        state.taken.remove(&pair);
        Ok(())
    }
}
