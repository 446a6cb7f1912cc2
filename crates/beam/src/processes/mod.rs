//! A `Process`, and what hangs off it.
//!
//! - [`header`] is a copy of the `Process` itself.
//! - [`messages`] walks its queues. [`sizes`] and [`binaries`] count its memory, as `process_info` does.
//! - [`link_nodes`] lists its links and monitors, and [`dictionary`] its dictionary.
//!
//! `crate::resolve` puts these together with a process's stack.

pub(crate) mod binaries;
pub(crate) mod dictionary;
pub(crate) mod header;
pub(crate) mod link_nodes;
pub(crate) mod messages;
pub(crate) mod sizes;
