//! Lets another thread end a recorder's wait.

use rustix::event::{EventfdFlags, eventfd};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

/// A handle that ends the wait in [`Recorder::poll`](super::Recorder::poll). It is an `eventfd`.
#[derive(Clone)]
pub struct Waker(Arc<OwnedFd>);

impl Waker {
    pub(super) fn new() -> std::io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into()))
    }

    /// Ends the present wait, or the next one if the recorder is not waiting now.
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// A descriptor that is readable from [`Self::wake`] until [`Self::reset`].
    pub(super) fn signal(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub(super) fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}
