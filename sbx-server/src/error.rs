//! Refusals, and how they look on the wire.

use std::io::{self, ErrorKind};
use std::path::Path;

use http::{HeaderValue, Response, StatusCode};
use sbx_io::Body;
use sbx_io::body::{self, ReadError};
use sbx_protocol::exec::START_FAILURE_HEADER;
use sbx_protocol::headers;
use sbx_protocol::identity::Verdict;
use sbx_protocol::ids::InvalidId;
use sbx_protocol::json::{self, ErrorBody, Invalid};

use crate::paths;
use crate::seams::SpawnError;

#[derive(Debug, thiserror::Error)]
#[error("is a directory")]
pub struct ReadOfDirectory;

#[derive(Debug, Clone)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    headers: Vec<(&'static str, String)>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), headers: Vec::new() }
    }

    pub fn with_header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn verdict(verdict: Verdict, message: impl ToString) -> Self {
        let status = match verdict {
            Verdict::Deny => StatusCode::FORBIDDEN,
            Verdict::RefreshRoute => StatusCode::CONFLICT,
            Verdict::Paused | Verdict::Moving => StatusCode::LOCKED,
        };
        Self::new(status, message).with_header(headers::VERDICT, verdict.as_str())
    }

    pub fn replaced() -> Self {
        Self::verdict(
            Verdict::RefreshRoute,
            "the capability is for another execution of this sandbox",
        )
    }

    /// The request had no effect, and may come again.
    pub fn is_verdict(&self) -> bool {
        self.headers.iter().any(|(name, _)| *name == headers::VERDICT)
    }

    pub fn forbidden() -> Self {
        Self::new(StatusCode::FORBIDDEN, "X-Sandbox-Token is missing or does not open this route")
    }

    pub fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn at_path(path: &Path, error: &io::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            _ if error.get_ref().is_some_and(|inner| inner.is::<ReadOfDirectory>()) => {
                StatusCode::CONFLICT
            }
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, format!("{}: {error}", paths::to_text(path)))
    }

    pub fn into_response(self) -> Response<Body> {
        let json = json::to_vec(&ErrorBody { error: self.message });
        let mut response = body::json_response(self.status, json);
        for (name, value) in self.headers {
            HeaderValue::try_from(value)
                .map(|value| response.headers_mut().insert(name, value))
                .ok();
        }
        response
    }
}

impl From<Invalid> for ApiError {
    fn from(error: Invalid) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }
}

impl From<InvalidId> for ApiError {
    fn from(error: InvalidId) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }
}

impl From<ReadError> for ApiError {
    fn from(error: ReadError) -> Self {
        Self::new(error.status(), error)
    }
}

impl From<SpawnError> for ApiError {
    fn from(error: SpawnError) -> Self {
        match error {
            SpawnError::Program { failure: Some(failure), .. } => {
                Self::new(StatusCode::BAD_REQUEST, error)
                    .with_header(START_FAILURE_HEADER, failure.as_str())
            }
            SpawnError::Replaced => Self::replaced(),
            SpawnError::Program { .. } | SpawnError::Cwd { .. } => {
                Self::new(StatusCode::BAD_REQUEST, error)
            }
            SpawnError::Machine(_) | SpawnError::Lost(_) => Self::internal(error),
        }
    }
}
