//! Calls whose end no probe sees: they raise, their process is killed, or they outlast the trace.
//!
//! During a timeout incident those are the very calls that matter. The kernel keeps a map of the calls that have begun
//! and not returned. Every few milliseconds a *sweep* lists that map, and checks on the target's stack whether each
//! call is still under way. The last time that a call was seen there gives a lower bound on its duration.

use super::Unfinished;
use crate::attached::{AttachedVm, BlockedStack};
use crate::sampler::Sampler;
use beamsight_process::clock::now_ns;
use beamsight_profile::{FrameId, Frames, Kind, Origin};
use beamsight_runtime::{CallState, Walker};
use beamsight_unwinder::probe::{Pending, action};
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// The key of a [`Pending`] call in the kernel's map. For a function of the VM's language it is the process's pid and
/// the depth of its stack. For a C function it is the thread and its stack pointer.
type Key = [u64; 2];

/// What the probes that are set can show about one pending call. It limits what a sweep may conclude.
pub(super) struct CallProbes {
    pub function: Arc<str>,
    /// Whether the function's probes have been set, without a break, since the call began.
    pub is_traced: bool,
    /// Whether a probe would have seen the call return. If so, a call that is gone with no record was unwound.
    pub sees_return: bool,
    /// Whether finding the call's return address on the stack shows that this very call is still open. It does not if a
    /// call of another function could have put the same address there unseen.
    pub owns_return_address: bool,
    /// Whether the call may end by a tail call to its own or another traced function. The new call then replaces it in
    /// the kernel's map.
    pub makes_tail_calls: bool,
}

impl CallProbes {
    /// For a call that belongs to no current turn of breakpoints. It assumes the worst of everything but `is_traced`.
    pub fn outside_turn(function: Arc<str>, is_traced: bool) -> Self {
        Self { function, is_traced, sees_return: false, owns_return_address: false, makes_tail_calls: true }
    }
}

/// A call that took at least the threshold, and was not seen to return.
pub(super) struct UnfinishedCall {
    /// The function's number, which is its index in the tracer's totals.
    pub function: u64,
    pub began_ns: u64,
    pub at_least_ns: u64,
    pub how: Unfinished,
    /// Where the call was last seen, root first. Empty if its process was on a CPU at every sweep.
    pub stack: Vec<FrameId>,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Open,
    /// The call is over. The next sweep reports it, unless the record of its return arrives before that.
    Ended(Unfinished),
    /// The call has been dealt with. It is remembered only so that its entry in the kernel's map is not taken for a new
    /// call.
    Settled,
}

/// A call that a sweep has found in the kernel's map.
struct Call {
    key: Key,
    pending: Pending,
    progress: Progress,
    /// When a sweep last confirmed that the call was under way. 0 if none has.
    seen_open_ns: u64,
    /// The reduction count of the call's process when its stack was last read, if the process was parked then.
    reductions: Option<u64>,
    /// The stack on which the call was last seen, and whose stack that is.
    place: Option<(Vec<FrameId>, Origin)>,
    /// For a C function, its [parts](beamsight_runtime::ProbeTarget::parts). They are found when they are first needed.
    parts: Option<Vec<Range<u64>>>,
}

/// What one sweep borrows from the recorder and the tracer.
pub(super) struct SweepContext<'a> {
    pub vms: &'a mut [AttachedVm],
    pub sampler: &'a mut Sampler,
    pub frames: &'a mut Frames,
    /// `None` for a call whose VM no longer has probes.
    pub probes_of: &'a dyn Fn(&Pending) -> Option<CallProbes>,
    /// The threshold. A shorter call is not reported.
    pub least_ns: u64,
}

/// What is costly to make for a VM. A sweep makes each part at most once, and only if it is needed.
#[derive(Default)]
struct VmCache {
    walker: Option<Walker>,
    blocked: Option<BlockedThreads>,
}

struct BlockedThreads {
    /// When reading the stacks began.
    read_ns: u64,
    stacks: Vec<BlockedStack>,
}

/// Identifies a call both in the kernel's map and in the record of its return.
#[derive(PartialEq, Eq, Hash)]
struct CallId {
    began_ns: u64,
    function: u64,
}

/// The calls that sweeps have found, from one sweep to the next.
#[derive(Default)]
pub(super) struct OpenCalls {
    calls: HashMap<CallId, Call>,
}

impl OpenCalls {
    /// Forgets a call whose return the kernel has reported.
    pub fn returned(&mut self, began_ns: u64, function: u64) {
        self.calls.remove(&CallId { began_ns, function });
    }

    /// Returns the calls that the last sweep found ended, and checks all others.
    ///
    /// The kernel's buffer must have been drained since the last sweep. A call that only seemed to end unseen, because
    /// the record of its return was still on its way, has then been forgotten.
    pub fn sweep(&mut self, mut sweep: SweepContext) -> Vec<UnfinishedCall> {
        let ended = |call: &mut Call| match call.progress {
            Progress::Ended(how) => call.settle(how, sweep.least_ns),
            _ => None,
        };
        let reports = Vec::from_iter(self.calls.values_mut().filter_map(ended));

        let in_kernel: HashMap<Key, Pending> = sweep.sampler.pending_calls().collect();
        for (&key, &pending) in &in_kernel {
            if matches!(pending.action, action::CALL | action::ENTER) {
                let id = CallId { began_ns: pending.began_ns, function: pending.function };
                self.calls.entry(id).or_insert(Call::new(key, pending));
            }
        }
        let is_in_kernel = |call: &Call| in_kernel.get(&call.key) == Some(&call.pending);
        self.calls.retain(|_, call| call.progress != Progress::Settled || is_in_kernel(call));

        let newest_in_c = newest_calls_in_c(&in_kernel);
        let mut caches_by_serial = HashMap::<u64, VmCache>::default();
        for call in self.calls.values_mut().filter(|call| call.progress == Progress::Open) {
            let pending = call.pending;
            let cache = caches_by_serial.entry(pending.serial).or_default();
            let vm = sweep.vms.iter().position(|vm| vm.serial == pending.serial);
            call.progress = match vm.zip((sweep.probes_of)(&pending)) {
                None => Progress::Ended(Unfinished::Unseen),
                Some((_, probes)) if probes.is_traced && !is_in_kernel(call) => {
                    // A new call at the same depth shows that this call was unwound, unless it is this one's tail call.
                    let was_unwound = in_kernel.contains_key(&call.key) && !probes.makes_tail_calls;
                    Progress::Ended(unfinished(was_unwound && probes.sees_return, sweep.sampler))
                }
                Some((vm, probes)) if pending.action == action::CALL => call.check(vm, &probes, &mut sweep, cache),
                Some((_, probes)) if !probes.is_traced => Progress::Ended(Unfinished::Unseen),
                Some((vm, probes)) => {
                    if newest_in_c.get(&(pending.thread, pending.function)) == Some(&pending.began_ns) {
                        call.check_in_c(vm, &probes, &mut sweep, cache)
                    } else {
                        Progress::Open
                    }
                }
            };
        }
        reports
    }

    /// Returns all calls that have not been reported, once the probes are out and their records have been drained.
    /// A call that was seen under way at `open_since_ns` or later is reported as still open.
    pub fn finish(&mut self, least_ns: u64, open_since_ns: u64) -> Vec<UnfinishedCall> {
        let settle = |mut call: Call| match call.progress {
            Progress::Open if call.seen_open_ns >= open_since_ns => call.settle(Unfinished::Open, least_ns),
            Progress::Open => call.settle(Unfinished::Unseen, least_ns),
            Progress::Ended(how) => call.settle(how, least_ns),
            Progress::Settled => None,
        };
        std::mem::take(&mut self.calls).into_values().filter_map(settle).collect()
    }
}

/// For each pair of a thread and a C function, when the newest pending call began.
///
/// `longjmp` leaves entries behind in the kernel's map. So finding a function on a thread's stack shows only that the
/// newest of its calls there is still under way.
fn newest_calls_in_c(in_kernel: &HashMap<Key, Pending>) -> HashMap<(u64, u64), u64> {
    let mut newest = HashMap::default();
    for pending in in_kernel.values().filter(|pending| pending.action == action::ENTER) {
        let began_ns = newest.entry((pending.thread, pending.function)).or_default();
        *began_ns = pending.began_ns.max(*began_ns);
    }
    newest
}

/// How to report a call that ended with no record. Once any record has been lost, a call that seems to have been
/// unwound may have returned after all.
fn unfinished(was_unwound: bool, sampler: &Sampler) -> Unfinished {
    if was_unwound && sampler.lost() == 0 { Unfinished::Aborted } else { Unfinished::Unseen }
}

impl Call {
    fn new(key: Key, pending: Pending) -> Self {
        Self { key, pending, progress: Progress::Open, seen_open_ns: 0, reductions: None, place: None, parts: None }
    }

    /// Stops following the call. Returns its report, if it was seen to last for at least `least_ns`.
    fn settle(&mut self, how: Unfinished, least_ns: u64) -> Option<UnfinishedCall> {
        self.progress = Progress::Settled;
        let Pending { function, began_ns, .. } = self.pending;
        let at_least_ns = self.seen_open_ns.checked_sub(began_ns).filter(|&time| time >= least_ns)?;
        let (stack, origin) = self.place.take()?;
        Some(UnfinishedCall { function, began_ns, at_least_ns, how, stack, origin })
    }

    /// Whether the kernel's map still has this very call, and the probes have been set ever since it began. If not,
    /// what was just seen on the stack may be a later call.
    fn is_current(&self, sweep: &SweepContext) -> bool {
        sweep.sampler.pending_call(self.key) == Some(self.pending)
            && sweep.sampler.window_since_ns().is_some_and(|since_ns| since_ns <= self.pending.began_ns)
    }

    /// Checks a call of a function of the VM's language. `vm` is an index in [`SweepContext::vms`].
    fn check(&mut self, vm: usize, probes: &CallProbes, sweep: &mut SweepContext, cache: &mut VmCache) -> Progress {
        let now_ns = now_ns();
        let Self { key, pending, .. } = *self;
        let state_now = |vm: &AttachedVm| vm.symbolizer.vm.call_state(key, &pending, &vm.target);
        let state = state_now(&sweep.vms[vm]);
        let (reductions, is_parked) = match state {
            // A process that has not run is still in the call, whether or not the probes have been in meanwhile.
            CallState::Open { reductions, is_parked: true } if self.reductions == Some(reductions) => {
                self.seen_open_ns = now_ns;
                return Progress::Open;
            }
            _ if !probes.is_traced => return Progress::Ended(Unfinished::Unseen),
            CallState::Open { reductions, is_parked } => (reductions, is_parked),
            CallState::Unknown => return Progress::Open,
            CallState::Over | CallState::ProcessGone => {
                let was_unwound = probes.sees_return && self.is_current(sweep);
                if state == CallState::ProcessGone {
                    sweep.sampler.forget_pending_call(key);
                }
                return Progress::Ended(unfinished(was_unwound, sweep.sampler));
            }
        };

        let mut place = None;
        if is_parked || self.place.is_none() {
            let vm = &mut sweep.vms[vm];
            let walker = cache.walker.get_or_insert_with(|| Walker::new(vm.walk_config()));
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
            |(stack, _): &(Vec<FrameId>, _)| stack.iter().any(|&it| sweep.frames.get(it).name == probes.function);
        if (probes.owns_return_address || place.as_ref().is_some_and(has_function)) && self.is_current(sweep) {
            let has_stack = place.as_ref().is_some_and(|(stack, _)| !stack.is_empty());
            self.seen_open_ns = now_ns;
            self.reductions = has_stack.then_some(reductions);
            self.place = if has_stack { place } else { self.place.take().or(place) };
        }
        Progress::Open
    }

    /// Checks a call of a C function. That is possible only while its thread is blocked, and it takes the stacks of all
    /// blocked threads, so calls that are still below the threshold are skipped.
    fn check_in_c(
        &mut self,
        index: usize,
        probes: &CallProbes,
        sweep: &mut SweepContext,
        cache: &mut VmCache,
    ) -> Progress {
        if now_ns() - self.pending.began_ns < sweep.least_ns {
            return Progress::Open;
        }
        let vm = &mut sweep.vms[index];
        let [_, entry_sp] = self.key;
        let blocked = cache
            .blocked
            .get_or_insert_with(|| BlockedThreads { read_ns: now_ns(), stacks: vm.blocked_stacks(sweep.frames) });
        // The call's thread is found by the mapping that holds its stack, since ids differ between PID namespaces.
        let region = |address| vm.symbolizer.mappings.find(address).map(|region| region.start);
        let is_calls_thread =
            |thread: &&BlockedStack| region(thread.sp).is_some() && region(thread.sp) == region(entry_sp);
        let Some(thread) = blocked.stacks.iter().find(is_calls_thread) else { return Progress::Open };
        let is_function = |&frame: &FrameId| {
            let frame = sweep.frames.get(frame);
            frame.kind == Kind::Native && frame.name == probes.function
        };
        // Stacks grow down, so a stack pointer above the one at the function's entry means that its frame is gone.
        if thread.sp > entry_sp && self.is_current(sweep) {
            return Progress::Ended(Unfinished::Unseen);
        }
        // After a tail call the function has no frame of its own. The code that it jumped to has its return address.
        let vm = &sweep.vms[index];
        let mut has_jumped = || {
            let parts = self.parts.get_or_insert_with(|| vm.probe_target().parts(&probes.function));
            let callee = thread.native.iter().take_while(|&&site| site + 1 != self.pending.return_address).last();
            callee.is_some_and(|address| parts.iter().any(|part| part.contains(address)))
        };
        // A frame with the function's name may also be a copy that was inlined elsewhere, which no probe saw begin.
        let is_physical =
            |&address: &u64| vm.symbolizer.native.function_name(address).is_some_and(|name| *name == *probes.function);
        let has_frame = thread.stack.frames.iter().any(is_function) && thread.native.iter().any(is_physical);
        if (has_frame || has_jumped()) && self.is_current(sweep) {
            self.seen_open_ns = blocked.read_ns;
            self.place = Some((thread.stack.frames.clone(), thread.origin.clone()));
        }
        Progress::Open
    }
}
