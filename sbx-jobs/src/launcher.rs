//! The seam through which jobs start.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use sbx_io::Dial;
use sbx_protocol::ids::JobId;
use sbx_protocol::jobs::JobSpec;
use sbx_protocol::json::Invalid;

use crate::Logs;

#[async_trait]
pub trait Launcher: Send + Sync {
    /// Refuses, before a job exists, what this launcher cannot provide.
    fn check(&self, spec: &JobSpec) -> Result<(), Invalid>;

    /// Dropping the future must leave nothing running.
    async fn launch(&self, id: &JobId, spec: JobSpec, logs: Logs) -> io::Result<Launched>;
}

pub struct Launched {
    /// Reaches the job's ports, whatever host is named.
    pub ports: Arc<dyn Dial>,
    /// What the job lacks, for its status.
    pub message: Option<String>,
    pub running: Box<dyn Running>,
}

#[async_trait]
pub trait Running: Send {
    /// The job's exit code. Cancelling this loses nothing.
    async fn wait(&mut self) -> i32;

    /// Returns once the job's processes are gone.
    async fn stop(&mut self);
}
