//! The backend process: listen on loopback, say where, and stop when told or when idle.

use std::fs::File;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use sbx_io::{Body, Clock, Doing, Random, SystemClock, SystemRandom, body};
use sbx_protocol::jobs::{Account, parse_exposed_host};
use sbx_protocol::json;
use sbx_protocol::local::{
    ADDRESS_FILE, Address, BACKEND_LOCK, CLIENTS_LOCK, GATEWAY_PATH, ROOTS_DIR, STOP_PATH,
    is_proxy_bearer,
};
use sbx_protocol::token::Token;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, OnceCell};
use tokio::time::{Instant, sleep};

use super::gateway::Gateway;
use super::{LocalLauncher, sys};
use crate::api::read_json;
use crate::service::{Refusal, SERVE_LIMITS};
use crate::{JobsService, ProxyOrigin, Settings};

const LIST_PAGE: usize = 100;

/// Runs the backend of `home`, an absolute path, until it has had no job and no client for
/// `idle_timeout`. It closes stderr once it is ready. Call it before opening anything.
pub fn serve(home: &Path, idle_timeout: Duration, proxy_delay: Option<Duration>) -> io::Result<()> {
    // Whoever waits for the end of a pipe that we inherited must not wait for us.
    sys::close_inherited()?;
    let _ = rustix::process::setsid();
    std::env::set_current_dir("/")?;
    sbx_io::raise_open_files()?;

    let running = File::create(home.join(BACKEND_LOCK)).doing(home.display())?;
    running.try_lock().map_err(|_| io::Error::other("the local backend is running already"))?;
    let clients = File::create(home.join(CLIENTS_LOCK))?;
    let hidden = std::env::home_dir().into_iter().chain([home.to_owned()]).collect();
    let launcher = Arc::new(LocalLauncher::new(Path::new("/proc/self/exe"), hidden)?);

    tokio::runtime::Runtime::new()?.block_on(async {
        let listener =
            sbx_io::listen((Ipv4Addr::LOCALHOST, 0).into()).doing("listening on 127.0.0.1")?;
        let port = listener.local_addr()?.port();
        let random: Arc<dyn Random> = Arc::new(SystemRandom);
        let token = Token::from_random(random.bytes());
        let settings = Settings {
            organisation: None,
            proxy: ProxyOrigin { scheme: "http", authority: format!("localhost:{port}") },
            page_size: LIST_PAGE,
            create_wait: Duration::from_secs(10),
            proxy_delay,
        };
        let service = JobsService::new(settings, launcher, Arc::new(SystemClock), random);
        service.grant(
            token.clone(),
            Account { id: "local".into(), name: "local".into(), kind: "user".into() },
        );
        let backend = Arc::new(Backend {
            service,
            token: token.clone(),
            stop: Notify::new(),
            gateway: OnceCell::new(),
            home: home.into(),
        });
        let mut terminate = signal(SignalKind::terminate())?;
        let served = backend.clone();
        tokio::spawn(async move {
            sbx_io::serve(&listener, SERVE_LIMITS, move |request| served.clone().handle(request))
                .await
        });
        publish(home, &Address { endpoint: format!("http://127.0.0.1:{port}"), token })?;
        rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;
        tokio::select! {
            () = backend.stop.notified() => {}
            _ = terminate.recv() => {}
            () = backend.until_idle(&clients, idle_timeout) => {}
        }
        let _ = std::fs::remove_file(home.join(ADDRESS_FILE));
        backend.service.cancel_all().await;
        io::Result::Ok(())
    })?;
    // In this order: the next client to get in must find no backend.
    drop((running, clients));
    Ok(())
}

fn publish(home: &Path, address: &Address) -> io::Result<()> {
    // Made with mode 0600.
    let mut file = tempfile::NamedTempFile::new_in(home)?;
    file.write_all(&json::to_line(address))?;
    file.persist(home.join(ADDRESS_FILE))?;
    Ok(())
}

struct Backend {
    service: Arc<JobsService>,
    token: Token,
    home: PathBuf,
    stop: Notify,
    gateway: OnceCell<Arc<Gateway>>,
}

impl Backend {
    /// The service strips it again, before the request enters the job.
    fn own_bearer_for(&self, request: &Request<Body>) -> Option<HeaderValue> {
        let text = |name| request.headers().get(name)?.to_str().ok();
        let bearer = text(header::AUTHORIZATION)?.strip_prefix("Bearer ")?;
        let (job, _) = parse_exposed_host(text(header::HOST)?)?;
        is_proxy_bearer(bearer, &self.token, &job, SystemClock.now_ms()).then_some(())?;
        HeaderValue::try_from(format!("Bearer {}", self.token.expose())).ok()
    }

    async fn handle(self: Arc<Self>, mut request: Request<Body>) -> Response<Body> {
        if let Some(bearer) = self.own_bearer_for(&request) {
            request.headers_mut().insert(header::AUTHORIZATION, bearer);
            return self.service.clone().handle(request).await;
        }
        let is_order = request.method() == Method::POST && self.service.caller(&request).is_some();
        match request.uri().path() {
            STOP_PATH if is_order => {
                self.stop.notify_one();
                Response::new(body::full(""))
            }
            GATEWAY_PATH if is_order => {
                self.admit(request.into_body()).await.unwrap_or_else(Refusal::into_response)
            }
            _ => self.service.clone().handle(request).await,
        }
    }

    async fn admit(&self, request: Body) -> Result<Response<Body>, Refusal> {
        let open = async || {
            // They trust the authority of an earlier backend.
            let _ = std::fs::remove_dir_all(self.home.join(ROOTS_DIR));
            Gateway::open(self.service.clone(), self.token.clone())
        };
        let failed = |error| {
            Refusal(StatusCode::INTERNAL_SERVER_ERROR, format!("opening the gateway: {error}"))
        };
        let gateway = self.gateway.get_or_try_init(open).await.map_err(failed)?;
        let admitted = gateway.admit(&read_json(request).await?)?;
        Ok(body::json_response(StatusCode::OK, json::to_vec(&admitted)))
    }

    /// Returns holding `clients`, so that none can arrive between the decision and the exit.
    async fn until_idle(&self, clients: &File, timeout: Duration) {
        let mut idle_since = Instant::now();
        loop {
            sleep(Duration::from_millis(500)).await;
            // Some shell sends all its HTTPS traffic to a gateway, and cannot start us again.
            if clients.try_lock().is_err()
                || self.service.has_live_jobs()
                || self.gateway.initialized()
            {
                idle_since = Instant::now();
            } else if idle_since.elapsed() >= timeout {
                return;
            }
            let _ = clients.unlock();
        }
    }
}
