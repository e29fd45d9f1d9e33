//! The routes of the Jobs API.

use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode, header};
use sbx_io::{Body, body};
use sbx_protocol::jobs::{
    Account, JobSpec, OWN_NAMESPACE, SCHEDULING_TIMEOUT_SECS, Stage, check_labels,
};
use sbx_protocol::json::{self, Invalid};
use sbx_protocol::query::Query;
use sbx_protocol::{env, limits};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ProxyOrigin;
use crate::service::{JobsService, Refusal};

type Reply = Result<Response<Body>, Refusal>;

pub async fn route(service: &JobsService, caller: &Account, request: Request<Body>) -> Reply {
    let (head, body) = request.into_parts();
    let proxy = head.extensions.get::<ProxyOrigin>().unwrap_or(&service.settings.proxy);
    let no_route = || {
        let (method, path) = (&head.method, head.uri.path());
        let problem = format!(
            "no route {method} {path}: this is sbx's stand-in for the Jobs API, not the Hub"
        );
        Refusal(StatusCode::NOT_FOUND, problem)
    };
    let segments: Vec<&str> = head.uri.path().split('/').skip(1).collect();
    let (namespace, route) = match segments.as_slice() {
        ["api", "whoami-v2"] => return ok(caller),
        ["api", "jobs", namespace, route @ ..] => (*namespace, route),
        _ => return Err(no_route()),
    };
    let owner =
        service.namespaces(caller).find(|own| namespace == OWN_NAMESPACE || own.name == namespace);
    let owner = owner.ok_or_else(|| {
        Refusal(
            StatusCode::NOT_FOUND,
            format!("no namespace {namespace}; yours is {}", caller.name),
        )
    })?;
    let get = |id| service.get(id, |found| found == owner);
    match (head.method.as_str(), route) {
        ("POST", []) => {
            let spec = read_json(body).await?;
            check(&spec)?;
            let job = service.create(owner, caller, spec)?;
            let started = job.reaches(|stage| stage != Stage::Scheduling);
            let _ = tokio::time::timeout(service.settings.create_wait, started).await;
            ok(&job.describe(proxy))
        }
        ("GET", []) => list(service, owner, &head, proxy),
        ("GET", [id]) => ok(&get(id)?.describe(proxy)),
        ("POST", [id, "cancel"]) => {
            let job = get(id)?;
            job.cancel().await;
            ok(&job.describe(proxy))
        }
        ("GET", [id, "logs"]) => {
            let tail = Query::parse(head.uri.query()).get("tail", "a number of lines")?;
            let events = get(id)?.logs.follow(tail.unwrap_or(usize::MAX));
            // A stock client that does not follow stops at the first line that is newer.
            let now = httpdate::fmt_http_date(service.clock.now());
            let response = body::response(StatusCode::OK, "text/event-stream", events);
            Ok(with_header(response, header::DATE, Some(now)))
        }
        _ => Err(no_route()),
    }
}

fn ok(value: &impl Serialize) -> Reply {
    Ok(body::json_response(StatusCode::OK, json::to_vec(value)))
}

fn with_header(
    mut response: Response<Body>,
    name: header::HeaderName,
    value: Option<String>,
) -> Response<Body> {
    let value = value.and_then(|text| HeaderValue::try_from(text).ok());
    response.headers_mut().extend(value.map(|value| (name, value)));
    response
}

pub async fn read_json<T: DeserializeOwned>(body: Body) -> Result<T, Refusal> {
    let body = body::collect(body, limits::JSON_BODY_BYTES, limits::BODY_STALL).await;
    Ok(json::parse_object(&body.map_err(|e| Refusal(e.status(), e.to_string()))?)?)
}

fn check(spec: &JobSpec) -> Result<(), Invalid> {
    let workload = &spec.workload;
    let unsupported =
        spec.others.iter().find(|(_, value)| !value.is_null()).map(|(name, _)| &**name);
    if let Some(field) = unsupported.or(spec.expose.ports_public.first().map(|_| "portsPublic")) {
        return Err(Invalid::field(field, "sbx's stand-in for the Jobs API cannot provide this"));
    }
    if workload.command.is_empty() {
        return Err(Invalid::field("command", "is missing or empty"));
    }
    if spec.timeout_seconds.is_some_and(|secs| secs == 0 || secs > limits::DURATION_SECS) {
        return Err(Invalid::field("timeoutSeconds", "expected 1 second to ten years"));
    }
    if workload
        .scheduling_timeout_seconds
        .is_some_and(|secs| !SCHEDULING_TIMEOUT_SECS.contains(&secs))
    {
        return Err(Invalid::field("schedulingTimeoutSeconds", "expected 5 seconds to a day"));
    }
    check_labels(&workload.labels)?;
    env::check("environment", &workload.environment)?;
    env::check("secrets", &spec.secrets)
}

/// One page, newest first, of the jobs in any of the stages that have all of the labels.
fn list(service: &JobsService, owner: &Account, head: &Parts, proxy: &ProxyOrigin) -> Reply {
    let query = Query::parse(head.uri.query());
    let before = query.get("before", "a time")?;
    let mut jobs = service.records();
    jobs.retain(|record| {
        let (job, stage) = (&record.created, record.stage().to_string());
        let has = |label: &str| label.split_once('=').is_some_and(|(k, v)| job.label(k) == Some(v));
        (query.text("stage").is_none()
            || query.all("stage").any(|wanted| wanted.eq_ignore_ascii_case(&stage)))
            && query.all("label").all(has)
            && job.owner == *owner
            && before.is_none_or(|before| job.created_at.as_millis() < before)
    });
    let (page, rest) = jobs.split_at(jobs.len().min(service.settings.page_size));
    let link = page.last().filter(|_| !rest.is_empty()).and_then(|last| {
        let host = head.headers.get(header::HOST)?.to_str().ok()?;
        let next = query.without("before").with("before", last.created.created_at.as_millis());
        Some(format!("<http://{host}{}{next}>; rel=\"next\"", head.uri.path()))
    });
    let page: Vec<_> = page.iter().map(|job| job.describe(proxy)).collect();
    Ok(with_header(ok(&page)?, header::LINK, link))
}
