//! The backend's door for programs that expect the real service, and so `https` URLs of jobs.
//!
//! It serves the Jobs API in plain HTTP, and is also an HTTPS proxy: it answers for the jobs' names
//! itself, and tunnels to any other.

mod authority;
mod tunnel;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use sbx_io::{Body, Stream, body, lock};
use sbx_protocol::json::{self, Invalid};
use sbx_protocol::limits;
use sbx_protocol::local::{self, GatewayRequest, JOB_DOMAIN};
use sbx_protocol::token::Token;
use tokio::time::timeout;

use self::authority::Authority;
use self::tunnel::Route;
use crate::service::{Refusal, SERVE_LIMITS};
use crate::{JobsService, ProxyOrigin};

const USER: &str = "sbx";

pub struct Gateway {
    service: Arc<JobsService>,
    token: Token,
    address: SocketAddr,
    authority: Authority,
    /// By the value of `Proxy-Authorization`. Shells may differ in the proxy that they came with.
    routes: Mutex<Vec<(Token, Arc<Route>)>>,
}

impl Gateway {
    pub fn open(service: Arc<JobsService>, token: Token) -> io::Result<Arc<Self>> {
        let listener = sbx_io::listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let (address, authority) =
            (listener.local_addr()?, Authority::new().map_err(io::Error::other)?);
        let gateway =
            Arc::new(Self { service, token, address, authority, routes: Mutex::default() });
        let served = gateway.clone();
        tokio::spawn(async move {
            sbx_io::serve(&listener, SERVE_LIMITS, move |request| served.clone().handle(request))
                .await
        });
        Ok(gateway)
    }

    /// The proxy's password is not the bearer: tools print their proxy's URL in errors.
    pub fn admit(&self, request: &GatewayRequest) -> Result<local::Gateway, Invalid> {
        let route = Arc::new(Route::new(request)?);
        let login = format!("{USER}:{}", self.token.derive(&json::to_vec(request)).expose());
        let header = format!("Basic {}", BASE64_STANDARD.encode(&login));
        let mut routes = lock(&self.routes);
        routes.retain(|(known, _)| !known.matches(header.as_bytes()));
        routes.push((Token::new(header), route));
        Ok(local::Gateway {
            endpoint: format!("http://{}", self.address),
            token: self.token.clone(),
            https_proxy: Token::new(format!("http://{login}@{}", self.address)),
            authority_pem: self.authority.pem.clone(),
        })
    }

    async fn handle(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        if request.method() != Method::CONNECT {
            return self.answer(request).await;
        }
        let mut response = self.connect(request).await.unwrap_or_else(Refusal::into_response);
        if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            // git sends its password only once it has been asked.
            let challenge = HeaderValue::from_static("Basic realm=\"sbx\"");
            response.headers_mut().insert(header::PROXY_AUTHENTICATE, challenge);
        }
        response
    }

    async fn answer(self: Arc<Self>, mut request: Request<Body>) -> Response<Body> {
        request
            .extensions_mut()
            .insert(ProxyOrigin { scheme: "https", authority: JOB_DOMAIN.into() });
        self.service.clone().handle(request).await
    }

    async fn connect(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let login = request.headers().get(header::PROXY_AUTHORIZATION).map(HeaderValue::as_bytes);
        let is_login = |known: &Token| login.is_some_and(|login| known.matches(login));
        let route = lock(&self.routes).iter().find(|(known, _)| is_login(known)).cloned();
        let (_, route) = route.ok_or_else(|| {
            let problem = "the proxy's password is missing or wrong".into();
            Refusal(StatusCode::PROXY_AUTHENTICATION_REQUIRED, problem)
        })?;
        let target = request.uri().authority().filter(|target| target.port().is_some()).cloned();
        let target = target.ok_or_else(|| Invalid::field("CONNECT", "expected HOST:PORT"))?;
        let is_job = target.host().strip_suffix(JOB_DOMAIN).is_some_and(|name| name.ends_with('.'));
        let caller = sbx_io::take_over(&mut request);
        if is_job {
            tokio::spawn(async move { self.serve_jobs(caller.await?).await });
        } else {
            let unreachable =
                |error| Refusal(StatusCode::BAD_GATEWAY, format!("{target}: {error}"));
            let mut far = route.dial(&target).await.map_err(unreachable)?;
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut caller.await?, &mut far).await
            });
        }
        Ok(Response::new(body::full("")))
    }

    async fn serve_jobs(self: Arc<Self>, caller: Stream) -> io::Result<()> {
        let caller = timeout(limits::CONNECTION_IDLE, self.authority.tls.accept(caller)).await??;
        let answer = move |request| self.clone().answer(request);
        sbx_io::serve_one(Box::new(caller), SERVE_LIMITS, answer).await;
        Ok(())
    }
}
