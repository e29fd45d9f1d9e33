//! Building a host's sandboxes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sbx_io::lock;
use sbx_protocol::env::Env;
use sbx_protocol::ids::{MemberId, SandboxId};
use sbx_protocol::job_settings::label;
use sbx_protocol::pool::{CreateRequest, ListedMember, MemberInfo};
use sbx_protocol::token::Token;
use tokio::time::Instant;

use super::{Host, Member, tear_down};
use crate::activity::Busy;
use crate::error::ApiError;
use crate::keys::Ticket;
use crate::network::Network;
use crate::sandbox::Sandbox;
use crate::seams::{PROXY_DIR, Seams, TMP_DIR};

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl Host {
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
            return Ok(self.register(self.build_all(request, None).await?));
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
            None => Ok(self.register(self.build_all(request, None).await?)),
        }
    }

    /// Nobody can reach them yet. `id` is that of one which moves in.
    pub(super) async fn build_all(
        &self,
        request: &CreateRequest,
        id: Option<&SandboxId>,
    ) -> Result<Vec<Member>, ApiError> {
        let network = Network::of(request.network.as_ref(), &*self.seams.machine).await?;
        let mut built = Vec::new();
        for slot in self.reserve(request.count.unwrap_or(1)) {
            match self.build(request, id, network.clone(), slot).await {
                Ok(member) => built.push(member),
                Err(error) => {
                    tear_down(built).await;
                    return Err(ApiError::internal(format!("cannot create a sandbox: {error}")));
                }
            }
        }
        Ok(built)
    }

    pub(super) fn register(&self, built: Vec<Member>) -> Vec<MemberId> {
        let ids: Vec<_> = built.iter().map(|member| member.listed.info.id.clone()).collect();
        lock(&self.registry).members.extend(ids.iter().cloned().zip(built));
        ids
    }

    async fn build(
        &self,
        request: &CreateRequest,
        id: Option<&SandboxId>,
        network: Option<Arc<Network>>,
        slot: Busy,
    ) -> io::Result<Member> {
        let Seams { machine, clock, random } = &self.seams;
        let job = id.map_or(&self.authority.job, |id| &id.job).clone();
        let id = id
            .and_then(|id| id.member.clone())
            .unwrap_or_else(|| MemberId::from_random(random.bytes()));
        let (cell, mut info) = machine
            .confine(&id, request.quota(), network.as_ref().map(|network| network.rules.clone()))
            .await?;
        info.origin = Some(job.clone()).filter(|job| *job != self.authority.job);
        let mut env = scrubbed_env(&info);
        env.extend(machine.preload().map(|library| ("LD_PRELOAD".into(), library.into())));
        env.extend(request.env.clone());
        Ok(Member {
            sandbox: Sandbox::new(
                &self.seams,
                SandboxId { job, member: Some(id) },
                cell,
                Some(info.home.clone().into()),
                env,
                network,
            ),
            listed: ListedMember {
                info,
                created_at_ms: clock.now_ms(),
                paused: false,
                labels: request.labels.clone(),
            },
            token: Token::from_random(random.bytes()),
            options: CreateRequest { count: None, ..request.clone() },
            expires: request
                .max_lifetime_secs
                .map(|secs| Instant::now() + Duration::from_secs(secs)),
            slot: Some(slot),
        })
    }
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
