//! Decides what a sampled thread was doing, and so which kind of stack its sample gets.
//!
//! Work for an Erlang process gets that process's stack. Any other work gets a marker as its root, such as
//! `[scheduler]`. The VM may be stripped, so the decision rests on the record's flags and on the addresses of a few C
//! functions, and not on the names of the VM's functions.

use super::BeamVm;
use crate::attach::{Fragment, FragmentKind};
use crate::record::Record;
use beamsight_offsets::Field;
use beamsight_profile::{BUSY_WAIT, Kind, PORT, RUNTIME, SCHEDULER, UNKNOWN};
use beamsight_runtime::{Context, VmStack};
use beamsight_unwinder::Stop;
use beamsight_unwinder::beam::record::{flag, role};
use beamsight_unwinder::record::Header;
use foldhash::{HashMap, HashSet};

/// A dirty scheduler's loop is among this many of its outermost C frames. The few outside it only start the thread.
const FRAMES_SEARCHED_FOR_DIRTY_LOOP: usize = 6;

/// What earlier samples have shown of the VM's threads and of its C code.
#[derive(Default)]
pub(super) struct Threads {
    /// By the thread id of a dirty scheduler: the last collection on it that gave a whole stack.
    last_collections: HashMap<u32, Collection>,
    /// The starts of the C functions from which a waiting scheduler has been seen to call `sched_yield`.
    spinning_functions: HashSet<u64>,
    /// By the start of a C function: whether it calls `erts_schedule`.
    calls_schedule: HashMap<u64, bool>,
}

impl Threads {
    pub fn forget_frames(&mut self) {
        self.last_collections.clear();
    }
}

/// A garbage collection, and the stack of the process that it collected.
struct Collection {
    pid: u64,
    reductions: u64,
    stack: VmStack,
}

/// What a thread was doing.
enum Activity {
    /// Running a process's JIT code, or C that this code called.
    RunningProcess,
    /// Running C for a process whose state is saved. `native_frames` from the leaf are work for that process.
    ServingProcess {
        native_frames: usize,
    },
    /// As `ServingProcess`, where the work is a garbage collection on a dirty scheduler.
    DirtyCollection {
        native_frames: usize,
    },
    /// A scheduler's own work, which includes running ports and waiting.
    Scheduling,
    /// Anything, on a thread that is no scheduler.
    OtherThread,
    Unknown,
}

impl BeamVm {
    /// The VM's part of a sample's stack.
    pub(crate) fn stack(&mut self, record: &Record, context: &mut Context) -> VmStack {
        let header = &record.header;
        if header.has(flag::PROCESS) && !header.has(flag::SCHEDULER | flag::DIRTY_SCHEDULER) {
            // Only a probe makes such a record, of a process that is being scheduled out.
            return self.walk(record, context).parked();
        }
        let fragment = self.vm.global_code.fragment(record.roles[role::JIT_PC].address);
        let loop_fragment =
            fragment.filter(|fragment| fragment.kind == FragmentKind::Scheduler).map(Fragment::frame_name);
        let schedule = self.vm.schedule_function.filter(|_| !record.native.is_empty());
        let schedule = schedule.and_then(|start| context.native.function(start).filter(|code| code.start == start));
        let schedule_frame = schedule.and_then(|code| record.native.iter().position(|address| code.contains(address)));

        let root = match self.activity(record, context, loop_fragment.is_some(), schedule_frame) {
            Activity::RunningProcess => return self.walk(record, context).running(),
            Activity::ServingProcess { native_frames } => return self.walk(record, context).suspended(native_frames),
            Activity::DirtyCollection { native_frames } => {
                let stack = self.walk(record, context).suspended(native_frames);
                return self.reuse_stack_of_collection(header, stack);
            }
            Activity::Scheduling if header.has(flag::PORT) => PORT,
            Activity::Scheduling
                if header.has(flag::WAITING_AWAKE) && self.is_spinning(record, schedule_frame, context) =>
            {
                BUSY_WAIT
            }
            Activity::Scheduling => SCHEDULER,
            Activity::OtherThread => RUNTIME,
            Activity::Unknown => UNKNOWN,
        };

        let mut frames = Vec::new();
        if let Some(name) = loop_fragment {
            frames.push(context.frames.named(Kind::Fragment, &name));
        }
        frames.push(context.frames.named(Kind::Marker, root));
        VmStack { frames, native_frames: record.native.len(), stop: Stop::from_code(header.vm_stop), in_process: false }
    }

    /// `is_in_loop` says whether the thread's JIT code is the loop of a normal scheduler. `schedule_frame` is the index
    /// of `erts_schedule` among the record's C frames.
    fn activity(
        &mut self,
        record: &Record,
        context: &Context,
        is_in_loop: bool,
        schedule_frame: Option<usize>,
    ) -> Activity {
        let header = &record.header;
        let is_dirty = header.has(flag::DIRTY_SCHEDULER);
        let has_process = header.has(flag::PROCESS);
        let are_native_frames_whole = Stop::from_code(header.native_stop).is_none();
        let dirty_loop_frame = if is_dirty { self.dirty_loop_frame(record, context) } else { None };
        let all_frames = record.native.len();
        let frames_to_dirty_loop = dirty_loop_frame.map_or(all_frames, |index| index + 1);

        if header.native_stop == Stop::NoUserRegisters.code() {
            return Activity::Unknown;
        }
        if !header.has(flag::SCHEDULER | flag::DIRTY_SCHEDULER) {
            return Activity::OtherThread;
        }
        // The eBPF program tells a scheduler by its C stack, and another thread's stack may share a mapping with a
        // dirty scheduler's. Such a thread lacks the dirty loop, which means something only once the loop has been
        // seen.
        let has_seen_dirty_loop = || self.threads.calls_schedule.values().any(|&calls| calls);
        if is_dirty && dirty_loop_frame.is_none() && are_native_frames_whole && has_seen_dirty_loop() {
            return Activity::OtherThread;
        }

        // A collection that was put off until the process was scheduled in is still that process's work.
        if header.has(flag::COLLECTING) && (is_in_loop || is_dirty) {
            let native_frames = schedule_frame.unwrap_or(frames_to_dirty_loop);
            return if is_dirty {
                Activity::DirtyCollection { native_frames }
            } else {
                Activity::ServingProcess { native_frames }
            };
        }
        // Without the native stack, only a whole walk through the C frames shows that they return to the loop.
        let may_be_in_loop = is_in_loop || (!is_dirty && !header.has(flag::REACHED_JIT));
        // Signals are handled under `erts_schedule`, but the work is for this process alone.
        if header.has(flag::SIGNALS) && has_process && may_be_in_loop {
            return Activity::ServingProcess { native_frames: schedule_frame.unwrap_or(all_frames) };
        }

        if is_in_loop || schedule_frame.is_some() || dirty_loop_frame == Some(0) {
            Activity::Scheduling
        } else if has_process && is_dirty {
            Activity::ServingProcess { native_frames: frames_to_dirty_loop }
        } else if has_process && (header.has(flag::REACHED_JIT) || !are_native_frames_whole) {
            Activity::RunningProcess
        } else if header.vm_stop != 0 || self.vm.validated.layout.get(Field::SchedulerProcess).is_none() {
            // The scheduler may have had a process that could not be read.
            Activity::Unknown
        } else {
            Activity::Scheduling
        }
    }

    /// Returns `stack`, or if that is truncated, the whole stack of an earlier sample in the same collection.
    ///
    /// A large heap is collected on a dirty scheduler, and its stack cannot be read while the heap is resized at the
    /// end. If the process's reductions are those of an earlier sample, it has not run since, so its stack is the same.
    fn reuse_stack_of_collection(&mut self, header: &Header, stack: VmStack) -> VmStack {
        let pid = header.vm.beam().identity.id;
        let reductions = header.vm.beam().reductions;
        if stack.stop == Some(Stop::StackMoving)
            && let Some(earlier) = self.threads.last_collections.get(&header.thread)
            && earlier.pid == pid
            && earlier.reductions == reductions
        {
            return VmStack { native_frames: stack.native_frames, ..earlier.stack.clone() };
        }
        if stack.stop.is_none() && reductions != 0 {
            self.threads.last_collections.insert(header.thread, Collection { pid, reductions, stack: stack.clone() });
        }
        stack
    }

    /// Whether a scheduler that has no work, and is not yet asleep, is busy-waiting.
    ///
    /// Such a scheduler also serves timers and polls, but does that in functions of their own. It spins in the function
    /// that `erts_schedule` calls directly, or in one that calls `sched_yield`.
    fn is_spinning(&mut self, record: &Record, schedule_frame: Option<usize>, context: &Context) -> bool {
        let function_of_frame = |index: usize| Some(context.native.function(*record.native.get(index)?)?.start);
        let leaf_symbol = record.native.first().and_then(|&leaf| context.native.symbol(leaf));
        if leaf_symbol.is_some_and(|name| name.ends_with("sched_yield")) {
            if let Some(caller) = function_of_frame(1) {
                self.threads.spinning_functions.insert(caller);
            }
            return true;
        }
        schedule_frame == Some(1)
            || function_of_frame(0).is_some_and(|leaf| self.threads.spinning_functions.contains(&leaf))
    }

    /// The index among the record's C frames of `erts_dirty_process_main`, the loop of a dirty scheduler. It is
    /// recognised as the outermost function that calls `erts_schedule`.
    fn dirty_loop_frame(&mut self, record: &Record, context: &Context) -> Option<usize> {
        let schedule = self.vm.schedule_function?;
        let flavour = self.vm.global_code.flavour;
        for (index, &address) in record.native.iter().enumerate().rev().take(FRAMES_SEARCHED_FOR_DIRTY_LOOP) {
            let Some(function) = context.native.function(address) else { continue };
            let calls_schedule = || flavour.callees(context.memory, function.clone()).contains(&schedule);
            if *self.threads.calls_schedule.entry(function.start).or_insert_with(calls_schedule) {
                return Some(index);
            }
        }
        None
    }
}
