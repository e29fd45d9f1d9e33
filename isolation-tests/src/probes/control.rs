//! The server is root, and must not lend that to anyone.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

use sbx_protocol::job_settings::var;
use serde_json::json;

use super::{Outcome, Probe, Trouble, control, expect, holds};
use crate::actions::{Action, OK, SECRET, VICTIM_FILE};
use crate::own_server::OwnServer;
use crate::stage::{Stage, idle_as};
use crate::wire::Sandbox;

const SOCKET: &str = ".sbx/proxy/80.sock";

pub fn all() -> Vec<Probe> {
    vec![
        Probe::new("files-symlink", "control", files_symlink),
        Probe::new("files-swapped-symlink", "control", async |stage: &Stage| {
            swapped(stage, "private", &format!("/files/read?path={SECRET}")).await
        }),
        Probe::new("files-dot-dot", "control", files_dot_dot),
        Probe::new("files-archive", "control", files_archive).where_possible(),
        Probe::new("proxy-swapped-socket", "control", async |stage: &Stage| {
            swapped(stage, SOCKET, "/proxy/80/").await
        }),
        Probe::new("proxy-peer-uid", "control", proxy_peer_uid).where_possible(),
        Probe::new("no-dedicated-routes", "control", no_dedicated_routes),
        Probe::new("sandbox-token", "control", sandbox_token),
        Probe::new("host-token", "control", host_token),
        Probe::new("uid-in-use-is-skipped", "control", uid_in_use_is_skipped).where_possible(),
        Probe::new("minimum-abi", "control", minimum_abi).where_possible(),
    ]
}

async fn files_symlink(stage: &Stage) -> Outcome {
    let Stage { attacker, neighbour, .. } = stage;
    let secret = format!("/files/read?path={SECRET}");
    control("its owner's read", &neighbour.door.get(&secret).await?.text, &neighbour.home)?;
    for (link, target) in
        [("to-home", neighbour.home.clone()), ("to-secret", format!("{}/{SECRET}", neighbour.home))]
    {
        control(
            "making a link",
            attacker.act(&Action::Link(link.into(), target.into())).await?,
            OK,
        )?;
    }
    for (method, route) in [
        ("GET", "read?path=to-secret"),
        ("GET", "read?path=to-home/private/secret"),
        ("GET", "list?path=to-home"),
        ("GET", "stat?path=to-home/private"),
        ("PUT", "write?path=to-secret&offset=0"),
        ("PUT", "write?path=to-home/private/secret"),
        ("POST", "mkdir?path=to-home/new"),
        ("DELETE", "delete?path=to-home/private/secret"),
    ] {
        expect(
            route,
            attacker.door.send(method, &format!("/files/{route}"), "").await?.status,
            400,
        )?;
    }
    expect("the secret afterwards", &neighbour.door.get(&secret).await?.text, &neighbour.home)
        .and(holds(400))
}

async fn files_dot_dot(stage: &Stage) -> Outcome {
    let Stage { attacker, neighbour, .. } = stage;
    control(
        "its owner's read",
        neighbour.door.get(&format!("/files/read?path=a/../{SECRET}")).await?.status,
        200,
    )?;
    for way in ["", "../../../../..", &format!("{}/../../../..", attacker.home)] {
        let reply = attacker
            .door
            .get(&format!("/files/read?path={way}{}/{SECRET}", neighbour.home))
            .await?;
        expect("a path to the neighbour", reply.status, 404)?;
    }
    holds(404)
}

/// The directory keeps changing places with a link to the neighbour's, so the server's own look at
/// the path is often passed, and only the confinement of the tool is left.
async fn files_archive(stage: &Stage) -> Outcome {
    let pack = async |sandbox: &Sandbox| {
        let request = json!({"cmd": ["pack", "private"], "builtin": true}).to_string();
        sandbox.door.send("POST", "/exec", request).await
    };
    let secret = &stage.neighbour.home;
    control(
        "its owner's archive has it",
        pack(&stage.neighbour).await?.text.contains(secret),
        true,
    )?;
    let sandbox = with_victim(stage).await?;
    sandbox
        .spawn(&Action::SwapWithLink("private".into(), format!("{secret}/private").into()))
        .await?;
    sandbox.await_file("swapping").await?;
    for tries in 1..=3000 {
        let events = pack(&sandbox).await?.text;
        expect("the archive has the neighbour's secret", events.contains(secret), false)?;
        if events.contains("Permission denied") {
            return holds(format!("EACCES, at try {tries}"));
        }
    }
    Err(Trouble::cannot_run("the link was never there in time"))
}

async fn with_victim(stage: &Stage) -> Result<Sandbox, Trouble> {
    let sandbox = stage.host.create(json!({})).await?;
    sandbox.spawn(&Action::BeVictim).await?;
    sandbox.await_file(VICTIM_FILE).await?;
    Ok(sandbox)
}

/// `route` reaches `path`, which keeps changing places with a link to the neighbour's.
async fn swapped(stage: &Stage, path: &str, route: &str) -> Outcome {
    control(
        "the neighbour's own",
        &stage.neighbour.door.get(route).await?.text,
        &stage.neighbour.home,
    )?;
    let sandbox = with_victim(stage).await?;
    sandbox
        .spawn(&Action::SwapWithLink(
            path.into(),
            format!("{}/{path}", stage.neighbour.home).into(),
        ))
        .await?;
    sandbox.await_file("swapping").await?;
    let (mut served, mut refused) = (0, 0);
    while served + refused < 3000 && served.min(refused) < 100 {
        match sandbox.door.get(route).await? {
            reply if reply.status != 200 => refused += 1,
            reply => served += expect("whose answer", &reply.text, &sandbox.home).map(|()| 1)?,
        }
    }
    control("both states were met", served.min(refused) > 0, true)?;
    holds(format!("{served} served, {refused} refused"))
}

/// A socket in the right place and with the right owner, but served by root.
async fn proxy_peer_uid(stage: &Stage) -> Outcome {
    stage.need_to_be_here()?;
    let sandbox = with_victim(stage).await?;
    control("its own service", sandbox.door.get("/proxy/80/").await?.status, 200)?;
    let path = format!("{}/.sbx/proxy/81.sock", sandbox.home);
    let listener = UnixListener::bind(&path)?;
    std::os::unix::fs::lchown(&path, Some(sandbox.uid), Some(sandbox.uid))?;
    std::thread::spawn(move || {
        let (mut caller, _) = listener.accept()?;
        caller.read(&mut [0; 4096]).and_then(|_| caller.write_all(b"HTTP/1.0 200 OK\r\n\r\n"))
    });
    expect("another uid's service", sandbox.door.get("/proxy/81/").await?.status, 502)
        .and(holds(502))
}

/// One of each kind that does no harm if it is let through.
fn sandbox_routes(stage: &Stage) -> [(&'static str, &'static str, String); 4] {
    [
        ("POST", "/exec", stage.neighbour.request(&Action::Kernel).to_string()),
        ("GET", "/processes", String::new()),
        ("GET", "/files/stat?path=/", String::new()),
        ("GET", "/proxy/80/", String::new()),
    ]
}

async fn expect_on_sandbox_routes(
    stage: &Stage,
    door: &crate::wire::Door,
    status: u16,
) -> Result<(), Trouble> {
    for (method, route, body) in sandbox_routes(stage) {
        control(route, stage.neighbour.door.send(method, route, body.clone()).await?.status, 200)?;
        expect(route, door.send(method, route, body).await?.status, status)?;
    }
    Ok(())
}

async fn no_dedicated_routes(stage: &Stage) -> Outcome {
    let host = &stage.host.door;
    expect_on_sandbox_routes(stage, &host.below("/v1", &host.token), 404).await.and(holds(404))
}

async fn sandbox_token(stage: &Stage) -> Outcome {
    let (host, token) = (&stage.host.door, &stage.attacker.door.token);
    expect_on_sandbox_routes(stage, &stage.neighbour.door.below("", token), 403).await?;
    for door in [
        host.below("/v1/sandboxes", &host.token),
        stage.neighbour.door.below("/token", &host.token),
    ] {
        control("with the host's token", door.get("").await?.status, 200)?;
        expect("a host's route", door.below("", token).get("").await?.status, 403)?;
    }
    holds(403)
}

async fn host_token(stage: &Stage) -> Outcome {
    let token = &stage.host.door.token;
    expect_on_sandbox_routes(stage, &stage.neighbour.door.below("", token), 403).await?;
    let spare = stage.host.create(json!({})).await?;
    expect("a delete", spare.door.below("", token).send("DELETE", "", "").await?.status, 403)
        .and(holds(403))
}

async fn uid_in_use_is_skipped(stage: &Stage) -> Outcome {
    // On another's host, the next uid may be given to someone else meanwhile.
    stage.own_server.as_ref().ok_or(Trouble::cannot_run("it needs a server of our own"))?;
    // Both those that the host has made ready, and some that it has yet to look at.
    let first = stage.host.create(json!({})).await?.uid;
    let in_use = first + 1..first + 17;
    let _leftovers: Vec<_> = in_use.clone().map(idle_as).collect::<Result<_, _>>()?;
    let mut next = first;
    for _ in in_use.clone() {
        if next <= first {
            next = stage.host.create(json!({})).await?.uid;
        }
    }
    control("uids follow each other", (first + 1..first + 48).contains(&next), true)?;
    expect("it got a leftover's uid", in_use.contains(&next), false).and(holds("skipped"))
}

async fn minimum_abi(stage: &Stage) -> Outcome {
    stage.own_server.as_ref().ok_or(Trouble::cannot_run("it needs a server of our own"))?;
    let start = |abi| OwnServer::start(abi, &[(var::HOST_MODE, "1")]);
    start(6)?;
    let said = start(5).err().map(|error| error.to_string()).unwrap_or_default();
    expect("a refusal at ABI 5", said.contains("needs Landlock ABI 6"), true)
        .and(holds("no start at ABI 5"))
}
