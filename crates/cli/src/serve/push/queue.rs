//! The requests that wait for the store, and the count of what has become of the others.

use crate::serve::page::Page;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Beyond either limit the oldest request is dropped. One busy VM fills this in about an hour and a half.
const MAX_BYTES: usize = 16 << 20;
const MAX_REQUESTS: usize = 4096;

pub(super) struct Request {
    pub body: Vec<u8>,
    pub samples: u64,
    /// The size of its profile before compression.
    pub profile_bytes: usize,
}

/// Why a profile has not reached the store.
#[derive(Clone, Copy)]
pub(super) enum Loss {
    QueueFull,
    Unauthorized,
    TooLarge,
    Refused,
    Failed,
}

/// The label of each [`Loss`], in order.
const REASONS: [&str; 5] = ["queue_full", "unauthorized", "too_large", "refused", "failed"];

#[derive(Default)]
struct State {
    waiting: VecDeque<Request>,
    bytes: usize,
    /// Whether one more request is with the sender.
    is_sending: bool,
    is_closed: bool,
    taken: u64,
    retries: u64,
    lost_profiles: [u64; REASONS.len()],
    lost_samples: u64,
}

impl State {
    fn lose(&mut self, loss: Loss, samples: u64) {
        self.lost_profiles[loss as usize] += 1;
        self.lost_samples += samples;
    }

    fn unsent(&self) -> usize {
        self.waiting.len() + usize::from(self.is_sending)
    }
}

/// Its lock is never held while anything is sent.
#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, request: Request) {
        let mut state = self.lock();
        state.bytes += request.body.len();
        state.waiting.push_back(request);
        while (state.bytes > MAX_BYTES || state.waiting.len() > MAX_REQUESTS)
            && let Some(oldest) = state.waiting.pop_front()
        {
            state.bytes -= oldest.body.len();
            state.lose(Loss::QueueFull, oldest.samples);
        }
        self.changed.notify_all();
    }

    /// Waits for the oldest request, which must then be given to [`Self::finish`]. `None` once the queue is closed and empty.
    pub fn next(&self) -> Option<Request> {
        let is_idle = |state: &mut State| state.waiting.is_empty() && !state.is_closed;
        let mut state = self.changed.wait_while(self.lock(), is_idle).unwrap_or_else(PoisonError::into_inner);
        let request = state.waiting.pop_front()?;
        state.bytes -= request.body.len();
        state.is_sending = true;
        Some(request)
    }

    pub fn finish(&self, request: Request, outcome: Result<(), Loss>) {
        let mut state = self.lock();
        match outcome {
            Ok(()) => state.taken += 1,
            Err(loss) => state.lose(loss, request.samples),
        }
        state.is_sending = false;
        self.changed.notify_all();
    }

    /// Counts a profile that never became a request.
    pub fn lose(&self, loss: Loss, samples: u64) {
        self.lock().lose(loss, samples);
    }

    /// Waits before a retry, for `asked` as the store has said, and then for the rest of `backoff`. Closing the queue ends
    /// that rest once, so that what is waiting gets a last try.
    pub fn pause(&self, asked: Duration, backoff: Duration) {
        let (start, was_closed) = (Instant::now(), self.lock().is_closed);
        std::thread::sleep(asked);
        let rest = backoff.saturating_sub(start.elapsed());
        let waited = self.changed.wait_timeout_while(self.lock(), rest, |state| state.is_closed == was_closed);
        waited.unwrap_or_else(PoisonError::into_inner).0.retries += 1;
    }

    /// Waits for at most `limit` for all to be sent. Returns how many profiles have not reached the store, of the whole run.
    pub fn close(&self, limit: Duration) -> u64 {
        let mut state = self.lock();
        state.is_closed = true;
        self.changed.notify_all();
        let waited = self.changed.wait_timeout_while(state, limit, |state| state.unsent() > 0);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.unsent() as u64 + state.lost_profiles.iter().sum::<u64>()
    }

    pub fn add_metrics(&self, page: &mut Page) {
        let state = self.lock();
        for (name, help, count) in [
            ("profiles_total", "Profiles that the store has taken.", state.taken),
            ("retries_total", "Requests that were sent again.", state.retries),
            ("queue_profiles", "Profiles that wait for the store.", state.unsent() as u64),
            ("samples_lost_total", "Samples in the profiles that were given up.", state.lost_samples),
        ] {
            page.add(&format!("beamsight_push_{name}"), help, count as f64);
        }
        let name = "beamsight_push_profiles_lost_total";
        page.describe(name, "Profiles that were given up.");
        for (reason, count) in REASONS.into_iter().zip(state.lost_profiles) {
            page.add_labelled(name, &[("reason", reason)], count as f64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_drops_its_oldest_and_counts_them() {
        let queue = Queue::default();
        (1..=20).for_each(|samples| queue.add(Request { body: vec![0; 1 << 20], samples, profile_bytes: 0 }));
        let mut page = Page::default();
        queue.add_metrics(&mut page);
        for line in ["queue_profiles 16", "samples_lost_total 10", "profiles_lost_total{reason=\"queue_full\"} 4"] {
            assert!(page.0.contains(&format!("beamsight_push_{line}\n")), "{}", page.0);
        }
        assert_eq!((queue.next().unwrap().samples, queue.close(Duration::ZERO)), (5, 20));
    }
}
