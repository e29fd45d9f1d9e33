//! Finding, starting and stopping the local backend. These calls block for a few milliseconds.

use std::ffi::OsStr;
use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Method, Request, Response};
use sbx_io::{Body, Doing, SendError, SystemClock, SystemRandom};
use sbx_protocol::local::{
    ADDRESS_FILE, Address, BACKEND_LOCK, CLIENTS_LOCK, GATEWAY_PATH, Gateway, GatewayRequest,
    START_LOCK, STOP_PATH,
};

use crate::call::Call;
use crate::client::Backend;
use crate::retry::Repeat;
use crate::{CacheStore, Client, DirectoryStore, Error, Seams, Timing, Transport, transport};

pub struct LocalBackend {
    home: PathBuf,
    cache: Option<Arc<dyn CacheStore>>,
}

impl LocalBackend {
    /// The backend whose state is in `home`.
    pub fn at(home: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self {
            home: std::path::absolute(home)?,
            cache: DirectoryStore::from_env().map(|store| Arc::new(store) as _),
        })
    }

    /// Keeps the pool cache elsewhere than under `HF_HOME`.
    #[must_use]
    pub fn with_cache(self, store: impl CacheStore + 'static) -> Self {
        Self { cache: Some(Arc::new(store)), ..self }
    }

    /// The backend of `SBX_HOME`: by default `$XDG_STATE_HOME/sbx`, else `~/.local/state/sbx`.
    pub fn from_env() -> Result<Self, Error> {
        let var = crate::environment::path;
        let state =
            || var("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let home = var("SBX_HOME").or_else(|| Some(state()?.join("sbx")));
        Self::at(
            home.ok_or_else(|| Error::Invalid("there is no home directory; set SBX_HOME".into()))?,
        )
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    /// A client of the backend if it is running. The backend stays up while the client lives.
    pub fn connect(&self) -> Result<Option<Client>, Error> {
        if !self.home.exists() {
            return Ok(None);
        }
        let (presence, _turn) = self.arrive()?;
        self.address()?.map(|address| client(self, address, presence)).transpose()
    }

    /// Like [`Self::connect`], but first starts the backend with the program `sbx` if need be.
    pub fn start(&self, sbx: impl AsRef<OsStr>) -> Result<Client, Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.home).doing(self.unusable())?;
        let (presence, _turn) = self.arrive()?;
        if let Some(address) = self.address()? {
            return client(self, address, presence);
        }
        let said = self.spawn(sbx.as_ref())?;
        let failed =
            || io::Error::other(format!("the local backend did not start: {}", said.trim()));
        client(self, self.address()?.ok_or_else(failed)?, presence)
    }

    /// Starts the backend as [`Self::start`] does, opens it to stock clients, and keeps it up until
    /// [`Self::stop`].
    pub async fn open_gateway(
        &self,
        sbx: impl AsRef<OsStr>,
        request: &GatewayRequest,
    ) -> Result<Gateway, Error> {
        let client = self.start(sbx)?;
        let url = format!("{}{GATEWAY_PATH}", client.endpoint);
        Call::new(&client, Method::POST, url).json(request).repeated(Repeat::Harmless).parse().await
    }

    /// Ends the backend and all its jobs. Returns whether it was running.
    pub async fn stop(&self) -> Result<bool, Error> {
        let Some(client) = self.connect()? else { return Ok(false) };
        let url = format!("{}{STOP_PATH}", client.endpoint);
        match Call::new(&client, Method::POST, url).repeated(Repeat::Pointless).send().await {
            // It may be gone before it has answered.
            Ok(()) | Err(Error::Transport { unsent: false, .. }) => {}
            Err(error) => return Err(error),
        }
        let running = self.open(BACKEND_LOCK)?;
        tokio::task::spawn_blocking(move || running.lock_shared())
            .await
            .map_err(io::Error::other)??;
        Ok(true)
    }

    fn unusable(&self) -> String {
        format!("cannot keep state in {} (set SBX_HOME)", self.home.display())
    }

    fn open(&self, name: &str) -> io::Result<File> {
        File::create(self.home.join(name)).doing(self.unusable())
    }

    /// Returns the lock that keeps the backend from idling out, and our turn to look for it.
    fn arrive(&self) -> io::Result<(File, File)> {
        let (presence, turn) = (self.open(CLIENTS_LOCK)?, self.open(START_LOCK)?);
        presence.lock_shared()?;
        turn.lock()?;
        Ok((presence, turn))
    }

    /// The file alone proves nothing: after a crash, its port may be anyone's.
    fn address(&self) -> io::Result<Option<Address>> {
        for _ in 0..1000 {
            match self.open(BACKEND_LOCK)?.try_lock_shared() {
                Ok(()) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) => {}
            }
            match std::fs::read(self.home.join(ADDRESS_FILE)) {
                // It is on its way out.
                Err(e) if e.kind() == io::ErrorKind::NotFound => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                json => return serde_json::from_slice(&json?).map(Some).doing(ADDRESS_FILE),
            }
        }
        Err(io::Error::other(format!("the local backend runs, but its {ADDRESS_FILE} is gone")))
    }

    /// Returns what the backend said on stderr, which it closes once it is ready or has failed.
    fn spawn(&self, sbx: &OsStr) -> io::Result<String> {
        let _ = std::fs::remove_file(self.home.join(ADDRESS_FILE));
        let kept = ["PATH", "HOME", "SBX_LOCAL_IDLE_TIMEOUT", "SBX_LOCAL_PROXY_DELAY"]
            .map(|name| Some((name, std::env::var_os(name)?)));
        let mut backend = Command::new(sbx)
            .args(["local", "serve"])
            .env_clear()
            .envs(kept.into_iter().flatten())
            .env("SBX_HOME", &self.home)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .doing(format_args!("starting the local backend with {}", sbx.display()))?;
        let mut said = String::new();
        backend.stderr.take().map(|mut stderr| stderr.read_to_string(&mut said)).transpose()?;
        std::thread::spawn(move || backend.wait());
        Ok(said)
    }
}

fn client(backend: &LocalBackend, address: Address, presence: File) -> Result<Client, Error> {
    let http = transport::loopback()?;
    let seams = Seams {
        transport: Arc::new(Present { http, _presence: presence }),
        clock: Arc::new(SystemClock),
        random: Arc::new(SystemRandom),
        cache: backend.cache.clone(),
    };
    // Its lists do not lag, and once it has stopped it does not come back to the same port.
    let timing = Timing {
        retry_for: Duration::from_secs(5),
        list_lag: Duration::from_secs(1),
        ..Timing::default()
    };
    let mut client =
        Client::with_seams(&address.endpoint, address.token, seams).with_timing(timing);
    client.backend = Backend::Local;
    Ok(client)
}

/// A transport that keeps the backend up for as long as anything can still send through it.
struct Present {
    http: reqwest::Client,
    _presence: File,
}

#[async_trait]
impl Transport for Present {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, SendError> {
        self.http.send(request).await
    }
}
