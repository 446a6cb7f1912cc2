//! One thing that a probe saw.

use super::Message;
use crate::profile::{FrameId, Origin};
use std::sync::Arc;

pub(crate) struct Event {
    /// From the start of the trace. What has a duration began then.
    pub time_ns: u64,
    pub origin: Origin,
    /// Root first.
    pub stack: Vec<FrameId>,
    /// What was called: a function, a system call or an allocator.
    pub function: Option<Arc<str>>,
    /// Bytes, nanoseconds or 1.
    pub value: u64,
    pub message: Option<Message>,
}
