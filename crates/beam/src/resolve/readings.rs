//! Reads many processes from their saved state, at about a microsecond each.
//!
//! A batch takes three rounds of reads: the headers, what those point to, and the headers again. What was read of a
//! process counts only if its vitals were the same in the first round and the last.
//!
//! Most processes are copies of a few kinds. So a stack is walked and named once, and is then known by its return
//! addresses, and likewise a process's names by their atoms.

use super::BeamVm;
use super::calls::Site;
use crate::monitors;
use crate::process_table::ErlangProcesses;
use crate::processes::header::Header;
use crate::processes::{binaries, dictionary, sizes};
use crate::record::Record;
use crate::structures::{Mfa, PRIMARY_TAG_MASK};
use crate::terms::Terms;
use beamsight_offsets::Field;
use beamsight_process::{BudgetedMemory, CachedMemory, Gathered, Memory, Overlay, ReadBudget};
use beamsight_profile::{FrameId, Process, printable};
use beamsight_runtime::{Activity, Context, Idleness, RawSample, Reading, Relations, Sizes, Walker};
use beamsight_unwinder::beam::record::{SLOTS_BELOW, role};
use foldhash::HashMap;
use std::ops::Range;
use std::rc::Rc;

/// A deeper stack is walked each time that it is read.
const MAX_COPIED_STACK_BYTES: u64 = 16 << 10;
/// The heap is copied along with the stack if their block is no larger than this, and if the process has a dictionary, a
/// monitor or binaries. That is cheaper than reading the few terms of those one by one.
const MAX_COPIED_BLOCK_BYTES: u64 = 13 << 10;
/// Enough for a dictionary as `proc_lib` leaves it, for a registration, and for a monitor with its reference.
const SMALL_STRUCTURE_BYTES: u64 = 144;
/// How many ranges are copied for each process, beside its header.
const RANGES: usize = 5;

/// Each cache is emptied when it has this many entries.
const MAX_CACHED: usize = 8192;
/// How often links and monitors are read, in the hope of two equal results in a row.
const RELATION_ATTEMPTS: usize = 8;

/// What is kept from one batch to the next.
#[derive(Default)]
pub(super) struct Readings {
    table: Option<Rc<ErlangProcesses>>,
    /// The purge epoch in which `stacks` and `sites` were filled. They hold addresses of code.
    epoch: Option<u64>,
    /// By [`stack_key`].
    stacks: HashMap<Box<[u64]>, SavedStack>,
    /// By the address at which a waiting process resumes.
    sites: HashMap<u64, Rc<Site>>,
    /// By the atom of the registered name, or 0, and the initial call.
    names: HashMap<(u64, Option<Mfa>), Rc<Process>>,
    /// Room for a key, so that a lookup needs no allocation.
    key: Vec<u64>,
}

impl Readings {
    pub fn forget_frames(&mut self) {
        *self = Self { table: self.table.take(), ..Self::default() };
    }
}

#[derive(Clone)]
struct SavedStack {
    /// Root first.
    frames: Rc<[FrameId]>,
    /// What it means if the process is waiting.
    site: Rc<Site>,
}

/// One process, while it is read.
#[derive(Clone, Copy)]
struct Subject<'a> {
    header: Header<'a>,
    /// The VM's memory, with what has been copied for this process.
    memory: &'a dyn Memory,
    /// As much of its stack as was copied.
    stack: &'a [[u8; 8]],
}

impl BeamVm {
    pub(super) fn table(&mut self, memory: &dyn Memory) -> Option<Rc<ErlangProcesses>> {
        if self.readings.table.is_none() {
            self.readings.table = ErlangProcesses::new(&self.vm, memory).ok().map(Rc::new);
        }
        self.readings.table.clone()
    }

    /// See [`beamsight_runtime::Inspect::read_processes`].
    pub(crate) fn read_batch(
        &mut self,
        addresses: &[u64],
        budget: Option<&ReadBudget>,
        walker: &mut Walker,
        context: &mut Context,
    ) -> Vec<Option<Reading>> {
        let live = context.memory;
        let Some(table) = self.table(live) else { return vec![None; addresses.len()] };
        let headers = table.layout.copy(live, addresses);
        let ranges = |index| headers.get(index).map_or([const { 0..0 }; RANGES], |it| ranges(it, budget.is_some()));
        let mut ranges = Vec::from_iter((0..addresses.len()).flat_map(ranges));
        ranges.push(self.vm.validated.epoch.map_or(0..0, |epoch| epoch..epoch + 8));
        let copies = Gathered::read(live, &ranges);
        self.forget_old_code(copies.number(ranges.len() - 1));

        let rest = &CachedMemory::new(live);
        let mut binaries = binaries::Count::new(live, self.vm.binary_form(), budget.map_or(0, |_| addresses.len()));
        let mut read = |index: usize| {
            let header = headers.get(index)?;
            let copy = |part: usize| match part {
                RANGES => (header.address, header.bytes),
                _ => (ranges[RANGES * index + part].start, copies.get(RANGES * index + part).unwrap_or_default()),
            };
            let copies: [_; RANGES + 1] = std::array::from_fn(copy);
            let (start, block) = copies[0];
            let stack = block.get(header.stack().start.wrapping_sub(start) as usize..).unwrap_or_default();
            let subject = Subject { header, memory: &Overlay { copies: &copies, rest }, stack: stack.as_chunks().0 };
            if let Some(reads) = budget {
                binaries.add_heaps(index, &BudgetedMemory { memory: subject.memory, reads }, header);
            }
            Some(self.read_one(subject, &table, budget, walker, context))
        };
        let mut readings = Vec::from_iter((0..addresses.len()).map(&mut read));

        let binaries = binaries.finish();
        let again = table.layout.copy(live, addresses);
        for (index, reading) in readings.iter_mut().enumerate() {
            let (Some(before), Some(own)) = (headers.get(index), reading.as_mut()) else { continue };
            let after = again.get(index).filter(|after| after.pid() == before.pid());
            let held = budget.and(after).and_then(|after| binaries.in_heaps(index, before, after));
            own.sizes.binary_bytes = held.filter(|held| !held.is_estimate).map(|held| held.bytes);
            match after {
                None => *reading = None,
                Some(after) if after.vitals() == own.vitals && before.is_state_saved() => {}
                Some(after) => drop_what_may_be_foreign(own, before, after),
            }
        }
        readings
    }

    /// `epoch` is the purge epoch now. If that is not known, any code may be gone.
    fn forget_old_code(&mut self, epoch: Option<u64>) {
        let readings = &mut self.readings;
        if std::mem::replace(&mut readings.epoch, epoch) != epoch
            || epoch.is_none()
            || readings.stacks.len() >= MAX_CACHED
        {
            readings.stacks.clear();
            readings.sites.clear();
        }
        if readings.names.len() >= MAX_CACHED {
            readings.names.clear();
        }
    }

    fn read_one(
        &mut self,
        subject: Subject,
        table: &ErlangProcesses,
        budget: Option<&ReadBudget>,
        walker: &mut Walker,
        context: &mut Context,
    ) -> Reading {
        let Subject { header, memory, stack } = subject;
        let vitals = header.vitals();
        let saved = header.is_state_saved().then(|| self.saved_stack_of(subject, walker, context));
        let site = saved.as_ref().filter(|_| vitals.activity == Activity::Waiting).map(|saved| &*saved.site);
        let words = stack.iter().map(|&word| u64::from_le_bytes(word));
        let call = site.and_then(|it| it.call(header, words, &Terms { memory, vm: &self.vm }, table, context.memory));
        let idleness = match site {
            Some(Site::Loop) => Idleness::AtRest,
            Some(_) if call.is_none() => Idleness::UnlessItRuns,
            _ => Idleness::Busy,
        };
        Reading {
            vitals,
            state: header.status(),
            marker: header.marker(),
            names: self.names_of(subject, walker),
            stack: saved.map(|saved| saved.frames),
            idleness,
            call,
            gvl: None,
            sizes: budget.map_or(Sizes::default(), |reads| sizes_of(&BudgetedMemory { memory, reads }, header)),
        }
    }

    fn saved_stack_of(&mut self, subject: Subject, walker: &mut Walker, context: &mut Context) -> SavedStack {
        let has_key = stack_key(subject, &mut self.readings.key);
        if let Some(known) = self.readings.stacks.get(&*self.readings.key).filter(|_| has_key) {
            return known.clone();
        }
        let raw = walker.process(subject.memory, subject.header.address);
        let frames: Rc<[FrameId]> = self.parked_stack(&Record::new(&raw), context).into();
        let saved = SavedStack { site: self.site_of(&raw, &frames, context), frames };
        if has_key {
            self.readings.stacks.insert(self.readings.key[..].into(), saved.clone());
        }
        saved
    }

    /// `frames` is the stack that `raw` has.
    fn site_of(&mut self, raw: &RawSample, frames: &[FrameId], context: &Context) -> Rc<Site> {
        let resumes_at = Record::new(raw).roles[role::SAVED_PC];
        if let Some(known) = self.readings.sites.get(&resumes_at.address) {
            return known.clone();
        }
        let (memory, vm) = (context.memory, &self.vm);
        let mut has_clause = || {
            let module = self.functions.module(memory, vm, Some(resumes_at).filter(|it| it.module != 0)?)?;
            let analysis = module.analysis(memory, vm, module.function(resumes_at.address)?)?;
            Some(analysis.receives.iter().any(|receive| receive.head.contains(&resumes_at.address)))
        };
        let function = frames.iter().map(|&id| context.frames.get(id)).rfind(|frame| frame.kind.is_function());
        let site = Rc::new(Site::new(function.map_or("", |frame| &frame.name), || has_clause() == Some(true)));
        // Outside a module, one address serves many functions.
        if resumes_at.module != 0 {
            self.readings.sites.insert(resumes_at.address, site.clone());
        }
        site
    }

    fn names_of(&mut self, Subject { header, memory, .. }: Subject, walker: &mut Walker) -> Rc<Process> {
        let dictionary = if header.is_collecting() { 0 } else { header.or_zero(Field::ProcessDictionary) };
        let look_up = |key| dictionary::get(memory, dictionary, key);
        if header.is_state_saved() && look_up(self.identities.label_key).is_some_and(|label| label != 0) {
            let raw = walker.process(memory, header.address);
            return Process { pid: None, ..self.process(&raw, memory) }.into();
        }
        let name = header.name(memory);
        let initial_call = dictionary::initial_call(memory, header, self.identities.initial_call_key);
        let (vm, functions) = (&self.vm, &mut self.functions);
        let names = self.readings.names.entry((name, initial_call)).or_insert_with(|| {
            let name = Terms { memory, vm }.atom(name).map(|name| printable(&name).into());
            let initial_call = initial_call.and_then(|mfa| functions.name(memory, vm, mfa));
            Process { name, initial_call, ..Process::default() }.into()
        });
        names.clone()
    }

    /// See [`beamsight_runtime::Inspect::relations`]. A busy server is never still, so its vitals cannot vouch for them.
    pub(crate) fn read_relations(&mut self, address: u64, live: &dyn Memory) -> Option<Relations> {
        let table = self.table(live)?;
        let read = || {
            let addresses = [address];
            let headers = table.layout.copy(live, &addresses);
            monitors::relations(&Terms { memory: &CachedMemory::new(live), vm: &self.vm }, headers.get(0)?)
        };
        let mut last = read()?;
        for _ in 0..RELATION_ATTEMPTS {
            if std::mem::replace(&mut last, read()?) == last {
                return Some(last);
            }
        }
        None
    }
}

/// All but its binaries, which are counted for a whole batch.
fn sizes_of(memory: &BudgetedMemory, header: Header) -> Sizes {
    let (message_queue_len, parts) = sizes::of(memory, header, |_| {});
    let memory_is_estimate = parts.is_some_and(|parts| parts.is_estimate);
    Sizes { message_queue_len, memory: parts.map(|parts| parts.total()), memory_is_estimate, binary_bytes: None }
}

/// What to copy of a process: its stack first, and then the structures that reading it is likely to need.
fn ranges(header: Header, with_sizes: bool) -> [Range<u64>; RANGES] {
    let small = |address: u64| if address == 0 { 0..0 } else { address..address.saturating_add(SMALL_STRUCTURE_BYTES) };
    let dictionary = header.or_zero(Field::ProcessDictionary);
    let (block, stack) = (header.block(), header.stack());
    let has_binaries = with_sizes && header.off_heap_lists().is_some_and(|lists| lists != [0, 0]);
    let needs_heap = dictionary != 0 || header.monitor_tree() != 0 || has_binaries;
    let start = if needs_heap && block.end.wrapping_sub(block.start) <= MAX_COPIED_BLOCK_BYTES {
        block.start
    } else {
        stack.start.saturating_sub(8 * u64::from(SLOTS_BELOW))
    };
    let end = stack.end.min(stack.start.saturating_add(MAX_COPIED_STACK_BYTES));
    let links = if with_sizes { header.link_tree() } else { 0 };
    [start..end, small(dictionary), small(header.registration()), small(header.monitor_tree()), small(links)]
}

/// Puts in `key` all that decides a saved stack's frames. Returns false if the stack was not copied whole.
fn stack_key(Subject { header, stack, .. }: Subject, key: &mut Vec<u64>) -> bool {
    let extent = header.stack();
    key.clear();
    key.extend([header.or_zero(Field::ProcessPc), (header.activity() == Activity::Running).into()]);
    // A process that has yet to start has `current` pointing at its own initial call.
    match header.or_zero(Field::ProcessCurrent) {
        own if own.wrapping_sub(header.address) < header.layout.bytes => key.extend(header.initial_call()),
        other => key.extend([other, 0, 0]),
    }
    for (slot, &word) in stack.iter().enumerate() {
        let word = u64::from_le_bytes(word);
        // Saved frame pointers are tagged as return addresses are, but point into the stack.
        if word & PRIMARY_TAG_MASK == 0 && !(extent.start..=extent.end).contains(&word) {
            key.extend([word, slot as u64]);
        }
    }
    extent.end.wrapping_sub(extent.start) == 8 * stack.len() as u64
}

/// For a process that may have run between the headers `before` and `after`: drops what was read from memory that it
/// may have freed, and that may be another process's by now.
fn drop_what_may_be_foreign(reading: &mut Reading, before: Header, after: Header) {
    let has_dictionary = before.or_zero(Field::ProcessDictionary) != 0;
    let was_collected = before.block() != after.block() || before.is_collecting() || after.is_collecting();
    let mut names = (*reading.names).clone().without_label();
    names.initial_call.take_if(|_| has_dictionary && was_collected);
    names.name.take_if(|_| before.registration() != after.registration());
    reading.names = names.into();
    reading.stack = None;
    reading.call = None;
    reading.idleness = Idleness::Busy;
}
