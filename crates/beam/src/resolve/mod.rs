//! From a raw record to the Erlang part of its stack.

mod callees;
mod functions;
mod identities;
mod lines;
mod module;
mod stack;

use super::attach::{Attached, Role};
use super::record::Record;
use beamsight_offsets::Field;
use beamsight_process::{CachedMemory, Memory};
use beamsight_profile::{BUSY_WAIT, FrameId, Kind, PORT, Process, RUNTIME, SCHEDULER, UNKNOWN};
use beamsight_runtime::RawSample;
use beamsight_runtime::{Context, VmStack};
use beamsight_unwinder::Stop;
use beamsight_unwinder::beam::Config;
use beamsight_unwinder::beam::record::{Pointer, flag, role};
use beamsight_unwinder::record::Header;
use functions::Functions;
use identities::Identities;
use stack::StackWalk;
use std::collections::{HashMap, HashSet};

/// One Erlang VM, with what has been read of its code.
pub struct BeamVm {
    pub vm: Attached,
    functions: Functions,
    identities: Identities,
    /// For each dirty scheduler: the pid and reductions of the last process that it collected, and its stack.
    collected: HashMap<u32, ([u64; 2], VmStack)>,
    /// The starts of C functions that a waiting scheduler has been seen to call `sched_yield` from.
    spinners: HashSet<u64>,
    /// For C functions, by their start: whether they call `erts_schedule`.
    calls_schedule: HashMap<u64, bool>,
    /// What [`Self::code_version`] was when a trace last looked.
    pub(crate) traced_version: Option<[u64; 3]>,
}

impl BeamVm {
    pub fn new(vm: Attached) -> Self {
        let (functions, identities, collected, spinners, calls_schedule) = Default::default();
        Self { vm, functions, identities, collected, spinners, calls_schedule, traced_version: None }
    }

    pub(crate) fn describe(&self, vm: &mut Config) {
        self.vm.describe(vm);
        vm.structures.initial_call_key = self.identities.initial_call_key;
        vm.structures.label_key = self.identities.label_key;
        vm.structures.has_bitstrings = (self.vm.banner.release >= 27).into();
    }

    /// Says whether the description has changed.
    pub(crate) fn find_keys(&mut self, memory: &dyn Memory) -> bool {
        self.identities.find_keys(memory, &self.vm)
    }

    pub(crate) fn process(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process {
        self.identities.process(raw, memory, &self.vm, &mut self.functions)
    }

    /// Takes a record apart, and completes it.
    pub(crate) fn record<'a>(&self, raw: &'a RawSample, context: &Context) -> Record<'a> {
        let mut record = self.placed(raw, context);
        if raw.header.has(flag::PROCESS) {
            record.restore_root(self.vm.validated.normal_exit);
        }
        record
    }

    /// Places the pointers that the kernel could not. It cannot read a module's header
    /// or digest while their page is not mapped, which running the code does not change, and reading from here does.
    fn placed<'a>(&self, raw: &'a RawSample, context: &Context) -> Record<'a> {
        let (mut record, memory, vm) = (Record::new(raw), context.memory, &self.vm);
        let is_stray = |pointer: &Pointer| {
            pointer.module == 0
                && context.mappings.is_jit_code(pointer.address)
                && vm.own_code.fragment(pointer.address).is_none()
                && vm.own_code.stub(pointer.address).is_none()
        };
        if !raw.header.has(flag::PROCESS) || !record.pointers().any(|pointer| is_stray(pointer)) {
            return record;
        }
        let cached = &CachedMemory::new(memory);
        for pointer in record.pointers().filter(|pointer| is_stray(pointer)) {
            if let Some((instance, _)) = module::Instance::at(cached, vm, pointer.address) {
                (pointer.module, pointer.fingerprint) = (instance.start, instance.fingerprint);
            }
        }
        // Only if nothing has been purged since is that the code which was there.
        if module::epoch(memory, vm) == Some(raw.header.vm.beam().epoch) { record } else { Record::new(raw) }
    }

    /// The stack of a process that no thread has, root first.
    pub(crate) fn parked(&mut self, raw: &Record, context: &mut Context) -> Vec<FrameId> {
        self.walk(raw, context).parked().frames.into_iter().rev().collect()
    }

    pub(crate) fn tidy(&mut self, memory: &dyn Memory) {
        self.functions.tidy(memory, &self.vm);
    }

    pub(crate) fn forget_frames(&mut self) {
        self.collected.clear();
        self.identities.forget();
        self.functions.forget_frames();
    }

    pub(crate) fn resolve(&mut self, raw: &Record, context: &mut Context) -> VmStack {
        let header = &raw.header;
        if header.has(flag::PROCESS) && !header.has(flag::SCHEDULER | flag::DIRTY_SCHEDULER) {
            // A probe found it as it was scheduled out.
            return self.walk(raw, context).parked();
        }
        let native_stop = Stop::from_code(header.native_stop);
        let dirty = header.has(flag::DIRTY_SCHEDULER);
        let site = self.vm.own_code.fragment(raw.roles[role::JIT_PC].address);
        let mut scheduling = site
            .filter(|fragment| fragment.role == Role::Scheduler)
            .map(|fragment| format!("global::{}", fragment.name));
        let in_loop = scheduling.is_some();
        // Without the native stack, only a whole walk through the C frames shows where they return to.
        let lost_loop = !dirty && !header.has(flag::REACHED_JIT);
        let schedule = self.vm.schedule_function;
        let in_schedule = raw.native.iter().position(|&address| {
            context.native.function(address).is_some_and(|function| Some(function.start) == schedule)
        });
        let dirty_loop = if dirty { self.dirty_loop(raw, context) } else { None };

        let root = if header.native_stop == Stop::NoUserRegisters.code() {
            UNKNOWN
        } else if !header.has(flag::SCHEDULER | flag::DIRTY_SCHEDULER) {
            RUNTIME
        } else if dirty
            && dirty_loop.is_none()
            && native_stop.is_none()
            && self.calls_schedule.values().any(|&calls| calls)
        {
            // Another thread, whose stack shares a mapping with a dirty scheduler's.
            RUNTIME
        } else if header.has(flag::COLLECTING) && (in_loop || dirty) {
            // A collection that was put off until the process was scheduled in is still its own.
            let own = in_schedule.or(dirty_loop.map(|index| index + 1)).unwrap_or(raw.native.len());
            let thread = self.walk(raw, context).suspended(own);
            return if dirty { self.through_collection(header, thread) } else { thread };
        } else if header.has(flag::SIGNALS) && header.has(flag::PROCESS) && (in_loop || lost_loop) {
            // It is called by `erts_schedule`, but the work is for this process alone.
            return self.walk(raw, context).suspended(in_schedule.unwrap_or(raw.native.len()));
        } else if in_loop || in_schedule.is_some() || dirty_loop == Some(0) {
            SCHEDULER
        } else if header.has(flag::PROCESS) && dirty {
            return self.walk(raw, context).suspended(dirty_loop.map_or(raw.native.len(), |index| index + 1));
        } else if header.has(flag::PROCESS) && (header.has(flag::REACHED_JIT) || native_stop.is_some()) {
            return self.walk(raw, context).running();
        } else if header.vm_stop != 0 || self.vm.validated.layout.get(Field::SchedulerProcess).is_none() {
            UNKNOWN
        } else {
            SCHEDULER
        };
        let root = match root {
            SCHEDULER if header.has(flag::PORT) => PORT,
            SCHEDULER if header.has(flag::WAITING_AWAKE) && self.is_spinning(raw, in_schedule, context) => BUSY_WAIT,
            other => other,
        };

        let fragment = scheduling.take().map(|name| context.frames.named(Kind::Fragment, &name));
        let frames = fragment.into_iter().chain([context.frames.named(Kind::Marker, root)]).collect();
        VmStack { frames, native_frames: raw.native.len(), stop: Stop::from_code(header.vm_stop), in_process: false }
    }

    /// A large heap is collected on a dirty scheduler, and its stack is out of reach while it is resized
    /// at the end. The process has not run since an earlier sample with the same reductions, whose stack holds.
    fn through_collection(&mut self, header: &Header, thread: VmStack) -> VmStack {
        let moment = [header.vm.beam().identity.id, header.vm.beam().reductions];
        match self.collected.get(&header.thread) {
            Some((before, whole)) if *before == moment && thread.stop == Some(Stop::StackMoving) => {
                return VmStack { native_frames: thread.native_frames, ..whole.clone() };
            }
            _ if thread.stop.is_none() && header.vm.beam().reductions != 0 => {
                self.collected.insert(header.thread, (moment, thread.clone()));
            }
            _ => {}
        }
        thread
    }

    /// A scheduler that waits awake also serves timers and polls, in functions of their own. It spins in
    /// the one that `erts_schedule` calls, or that calls `sched_yield`.
    fn is_spinning(&mut self, raw: &Record, in_schedule: Option<usize>, context: &Context) -> bool {
        let start = |index: usize| Some(context.native.function(*raw.native.get(index)?)?.start);
        let symbol = raw.native.first().and_then(|&leaf| context.native.symbol(leaf));
        if symbol.is_some_and(|name| name.ends_with("sched_yield")) {
            self.spinners.extend(start(1));
            return true;
        }
        in_schedule == Some(1) || start(0).is_some_and(|leaf| self.spinners.contains(&leaf))
    }

    fn walk<'a, 'b>(&'a mut self, raw: &'a Record<'a>, context: &'a mut Context<'b>) -> StackWalk<'a, 'b> {
        StackWalk::new(&self.vm, &mut self.functions, raw, context)
    }

    /// Which native frame is `erts_dirty_process_main`: the outermost that calls `erts_schedule`.
    fn dirty_loop(&mut self, raw: &Record, context: &Context) -> Option<usize> {
        let schedule = self.vm.schedule_function?;
        // It is just above the few frames that start a thread.
        let mut outermost = raw.native.iter().enumerate().rev().take(6);
        let found = outermost.find(|&(_, &address)| {
            context.native.function(address).is_some_and(|function| {
                let calls = || self.vm.own_code.flavour.callees(context.memory, function.clone()).contains(&schedule);
                *self.calls_schedule.entry(function.start).or_insert_with(calls)
            })
        });
        found.map(|(index, _)| index)
    }

    /// The frame of whatever function now holds `address`, with the line that a call there has.
    pub fn frame_at(&mut self, address: u64, context: &mut Context) -> Option<FrameId> {
        let memory = context.memory;
        let (instance, _) = module::Instance::at(memory, &self.vm, address)?;
        let pointer = Pointer { address, slot: 0, module: instance.start, fingerprint: instance.fingerprint };
        let epoch = module::epoch(memory, &self.vm)?;
        self.functions.frame(memory, &self.vm, pointer, functions::Position::Call(address), epoch, context.frames)
    }
}
