//! The routes of the Jobs API.

use http::{Request, Response, StatusCode};
use sbx_io::{Body, body};

use sbx_protocol::jobs::{
    Account, Job, JobSpec, OWN_NAMESPACE, SCHEDULING_TIMEOUT_SECS, Stage, check_labels,
};
use sbx_protocol::json::{self, Invalid};
use sbx_protocol::query::Query;
use sbx_protocol::{env, limits};
use serde::Serialize;

use crate::service::{JobsService, Refusal};

type Reply = Result<Response<Body>, Refusal>;

pub async fn route(service: &JobsService, caller: &Account, request: Request<Body>) -> Reply {
    let (head, body) = request.into_parts();
    let query = Query::parse(head.uri.query());

    let no_route =
        || Refusal(StatusCode::NOT_FOUND, format!("no route {} {}", head.method, head.uri.path()));
    let segments: Vec<&str> = head.uri.path().split('/').skip(1).collect();
    let (namespace, route) = match segments.as_slice() {
        ["api", "whoami-v2"] => return ok(caller),
        ["api", "jobs", namespace, route @ ..] => (*namespace, route),
        _ => return Err(no_route()),
    };
    let owner =
        service.namespaces(caller).find(|own| namespace == OWN_NAMESPACE || own.name == namespace);
    let owner = owner.ok_or_else(no_route)?;
    let get = |id| service.get(id, |found| found == owner);
    match (head.method.as_str(), route) {
        ("POST", []) => create(service, owner, caller, body).await,
        ("GET", []) => ok(&list(service, owner, &query)),
        ("GET", [id]) => ok(&get(id)?.describe()),
        ("POST", [id, "cancel"]) => {
            let job = get(id)?;
            job.cancel().await;
            ok(&job.describe())
        }
        ("GET", [id, "logs"]) => {
            let tail = query.get("tail", "a number of lines")?.unwrap_or(usize::MAX);
            Ok(body::response(StatusCode::OK, "text/event-stream", get(id)?.logs.follow(tail)))
        }
        _ => Err(no_route()),
    }
}

fn ok(value: &impl Serialize) -> Reply {
    Ok(body::json_response(StatusCode::OK, json::to_vec(value)))
}

async fn create(service: &JobsService, owner: &Account, caller: &Account, body: Body) -> Reply {
    let body = body::collect(body, limits::JSON_BODY_BYTES, limits::BODY_STALL).await;
    let spec: JobSpec = json::parse_object(&body.map_err(|e| Refusal(e.status(), e.to_string()))?)?;
    check(&spec)?;
    let job = service.create(owner, caller, spec)?;
    let started = job.reaches(|stage| stage != Stage::Scheduling);
    let _ = tokio::time::timeout(service.settings.create_wait, started).await;
    ok(&job.describe())
}

fn check(spec: &JobSpec) -> Result<(), Invalid> {
    let workload = &spec.workload;
    if workload.command.is_empty() {
        return Err(Invalid::field("command", "is missing or empty"));
    }
    if spec.timeout_seconds.is_some_and(|secs| secs == 0 || secs > limits::DURATION_SECS) {
        return Err(Invalid::field("timeoutSeconds", "expected 1 second to ten years"));
    }
    if spec.scheduling_timeout_seconds.is_some_and(|secs| !SCHEDULING_TIMEOUT_SECS.contains(&secs))
    {
        return Err(Invalid::field("schedulingTimeoutSeconds", "expected 5 seconds to a day"));
    }
    check_labels(&workload.labels)?;
    env::check("environment", &workload.environment)?;
    env::check("secrets", &spec.secrets)
}

/// Jobs in any of the stages that have all of the labels.
fn list(service: &JobsService, owner: &Account, query: &Query) -> Vec<Job> {
    let mut jobs = service.jobs();
    jobs.retain(|job| {
        let stage = job.status.stage.to_string();
        let has = |label: &str| label.split_once('=').is_some_and(|(k, v)| job.label(k) == Some(v));
        (query.text("stage").is_none() || query.all("stage").any(|wanted| wanted == stage))
            && query.all("label").all(has)
            && job.owner == *owner
    });
    jobs
}
