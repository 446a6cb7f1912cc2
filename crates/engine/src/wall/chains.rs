//! Follows a process's call to its callee, and that one's call to the next, and proves that the chain is of one moment.
//!
//! The processes are read one after another. Each caller is then looked at again. If it is still in the same call, it was
//! in that call while the processes after it were read. A chain is shown only as far as that holds.

use super::pace::Tick;
use crate::attached::AttachedVm;
use crate::sweep::ProcessReader;
use beamsight_process::clock::now_ns;
use beamsight_profile::{FrameId, Frames, Origin};
use beamsight_runtime::{Activity, Peer, Reading, Vitals};
use foldhash::HashMap;
use std::cell::{Cell, OnceCell};
use std::rc::Rc;

/// A chain is followed through at most this many processes.
const MAX_LENGTH: usize = 128;

/// A reading of a process, which is valid until the process's vitals change.
pub(super) struct Seen {
    pub slot: u64,
    pub address: u64,
    pub reading: Reading,
    /// When the reading was complete.
    since_ns: u64,
    /// How many ticks have found it on a scheduler whose thread was not on a CPU.
    pub ticks_off_cpu: Cell<u32>,
    // What `stacks` works out once.
    pub origin: OnceCell<Origin>,
    pub marker: OnceCell<FrameId>,
    pub blocked_stack: OnceCell<Option<Vec<FrameId>>>,
}

impl Seen {
    pub fn new(slot: u64, address: u64, reading: Reading) -> Self {
        let (ticks_off_cpu, origin, marker, blocked_stack) = Default::default();
        Self { slot, address, reading, since_ns: now_ns(), ticks_off_cpu, origin, marker, blocked_stack }
    }

    /// Whether reading the process again would give no more, while its vitals stay the same.
    pub fn is_whole(&self) -> bool {
        self.reading.stack.is_some() || self.reading.vitals.activity == Activity::Running
    }

    fn id(&self) -> u64 {
        self.reading.vitals.id
    }
}

/// Why a chain ends where it does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    /// The last process is in no call to a process of this VM.
    Whole,
    /// The last process is in the chain twice.
    Deadlock,
    /// The call to the last process was over before the check, so that process's stack may be of a later moment.
    Changed,
    TooLong,
}

/// One process at one moment, with its callees.
pub(super) struct Chain {
    /// Each is in a call to the next.
    pub links: Vec<Rc<Seen>>,
    pub end: End,
    pub weight_ns: u64,
    pub time_ns: u64,
    /// All of its calls were under way from `since_ns` to `until_ns`.
    pub since_ns: u64,
    pub until_ns: u64,
    /// Its last process had a scheduler, and did not move, from before a beat until after it.
    pub stood_still: bool,
}

impl Chain {
    pub fn last(&self) -> &Rc<Seen> {
        self.links.last().expect("a chain has its root")
    }

    /// Whether the stack of its last process has to come from the timer.
    pub fn needs_beat(&self) -> bool {
        self.end == End::Whole && matches!(self.last().reading.vitals.activity, Activity::Running | Activity::OnThread)
    }

    fn callers(&self) -> &[Rc<Seen>] {
        &self.links[..self.links.len() - 1]
    }

    /// Extends the time for which each of `chains` is known to have held, where it still does.
    pub fn check_again(
        chains: Vec<&mut Self>,
        tick: &Tick,
        reader: &mut ProcessReader,
        vm: &mut AttachedVm,
        frames: &mut Frames,
    ) {
        let checked_ns = now_ns();
        let unchanged = unchanged(chains.iter().flat_map(|chain| &chain.links), reader, vm, frames);
        for chain in chains {
            if chain.callers().iter().all(|caller| unchanged[&Rc::as_ptr(caller)]) {
                chain.until_ns = checked_ns;
                let spans_beat = chain.last().since_ns < tick.beat.start && tick.beat.end < checked_ns;
                chain.stood_still = spans_beat && unchanged[&Rc::as_ptr(chain.last())];
            }
        }
    }
}

/// For each of `processes`: whether it has not run since it was seen, or is at least in the same call.
fn unchanged<'a>(
    processes: impl Iterator<Item = &'a Rc<Seen>>,
    reader: &mut ProcessReader,
    vm: &mut AttachedVm,
    frames: &mut Frames,
) -> HashMap<*const Seen, bool> {
    let mut distinct = Vec::from_iter(processes);
    distinct.sort_unstable_by_key(|seen| Rc::as_ptr(seen));
    distinct.dedup_by_key(|seen| Rc::as_ptr(seen));
    let all_vitals = reader.table.vitals(&vm.target, &Vec::from_iter(distinct.iter().map(|seen| seen.address)));
    let check = |(seen, vitals): (&Rc<Seen>, Option<_>)| {
        let Reading { vitals: before, call, .. } = &seen.reading;
        // A caller wakes for each message that it is sent, and goes back to the same wait.
        let mut is_in_same_call =
            || reader.read(vm, &[seen.address], None, frames).pop().flatten().is_some_and(|it| it.call == *call);
        let may_wait_again = |now: Vitals| call.is_some() && now.site == before.site;
        (Rc::as_ptr(seen), vitals.is_some_and(|now| now == *before || may_wait_again(now) && is_in_same_call()))
    };
    distinct.into_iter().zip(all_vitals).map(check).collect()
}

/// Follows the calls of one batch of processes.
pub(super) struct Follower<'a> {
    reader: &'a mut ProcessReader,
    vm: &'a mut AttachedVm,
    frames: &'a mut Frames,
    /// The last reading of the process in a slot, if there is one from an earlier batch.
    earlier: &'a dyn Fn(u64) -> Option<Rc<Seen>>,
    /// By id: each callee so far, and when it was looked at. `None` if it has exited.
    callees: HashMap<u64, Option<(Rc<Seen>, u64)>>,
}

impl<'a> Follower<'a> {
    pub fn new(
        reader: &'a mut ProcessReader,
        vm: &'a mut AttachedVm,
        frames: &'a mut Frames,
        earlier: &'a dyn Fn(u64) -> Option<Rc<Seen>>,
    ) -> Self {
        Self { reader, vm, frames, earlier, callees: HashMap::default() }
    }

    /// A chain for each of `roots`, which were looked at `time_ns`.
    pub fn follow_all(&mut self, roots: Vec<Rc<Seen>>, time_ns: u64, weight_ns: u64) -> Vec<Chain> {
        let mut chains = Vec::from_iter(roots.into_iter().map(|root| self.follow(root, time_ns, weight_ns)));
        let until_ns = now_ns();
        let unchanged = unchanged(chains.iter().flat_map(Chain::callers), self.reader, self.vm, self.frames);
        for chain in &mut chains {
            chain.until_ns = until_ns;
            if let Some(changed) = chain.callers().iter().position(|caller| !unchanged[&Rc::as_ptr(caller)]) {
                chain.links.truncate(changed + 2);
                chain.end = End::Changed;
            }
        }
        chains
    }

    fn follow(&mut self, root: Rc<Seen>, time_ns: u64, weight_ns: u64) -> Chain {
        let mut chain = Chain {
            links: vec![root],
            end: End::Whole,
            weight_ns,
            time_ns,
            since_ns: 0,
            until_ns: 0,
            stood_still: false,
        };
        while let Some(&Peer::Process { id, slot }) = chain.last().reading.call.as_ref().map(|call| &call.callee) {
            if let Some(again) = chain.links.iter().find(|link| link.id() == id) {
                chain.links.push(again.clone());
                chain.end = End::Deadlock;
                break;
            }
            chain.since_ns = chain.since_ns.max(chain.last().since_ns);
            let Some(callee) = self.callee(id, slot, chain.since_ns) else { break };
            chain.links.push(callee);
            if chain.links.len() == MAX_LENGTH {
                chain.end = End::TooLong;
                break;
            }
        }
        chain
    }

    /// The process with this `id`, as it was at some moment after `since_ns`.
    fn callee(&mut self, id: u64, slot: u64, since_ns: u64) -> Option<Rc<Seen>> {
        let earlier = match self.callees.get(&id) {
            Some(None) => return None,
            Some(Some((seen, looked_ns))) if *looked_ns >= since_ns => return Some(seen.clone()),
            Some(Some((seen, _))) => Some(seen.clone()),
            None => (self.earlier)(slot).filter(|seen| seen.id() == id),
        };
        let looked_ns = now_ns();
        let seen = match earlier {
            Some(seen) if self.is_current(&seen) => Some(seen),
            Some(seen) => {
                let reading = self.reader.read(self.vm, &[seen.address], None, self.frames).pop().flatten();
                reading.filter(|it| it.vitals.id == id).map(|reading| Seen::new(slot, seen.address, reading).into())
            }
            None => {
                let found = self.reader.read_by_id(self.vm, id, slot, self.frames);
                found.map(|(address, reading)| Seen::new(slot, address, reading).into())
            }
        };
        self.callees.insert(id, seen.clone().map(|seen| (seen, looked_ns)));
        seen
    }

    fn is_current(&self, seen: &Seen) -> bool {
        seen.is_whole() && self.reader.table.vitals(&self.vm.target, &[seen.address])[0] == Some(seen.reading.vitals)
    }

    pub fn into_callees(self) -> Vec<Rc<Seen>> {
        self.callees.into_values().flatten().map(|(seen, _)| seen).collect()
    }
}
