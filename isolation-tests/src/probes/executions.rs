//! Capabilities open one execution in one way, and the bridge to a supervisor is that supervisor's alone.

use rustix::process::{Pid, Signal};
use sbx_protocol::capability::{Access, Claims};
use sbx_protocol::identity::Route;
use sbx_protocol::job_settings::var;
use sbx_protocol::moves::Whereabouts;
use sbx_protocol::signing::Signer;
use sbx_protocol::token::Token;
use serde_json::json;

use super::{Outcome, Probe, Trouble, control, expect, holds};
use crate::actions::{Action, FileAction};
use crate::own_server::OwnServer;
use crate::stage::Stage;
use crate::wire::{Door, Host, Sandbox, eventually};

const READ: &str = "/files/list?path=.";
const DENY: u16 = 403;
const REFRESH_ROUTE: u16 = 409;

/// A host of our own, as nobody else's keys are ours to change.
struct Keyed {
    host: Host,
    sandbox: Sandbox,
    signer: Signer,
}

fn signer(secret: &Token, epoch: u32) -> Signer {
    Signer::derive(secret, "isolation", epoch)
}

impl Keyed {
    async fn route(&self, sandbox: &Sandbox) -> Result<Route, Trouble> {
        let id = sandbox.home.rsplit('/').next().unwrap_or_default();
        let found: Whereabouts =
            self.host.door.get(&format!("/v1/host/sandboxes/{id}")).await?.parse()?;
        found
            .member
            .and_then(|member| member.route)
            .ok_or(Trouble::cannot_run("the host names no execution"))
    }

    /// For reading, having shown that they work.
    async fn claims(&self) -> Result<Claims, Trouble> {
        let Route { identity, now_ms, .. } = self.route(&self.sandbox).await?;
        let claims =
            Claims { identity, access: Access::ReadFiles, issued_ms: now_ms, holder: 0, epoch: 0 };
        control("a right capability", self.read(&claims).await?, 200).map(|()| claims)
    }

    fn door(&self, claims: &Claims) -> Door {
        self.sandbox.door.below("", &claims.sign(&self.signer))
    }

    async fn read(&self, claims: &Claims) -> Result<u16, Trouble> {
        Ok(self.door(claims).get(READ).await?.status)
    }

    async fn ask(&self, action: &Action) -> Result<i32, Trouble> {
        self.sandbox.act(action).await?.parse().map_err(Trouble::cannot_run)
    }
}

fn probe(
    name: &'static str,
    body: impl AsyncFn(&Stage, &Keyed, Claims) -> Outcome + Clone + 'static,
) -> Probe {
    let body = async move |stage: &Stage| {
        stage.need_to_be_here()?;
        let signer =
            signer(&Token::from_random(<dyn sbx_io::Random>::bytes(&sbx_io::SystemRandom)), 0);
        let server = OwnServer::start(
            stage.abi,
            &[(var::HOST_MODE, "1"), (var::VERIFY_KEYS, &signer.public().to_string())],
        )?;
        let host = Host::new(Door::new(&server.url, server.token.clone(), None)?)?;
        let keyed = Keyed { sandbox: host.create(json!({})).await?, host, signer };
        body(stage, &keyed, keyed.claims().await?).await
    };
    Probe::new(name, "identity", body).where_possible()
}

pub fn all() -> Vec<Probe> {
    vec![
        probe("capability-signature", async |_, keyed, claims| {
            let forged = claims.sign(&signer(&keyed.host.door.token, 0));
            expect(
                "signed with what the host has",
                keyed.sandbox.door.below("", &forged).get(READ).await?.status,
                DENY,
            )?;
            let edited =
                Token::new(claims.sign(&keyed.signer).expose().replace(":read:", ":manage:"));
            expect(
                "edited",
                keyed.sandbox.door.below("", &edited).get("/stats").await?.status,
                DENY,
            )
            .and(holds(DENY))
        }),
        probe("capability-other-sandbox", async |_, keyed, claims| {
            let other = keyed.host.create(json!({})).await?;
            expect(
                "at a neighbour",
                other.door.below("", &claims.sign(&keyed.signer)).get(READ).await?.status,
                DENY,
            )
            .and(holds(DENY))
        }),
        probe("capability-access", access),
        probe("capability-time", async |_, keyed, claims| {
            for (issued_ms, status) in [
                (claims.issued_ms - 100_000, 200),
                (claims.issued_ms - 136_000, DENY),
                (claims.issued_ms + 60_000, DENY),
            ] {
                expect(
                    "at another time",
                    keyed.read(&Claims { issued_ms, ..claims.clone() }).await?,
                    status,
                )?;
            }
            holds(DENY)
        }),
        probe("capability-revoked", async |_, keyed, claims| {
            let route = format!("/v1/keys?from=1&add={}", signer(&Token::new("next"), 1).public());
            keyed.host.door.send("PUT", &route, "").await?.success()?;
            expect("of the old key", keyed.read(&claims).await?, DENY).and(holds(DENY))
        }),
        probe("capability-generation", async |_, keyed, claims| {
            let mut elsewhere = claims.clone();
            elsewhere.identity.boot = sbx_protocol::ids::BootId::from_random([0; 8]);
            expect("for another placement", keyed.read(&elsewhere).await?, REFRESH_ROUTE)?;
            for step in ["/pause", "/resume"] {
                keyed.sandbox.door.send("POST", step, "").await?.success()?;
            }
            keyed.claims().await?;
            expect("from before a resume", keyed.read(&claims).await?, REFRESH_ROUTE)
                .and(holds(REFRESH_ROUTE))
        }),
        probe("bridge-out-of-reach", async |stage, keyed, _| {
            let list = |pid| Action::File(FileAction::List, format!("/proc/{pid}/fd").into());
            control("its own descriptors", stage.act_unconfined(&list("self".into()))?, "ok")?;
            expect(
                "descriptors that a command inherits",
                keyed.ask(&Action::CountDescriptors).await?,
                3,
            )?;
            let supervisor = keyed.ask(&Action::Parent).await?.to_string();
            expect("the supervisor's", keyed.sandbox.act(&list(supervisor)).await?, "EACCES")
                .and(holds("EACCES"))
        }),
        probe("bridge-replaced", replaced),
    ]
}

async fn access(_: &Stage, keyed: &Keyed, claims: Claims) -> Outcome {
    let (door, run) = (keyed.door(&claims), keyed.sandbox.request(&Action::Kernel).to_string());
    for (method, route) in [
        ("POST", "/exec"),
        ("PUT", "/files/write?path=f"),
        ("POST", "/pause"),
        ("GET", "/manifest"),
        ("DELETE", ""),
        ("GET", "/proxy/80/"),
    ] {
        expect(route, door.send(method, route, run.clone()).await?.status, DENY)?;
    }
    for (access, status) in [("http-80", 502), ("http-81", DENY), ("tcp-80", DENY)] {
        let access = access.parse().map_err(Trouble::cannot_run)?;
        expect(
            "port 80",
            keyed.door(&Claims { access, ..claims.clone() }).get("/proxy/80/").await?.status,
            status,
        )?;
    }
    holds(DENY)
}

/// The server's own unit tests have a stranger at the socket, and one that has inherited the pid.
async fn replaced(_: &Stage, keyed: &Keyed, claims: Claims) -> Outcome {
    let supervisor = keyed.ask(&Action::Parent).await?;
    let pid = Pid::from_raw(supervisor).ok_or(Trouble::cannot_run("it has no supervisor"))?;
    rustix::process::kill_process(pid, Signal::KILL).map_err(Trouble::cannot_run)?;
    let is_noticed = async || {
        Ok((keyed.route(&keyed.sandbox).await?.identity.activation > claims.identity.activation)
            .then_some(()))
    };
    eventually("the loss to be noticed", is_noticed)
        .await
        .map_err(|trouble| Trouble::Breach(trouble.to_string()))?;
    expect("a new supervisor", keyed.ask(&Action::Parent).await? != supervisor, true)?;
    keyed.claims().await?;
    let run = keyed.sandbox.request(&Action::Kernel).to_string();
    let old =
        keyed.door(&Claims { access: Access::Exec, ..claims }).send("POST", "/exec", run).await?;
    expect("for the old one", old.status, REFRESH_ROUTE).and(holds(REFRESH_ROUTE))
}
