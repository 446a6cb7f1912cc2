//! Deliberate defects, which show that the checks can fail.
//!
//! The profiler has no switch for them. Each runtime is wrapped in one that tampers with what passes through the
//! traits: the configuration on its way to the walk, or a sample on its way to be named.

// A method that was left to its default would be a defect too.
#![deny(clippy::missing_trait_methods)]

use crate::checks::Fault;
use beamsight_engine::registry::Registry;
use beamsight_native::NativeCode;
use beamsight_offsets::TableError;
use beamsight_process::{BlockedThread, LiveProcess, Mappings, Memory, ReadBudget, Result, Target};
use beamsight_profile::{FrameId, Process};
use beamsight_runtime::accounting::Accounting;
use beamsight_runtime::*;
use beamsight_unwinder::beam::record::{Pointer, flag, role};
use beamsight_unwinder::probe::Pending;
use beamsight_unwinder::{Stop, WalkConfig, WalkKind, ruby};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

/// While this is `Some`, each sample is added to it as the kernel sent it.
pub(crate) type SampleLog = Rc<RefCell<Option<Vec<RawSample>>>>;

/// The profiler's own runtimes, each with `fault`.
pub(crate) fn runtimes(fault: Option<Fault>, log: &SampleLog) -> Registry {
    let wrap =
        |runtime: &Rc<dyn Runtime>| Rc::new(FaultyRuntime { runtime: runtime.clone(), fault, log: log.clone() }) as _;
    Registry::new(beamsight::runtimes().runtimes().iter().map(wrap).collect())
}

struct FaultyRuntime {
    runtime: Rc<dyn Runtime>,
    fault: Option<Fault>,
    log: SampleLog,
}

impl Runtime for FaultyRuntime {
    fn attach(&self, target: &dyn Target) -> Result<Option<Box<dyn Vm>>> {
        let wrap = |vm| FaultyVm { vm, fault: self.fault, log: self.log.clone(), first_seen: HashMap::new() };
        Ok(self.runtime.attach(target)?.map(|vm| Box::new(wrap(vm)) as _))
    }

    fn info(&self) -> &'static RuntimeInfo {
        self.runtime.info()
    }

    fn built_in_tables(&self) -> Vec<String> {
        self.runtime.built_in_tables()
    }

    fn with_table(&self, json: &str) -> Result<Option<Rc<dyn Runtime>>, TableError> {
        self.runtime.with_table(json)
    }

    fn infer_table(&self, target: &dyn Target, hints: &InferenceHints) -> Result<Option<InferredTable>> {
        self.runtime.infer_table(target, hints)
    }

    fn is_function_name(&self, name: &str) -> bool {
        self.runtime.is_function_name(name)
    }
}

struct FaultyVm {
    vm: Box<dyn Vm>,
    fault: Option<Fault>,
    log: SampleLog,
    /// The fingerprint of the first code that was seen at each address.
    first_seen: HashMap<u64, u32>,
}

impl FaultyVm {
    fn tamper(&mut self, raw: &mut RawSample) {
        match (self.fault, self.vm.info().walk) {
            (Some(Fault::BrokenWalk), WalkKind::Beam) => keep_stale_slots(raw),
            (Some(Fault::BrokenWalk), WalkKind::Ruby) => trust_stale_pc(raw),
            (Some(Fault::StaleNames), WalkKind::Beam) => {
                let pointers = raw.header.vm.beam().pointers as usize;
                for words in raw.vm.as_chunks_mut().0.iter_mut().take(pointers) {
                    let pointer = Pointer::unpack(*words);
                    let fingerprint = *self.first_seen.entry(pointer.module).or_insert(pointer.fingerprint);
                    *words = Pointer { fingerprint, ..pointer }.pack();
                }
            }
            (Some(Fault::StaleNames), WalkKind::Ruby) => {
                for words in raw.vm.as_chunks_mut().0 {
                    let frame = ruby::Frame::unpack(*words);
                    let address = frame.iseq | frame.key().method;
                    let fingerprint = *self.first_seen.entry(address).or_insert(frame.fingerprint);
                    *words = ruby::Frame { fingerprint, ..frame }.pack();
                }
            }
            _ => {}
        }
    }
}

/// Passes a process that is running its own code off as parked there. Every code address from its stack pointer on is
/// then taken for a caller, with those that are only left over in the top frame.
fn keep_stale_slots(raw: &mut RawSample) {
    let pointers = raw.vm.as_chunks_mut().0;
    if raw.header.has(flag::PROCESS) && Pointer::unpack(pointers[role::JIT_PC]).module != 0 {
        pointers[role::SAVED_PC] = pointers[role::JIT_PC];
        raw.header.flags &= !flag::SCHEDULER;
    }
}

/// Passes compiled code off as the interpreter, so that it gets the line of whatever pc it last stored.
fn trust_stale_pc(raw: &mut RawSample) {
    if raw.header.native_stop == Stop::UnknownMapping.code() {
        raw.header.native_stop = 0;
        raw.native.pop();
    }
}

impl Describe for FaultyVm {
    fn configure(&self, config: &mut WalkConfig, native: &NativeCode, mappings: &Mappings) {
        self.vm.configure(config, native, mappings);
        if self.fault == Some(Fault::WrongOffset) {
            config.vm.beam.structures.process_hend += 8;
            config.vm.ruby.frame_environment += 8;
        }
    }

    fn info(&self) -> &'static RuntimeInfo {
        self.vm.info()
    }

    fn title(&self) -> String {
        self.vm.title()
    }

    fn node(&self, target: &dyn Target) -> Option<String> {
        self.vm.node(target)
    }

    fn full_node(&self, target: &dyn Target) -> Option<String> {
        self.vm.full_node(target)
    }

    fn details(&self, target: &dyn Target) -> VmDetails {
        self.vm.details(target)
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.vm.take_notices()
    }

    fn catch_up(&mut self, memory: &dyn Memory) -> bool {
        self.vm.catch_up(memory)
    }

    fn unloads(&self, memory: &dyn Memory) -> Option<u64> {
        self.vm.unloads(memory)
    }
}

impl Symbolize for FaultyVm {
    fn resolve(&mut self, raw: &RawSample, context: &mut Context) -> VmStack {
        self.log.borrow_mut().iter_mut().for_each(|log| log.push(raw.clone()));
        let mut raw = raw.clone();
        self.tamper(&mut raw);
        self.vm.resolve(&raw, context)
    }

    fn tidy(&mut self, memory: &dyn Memory) {
        // It would drop the stale names.
        if self.fault != Some(Fault::StaleNames) {
            self.vm.tidy(memory);
        }
    }

    fn process(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process {
        self.vm.process(raw, memory)
    }

    fn package(&mut self, name: &str, memory: &dyn Memory) -> Option<beamsight_profile::Package> {
        self.vm.package(name, memory)
    }

    fn longest_wait(&self, age: Duration) -> Duration {
        self.vm.longest_wait(age)
    }

    fn has_compiled(&self, address: u64, mappings: &Mappings) -> bool {
        self.vm.has_compiled(address, mappings)
    }

    fn read_fork(&mut self, raw: &RawSample, parent: &dyn Memory, open: &dyn Fn() -> Option<LiveProcess>) -> RawSample {
        self.vm.read_fork(raw, parent, open)
    }

    fn forget_frames(&mut self) {
        self.vm.forget_frames()
    }
}

impl Inspect for FaultyVm {
    fn process_table(&self, memory: &dyn Memory) -> Result<Box<dyn ProcessTable>> {
        self.vm.process_table(memory)
    }

    fn walk_saved(&self, walker: &mut Walker, memory: &dyn Memory, address: u64) -> RawSample {
        self.vm.walk_saved(walker, memory, address)
    }

    fn saved_stack(&mut self, raw: &RawSample, context: &mut Context) -> Vec<FrameId> {
        self.vm.saved_stack(raw, context)
    }

    fn read_processes(
        &mut self,
        addresses: &[u64],
        sizes: Option<&ReadBudget>,
        walker: &mut Walker,
        context: &mut Context,
    ) -> Vec<Option<Reading>> {
        self.vm.read_processes(addresses, sizes, walker, context)
    }

    fn relations(&mut self, address: u64, memory: &dyn Memory) -> Option<Relations> {
        self.vm.relations(address, memory)
    }

    fn parked_stacks(&mut self, walker: &mut Walker, context: &mut Context) -> Vec<(u64, Vec<FrameId>)> {
        self.vm.parked_stacks(walker, context)
    }

    fn names_kept_by(&mut self, keeper: &str, slot: u64, memory: &dyn Memory) -> Vec<(u64, Arc<str>)> {
        self.vm.names_kept_by(keeper, slot, memory)
    }

    fn accounting(&mut self, target: &dyn Target) -> Option<Result<Box<dyn Accounting>>> {
        self.vm.accounting(target)
    }

    fn turns(&self, memory: &dyn Memory) -> Vec<Option<beamsight_runtime::Turn>> {
        self.vm.turns(memory)
    }

    fn slot_if_running(&self, raw: &RawSample) -> Option<u64> {
        self.vm.slot_if_running(raw)
    }

    fn recover_registers(&self, threads: &mut [BlockedThread], mappings: &Mappings, memory: &dyn Memory) {
        self.vm.recover_registers(threads, mappings, memory)
    }

    fn has_hidden_waits(&self) -> bool {
        self.vm.has_hidden_waits()
    }
}

impl Trace for FaultyVm {
    fn uprobes(&self, probe: &Probe, code: ProbeTarget) -> Result<Vec<Uprobe>> {
        self.vm.uprobes(probe, code)
    }

    fn callees(&mut self, name: &str, code: ProbeTarget) -> Result<Vec<Callee>> {
        self.vm.callees(name, code)
    }

    fn caller(&mut self, address: u64, callee: &str, memory: &dyn Memory) -> Option<Caller> {
        self.vm.caller(address, callee, memory)
    }

    fn call_state(&self, key: [u64; 2], call: &Pending, memory: &dyn Memory) -> CallState {
        self.vm.call_state(key, call, memory)
    }

    fn has_new_code(&mut self, memory: &dyn Memory) -> bool {
        self.vm.has_new_code(memory)
    }

    fn receiver(&self, term: u64, memory: &dyn Memory) -> Option<String> {
        self.vm.receiver(term, memory)
    }
}
