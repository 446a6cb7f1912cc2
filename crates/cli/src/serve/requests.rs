//! What the HTTP thread asks of the sampler's thread, which owns the recorder and so every sample.

use beamsight_engine::recorder::Waker;
use beamsight_profile::{Measure, Profile};
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;
use tokio::sync::oneshot;

/// How many profiles may be under way at once.
pub(super) const MAX_PROFILES: usize = 8;

pub(super) enum SamplerRequest {
    Profile(ProfileRequest),
    /// Asks for the text of `/metrics`.
    Metrics(oneshot::Sender<String>),
    /// Asks the flight recorder for a capture of each VM. The reply is `None` if there is no flight recorder.
    SaveFlights(oneshot::Sender<Option<Vec<Result<PathBuf, String>>>>),
    /// Reports, for the metrics, that a profile had to be resampled.
    CountResampled,
}

/// Asks for the samples of the next `duration`.
pub(super) struct ProfileRequest {
    pub duration: Duration,
    /// [`Measure::Cpu`] or [`Measure::Wall`].
    pub measure: Measure,
    /// The HTTP thread drops the receiver if the client leaves, which cancels the profile. An error says why none can
    /// be recorded now.
    pub reply: oneshot::Sender<Result<Profile, String>>,
}

/// The HTTP thread's end of the channel.
pub(super) struct SamplerHandle {
    pub requests: mpsc::Sender<SamplerRequest>,
    pub waker: Waker,
}

impl SamplerHandle {
    /// Sends a request, and wakes the sampler's thread to read it. If sampling has ended, the request is dropped, so
    /// that waiting for its reply fails.
    pub fn send(&self, request: SamplerRequest) {
        if self.requests.send(request).is_ok() {
            self.waker.wake();
        }
    }
}
