//! The hub's front, which harms requests on their way to the real Jobs API and proxy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use sbx_client::JobId;
use sbx_io::{Body, Clock, body, lock};
use sbx_jobs::JobsService;
use sbx_protocol::health::Health;
use sbx_protocol::jobs::{self, Job};
use sbx_protocol::pool::{CreateResponse, Room};
use sbx_protocol::{SERVER_PORT, headers, json};
use tokio::time::sleep;

use super::witness::Witness;
use super::{Aim, Harm};
use crate::Scene;
use crate::fakes::SimClock;
use crate::marks::Mark;
use crate::scene::HUB;
use crate::trace::Event;

const PATIENCE: Duration = Duration::from_secs(60);

/// Each job that a list has shown, and when it last rightly did.
type Shown = BTreeMap<JobId, (Duration, Job)>;

pub struct Front {
    scene: Arc<Scene>,
    hub: Arc<JobsService>,
    /// By URL.
    shown: Mutex<BTreeMap<String, Shown>>,
    /// The URLs of the pieces of input that a server has answered.
    pieces: Mutex<BTreeSet<String>>,
}

fn job_of(request: &Request<Bytes>) -> Option<JobId> {
    Some(jobs::parse_exposed_host(request.headers().get(header::HOST)?.to_str().ok()?)?.0)
}

fn aim_of(request: &Request<Bytes>) -> Aim {
    let segments: Vec<&str> = request.uri().path().split('/').skip(1).collect();
    match (request.method().as_str(), segments.as_slice()) {
        ("POST", ["v1", "sandboxes"]) => Aim::Create,
        ("POST", [.., "exec" | "processes"]) => Aim::Start,
        ("DELETE", ["v1", "sandboxes", _]) | ("POST", ["v1", "host", _]) => Aim::Delete,
        (_, [.., "stdin" | "ack" | "output"]) => Aim::Stream,
        (_, [.., "pause" | "resume" | "move" | "fork"] | ["v1", "host", "sandboxes", ..]) => {
            Aim::Lifecycle
        }
        ("POST", ["api", "jobs", _]) => Aim::NewJob,
        ("POST", [.., "cancel"]) => Aim::Cancel,
        ("GET", ["health"]) => Aim::Health,
        _ => Aim::Any,
    }
}

fn refusal(status: u16) -> Response<Body> {
    body::response(
        StatusCode::from_u16(status).unwrap_or_default(),
        "text/html",
        body::full("<h1>Error</h1>"),
    )
}

/// Lets `change` rewrite a successful JSON answer.
pub(super) async fn with_json<T: serde::de::DeserializeOwned + serde::Serialize>(
    response: Response<Body>,
    change: impl FnOnce(&mut T),
) -> Response<Body> {
    if !response.status().is_success() {
        return response;
    }
    let (mut head, content) = response.into_parts();
    let content = body::collect(content, usize::MAX, PATIENCE).await.ok();
    let Some(mut value) = content.and_then(|json| serde_json::from_slice(&json).ok()) else {
        return refusal(502);
    };
    change(&mut value);
    head.headers.remove(header::CONTENT_LENGTH);
    Response::from_parts(head, body::full(json::to_vec(&value)))
}

impl Front {
    pub fn new(scene: Arc<Scene>, hub: Arc<JobsService>) -> Arc<Self> {
        Arc::new(Self { scene, hub, shown: Mutex::default(), pieces: Mutex::default() })
    }

    pub async fn handle(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let (mut head, content) = request.into_parts();
        let Ok(content) = body::collect(content, usize::MAX, PATIENCE).await else {
            return refusal(502);
        };
        head.extensions.clear();
        let request = Request::from_parts(head, content);
        let Some(harm) = self.harm_for(&request) else { return self.deliver(request).await };
        let place = format!("{} {}", request.method(), request.uri().path());
        let struck = |kind| self.scene.record(HUB, Event::Fault(kind, place));
        match harm {
            Harm::RateLimit { secs } => {
                struck("429");
                let mut response = refusal(429);
                response.headers_mut().extend(
                    HeaderValue::try_from(format!("\"api\";r=0;t={secs}"))
                        .map(|limit| (header::HeaderName::from_static("ratelimit"), limit)),
                );
                response
            }
            Harm::Refuse(status) => {
                struck(
                    [(502, "502"), (503, "503"), (504, "504")]
                        .iter()
                        .find(|(code, _)| *code == status)
                        .map_or("cancel-failed", |(_, kind)| kind),
                );
                refusal(status)
            }
            Harm::LoseReply => {
                struck("reply-lost");
                drop(self.deliver(request).await);
                refusal(502)
            }
            Harm::Duplicate { after_ms } => {
                struck("duplicate");
                tokio::spawn(self.clone().deliver_late(request.clone(), after_ms));
                self.deliver(request).await
            }
            Harm::Stall { ms } => {
                struck("stall");
                tokio::spawn(self.clone().deliver_late(request, ms))
                    .await
                    .unwrap_or_else(|_| refusal(504))
            }
            Harm::Misdeliver => self.misdeliver(request, struck).await,
            Harm::HideFeatures => {
                with_json(self.deliver(request).await, |health: &mut Health| {
                    health.details.iter_mut().for_each(|details| details.features.clear())
                })
                .await
            }
        }
    }

    fn harm_for(&self, request: &Request<Bytes>) -> Option<Harm> {
        let requests = &mut lock(&self.scene.armed).requests;
        let fits = |(harm, aim, _): &(Harm, Aim, u32)| {
            [Aim::Any, aim_of(request)].contains(aim)
                && (*harm != Harm::Misdeliver || job_of(request).is_some())
        };
        let index = requests.iter().position(fits)?;
        requests[index].2 = requests[index].2.saturating_sub(1);
        Some(if requests[index].2 == 0 { requests.remove(index).0 } else { requests[index].0 })
    }

    async fn misdeliver(
        &self,
        mut request: Request<Bytes>,
        struck: impl FnOnce(&'static str),
    ) -> Response<Body> {
        let meant = job_of(&request);
        let others: Vec<_> = lock(&self.scene.boots)
            .iter()
            .filter(|boot| boot.is_up() && Some(&boot.job) != meant.as_ref())
            .cloned()
            .collect();
        let host = self.scene.pick(&others).and_then(|other| {
            format!("{}.jobs.test", jobs::exposed_label(&other.job, SERVER_PORT)).parse().ok()
        });
        let Some(host) = host else { return self.deliver(request).await };
        struck("misdelivery");
        request.headers_mut().insert(header::HOST, host);
        let response = self.deliver(request).await;
        self.scene.record(HUB, Event::Misdelivered { status: response.status().as_u16() });
        response
    }

    async fn deliver_late(
        self: Arc<Self>,
        request: Request<Bytes>,
        after_ms: u64,
    ) -> Response<Body> {
        sleep(Duration::from_millis(after_ms)).await;
        self.deliver(request).await
    }

    /// Also notes the rare states that only an answer shows.
    async fn deliver(&self, request: Request<Bytes>) -> Response<Body> {
        let (aim, job, uri) = (aim_of(&request), job_of(&request), request.uri().to_string());
        let is_list = request.method() == Method::GET && uri.contains("label=");

        let witness = job.as_ref().map(|job| Witness::of(&self.scene, job, &request));
        let mut response = self.hub.clone().handle(request.map(body::full)).await;
        if let Some(witness) = witness {
            response = witness.see(response).await;
        }
        let mark = |mark| self.scene.mark(HUB, mark);
        if response.headers().contains_key(headers::REPLAYED) {
            mark(if aim == Aim::Create { Mark::CreateReplayed } else { Mark::CommandReplayed });
        }
        if response.status().is_success() && uri.contains("resume=1") && !uri.contains("offset=0&")
        {
            mark(Mark::OutputResumedMidStream);
        }
        if response.status().is_success()
            && uri.contains("/stdin?")
            && !lock(&self.pieces).insert(uri.clone())
        {
            mark(Mark::InputSentAgain);
        }
        match job {
            _ if aim == Aim::Create => {
                with_json(response, |created: &mut CreateResponse| match created.room {
                    Some(room) if room.retired => mark(Mark::CreateOnRetiredHost),
                    _ if created.rejected > 0 => mark(Mark::HostTurnedCreateAway),
                    _ => {}
                })
                .await
            }
            Some(job) if uri.starts_with("/v1/host/retire") => {
                with_json(response, |room: &mut Room| {
                    if room.retired {
                        self.scene.record(HUB, Event::Retired(job));
                    }
                })
                .await
            }
            _ if is_list => with_json(response, |jobs| self.lag(uri, jobs)).await,
            _ => response,
        }
    }

    fn lag(&self, uri: String, jobs: &mut Vec<Job>) {
        let (now, lag) = (self.scene.now(), lock(&self.scene.armed).list_lag);
        let mut shown = lock(&self.shown);
        let shown = shown.entry(uri).or_default();
        let truth: Vec<JobId> = jobs.iter().map(|job| job.id.clone()).collect();
        shown.extend(jobs.iter().map(|job| (job.id.clone(), (now, job.clone()))));
        shown.retain(|_, (last_true, _)| now - *last_true <= lag);
        if lag.is_zero() {
            return;
        }
        let is_old_enough = |job: &&Job| job.created_at.0 + lag <= SimClock::default().now();
        *jobs = shown.values().map(|(_, job)| job).filter(is_old_enough).cloned().collect();
        if jobs.len() != truth.len() || jobs.iter().any(|job| !truth.contains(&job.id)) {
            self.scene.record(HUB, Event::Fault("list-lagged", String::new()));
        }
    }
}
