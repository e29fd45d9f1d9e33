//! One HTTP request: its credentials, its deadline, and its refusal as an [`Error`].

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use sbx_io::{Body, body};
use sbx_protocol::TOKEN_HEADER;
use sbx_protocol::exec::{START_FAILURE_HEADER, StartFailure};
use sbx_protocol::json::{self, ErrorBody};
use sbx_protocol::token::Token;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Client, Error};

/// How long any answer may stall. A running command pings well within it.
pub const PATIENCE: Duration = Duration::from_secs(70);
const JSON_BYTES: usize = 256 * 1024 * 1024;
const REFUSAL_BYTES: usize = 1024 * 1024;

#[derive(Clone)]
pub struct Call<'a> {
    client: &'a Client,
    method: Method,
    url: String,
    token: Option<&'a Token>,
    content_type: Option<&'static str>,
    body: Bytes,
    patience: Duration,
}

impl<'a> Call<'a> {
    pub fn new(client: &'a Client, method: Method, url: String, token: Option<&'a Token>) -> Self {
        Self {
            client,
            method,
            url,
            token,
            content_type: None,
            body: Bytes::new(),
            patience: PATIENCE,
        }
    }

    pub fn json(self, value: &impl Serialize) -> Self {
        Self { content_type: Some("application/json"), body: json::to_vec(value).into(), ..self }
    }

    pub fn bytes(self, body: Bytes) -> Self {
        Self { content_type: Some("application/octet-stream"), body, ..self }
    }

    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub async fn send(self) -> Result<Response<Body>, Error> {
        let request = Request::builder().method(self.method).uri(self.url).body(self.body);
        let mut request = request.map_err(|error| Error::Invalid(format!("bad URL: {error}")))?;
        *request.headers_mut() = credentials(self.client, self.token)?;
        let content_type = self.content_type.map(HeaderValue::from_static);
        request.headers_mut().extend(content_type.map(|value| (header::CONTENT_TYPE, value)));
        let sent =
            tokio::time::timeout(self.patience, self.client.seams.transport.send(request)).await;
        let response = sent
            .map_err(|_| Error::Timeout(self.patience))?
            .map_err(|error| Error::Transport { cause: error.cause, unsent: error.unsent })?;
        if response.status().is_success() { Ok(response) } else { Err(refusal(response).await) }
    }

    pub async fn parse<T: DeserializeOwned>(self) -> Result<T, Error> {
        parse(self.send().await?).await
    }
}

pub async fn parse<T: DeserializeOwned>(response: Response<Body>) -> Result<T, Error> {
    let json = body::collect(response.into_body(), JSON_BYTES, PATIENCE).await?;
    serde_json::from_slice(&json).map_err(|error| Error::Protocol(error.to_string()))
}

/// The bearer is for the Jobs API and its proxy; `token` is for the server behind it.
pub fn credentials(client: &Client, token: Option<&Token>) -> Result<HeaderMap, Error> {
    let secret = |text: &str| {
        let unfit = |_| Error::Invalid("a token holds characters that no header can".into());
        let mut value = HeaderValue::from_str(text).map_err(unfit)?;
        value.set_sensitive(true);
        Ok::<_, Error>(value)
    };
    let mut headers = HeaderMap::new();
    headers.insert(header::AUTHORIZATION, secret(&format!("Bearer {}", client.token.expose()))?);
    if let Some(token) = token {
        headers.insert(TOKEN_HEADER, secret(token.expose())?);
    }
    Ok(headers)
}

async fn refusal(response: Response<Body>) -> Error {
    let (head, body) = response.into_parts();
    let body = body::collect(body, REFUSAL_BYTES, PATIENCE).await.unwrap_or_default();
    let message = serde_json::from_slice::<ErrorBody>(&body).map_or_else(
        |_| head.status.canonical_reason().unwrap_or("refused").into(),
        |body| body.error,
    );
    let failure = head.headers.get(START_FAILURE_HEADER);
    match failure.and_then(|value| StartFailure::from_header(value.as_bytes())) {
        Some(failure) => Error::CannotRun { failure, message },
        None if matches!(head.status, StatusCode::BAD_REQUEST | StatusCode::CONFLICT) => {
            Error::Invalid(message)
        }
        None => Error::Http { status: head.status, message },
    }
}
