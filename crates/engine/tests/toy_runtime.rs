//! A third runtime, which plugs in through the traits alone. It is also the shortest example of one.
//!
//! The toy VM keeps everything at fixed addresses: a magic word, a count of tasks, and for each task a stack of
//! function numbers. It has no walk of its own in eBPF.

use beamsight_engine::dump;
use beamsight_engine::recorder::{Method, Mode, Recorder, Scope, WallOptions};
use beamsight_engine::registry::Registry;
use beamsight_engine::sampler::DEFAULT_MAX_OVERHEAD;
use beamsight_process::{Memory, ReadBudget, Result, Snapshot, Target};
use beamsight_profile::{Format, Kind, Measure, Process, View};
use beamsight_runtime::*;
use beamsight_unwinder::WalkKind;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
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
    anonymous_call: None,
    has_global_lock: false,
    guess_package: |_| None,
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

    fn process(&mut self, _: &RawSample, _: &dyn Memory) -> Process {
        Process::default()
    }
}

impl Inspect for ToyVm {
    fn process_table(&self, _: &dyn Memory) -> Result<Box<dyn ProcessTable>> {
        Ok(Box::new(Tasks(self.0)))
    }

    fn read_processes(
        &mut self,
        addresses: &[u64],
        _: Option<&ReadBudget>,
        _: &mut Walker,
        context: &mut Context,
    ) -> Vec<Option<Reading>> {
        let read = |&address: &u64| {
            let [id, depth, functions @ ..] = context.memory.array::<{ 2 + MAX_DEPTH }>(address)?;
            let frame = |&number: &u64| context.frames.named(INFO.function_kind, FUNCTIONS[number as usize]);
            Some(Reading {
                vitals: vitals(id),
                state: "waiting",
                marker: None,
                names: Rc::default(),
                stack: Some(functions.iter().take(depth as usize).map(frame).collect()),
                idleness: Idleness::Busy,
                // The first task waits on the second.
                call: (id == 7)
                    .then(|| Call { reference: [0; 2], callee: Peer::Process { id: 8, slot: address + TASK_BYTES } }),
                gvl: None,
                sizes: Sizes::default(),
            })
        };
        addresses.iter().map(read).collect()
    }
}

impl Trace for ToyVm {}

impl ProcessTable for Tasks {
    fn noun(&self) -> &'static str {
        "tasks"
    }

    fn pid(&self, id: u64) -> Option<Arc<str>> {
        Some(format!("task-{id}").into())
    }

    fn list(&self, memory: &dyn Memory, _: Range<u64>) -> Option<Vec<Entry>> {
        let addresses = (0..memory.word(self.0, 8)?).map(|index| self.0 + 16 + index * TASK_BYTES);
        Some(addresses.map(|address| Entry { slot: address, address }).collect())
    }

    fn vitals(&self, memory: &dyn Memory, addresses: &[u64]) -> Vec<Option<Vitals>> {
        addresses.iter().map(|&address| memory.word(address, 0).map(vitals)).collect()
    }
}

/// A task never moves.
fn vitals(id: u64) -> Vitals {
    Vitals { id, stamp: [0; 2], activity: Activity::Waiting, site: 0, is_surely_in_no_call: false, kind: 0 }
}

fn registry(state: u64) -> Registry {
    Registry::new(vec![Rc::new(Toy(state))])
}

#[test]
fn its_tasks_are_dumped_from_a_snapshot_with_no_live_process() {
    let mut snapshot = Snapshot::default();
    snapshot.write(0x1000, &STATE.map(u64::to_le_bytes).concat());
    let dump = dump::of_snapshot(snapshot, &registry(0x1000), None).unwrap();
    let rows = dump.rows.iter().map(|row| {
        let names = Vec::from_iter(dump.rows.stack(row).iter().map(|&frame| &*dump.frames.get(frame).name));
        format!("{}: {}", dump.process(row).title(), names.join(";"))
    });
    assert_eq!(Vec::from_iter(rows), ["task-7: main;fetch;wait", "task-8: main"]);
    assert_eq!((&*dump.os_process.runtime, dump.noun()), ("Toy 1", "tasks"));
}

#[test]
fn a_process_that_is_no_such_vm_is_refused_by_the_runtimes_name() {
    let error = dump::of_snapshot(Snapshot::default(), &registry(0x1000), None).err().unwrap().to_string();
    assert!(error.contains("is not a toy VM: `beamsight ps`"), "{error}");
}

/// This very process stands for the VM.
#[test]
#[ignore = "needs root"]
fn it_is_sampled_and_its_frames_survive_a_capture() {
    let scope = Scope::Pids(vec![std::process::id()]);
    let registry = registry(STATE.as_ptr().addr() as u64);
    let mut recorder = Recorder::start(&scope, Mode::Cpu(997), registry, Method::default()).unwrap();
    let start = Instant::now();
    while recorder.profile.samples < 50 && start.elapsed() < Duration::from_secs(20) {
        recorder.poll(Duration::ZERO).unwrap();
    }
    let mut capture = Vec::new();
    recorder.into_parts().0.write(Format::Capture, View::default(), &mut capture).unwrap();
    let profile = &beamsight_profile::formats::capture::read(&capture[..], 0, Default::default()).unwrap().profiles[0];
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
    let mut recorder =
        Recorder::start(&scope, mode, registry(STATE.as_ptr().addr() as u64), Method::default()).unwrap();
    let start = Instant::now();
    while recorder.profile.samples < 5 && start.elapsed() < Duration::from_secs(20) {
        recorder.poll(Duration::from_millis(10)).unwrap();
    }
    assert!(recorder.take_messages().iter().any(|line| line.starts_with("Attached to Toy 1")));
    let (profile, vms) = recorder.into_parts();
    assert_eq!((profile.heading.measure, vms.len()), (Measure::Blocked, 1));
    assert!(profile.samples >= 5);
}

#[test]
#[ignore = "needs root"]
fn each_of_its_tasks_gets_all_of_the_elapsed_time_with_its_callees_stack() {
    let scope = Scope::Pids(vec![std::process::id()]);
    let mode = Mode::Wall(99, WallOptions::default());
    let mut recorder =
        Recorder::start(&scope, mode, registry(STATE.as_ptr().addr() as u64), Method::default()).unwrap();
    while recorder.profile.samples < 100 {
        recorder.poll(Duration::from_millis(10)).unwrap();
    }
    let (profile, _) = recorder.into_parts();
    let mut stacks = Vec::new();
    for sum in profile.sums() {
        stacks.push(Vec::from_iter(profile.stack(sum.place).map(|frame| &*frame.name)).join(";"));
        let share = sum.weight as f64 / profile.duration.as_nanos() as f64;
        assert!((0.7..1.3).contains(&share), "{stacks:?}: {share}");
    }
    stacks.sort();
    assert_eq!(stacks, ["main", "main;fetch;wait;[waiting on task-8];main"]);
}
