//! A run of `beamsight serve` on loopback, and a client of it.

use crate::folded::Folded;
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

pub struct Serving {
    child: Child,
    pub address: SocketAddr,
    /// Gives the rest of its standard error.
    said: Option<JoinHandle<String>>,
}

impl Serving {
    /// Returns once it listens. The error has what the profiler said.
    pub fn start(beamsight: &Path, arguments: &str) -> Result<Self> {
        Self::start_as(Command::new(beamsight), arguments)
    }

    /// `command` is the profiler with no arguments yet.
    pub fn start_as(mut command: Command, arguments: &str) -> Result<Self> {
        command.args(["serve", "--listen=127.0.0.1:0"]).args(arguments.split_whitespace());
        let mut child = command.stderr(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stderr.take().context("it has no standard error")?).lines();
        let is_first = |line: &String| line.starts_with("error: ") || line.starts_with("Serving ");
        let first = lines.by_ref().map_while(Result::ok).find(is_first).unwrap_or_default();
        let said = std::thread::spawn(move || Vec::from_iter(lines.map_while(Result::ok)).join("\n"));
        let address = first.rsplit_once("http://").and_then(|(_, address)| address.parse().ok());
        let address = address.with_context(|| format!("serve did not start: {first}"))?;
        Ok(Self { child, address, said: Some(said) })
    }

    /// Ends it with SIGTERM. Returns what it has said since it began to listen.
    pub fn end(mut self) -> Result<String> {
        self.signal(Signal::TERM)?;
        let (status, said) = (self.wait()?, self.said.take().and_then(|said| said.join().ok()).unwrap_or_default());
        ensure!(status.success(), "serve ended with {status}: {said}");
        Ok(said)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Connects and sends these bytes.
    pub fn send(&self, request: &[u8]) -> Result<TcpStream> {
        let mut stream = TcpStream::connect(self.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(90)))?;
        stream.write_all(request)?;
        Ok(stream)
    }

    pub fn ask(&self, path: &str) -> Result<TcpStream> {
        self.send(format!("GET {path} HTTP/1.1\r\nHost: {}\r\n\r\n", self.address).as_bytes())
    }

    /// Without frames for the VM and the process.
    pub fn profile(&self, seconds: f64) -> Result<Folded> {
        crate::pprof::stacks(&body(self.ask(&format!("/debug/pprof/profile?seconds={seconds}&group_by=none"))?)?)
    }

    /// By their names, with their labels.
    pub fn metrics(&self) -> Result<BTreeMap<String, f64>> {
        let text = String::from_utf8(body(self.ask("/metrics")?)?)?;
        let series =
            |line: &str| line.split_once(' ').and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
        text.lines().filter(|line| !line.starts_with('#')).map(series).collect::<Option<_>>().context("a bad metric")
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait()?)
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The status and the body.
pub fn response(mut stream: TcpStream) -> Result<(u16, Vec<u8>)> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    let end = bytes.windows(4).position(|four| four == b"\r\n\r\n").context("the response has no head")?;
    let (body, head) = (bytes.split_off(end + 4), String::from_utf8(bytes)?);
    ensure!(head.contains(&format!("Content-Length: {}\r\n", body.len())), "the body is not whole: {head}");
    Ok((head.strip_prefix("HTTP/1.1 ").context("the response is not HTTP")?[..3].parse()?, body))
}

pub fn body(stream: TcpStream) -> Result<Vec<u8>> {
    let (status, body) = response(stream)?;
    ensure!(status == 200, "status {status}: {}", String::from_utf8_lossy(&body));
    Ok(body)
}
