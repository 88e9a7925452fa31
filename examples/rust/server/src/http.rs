//! As much HTTP as the server needs: one request on each connection, with a bounded size and a deadline, and an answer
//! in JSON.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// How long a client may take to send its request, and to take the answer.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Request {
    pub method: String,
    pub path: String,
    pub body: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Status {
    Ok,
    BadRequest,
    NotFound,
    /// With the method that is allowed.
    MethodNotAllowed(&'static str),
    RequestTimeout,
    LengthRequired,
    ContentTooLarge,
    TooManyRequests,
    HeadersTooLarge,
    InternalError,
    Unavailable,
}

impl Status {
    fn line(self) -> &'static str {
        match self {
            Self::Ok => "200 OK",
            Self::BadRequest => "400 Bad Request",
            Self::NotFound => "404 Not Found",
            Self::MethodNotAllowed(_) => "405 Method Not Allowed",
            Self::RequestTimeout => "408 Request Timeout",
            Self::LengthRequired => "411 Length Required",
            Self::ContentTooLarge => "413 Content Too Large",
            Self::TooManyRequests => "429 Too Many Requests",
            Self::HeadersTooLarge => "431 Request Header Fields Too Large",
            Self::InternalError => "500 Internal Server Error",
            Self::Unavailable => "503 Service Unavailable",
        }
    }

    pub fn because(self, reason: impl Display) -> Response {
        Response { status: self, body: json!({ "error": reason.to_string() }) }
    }
}

pub struct Response {
    pub status: Status,
    pub body: Value,
}

/// Gives each connection a thread, so that no client holds up another.
pub fn serve(listener: TcpListener, handler: impl Fn(Request) -> Response + Send + Sync + 'static) -> ! {
    let handler = Arc::new(handler);
    loop {
        let handler = Arc::clone(&handler);
        let started =
            listener.accept().and_then(|(stream, _)| thread::Builder::new().spawn(move || answer(&stream, &*handler)));
        if let Err(error) = started {
            // Descriptors or threads have run out, and come back as connections end.
            crate::say(format_args!("cannot take a connection: {error}"));
            thread::sleep(Duration::from_millis(100));
        }
    }
}

/// An error means that the client has gone, so there is nobody to tell.
fn answer(mut stream: &TcpStream, handler: impl Fn(Request) -> Response) -> io::Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    let Response { status, body } = read_request(stream).map_or_else(|refusal| refusal, handler);
    let body = format!("{body}\n");
    let allow = match status {
        Status::MethodNotAllowed(method) => format!("Allow: {method}\r\n"),
        _ => String::new(),
    };
    let message = format!(
        "HTTP/1.1 {}\r\n{allow}Content-Type: application/json\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        status.line(),
        body.len()
    );
    stream.write_all(message.as_bytes())?;
    // Closing on unread bytes would reset the connection, and a client that is still sending would miss the answer.
    stream.shutdown(Shutdown::Write)?;
    io::copy(&mut TimedReader::new(stream), &mut io::sink()).map(drop)
}

fn read_request(mut stream: &TcpStream) -> Result<Request, Response> {
    let mut reader = TimedReader::new(stream);
    let mut received = vec![0; MAX_HEAD_BYTES];
    let mut filled = 0;
    while filled < MAX_HEAD_BYTES {
        match reader.read(&mut received[filled..]).map_err(unreadable)? {
            0 => return Err(unreadable(io::ErrorKind::UnexpectedEof.into())),
            count => filled += count,
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let head_bytes = match head.parse(&received[..filled]) {
            Ok(httparse::Status::Complete(bytes)) => bytes,
            Ok(httparse::Status::Partial) => continue,
            Err(httparse::Error::TooManyHeaders) => break,
            Err(error) => return Err(Status::BadRequest.because(format!("this is not an HTTP request: {error}"))),
        };
        let mut body = vec![0; body_length(&head)?];
        if header(&head, "Expect").is_some_and(|value| value.eq_ignore_ascii_case(b"100-continue")) {
            stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").map_err(unreadable)?;
        }
        received[head_bytes..filled].chain(reader).read_exact(&mut body).map_err(unreadable)?;
        let path = head.path.and_then(|target| target.split('?').next());
        return Ok(Request {
            method: head.method.unwrap_or_default().into(),
            path: path.unwrap_or_default().into(),
            body,
        });
    }
    Err(Status::HeadersTooLarge.because(format!("send at most {MAX_HEADERS} headers, in {MAX_HEAD_BYTES} bytes")))
}

fn header<'a>(head: &httparse::Request<'_, 'a>, name: &str) -> Option<&'a [u8]> {
    head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
}

fn body_length(head: &httparse::Request) -> Result<usize, Response> {
    if header(head, "Transfer-Encoding").is_some() {
        return Err(Status::LengthRequired.because("send the body whole, with a Content-Length"));
    }
    match String::from_utf8_lossy(header(head, "Content-Length").unwrap_or(b"0")).parse() {
        Ok(length @ ..=MAX_BODY_BYTES) => Ok(length),
        Ok(length) => {
            Err(Status::ContentTooLarge
                .because(format!("the body has {length} bytes, and the limit is {MAX_BODY_BYTES}")))
        }
        Err(error) => Err(Status::BadRequest.because(format!("Content-Length is no length: {error}"))),
    }
}

fn unreadable(error: io::Error) -> Response {
    match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            Status::RequestTimeout.because(format!("the request did not arrive within {PATIENCE:?}"))
        }
        _ => Status::BadRequest.because(format!("the request is cut short: {error}")),
    }
}

/// One deadline for all its reads, which a client cannot put off by sending a byte at a time.
struct TimedReader<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> TimedReader<'a> {
    fn new(stream: &'a TcpStream) -> Self {
        Self { stream, deadline: Instant::now() + PATIENCE }
    }
}

impl Read for TimedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let left = self.deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.stream.set_read_timeout(Some(left))?;
            match self.stream.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                outcome => return outcome,
            }
        }
    }
}
