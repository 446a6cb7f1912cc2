//! The memory of real VMs. A scene is one piece of work on one of them, which an input chooses and then disturbs.

use super::edits::{self, Edited};
use super::stopped::{Pages, Stopped};
use crate::beam::replay::Replay;
use beamsight_beam::BeamVm;
use beamsight_engine::registry::Registry;
use beamsight_native::Libraries;
use beamsight_offsets::AnyTable;
use beamsight_process::{Error, LiveProcess, Memory, ReadBudget, Target};
use beamsight_profile::{FrameId, Frames};
use beamsight_ruby::RubyVm;
use beamsight_runtime::accounting::Accounting;
use beamsight_runtime::{Context, ProbeTarget, Symbolizer, Vm, Walker};
use beamsight_unwinder::{WalkConfig, WalkKind};
use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

/// The newest of a VM's processes are its workload's.
const PROCESSES: usize = 12;
const SAMPLES_APART: usize = 25;

type Work = dyn Fn(&Stage, &mut Symbolizer) -> Vec<String>;
type Play = Box<dyn Fn(&[u8]) -> Vec<String>>;

thread_local! {
    static SCENES: RefCell<Vec<(String, Play)>> = RefCell::default();
}

/// The first byte chooses the scene.
pub(super) fn play(input: &[u8]) -> Vec<String> {
    let Some((&choice, rest)) = input.split_first() else { return Vec::new() };
    SCENES.with_borrow(|scenes| scenes[usize::from(choice) % scenes.len()].1(rest))
}

/// Those of this thread, in the order by which they are chosen.
pub fn scene_names() -> Vec<String> {
    SCENES.with_borrow(|scenes| scenes.iter().map(|(name, _)| name.clone()).collect())
}

fn add(name: String, memory: Rc<dyn Memory>, work: impl Fn() -> Vec<String> + 'static) {
    let places = edits::places(&*memory, || drop(work()));
    let play = move |input: &[u8]| edits::with(input, &places, &*memory, &work);
    SCENES.with_borrow_mut(|scenes| scenes.push((name, Box::new(play))));
}

/// Adds walks of threads that are in JIT code.
pub fn add_snapshot(path: &Path) -> std::io::Result<()> {
    let snapshot = Rc::new(serde_json::from_slice::<Replay>(&std::fs::read(path)?)?);
    for (memory, registers) in snapshot.moments(SAMPLES_APART) {
        let (memory, snapshot) = (Rc::new(Edited(memory)), snapshot.clone());
        add("sample".into(), memory.clone(), move || snapshot.stack(&*memory, registers).unwrap_or_default());
    }
    Ok(())
}

/// Adds all that is done with a VM, which the caller has stopped.
pub fn add_vm(pid: u32) -> Result<(), Error> {
    let registry = beamsight::runtimes();
    let mut process = LiveProcess::open(pid)?;
    let mut symbolizer = Symbolizer::new(registry.attach(&mut process)?, process.mappings()?);
    let target = Rc::new(Stopped { process, memory: Edited(Pages::new(LiveProcess::open(pid)?)) });
    symbolizer.native.update(&*target, &symbolizer.mappings, &mut Libraries::default());
    symbolizer.vm.catch_up(&*target);
    let (title, kind) = (symbolizer.vm.title(), symbolizer.vm.info().walk);
    let own = symbolizer.vm.details(&*target).json["table"].clone();
    let table = AnyTable::built_in().into_iter().find(|table| own == table.name());
    let mut processes = addresses(&*symbolizer.vm, &*target).unwrap_or_default();
    processes.sort_by_key(|&address| std::cmp::Reverse(target.word(address, 0).map(|id| id as u32)));
    processes.truncate(PROCESSES);

    let config = symbolizer.walk_config();
    let vm = Rc::new(Stage { target, config, symbolizer: Some(symbolizer).into(), frames: RefCell::default() });
    let scene = |name: &str, work: Box<Work>| {
        let vm = vm.clone();
        add(format!("{name} of {title}"), vm.target.clone(), move || vm.afresh(&*work));
    };
    let with_table = registry.clone();
    scene("attach", Box::new(move |vm, symbolizer| vm.attach(&registry, symbolizer)));
    scene("process table", Box::new(Stage::process_table));
    scene("threads", Box::new(Stage::threads));
    if kind == WalkKind::Beam {
        scene("trace", Box::new(|vm, symbolizer| vm.trace("driver:answer/1", symbolizer).unwrap_or_default()));
        scene("memory totals", Box::new(|vm, symbolizer| vm.memory_totals(symbolizer).unwrap_or_default()));
        let accounting = vm.symbolizer.borrow_mut().as_mut().and_then(|it| it.vm.accounting(&*vm.target));
        let accounting = Rc::new(RefCell::new(accounting.expect("an Erlang VM has that")?));
        for &address in &processes {
            let (target, accounting) = (vm.target.clone(), accounting.clone());
            let work = move || holder(&mut **accounting.borrow_mut(), &*target, address).unwrap_or_default();
            add(format!("holder of {title}"), vm.target.clone(), work);
        }
    }
    for address in processes {
        scene(
            "process",
            Box::new(move |vm, symbolizer| vm.process(&vm.config, address, symbolizer).unwrap_or_default()),
        );
    }
    let Some(table) = table else { return Ok(()) };
    let play = move |input: &[u8]| {
        let registry = with_table.with_table(&edited(table.clone(), input).to_json()).expect("it has been parsed");
        vm.afresh(|vm, symbolizer| vm.attach(&registry, symbolizer))
    };
    SCENES.with_borrow_mut(|scenes| scenes.push((format!("table of {title}"), Box::new(play))));
    Ok(())
}

/// Each 16 bytes of `input` move a field, set it, or leave it out.
fn edited(table: AnyTable, input: &[u8]) -> AnyTable {
    let mut json: serde_json::Value = serde_json::from_str(&table.to_json()).expect("a table is JSON");
    let offsets = json["offsets"].as_object_mut().expect("a table has offsets");
    for &[field, way, low, high, ..] in input.as_chunks::<16>().0.iter().take(4) {
        let name = offsets.keys().nth(usize::from(field) % offsets.len()).cloned().unwrap_or_default();
        let old = offsets.remove(&name).and_then(|old| old.as_u64()).unwrap_or(0);
        let new = [old.saturating_add_signed((low as i8).into()), (low % 32).into(), u64::from(high) << (low % 13)];
        offsets.extend(new.get(usize::from(way % 4)).map(|&new| (name, new.into())));
    }
    AnyTable::parse(&json.to_string()).unwrap_or(table)
}

struct Stage {
    target: Rc<Stopped>,
    config: Box<WalkConfig>,
    symbolizer: RefCell<Option<Symbolizer>>,
    /// Those of threads. They stay, since the symbolizer remembers the ids of native ones.
    frames: RefCell<Frames>,
}

fn names(frames: &Frames, stack: &[FrameId]) -> String {
    Vec::from_iter(stack.iter().map(|&frame| frames.get(frame).label(true))).join(";")
}

impl Stage {
    /// Runs `work` with a symbolizer that remembers nothing.
    fn afresh(&self, work: impl Fn(&Self, &mut Symbolizer) -> Vec<String>) -> Vec<String> {
        let Symbolizer { vm: runtime, native, mappings } = self.symbolizer.take().expect("scenes take turns");
        let runtime: Box<dyn Vm> = match (runtime as Box<dyn std::any::Any>).downcast::<BeamVm>() {
            Ok(used) => Box::new(BeamVm::new(used.vm)),
            Err(used) => Box::new(RubyVm::new(used.downcast::<RubyVm>().expect("it is no BEAM").vm)),
        };
        let mut symbolizer = Symbolizer { vm: runtime, native, mappings };
        let result = work(self, &mut symbolizer);
        self.symbolizer.replace(Some(symbolizer));
        result
    }

    /// What passes the proofs is then used.
    fn attach(&self, registry: &Registry, symbolizer: &mut Symbolizer) -> Vec<String> {
        let own = registry.runtimes().iter().find(|runtime| runtime.info().name == symbolizer.vm.info().name);
        let runtime = match own.expect("it has been attached to").attach(&*self.target) {
            Ok(Some(runtime)) => runtime,
            other => return Vec::from_iter(other.err().map(|error| error.to_string())),
        };
        let (title, validated) = (runtime.title(), std::mem::replace(&mut symbolizer.vm, runtime));
        let (config, memory) = (symbolizer.walk_config(), &*self.target);
        let process =
            addresses(&*symbolizer.vm, memory).and_then(|all| self.process(&config, *all.first()?, symbolizer));
        symbolizer.vm = validated;
        [title].into_iter().chain(process.into_iter().flatten()).collect()
    }

    fn process_table(&self, symbolizer: &mut Symbolizer) -> Vec<String> {
        let (runtime, memory) = (&mut symbolizer.vm, &*self.target);
        runtime.catch_up(memory);
        runtime.has_new_code(memory);
        let addresses = addresses(&**runtime, memory);
        runtime.process_table(memory).iter_mut().for_each(|table| drop(table.births(memory)));
        vec![runtime.details(memory).json.to_string(), format!("{} listed", addresses.unwrap_or_default().len())]
    }

    /// Finds the structures for memory, and reads all that belongs to no process.
    fn memory_totals(&self, symbolizer: &mut Symbolizer) -> Option<Vec<String>> {
        let memory = &*self.target;
        let mut accounting = symbolizer.vm.accounting(memory)?.ok()?;
        let totals = accounting.totals(memory);
        accounting.carriers(memory, &mut |carrier| _ = accounting.unlisted_carrier(memory, carrier.range.start));
        let terms = accounting.persistent_terms(memory, &mut |term| drop(accounting.key_of(memory, &term, true)));
        let counts = format!("{terms:?} terms, {} modules", accounting.modules(memory).len());
        Some(vec![format!("{totals:?}"), counts])
    }

    fn threads(&self, symbolizer: &mut Symbolizer) -> Vec<String> {
        let (memory, mut threads) = (&*self.target, self.target.blocked_threads());
        symbolizer.vm.recover_registers(&mut threads, &symbolizer.mappings, memory);
        let (mut walker, mut frames) = (Walker::new(self.config.clone()), self.frames.borrow_mut());
        let stacks = threads.iter().map(|thread| {
            let raw = symbolizer.blocked_sample(&mut walker, memory, thread);
            let stack = symbolizer.resolve(&raw, memory, &mut frames);
            let process = if stack.in_process { symbolizer.vm.process(&raw, memory) } else { Default::default() };
            format!("{};{}", process.title(), names(&frames, &stack.frames))
        });
        stacks.collect()
    }

    fn process(&self, config: &WalkConfig, address: u64, symbolizer: &mut Symbolizer) -> Option<Vec<String>> {
        let (Symbolizer { vm: runtime, native, mappings }, memory) = (symbolizer, &*self.target);
        let (walker, frames) = (&mut Walker::new(Box::new(*config)), &mut Frames::default());
        let context = &mut Context { memory, mappings, native, frames };
        // Nothing may be known from an earlier input, whose frames are gone.
        runtime.forget_frames();
        let reading = runtime.read_processes(&[address], Some(&ReadBudget::new(1 << 24)), walker, context).pop()??;
        runtime.relations(address, memory);
        runtime.tidy(memory);
        let stack = format!("{};{}", reading.names.title(), names(frames, &reading.stack?));
        Some(vec![stack, format!("{:?} messages", reading.sizes.message_queue_len)])
    }

    fn trace(&self, name: &str, Symbolizer { vm: runtime, native, mappings }: &mut Symbolizer) -> Option<Vec<String>> {
        let callee = runtime.callees(name, ProbeTarget { target: &*self.target, native, mappings }).ok()?.pop()?;
        let calls = callee.callers.iter().filter_map(|&address| runtime.caller(address, name, &*self.target));
        Some(vec![format!("{} has {} callers", callee.name, calls.count())])
    }
}

/// Reads all that the process at `address` holds.
fn holder(accounting: &mut dyn Accounting, memory: &dyn Memory, address: u64) -> Option<Vec<String>> {
    let holder = accounting.holders(memory, &[address], &ReadBudget::new(1 << 24)).pop()??;
    let mut lines =
        vec![format!("{:?} {:?} {:?}", holder.memory, holder.binaries, accounting.trace_heap(memory, holder.at))];
    accounting.tables(memory, holder.at, &mut |table| {
        lines.push(format!("{} {:?}", table.name, accounting.binaries_in(memory, &table, 1000)));
    });
    lines.extend(accounting.messages(memory, holder.at, true).into_iter().filter_map(|message| message.contents));
    Some(lines)
}

/// The address of each of a VM's processes.
fn addresses(vm: &dyn beamsight_runtime::Vm, memory: &dyn Memory) -> Option<Vec<u64>> {
    let table = vm.process_table(memory).ok()?;
    Some(table.list(memory, 0..table.page_count())?.into_iter().map(|entry| entry.address).collect())
}
