//! The HTTP server: hyper, on one thread of its own, with a limit on the number of clients and on the bytes and the
//! time that each can take. Each connection carries one request.
//!
//! hyper reads the request from the socket, but writes the response to a buffer, which [`serve_connection`] then sends.
//! That allows three things for which hyper has no setting: a deadline for sending, an explanation in the body when a
//! request cannot be parsed, and finding out whether a waiting client has left (see [`Client::has_left`]).

use http_body_util::Full;
use hyper::StatusCode;
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

const MAX_CLIENTS: usize = 32;
/// The limit on the request line and the headers together. No request's body is read.
const MAX_REQUEST_BYTES: usize = 8192;
const MAX_HEADERS: usize = 64;

/// How long input is read and discarded after the response. The kernel resets a socket that is closed with input
/// unread, and the client may then lose the response.
const LINGER_TIMEOUT: Duration = Duration::from_millis(500);
/// How long responses that are under way can hold up the exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The pause after `accept` has failed, such as for want of descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// How often [`Client::wait_for`] checks that the client is still there.
const CLIENT_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The bytes with which every response starts, whatever its status and its minor version.
const RESPONSE_PREFIX: &[u8] = b"HTTP/1.";

const COMMON_HEADERS: &Headers =
    &[("Cache-Control", "no-store"), ("X-Content-Type-Options", "nosniff"), ("Connection", "close")];
/// `go tool pprof` shows the text of an error only if the response has `X-Go-Pprof`.
const TEXT_HEADERS: &Headers = &[("Content-Type", "text/plain; charset=utf-8"), ("Allow", "GET"), ("X-Go-Pprof", "1")];

/// Pairs of a name and a value.
pub(super) type Headers = [(&'static str, &'static str)];

/// A request without its body.
pub(super) type Request = hyper::http::request::Parts;

/// How long a client may take.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// To send the whole of its request.
    pub request: Duration,
    /// To take the whole of the response, once that is ready.
    pub response: Duration,
}

pub(super) struct Response {
    pub status: StatusCode,
    /// These are sent along with [`COMMON_HEADERS`] and the length.
    pub headers: &'static Headers,
    pub body: Vec<u8>,
}

impl Response {
    pub fn text(status: StatusCode, text: &str) -> Self {
        Self { status, headers: TEXT_HEADERS, body: format!("{text}\n").into() }
    }

    pub fn unavailable(reason: &str) -> Self {
        Self::text(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    fn into_hyper(self) -> hyper::Response<Full<Bytes>> {
        let mut response = hyper::Response::builder().status(self.status);
        for &(name, value) in self.headers.iter().chain(COMMON_HEADERS) {
            response = response.header(name, value);
        }
        response.body(self.body.into()).expect("the headers are valid constants")
    }

    /// The response as it is sent. This is for a client whose request was never read, which hyper cannot answer.
    fn to_bytes(&self) -> Vec<u8> {
        let mut head = format!("HTTP/1.1 {}\r\nContent-Length: {}\r\n", self.status, self.body.len());
        for (name, value) in self.headers.iter().chain(COMMON_HEADERS) {
            head += &format!("{name}: {value}\r\n");
        }
        [head.as_bytes(), b"\r\n", &self.body].concat()
    }
}

/// A handle to the server's thread, which runs until the process exits.
#[derive(Clone)]
pub(super) struct Server {
    /// Each open connection holds one permit.
    client_slots: Arc<Semaphore>,
    refused: Arc<AtomicU64>,
    timeouts: Timeouts,
}

impl Server {
    /// Starts the thread. `answer` is called there for every client, so it must not block.
    pub fn start(
        listener: std::net::TcpListener,
        timeouts: Timeouts,
        answer: impl AsyncFn(&Request, &Client<'_>) -> Response + Send + 'static,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_name("encoder").build()?;
        listener.set_nonblocking(true)?;
        let listener = {
            let _context = runtime.enter();
            TcpListener::from_std(listener)?
        };
        let server = Self { client_slots: Arc::new(Semaphore::new(MAX_CLIENTS)), refused: Arc::default(), timeouts };
        let acceptor = server.clone();
        let run = move || LocalSet::new().block_on(&runtime, acceptor.accept_clients(listener, answer));
        std::thread::Builder::new().name("http".into()).spawn(run)?;
        Ok(server)
    }

    /// How many requests have been answered with an error.
    pub fn refused(&self) -> u64 {
        self.refused.load(Ordering::Relaxed)
    }

    /// Waits until every open connection has had its response, for at most [`SHUTDOWN_TIMEOUT`].
    pub fn finish(self) {
        let start = Instant::now();
        while self.client_slots.available_permits() < MAX_CLIENTS && start.elapsed() < SHUTDOWN_TIMEOUT {
            std::thread::sleep(SHUTDOWN_POLL_INTERVAL);
        }
    }

    fn count_refusal(&self) {
        self.refused.fetch_add(1, Ordering::Relaxed);
    }

    async fn accept_clients(
        self,
        listener: TcpListener,
        answer: impl AsyncFn(&Request, &Client<'_>) -> Response + 'static,
    ) {
        let answer = Rc::new(answer);
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let Ok(slot) = self.client_slots.clone().try_acquire_owned() else {
                self.count_refusal();
                let _ = refuse_excess_client(stream);
                continue;
            };
            let server = self.clone();
            let answer = answer.clone();
            spawn_local(async move {
                if let Err(error) = serve_connection(stream, &server, &*answer).await {
                    tracing::debug!(%error, "a connection ended early");
                }
                drop(slot);
            });
        }
    }
}

/// Answers a client for which there is no slot. It never waits, so such clients cannot pile up.
fn refuse_excess_client(stream: TcpStream) -> io::Result<()> {
    let mut stream = stream.into_std()?;
    stream.write_all(&Response::unavailable(&format!("the limit is {MAX_CLIENTS} clients at once")).to_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    // Discards what has arrived of the request, for the reason given at `LINGER_TIMEOUT`.
    stream.read(&mut [0; MAX_REQUEST_BYTES]).map(drop)
}

/// Reads one request, sends its response, and closes the connection.
async fn serve_connection(
    mut stream: TcpStream,
    server: &Server,
    answer: &impl AsyncFn(&Request, &Client<'_>) -> Response,
) -> io::Result<()> {
    let (mut reader, mut writer) = stream.split();
    let client = Client { socket: writer.as_ref(), bytes_sent: Cell::new(0) };
    let service = service_fn(|request: hyper::Request<Incoming>| {
        let (request, _) = request.into_parts();
        let client = &client;
        async move {
            let response = answer(&request, client).await;
            if !response.status.is_success() {
                server.count_refusal();
            }
            Ok::<_, Infallible>(response.into_hyper())
        }
    });

    let mut response = Vec::new();
    let outcome = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_header_size(MAX_REQUEST_BYTES)
        .max_headers(MAX_HEADERS)
        .timer(TokioTimer::new())
        .header_read_timeout(server.timeouts.request)
        .serve_connection(TokioIo::new(tokio::io::join(&mut reader, &mut response)), service)
        .await;
    if let Err(error) = outcome {
        response = explain_bad_request(&error, server.timeouts).ok_or_else(|| io::Error::other(error))?.to_bytes();
        server.count_refusal();
    }

    let unsent = response.get(client.bytes_sent.get()..).unwrap_or_default();
    timeout(server.timeouts.response, writer.write_all(unsent)).await??;
    drop(response);
    writer.shutdown().await?;
    let _ = timeout(LINGER_TIMEOUT, tokio::io::copy(&mut reader, &mut tokio::io::sink())).await;
    Ok(())
}

/// The response to a request that hyper could not read. `None` if the client left before it had sent a request.
fn explain_bad_request(error: &hyper::Error, timeouts: Timeouts) -> Option<Response> {
    let (status, text) = if error.is_timeout() {
        (StatusCode::REQUEST_TIMEOUT, format!("a request may take {:?}", timeouts.request))
    } else if error.is_parse_too_large() {
        let limits = format!("a request may have {MAX_REQUEST_BYTES} bytes and {MAX_HEADERS} headers");
        (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, limits)
    } else if error.is_parse() {
        (StatusCode::BAD_REQUEST, format!("this is not HTTP/1: {error}"))
    } else {
        return None;
    };
    Some(Response::text(status, &text))
}

/// A client that has sent its request, and is waiting for the response.
pub(super) struct Client<'a> {
    socket: &'a TcpStream,
    /// How much of [`RESPONSE_PREFIX`] has been sent ahead of the response, by [`Self::has_left`].
    bytes_sent: Cell<usize>,
}

impl Client<'_> {
    /// Awaits `future`. If the client leaves first, it drops the future and returns `None`.
    pub async fn wait_for<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        loop {
            match timeout(CLIENT_CHECK_INTERVAL, &mut future).await {
                Ok(output) => return Some(output),
                Err(_) if self.has_left() => return None,
                Err(_) => {}
            }
        }
    }

    /// Whether the client has closed its socket.
    ///
    /// A client that has only shut down its sending side, as `nc` does, still wants its response, and TCP shows both
    /// cases as the end of input. They differ once the client is written to: a closed socket answers with a reset. So
    /// at the end of input this sends the next byte of [`RESPONSE_PREFIX`], and the next call sees the reset, if any.
    fn has_left(&self) -> bool {
        let mut sockets = [PollFd::new(self.socket, PollFlags::RDHUP)];
        if poll(&mut sockets, Some(&Timespec::default())).is_err() {
            return false;
        }
        let events = sockets[0].revents();
        let sent = self.bytes_sent.get();
        if events == PollFlags::RDHUP && sent < RESPONSE_PREFIX.len() {
            self.bytes_sent.set(sent + self.socket.try_write(&RESPONSE_PREFIX[sent..=sent]).unwrap_or(0));
        }
        events.intersects(PollFlags::ERR | PollFlags::HUP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{SocketAddr, TcpListener, TcpStream};

    /// More than the buffers of two sockets hold.
    const LARGE_BODY_BYTES: usize = 64 << 20;

    fn start() -> (Server, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let timeouts = Timeouts { request: Duration::from_secs(5), response: Duration::from_secs(1) };
        let answer = async |request: &Request, client: &Client<'_>| {
            let delay = match request.uri.path() {
                "/large" => return Response { status: StatusCode::OK, headers: &[], body: vec![0; LARGE_BODY_BYTES] },
                "/slow" => CLIENT_CHECK_INTERVAL * 3,
                "/never" => Duration::from_secs(3600),
                _ => Duration::ZERO,
            };
            client.wait_for(sleep(delay)).await;
            Response::text(StatusCode::OK, "done")
        };
        (Server::start(listener, timeouts, answer).unwrap(), address)
    }

    fn send(address: SocketAddr, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn receive(stream: TcpStream) -> String {
        io::read_to_string(stream).unwrap()
    }

    fn wait_for_clients(server: &Server, count: usize) {
        let start = Instant::now();
        while MAX_CLIENTS - server.client_slots.available_permits() != count {
            assert!(start.elapsed() < Duration::from_secs(20), "there are never {count} clients");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn the_limits_on_a_request_are_exact() {
        let (server, address) = start();
        let of_length = |length: usize| format!("GET /{} HTTP/1.1\r\n\r\n", "x".repeat(length - 18));
        let with_headers = |count| format!("GET / HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(count));
        for (request, status) in
            [(of_length(8192), 200), (of_length(8193), 431), (with_headers(64), 200), (with_headers(65), 431)]
        {
            let response = receive(send(address, &request));
            assert!(response.starts_with(&format!("HTTP/1.1 {status} ")), "{} bytes: {response}", request.len());
        }
        assert_eq!(server.refused(), 2);
    }

    #[test]
    fn a_client_that_half_closes_gets_its_whole_response() {
        let (_, address) = start();
        let stream = send(address, "GET /slow HTTP/1.1\r\n\r\n");
        stream.shutdown(Shutdown::Write).unwrap();
        let response = receive(stream);
        assert!(response.starts_with("HTTP/1.1 200 OK\r\n") && response.ends_with("\r\n\r\ndone\n"), "{response}");
    }

    #[test]
    fn a_client_that_leaves_frees_its_slot() {
        let (server, address) = start();
        let stream = send(address, "GET /never HTTP/1.1\r\n\r\n");
        wait_for_clients(&server, 1);
        drop(stream);
        wait_for_clients(&server, 0);
    }

    #[test]
    fn a_client_that_does_not_read_is_cut_off() {
        let (server, address) = start();
        let stream = send(address, "GET /large HTTP/1.1\r\n\r\n");
        wait_for_clients(&server, 1);
        wait_for_clients(&server, 0);
        assert!((1..LARGE_BODY_BYTES).contains(&receive(stream).len()));
    }

    #[test]
    fn finishing_waits_for_a_response_that_is_under_way() {
        let (server, address) = start();
        let stream = send(address, "GET /slow HTTP/1.1\r\n\r\n");
        wait_for_clients(&server, 1);
        server.finish();
        stream.set_nonblocking(true).unwrap();
        assert!(receive(stream).ends_with("done\n"));
    }
}
