use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use sbx_client::Transport;
use sbx_io::{Body, Dial, HttpClient, Listener, SendError, Stream, lock};
use sbx_protocol::{TOKEN_HEADER, headers, jobs};
use turmoil::net::{TcpListener, TcpStream};

use crate::Scene;
use crate::faults::Tap;
use crate::scene::HUB;
use crate::trace::{Event, Sent};

pub struct SimListener {
    listener: TcpListener,
    scene: Arc<Scene>,
    lane: String,
}

impl SimListener {
    pub async fn bind(port: u16, scene: Arc<Scene>, lane: &str) -> io::Result<Self> {
        Ok(Self {
            listener: TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await?,
            scene,
            lane: lane.into(),
        })
    }
}

#[async_trait]
impl Listener for SimListener {
    async fn accept(&self) -> io::Result<Stream> {
        Ok(Box::new(Tap::new(self.listener.accept().await?.0, self.scene.clone(), &self.lane)))
    }
}

/// Reaches this one simulated host under any name, as a wildcard DNS record does.
pub struct SimDial(pub String);

#[async_trait]
impl Dial for SimDial {
    async fn dial(&self, _host: &str, port: u16) -> io::Result<Stream> {
        Ok(Box::new(TcpStream::connect((self.0.as_str(), port)).await?))
    }
}

/// Records each request as the client addressed it.
pub struct SimTransport {
    scene: Arc<Scene>,
    lane: String,
    /// One for each host name: a pool of several would close connections in hash order.
    pools: Mutex<BTreeMap<String, HttpClient>>,
}

impl SimTransport {
    pub fn new(scene: Arc<Scene>, lane: &str) -> Self {
        Self { scene, lane: lane.into(), pools: Mutex::default() }
    }
}

#[async_trait]
impl Transport for SimTransport {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, SendError> {
        let (serial, host) =
            (self.scene.next_serial(), request.uri().host().unwrap_or_default().to_owned());
        let header = |name| Some(request.headers().get(name)?.to_str().ok()?.to_owned());
        let sent = Sent {
            request: serial,
            job: jobs::parse_exposed_host(&host).map(|(job, _)| job),
            method: request.method().to_string(),
            path: request.uri().path().into(),
            token: header(TOKEN_HEADER),
            key: header(headers::KEY),
        };
        self.scene.record(&self.lane, Event::Sent(sent));
        let new_pool = || HttpClient::new(Arc::new(SimDial(HUB.into())), usize::MAX);
        let pool = lock(&self.pools).entry(host).or_insert_with(new_pool).clone();
        let response = Transport::send(&pool, request).await;
        let limit = response
            .as_ref()
            .ok()
            .and_then(|response| response.headers().get("ratelimit")?.to_str().ok());
        let retry_after_ms =
            limit.and_then(|limit| Some(limit.rsplit_once("t=")?.1.parse::<u64>().ok()? * 1000));
        let status = response.as_ref().ok().map(|response| response.status().as_u16());
        self.scene.record(&self.lane, Event::Answered { request: serial, status, retry_after_ms });
        response
    }
}
