//! What the hub sees of executions: which one each request named, and what came of it.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use sbx_client::{JobId, SandboxId};
use sbx_io::{Body, Clock, lock};
use sbx_protocol::capability::Claims;
use sbx_protocol::identity::{Verdict, Wakefulness};
use sbx_protocol::moves::{Phase, Whereabouts};
use sbx_protocol::signing::KeySet;
use sbx_protocol::{TOKEN_HEADER, headers};

use super::proxy::with_json;
use crate::Scene;
use crate::marks::Mark;
use crate::scene::HUB;
use crate::trace::{Event, Served};

/// A longer stream may have left the server long before the hub passes it on.
const SHORT_STREAM_BYTES: usize = 1000;

pub struct Witness {
    scene: Arc<Scene>,
    job: JobId,
    path: String,
    claims: Option<Claims>,
    delivered: usize,
    server_ms: u64,
}

fn server_ms(scene: &Scene, job: &JobId) -> u64 {
    lock(&scene.boots).iter().find(|boot| boot.job == *job).map_or(0, |boot| boot.clock.now_ms())
}

impl Witness {
    pub fn of(scene: &Arc<Scene>, job: &JobId, request: &Request<Bytes>) -> Self {
        Self {
            scene: scene.clone(),
            job: job.clone(),
            path: request.uri().path().into(),
            claims: request
                .headers()
                .get(TOKEN_HEADER)
                .and_then(|token| Claims::unverified(token.to_str().ok()?)),
            delivered: scene.entry_count(),
            server_ms: server_ms(scene, job),
        }
    }

    pub async fn see(self, response: Response<Body>) -> Response<Body> {
        let Self { scene, job, path, claims, delivered, server_ms: before } = self;
        let said = response.headers().clone();
        let header = |name| said.get(name).and_then(|value| value.to_str().ok());
        let marks = [
            (Mark::RouteRefused, header(headers::VERDICT) == Some(Verdict::RefreshRoute.as_str())),
            (Mark::RefusedWhileMoving, header(headers::VERDICT) == Some(Verdict::Moving.as_str())),
            (Mark::ClockCorrected, header(headers::TIME).is_some()),
            (Mark::KeyCorrected, header(headers::KEYS).is_some()),
            (Mark::MoveDiscarded, path.ends_with("/discard")),
        ];
        marks
            .into_iter()
            .filter(|(_, is_reached)| *is_reached)
            .for_each(|(mark, _)| scene.mark(HUB, mark));
        if let Some(claims) = claims.clone().filter(|_| response.status().is_success()) {
            let server_ms = [before, server_ms(&scene, &job)];
            scene.record(
                HUB,
                Event::Served(Box::new(Served { claims, by: job.clone(), delivered, server_ms })),
            );
        }
        match (path.rsplit('/').next(), claims) {
            (Some("resume"), _) => {
                let see = |said: &mut Wakefulness| {
                    said.route.iter().for_each(|route| {
                        scene.record(HUB, Event::Installed(route.identity.clone()))
                    })
                };
                with_json(response, see).await
            }
            (Some("activate"), _) => {
                let see = |said: &mut Whereabouts| {
                    for found in said.member.iter().filter(|_| said.phase != Phase::Staged) {
                        scene.record(
                            HUB,
                            Event::Activated(SandboxId {
                                job: job.clone(),
                                member: Some(found.info.id.clone()),
                            }),
                        );
                        found.route.iter().for_each(|route| {
                            scene.record(HUB, Event::Installed(route.identity.clone()))
                        });
                    }
                };
                with_json(response, see).await
            }
            (Some("keys"), _) => {
                let see = |keys: &mut KeySet| {
                    scene.record(HUB, Event::OldestKey(job, keys.epochs().next().unwrap_or(0)))
                };
                with_json(response, see).await
            }
            (Some("exec" | "output"), Some(Claims { identity, .. }))
                if response.status().is_success() =>
            {
                let mut bytes = 0;
                response.map(|body| {
                    let see = move |frame: hyper::body::Frame<Bytes>| {
                        bytes += frame.data_ref().map_or(0, Bytes::len);
                        if bytes < SHORT_STREAM_BYTES {
                            scene.record(HUB, Event::Streamed(identity.clone()));
                        }
                        frame
                    };
                    body.map_frame(see).boxed_unsync()
                })
            }
            _ => response,
        }
    }
}
