//! Standard output, written by a thread of its own, so that a reader who is not reading, such as a pager, holds up
//! neither the trace nor its end.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// With this much waiting for the reader, further events are counted as lost.
const MAX_WAITING_BYTES: usize = 64 << 20;

/// A reader who takes nothing for this long is not reading.
const STALLED: Duration = Duration::from_millis(200);

pub(super) struct BackgroundOutput {
    buffer: Vec<u8>,
    sender: Sender<Vec<u8>>,
    waiting_bytes: Arc<AtomicUsize>,
    thread: JoinHandle<io::Result<()>>,
}

impl BackgroundOutput {
    pub fn start() -> io::Result<Self> {
        let ((sender, receiver), waiting_bytes) = (channel::<Vec<u8>>(), Arc::new(AtomicUsize::new(0)));
        let waiting = waiting_bytes.clone();
        let write =
            move |bytes: Vec<u8>| io::stdout().write_all(&bytes).map(|()| _ = waiting.fetch_sub(bytes.len(), Relaxed));
        let thread = std::thread::Builder::new().spawn(move || receiver.into_iter().try_for_each(write))?;
        Ok(Self { buffer: Vec::new(), sender, waiting_bytes, thread })
    }

    pub fn is_full(&self) -> bool {
        self.waiting_bytes.load(Relaxed) + self.buffer.len() >= MAX_WAITING_BYTES
    }

    /// Whether a write has failed. [`Self::finish`] says why.
    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    /// Waits until all has been written. Once `is_interrupted` has said so, it gives up on a reader who is not reading.
    pub fn finish(mut self, is_interrupted: impl Fn() -> bool) -> io::Result<()> {
        self.flush()?;
        drop(self.sender);
        let mut was_interrupted = false;
        let (mut waiting_bytes, mut last_progress) = (usize::MAX, Instant::now());
        while !self.thread.is_finished() {
            was_interrupted |= is_interrupted();
            if self.waiting_bytes.load(Relaxed) < waiting_bytes {
                (waiting_bytes, last_progress) = (self.waiting_bytes.load(Relaxed), Instant::now());
            } else if was_interrupted && last_progress.elapsed() >= STALLED {
                return Err(io::Error::other("its reader had not taken all of the output"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Write for BackgroundOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.buffer.write(bytes)
    }

    /// Hands over to the thread, and does not wait.
    fn flush(&mut self) -> io::Result<()> {
        if !self.buffer.is_empty() {
            self.waiting_bytes.fetch_add(self.buffer.len(), Relaxed);
            // If the thread has failed, `finish` has its error.
            let _ = self.sender.send(std::mem::take(&mut self.buffer));
        }
        Ok(())
    }
}
