//! An Erlang VM that has been attached to, as the engine sees it.

use super::info::INFO;
use super::inventory::Inventory;
use super::record::Record;
use super::resolve::BeamVm;
use super::terms::Terms;
use beamsight_native::NativeCode;
use beamsight_offsets::Table;
use beamsight_process::Result;
use beamsight_process::{BlockedThread, Mappings, Memory, Target};
use beamsight_profile::{FrameId, Process, printable};
use beamsight_runtime::RawSample;
use beamsight_runtime::{CallState, Callee, Caller, Probe, ProbeTarget, Uprobe};
use beamsight_runtime::{Context, Describe, Inspect, ProcessTable, RuntimeInfo, Symbolize, Trace, VmDetails, VmStack};
use beamsight_unwinder::beam::record::flag;
use beamsight_unwinder::probe::Pending;
use beamsight_unwinder::{Span, WalkConfig};
use std::time::Duration;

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
        // A name is spelt as it was given, which may be without its host.
        let is_given = |own: &String| own.split('@').next() == given.as_deref();
        own.filter(|own| !is_given(own)).or(given).as_deref().map(printable)
    }

    fn details(&self, target: &dyn Target) -> VmDetails {
        let (vm, (schedulers, dirty_schedulers)) = (&self.vm, self.vm.schedulers());
        let (table, modules) = (vm.table.as_ref().map(Table::name), vm.modules(target));
        let mut rows = vec![
            ("VM", format!("Erlang/OTP {} (erts {}), pid {}", vm.banner.release, vm.banner.erts, target.pid())),
            ("JIT", vm.flavour().into()),
            ("Offsets", table.as_ref().map_or("inferred".into(), |table| format!("{table}, checked against the VM"))),
            ("Schedulers", format!("{schedulers} normal, {dirty_schedulers} dirty")),
        ];
        rows.extend(modules.map(|modules| ("Modules", modules.to_string())));
        let json = serde_json::json!({
            "runtime": "erlang",
            "release": vm.banner.release,
            "erts": vm.banner.erts,
            "stack": vm.flavour(),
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

    /// A NIF goes when its module is purged.
    fn unloads(&self, memory: &dyn Memory) -> Option<u64> {
        memory.word(self.vm.validated.epoch?, 0)
    }
}

impl Symbolize for BeamVm {
    fn resolve(&mut self, raw: &RawSample, context: &mut Context) -> VmStack {
        self.resolve(&self.record(raw, context), context)
    }

    fn process(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process {
        self.process(raw, memory)
    }

    /// A VM takes its names with it when it exits, which a young one is likelier to do.
    fn longest_wait(&self, age: Duration) -> Duration {
        (age / 10).min(Duration::from_secs(1))
    }

    fn tidy(&mut self, memory: &dyn Memory) {
        self.tidy(memory);
    }

    fn forget_frames(&mut self) {
        self.forget_frames();
    }
}

impl Inspect for BeamVm {
    fn process_table(&self, memory: &dyn Memory) -> Result<Box<dyn ProcessTable>> {
        Ok(Box::new(Inventory::new(&self.vm, memory)?))
    }

    fn saved_stack(&mut self, raw: &RawSample, is_on_a_thread: bool, context: &mut Context) -> Vec<FrameId> {
        // The saved state of a process whose signals are being handled is still current.
        let is_running = is_on_a_thread && !raw.header.has(flag::SIGNALS);
        if is_running { Vec::new() } else { self.parked(&Record::new(raw), context) }
    }

    fn has_label_on_heap(&self, raw: &RawSample) -> bool {
        raw.header.vm.beam().label_words != 0
    }

    fn recover_registers(&self, threads: &mut [BlockedThread], _: &Mappings, memory: &dyn Memory) {
        threads.iter_mut().for_each(|thread| self.vm.complete(&mut thread.registers, memory));
    }
}

impl Trace for BeamVm {
    fn uprobes(&self, probe: &Probe, code: ProbeTarget) -> Result<Vec<Uprobe>> {
        super::probes::probes(probe, &self.vm, code)
    }

    fn callees(&mut self, name: &str, code: ProbeTarget) -> Result<Vec<Callee>> {
        self.callees(name, code)
    }

    fn caller(&mut self, address: u64, callee: &str, memory: &dyn Memory) -> Option<Caller> {
        self.caller(address, callee, memory)
    }

    fn call_state(&self, key: [u64; 2], call: &Pending, memory: &dyn Memory) -> CallState {
        super::call_state::call_state(&self.vm, memory, key, call)
    }

    fn has_new_code(&mut self, memory: &dyn Memory) -> bool {
        let now = self.code_version(memory);
        std::mem::replace(&mut self.traced_version, now) != now
    }

    fn receiver(&self, term: u64, memory: &dyn Memory) -> Option<String> {
        Terms { memory, vm: &self.vm }.atom_or_pid(term).as_deref().map(printable)
    }
}

/// The node's name as its command line gives it, within the VM's limit on the length of an atom.
fn name_argument(target: &dyn Target) -> Option<String> {
    let mut from_flag =
        target.arguments().into_iter().skip_while(|argument| !matches!(&**argument, "-name" | "-sname"));
    Some(from_flag.nth(1)?.chars().take(255).collect())
}
