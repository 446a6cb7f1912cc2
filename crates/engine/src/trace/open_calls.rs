//! Calls whose end no probe sees: they raise, their process is killed, or they outlast the trace.
//!
//! During a timeout incident those are the very calls that matter. The kernel keeps each call that has begun and not
//! returned. This looks at them every few milliseconds, and asks the target's stack whether each is still under way.
//! The last time that it was gives a lower bound on its duration.

use super::Unfinished;
use crate::attached::{AttachedVm, BlockedStack};
use crate::sampler::Sampler;
use beamsight_native::Libraries;
use beamsight_process::clock::now_ns;
use beamsight_profile::{FrameId, Frames, Kind, Origin};
use beamsight_runtime::CallState;
use beamsight_runtime::ProbeTarget;
use beamsight_runtime::Walker;
use beamsight_unwinder::probe::{Pending, action};
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// The key of a [`Pending`] call: a pid and a depth of its stack, or in C a thread and its stack pointer.
type Key = [u64; 2];

/// What the tracer knows about the probes around one call.
pub(super) struct Cover {
    pub function: Arc<str>,
    /// Whether its probes have been in, without a break, since it began.
    pub is_traced: bool,
    /// Whether a probe would have seen it return.
    pub sees_return: bool,
    /// Whether no call of another function could have put the same return address in its place unseen.
    pub owns_return_address: bool,
    /// Whether it may end by a tail call to itself or another traced function, which takes its place in the kernel.
    pub makes_tail_calls: bool,
}

impl Cover {
    pub fn unproved(function: Arc<str>, is_traced: bool) -> Self {
        Self { function, is_traced, sees_return: false, owns_return_address: false, makes_tail_calls: true }
    }
}

/// A call that took at least the threshold, and was not seen to return.
pub(super) struct Report {
    pub function: u64,
    pub began_ns: u64,
    pub at_least_ns: u64,
    pub how: Unfinished,
    /// Where it last was, root first. Empty if it was on a CPU at each look.
    pub stack: Vec<FrameId>,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Open,
    /// It is reported at the next sweep, unless the record of its return comes before that.
    Ended(Unfinished),
    /// It stays known only so that its entry in the kernel is not taken for a new call.
    Settled,
}

struct Call {
    pending: Pending,
    progress: Progress,
    seen_open_ns: u64,
    /// Those of its process when it was last seen parked.
    reductions: Option<u64>,
    place: Option<(Vec<FrameId>, Origin)>,
    /// See [`ProbeTarget::parts`]. They are found when they are first needed.
    parts: Option<Vec<Range<u64>>>,
}

/// What a sweep works with.
pub(super) struct Sweep<'a> {
    pub vms: &'a mut [AttachedVm],
    pub sampler: &'a mut Sampler,
    pub libraries: &'a Libraries,
    pub frames: &'a mut Frames,
    pub cover: &'a dyn Fn(&Pending) -> Option<Cover>,
    pub least_ns: u64,
}

/// What is made for a VM at most once in a sweep, and only if it is needed.
#[derive(Default)]
struct Scratch {
    walker: Option<Walker>,
    blocked: Option<(u64, Vec<BlockedStack>)>,
}

#[derive(Default)]
pub(super) struct OpenCalls {
    /// By the time at which each began, and its function.
    calls: HashMap<[u64; 2], (Key, Call)>,
}

impl OpenCalls {
    /// The kernel has reported the return of a call.
    pub fn returned(&mut self, began_ns: u64, function: u64) {
        self.calls.remove(&[began_ns, function]);
    }

    /// The records that were waiting must have been taken in since the last sweep.
    pub fn sweep(&mut self, mut sweep: Sweep) -> Vec<Report> {
        let ended = |(_, call): &mut (Key, Call)| match call.progress {
            Progress::Ended(how) => call.settle(how, sweep.least_ns),
            _ => None,
        };
        let reports = Vec::from_iter(self.calls.values_mut().filter_map(ended));

        let in_kernel: HashMap<Key, Pending> = sweep.sampler.pending_calls().collect();
        let is_call = |(_, pending): &(&Key, &Pending)| matches!(pending.action, action::CALL | action::ENTER);
        for (&key, &pending) in in_kernel.iter().filter(is_call) {
            let call =
                Call { pending, progress: Progress::Open, seen_open_ns: 0, reductions: None, place: None, parts: None };
            self.calls.entry([pending.began_ns, pending.function]).or_insert((key, call));
        }
        let is_in_kernel = |key: &Key, call: &Call| in_kernel.get(key) == Some(&call.pending);
        self.calls.retain(|_, (key, call)| call.progress != Progress::Settled || is_in_kernel(key, call));

        // `longjmp` leaves entries behind, so a C function on a thread's stack proves only its newest call there.
        let mut newest = HashMap::<[u64; 2], u64>::default();
        for pending in in_kernel.values().filter(|pending| pending.action == action::ENTER) {
            let began_ns = newest.entry([pending.thread, pending.function]).or_default();
            *began_ns = pending.began_ns.max(*began_ns);
        }
        let mut scratch = HashMap::<u64, Scratch>::default();
        for (key, call) in self.calls.values_mut().filter(|(_, call)| call.progress == Progress::Open) {
            let (pending, scratch) = (call.pending, scratch.entry(call.pending.serial).or_default());
            let vm = sweep.vms.iter().position(|vm| vm.serial == pending.serial);
            call.progress = match vm.zip((sweep.cover)(&pending)) {
                None => Progress::Ended(Unfinished::Unseen),
                Some((_, cover)) if cover.is_traced && !is_in_kernel(key, call) => {
                    // A new call at the same depth shows that this one was unwound, unless this one made it last.
                    let was_unwound = in_kernel.contains_key(key) && !cover.makes_tail_calls;
                    Progress::Ended(unfinished(was_unwound && cover.sees_return, sweep.sampler))
                }
                Some((vm, cover)) if pending.action == action::CALL => call.look(*key, vm, &cover, &mut sweep, scratch),
                Some((_, cover)) if !cover.is_traced => Progress::Ended(Unfinished::Unseen),
                Some((vm, cover)) => {
                    if newest.get(&[pending.thread, pending.function]) == Some(&pending.began_ns) {
                        call.look_in_c(*key, vm, &cover, &mut sweep, scratch)
                    } else {
                        Progress::Open
                    }
                }
            };
        }
        reports
    }

    /// When the trace has ended, and all of its records have been taken in. Calls that were seen open at
    /// `open_since_ns` or later are reported as still open.
    pub fn finish(&mut self, least_ns: u64, open_since_ns: u64) -> Vec<Report> {
        let settle = |(_, mut call): (Key, Call)| match call.progress {
            Progress::Open if call.seen_open_ns >= open_since_ns => call.settle(Unfinished::Open, least_ns),
            Progress::Open => call.settle(Unfinished::Unseen, least_ns),
            Progress::Ended(how) => call.settle(how, least_ns),
            Progress::Settled => None,
        };
        std::mem::take(&mut self.calls).into_values().filter_map(settle).collect()
    }
}

/// A call whose record was lost did return.
fn unfinished(was_unwound: bool, sampler: &Sampler) -> Unfinished {
    if was_unwound && sampler.lost() == 0 { Unfinished::Aborted } else { Unfinished::Unseen }
}

impl Call {
    fn settle(&mut self, how: Unfinished, least_ns: u64) -> Option<Report> {
        self.progress = Progress::Settled;
        let Pending { function, began_ns, .. } = self.pending;
        let at_least_ns = self.seen_open_ns.checked_sub(began_ns).filter(|&time| time >= least_ns)?;
        let (stack, origin) = self.place.take()?;
        Some(Report { function, began_ns, at_least_ns, how, stack, origin })
    }

    /// Whether the kernel still has this very call. If not, what was just seen on the stack may be a later one.
    fn is_current(&self, key: Key, sweep: &Sweep) -> bool {
        sweep.sampler.pending_call(key) == Some(self.pending)
            && sweep.sampler.window_since_ns().is_some_and(|since_ns| since_ns <= self.pending.began_ns)
    }

    fn look(&mut self, key: Key, vm: usize, cover: &Cover, sweep: &mut Sweep, scratch: &mut Scratch) -> Progress {
        let (now_ns, pending) = (now_ns(), self.pending);
        let state_now = |vm: &AttachedVm| vm.symbolizer.vm.call_state(key, &pending, &vm.target);
        let state = state_now(&sweep.vms[vm]);
        let (reductions, is_parked) = match state {
            // A process that has not run is still in the call, whether or not the probes have been in meanwhile.
            CallState::Open { reductions, is_parked: true } if self.reductions == Some(reductions) => {
                self.seen_open_ns = now_ns;
                return Progress::Open;
            }
            _ if !cover.is_traced => return Progress::Ended(Unfinished::Unseen),
            CallState::Open { reductions, is_parked } => (reductions, is_parked),
            CallState::Unknown => return Progress::Open,
            CallState::Over | CallState::ProcessGone => {
                let was_unwound = cover.sees_return && self.is_current(key, sweep);
                if state == CallState::ProcessGone {
                    sweep.sampler.forget_pending_call(key);
                }
                return Progress::Ended(unfinished(was_unwound, sweep.sampler));
            }
        };

        let mut place = None;
        if is_parked || self.place.is_none() {
            let vm = &mut sweep.vms[vm];
            let walker = scratch.walker.get_or_insert_with(|| Walker::new(vm.walk_config()));
            let raw = vm.symbolizer.vm.walk_saved(walker, &vm.target, pending.process);
            let (stack, mut origin) = vm.resolve(&raw, &mut Default::default(), sweep.frames);
            origin.thread = pending.thread as u32;
            // The saved stack of a running process is stale, and its heap may be freed while its label is read.
            place = match state_now(vm) {
                again if is_parked && again == state => Some((stack.frames, origin)),
                CallState::Open { .. } => Some((Vec::new(), origin.without_label())),
                _ => return Progress::Open,
            };
        }
        let has_function =
            |(stack, _): &(Vec<FrameId>, _)| stack.iter().any(|&it| sweep.frames.get(it).name == cover.function);
        if (cover.owns_return_address || place.as_ref().is_some_and(has_function)) && self.is_current(key, sweep) {
            let has_stack = place.as_ref().is_some_and(|(stack, _)| !stack.is_empty());
            (self.seen_open_ns, self.reductions) = (now_ns, has_stack.then_some(reductions));
            self.place = if has_stack { place } else { self.place.take().or(place) };
        }
        Progress::Open
    }

    /// Only the stack of a thread that is blocked can be read, and that takes those of all threads.
    fn look_in_c(&mut self, key: Key, vm: usize, cover: &Cover, sweep: &mut Sweep, scratch: &mut Scratch) -> Progress {
        if now_ns() - self.pending.began_ns < sweep.least_ns {
            return Progress::Open;
        }
        let (index, vm, [_, entry_sp]) = (vm, &mut sweep.vms[vm], key);
        let (read_ns, blocked) =
            scratch.blocked.get_or_insert_with(|| (now_ns(), vm.blocked_stacks(sweep.libraries, sweep.frames)));
        // Its thread is known by its stack, since ids differ between PID namespaces.
        let region = |address| vm.symbolizer.mappings.find(address).map(|region| region.start);
        let Some(thread) = blocked.iter().find(|it| region(it.sp).is_some() && region(it.sp) == region(entry_sp))
        else {
            return Progress::Open;
        };
        let is_function = |&frame: &FrameId| {
            let frame = sweep.frames.get(frame);
            frame.kind == Kind::Native && frame.name == cover.function
        };
        if thread.sp > entry_sp && self.is_current(key, sweep) {
            return Progress::Ended(Unfinished::Unseen);
        }
        // After a tail call it has no frame. The code that it jumped to then has its return address.
        let vm = &sweep.vms[index];
        let mut has_jumped = || {
            let code = ProbeTarget::of(&vm.target, &vm.symbolizer.native, &vm.symbolizer.mappings);
            let parts = self.parts.get_or_insert_with(|| code.parts(&cover.function));
            let callee = thread.native.iter().take_while(|&&site| site + 1 != self.pending.return_address).last();
            callee.is_some_and(|address| parts.iter().any(|part| part.contains(address)))
        };
        if (thread.stack.frames.iter().any(is_function) || has_jumped()) && self.is_current(key, sweep) {
            (self.seen_open_ns, self.place) = (*read_ns, Some((thread.stack.frames.clone(), thread.origin.clone())));
        }
        Progress::Open
    }
}
