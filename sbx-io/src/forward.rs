//! Proxying one request, for the Jobs proxy and the port proxy alike.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;

use crate::serve::Slot;
use crate::{Body, SendError};

/// Sends `request` on to `target`. After a 101, bytes flow both ways until both sides close, or
/// until `cut` completes.
pub async fn forward<F: Future<Output = Result<Response<Body>, SendError>>>(
    send: impl FnOnce(Request<Body>) -> F,
    mut request: Request<Body>,
    target: Uri,
    cut: impl Future<Output = ()> + Send + 'static,
) -> Result<Response<Body>, SendError> {
    let caller = request
        .headers()
        .contains_key(header::UPGRADE)
        .then(|| (hyper::upgrade::on(&mut request), request.extensions_mut().remove::<Slot>()));
    *request.uri_mut() = target;
    *request.version_mut() = Version::HTTP_11;
    // hyper chunks a GET's body only when told to.
    let chunked = request.headers().get(header::TRANSFER_ENCODING).cloned();
    drop_hop_headers(request.headers_mut(), caller.is_some());
    request.headers_mut().extend(chunked.map(|value| (header::TRANSFER_ENCODING, value)));

    let mut response = send(request).await?;
    let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    *response.version_mut() = Version::HTTP_11;
    drop_hop_headers(response.headers_mut(), switched);
    match caller {
        Some((caller, slot)) if switched => {
            let backend = hyper::upgrade::on(&mut response);
            crate::spawn(async move {
                if let Ok((caller, backend)) = tokio::try_join!(caller, backend) {
                    let (mut caller, mut backend) = (TokioIo::new(caller), TokioIo::new(backend));
                    tokio::select! {
                        biased;
                        () = cut => {}
                        _ = tokio::io::copy_bidirectional(&mut caller, &mut backend) => {}
                    }
                }
                drop(slot);
            });
        }
        // Left alone, the caller's connection would hang, waiting to be taken over.
        None if switched => {
            let cause = "it switched protocols unasked".into();
            return Err(SendError { cause, unsent: false });
        }
        _ => {}
    }
    Ok(response)
}

/// Removes the headers that describe one connection (RFC 9110, section 7.6.1).
fn drop_hop_headers(headers: &mut HeaderMap, upgrade: bool) {
    let protocol = headers.remove(header::UPGRADE).filter(|_| upgrade);
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<HeaderName> = listed
        .flat_map(|list| list.split(','))
        .filter_map(|name| name.trim().parse().ok())
        .collect();
    for name in listed {
        headers.remove(name);
    }
    for name in ["connection", "keep-alive", "proxy-connection", "proxy-authorization", "te"] {
        headers.remove(name);
    }
    if headers.remove(header::TRANSFER_ENCODING).is_some() {
        // With both, the length is a lie that the next hop might believe.
        headers.remove(header::CONTENT_LENGTH);
    }
    if let Some(protocol) = protocol {
        headers.insert(header::UPGRADE, protocol);
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    }
}
