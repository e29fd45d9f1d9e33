//! The backend process: listen on loopback, say where, and stop when told or when idle.

use std::fs::File;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response};
use sbx_io::{Body, Doing, Random, SystemClock, SystemRandom, body};
use sbx_protocol::jobs::Account;
use sbx_protocol::json;
use sbx_protocol::local::{ADDRESS_FILE, Address, BACKEND_LOCK, CLIENTS_LOCK, STOP_PATH};
use sbx_protocol::token::Token;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::{LocalLauncher, sys};
use crate::service::SERVE_LIMITS;
use crate::{JobsService, Settings};

/// Runs the backend of `home`, an absolute path, until it has had no job and no client for
/// `idle_timeout`. It closes stderr once it is ready. Call it before opening anything.
pub fn serve(home: &Path, idle_timeout: Duration) -> io::Result<()> {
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
            proxy_authority: format!("localhost:{port}"),
            create_wait: Duration::from_secs(10),
        };
        let service = JobsService::new(settings, launcher, Arc::new(SystemClock), random);
        service.grant(
            token.clone(),
            Account { id: "local".into(), name: "local".into(), kind: "user".into() },
        );
        let stop = Arc::new(Notify::new());
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::spawn(accept(listener, service.clone(), stop.clone()));
        publish(home, &Address { endpoint: format!("http://127.0.0.1:{port}"), token })?;
        rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;
        tokio::select! {
            () = stop.notified() => {}
            _ = terminate.recv() => {}
            () = until_idle(&service, &clients, idle_timeout) => {}
        }
        let _ = std::fs::remove_file(home.join(ADDRESS_FILE));
        service.cancel_all().await;
        io::Result::Ok(())
    })?;
    // In this order: the next client to get in must find no backend.
    drop((running, clients));
    Ok(())
}

async fn accept(listener: TcpListener, service: Arc<JobsService>, stop: Arc<Notify>) {
    let handle = move |request: Request<Body>| {
        let (service, stop) = (service.clone(), stop.clone());
        async move {
            let is_stop = request.method() == Method::POST && request.uri() == STOP_PATH;
            if is_stop && service.caller(&request).is_some() {
                stop.notify_one();
                return Response::new(body::full(""));
            }
            service.handle(request).await
        }
    };
    sbx_io::serve(&listener, SERVE_LIMITS, handle).await;
}

fn publish(home: &Path, address: &Address) -> io::Result<()> {
    // Made with mode 0600.
    let mut file = tempfile::NamedTempFile::new_in(home)?;
    file.write_all(&json::to_line(address))?;
    file.persist(home.join(ADDRESS_FILE))?;
    Ok(())
}

/// Returns holding `clients`, so that none can arrive between the decision and the exit.
async fn until_idle(service: &JobsService, clients: &File, timeout: Duration) {
    let mut idle_since = Instant::now();
    loop {
        sleep(Duration::from_millis(500)).await;
        if clients.try_lock().is_err() || service.has_live_jobs() {
            idle_since = Instant::now();
        } else if idle_since.elapsed() >= timeout {
            return;
        }
        let _ = clients.unlock();
    }
}
