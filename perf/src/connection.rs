//! One blocking HTTP/1.1 connection. An async client's own time would count against the server.

use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

/// How much of an answer's end is kept at least.
const KEPT_BYTES: usize = 256;
/// An answer up to this size is kept whole.
const WHOLE_BYTES: usize = 16 << 20;

/// A server closes a connection that has been idle for some more than this.
const IDLE: Duration = Duration::from_secs(30);

pub struct Connection {
    stream: BufReader<TcpStream>,
    port: u16,
    used: Instant,
}

impl Connection {
    pub fn to(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true)?;
        Ok(Self { stream: BufReader::with_capacity(256 << 10, stream), port, used: Instant::now() })
    }

    /// `head` is the request line and any headers, and the body is `content` so many `times`.
    /// The answer must be a success. Returns its length, and all of it if it is JSON, else its end.
    pub fn ask(&mut self, head: &str, content: &[u8], times: usize) -> (u64, Vec<u8>) {
        if std::mem::replace(&mut self.used, Instant::now()).elapsed() > IDLE {
            *self = Self::to(self.port).unwrap();
        }
        let length = content.len() * times;
        let request = format!("{head}\r\nhost: job\r\ncontent-length: {length}\r\n\r\n");
        let mut slices = vec![IoSlice::new(request.as_bytes())];
        slices.extend(std::iter::repeat_n(IoSlice::new(content), times));
        let mut unsent = &mut slices[..];
        while !unsent.is_empty() {
            let sent = self.stream.get_mut().write_vectored(unsent).unwrap();
            IoSlice::advance_slices(&mut unsent, sent);
        }

        let (lines, mut headers) = (self.until(b"\r\n\r\n"), [httparse::EMPTY_HEADER; 16]);
        let mut response = httparse::Response::new(&mut headers);
        response.parse(&lines).unwrap();
        let header = |name: &str| {
            let found = response.headers.iter().find(|found| found.name.eq_ignore_ascii_case(name));
            found.map(|found| str::from_utf8(found.value).unwrap())
        };
        let is_json = header("content-type") == Some("application/json");
        let mut answer =
            Answer { most: if is_json { WHOLE_BYTES } else { KEPT_BYTES }, ..Answer::default() };
        match header("content-length") {
            Some(length) => self.take(length.parse().unwrap(), &mut answer),
            None => while self.take_chunk(&mut answer) {},
        }
        assert_eq!(response.code, Some(200), "{head}: {}", String::from_utf8_lossy(&answer.end));
        (answer.length, answer.end)
    }

    fn until(&mut self, end: &[u8]) -> Vec<u8> {
        let mut read = Vec::with_capacity(256);
        while !read.ends_with(end) {
            assert!(
                self.stream.read_until(b'\n', &mut read).unwrap() > 0,
                "the server has hung up"
            );
        }
        read
    }

    fn take_chunk(&mut self, answer: &mut Answer) -> bool {
        let (_, length) = httparse::parse_chunk_size(&self.until(b"\r\n")).unwrap().unwrap();
        self.take(length, answer);
        self.until(b"\r\n");
        length > 0
    }

    fn take(&mut self, length: u64, answer: &mut Answer) {
        let mut rest = self.stream.by_ref().take(length);
        while let piece @ [_, ..] = rest.fill_buf().unwrap() {
            let read = piece.len();
            answer.end.drain(..answer.end.len().saturating_sub(answer.most));
            answer.end.extend_from_slice(&piece[read.saturating_sub(answer.most)..]);
            rest.consume(read);
        }
        assert_eq!(rest.limit(), 0, "the answer was cut short");
        answer.length += length;
    }
}

#[derive(Default)]
struct Answer {
    length: u64,
    end: Vec<u8>,
    most: usize,
}
