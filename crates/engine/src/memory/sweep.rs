//! Reads every process and every table of a VM once, sums them by name, and keeps the largest.

use super::largest::Largest;
use super::resident::{self, Resident};
use super::{BinaryTotals, Reader};
use crate::sweep::PAGES_PER_STEP;
use beamsight_process::{ProcessError, ReadBudget, Result, Target};
use beamsight_profile::{Process, UNKNOWN};
use beamsight_runtime::accounting::{
    self, HeldBinaries, Holder, PersistentTerm, ProcessAt, ProcessMemory, Table, Totals,
};
use foldhash::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

const BATCH: usize = 128;
/// The budget for all queues, lists and trees. It allows for about 200 million messages.
const MAX_READS: u64 = 1 << 29;
/// Past this many names, a process or a table is summed under [`OTHERS`].
const MAX_GROUPS: usize = 4096;
const OTHERS: &str = "(others)";
/// A process that could not be read whole, mostly because it was being collected, is read again for this long. One that is
/// collected all the time takes dozens of attempts, and on a busy machine those may take longer.
const RETRY_TIME: Duration = Duration::from_millis(150);
const LEAST_ATTEMPTS: u32 = 400;
const LONGEST_RETRY_TIME: Duration = Duration::from_millis(600);
const RETRY_PAUSE: Duration = Duration::from_micros(200);
/// A process is read again in the hope of an exact figure until it has given this many more estimates.
const ESTIMATES_FOR_EXACTNESS: u32 = 4;
const MAX_RETRIED: usize = 512;
/// How often the tables of one owner are listed, if it makes or deletes one meanwhile.
const TABLE_ATTEMPTS: usize = 4;

/// How many rows of one table are searched for binaries, and of all tables, before the samples get small.
const SAMPLED_ROWS: u64 = 16_384;
const ALL_SAMPLED_ROWS: u64 = 300_000;
const FEWEST_SAMPLED_ROWS: u64 = 32;
/// Tables are searched whole if their samples leave more binaries than this without a holder, and more than a tenth of all.
const UNHELD_BYTES: u64 = 8 << 20;

/// What binaries that could not be read add to a sum.
const UNREAD: HeldBinaries = HeldBinaries { references: 0, bytes: 0, share: 0, used: 0, is_estimate: true };

/// For a light sweep: the rows of all tables, the attempts at a process, and the groups that are kept.
const LIGHTLY_SAMPLED_ROWS: u64 = 4096;
const LIGHT_ATTEMPTS: u32 = 8;
const LIGHT_GROUPS: usize = 64;

/// How much of the large tables is searched for binaries.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Depth {
    /// Very little, and no pains are taken over anything else. This is for a VM that is watched all the time.
    Light,
    Sampled,
    /// All of them, if the samples do not explain the binaries that the VM counts.
    Whole,
}

/// The processes that have one registered name, or else one initial call.
#[derive(Clone, Default)]
pub struct Group {
    pub name: Arc<str>,
    pub count: u64,
    pub memory: ProcessMemory,
    pub message_queue_len: u64,
    /// The [shares](HeldBinaries::share) of their heaps, and of their mailboxes.
    pub binaries: u64,
    pub queued_binaries: u64,
    /// For a group of [anonymous](Holder::is_anonymous) processes: the oldest function on the stacks of most of them.
    pub function: Option<Arc<str>>,
    /// One of those that wait at the commonest site, if over half do, with its lead in the vote (Boyer and Moore, 1981).
    pub(super) typical: Option<(Holder, u64)>,
}

#[derive(Clone)]
pub struct OwnedTable {
    pub table: Table,
    pub owner: ProcessAt,
    pub owner_names: Rc<Process>,
    pub binaries: Option<HeldBinaries>,
}

/// The tables that have one name.
#[derive(Clone, Default)]
pub struct TableGroup {
    pub name: Arc<str>,
    pub count: u64,
    pub rows: u64,
    pub memory: u64,
    /// Their [share](HeldBinaries::share).
    pub binaries: u64,
}

/// The largest of some kind, with a bound on the size of all others.
pub(super) type Ranked<T> = (Vec<T>, u64);

#[derive(Clone)]
pub(super) struct Sweep {
    pub depth: Depth,
    pub totals: Totals,
    pub resident: Option<Resident>,
    /// By [`weight`], by [`binary_share`], and by the length of their queues.
    pub heaviest: Ranked<Holder>,
    pub binary_holders: Ranked<Holder>,
    pub longest_queues: Ranked<Holder>,
    pub groups: HashMap<Arc<str>, Group>,
    /// By [`OwnedTable::weight`].
    pub tables: Ranked<OwnedTable>,
    pub table_groups: HashMap<Arc<str>, TableGroup>,
    pub table_count: u64,
    pub binaries: BinaryTotals,
    /// Their count and size, and the largest.
    pub persistent_terms: accounting::Part<(u64, u64, Vec<PersistentTerm>)>,
    /// The ids of the processes whose memory or binaries could not be read, and of the owners of which tables may be missing.
    pub unread_processes: HashSet<u64>,
    pub unread_owners: HashSet<u64>,
}

/// A process's share of binaries, in its heap and in its mailbox.
pub(super) fn binary_share(holder: &Holder) -> u64 {
    holder.binaries.map_or(0, |held| held.share).saturating_add(holder.queued_binaries.share)
}

/// A process's memory together with its share of binaries.
pub fn weight(holder: &Holder) -> u64 {
    holder.memory.map_or(0, |memory| memory.total()).saturating_add(binary_share(holder))
}

impl Group {
    pub fn weight(&self) -> u64 {
        self.memory.total().saturating_add(self.binaries).saturating_add(self.queued_binaries)
    }
}

impl OwnedTable {
    /// Its memory together with its share of binaries.
    pub fn weight(&self) -> u64 {
        self.table.memory + self.binaries.map_or(0, |held| held.share)
    }
}

impl TableGroup {
    pub fn weight(&self) -> u64 {
        self.memory.saturating_add(self.binaries)
    }
}

/// The entry for `name`, or that for all others if there are too many.
fn group<'a, T: Default>(groups: &'a mut HashMap<Arc<str>, T>, name: &Arc<str>) -> (Arc<str>, &'a mut T) {
    let name = if groups.len() < MAX_GROUPS || groups.contains_key(name) { name.clone() } else { OTHERS.into() };
    (name.clone(), groups.entry(name).or_default())
}

/// Keeps [`LIGHT_GROUPS`] groups, and none that weighs 0.
fn keep_largest<T>(groups: &mut HashMap<Arc<str>, T>, weight: impl Fn(&T) -> u64) {
    let mut largest = Largest::new(LIGHT_GROUPS);
    groups.drain().for_each(|entry| largest.offer(weight(&entry.1), || entry));
    *groups = largest.finish().0.into_iter().collect();
}

/// A sweep that is under way.
struct Collector {
    sweep: Sweep,
    heaviest: Largest<Holder>,
    binary_holders: Largest<Holder>,
    longest_queues: Largest<Holder>,
    tables: Largest<OwnedTable>,
    rows_left: u64,
}

impl Sweep {
    /// `kept` is how many are kept of each ranking.
    pub fn new(reader: &mut Reader<impl Target>, kept: usize, depth: Depth) -> Result<Self> {
        let totals = reader.accounting.totals(&reader.vm.target);
        let resident = resident::divide(&reader.vm.target, &*reader.accounting, &totals);
        let mut binaries = BinaryTotals::default();
        let mut terms = Largest::new(kept);
        let persistent_terms = reader.accounting.persistent_terms(&reader.vm.target, &mut |term| {
            binaries.persistent_terms.add(&term.binaries);
            terms.offer(term.memory + term.binaries.share, || term);
        });
        let sweep = Self {
            depth,
            totals,
            resident,
            heaviest: Ranked::default(),
            binary_holders: Ranked::default(),
            longest_queues: Ranked::default(),
            groups: HashMap::default(),
            tables: Ranked::default(),
            table_groups: HashMap::default(),
            table_count: 0,
            binaries,
            persistent_terms: persistent_terms.map(|(count, bytes)| (count, bytes, terms.finish().0)),
            unread_processes: HashSet::default(),
            unread_owners: HashSet::default(),
        };
        let [heaviest, binary_holders, longest_queues] = std::array::from_fn(|_| Largest::new(kept));
        let tables = Largest::new(kept);
        let rows_left = if depth == Depth::Light { LIGHTLY_SAMPLED_ROWS } else { ALL_SAMPLED_ROWS };
        let mut collector = Collector { sweep, heaviest, binary_holders, longest_queues, tables, rows_left };
        collector.read_processes(reader)?;
        let Collector { sweep, heaviest, binary_holders, longest_queues, tables, .. } = collector;
        let mut sweep = Self {
            heaviest: heaviest.finish(),
            binary_holders: binary_holders.finish(),
            longest_queues: longest_queues.finish(),
            tables: tables.finish(),
            ..sweep
        };
        match depth {
            Depth::Light => {
                keep_largest(&mut sweep.groups, Group::weight);
                keep_largest(&mut sweep.table_groups, |group| if group.count > 1 { group.weight() } else { 0 });
            }
            Depth::Sampled => {}
            Depth::Whole => sweep.read_tables_whole(reader),
        }
        Ok(sweep)
    }

    /// A few rows of a large table may hold most of its binaries, and a sample then misses them or overrates them. If the sum
    /// of all holders is far from what the VM counts, this searches every row of the tables that have been kept.
    pub fn read_tables_whole(&mut self, reader: &Reader<impl Target>) {
        let Ok(classes) = self.totals.classes else { return };
        if classes.binary.abs_diff(self.binaries.share()) <= UNHELD_BYTES.max(classes.binary / 10) {
            return;
        }
        for owned in self.tables.0.iter_mut().filter(|owned| owned.table.rows > FEWEST_SAMPLED_ROWS) {
            let sampled = owned.binaries.unwrap_or(UNREAD);
            if !sampled.is_estimate {
                continue;
            }
            let Some(whole) = reader.accounting.binaries_in(&reader.vm.target, &owned.table, u64::MAX) else {
                continue;
            };
            let replace = |sum: &mut u64| *sum = sum.saturating_sub(sampled.share) + whole.share;
            replace(&mut self.binaries.tables.share);
            replace(&mut group(&mut self.table_groups, &owned.table.name).1.binaries);
            owned.binaries = Some(whole);
        }
        if self.tables.0.len() as u64 == self.table_count {
            self.binaries.tables.is_estimate =
                self.tables.0.iter().any(|it| it.binaries.is_none_or(|held| held.is_estimate));
        }
    }
}

fn is_whole(holder: &Holder) -> bool {
    holder.memory.is_some()
        && holder.binaries.is_some_and(|held| !held.is_estimate)
        && holder.names.initial_call.is_some()
}

impl Collector {
    fn read_processes(&mut self, reader: &mut Reader<impl Target>) -> Result<()> {
        let budget = &ReadBudget::new(MAX_READS);
        let mut retried = Vec::new();
        let pages = reader.processes.table.page_count();
        for first in (0..pages).step_by(PAGES_PER_STEP as usize) {
            let entries = reader.processes.table.list(&reader.vm.target, first..pages.min(first + PAGES_PER_STEP));
            for batch in entries.ok_or(ProcessError::Exited(reader.vm.target.pid()))?.chunks(BATCH) {
                let addresses = Vec::from_iter(batch.iter().map(|entry| entry.address));
                for holder in reader.accounting.holders(&reader.vm.target, &addresses, budget).into_iter().flatten() {
                    match is_whole(&holder) || retried.len() >= MAX_RETRIED {
                        true => self.add(holder, reader),
                        false => retried.push(holder),
                    }
                }
                (reader.meanwhile)(reader.vm, reader.processes, reader.frames);
            }
        }
        self.retry(retried, reader, budget);
        Ok(())
    }

    fn retry(&mut self, retried: Vec<Holder>, reader: &mut Reader<impl Target>, budget: &ReadBudget) {
        let start = Instant::now();
        // Each with the number of its readings that have given an estimate.
        let mut retried = Vec::from_iter(retried.into_iter().map(|holder| (holder, 0)));
        for attempt in 0.. {
            let is_done = |(holder, estimates): &mut (Holder, u32)| {
                // A long queue takes long to walk.
                let may_improve = *estimates < ESTIMATES_FOR_EXACTNESS && holder.message_queue_len < Some(10_000);
                is_whole(holder) || holder.memory.is_some() && holder.binaries.is_some() && !may_improve
            };
            retried.extract_if(.., is_done).for_each(|(holder, _)| self.add(holder, reader));
            let is_over = start.elapsed() > if attempt < LEAST_ATTEMPTS { LONGEST_RETRY_TIME } else { RETRY_TIME };
            let is_over = is_over || self.sweep.depth == Depth::Light && attempt >= LIGHT_ATTEMPTS;
            // A snapshot has no residency, and never changes.
            if retried.is_empty() || is_over || self.sweep.resident.is_none() {
                break;
            }
            std::thread::sleep(RETRY_PAUSE);
            (reader.meanwhile)(reader.vm, reader.processes, reader.frames);
            retried.retain_mut(|(holder, estimates)| {
                let again = reader.accounting.holders(&reader.vm.target, &[holder.at.address], budget).pop().flatten();
                let Some(mut again) = again.filter(|again| again.at == holder.at) else { return false };
                *estimates += u32::from(again.binaries.is_some());
                // Each part stands alone, so the better one of each is kept.
                again.memory = again.memory.or(holder.memory);
                // A list that a collection tears ends early, so of two estimates the larger is the better.
                let readings = [holder.binaries, again.binaries].into_iter().flatten();
                again.binaries = readings.max_by_key(|held| if held.is_estimate { held.bytes } else { u64::MAX });
                if again.names.initial_call.is_none() {
                    again.names = holder.names.clone();
                }
                *holder = again;
                true
            });
        }
        retried.into_iter().for_each(|(holder, _)| self.add(holder, reader));
    }

    fn add(&mut self, holder: Holder, reader: &Reader<impl Target>) {
        let sweep = &mut self.sweep;
        if holder.memory.is_none() || holder.binaries.is_none() {
            sweep.unread_processes.extend((sweep.unread_processes.len() < MAX_GROUPS).then_some(holder.at.id));
        }
        let held = holder.binaries.unwrap_or(UNREAD);
        sweep.binaries.processes.add(&held);
        sweep.binaries.mailboxes.add(&holder.queued_binaries);

        let name =
            holder.names.name.clone().or_else(|| holder.names.initial_call.clone()).unwrap_or_else(|| UNKNOWN.into());
        let (name, group) = group(&mut sweep.groups, &name);
        (group.name, group.count) = (name, group.count + 1);
        group.memory.add(&holder.memory.unwrap_or(ProcessMemory { is_estimate: true, ..ProcessMemory::default() }));
        group.message_queue_len += holder.message_queue_len.unwrap_or(0);
        group.binaries = group.binaries.saturating_add(held.share);
        group.queued_binaries = group.queued_binaries.saturating_add(holder.queued_binaries.share);
        match &mut group.typical {
            _ if !holder.is_anonymous => {}
            Some((typical, lead)) if typical.site == holder.site => *lead += 1,
            Some((_, lead @ 1..)) => *lead -= 1,
            typical => *typical = Some((holder.clone(), 1)),
        }

        self.heaviest.offer(weight(&holder), || holder.clone());
        self.binary_holders.offer(binary_share(&holder), || holder.clone());
        self.longest_queues.offer(holder.message_queue_len.unwrap_or(0), || holder.clone());
        if holder.owns_tables {
            self.add_tables(&holder, reader);
        }
    }

    fn add_tables(&mut self, owner: &Holder, reader: &Reader<impl Target>) {
        let mut seen = HashSet::default();
        let mut list = || {
            reader.accounting.tables(&reader.vm.target, owner.at, &mut |table| {
                if seen.insert(table.serial) {
                    self.add_table(table, owner, reader);
                }
            })
        };
        if !(0..TABLE_ATTEMPTS).any(|_| list()) {
            self.sweep.unread_owners.insert(owner.at.id);
        }
    }

    fn add_table(&mut self, table: Table, owner: &Holder, reader: &Reader<impl Target>) {
        let sample = (self.rows_left / 8).clamp(FEWEST_SAMPLED_ROWS, SAMPLED_ROWS);
        self.rows_left = self.rows_left.saturating_sub(table.rows.min(sample));
        let binaries = match table.rows {
            0 => Some(HeldBinaries::default()),
            _ => reader.accounting.binaries_in(&reader.vm.target, &table, sample),
        };
        let held = binaries.unwrap_or(UNREAD);
        self.sweep.binaries.tables.add(&held);
        self.sweep.table_count += 1;
        let (name, group) = group(&mut self.sweep.table_groups, &table.name);
        (group.name, group.count, group.rows) = (name, group.count + 1, group.rows.saturating_add(table.rows));
        group.memory = group.memory.saturating_add(table.memory);
        group.binaries = group.binaries.saturating_add(held.share);
        let owned = OwnedTable { table, owner: owner.at, owner_names: owner.names.clone(), binaries };
        self.tables.offer(owned.weight(), || owned);
    }
}
