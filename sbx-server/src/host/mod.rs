//! A pool's host: the registry of its sandboxes, with exact capacity, eviction and retirement.

mod creation;
mod forks;
mod moves;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sbx_io::{lock, planted};
use sbx_protocol::capability::Access;
use sbx_protocol::ids::{JobId, MemberId};
use sbx_protocol::moves::Phase;
use sbx_protocol::pool::{
    CreateRequest, ListedMember, MemberToken, MembersDeleted, NewMember, Room,
};
use sbx_protocol::token::Token;
use tokio::time::Instant;

use self::moves::Ended;
use crate::activity::{Activity, Busy};
use crate::authority::{Authority, Pass, deny, is_capability};
use crate::error::ApiError;
use crate::keys::Keys;
use crate::sandbox::Sandbox;
use crate::seams::Seams;

pub struct Host {
    seams: Seams,
    authority: Arc<Authority>,
    capacity: u32,
    /// One holder a slot: taken before a sandbox is built, given back once it is torn down.
    slots: Activity,
    registry: Mutex<Registry>,
    pub keys: Keys<Vec<MemberId>>,
    /// Held while a sandbox with a caller's key, or a staged copy, is looked for and built.
    keyed_create: tokio::sync::Mutex<()>,
}

struct Registry {
    job: JobId,
    members: BTreeMap<MemberId, Member>,
    retired: bool,
    /// Oldest first.
    ended_moves: Vec<Ended>,
}

struct Member {
    sandbox: Arc<Sandbox>,
    listed: ListedMember,
    token: Token,
    options: CreateRequest,
    expires: Option<Instant>,
    slot: Option<Busy>,
}

impl Host {
    pub fn new(seams: Seams, authority: Arc<Authority>, capacity: u32) -> Arc<Self> {
        let retired = seams.machine.was_retired() && !planted("restart-forgets-retirement");
        let (slots, registry) = (
            Activity::new(),
            Mutex::new(Registry {
                job: authority.job.clone(),
                members: BTreeMap::new(),
                retired,
                ended_moves: Vec::new(),
            }),
        );
        Arc::new(Self {
            seams,
            authority,
            capacity,
            slots,
            registry,
            keys: Keys::new(),
            keyed_create: Default::default(),
        })
    }

    fn reserve(&self, count: u32) -> Vec<Busy> {
        let registry = lock(&self.registry);
        (0..count.min(self.room_in(&registry).free)).map(|_| self.slots.busy()).collect()
    }

    pub fn room(&self) -> Room {
        self.room_in(&lock(&self.registry))
    }

    fn room_in(&self, registry: &Registry) -> Room {
        let used = if planted("capacity-counts-only-built") {
            registry.members.len()
        } else {
            self.slots.holders()
        };
        let used = u32::try_from(used).unwrap_or(u32::MAX);
        let is_closed = registry.retired && !planted("retired-host-admits");
        Room {
            used,
            free: if is_closed { 0 } else { self.capacity.saturating_sub(used) },
            retired: registry.retired,
        }
    }

    /// Admits no more sandboxes from now on, and exits once empty.
    pub fn retire(&self, only_if_empty: bool) -> io::Result<Room> {
        let mut registry = lock(&self.registry);
        if !only_if_empty || self.slots.holders() == 0 {
            self.seams.machine.keep_retired()?;
            registry.retired = true;
        }
        Ok(self.room_in(&registry))
    }

    /// Those of `ids` that still exist. Their idle clocks start again, as their caller has only
    /// now learned of them.
    pub fn hand_over(&self, ids: &[MemberId]) -> Vec<NewMember> {
        let registry = lock(&self.registry);
        let members = ids.iter().filter_map(|id| registry.members.get(id));
        let new = |member: &Member| {
            drop(member.sandbox.activity.busy());
            self.describe(member)
        };
        members.map(new).collect()
    }

    fn describe(&self, member: &Member) -> NewMember {
        NewMember {
            info: member.listed().info,
            token: member.token.clone(),
            route: self.authority.route(&member.sandbox),
        }
    }

    /// The sandbox, if `token` is its own or a capability for its execution.
    pub fn admit(&self, id: &MemberId, token: &[u8]) -> Result<(Arc<Sandbox>, Pass), ApiError> {
        let registry = lock(&self.registry);
        match (registry.members.get(id), is_capability(token)) {
            (Some(member), true) => {
                Ok((member.sandbox.clone(), self.authority.admit(token, &member.sandbox)?))
            }
            (Some(member), false) if member.token.matches(token) => {
                Ok((member.sandbox.clone(), Pass(None)))
            }
            (_, false) => Err(ApiError::forbidden()),
            (None, true) => {
                let named = &self.authority.read(token, None)?.identity;
                let was_here =
                    (&named.job, &named.boot) == (&self.authority.job, &self.authority.boot);
                Err(match was_here && registry.departure(id).is_none() {
                    _ if named.sandbox.member.as_ref() != Some(id) => {
                        deny("the capability is for another sandbox")
                    }
                    true => ApiError::forbidden(),
                    false => ApiError::replaced(),
                })
            }
        }
    }

    /// For the holder of the job's token.
    pub fn get(&self, id: &MemberId) -> Option<Arc<Sandbox>> {
        lock(&self.registry).members.get(id).map(|member| member.sandbox.clone())
    }

    pub fn token(&self, id: &MemberId) -> Option<Token> {
        lock(&self.registry).members.get(id).map(|member| member.token.clone())
    }

    pub fn list(&self) -> Vec<ListedMember> {
        lock(&self.registry)
            .members
            .values()
            .filter(|member| !member.is_staged())
            .map(Member::listed)
            .collect()
    }

    pub fn len(&self) -> usize {
        lock(&self.registry).members.len()
    }

    pub async fn delete(&self, id: &MemberId) -> Vec<String> {
        let member = lock(&self.registry).members.remove(id);
        tear_down(member.into_iter().collect()).await
    }

    pub async fn delete_all(&self) -> MembersDeleted {
        let members = std::mem::take(&mut lock(&self.registry).members);
        MembersDeleted {
            deleted: members.len(),
            errors: tear_down(members.into_values().collect()).await,
            refused: Vec::new(),
        }
    }

    /// Deletes none if a token is wrong. Those that are gone already are no error.
    pub async fn delete_some(&self, doomed: &[MemberToken]) -> Result<MembersDeleted, ApiError> {
        if planted("batch-delete-takes-all") {
            return Ok(self.delete_all().await);
        }
        let (mut admitted, mut refused) = (Vec::new(), Vec::new());
        for MemberToken { id, token } in doomed {
            let token = token.expose().as_bytes();
            match self.admit(id, token).and_then(|(_, pass)| pass.require(Access::Manage)) {
                Ok(()) => admitted.push(id),
                Err(error) if error.is_verdict() => refused.push(id.clone()),
                Err(error) if self.get(id).is_some() => return Err(error),
                Err(_) => {}
            }
        }
        let members: Vec<Member> =
            admitted.into_iter().filter_map(|id| lock(&self.registry).members.remove(id)).collect();
        Ok(MembersDeleted { deleted: members.len(), errors: tear_down(members).await, refused })
    }

    /// Evicts sandboxes that are idle or too old. Returns whether the host is to exit: it has
    /// been empty for `timeout`, or is retired and empty.
    pub fn sweep(&self, timeout: Option<Duration>) -> bool {
        self.keys.forget_expired();
        let mut registry = lock(&self.registry);
        let ended = registry.members.extract_if(.., |_, member| {
            member.sandbox.tidy();
            let is_too_old = member.expires.is_some_and(|at| at <= Instant::now())
                && !planted("lifetime-ignored");
            let idle_timeout =
                member.options.idle_timeout_secs.filter(|secs| *secs > 0).map(Duration::from_secs);
            is_too_old || member.sandbox.has_idled_out(idle_timeout)
        });
        for (_, member) in ended {
            drop(sbx_io::run_apart(member.destroy()));
        }
        registry.retired |= self.slots.expired(timeout) && !planted("host-never-idles-out");
        self.room_in(&registry).is_spent()
            || (registry.retired && planted("retired-host-exits-at-once"))
    }

    pub async fn close(&self) {
        lock(&self.registry).retired = true;
        self.delete_all().await;
        self.seams.machine.close().await;
    }
}

impl Member {
    fn listed(&self) -> ListedMember {
        let mut listed = self.listed.clone();
        (listed.info.network, listed.paused) =
            (self.sandbox.policy(), self.sandbox.life.is_paused());
        listed
    }

    fn is_staged(&self) -> bool {
        self.sandbox.life.phase().0 == Phase::Staged
    }

    async fn destroy(self) -> Option<String> {
        let error = self.sandbox.cell.destroy().await.err()?;
        let message = format!("sandbox {} is not fully torn down: {error}", self.listed.info.id);
        eprintln!("sbx-server: {message}");
        Some(message)
    }
}

/// Returns what went wrong. It goes on even if the caller stops waiting.
async fn tear_down(members: Vec<Member>) -> Vec<String> {
    let under_way: Vec<_> =
        members.into_iter().map(|member| sbx_io::run_apart(member.destroy())).collect();
    let mut errors = Vec::new();
    for ended in under_way {
        errors.extend(ended.await.unwrap_or_else(|error| Some(error.to_string())));
    }
    errors
}
