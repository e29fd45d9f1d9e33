//! One sandbox, dedicated or pooled: what the sandbox routes act on.

use std::path::PathBuf;
use std::sync::Arc;

use sbx_io::HttpClient;
use sbx_protocol::env::Env;

use crate::activity::Activity;
use crate::commands::Commands;
use crate::seams::{Cell, Seams};
use crate::uploads::Uploads;

pub struct Sandbox {
    pub cell: Arc<dyn Cell>,
    /// In a pool, the root of the file API.
    pub home: Option<PathBuf>,
    /// What every command starts with.
    pub env: Arc<Env>,
    pub activity: Activity,
    pub commands: Commands,
    pub uploads: Uploads,
    pub ports: HttpClient,
}

impl Sandbox {
    pub fn new(seams: &Seams, cell: Arc<dyn Cell>, home: Option<PathBuf>, env: Env) -> Arc<Self> {
        Arc::new(Self {
            // No connection is reused, so every request's peer is checked.
            ports: HttpClient::new(cell.clone(), 0),
            cell,
            home,
            env: Arc::new(env),
            activity: Activity::new(),
            commands: Commands::new(seams.clock.clone()),
            uploads: Uploads::new(seams.random.clone()),
        })
    }

    /// Drops what was kept for callers who have not come back.
    pub fn tidy(&self) {
        self.uploads.drop_abandoned();
        self.commands.keys.forget_expired();
    }
}
