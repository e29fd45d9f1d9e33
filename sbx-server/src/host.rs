//! A pool's host: the registry of its sandboxes, with exact capacity, eviction and retirement.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sbx_io::{lock, planted};
use sbx_protocol::env::Env;
use sbx_protocol::ids::MemberId;
use sbx_protocol::job_settings::label;

use sbx_protocol::pool::{
    CreateRequest, ListedMember, MemberInfo, MemberToken, MembersDeleted, NewMember, Room,
};
use sbx_protocol::token::Token;
use tokio::time::Instant;

use crate::activity::{Activity, Busy};
use crate::error::ApiError;
use crate::keys::{Keys, Ticket};
use crate::network::Network;
use crate::sandbox::Sandbox;
use crate::seams::{PROXY_DIR, Seams, TMP_DIR};

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Host {
    seams: Seams,
    capacity: u32,
    /// One holder a slot: taken before a sandbox is built, given back once it is torn down.
    slots: Activity,
    registry: Mutex<Registry>,
    pub keys: Keys<Vec<MemberId>>,
    /// Held while a sandbox with a caller's key is looked for and built.
    keyed_create: tokio::sync::Mutex<()>,
}

struct Registry {
    members: BTreeMap<MemberId, Member>,
    retired: bool,
}

struct Member {
    sandbox: Arc<Sandbox>,
    listed: ListedMember,
    token: Token,
    idle_timeout: Option<Duration>,
    expires: Option<Instant>,
    _slot: Busy,
}

impl Host {
    pub fn new(seams: Seams, capacity: u32) -> Arc<Self> {
        let retired = seams.machine.was_retired() && !planted("restart-forgets-retirement");
        let (slots, registry) =
            (Activity::new(), Mutex::new(Registry { members: BTreeMap::new(), retired }));
        Arc::new(Self {
            seams,
            capacity,
            slots,
            registry,
            keys: Keys::new(),
            keyed_create: Default::default(),
        })
    }

    /// Builds as many of the requested sandboxes as there is room for, or on an error none.
    pub async fn create(
        self: &Arc<Self>,
        request: CreateRequest,
        ticket: Option<Ticket<Vec<MemberId>>>,
    ) -> Result<Vec<MemberId>, ApiError> {
        let host = self.clone();
        // In a task of its own, so that a caller who disconnects leaves nothing half built.
        let task = sbx_io::run_apart(async move {
            let made = host.find_or_build(&request).await;
            ticket.inspect(|ticket| ticket.settle(made.clone()));
            made
        });
        task.await.map_err(ApiError::internal)?
    }

    async fn find_or_build(&self, request: &CreateRequest) -> Result<Vec<MemberId>, ApiError> {
        let Some(key) = request.labels.get(label::KEY) else {
            return self.build_all(request).await;
        };
        let _turn = self.keyed_create.lock().await;
        let has_key = |member: &&Member| member.listed.labels.get(label::KEY) == Some(key);
        let found = lock(&self.registry)
            .members
            .values()
            .find(has_key)
            .map(|member| member.listed.info.id.clone());
        match found {
            Some(id) => Ok(vec![id]),
            None => self.build_all(request).await,
        }
    }

    async fn build_all(&self, request: &CreateRequest) -> Result<Vec<MemberId>, ApiError> {
        let network = Network::of(request.network.as_ref(), &*self.seams.machine).await?;
        let mut built = Vec::new();
        for slot in self.reserve(request.count.unwrap_or(1)) {
            match self.build(request, network.clone(), slot).await {
                Ok(member) => built.push(member),
                Err(error) => {
                    tear_down(built).await;
                    return Err(ApiError::internal(format!("cannot create a sandbox: {error}")));
                }
            }
        }
        let ids: Vec<_> = built.iter().map(|member| member.listed.info.id.clone()).collect();
        lock(&self.registry).members.extend(ids.iter().cloned().zip(built));
        Ok(ids)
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

    async fn build(
        &self,
        request: &CreateRequest,
        network: Option<Arc<Network>>,
        slot: Busy,
    ) -> io::Result<Member> {
        let Seams { machine, clock, random } = &self.seams;
        let (id, rules) = (
            MemberId::from_random(random.bytes()),
            network.as_ref().map(|network| network.rules.clone()),
        );
        let (cell, info) = machine.confine(&id, request.quota(), rules).await?;
        let mut env = scrubbed_env(&info);
        env.extend(machine.preload().map(|library| ("LD_PRELOAD".into(), library.into())));
        env.extend(request.env.clone());
        Ok(Member {
            sandbox: Sandbox::new(&self.seams, cell, Some(info.home.clone().into()), env, network),
            listed: ListedMember {
                info,
                created_at_ms: clock.now_ms(),
                labels: request.labels.clone(),
            },
            token: Token::from_random(random.bytes()),
            idle_timeout: request.idle_timeout_secs.filter(|s| *s > 0).map(Duration::from_secs),
            expires: request
                .max_lifetime_secs
                .map(|secs| Instant::now() + Duration::from_secs(secs)),
            _slot: slot,
        })
    }

    /// Those of `ids` that still exist. Their idle clocks start again, as their caller has only
    /// now learned of them.
    pub fn hand_over(&self, ids: &[MemberId]) -> Vec<NewMember> {
        let registry = lock(&self.registry);
        let members = ids.iter().filter_map(|id| registry.members.get(id));
        let new = |member: &Member| {
            drop(member.sandbox.activity.busy());
            NewMember { info: member.listed().info, token: member.token.clone() }
        };
        members.map(new).collect()
    }

    /// The sandbox, if `token` is its own. It cannot be evicted while the [`Busy`] lives.
    pub fn open(&self, id: &MemberId, token: &[u8]) -> Option<(Arc<Sandbox>, Busy)> {
        let registry = lock(&self.registry);
        let member = registry.members.get(id).filter(|member| member.token.matches(token))?;
        Some((member.sandbox.clone(), member.sandbox.activity.busy()))
    }

    /// For the holder of the job's token.
    pub fn get(&self, id: &MemberId) -> Option<Arc<Sandbox>> {
        lock(&self.registry).members.get(id).map(|member| member.sandbox.clone())
    }

    pub fn token(&self, id: &MemberId) -> Option<Token> {
        lock(&self.registry).members.get(id).map(|member| member.token.clone())
    }

    pub fn list(&self) -> Vec<ListedMember> {
        lock(&self.registry).members.values().map(Member::listed).collect()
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
        }
    }

    /// Deletes none if a token is wrong. Those that are gone already are no error.
    pub async fn delete_some(&self, doomed: &[MemberToken]) -> Result<MembersDeleted, ApiError> {
        if planted("batch-delete-takes-all") {
            return Ok(self.delete_all().await);
        }
        let members: Vec<Member> = {
            let members = &mut lock(&self.registry).members;
            let is_wrong = |MemberToken { id, token }: &MemberToken| {
                members
                    .get(id)
                    .is_some_and(|member| !member.token.matches(token.expose().as_bytes()))
            };
            if doomed.iter().any(is_wrong) {
                return Err(ApiError::forbidden());
            }
            doomed.iter().filter_map(|member| members.remove(&member.id)).collect()
        };
        Ok(MembersDeleted { deleted: members.len(), errors: tear_down(members).await })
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
            is_too_old || member.sandbox.activity.expired(member.idle_timeout)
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
    }
}

impl Member {
    fn listed(&self) -> ListedMember {
        let mut listed = self.listed.clone();
        listed.info.network = self.sandbox.policy();
        listed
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

fn scrubbed_env(MemberInfo { id, home, .. }: &MemberInfo) -> Env {
    let variables = [
        ("HOME", home.clone()),
        ("TMPDIR", format!("{home}/{TMP_DIR}")),
        ("TMUX_TMPDIR", format!("{home}/{TMP_DIR}")),
        ("USER", format!("sbx-{id}")),
        ("LOGNAME", format!("sbx-{id}")),
        ("SBX_SANDBOX_ID", id.to_string()),
        ("SBX_PROXY_DIR", format!("{home}/{PROXY_DIR}")),
        ("PATH", format!("{home}/.local/bin:{SYSTEM_PATH}")),
    ];
    variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
