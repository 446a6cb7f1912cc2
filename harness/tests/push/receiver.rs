//! A profile store on loopback, which keeps each request and answers as it is told.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// An answer that never comes.
pub const HANG: &str = "";

pub struct Request {
    pub at: Instant,
    pub line: String,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

pub struct Receiver {
    pub url: String,
    requests: mpsc::Receiver<Request>,
}

type Answers = Arc<Mutex<std::vec::IntoIter<&'static str>>>;

impl Receiver {
    /// Each of `answers` is a status, perhaps with headers after it. Once they are used up, all is accepted. With `tls`, that
    /// folder has `server.pem` and `server.key`.
    pub fn start(answers: &[&'static str], tls: Option<&Path>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
        let (answers, tls) = (Arc::new(Mutex::new(Vec::from(answers).into_iter())), tls.map(tls_config));
        let (sender, requests) = mpsc::channel();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (answers, sender, tls) = (answers.clone(), sender.clone(), tls.clone());
                std::thread::spawn(move || match tls {
                    Some(tls) => {
                        serve(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream), &answers, &sender)
                    }
                    None => serve(stream, &answers, &sender),
                });
            }
        });
        Self { url, requests }
    }

    pub fn next(&self) -> Request {
        self.requests.recv_timeout(Duration::from_secs(30)).expect("no request came")
    }

    /// Those that have come, and have not been taken yet.
    pub fn rest(&self) -> Vec<Request> {
        self.requests.try_iter().collect()
    }
}

fn tls_config(folder: &Path) -> Arc<ServerConfig> {
    let certificate = CertificateDer::from_pem_file(folder.join("server.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(folder.join("server.key")).unwrap();
    #[allow(deprecated, reason = "it is the provider that the profiler has")]
    let builder = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)
        .unwrap()
        .into()
}

/// Returns `None` when the connection ends.
fn serve(stream: impl Read + Write, answers: &Answers, requests: &Sender<Request>) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut head = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let (line, headers) = (head.next()?, BTreeMap::from_iter(head.filter_map(header)));
        let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body).ok()?;
        let answer = answers.lock().unwrap().next().unwrap_or("200 OK");
        requests.send(Request { at: Instant::now(), line, headers, body }).ok()?;
        if answer != HANG {
            stream.get_mut().write_all(format!("HTTP/1.1 {answer}\r\nContent-Length: 0\r\n\r\n").as_bytes()).ok()?;
        }
    }
}
