//! Why a command failed, and the exit code that says so.

use std::io;

use sbx_client::StartFailure;

pub const TIMED_OUT: u8 = 124;
pub const FAILURE_OF_SBX: u8 = 125;

/// As a shell reports a death by signal.
pub fn signal_code(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(FAILURE_OF_SBX)
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Client(#[from] sbx_client::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{0}")]
    Refused(String),
    #[error("interrupted")]
    Interrupted(i32),
}

impl Error {
    /// Our reader has left, as `head` does. That deserves no message.
    pub fn is_broken_pipe(&self) -> bool {
        matches!(self, Self::Io(e) | Self::Client(sbx_client::Error::Io(e)) if e.kind() == io::ErrorKind::BrokenPipe)
    }

    /// For the failures that have a code of their own.
    pub fn exit_code(&self) -> Option<u8> {
        match self {
            Self::Client(sbx_client::Error::CannotRun { failure, .. }) => Some(match failure {
                StartFailure::NotFound => 127,
                StartFailure::NotExecutable => 126,
            }),
            Self::Interrupted(signal) => Some(signal_code(*signal)),
            _ => self.is_broken_pipe().then(|| signal_code(rustix::process::Signal::PIPE.as_raw())),
        }
    }
}
