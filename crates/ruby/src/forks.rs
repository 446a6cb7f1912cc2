//! Names for the frames of a fork that is sampled by its parent's description.
//!
//! Most of its code is its parent's too. That is read from the parent, so it has a name even if the fork has
//! exited, and is read once for all forks. Code that the fork made itself is read from the fork. Its siblings
//! may have other code that looks the same, so it is cached under a fingerprint that only this fork has.

use super::code::Code;
use super::resolve::RubyVm;
use beamsight_process::{LiveProcess, Memory};
use beamsight_runtime::RawSample;
use beamsight_unwinder::ruby::{Frame, flag};
use std::cell::LazyCell;

impl RubyVm {
    /// See [`beamsight_runtime::Symbolize::read_fork`].
    pub(super) fn read_fork(
        &mut self,
        raw: &RawSample,
        parent: &dyn Memory,
        open: &dyn Fn() -> Option<LiveProcess>,
    ) -> RawSample {
        let (mut raw, child) = (raw.clone(), LazyCell::new(open));
        let fork = raw.header.fork;
        // Whichever thread forked is the main one now.
        let is_main = raw.header.has(flag::THREAD) && u64::from(raw.header.thread) == fork.pid;
        raw.header.flags = raw.header.flags & !flag::MAIN_THREAD | if is_main { flag::MAIN_THREAD } else { 0 };

        let salt = (fork.id() ^ fork.id() >> 32) as u32;
        for words in raw.vm.as_chunks_mut().0 {
            let shared = Frame::unpack(*words);
            let private = Frame { fingerprint: shared.fingerprint ^ salt, ..shared };
            let key = |frame: Frame| Frame { pc: 0, ..frame }.key();
            let read = |memory: &dyn Memory| Code::read_proved(self.vm.heap(memory), &self.layout, shared, fork.id());
            let (frame, new) = if self.code.contains_key(&key(private)) {
                (private, None)
            } else if self.code.contains_key(&key(shared)) || shared.iseq | shared.method == 0 {
                (shared, None)
            } else if let Some(code) = read(parent) {
                (shared, Some(code))
            } else {
                (private, child.as_ref().and_then(|child| read(child)))
            };
            self.code.extend(new.map(|code| (key(frame), code.into())));
            *words = frame.pack();
        }
        raw
    }
}
