//! Writes standard output on a thread of its own. A reader that has stopped reading, such as a pager, then holds up
//! neither the trace nor its end.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// With this much waiting for the reader, further events are counted as lost.
const MAX_WAITING_BYTES: usize = 64 << 20;

/// After an interrupt, a reader that takes nothing for this long is given up on.
const STALL_TIMEOUT: Duration = Duration::from_millis(200);
const FINISH_POLL_INTERVAL: Duration = Duration::from_millis(2);

pub(super) struct BackgroundOutput {
    /// What has been written since the last flush.
    buffer: Vec<u8>,
    sender: Sender<Vec<u8>>,
    /// How much the thread has been sent, and has not yet written.
    waiting_bytes: Arc<AtomicUsize>,
    thread: JoinHandle<io::Result<()>>,
}

impl BackgroundOutput {
    pub fn start() -> io::Result<Self> {
        let (sender, receiver) = channel::<Vec<u8>>();
        let waiting_bytes = Arc::new(AtomicUsize::new(0));
        let waiting = waiting_bytes.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            for bytes in receiver {
                io::stdout().write_all(&bytes)?;
                waiting.fetch_sub(bytes.len(), Relaxed);
            }
            Ok(())
        })?;
        Ok(Self { buffer: Vec::new(), sender, waiting_bytes, thread })
    }

    pub fn is_full(&self) -> bool {
        self.waiting_bytes.load(Relaxed) + self.buffer.len() >= MAX_WAITING_BYTES
    }

    /// Whether a write has failed. [`Self::finish`] says why.
    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    /// Waits until everything has been written. Once `is_interrupted` has returned `true`, it waits only for as long as
    /// the reader keeps reading.
    pub fn finish(mut self, is_interrupted: impl Fn() -> bool) -> io::Result<()> {
        self.flush()?;
        drop(self.sender);
        let mut was_interrupted = false;
        let mut waiting_bytes = usize::MAX;
        let mut last_progress = Instant::now();
        while !self.thread.is_finished() {
            was_interrupted |= is_interrupted();
            if self.waiting_bytes.load(Relaxed) < waiting_bytes {
                waiting_bytes = self.waiting_bytes.load(Relaxed);
                last_progress = Instant::now();
            } else if was_interrupted && last_progress.elapsed() >= STALL_TIMEOUT {
                return Err(io::Error::other("its reader had not taken all of the output"));
            }
            std::thread::sleep(FINISH_POLL_INTERVAL);
        }
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Write for BackgroundOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.buffer.write(bytes)
    }

    /// Hands the buffer to the thread, and does not wait for it to be written.
    fn flush(&mut self) -> io::Result<()> {
        if !self.buffer.is_empty() {
            self.waiting_bytes.fetch_add(self.buffer.len(), Relaxed);
            // If the thread has failed, `finish` has its error.
            let _ = self.sender.send(std::mem::take(&mut self.buffer));
        }
        Ok(())
    }
}
