//! Turns the addresses in a record into the named frames of an Erlang stack.
//!
//! A record goes through these steps:
//!
//! 1. [`BeamVm::complete_record`] unpacks it, and fills in what the eBPF program could not read.
//! 2. [`threads`] decides what the thread was doing: working for a process, or for the VM itself.
//! 3. For a process, [`stack`] decides which of the record's pointers are frames.
//! 4. [`functions`] names each frame, from a copy of its [`module`] and that module's [`lines`].
//!
//! [`identities`] tells which process it was. [`callees`] goes the other way, from a name to addresses, for
//! `trace calls`. [`readings`] takes processes that are not running through the same steps, and [`calls`] proves whom
//! they wait on. [`registries`] has the names that the VM does not keep, and [`applications`] whose each
//! module is.

mod applications;
mod callees;
mod calls;
mod functions;
mod identities;
mod lines;
mod loops;
mod mailbox_scans;
mod module;
mod readings;
mod registries;
mod stack;
mod threads;

use crate::attach::Attached;
use crate::record::Record;
use applications::Applications;
use beamsight_process::{CachedMemory, Memory};
use beamsight_profile::{FrameId, Process};
use beamsight_runtime::{Context, RawSample};
use beamsight_unwinder::beam::record::{Pointer, flag};
use beamsight_unwinder::beam::{Config, Key};
use callees::CodeVersion;
use functions::{Functions, Position};
use identities::Identities;
use module::{Instance, current_epoch};
use readings::Readings;
use stack::StackWalk;
use threads::Threads;

/// One Erlang VM that has been attached to, with all that has since been read of its code and its processes.
pub struct BeamVm {
    /// What attaching found. It stays true for as long as the VM lives.
    pub vm: Attached,
    functions: Functions,
    identities: Identities,
    threads: Threads,
    readings: Readings,
    applications: Applications,
    /// The state of the VM's code when a trace last asked whether it had changed.
    traced_version: Option<CodeVersion>,
}

impl BeamVm {
    /// Starts with empty caches.
    pub fn new(vm: Attached) -> Self {
        Self {
            vm,
            functions: Functions::default(),
            identities: Identities::default(),
            threads: Threads::default(),
            readings: Readings::default(),
            applications: Applications::default(),
            traced_version: None,
        }
    }

    /// Fills in what the eBPF program must know about this VM.
    pub(crate) fn describe(&self, vm: &mut Config) {
        self.vm.describe(vm);
        vm.structures.initial_call_key = self.identities.initial_call_key;
        vm.structures.label_key = self.identities.label_key;
        vm.structures.has_bitstrings = self.vm.binary_form().has_bitstrings.into();
    }

    /// Looks for the atoms `$initial_call` and `$process_label`, which a VM may create at any time. Returns whether it
    /// found one, in which case [`Self::describe`] has more to tell.
    pub(crate) fn find_keys(&mut self, memory: &dyn Memory) -> bool {
        self.identities.find_keys(memory, &self.vm)
    }

    /// The key under which `proc_lib` keeps a process's initial call.
    pub(crate) fn initial_call_key(&self) -> Key {
        self.identities.initial_call_key
    }

    /// The pid, name, label and initial call of the process that `raw` is a sample of.
    pub(crate) fn process(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process {
        self.identities.process(raw, memory, &self.vm, &mut self.functions)
    }

    /// Unpacks the record of a sample, and fills in what the eBPF program could not read.
    pub(crate) fn complete_record<'a>(&self, raw: &'a RawSample, context: &Context) -> Record<'a> {
        if !raw.header.has(flag::PROCESS) {
            return Record::new(raw);
        }
        let mut record = self.with_missing_modules(raw, context);
        record.restore_root(self.vm.validated.normal_exit);
        record
    }

    /// Unpacks a record, and finds the module of each pointer into JIT code that the eBPF program left without one.
    ///
    /// The eBPF program cannot read a module's header or MD5 while their page is not mapped in. Running the module's
    /// code does not map that page, but a read from user space does.
    fn with_missing_modules<'a>(&self, raw: &'a RawSample, context: &Context) -> Record<'a> {
        let vm = &self.vm;
        let lacks_module = |pointer: &Pointer| {
            pointer.module == 0
                && pointer.address != 0
                && !vm.global_code.contains(pointer.address)
                && context.mappings.is_jit_code(pointer.address)
        };
        let mut record = Record::new(raw);
        if !record.pointers().any(|pointer| lacks_module(pointer)) {
            return record;
        }
        let cached = &CachedMemory::new(context.memory);
        for pointer in record.pointers().filter(|pointer| lacks_module(pointer)) {
            if let Some(instance) = Instance::at(cached, vm, pointer.address) {
                pointer.module = instance.start;
                pointer.fingerprint = instance.fingerprint;
            }
        }
        // These are the modules that are loaded now. They are the sample's only if nothing has been purged since.
        let is_same_epoch = current_epoch(context.memory, vm) == Some(raw.header.vm.beam().epoch);
        if is_same_epoch { record } else { Record::new(raw) }
    }

    /// The stack of a process that no thread is running, root first.
    pub(crate) fn parked_stack(&mut self, record: &Record, context: &mut Context) -> Vec<FrameId> {
        self.walk(record, context).parked().frames.into_iter().rev().collect()
    }

    pub(crate) fn forget_purged_modules(&mut self, memory: &dyn Memory) {
        self.functions.forget_purged_modules(memory, &self.vm);
    }

    /// Drops everything that holds a [`FrameId`], because the table that those refer to is being replaced.
    pub(crate) fn forget_frames(&mut self) {
        self.threads.forget_frames();
        self.readings.forget_frames();
        self.identities.forget();
        self.functions.forget_frames();
    }

    fn walk<'a, 'b>(&'a mut self, record: &'a Record<'a>, context: &'a mut Context<'b>) -> StackWalk<'a, 'b> {
        StackWalk::new(&self.vm, &mut self.functions, record, context)
    }

    /// The frame of whatever function now holds `address`, with the line that a call at that address has.
    pub fn frame_at(&mut self, address: u64, context: &mut Context) -> Option<FrameId> {
        let memory = context.memory;
        let instance = Instance::at(memory, &self.vm, address)?;
        let pointer = Pointer { address, slot: 0, module: instance.start, fingerprint: instance.fingerprint };
        let epoch = current_epoch(memory, &self.vm)?;
        self.functions.frame(memory, &self.vm, pointer, Position::Call(address), epoch, context.frames)
    }
}
