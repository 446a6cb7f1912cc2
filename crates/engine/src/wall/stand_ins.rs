//! Samples that stand in for chains whose running callee has no proved stack.
//!
//! A tick measures exactly how long a chain waits on a callee that is running. The timer has that callee's stack for only
//! some of those ticks: for others the call was over by the beat, or the tick came late. Such a tick's weight goes to a
//! recent sample that was proved, and whose root has the same name and whose stack is the same up to the callee. So every
//! stack in the profile was really seen, and the callee's stacks share all of the time in their true proportions.

use super::WallSample;
use beamsight_profile::FrameId;
use foldhash::HashMap;
use std::collections::VecDeque;

/// How many samples are kept of each kind of chain, and for how long they may stand in.
const KEPT: usize = 8;
const MAX_AGE_NS: u64 = 5_000_000_000;
/// All is forgotten when there are this many kinds.
const MAX_KINDS: usize = 1024;

/// By the title of a chain's root, and the chain's frames up to its last callee. The next to stand in is first.
#[derive(Default)]
pub(super) struct StandIns(HashMap<(Box<str>, Vec<FrameId>), VecDeque<WallSample>>);

fn key(sample: &WallSample, callers: usize) -> (Box<str>, Vec<FrameId>) {
    (sample.origin.process.as_ref().map_or("", |it| it.title()).into(), sample.stack.frames[..callers].into())
}

impl StandIns {
    /// Keeps a proved sample, whose first `callers` frames are not the callee's.
    pub fn add(&mut self, sample: &WallSample, callers: usize) {
        if self.0.len() >= MAX_KINDS {
            self.0.clear();
        }
        let kept = self.0.entry(key(sample, callers)).or_default();
        kept.truncate(KEPT - 1);
        kept.push_front(sample.clone());
    }

    /// Gives `unproved` the stack of a proved sample, if there is one.
    pub fn replace(&mut self, unproved: WallSample, callers: usize) -> WallSample {
        let Some(kept) = self.0.get_mut(&key(&unproved, callers)) else { return unproved };
        kept.retain(|sample| sample.time_ns + MAX_AGE_NS > unproved.time_ns);
        let Some(proved) = kept.pop_front() else { return unproved };
        kept.push_back(proved.clone());
        WallSample { stack: proved.stack, ..unproved }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_profile::{Origin, Process};
    use beamsight_runtime::Stack;

    fn sample(name: &str, frames: [u32; 2], seconds: u64) -> WallSample {
        let origin =
            Origin { process: Some(Process { name: Some(name.into()), ..Process::default() }), ..Origin::default() };
        let stack = Stack { frames: frames.map(FrameId).into(), stop: None, in_process: true };
        WallSample { stack, origin, time_ns: seconds * 1_000_000_000, weight: seconds }
    }

    #[test]
    fn only_recent_samples_of_the_same_caller_and_call_stand_in_and_they_take_turns() {
        let mut stand_ins = StandIns::default();
        [7, 8].into_iter().for_each(|callee| stand_ins.add(&sample("web", [1, callee], 1), 1));
        let mut replace = |name, caller, seconds| {
            let sample = stand_ins.replace(sample(name, [caller, 0], seconds), 1);
            (sample.stack.frames[1].0, sample.weight)
        };
        assert_eq!([replace("web", 1, 2), replace("web", 1, 3), replace("web", 1, 4)], [(8, 2), (7, 3), (8, 4)]);
        assert_eq!([replace("cron", 1, 2), replace("web", 2, 2), replace("web", 1, 9)], [(0, 2), (0, 2), (0, 9)]);
    }
}
