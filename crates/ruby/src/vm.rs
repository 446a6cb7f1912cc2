//! Implements the traits through which the engine uses a Ruby that has been attached to.

use crate::info::INFO;
use crate::resolve::{RubyVm, is_jit_code};
use beamsight_native::NativeCode;
use beamsight_offsets::ruby::Minor;
use beamsight_process::{BlockedThread, LiveProcess, Mappings, Memory, ReadBudget, Result, Target};
use beamsight_profile::{FrameId, Process};
use beamsight_runtime::{
    Callee, Context, Describe, Inspect, Probe, ProbeTarget, ProcessTable, RawSample, Reading, RuntimeInfo, Symbolize,
    Trace, Uprobe, VmDetails, VmStack, Walker,
};
use beamsight_unwinder::{Span, WalkConfig};
use std::time::Duration;

/// How long samples may sit in the kernel's buffer.
const USUAL_WAIT: Duration = Duration::from_secs(1);
/// The same, while [`RubyVm::is_retrying`].
const WAIT_WHILE_RETRYING: Duration = Duration::from_millis(2);

impl Describe for RubyVm {
    fn info(&self) -> &'static RuntimeInfo {
        &INFO
    }

    fn title(&self) -> String {
        format!("Ruby {}", self.vm.banner.minor)
    }

    fn details(&self, target: &dyn Target) -> VmDetails {
        let vm = &self.vm;
        let threads = vm.threads.all(target).map(|all| all.len());
        let search = if vm.context_slot.is_some() { "thread-local storage" } else { "the list of threads" };
        let mut rows = vec![
            ("VM", format!("Ruby {}, pid {}", vm.banner.version, target.pid())),
            ("Offsets", format!("{}, checked against the VM", vm.table_name)),
            ("Stacks are found by", search.into()),
        ];
        if let Some(threads) = threads {
            rows.push(("Threads", threads.to_string()));
        }
        let json = serde_json::json!({
            "runtime": "ruby",
            "version": vm.banner.version,
            "stack": search,
            "table": vm.table_name,
            "threads": threads,
        });
        VmDetails { json, rows }
    }

    fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.vm.notices)
    }

    fn configure(&self, config: &mut WalkConfig, native: &NativeCode, _: &Mappings) {
        config.vm.ruby = self.vm.walk_config();
        config.thread_id_slot = self.vm.thread_id_slot.unwrap_or(0);
        // The compiler may have moved rare instructions to a cold part of the interpreter's loop, which counts as a
        // function of its own. The larger part is the loop.
        let instructions = [self.vm.instructions.first, self.vm.instructions.leave];
        let parts = instructions.into_iter().filter_map(|address| native.function(address));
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
        self.resolve_sample(raw, context)
    }

    fn process(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process {
        self.identify_thread(raw, memory)
    }

    /// A sample needs nothing from the VM but the names of new code, and new code wakes the recorder at once.
    fn longest_wait(&self, _: Duration) -> Duration {
        if self.is_retrying() { WAIT_WHILE_RETRYING } else { USUAL_WAIT }
    }

    fn has_compiled(&self, address: u64, mappings: &Mappings) -> bool {
        is_jit_code(address, mappings)
    }

    fn read_fork(&mut self, raw: &RawSample, parent: &dyn Memory, open: &dyn Fn() -> Option<LiveProcess>) -> RawSample {
        self.cache_fork_code(raw, parent, open)
    }

    fn tidy(&mut self, _: &dyn Memory) {
        self.limit_caches();
    }

    fn forget_frames(&mut self) {
        self.drop_frame_ids();
    }
}

impl Inspect for RubyVm {
    fn process_table(&self, _: &dyn Memory) -> Result<Box<dyn ProcessTable>> {
        Ok(Box::new(self.vm.threads.clone()))
    }

    fn read_processes(
        &mut self,
        addresses: &[u64],
        _: Option<&ReadBudget>,
        walker: &mut Walker,
        context: &mut Context,
    ) -> Vec<Option<Reading>> {
        addresses.iter().map(|&thread| self.read_thread(thread, walker, context)).collect()
    }

    fn parked_stacks(&mut self, walker: &mut Walker, context: &mut Context) -> Vec<(u64, Vec<FrameId>)> {
        self.parked_fibers(walker, context)
    }

    fn saved_stack(&mut self, raw: &RawSample, context: &mut Context) -> Vec<FrameId> {
        self.resolve_saved(raw, false, context)
    }

    /// `/proc` does not show a thread's thread pointer. The thread's stack pointer tells which Ruby thread it runs, and
    /// that thread's `pthread_t` gives the thread pointer.
    fn recover_registers(&self, threads: &mut [BlockedThread], mappings: &Mappings, memory: &dyn Memory) {
        let pthreads = self.vm.threads.pthreads_by_stack_top(memory);
        for thread in threads.iter_mut().filter(|thread| thread.thread_pointer == 0) {
            let sp = thread.registers.sp;
            let mapping_end = mappings.find(sp).map_or(0, |region| region.end);
            let nearest = pthreads.range(sp..).next().filter(|&(&top, _)| top <= mapping_end);
            thread.thread_pointer = nearest.map_or(0, |(_, pthread)| pthread.wrapping_add(self.vm.pthread_size));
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
