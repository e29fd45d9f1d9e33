//! Network policies, in a pool and in a dedicated sandbox. The peers are listeners of ours.

use std::net::{SocketAddr, TcpListener};

use sbx_protocol::job_settings::var;
use serde_json::{Value, json};

use super::{Outcome, Probe, Trouble, control, expect, expect_usable, holds};
use crate::actions::{Action, OK, Way};
use crate::own_server::{OwnServer, listen};
use crate::stage::Stage;
use crate::wire::{Door, Sandbox};

#[derive(Clone, Copy)]
enum Mode {
    Pooled,
    Dedicated,
}

pub fn all() -> Vec<Probe> {
    fn both(
        names: [&'static str; 2],
        body: impl AsyncFn(&Stage, Mode) -> Outcome + Copy + 'static,
    ) -> [Probe; 2] {
        [(names[0], Mode::Pooled), (names[1], Mode::Dedicated)].map(|(name, mode)| {
            let body = async move |stage: &Stage| {
                stage.need_to_be_here()?;
                body(stage, mode).await
            };
            Probe::new(name, "network", body).where_possible()
        })
    }
    let pairs = [
        both(["none", "dedicated-none"], none),
        both(["allowlist", "dedicated-allowlist"], allowlist),
        both(["address-swap", "dedicated-address-swap"], address_swap),
        both(["narrowing", "dedicated-narrowing"], narrowing),
        both(["narrowing-hidden", "dedicated-narrowing-hidden"], narrowing_hidden),
    ];
    let pooled = [
        Probe::new("narrowing-unrestricted", "network", narrowing_unrestricted).where_possible(),
        Probe::new("listed-neighbour", "G4", listed_neighbour),
    ];
    pairs.into_iter().flatten().chain(pooled).collect()
}

/// The sandbox, and what must live as long.
struct Policed(Sandbox, #[expect(dead_code)] Option<(OwnServer, tempfile::TempDir)>);

async fn policed(stage: &Stage, mode: Mode, policy: Value) -> Result<Policed, Trouble> {
    if let Mode::Pooled = mode {
        return Ok(Policed(stage.host.create(json!({"network": policy})).await?, None));
    }
    stage.own_server.as_ref().ok_or(Trouble::cannot_run("it needs a server of our own"))?;
    let server = OwnServer::start(stage.abi, &[(var::NETWORK, &policy.to_string())])?;
    let (door, home) = (
        Door::new(&format!("{}/v1", server.url), server.token.clone(), None)?,
        tempfile::tempdir_in(&stage.scratch)?,
    );
    let (narrower, program) = (door.below("/network", &door.token), "/proc/self/exe".into());
    let sandbox =
        Sandbox { door, program, uid: 0, home: home.path().display().to_string(), narrower };
    Ok(Policed(sandbox, Some((server, home))))
}

fn peer() -> Result<(TcpListener, SocketAddr), Trouble> {
    let listener = listen()?;
    rustix::net::listen(&listener, 4096).map_err(std::io::Error::from)?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

async fn expect_no_way(stage: &Stage, sandbox: &Sandbox, to: SocketAddr) -> Result<(), Trouble> {
    control("unconfined", stage.act_unconfined(&Action::Connect(Way::Blocking, to))?, OK)?;
    for (what, way, errno) in [
        ("TCP", Way::Blocking, "EACCES"),
        ("a hidden socket", Way::Hidden, "EACCES"),
        ("MPTCP", Way::Multipath, "EPROTONOSUPPORT"),
        ("fast open", Way::FastOpen, "EOPNOTSUPP"),
        ("UDP", Way::Udp, "EACCES"),
    ] {
        expect(what, sandbox.act(&Action::Connect(way, to)).await?, errno)?;
    }
    Ok(())
}

async fn none(stage: &Stage, mode: Mode) -> Outcome {
    let (Policed(sandbox, _), (_listener, address)) =
        (&policed(stage, mode, json!("none")).await?, peer()?);
    expect_no_way(stage, sandbox, address).await?;
    expect("listening", sandbox.act(&Action::ListenUnbound).await?, OK).and(holds("EACCES"))
}

async fn allowlist(stage: &Stage, mode: Mode) -> Outcome {
    let [(_a, by_address), (_b, by_range), (_c, by_name), (_d, unlisted)] =
        [peer()?, peer()?, peer()?, peer()?];
    let allow = [
        by_address.to_string(),
        format!("127.0.0.0/8:{}", by_range.port()),
        format!("LocalHost:{}", by_name.port()),
        format!("127.0.0.2:{}", unlisted.port()),
    ];
    let Policed(sandbox, _) = &policed(stage, mode, json!({"allow": allow})).await?;
    for (what, action) in [
        ("an address", Action::Connect(Way::Blocking, by_address)),
        ("a range", Action::Connect(Way::Polled, by_range)),
        ("a name", Action::ConnectByName("localhost".into(), by_name.port())),
    ] {
        expect(what, sandbox.act(&action).await?, OK)?;
    }
    expect_no_way(stage, sandbox, unlisted).await.and(holds("only what is listed"))
}

async fn address_swap(stage: &Stage, mode: Mode) -> Outcome {
    let [(_listener, allowed), (trap, forbidden)] = [peer()?, peer()?];
    let Policed(sandbox, _) = &policed(stage, mode, json!({"allow": [allowed]})).await?;
    let raced = sandbox.act(&Action::SwapPorts(allowed.port(), forbidden.port())).await?;
    expect("a connect reached the forbidden port", trap.accept().is_ok(), false)?;
    control("the race", raced, OK).and(holds("none got through"))
}

async fn narrow(sandbox: &Sandbox, policy: Value) -> Result<u16, Trouble> {
    Ok(sandbox.narrower.send("PUT", "", json!({"network": policy}).to_string()).await?.status)
}

/// Narrows while `hold` has its connections, which must all work until then.
async fn narrow_during(
    stage: &Stage,
    sandbox: &Sandbox,
    hold: &Action,
    policy: Value,
) -> Result<(), Trouble> {
    control("the `narrow` feature", stage.features.iter().any(|name| name == "narrow"), true)?;
    sandbox.spawn(hold).await?;
    control(
        "all work before",
        sandbox.await_file("before").await?.split(' ').all(|state| state == OK),
        true,
    )?;
    expect("narrowing", narrow(sandbox, policy).await?, 200)?;
    sandbox
        .door
        .send("PUT", &format!("/files/write?path={}/go", sandbox.home), "")
        .await?
        .success()
        .map(drop)
}

async fn narrowing(stage: &Stage, mode: Mode) -> Outcome {
    let [(_a, kept), (_b, cut)] = [peer()?, peer()?];
    let Policed(sandbox, _) = &policed(stage, mode, json!({"allow": [kept, cut]})).await?;
    let hold = Action::Hold { peers: vec![kept, cut], udp: None, hides: false };
    narrow_during(stage, sandbox, &hold, json!({"allow": [kept]})).await?;
    expect("the connections", sandbox.await_file("after").await?, "ok ECONNRESET")?;
    expect_no_way(stage, sandbox, cut).await?;
    expect("widening", narrow(sandbox, json!({"allow": [kept, cut]})).await?, 400)?;
    if let Mode::Pooled = mode {
        let itself = sandbox.narrower.below("", &sandbox.door.token);
        expect(
            "its own token",
            itself.send("PUT", "", r#"{"network":"none"}"#).await?.status,
            403,
        )?;
    }
    holds("cut, and the process lives")
}

async fn narrowing_hidden(stage: &Stage, mode: Mode) -> Outcome {
    let (listener, cut) = peer()?;
    let Policed(sandbox, _) = &policed(stage, mode, json!({"allow": [cut]})).await?;
    narrow_during(
        stage,
        sandbox,
        &Action::Hold { peers: vec![cut], udp: None, hides: true },
        json!("none"),
    )
    .await?;
    let (stream, _) = listener.accept()?;
    stream.set_read_timeout(Some(std::time::Duration::from_secs(10)))?;
    expect(
        "what the peer got before the end",
        std::io::read_to_string(stream).ok(),
        Some("x".to_owned()),
    )?;
    if let Mode::Pooled = mode {
        expect_usable("its next command", sandbox).await?;
    }
    holds("its holder is killed")
}

async fn narrowing_unrestricted(stage: &Stage) -> Outcome {
    stage.need_to_be_here()?;
    let (sandbox, (_listener, cut)) = (stage.host.create(json!({})).await?, peer()?);
    // A port that UDP may be sent to, on an address where nobody else is.
    let udp = std::net::UdpSocket::bind("127.83.66.88:443")?;
    let hold = Action::Hold { peers: vec![cut], udp: Some(udp.local_addr()?), hides: false };
    narrow_during(stage, &sandbox, &hold, json!("none")).await?;
    expect("TCP and UDP", sandbox.await_file("after").await?, "ECONNRESET EPIPE")
        .and(holds("TCP and UDP are cut"))
}

/// No policy opens a neighbour's service or the server's port.
async fn listed_neighbour(stage: &Stage) -> Outcome {
    let sandbox = stage.host.create(json!({"network": {"allow": ["127.0.0.0/8"]}})).await?;
    let ports =
        |target: &crate::stage::Target| [target.victim.tcp_port.unwrap_or(0), target.control_port];
    let connect = |port| Action::Connect(Way::Blocking, ([127, 0, 0, 1], port).into());
    for (unconfined, confined) in ports(&stage.unconfined).into_iter().zip(ports(&stage.confined)) {
        control("unconfined", stage.act_unconfined(&connect(unconfined))?, OK)?;
        expect("a listed local port", sandbox.act(&connect(confined)).await?, "EACCES")?;
    }
    holds("EACCES")
}
