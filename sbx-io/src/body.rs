//! HTTP bodies.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as HttpBody, Frame, SizeHint};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn stream(
    pieces: impl futures_util::Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()
}

pub fn boxed<B>(body: B) -> Body
where
    B: HttpBody<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    body.map_err(io::Error::other).boxed_unsync()
}

pub fn response(status: StatusCode, content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn json_response(status: StatusCode, json: Vec<u8>) -> Response<Body> {
    response(status, "application/json", full(json))
}

/// `body`, which breaks off once `cut` completes. What `cut` holds lives until then, or until the
/// body has been sent or abandoned.
pub fn until(body: Body, cut: BoxFuture<'static, ()>) -> Body {
    Until { body, cut: Some(cut) }.boxed_unsync()
}

struct Until {
    body: Body,
    cut: Option<BoxFuture<'static, ()>>,
}

impl HttpBody for Until {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        // One that is whole already is an answer, and no stream.
        if self.body.size_hint().exact().is_none() {
            self.cut.take_if(|cut| cut.as_mut().poll(context).is_ready());
        }
        match self.cut {
            Some(_) => Pin::new(&mut self.body).poll_frame(context),
            None => Poll::Ready(Some(Err(io::ErrorKind::ConnectionAborted.into()))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the body is larger than {0} bytes")]
    TooLarge(usize),
    #[error("the body stalled for {0:?}")]
    Stalled(Duration),
    #[error("the body was cut short: {}", crate::root_cause(.0))]
    Cut(io::Error),
}

impl ReadError {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Stalled(_) => StatusCode::REQUEST_TIMEOUT,
            Self::Cut(_) => StatusCode::BAD_REQUEST,
        }
    }
}

/// The next piece of `body`, or `None` at its end.
pub async fn next(body: &mut Body, stall: Duration) -> Result<Option<Bytes>, ReadError> {
    while !body.is_end_stream() {
        let frame = tokio::time::timeout(stall, body.frame()).await;
        let Some(frame) = frame.map_err(|_| ReadError::Stalled(stall))? else { break };
        if let Ok(data) = frame.map_err(ReadError::Cut)?.into_data() {
            return Ok(Some(data));
        }
    }
    Ok(None)
}

/// All of `body`. One that announces more than `limit` is refused unread.
pub async fn collect(mut body: Body, limit: usize, stall: Duration) -> Result<Bytes, ReadError> {
    let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if announced > limit {
        return Err(ReadError::TooLarge(limit));
    }
    let mut whole = Vec::with_capacity(announced);
    while let Some(piece) = next(&mut body, stall).await? {
        if whole.len() + piece.len() > limit {
            return Err(ReadError::TooLarge(limit));
        }
        whole.extend_from_slice(&piece);
    }
    Ok(whole.into())
}
