//! Implements, for an Erlang VM that has been attached to, the traits through which the engine uses any VM.

use crate::accounting::BeamAccounting;
use crate::info::INFO;
use crate::process_table::ErlangProcesses;
use crate::record::Record;
use crate::resolve::BeamVm;
use crate::terms::Terms;
use beamsight_native::NativeCode;
use beamsight_offsets::{Field, Table};
use beamsight_process::{BlockedThread, Mappings, Memory, ReadBudget, Result, Target};
use beamsight_profile::{FrameId, Package, Process, printable};
use beamsight_runtime::accounting::Accounting;
use beamsight_runtime::{
    CallState, Callee, Caller, Context, Describe, Inspect, Probe, ProbeTarget, ProcessTable, RawSample, Reading,
    Relations, RuntimeInfo, Symbolize, Trace, Turn, Uprobe, VmDetails, VmStack, Walker,
};
use beamsight_unwinder::beam::record::flag;
use beamsight_unwinder::probe::Pending;
use beamsight_unwinder::{Span, WalkConfig};
use std::sync::Arc;
use std::time::Duration;

/// The VM's limit on the length of an atom, and so on that of a node's name.
const MAX_ATOM_CHARACTERS: usize = 255;

impl Describe for BeamVm {
    fn info(&self) -> &'static RuntimeInfo {
        &INFO
    }

    fn title(&self) -> String {
        format!("OTP {}", self.vm.banner.release)
    }

    fn node(&self, target: &dyn Target) -> Option<String> {
        let given = name_argument(target);
        let own = self.vm.this_node.and_then(|node| node.name(target, &self.vm.validated.atoms));
        // If the command line gave the name without its host, it is shown without it too.
        let is_given = |own: &String| own.split('@').next() == given.as_deref();
        own.filter(|own| !is_given(own)).or(given).as_deref().map(printable)
    }

    fn full_node(&self, target: &dyn Target) -> Option<String> {
        let own = self.vm.this_node.and_then(|node| node.name(target, &self.vm.validated.atoms));
        own.or_else(|| name_argument(target)).as_deref().map(printable)
    }

    fn details(&self, target: &dyn Target) -> VmDetails {
        let vm = &self.vm;
        let flavour = vm.global_code.flavour.text();
        let schedulers = vm.normal_schedulers();
        let dirty_schedulers = vm.dirty_schedulers();
        let table = vm.table.as_ref().map(Table::name);
        let modules = vm.module_count(target);
        let mut rows = vec![
            ("VM", format!("Erlang/OTP {} (erts {}), pid {}", vm.banner.release, vm.banner.erts, target.pid())),
            ("JIT", flavour.into()),
            ("Offsets", table.as_ref().map_or("inferred".into(), |table| format!("{table}, checked against the VM"))),
            ("Schedulers", format!("{schedulers} normal, {dirty_schedulers} dirty")),
        ];
        if let Some(modules) = modules {
            rows.push(("Modules", modules.to_string()));
        }
        let json = serde_json::json!({
            "runtime": "erlang",
            "release": vm.banner.release,
            "erts": vm.banner.erts,
            "stack": flavour,
            "table": table,
            "schedulers": schedulers,
            "dirty_schedulers": dirty_schedulers,
            "modules": modules,
        });
        VmDetails { json, rows }
    }

    fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.vm.notices)
    }

    fn configure(&self, config: &mut WalkConfig, _: &NativeCode, mappings: &Mappings) {
        self.describe(&mut config.vm.beam);
        // The block of JIT code that holds the fragments also holds the first modules.
        let fragments = config.vm.beam.structures.fragments.start;
        if let Some(block) = mappings.find(fragments).filter(|_| mappings.is_jit_code(fragments)) {
            config.vm_code = Span { start: block.start, end: block.end };
        }
    }

    fn catch_up(&mut self, memory: &dyn Memory) -> bool {
        self.find_keys(memory)
    }

    /// A NIF's library is unloaded when its module is purged, so the purge epoch moves with each unload.
    fn unloads(&self, memory: &dyn Memory) -> Option<u64> {
        memory.word(self.vm.validated.epoch?, 0)
    }
}

impl Symbolize for BeamVm {
    fn resolve(&mut self, raw: &RawSample, context: &mut Context) -> VmStack {
        let record = self.complete_record(raw, context);
        self.stack(&record, context)
    }

    fn process(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process {
        self.process(raw, memory)
    }

    /// How long samples may wait in the buffer. Once a VM has exited its code can no longer be named, and a young VM is
    /// likelier to exit soon.
    fn longest_wait(&self, age: Duration) -> Duration {
        (age / 10).min(Duration::from_secs(1))
    }

    fn tidy(&mut self, memory: &dyn Memory) {
        self.forget_purged_modules(memory);
        self.follow_applications(memory);
    }

    fn package(&mut self, name: &str, memory: &dyn Memory) -> Option<Package> {
        self.package_of(name, memory)
    }

    fn forget_frames(&mut self) {
        self.forget_frames();
    }
}

impl Inspect for BeamVm {
    fn process_table(&self, memory: &dyn Memory) -> Result<Box<dyn ProcessTable>> {
        Ok(Box::new(ErlangProcesses::new(&self.vm, memory)?))
    }

    fn read_processes(
        &mut self,
        addresses: &[u64],
        sizes: Option<&ReadBudget>,
        walker: &mut Walker,
        context: &mut Context,
    ) -> Vec<Option<Reading>> {
        self.read_batch(addresses, sizes, walker, context)
    }

    fn relations(&mut self, address: u64, memory: &dyn Memory) -> Option<Relations> {
        self.read_relations(address, memory)
    }

    fn names_kept_by(&mut self, keeper: &str, slot: u64, memory: &dyn Memory) -> Vec<(u64, Arc<str>)> {
        self.read_kept_names(keeper, slot, memory)
    }

    fn accounting(&mut self, target: &dyn Target) -> Option<Result<Box<dyn Accounting>>> {
        Some(BeamAccounting::new(&self.vm, self.initial_call_key(), target).map(|it| Box::new(it) as _))
    }

    /// A process's reductions are added up only when it is scheduled out.
    fn turns(&self, memory: &dyn Memory) -> Vec<Option<Turn>> {
        let validated = &self.vm.validated;
        let known = validated.layout.get(Field::ProcessReductions).zip(validated.layout.get(Field::SchedulerProcess));
        let Some((reductions, _)) = known else { return Vec::new() };
        let turn = |current_process: u64| {
            let address = memory.word(current_process, 0).filter(|&address| address != 0)?;
            // The turn may end between these reads. The scheduler was busy all the same, and no later turn looks like that.
            Some(Turn { id: memory.word(address, 0)?, address, serial: memory.word(address, reductions)? })
        };
        let normal = validated.schedulers.iter().filter(|scheduler| scheduler.registers != 0);
        normal.map(|scheduler| turn(scheduler.current_process)).collect()
    }

    fn slot_if_running(&self, raw: &RawSample) -> Option<u64> {
        let is_running = raw.header.has(flag::PROCESS) && !raw.header.has(flag::DIRTY_SCHEDULER);
        self.vm.validated.pids.filter(|_| is_running).map(|pids| pids.slot(raw.header.vm.beam().identity.id))
    }

    fn saved_stack(&mut self, raw: &RawSample, context: &mut Context) -> Vec<FrameId> {
        self.parked_stack(&Record::new(raw), context)
    }

    fn recover_registers(&self, threads: &mut [BlockedThread], _: &Mappings, memory: &dyn Memory) {
        for thread in threads {
            self.vm.recover_registers(&mut thread.registers, memory);
        }
    }
}

impl Trace for BeamVm {
    fn uprobes(&self, probe: &Probe, code: ProbeTarget) -> Result<Vec<Uprobe>> {
        crate::probes::probes(probe, &self.vm, code)
    }

    fn callees(&mut self, name: &str, code: ProbeTarget) -> Result<Vec<Callee>> {
        self.find_callees(name, code)
    }

    fn caller(&mut self, address: u64, callee: &str, memory: &dyn Memory) -> Option<Caller> {
        self.classify_caller(address, callee, memory)
    }

    fn call_state(&self, key: [u64; 2], call: &Pending, memory: &dyn Memory) -> CallState {
        crate::call_state::call_state(&self.vm, memory, key, call)
    }

    fn has_new_code(&mut self, memory: &dyn Memory) -> bool {
        self.has_code_changed(memory)
    }

    fn receiver(&self, term: u64, memory: &dyn Memory) -> Option<String> {
        Terms { memory, vm: &self.vm }.atom_or_pid(term).as_deref().map(printable)
    }
}

/// The node's name as its command line gives it.
fn name_argument(target: &dyn Target) -> Option<String> {
    let mut from_flag =
        target.arguments().into_iter().skip_while(|argument| !matches!(&**argument, "-name" | "-sname"));
    Some(from_flag.nth(1)?.chars().take(MAX_ATOM_CHARACTERS).collect())
}
