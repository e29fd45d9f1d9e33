//! `forward`.

use std::net::Ipv4Addr;
use std::num::NonZeroU16;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use sbx_client::Error::{Io, MissingFeature, SandboxGone};
use sbx_io::{Doing, Listener};
use sbx_protocol::health::feature;
use serde_json::json;

use super::Context;
use crate::error::Error;
use crate::report;
use crate::values::SandboxName;

/// Further ones wait. Each takes up to two of the server's, which its other sandboxes need too.
const CONNECTIONS: usize = 128;

pub async fn forward(
    context: &Context,
    sandbox: &SandboxName,
    port: NonZeroU16,
    local_port: Option<u16>,
) -> Result<(), Error> {
    let sandbox = context.sandbox(sandbox).await?;
    if !sandbox.has_feature(feature::BUILTINS) {
        return Err(MissingFeature(feature::BUILTINS).into());
    }
    let listen = |port| {
        sbx_io::listen((Ipv4Addr::LOCALHOST, port).into())
            .doing(format_args!("listening on port {port}"))
    };
    let listener = local_port.map_or_else(|| listen(port.get()).or_else(|_| listen(0)), listen)?;
    let address = listener.local_addr()?;
    let url = format!("http://{address}/");
    let record =
        vec![("local_port", json!(address.port())), ("port", json!(port)), ("url", json!(url))];
    context.format.result(record, format_args!("Port {port} is at {url}"))?;

    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = Listener::accept(&listener), if connections.len() < CONNECTIONS => {
                connections.extend(accepted.map(|stream| sandbox.forward(port, stream)));
            }
            Some(ended) = connections.next() => match ended {
                // Browsers hang up all the time.
                Ok(()) | Err(Io(_)) => {}
                Err(gone @ SandboxGone(_)) => return Err(gone.into()),
                Err(error) => report::note(error),
            },
        }
    }
}
