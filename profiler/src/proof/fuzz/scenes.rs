//! The memory of real VMs. A scene is one piece of work on one of them, which an input chooses and then disturbs.

use super::edits::{self, Edited};
use crate::native::Libraries;
use crate::profile::{FrameId, Frames};
use crate::proof::{Inspector, Snapshot};
use crate::resolve::Resolver;
use crate::runtime::{self, Context, Runtime, Tables};
use crate::sample::Walker;
use crate::target::{Source, Target};
use crate::trace::Code;
use crate::{Error, beam, ruby};
use beamsight_offsets::AnyTable;
use beamsight_unwinder::{Runtime as Kind, Subject};
use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Mutex;

const PAGE: u64 = 4096;
/// The newest of a VM's processes are its workload's.
const PROCESSES: usize = 12;
const SAMPLES_APART: usize = 25;

type Work = dyn Fn(&Vm, &mut Resolver) -> Vec<String>;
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

fn add(name: String, memory: Rc<dyn Source>, work: impl Fn() -> Vec<String> + 'static) {
    let places = edits::places(&*memory, || drop(work()));
    let play = move |input: &[u8]| edits::with(input, &places, &*memory, &work);
    SCENES.with_borrow_mut(|scenes| scenes.push((name, Box::new(play))));
}

/// Adds walks of threads that are in JIT code.
pub fn add_snapshot(path: &Path) -> std::io::Result<()> {
    let snapshot = Rc::new(serde_json::from_slice::<Snapshot>(&std::fs::read(path)?)?);
    for (memory, registers) in snapshot.moments(SAMPLES_APART) {
        let (memory, snapshot) = (Rc::new(Edited(memory)), snapshot.clone());
        add("sample".into(), memory.clone(), move || snapshot.stack(&*memory, registers).unwrap_or_default());
    }
    Ok(())
}

/// Adds all that is done with a VM, which the caller has stopped.
pub fn add_vm(pid: u32) -> Result<(), Error> {
    let Inspector { mut target, mut resolver, mut libraries, .. } = Inspector::attach(pid, None)?;
    target.stand_in = Some(Box::new(Edited(Pages { target: Target::open(pid)?, known: Mutex::default() })));
    resolver.native.update(&target, &resolver.mappings, &mut libraries);
    resolver.runtime.catch_up(&target);
    let (title, kind) = (resolver.runtime.title(), resolver.runtime.kind());
    let own = resolver.runtime.details(&target).json["table"].clone();
    let table = AnyTable::built_in().into_iter().find(|table| own == table.name());
    let mut processes = resolver.runtime.census(&target)?.addresses(&target).unwrap_or_default();
    processes.sort_by_key(|&address| std::cmp::Reverse(target.word(address, 0).map(|id| id as u32)));
    processes.truncate(PROCESSES);

    let (target, subject) = (Rc::new(target), resolver.describe());
    let vm = Rc::new(Vm { target, libraries, subject, resolver: Some(resolver).into(), frames: RefCell::default() });
    let scene = |name: &str, work: Box<Work>| {
        let vm = vm.clone();
        add(format!("{name} of {title}"), vm.target.clone(), move || vm.afresh(&*work));
    };
    let tables = Tables::from_file(None)?;
    scene("attach", Box::new(move |vm, resolver| vm.attach(kind, &tables, resolver)));
    scene("census", Box::new(Vm::census));
    scene("threads", Box::new(Vm::threads));
    if kind == Kind::Beam {
        scene("trace", Box::new(|vm, resolver| vm.trace("driver:answer/1", resolver).unwrap_or_default()));
    }
    for address in processes {
        scene("process", Box::new(move |vm, resolver| vm.process(&vm.subject, address, resolver).unwrap_or_default()));
    }
    let Some(table) = table else { return Ok(()) };
    let play = move |input: &[u8]| {
        vm.afresh(|vm, resolver| vm.attach(kind, &Tables::only(edited(table.clone(), input)), resolver))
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

/// A process that is stopped, each of whose pages is fetched once.
struct Pages {
    target: Target,
    known: Mutex<foldhash::HashMap<u64, Option<Vec<u8>>>>,
}

impl Source for Pages {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let (page, offset) = (address / PAGE * PAGE, (address % PAGE) as usize);
        if offset + into.len() > PAGE as usize {
            return self.target.read(address, into);
        }
        let mut known = self.known.lock().ok()?;
        let bytes = known.entry(page).or_insert_with(|| self.target.bytes(page, PAGE as usize)).as_ref()?;
        into.copy_from_slice(&bytes[offset..][..into.len()]);
        Some(())
    }
}

struct Vm {
    target: Rc<Target>,
    libraries: Libraries,
    subject: Box<Subject>,
    resolver: RefCell<Option<Resolver>>,
    /// Those of threads. They stay, since the resolver remembers the ids of native ones.
    frames: RefCell<Frames>,
}

fn names(frames: &Frames, stack: &[FrameId]) -> String {
    Vec::from_iter(stack.iter().map(|&frame| frames.get(frame).label(true))).join(";")
}

impl Vm {
    /// Runs `work` with a resolver that remembers nothing.
    fn afresh(&self, work: impl Fn(&Self, &mut Resolver) -> Vec<String>) -> Vec<String> {
        let Resolver { runtime, native, mappings } = self.resolver.take().expect("scenes take turns");
        let runtime: Box<dyn Runtime> = match (runtime as Box<dyn std::any::Any>).downcast::<beam::Resolver>() {
            Ok(used) => Box::new(beam::Resolver::new(used.vm)),
            Err(used) => Box::new(ruby::Resolver::new(used.downcast::<ruby::Resolver>().expect("it is no BEAM").vm)),
        };
        let mut resolver = Resolver { runtime, native, mappings };
        let result = work(self, &mut resolver);
        self.resolver.replace(Some(resolver));
        result
    }

    /// What passes the proofs is then used.
    fn attach(&self, kind: Kind, tables: &Tables, resolver: &mut Resolver) -> Vec<String> {
        let runtime = match runtime::try_attach(&self.target, kind, tables) {
            Ok(Some(runtime)) => runtime,
            other => return Vec::from_iter(other.err().map(|error| error.to_string())),
        };
        let (title, proved) = (runtime.title(), std::mem::replace(&mut resolver.runtime, runtime));
        let (subject, memory) = (resolver.describe(), &*self.target);
        let addresses = resolver.runtime.census(memory).ok().and_then(|census| census.addresses(memory));
        let process = addresses.and_then(|all| self.process(&subject, *all.first()?, resolver));
        resolver.runtime = proved;
        [title].into_iter().chain(process.into_iter().flatten()).collect()
    }

    fn census(&self, resolver: &mut Resolver) -> Vec<String> {
        let (runtime, memory) = (&mut resolver.runtime, &*self.target);
        runtime.catch_up(memory);
        runtime.has_new_code(memory);
        let addresses = runtime.census(memory).ok().and_then(|census| census.addresses(memory));
        vec![runtime.details(memory).json.to_string(), format!("{} listed", addresses.unwrap_or_default().len())]
    }

    fn threads(&self, resolver: &mut Resolver) -> Vec<String> {
        let (memory, mut threads) = (&*self.target, self.target.resting_threads());
        resolver.runtime.complete(&mut threads, &resolver.mappings, memory);
        let (mut walker, mut frames) = (Walker::new(self.subject.clone()), self.frames.borrow_mut());
        let stacks = threads.iter().map(|thread| {
            let raw = resolver.resting_record(&mut walker, memory, &self.libraries, thread);
            let stack = resolver.resolve(&raw, memory, &mut frames);
            let process = if stack.in_process { resolver.runtime.process(&raw, memory) } else { Default::default() };
            format!("{};{}", process.title(), names(&frames, &stack.frames))
        });
        stacks.collect()
    }

    fn process(&self, subject: &Subject, address: u64, resolver: &mut Resolver) -> Option<Vec<String>> {
        let (Resolver { runtime, native, mappings }, memory) = (resolver, &*self.target);
        let facts = runtime.census(memory).ok()?.facts(memory, address)?;
        let (raw, frames) = (Walker::new(Box::new(*subject)).process(memory, address), &mut Frames::default());
        let stack = runtime.parked(&raw, false, &mut Context { memory, mappings, native, frames });
        let title = runtime.process(&raw, memory).title().to_owned();
        runtime.tidy(memory);
        Some(vec![format!("{title};{}", names(frames, &stack)), format!("{:?} messages", facts.message_queue_len)])
    }

    fn trace(&self, name: &str, Resolver { runtime, native, mappings }: &mut Resolver) -> Option<Vec<String>> {
        let callee = runtime.callees(name, Code { target: &self.target, native, mappings }).ok()?.pop()?;
        let calls = callee.callers.iter().filter_map(|&address| runtime.caller(address, name, &*self.target));
        Some(vec![format!("{} has {} callers", callee.name, calls.count())])
    }
}
