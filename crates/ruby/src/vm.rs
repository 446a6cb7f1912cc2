//! A Ruby that has been attached to, as the engine sees it.

use super::info::INFO;
use super::resolve::{RubyVm, is_compiled};
use beamsight_native::NativeCode;
use beamsight_offsets::ruby::Minor;
use beamsight_process::Result;
use beamsight_process::{BlockedThread, LiveProcess, Mappings, Memory, Target};
use beamsight_profile::{FrameId, Process};
use beamsight_runtime::RawSample;
use beamsight_runtime::{Callee, Probe, ProbeTarget, Uprobe};
use beamsight_runtime::{Context, Describe, Inspect, ProcessTable, RuntimeInfo, Symbolize, Trace, VmDetails, VmStack};
use beamsight_unwinder::{Span, WalkConfig};
use std::time::Duration;

impl Describe for RubyVm {
    fn info(&self) -> &'static RuntimeInfo {
        &INFO
    }

    fn title(&self) -> String {
        format!("Ruby {}", self.vm.banner.minor)
    }

    fn details(&self, target: &dyn Target) -> VmDetails {
        let (vm, threads) = (&self.vm, self.vm.threads.all(target).map(|all| all.len()));
        let search = if vm.context_slot.is_some() { "thread-local storage" } else { "the list of threads" };
        let mut rows = vec![
            ("VM", format!("Ruby {}, pid {}", vm.banner.version, target.pid())),
            ("Offsets", format!("{}, checked against the VM", vm.table)),
            ("Stacks are found by", search.into()),
        ];
        rows.extend(threads.map(|threads| ("Threads", threads.to_string())));
        let json = serde_json::json!({
            "runtime": "ruby",
            "version": vm.banner.version,
            "stack": search,
            "table": vm.table,
            "threads": threads,
        });
        VmDetails { json, rows }
    }

    fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.vm.notices)
    }

    fn configure(&self, config: &mut WalkConfig, native: &NativeCode, _: &Mappings) {
        config.vm.ruby = self.vm.description();
        config.thread_id_slot = self.vm.thread_id_slot.unwrap_or(0);
        // Rare instructions may be in a cold part of their own.
        let parts = self.vm.instructions.iter().filter_map(|&address| native.function(address));
        if let Some(interpreter) = parts.max_by_key(|part| part.end - part.start) {
            config.vm.ruby.interpreter = Span { start: interpreter.start, end: interpreter.end };
            config.vm_code = config.vm.ruby.interpreter;
            config.mappings.leave_out(config.vm.ruby.interpreter);
        }
    }

    fn catch_up(&mut self, memory: &dyn Memory) -> bool {
        self.vm.find_major_count(memory)
    }
}

impl Symbolize for RubyVm {
    fn resolve(&mut self, raw: &RawSample, context: &mut Context) -> VmStack {
        self.thread(raw, context)
    }

    fn process(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process {
        self.identify(raw, memory)
    }

    /// A record needs nothing from the VM but the names of new code.
    fn longest_wait(&self, _: Duration) -> Duration {
        Duration::from_millis(if self.has_just_failed() { 2 } else { 1000 })
    }

    fn has_compiled(&self, address: u64, mappings: &Mappings) -> bool {
        is_compiled(address, mappings)
    }

    fn read_fork(&mut self, raw: &RawSample, parent: &dyn Memory, open: &dyn Fn() -> Option<LiveProcess>) -> RawSample {
        self.read_fork(raw, parent, open)
    }

    fn tidy(&mut self, _: &dyn Memory) {
        self.bound_caches();
    }

    fn forget_frames(&mut self) {
        self.forget_frames();
    }
}

impl Inspect for RubyVm {
    fn process_table(&self, _: &dyn Memory) -> Result<Box<dyn ProcessTable>> {
        Ok(Box::new(self.vm.threads.clone()))
    }

    fn saved_stack(&mut self, raw: &RawSample, is_on_a_thread: bool, context: &mut Context) -> Vec<FrameId> {
        self.saved_frames(raw, is_on_a_thread, context)
    }

    fn recover_registers(&self, threads: &mut [BlockedThread], mappings: &Mappings, memory: &dyn Memory) {
        let stacks = self.vm.threads.stacks(memory);
        for thread in threads {
            let sp = thread.registers.sp;
            let end = mappings.find(sp).map_or(0, |region| region.end);
            let own = stacks.range(sp..).next().filter(|&(&start, _)| start <= end);
            thread.thread_pointer = own.map_or(0, |(_, id)| id.wrapping_add(self.vm.pthread_size));
        }
    }

    fn has_hidden_waits(&self) -> bool {
        self.vm.banner.minor >= Minor(3, 3)
    }
}

impl Trace for RubyVm {
    fn uprobes(&self, probe: &Probe, code: ProbeTarget) -> Result<Vec<Uprobe>> {
        match probe {
            Probe::Allocations => Ok(Vec::new()),
            _ => Err(code.missing(format!("it is a Ruby, and `{}` is only for an Erlang VM", probe.name()))),
        }
    }

    fn callees(&mut self, _: &str, code: ProbeTarget) -> Result<Vec<Callee>> {
        Err(code.missing("it is a Ruby, where `calls` takes only C functions"))
    }
}
