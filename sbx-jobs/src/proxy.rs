//! The Jobs proxy: from a job's host name to its exposed port.

use http::{Request, Response, StatusCode, header};
use sbx_io::Body;
use sbx_protocol::ids::JobId;
use sbx_protocol::jobs::Account;
use sbx_protocol::json::Invalid;

use crate::service::{JobsService, Refusal};

pub async fn forward(
    service: &JobsService,
    caller: &Account,
    id: &JobId,
    port: u16,
    mut request: Request<Body>,
) -> Result<Response<Body>, Refusal> {
    if let Some(delay) = service.settings.proxy_delay {
        tokio::time::sleep(delay).await;
    }
    let job =
        service.get(id.as_str(), |owner| service.namespaces(caller).any(|own| own == owner))?;
    if !job.exposed.contains(&port) {
        return Err(Refusal(
            StatusCode::NOT_FOUND,
            format!("job {id} does not expose port {port}"),
        ));
    }
    let not_running =
        || Refusal(StatusCode::SERVICE_UNAVAILABLE, format!("job {id} is {}", job.stage()));
    let upstream = job.upstream().ok_or_else(not_running)?;
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let target =
        format!("http://job:{port}{path}").parse().map_err(|e| Invalid::field("path", e))?;
    // Whatever owns the port would otherwise get the key to every other job.
    request.headers_mut().remove(header::AUTHORIZATION);
    sbx_io::forward(|request| upstream.send(request), request, target, std::future::pending())
        .await
        .map_err(|error| {
            Refusal(StatusCode::BAD_GATEWAY, format!("job {id} did not answer: {error}"))
        })
}
