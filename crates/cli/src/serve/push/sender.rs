//! The thread that sends the queue's requests in order, and decides when to try again and when to give up.

use super::client::{Answer, Client};
use super::queue::{Loss, Queue, Request};
use crate::console::say;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// The pause before a retry doubles from the first to the longest.
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// A store that asks for a longer pause gets this one.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// A request at which the store fails this often is given up, so that it does not hold up all others.
const MAX_FAILURES: u32 = 5;
/// Profiles are never made smaller than this, before compression.
const LEAST_PROFILE_BYTES: usize = 16 << 10;

pub(super) struct Sender {
    client: Client,
    queue: Arc<Queue>,
    /// The limit on the size of a profile, which the encoder reads.
    max_bytes: Arc<AtomicUsize>,
    /// The kind of the last answer, so that the user hears only of changes.
    last: std::mem::Discriminant<Answer>,
}

impl Sender {
    pub fn new(client: Client, queue: Arc<Queue>, max_bytes: Arc<AtomicUsize>) -> Self {
        Self { client, queue, max_bytes, last: std::mem::discriminant(&Answer::Taken) }
    }

    pub fn run(mut self) {
        while let Some(request) = self.queue.next() {
            let outcome = self.deliver(&request);
            self.queue.finish(request, outcome);
        }
    }

    fn deliver(&mut self, request: &Request) -> Result<(), Loss> {
        let (mut backoff, mut failures) = (FIRST_BACKOFF, 0);
        loop {
            let answer = self.client.send(&request.body);
            self.mention(&answer);
            failures += u32::from(matches!(answer, Answer::Failed { .. }));
            let asked = match answer {
                Answer::Taken => return Ok(()),
                Answer::Failed { .. } if failures == MAX_FAILURES => return Err(Loss::Failed),
                Answer::Later { retry_after, .. } | Answer::Failed { retry_after, .. } => retry_after,
                Answer::TooLarge => {
                    self.max_bytes.fetch_min((request.profile_bytes / 2).max(LEAST_PROFILE_BYTES), Relaxed);
                    return Err(Loss::TooLarge);
                }
                Answer::Unauthorized(_) => return Err(Loss::Unauthorized),
                Answer::Refused(_) => return Err(Loss::Refused),
            };
            // The pause varies, so that the hosts of a fleet do not all come back at once.
            self.queue.pause(
                asked.unwrap_or_default().min(LONGEST_RETRY_AFTER),
                backoff.mul_f64(1.0 + fastrand::f64() / 2.0),
            );
            backoff = LONGEST_BACKOFF.min(2 * backoff);
        }
    }

    fn mention(&mut self, answer: &Answer) {
        let kind = std::mem::discriminant(answer);
        if std::mem::replace(&mut self.last, kind) == kind {
            return;
        }
        let store = &self.client.store;
        say(match answer {
            Answer::Taken => format!("note: {store} takes profiles again"),
            Answer::Later { why, .. } | Answer::Failed { why, .. } => {
                format!("note: cannot push to {store}, and will try again: {why}")
            }
            Answer::TooLarge => format!("note: {store} has refused a profile as too large, so later ones are smaller"),
            Answer::Unauthorized(why) => {
                format!("note: {store} drops profiles: {why}. Check --push-auth and --push-tenant")
            }
            Answer::Refused(why) => format!("note: {store} drops profiles: {why}"),
        });
    }
}
