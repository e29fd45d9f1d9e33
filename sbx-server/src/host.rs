//! A pool's host: the registry of its sandboxes, with exact capacity and eviction.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use sbx_io::lock;
use sbx_protocol::env::Env;
use sbx_protocol::ids::MemberId;
use sbx_protocol::limits;
use sbx_protocol::pool::{CreateRequest, ListedMember, MemberInfo, NewMember};
use sbx_protocol::token::Token;

use crate::activity::{Activity, Busy};
use crate::sandbox::Sandbox;
use crate::seams::{PROXY_DIR, Quota, Seams, TMP_DIR};

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Host {
    seams: Seams,
    capacity: usize,
    /// One holder a slot: taken before a sandbox is built, given back once it is torn down.
    slots: Activity,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    members: BTreeMap<MemberId, Member>,
    closed: bool,
}

struct Member {
    sandbox: Arc<Sandbox>,
    listed: ListedMember,
    token: Token,
    idle_timeout: Option<Duration>,
    _slot: Busy,
}

impl Host {
    pub fn new(seams: Seams, capacity: u32) -> Arc<Self> {
        let (slots, registry) = (Activity::new(), Mutex::default());
        Arc::new(Self { seams, capacity: capacity as usize, slots, registry })
    }

    /// Builds as many of the requested sandboxes as there is room for, or on an error none.
    pub async fn create(self: &Arc<Self>, request: CreateRequest) -> io::Result<Vec<NewMember>> {
        let slots = self.reserve(request.count.unwrap_or(1) as usize);
        let host = self.clone();
        // In a task of its own, so that a caller who disconnects leaves nothing half built.
        tokio::spawn(async move {
            let mut built = Vec::new();
            for slot in slots {
                match host.build(&request, slot).await {
                    Ok(member) => built.push(member),
                    Err(error) => {
                        tear_down(built).await;
                        return Err(error);
                    }
                }
            }
            Ok(host.register(built))
        })
        .await?
    }

    fn reserve(&self, count: usize) -> Vec<Busy> {
        let registry = lock(&self.registry);
        let free = if registry.closed { 0 } else { self.capacity - self.slots.holders() };
        (0..count.min(free)).map(|_| self.slots.busy()).collect()
    }

    async fn build(&self, request: &CreateRequest, slot: Busy) -> io::Result<Member> {
        let Seams { machine, clock, random } = &self.seams;
        let quota = Quota {
            processes: request.max_procs.unwrap_or(limits::DEFAULT_MAX_PROCS),
            data_mb_per_process: request.max_mem_mb,
        };
        let (cell, info) = machine.confine(&MemberId::from_random(random.bytes()), quota).await?;
        let mut env = scrubbed_env(&info);
        env.extend(request.env.clone());
        Ok(Member {
            sandbox: Sandbox::new(&self.seams, cell, Some(info.home.clone().into()), env),
            listed: ListedMember { info, created_at_ms: clock.now_ms() },
            token: Token::from_random(random.bytes()),
            idle_timeout: request.idle_timeout_secs.filter(|s| *s > 0).map(Duration::from_secs),
            _slot: slot,
        })
    }

    fn register(&self, built: Vec<Member>) -> Vec<NewMember> {
        let mut registry = lock(&self.registry);
        let register = |member: Member| {
            let new = NewMember { info: member.listed.info.clone(), token: member.token.clone() };
            registry.members.insert(new.info.id.clone(), member);
            new
        };
        built.into_iter().map(register).collect()
    }

    /// The sandbox, if `token` is its own. It cannot be evicted while the [`Busy`] lives.
    pub fn open(&self, id: &MemberId, token: &[u8]) -> Option<(Arc<Sandbox>, Busy)> {
        let registry = lock(&self.registry);
        let member = registry.members.get(id).filter(|member| member.token.matches(token))?;
        Some((member.sandbox.clone(), member.sandbox.activity.busy()))
    }

    pub fn token(&self, id: &MemberId) -> Option<Token> {
        lock(&self.registry).members.get(id).map(|member| member.token.clone())
    }

    pub fn list(&self) -> Vec<ListedMember> {
        lock(&self.registry).members.values().map(|member| member.listed.clone()).collect()
    }

    pub fn len(&self) -> usize {
        lock(&self.registry).members.len()
    }

    pub async fn delete(&self, id: &MemberId) -> Vec<String> {
        let member = lock(&self.registry).members.remove(id);
        tear_down(member.into_iter().collect()).await
    }

    /// Returns how many sandboxes there were, and what could not be torn down.
    pub async fn delete_all(&self) -> (usize, Vec<String>) {
        let members = std::mem::take(&mut lock(&self.registry).members);
        (members.len(), tear_down(members.into_values().collect()).await)
    }

    /// Evicts idle sandboxes. Returns whether the host has been empty for `timeout`, in which
    /// case it admits no more.
    pub fn sweep(&self, timeout: Option<Duration>) -> bool {
        let mut registry = lock(&self.registry);
        let idle = registry.members.extract_if(.., |_, member| {
            member.sandbox.uploads.drop_abandoned();
            member.sandbox.activity.expired(member.idle_timeout)
        });
        for (_, member) in idle {
            tokio::spawn(member.destroy());
        }
        registry.closed |= self.slots.expired(timeout);
        registry.closed
    }

    pub async fn close(&self) {
        lock(&self.registry).closed = true;
        self.delete_all().await;
    }
}

impl Member {
    async fn destroy(self) -> Option<String> {
        let error = self.sandbox.cell.destroy().await.err()?;
        let message = format!("sandbox {} is not fully torn down: {error}", self.listed.info.id);
        eprintln!("sbx-server: {message}");
        Some(message)
    }
}

/// Returns what went wrong. It goes on even if the caller stops waiting.
async fn tear_down(members: Vec<Member>) -> Vec<String> {
    let outcomes = join_all(members.into_iter().map(|member| tokio::spawn(member.destroy()))).await;
    outcomes.into_iter().filter_map(|ended| ended.unwrap_or_else(|e| Some(e.to_string()))).collect()
}

fn scrubbed_env(MemberInfo { id, home, .. }: &MemberInfo) -> Env {
    let variables = [
        ("HOME", home.clone()),
        ("TMPDIR", format!("{home}/{TMP_DIR}")),
        ("USER", format!("sbx-{id}")),
        ("LOGNAME", format!("sbx-{id}")),
        ("SBX_SANDBOX_ID", id.to_string()),
        ("SBX_PROXY_DIR", format!("{home}/{PROXY_DIR}")),
        ("PATH", format!("{home}/.local/bin:{SYSTEM_PATH}")),
    ];
    variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
