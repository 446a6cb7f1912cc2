//! One request for each connection, with a limit on all that a client can take: threads, bytes and time.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::borrow::Cow;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: usize = 8192;
const MAX_HEADERS: usize = 64;
/// For the whole of a request, and of a response.
const RECEIVING: Duration = Duration::from_secs(5);
const SENDING: Duration = Duration::from_secs(30);
/// A socket that is closed with input unread is reset, and the client may lose the response.
const LINGERING: Duration = Duration::from_millis(500);
/// How long responses that are under way can hold up the exit.
const FINISHING: Duration = Duration::from_secs(10);

/// How every response starts.
const VERSION: &[u8] = b"HTTP/1.1 ";

pub(super) struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub query: &'a str,
    /// The value of each `Host` header. HTTP/1.0 needs none.
    pub hosts: Vec<Cow<'a, str>>,
}

pub(super) struct Response {
    /// Such as `200 OK`.
    pub status: &'static str,
    /// Each ends with CRLF.
    pub headers: &'static str,
    pub body: Vec<u8>,
}

impl Response {
    /// `go tool pprof` shows the text of an error only with the last of these headers.
    pub fn text(status: &'static str, text: &str) -> Self {
        let headers = "Content-Type: text/plain; charset=utf-8\r\nAllow: GET\r\nX-Go-Pprof: 1\r\n";
        Self { status, headers, body: format!("{text}\n").into() }
    }

    pub fn unavailable(why: &str) -> Self {
        Self::text("503 Service Unavailable", why)
    }

    fn bytes(&self) -> Vec<u8> {
        let Self { status, headers, body } = self;
        let rest = "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nConnection: close";
        [VERSION, format!("{status}\r\n{headers}Content-Length: {}\r\n{rest}\r\n\r\n", body.len()).as_bytes(), body]
            .concat()
    }
}

pub(super) struct Server {
    /// Each client's thread holds it, as does the one that accepts them.
    refused: Arc<AtomicU64>,
}

impl Server {
    pub fn start(
        listener: TcpListener,
        answer: impl Fn(&Request, &mut Client) -> Response + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (server, answer) = (Self { refused: Arc::default() }, Arc::new(answer));
        let shared = Self { refused: server.refused.clone() };
        std::thread::Builder::new().name("accept".into()).spawn(move || {
            loop {
                match listener.accept() {
                    Ok((mut stream, _)) if shared.clients() >= MAX_CLIENTS => {
                        shared.refused.fetch_add(1, Ordering::Relaxed);
                        let refusal = Response::unavailable(&format!("the limit is {MAX_CLIENTS} clients at once"));
                        // This thread waits for no client.
                        let _ = stream.set_nonblocking(true).and_then(|()| stream.write(&refusal.bytes()));
                        let _ = (stream.shutdown(Shutdown::Write), stream.read(&mut [0; MAX_REQUEST_BYTES]));
                    }
                    Ok((stream, _)) => {
                        let (refused, answer) = (shared.refused.clone(), answer.clone());
                        let talk = move || Client { stream, sent: 0 }.talk(&*answer, &refused);
                        let _ = std::thread::Builder::new().name("client".into()).spawn(talk);
                    }
                    // Such as for want of descriptors.
                    Err(_) => std::thread::sleep(Duration::from_millis(50)),
                }
            }
        })?;
        Ok(server)
    }

    fn clients(&self) -> usize {
        Arc::strong_count(&self.refused).saturating_sub(2)
    }

    /// How many requests have been answered with an error.
    pub fn refused(&self) -> u64 {
        self.refused.load(Ordering::Relaxed)
    }

    /// Gives the responses that are under way a moment.
    pub fn finish(self) {
        let start = Instant::now();
        while self.clients() > 0 && start.elapsed() < FINISHING {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

pub(super) struct Client {
    stream: TcpStream,
    /// How much of the response it has.
    sent: usize,
}

impl Client {
    fn talk(mut self, answer: &dyn Fn(&Request, &mut Client) -> Response, refused: &AtomicU64) -> io::Result<()> {
        let response = self.respond(answer)?;
        refused.fetch_add((!response.status.starts_with('2')).into(), Ordering::Relaxed);
        let (bytes, deadline) = (response.bytes(), Instant::now() + SENDING);
        drop(response);
        while self.sent < bytes.len() {
            self.stream.set_write_timeout(Some(left(deadline)?))?;
            self.sent += self.stream.write(&bytes[self.sent..])?;
        }
        self.stream.shutdown(Shutdown::Write)?;
        let deadline = Instant::now() + LINGERING;
        while self.read(&mut [0; MAX_REQUEST_BYTES], deadline)? > 0 {}
        Ok(())
    }

    fn read(&mut self, into: &mut [u8], deadline: Instant) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(left(deadline)?))?;
        self.stream.read(into)
    }

    fn respond(&mut self, answer: &dyn Fn(&Request, &mut Client) -> Response) -> io::Result<Response> {
        let (mut bytes, mut length, deadline) = ([0; MAX_REQUEST_BYTES], 0, Instant::now() + RECEIVING);
        while length < MAX_REQUEST_BYTES {
            match self.read(&mut bytes[length..], deadline) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => length += count,
                Err(_) => {
                    return Ok(Response::text("408 Request Timeout", &format!("a request may take {RECEIVING:?}")));
                }
            }
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut request = httparse::Request::new(&mut headers);
            match request.parse(&bytes[..length]) {
                Ok(httparse::Status::Partial) => {}
                Ok(httparse::Status::Complete(_)) => {
                    let target = request.path.unwrap_or_default();
                    let (path, query) = target.split_once('?').unwrap_or((target, ""));
                    let hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
                    let hosts = hosts.map(|header| String::from_utf8_lossy(header.value)).collect();
                    return Ok(answer(
                        &Request { method: request.method.unwrap_or_default(), path, query, hosts },
                        self,
                    ));
                }
                Err(httparse::Error::TooManyHeaders) => break,
                Err(error) => return Ok(Response::text("400 Bad Request", &format!("this is not HTTP/1: {error}"))),
            }
        }
        let limit = format!("a request may have {MAX_REQUEST_BYTES} bytes and {MAX_HEADERS} headers");
        Ok(Response::text("431 Request Header Fields Too Large", &limit))
    }

    /// Whether it has gone away. One that has only finished sending looks the same until it is written to.
    pub fn has_left(&mut self) -> bool {
        let mut sources = [PollFd::new(&self.stream, PollFlags::RDHUP)];
        let events =
            poll(&mut sources, Some(&Timespec::default())).map_or(PollFlags::empty(), |_| sources[0].revents());
        if events == PollFlags::RDHUP && self.sent < VERSION.len() {
            self.sent += self.stream.write(&VERSION[self.sent..][..1]).unwrap_or(0);
        }
        events.intersects(PollFlags::ERR | PollFlags::HUP)
    }
}

fn left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero()).ok_or(ErrorKind::TimedOut.into())
}
