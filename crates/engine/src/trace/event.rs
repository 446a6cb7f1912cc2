//! One thing that a probe saw.

use super::Message;
use beamsight_profile::{FrameId, Kind, Origin, Profile, Sample, UNFINISHED};
use beamsight_unwinder::Stop;
use serde::Serialize;
use std::sync::Arc;

pub struct Event {
    /// From the start of the trace. What has a duration began then.
    pub time_ns: u64,
    pub origin: Origin,
    /// Root first.
    pub stack: Vec<FrameId>,
    /// What was called: a function, a system call or an allocator.
    pub function: Option<Arc<str>>,
    /// The kind of frame that it has.
    pub function_kind: Kind,
    /// Bytes, nanoseconds or 1.
    pub value: u64,
    pub message: Option<Message>,
    /// For a call that was not seen to return. Its value is then a lower bound, and its stack is where it last was.
    pub unfinished: Option<Unfinished>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unfinished {
    /// It raised an exception, or its process was killed.
    Aborted,
    /// It was still under way when the trace ended.
    Open,
    /// It ended or went on where no probe was watching.
    Unseen,
}

impl Event {
    /// In a profile the function that was called is the leaf, also of a call that is unfinished.
    pub fn add_to(&self, profile: &mut Profile, stop: Option<Stop>) {
        let mut stack = &self.stack[..];
        let marked;
        if let Some(function) = self.function.as_ref().filter(|_| self.unfinished.is_some()) {
            let callers = stack.iter().rposition(|&frame| profile.frames.get(frame).name == *function);
            // One that has made a tail call is no longer on the stack, and nothing says which frames are its callers.
            let leaf = callers.map_or_else(|| profile.frames.named(self.function_kind, function), |index| stack[index]);
            marked =
                [&[profile.frames.named(Kind::Marker, UNFINISHED)], &stack[..callers.unwrap_or(0)], &[leaf]].concat();
            stack = &marked;
        }
        let (place, full) = profile.place(stack, self.origin.clone());
        profile.add(Sample { place, time_ns: self.time_ns, count: 1, weight: self.value }, full.or(stop));
    }
}
