//! Carrying out a fault, or arming it.

use std::sync::Arc;
use std::time::Duration;

use http::Request;
use sbx_client::Token;
use sbx_io::{body, lock};
use sbx_jobs::JobsService;
use sbx_protocol::job_settings::{label, var};
use sbx_protocol::jobs::{Expose, Job, JobSpec};
use sbx_protocol::{SERVER_PORT, json};

use super::{Fault, account, cache};
use crate::Scene;
use crate::fakes::Mishap;
use crate::scene::{HUB, ORGANISATION};
use crate::trace::Event;

const USER: &str = "dev";
const OTHER_USER: &str = "other";
pub const IMPOSTOR_SECRET: &str = "impostor";

pub fn grant_tokens(scene: &Scene, hub: &JobsService) {
    hub.grant(lock(&scene.tokens)[0].clone(), account(USER));
    hub.grant(Token::new(OTHER_USER), account(OTHER_USER));
}

/// `None` is the calm.
pub async fn strike(
    scene: &Scene,
    hub: &Arc<JobsService>,
    fault: Option<Fault>,
) -> turmoil::Result {
    let struck = |kind, place: &str| scene.record(HUB, Event::Fault(kind, place.into()));
    let Some(fault) = fault else {
        let mut armed = lock(&scene.armed);
        (armed.requests, armed.cuts, armed.schedulings, armed.list_lag) = Default::default();
        scene.record(HUB, Event::Calm);
        return Ok(());
    };
    let befall = |mishap, kind| {
        let live: Vec<_> = lock(&scene.boots).iter().filter(|boot| boot.is_up()).cloned().collect();
        if let Some(boot) = scene.pick(&live) {
            struck(kind, boot.job.as_str());
            boot.befall(mishap);
        }
    };
    match fault {
        Fault::Request { harm, aim, times } => lock(&scene.armed).requests.push((harm, aim, times)),
        Fault::Cut { after_bytes, of_reply } => {
            lock(&scene.armed).cuts.push((after_bytes, of_reply))
        }
        Fault::SlowScheduling { ms } => {
            lock(&scene.armed).schedulings.push(Some(Duration::from_millis(ms)))
        }
        Fault::FailedScheduling => lock(&scene.armed).schedulings.push(None),
        Fault::LaggingLists { lag_ms } => {
            lock(&scene.armed).list_lag = Duration::from_millis(lag_ms)
        }
        Fault::KillIdleConnections => {
            if super::wire::kill_idle(scene) > 0 {
                struck("idle-kill", "");
            }
        }
        Fault::CrashJob => befall(Mishap::End, "job-crashed"),
        Fault::RestartServer => befall(Mishap::Restart, "server-restarted"),
        Fault::CrashClient(name) => {
            let _ = lock(&scene.armed).crash_of(&name).set(());
            struck("client-crashed", &name);
        }
        Fault::Impostor => impersonate(scene, hub).await?,
        Fault::RotateToken => {
            let mut tokens = lock(&scene.tokens);
            let new = Token::new(format!("hf_{}", tokens.len()));
            tokens.iter().for_each(|old| hub.revoke(old));
            hub.grant(new.clone(), account(USER));
            lock(&scene.clients).values().for_each(|(client, _)| client.rotate_token(new.clone()));
            tokens.push(new);
            struck("token-rotated", "");
        }
        Fault::ClockJump { secs } => {
            let clocks: Vec<_> = lock(&scene.clients)
                .iter()
                .map(|(name, (_, clock))| (name.clone(), clock.clone()))
                .collect();
            if let Some((name, clock)) = scene.pick(&clocks) {
                clock.jump(secs);
                struck("clock-jump", &name);
            }
        }
        Fault::ServerClockJump { secs } => {
            let live: Vec<_> =
                lock(&scene.boots).iter().filter(|boot| boot.is_up()).cloned().collect();
            if let Some(boot) = scene.pick(&live) {
                boot.clock.jump(secs);
                struck("server-clock-jump", boot.job.as_str());
            }
        }
        Fault::ExpireCache => {
            scene.store.let_time_pass(16 * 60);
            struck("cache-expired", "");
        }
        Fault::TruncateCache => {
            cache::truncate(scene).into_iter().for_each(|file| struck("cache-truncated", &file))
        }
        Fault::EditCache => cache::edit(scene, &hub.jobs())
            .into_iter()
            .for_each(|file| struck("cache-edited", &file)),
        Fault::ForeignCache => {
            cache::replace(scene).into_iter().for_each(|file| struck("cache-foreign", &file))
        }
    }
    Ok(())
}

/// Everything but the initiator and the secret is as in a real host.
async fn impersonate(scene: &Scene, hub: &Arc<JobsService>) -> turmoil::Result {
    let hosts: Vec<Job> =
        hub.jobs().into_iter().filter(|job| job.label(label::POOL).is_some()).collect();
    let Some(host) = scene.pick(&hosts) else { return Ok(()) };
    let spec = JobSpec {
        workload: host.workload,
        secrets: [(var::TOKEN.into(), IMPOSTOR_SECRET.into())].into(),
        expose: Expose { ports: vec![SERVER_PORT], ports_public: Vec::new() },
        ..JobSpec::default()
    };
    let request = Request::post(format!("/api/jobs/{ORGANISATION}"))
        .header("authorization", format!("Bearer {OTHER_USER}"));
    let response = hub.clone().handle(request.body(body::full(json::to_vec(&spec)))?).await;
    let job: Job = json::parse_object(
        &body::collect(response.into_body(), usize::MAX, Duration::from_secs(1)).await?,
    )?;
    scene.record(HUB, Event::Fault("impostor", host.id.to_string()));
    scene.record(HUB, Event::Impostor(job.id));
    Ok(())
}

pub fn is_impostor(job: &Job) -> bool {
    job.initiator.as_ref().is_some_and(|initiator| initiator.id != account(USER).id)
}
