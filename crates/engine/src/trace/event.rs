//! One thing that a probe saw, such as a call, a message or a collection.

use super::Message;
use beamsight_profile::{FrameId, Frames, Kind, Origin, Profile, Sample, UNFINISHED};
use beamsight_unwinder::Stop;
use serde::Serialize;
use std::sync::Arc;

/// One line of a trace's output.
pub struct Event {
    /// The time from the start of the trace. For an event that has a duration, this is when it began.
    pub time_ns: u64,
    pub origin: Origin,
    /// Root first.
    pub stack: Vec<FrameId>,
    /// What was called: a function, a system call or an allocator.
    pub function: Option<Arc<str>>,
    /// The kind of frame that `function` has.
    pub function_kind: Kind,
    /// Bytes, nanoseconds or 1, as the probe's [measure](beamsight_runtime::Probe::measure) says.
    pub value: u64,
    /// Set in `trace sends`.
    pub message: Option<Message>,
    /// Set for a call that was not seen to return. `value` is then a lower bound, and `stack` is where the call last
    /// was.
    pub unfinished: Option<Unfinished>,
}

/// Why a call was not seen to return.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unfinished {
    /// The call raised an exception, or its process was killed.
    Aborted,
    /// The call was still under way when the trace ended.
    Open,
    /// The call ended, or went on, where no probe was watching.
    Unseen,
}

impl Event {
    /// Adds the event to `profile` as one sample. `stop` is why the walk of its stack ended early, if it did.
    pub(crate) fn add_to(&self, profile: &mut Profile, stop: Option<Stop>) {
        let unfinished_stack = self.unfinished_stack(&mut profile.frames);
        let stack = unfinished_stack.as_ref().unwrap_or(&self.stack);
        let (place, full) = profile.place(stack, self.origin.clone());
        profile.add(Sample { place, time_ns: self.time_ns, count: 1, weight: self.value }, full.or(stop));
    }

    /// The stack that an unfinished call has in a profile: a marker, the callers, and the traced function. That
    /// function is the leaf, as it is for a call that returned. `None` for any other event.
    fn unfinished_stack(&self, frames: &mut Frames) -> Option<Vec<FrameId>> {
        let function = self.function.as_ref().filter(|_| self.unfinished.is_some())?;
        let (callers, leaf) = match self.stack.iter().rposition(|&frame| frames.get(frame).name == *function) {
            Some(index) => (&self.stack[..index], self.stack[index]),
            // The function has left the stack by a tail call, and nothing says which frames are its callers.
            None => (&[][..], frames.named(self.function_kind, function)),
        };
        Some([&[frames.named(Kind::Marker, UNFINISHED)], callers, &[leaf]].concat())
    }
}
