//! A third runtime, which plugs in through the traits alone. It is also the shortest example of one.
//!
//! The toy VM keeps everything at fixed addresses: a magic word, a count of tasks, and for each task a stack of
//! function numbers. It has no walk of its own in eBPF.

use beamsight_engine::dump;
use beamsight_engine::recorder::{Mode, Recorder, Scope};
use beamsight_engine::registry::Registry;
use beamsight_engine::sampler::{DEFAULT_MAX_OVERHEAD, Transport};
use beamsight_process::{Memory, Result, Snapshot, Target};
use beamsight_profile::{Format, FrameId, Kind, Measure, Process, View};
use beamsight_runtime::*;
use beamsight_unwinder::WalkKind;
use std::rc::Rc;
use std::time::{Duration, Instant};

const MAGIC: u64 = 0x0070_7970_7970;
const FUNCTIONS: [&str; 3] = ["main", "fetch", "wait"];
/// A task is its id, its depth, and room for this many function numbers, root first.
const MAX_DEPTH: usize = 4;
const TASK_BYTES: u64 = 8 * (2 + MAX_DEPTH as u64);

static STATE: [u64; 14] = [MAGIC, 2, /* tasks: */ 7, 3, 0, 1, 2, 0, 8, 1, 0, 0, 0, 0];

static INFO: RuntimeInfo = RuntimeInfo {
    name: "toy VM",
    article: "a",
    function_kind: Kind::function("toy"),
    walk: WalkKind::Native,
    symbols: &[],
    program_prefix: "toy",
    may_be_in_library: false,
    is_multithreaded: false,
    forks_workers: false,
    names_are_constants: true,
    is_own_perf_map_entry: None,
};

// Each of these holds the address of the VM's state.
struct Toy(u64);
struct ToyVm(u64);
struct Tasks(u64);

impl Runtime for Toy {
    fn info(&self) -> &'static RuntimeInfo {
        &INFO
    }

    fn attach(&self, target: &dyn Target) -> Result<Option<Box<dyn Vm>>> {
        Ok((target.word(self.0, 0) == Some(MAGIC)).then(|| Box::new(ToyVm(self.0)) as _))
    }
}

impl Describe for ToyVm {
    fn info(&self) -> &'static RuntimeInfo {
        &INFO
    }

    fn title(&self) -> String {
        "Toy 1".into()
    }

    fn details(&self, _: &dyn Target) -> VmDetails {
        VmDetails { json: serde_json::json!({ "runtime": "toy" }), rows: Vec::new() }
    }
}

impl Symbolize for ToyVm {
    /// The toy VM has no walk in eBPF, so every sample is put under its main function.
    fn resolve(&mut self, raw: &RawSample, context: &mut Context) -> VmStack {
        let frames = vec![context.frames.named(INFO.function_kind, FUNCTIONS[0])];
        VmStack { frames, native_frames: raw.native.len(), stop: None, in_process: false }
    }

    fn process(&mut self, raw: &RawSample, _: &dyn Memory) -> Process {
        Process { pid: raw.vm.first().map(|id| format!("task-{id}").into()), ..Process::default() }
    }
}

impl Inspect for ToyVm {
    fn process_table(&self, _: &dyn Memory) -> Result<Box<dyn ProcessTable>> {
        Ok(Box::new(Tasks(self.0)))
    }

    fn walk_saved(&self, _: &mut Walker, memory: &dyn Memory, address: u64) -> RawSample {
        RawSample { vm: memory.words(address, 2 + MAX_DEPTH).unwrap_or_default(), ..RawSample::default() }
    }

    fn saved_stack(&mut self, raw: &RawSample, _: bool, context: &mut Context) -> Vec<FrameId> {
        let [_, depth, ref functions @ ..] = raw.vm[..] else { return Vec::new() };
        let frame = |&number: &u64| context.frames.named(INFO.function_kind, FUNCTIONS[number as usize]);
        functions.iter().take(depth as usize).map(frame).collect()
    }
}

impl Trace for ToyVm {}

impl ProcessTable for Tasks {
    fn heading(&self) -> &'static str {
        "tasks"
    }

    fn addresses(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        Some((0..memory.word(self.0, 8)?).map(|index| self.0 + 16 + index * TASK_BYTES).collect())
    }

    fn status(&self, memory: &dyn Memory, address: u64) -> Option<ProcessStatus> {
        Some(ProcessStatus {
            state: "waiting",
            is_on_a_thread: false,
            message_queue_len: None,
            memory: None,
            memory_is_estimate: false,
            stamp: self.stamp(memory, address)?,
        })
    }

    fn stamp(&self, memory: &dyn Memory, address: u64) -> Option<[u64; 3]> {
        memory.words(address, 3)?.try_into().ok()
    }
}

fn registry(state: u64) -> Registry {
    Registry::new(vec![Rc::new(Toy(state))])
}

#[test]
fn its_tasks_are_dumped_from_a_snapshot_with_no_live_process() {
    let mut snapshot = Snapshot::default();
    snapshot.write(0x1000, &STATE.map(u64::to_le_bytes).concat());
    let dump = dump::of_snapshot(snapshot, &registry(0x1000)).unwrap();
    let rows = dump.rows.iter().map(|row| {
        let names = Vec::from_iter(row.stack.iter().map(|&frame| &*dump.frames.get(frame).name));
        format!("{}: {}", row.process.title(), names.join(";"))
    });
    assert_eq!(Vec::from_iter(rows), ["task-7: main;fetch;wait", "task-8: main"]);
    assert_eq!((&*dump.os_process.runtime, dump.heading), ("Toy 1", "tasks"));
}

#[test]
fn a_process_that_is_no_such_vm_is_refused_by_the_runtimes_name() {
    let error = dump::of_snapshot(Snapshot::default(), &registry(0x1000)).err().unwrap().to_string();
    assert!(error.contains("is not a toy VM: `pgrep -a toy`"), "{error}");
}

/// This very process stands for the VM.
#[test]
#[ignore = "needs root"]
fn it_is_sampled_and_its_frames_survive_a_capture() {
    let scope = Scope::Pids(vec![std::process::id()]);
    let registry = registry(STATE.as_ptr().addr() as u64);
    let mut recorder = Recorder::start(&scope, Mode::Cpu(997), registry, Transport::Best).unwrap();
    let start = Instant::now();
    while recorder.profile.samples < 50 && start.elapsed() < Duration::from_secs(20) {
        recorder.poll(Duration::ZERO).unwrap();
    }
    let mut capture = Vec::new();
    recorder.into_parts().0.write(Format::Capture, View::default(), &mut capture).unwrap();
    let (profile, _) = beamsight_profile::formats::capture::read(&capture[..], 0, false).unwrap();
    let stacks = Vec::from_iter(profile.sums().iter().map(|sum| Vec::from_iter(profile.stack(sum.place))));
    assert!(profile.samples >= 50 && stacks.iter().all(|stack| stack[0].kind == INFO.function_kind));
    assert!(stacks.iter().flatten().any(|frame| frame.name.ends_with("Recorder::poll")), "{stacks:?}");
}

/// The name of this test's program starts with the toy runtime's prefix, so discovery takes it for a candidate.
#[test]
#[ignore = "needs root"]
fn it_is_discovered_and_its_blocked_time_is_recorded() {
    let scope = Scope::Below(vec![std::process::id()]);
    let mode = Mode::sampling(99, true, Some(DEFAULT_MAX_OVERHEAD));
    let mut recorder = Recorder::start(&scope, mode, registry(STATE.as_ptr().addr() as u64), Transport::Best).unwrap();
    let start = Instant::now();
    while recorder.profile.samples < 5 && start.elapsed() < Duration::from_secs(20) {
        recorder.poll(Duration::from_millis(10)).unwrap();
    }
    assert!(recorder.take_messages().iter().any(|line| line.starts_with("Attached to Toy 1")));
    let (profile, vms) = recorder.into_parts();
    assert_eq!((profile.heading.measure, vms.len()), (Measure::Blocked, 1));
    assert!(profile.samples >= 5);
}
