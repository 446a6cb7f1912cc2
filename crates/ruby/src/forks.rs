//! Reads the code in samples of a young fork. Until a fork is attached to, the kernel walks it with its parent's
//! [`Config`](beamsight_unwinder::ruby::Config), and the parent's [`RubyVm`] names its frames.
//!
//! A fork shares most of its code with its parent. That code is read from the parent, so it has a name even if the fork
//! has exited, and is read once for all forks. Code that the fork made itself is read from the fork. A sibling may have
//! other code with the same addresses and fingerprint, so such code is cached under a fingerprint that is salted with
//! the fork's id.

use crate::code::Code;
use crate::resolve::{RubyVm, code_key, is_unreadable};
use beamsight_process::{LiveProcess, Memory};
use beamsight_runtime::RawSample;
use beamsight_unwinder::ruby::{Frame, flag};
use std::cell::LazyCell;

impl RubyVm {
    /// Caches the code of each frame, and returns a copy of the sample whose frames are keys of that cache.
    /// See [`beamsight_runtime::Symbolize::read_fork`].
    pub(crate) fn cache_fork_code(
        &mut self,
        raw: &RawSample,
        parent: &dyn Memory,
        open: &dyn Fn() -> Option<LiveProcess>,
    ) -> RawSample {
        let mut raw = raw.clone();
        let fork = raw.header.fork;
        let child = LazyCell::new(open);

        // The walk compared the thread with the parent's main thread. In a fork, the thread that forked is the main
        // one.
        raw.header.flags &= !flag::MAIN_THREAD;
        if raw.header.has(flag::THREAD) && u64::from(raw.header.thread) == fork.pid {
            raw.header.flags |= flag::MAIN_THREAD;
        }

        let salt = (fork.id() ^ fork.id() >> 32) as u32;
        for words in raw.vm.as_chunks_mut().0 {
            let shared = Frame::unpack(*words);
            let private = Frame { fingerprint: shared.fingerprint ^ salt, ..shared };
            let read = |memory: &dyn Memory| {
                Code::read_validated(self.vm.heap(memory), &self.fingerprint_layout, shared, fork.id())
            };
            let (frame, new_code) = if self.code.contains_key(&code_key(private)) {
                (private, None)
            } else if self.code.contains_key(&code_key(shared)) || is_unreadable(shared) {
                (shared, None)
            } else if let Some(code) = read(parent) {
                (shared, Some(code))
            } else {
                (private, child.as_ref().and_then(|child| read(child)))
            };
            if let Some(code) = new_code {
                self.code.insert(code_key(frame), code.into());
            }
            *words = frame.pack();
        }
        raw
    }
}
