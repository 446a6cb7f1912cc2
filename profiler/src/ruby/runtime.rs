//! CRuby, as the rest of the profiler sees a runtime.

use super::resolve::{Resolver, is_compiled};
use crate::error::Result;
use crate::native::NativeCode;
use crate::profile::{FrameId, Process};
use crate::runtime::{Census, Context, Details, Looks, Runtime, Thread};
use crate::sample::Raw;
use crate::target::{Mappings, RestingThread, Source, Target};
use crate::trace::{Callee, Code, Probe, Probed};
use beamsight_offsets::ruby::Minor;
use beamsight_unwinder::{Span, Subject};
use std::time::Duration;

/// A program has or calls what starts the VM. So may one that a dynamic loader was told to run.
pub(crate) const LOOKS: Looks =
    Looks { name: "ruby", symbols: &[b"ruby_options\0", b"ruby_init\0", b"_dl_allocate_tls_init\0", b"\0__dls3\0"] };

impl Runtime for Resolver {
    fn kind(&self) -> beamsight_unwinder::Runtime {
        beamsight_unwinder::Runtime::Ruby
    }

    fn title(&self) -> String {
        format!("Ruby {}", self.vm.banner.minor)
    }

    fn details(&self, target: &Target) -> Details {
        let (vm, threads) = (&self.vm, self.vm.threads.all(target).map(|all| all.len()));
        let search = if vm.context_slot.is_some() { "thread-local storage" } else { "the list of threads" };
        let mut rows = vec![
            ("VM", format!("Ruby {}, pid {}", vm.banner.version, target.pid)),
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
        Details { json, rows }
    }

    fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.vm.notices)
    }

    fn age(&self, target: &Target) -> Duration {
        target.lifetime()
    }

    /// A record needs nothing from the VM but the names of new code.
    fn longest_wait(&self, _: Duration) -> Duration {
        Duration::from_millis(if self.has_just_failed() { 2 } else { 1000 })
    }

    fn describe(&self, subject: &mut Subject, native: &NativeCode) {
        subject.ruby = self.vm.description();
        // Rare instructions may be in a cold part of their own.
        let parts = self.vm.instructions.iter().filter_map(|&address| native.function(address));
        if let Some(interpreter) = parts.max_by_key(|part| part.end - part.start) {
            subject.ruby.interpreter = Span { start: interpreter.start, end: interpreter.end };
            subject.mappings.leave_out(subject.ruby.interpreter);
        }
    }

    fn catch_up(&mut self, memory: &dyn Source) -> bool {
        self.vm.find_major_count(memory)
    }

    fn tidy(&mut self, _: &dyn Source) {
        self.bound_caches();
    }

    fn forget_frames(&mut self) {
        self.forget_frames();
    }

    fn has_compiled(&self, address: u64, mappings: &Mappings) -> bool {
        is_compiled(address, mappings)
    }

    fn read_fork(&mut self, raw: &Raw, parent: &dyn Source, open: &dyn Fn() -> Option<Target>) -> Raw {
        self.read_fork(raw, parent, open)
    }

    fn resolve(&mut self, raw: &Raw, context: &mut Context) -> Thread {
        self.thread(raw, context)
    }

    fn process(&mut self, raw: &Raw, memory: &dyn Source) -> Process {
        self.identify(raw, memory)
    }

    fn complete(&self, threads: &mut [RestingThread], mappings: &Mappings, memory: &dyn Source) {
        let stacks = self.vm.threads.stacks(memory);
        for thread in threads {
            let sp = thread.registers.sp;
            let end = mappings.find(sp).map_or(0, |region| region.end);
            let own = stacks.range(sp..).next().filter(|&(&start, _)| start <= end);
            thread.thread_pointer = own.map_or(0, |(_, id)| id.wrapping_add(self.vm.pthread_size));
        }
    }

    fn census(&self, _: &dyn Source) -> Result<Box<dyn Census>> {
        Ok(Box::new(self.vm.threads.clone()))
    }

    fn has_hidden_waits(&self) -> bool {
        self.vm.banner.minor >= Minor(3, 3)
    }

    fn parked(&mut self, raw: &Raw, is_on_a_thread: bool, context: &mut Context) -> Vec<FrameId> {
        self.saved_stack(raw, is_on_a_thread, context)
    }

    fn probes(&self, probe: &Probe, code: Code) -> Result<Vec<Probed>> {
        match probe {
            Probe::Allocations => Ok(Vec::new()),
            _ => Err(code.missing(format!("it is a Ruby, and `{}` is only for an Erlang VM", probe.name()))),
        }
    }

    fn callees(&mut self, _: &str, code: Code) -> Result<Vec<Callee>> {
        Err(code.missing("it is a Ruby, where `calls` takes only C functions"))
    }
}
