use std::io;
use std::time::Duration;

use http::StatusCode;
use sbx_io::body::ReadError;
use sbx_protocol::exec::StartFailure;
use sbx_protocol::ids::{JobId, PoolId, SandboxId};
use sbx_protocol::json::Invalid;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request was wrong, and nothing was done.
    #[error("{0}")]
    Invalid(String),
    #[error("no Hugging Face token: {0}")]
    NoToken(String),
    /// No job was asked for.
    #[error(
        "a job needs a server: run `just publish REPO` and set the SBX_SERVER_URL and SBX_SERVER_SHA256 \
     that it prints, or choose Hugging Face's with `--server official` (`ServerBinary::Official`)"
    )]
    NoServer,
    #[error("sandbox {0} does not exist, or has ended")]
    SandboxGone(SandboxId),
    #[error("pool {0} has no running host")]
    PoolGone(PoolId),
    #[error("pool {pool} is full, and may not grow past {max_hosts} host(s)")]
    PoolFull { pool: PoolId, max_hosts: u32 },
    #[error("others keep taking the room that pool {0} finds")]
    PoolBusy(PoolId),
    #[error("this handle on pool {0} is closed")]
    PoolClosed(PoolId),
    #[error("job {0} has ended")]
    JobEnded(JobId),
    #[error("job {job} cannot be used: {reason}")]
    NotTrusted { job: JobId, reason: &'static str },
    /// The request may or may not have taken effect, and repeating it was not safe or did not help.
    #[error("the outcome is unknown: {0}")]
    OutcomeUnknown(Box<Error>),
    /// The command was started, once, but the rest of its output cannot be had.
    #[error("the command's output was lost: {0}")]
    OutputLost(String),
    #[error("the sandbox is paused; resume it first")]
    Paused,
    /// It is in a move that has not ended in time, or a move has failed and was undone.
    #[error("{0}")]
    Moving(String),
    /// Nothing was done, and trying again finds the new one.
    #[error("the sandbox's execution was replaced twice during the request")]
    StaleRoute,
    /// Our capability was refused, and neither the server's time nor its keys helped.
    #[error("denied: {0}")]
    Denied(String),
    /// The service still refused when the time for retries ran out.
    #[error("{message} (HTTP 429)")]
    RateLimited { message: String, retry_after: Option<Duration> },
    #[error("{0}")]
    FileNotFound(String),
    /// A copy of a directory, or a watch, failed in the sandbox. What was copied until then stays.
    #[error("in the sandbox: {0}")]
    ToolFailed(String),
    /// The program is missing or cannot be executed.
    #[error("{message}")]
    CannotRun { failure: StartFailure, message: String },
    /// The job has been cancelled, or idles out.
    #[error("job {job} did not start: {reason}")]
    StartFailed { job: JobId, reason: String },
    #[error("the sandbox's server lacks the `{0}` feature")]
    MissingFeature(&'static str),
    /// The sandbox has been ended.
    #[error("the server of job {0} did not apply the network policy")]
    PolicyNotApplied(JobId),
    #[error("more than {0} bytes; stream it instead")]
    TooLarge(usize),
    #[error("{0} was replaced while it was being read")]
    FileReplaced(String),
    /// Any other refusal, by the Jobs API, its proxy or the server.
    #[error("{message} (HTTP {})", status.as_u16())]
    Http { status: StatusCode, message: String },

    #[error("the connection failed: {cause}")]
    Transport { cause: String, unsent: bool },
    #[error("no answer for {0:?}")]
    Timeout(Duration),
    #[error("unexpected answer: {0}")]
    Protocol(String),
    /// The caller's own reader or writer failed, or the local backend did.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// The error behind an unknown outcome, or else this one.
    pub fn cause(&self) -> &Self {
        match self {
            Self::OutcomeUnknown(cause) => cause,
            _ => self,
        }
    }

    /// How long the service has asked us to stay away, up to an hour.
    pub(crate) fn retry_after(&self) -> Duration {
        match self {
            Self::RateLimited { retry_after: Some(wait), .. } => {
                Duration::from_secs(3600).min(*wait)
            }
            _ => Duration::ZERO,
        }
    }

    pub(crate) fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Http { status, .. } => Some(*status),
            _ => None,
        }
    }
}

impl From<Invalid> for Error {
    fn from(error: Invalid) -> Self {
        Self::Invalid(error.0)
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::TooLarge(limit) => Self::TooLarge(limit),
            ReadError::Stalled(after) => Self::Timeout(after),
            ReadError::Cut(_) => Self::Transport { cause: error.to_string(), unsent: false },
        }
    }
}
