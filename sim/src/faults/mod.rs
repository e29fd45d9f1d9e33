//! Everything that can go wrong. Faults sit around the shipped code, never inside it.

mod cache;
mod proxy;
mod strike;
mod wire;
mod witness;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sbx_jobs::JobsService;
use sbx_protocol::jobs::Account;
use serde::{Deserialize, Serialize};
use tokio::sync::{SetOnce, mpsc};

pub use self::strike::IMPOSTOR_SECRET;
pub(crate) use self::wire::Tap;
use crate::Scene;
use crate::fakes::SimListener;
use crate::scene::HUB;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    /// Harms the next requests that `aim` fits.
    Request {
        harm: Harm,
        aim: Aim,
        times: u32,
    },
    /// Cuts the next connection in use, this many bytes further on.
    Cut {
        after_bytes: usize,
        of_reply: bool,
    },
    /// Closes every connection that is silent just now, even one that awaits an answer.
    KillIdleConnections,
    SlowScheduling {
        ms: u64,
    },
    FailedScheduling,
    /// From now on, lists miss younger jobs and still show those that ended as recently.
    LaggingLists {
        lag_ms: u64,
    },
    CrashJob,
    /// The job goes on, with a server that remembers nothing.
    RestartServer,
    CrashClient(String),
    /// Another member of the organisation starts a job with a host's labels and nonce.
    Impostor,
    /// The old token stops working at once.
    RotateToken,
    /// Of one client.
    ClockJump {
        secs: i64,
    },
    /// Of one job.
    ServerClockJump {
        secs: i64,
    },
    /// Sixteen minutes pass on every wall clock.
    ExpireCache,
    TruncateCache,
    /// Points an entry at another job.
    EditCache,
    /// Puts another context's file, or the stock client's format, in our file's place.
    ForeignCache,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Harm {
    RateLimit {
        secs: u64,
    },
    /// This status, and the request goes no further.
    Refuse(u16),
    /// The work is done, and the caller gets a 502.
    LoseReply,
    Duplicate {
        after_ms: u64,
    },
    /// It arrives this late, even if its sender has given up.
    Stall {
        ms: u64,
    },
    Misdeliver,
    /// The server's `/health` lists no extension, as the official server's does.
    HideFeatures,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Aim {
    Any,
    /// Of pooled sandboxes.
    Create,
    /// Of a command.
    Start,
    /// A command's input, acknowledgement or resumed output.
    Stream,
    /// Of pooled sandboxes, or a host's retirement.
    Delete,
    /// A pause, a resume, a step of a move, or the lookup of a route.
    Lifecycle,
    NewJob,
    Cancel,
    Health,
}

/// The kinds, as the trace names them, that a batch of seeds must inject.
pub const KINDS: &[&str] = &[
    "429",
    "502",
    "503",
    "504",
    "cache-edited",
    "cache-expired",
    "cache-foreign",
    "cache-truncated",
    "cancel-failed",
    "client-crashed",
    "clock-jump",
    "cut-reply",
    "cut-request",
    "duplicate",
    "idle-kill",
    "impostor",
    "job-crashed",
    "list-lagged",
    "misdelivery",
    "reply-lost",
    "scheduling-failed",
    "scheduling-slow",
    "server-clock-jump",
    "server-restarted",
    "stall",
    "token-rotated",
];

/// Faults that wait for something to strike.
#[derive(Default)]
pub(crate) struct Armed {
    requests: Vec<(Harm, Aim, u32)>,
    cuts: Vec<(usize, bool)>,
    /// `None` fails.
    pub schedulings: Vec<Option<Duration>>,
    list_lag: Duration,
    connections: Vec<wire::Kill>,
    crashes: BTreeMap<String, Arc<SetOnce<()>>>,
}

impl Armed {
    pub fn crash_of(&mut self, client: &str) -> Arc<SetOnce<()>> {
        self.crashes.entry(client.into()).or_default().clone()
    }
}

pub(crate) fn account(name: &str) -> Account {
    Account { id: format!("id-{name}"), name: name.into(), kind: "user".into() }
}

/// The hub's whole software: the real Jobs API and proxy, behind a front that misbehaves.
pub(crate) async fn serve_hub(
    scene: Arc<Scene>,
    hub: Arc<JobsService>,
    mut injected: mpsc::UnboundedReceiver<Option<Fault>>,
) -> turmoil::Result {
    strike::grant_tokens(&scene, &hub);
    let listener = SimListener::bind(80, scene.clone(), HUB).await?;
    let front = proxy::Front::new(scene.clone(), hub.clone());
    tokio::spawn(async move {
        sbx_io::serve(&listener, sbx_jobs::SERVE_LIMITS, move |request| {
            front.clone().handle(request)
        })
        .await
    });
    while let Some(fault) = injected.recv().await {
        strike::strike(&scene, &hub, fault).await?;
    }
    Ok(())
}
