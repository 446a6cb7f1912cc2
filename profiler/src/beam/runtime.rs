//! The Erlang VM, as the rest of the profiler sees a runtime.

use super::inventory::Inventory;
use super::record::Record;
use super::resolve::Resolver;
use super::terms::Terms;
use crate::error::Result;
use crate::native::NativeCode;
use crate::profile::{FrameId, Process, printable};
use crate::runtime::{Census, Context, Details, Looks, Runtime, Thread};
use crate::sample::Raw;
use crate::target::{Mappings, RestingThread, Source, Target};
use crate::trace::{CallState, Callee, Caller, Code, Probe, Probed};
use beamsight_offsets::Table;
use beamsight_unwinder::Subject;
use beamsight_unwinder::beam::record::flag;
use beamsight_unwinder::probe::Pending;
use std::time::Duration;

/// A VM exports the NIF interface, unless it is linked statically.
pub(crate) const LOOKS: Looks = Looks { name: "beam.", symbols: &[b"\0enif_make_atom\0"] };

impl Runtime for Resolver {
    fn kind(&self) -> beamsight_unwinder::Runtime {
        beamsight_unwinder::Runtime::Beam
    }

    fn title(&self) -> String {
        format!("OTP {}", self.vm.banner.release)
    }

    fn node(&self, target: &Target) -> Option<String> {
        let given = target.argument_after(&["-name", "-sname"]);
        let own = self.vm.this_node.and_then(|node| node.name(target, &self.vm.proved.atoms));
        // A name is spelt as it was given, which may be without its host.
        let is_given = |own: &String| own.split('@').next() == given.as_deref();
        own.filter(|own| !is_given(own)).or(given).as_deref().map(printable)
    }

    fn details(&self, target: &Target) -> Details {
        let (vm, (schedulers, dirty_schedulers)) = (&self.vm, self.vm.schedulers());
        let (table, modules) = (vm.table.as_ref().map(Table::name), vm.modules(target));
        let mut rows = vec![
            ("VM", format!("Erlang/OTP {} (erts {}), pid {}", vm.banner.release, vm.banner.erts, target.pid)),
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
        Details { json, rows }
    }

    fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.vm.notices)
    }

    fn age(&self, target: &Target) -> Duration {
        target.age()
    }

    /// A VM takes its names with it when it exits, which a young one is likelier to do.
    fn longest_wait(&self, age: Duration) -> Duration {
        (age / 10).min(Duration::from_secs(1))
    }

    fn describe(&self, subject: &mut Subject, _: &NativeCode) {
        self.describe(&mut subject.beam);
    }

    fn catch_up(&mut self, memory: &dyn Source) -> bool {
        self.find_keys(memory)
    }

    /// A NIF goes when its module is purged.
    fn unloads(&self, memory: &dyn Source) -> Option<u64> {
        memory.word(self.vm.proved.epoch?, 0)
    }

    fn tidy(&mut self, memory: &dyn Source) {
        self.tidy(memory);
    }

    fn forget_frames(&mut self) {
        self.forget_frames();
    }

    fn resolve(&mut self, raw: &Raw, context: &mut Context) -> Thread {
        self.resolve(&self.record(raw, context), context)
    }

    fn process(&mut self, raw: &Raw, memory: &dyn Source) -> Process {
        self.process(raw, memory)
    }

    fn complete(&self, threads: &mut [RestingThread], _: &Mappings, memory: &dyn Source) {
        threads.iter_mut().for_each(|thread| self.vm.complete(&mut thread.registers, memory));
    }

    fn census(&self, memory: &dyn Source) -> Result<Box<dyn Census>> {
        Ok(Box::new(Inventory::new(&self.vm, memory)?))
    }

    fn parked(&mut self, raw: &Raw, is_on_a_thread: bool, context: &mut Context) -> Vec<FrameId> {
        // The saved state of a process whose signals are being handled is still current.
        let is_running = is_on_a_thread && !raw.header.has(flag::SIGNALS);
        if is_running { Vec::new() } else { self.parked(&Record::new(raw), context) }
    }

    fn probes(&self, probe: &Probe, code: Code) -> Result<Vec<Probed>> {
        super::probes::probes(probe, &self.vm, code)
    }

    fn callees(&mut self, name: &str, code: Code) -> Result<Vec<Callee>> {
        self.callees(name, code)
    }

    fn caller(&mut self, address: u64, callee: &str, memory: &dyn Source) -> Option<Caller> {
        self.caller(address, callee, memory)
    }

    fn call_state(&self, key: [u64; 2], call: &Pending, memory: &dyn Source) -> CallState {
        super::call_state::call_state(&self.vm, memory, key, call)
    }

    fn has_new_code(&mut self, memory: &dyn Source) -> bool {
        let now = self.code_version(memory);
        std::mem::replace(&mut self.traced_version, now) != now
    }

    fn receiver(&self, term: u64, memory: &dyn Source) -> Option<String> {
        Terms { memory, vm: &self.vm }.atom_or_pid(term).as_deref().map(printable)
    }
}
