//! Which processes of one VM each part of a tick reads.
//!
//! During a tick each process is in exactly one of the [`Sets`], or is cold, and it moves only between ticks. Each of those
//! groups has its own [`Plan`]. So a process in the wrong group is counted with less precision, but is still counted right.

use super::WallSample;
use super::chains::Chain;
use super::pace::Tick;
use super::pages::{Digest, Pages};
use super::plan::Plan;
use super::sets::{Member, Set, Sets};
use super::stand_ins::StandIns;
use super::visits::{Visit, Visitor};
use crate::attached::AttachedVm;
use crate::sweep::{PAGES_PER_STEP, ProcessReader};
use beamsight_process::clock::now_ns;
use beamsight_process::{ProcessError, Result};
use beamsight_profile::Frames;
use beamsight_runtime::{Entry, Idleness, Walker};
use foldhash::{HashMap, HashSet};

/// How many processes are read together. A large batch is cheaper, but takes long enough to miss short states, so those
/// that are likely to have changed are read a few at a time.
const QUIET_BATCH: usize = 32;
const BUSY_BATCH: usize = 4;
const FIRST_SWEEP_BATCH: usize = 256;

/// The first sweep makes this many processes of each [kind](beamsight_runtime::Vitals::kind) warm.
const WARM_OF_EACH_KIND: u32 = 16;
/// When frames are forgotten, so is it that a process has run, if that was this long ago. A recording that never ends
/// would otherwise come to show every process that has ever run.
const MEMORY_OF_RUNNING_NS: u64 = 60_000_000_000;

pub(super) struct Population {
    pub visitor: Visitor,
    /// The timer's samples, for as long as a chain may need them.
    pub samples: Vec<WallSample>,
    pub stand_ins: StandIns,
    /// When the stacks of the blocked threads may next be read.
    pub next_blocked_ns: u64,
    sets: Sets,
    pages: Pages,
    plans: Plans,
    /// As [`Member::timed_until_ns`], shared by all the young, since most are seen only once.
    young_timed_until_ns: u64,
    /// The slots that were taken during the last tick, after its young had been read.
    born_late: Vec<u64>,
    this_tick: ThisTick,
    random: fastrand::Rng,
}

struct Plans {
    /// Indexed by [`Set`].
    sets: [Plan; 3],
    occupied_pages: Plan,
    empty_pages: Plan,
}

/// What one part of a tick leaves for the next.
#[derive(Default)]
struct ThisTick {
    has_read_young: bool,
    /// The slots that are about to be taken, or have been during this tick. They count as young.
    upcoming: HashSet<u64>,
    /// The hot processes that have been chosen and are still to be read, and the probability with which they were.
    hot: (Vec<u64>, f64),
    /// Each process that has been looked at, with the set that it was in.
    visited: Vec<(Option<Set>, Visit)>,
}

impl Population {
    /// Makes the first sweep, which looks at every process. Only against that can a later look show that one has run.
    pub fn new(vm: &mut AttachedVm, shows_idle: bool, frames: &mut Frames) -> Result<Self> {
        let mut population = Self {
            visitor: Visitor::new(ProcessReader::new(vm)?, shows_idle),
            samples: Vec::new(),
            stand_ins: StandIns::default(),
            next_blocked_ns: 0,
            sets: Sets::default(),
            pages: Pages::default(),
            plans: Plans {
                sets: [Plan::new(10_000.0, 1.0), Plan::new(10_000.0, 1.0), Plan::new(1000.0, 1.0)],
                occupied_pages: Plan::new(20_000.0, 1.0),
                empty_pages: Plan::new(3000.0, 0.02),
            },
            young_timed_until_ns: 0,
            born_late: Vec::new(),
            this_tick: ThisTick::default(),
            random: fastrand::Rng::new(),
        };
        population.visitor.reader.table.births(&vm.target);
        let page_count = population.visitor.reader.table.page_count();
        let mut kinds = HashMap::default();
        for first in (0..page_count).step_by(PAGES_PER_STEP as usize) {
            let entries =
                population.visitor.reader.table.list(&vm.target, first..page_count.min(first + PAGES_PER_STEP));
            let mut digests = HashMap::<u64, Vec<Digest>>::default();
            for batch in entries.ok_or(ProcessError::Exited(vm.target.pid))?.chunks(FIRST_SWEEP_BATCH) {
                population.sort_in(batch, &mut kinds, &mut digests, vm, frames);
            }
            digests.into_iter().for_each(|(page, digests)| population.pages.add(page, &digests));
        }
        Ok(population)
    }

    /// For the first sweep: decides which of a batch are watched. `kinds` counts the processes of each kind so far, and
    /// `digests` gets those of the batch, by page.
    fn sort_in(
        &mut self,
        batch: &[Entry],
        kinds: &mut HashMap<u64, u32>,
        digests: &mut HashMap<u64, Vec<Digest>>,
        vm: &mut AttachedVm,
        frames: &mut Frames,
    ) {
        let visitor = &mut self.visitor;
        let all_vitals = visitor.reader.table.vitals(&vm.target, &Vec::from_iter(batch.iter().map(|it| it.address)));
        let found = Vec::from_iter(batch.iter().zip(all_vitals).filter_map(|(entry, vitals)| Some((entry, vitals?))));
        let unsure = found.iter().filter(|(_, vitals)| !visitor.looks_idle(*vitals, false));
        let unsure = Vec::from_iter(unsure.map(|(entry, _)| entry.address));
        let readings = visitor.reader.read(vm, &unsure, None, frames).into_iter().flatten();
        let busy = HashSet::from_iter(readings.filter(|it| it.idleness == Idleness::Busy).map(|it| it.vitals.id));

        for (&Entry { slot, address }, vitals) in found {
            let is_idle = !busy.contains(&vitals.id);
            let digest = Digest::new(vitals, false, is_idle && !visitor.shows_idle);
            digests.entry(visitor.reader.table.page_of(slot)).or_default().push(digest);
            let is_rare = !self.sets.is_full(Set::Warm) && {
                let count = kinds.entry(vitals.kind).or_default();
                *count += 1;
                *count <= WARM_OF_EACH_KIND
            };
            if !is_idle || is_rare {
                let member = Member { address: Some(address), vitals: Some(vitals), ..Member::default() };
                self.sets.place(slot, Some(if is_idle { Set::Warm } else { Set::Hot }), member);
            }
        }
    }

    /// About how many cold processes the VM has.
    pub fn size(&self) -> usize {
        self.pages.processes()
    }

    pub fn take_config(&mut self, vm: &AttachedVm) {
        self.visitor.reader.walker = Walker::new(vm.walk_config());
    }

    pub fn forget_frames(&mut self) {
        self.visitor.chains.clear();
        self.samples.clear();
        self.stand_ins = StandIns::default();
        for member in self.sets.members_mut() {
            member.seen = None;
            member.has_run &= member.active_ns + MEMORY_OF_RUNNING_NS > now_ns();
        }
    }

    /// Keeps a sample of the timer for the chains. The process in `slot` was running, and so is worth watching.
    pub fn add_sample(&mut self, sample: WallSample, slot: Option<u64>) {
        if let Some(slot) =
            slot.filter(|slot| !self.sets[Set::Young].contains_key(slot) && !self.sets.is_full(Set::Hot))
        {
            let known = self.sets.get(slot).cloned().unwrap_or_default();
            self.sets.place(slot, Some(Set::Hot), Member { has_run: true, active_ns: sample.time_ns, ..known });
        }
        self.samples.push(sample);
    }

    /// The first part of a tick, just before the beat: reads the processes whose chains are likely to end in one that is
    /// running. Returns whether any does.
    pub fn read_timed(&mut self, tick: &Tick, vm: &mut AttachedVm, frames: &mut Frames) -> bool {
        let first_chain = self.visitor.chains.len();
        if self.young_timed_until_ns > tick.start_ns {
            self.read_young(tick, vm, frames);
        }
        let hot = &self.sets[Set::Hot];
        let for_young_ns = self.plans.sets[Set::Young as usize].cost_ns(self.sets[Set::Young].len());
        let allowance_ns = tick.busy_allowance_ns - for_young_ns.min(tick.busy_allowance_ns / 2.0);
        let draw = self.plans.sets[Set::Hot as usize].draw(hot.len(), allowance_ns, &mut self.random);
        let chosen = draw.indices.iter().filter_map(|&index| Some(*hot.get_index(index)?.0));
        let (timed, later): (Vec<_>, _) = chosen.partition(|slot| hot[slot].timed_until_ns > tick.start_ns);
        self.this_tick.hot = (later, draw.probability);
        self.read_set(Set::Hot, &timed, tick, draw.probability, vm, frames);
        self.visitor.chains[first_chain..].iter().any(Chain::needs_beat)
    }

    /// Just after the beat: see [`Chain::check_again`].
    pub fn check_again(&mut self, tick: &Tick, vm: &mut AttachedVm, frames: &mut Frames) {
        let Visitor { chains, reader, .. } = &mut self.visitor;
        let chains = chains.iter_mut().filter(|chain| chain.until_ns >= tick.start_ns && chain.needs_beat());
        Chain::check_again(chains.collect(), tick, reader, vm, frames);
    }

    /// The last part of a tick: reads the others, and then moves processes between the sets.
    pub fn read_rest(&mut self, tick: &Tick, vm: &mut AttachedVm, frames: &mut Frames) {
        if !self.this_tick.has_read_young {
            self.read_young(tick, vm, frames);
        }
        let (hot, probability) = std::mem::take(&mut self.this_tick.hot);
        self.read_set(Set::Hot, &hot, tick, probability, vm, frames);

        // Where the quiet are shown, their times should be as precise as those of the busy.
        let allowance_ns = tick.quiet_allowance_ns + if self.visitor.shows_idle { tick.busy_allowance_ns } else { 0.0 };
        let warm = &self.sets[Set::Warm];
        let draw = self.plans.sets[Set::Warm as usize].draw(warm.len(), allowance_ns / 2.0, &mut self.random);
        let chosen = Vec::from_iter(draw.indices.iter().filter_map(|&index| Some(*warm.get_index(index)?.0)));
        self.read_set(Set::Warm, &chosen, tick, draw.probability, vm, frames);
        self.read_cold(tick, allowance_ns - draw.cost_ns, vm, frames);

        for (set, (slot, member)) in std::mem::take(&mut self.this_tick).visited {
            self.place(slot, self.sets.next(set, &member, tick.start_ns), member);
        }
        for seen in std::mem::take(&mut self.visitor.callees) {
            if self.sets.get(seen.slot).is_none() {
                let (slot, address, vitals) = (seen.slot, Some(seen.address), Some(seen.reading.vitals));
                let member =
                    Member { address, vitals, seen: Some(seen), active_ns: tick.start_ns, ..Member::default() };
                self.place(slot, Some(Set::Hot), member);
            }
        }
    }

    /// A live process that is left cold must be in a page that counts as occupied. One that was watched until now also
    /// needs a digest there, or its next reading would conclude that it has run.
    fn place(&mut self, slot: u64, set: Option<Set>, member: Member) {
        let digest = self.digest(&member).filter(|_| self.sets.get(slot).is_some());
        if !self.sets.place(slot, set, member) && (set.is_some() || digest.is_some()) {
            self.pages.add(self.visitor.reader.table.page_of(slot), digest.as_slice());
        }
    }

    /// `None` for a process that has exited.
    fn digest(&self, member: &Member) -> Option<Digest> {
        Some(Digest::new(member.vitals?, member.has_run, member.is_idle && !self.visitor.shows_idle))
    }

    fn read_young(&mut self, tick: &Tick, vm: &mut AttachedVm, frames: &mut Frames) {
        // Most die at once, and their slots are neighbours. So looking up all of them costs far less than reading a few.
        let births = self.visitor.reader.table.births(&vm.target);
        let earlier = self.sets[Set::Young].len();
        let born = self.born_late.drain(..).chain(births.born);
        let slots = Vec::from_iter(self.sets[Set::Young].keys().copied().chain(born));
        let addresses = self.visitor.reader.table.look_up(&vm.target, &slots);
        let read_already = HashSet::from_iter(self.this_tick.visited.iter().map(|(_, (slot, _))| *slot));
        for (index, (slot, address)) in slots.into_iter().zip(addresses).enumerate() {
            if index < earlier && address.is_none() {
                self.place(slot, None, Member::default());
            } else if index >= earlier && address.is_some() && !read_already.contains(&slot) {
                self.place(slot, Some(Set::Young), Member::newborn(address, tick.start_ns));
            }
        }
        self.this_tick.upcoming = births.upcoming.into_iter().filter(|&slot| self.sets.get(slot).is_none()).collect();
        self.this_tick.has_read_young = true;

        let slots = Vec::from_iter(self.sets[Set::Young].keys().chain(&self.this_tick.upcoming).copied());
        let draw =
            self.plans.sets[Set::Young as usize].draw(slots.len(), tick.busy_allowance_ns / 2.0, &mut self.random);
        let chosen = Vec::from_iter(draw.indices.iter().map(|&index| slots[index]));
        let first = self.this_tick.visited.len();
        self.read_set(Set::Young, &chosen, tick, draw.probability, vm, frames);
        let timed = self.this_tick.visited[first..].iter().map(|(_, (_, member))| member.timed_until_ns);
        self.young_timed_until_ns = timed.fold(self.young_timed_until_ns, u64::max);
    }

    /// Reads the members of `set` that are in `slots`, each of which was chosen with this `probability`.
    fn read_set(
        &mut self,
        set: Set,
        slots: &[u64],
        tick: &Tick,
        probability: f64,
        vm: &mut AttachedVm,
        frames: &mut Frames,
    ) {
        let started_ns = now_ns();
        let unborn = (set == Set::Young).then(|| Member::newborn(None, started_ns));
        let visits =
            slots.iter().filter_map(|&slot| Some((slot, self.sets[set].get(&slot).or(unborn.as_ref())?.clone())));
        let (mut busy, mut quiet): (Vec<Visit>, Vec<Visit>) = visits.partition(|(_, member)| member.is_busy);
        // Read in the order of their births, the young would each be caught a little younger than the one before.
        self.random.shuffle(&mut busy);
        for batch in quiet.chunks_mut(QUIET_BATCH).chain(busy.chunks_mut(BUSY_BATCH)) {
            tick.check_deadline();
            self.visitor.visit(batch, tick.weight_ns / probability, &self.sets, vm, frames);
        }
        self.this_tick.visited.extend(quiet.into_iter().chain(busy).map(|visit| (Some(set), visit)));
        self.plans.sets[set as usize].note(slots.len(), now_ns() - started_ns);
    }

    fn read_cold(&mut self, tick: &Tick, allowance_ns: f64, vm: &mut AttachedVm, frames: &mut Frames) {
        let page_count = self.visitor.reader.table.page_count() as usize;
        let of_occupied = self.plans.occupied_pages.draw(self.pages.len(), 0.9 * allowance_ns, &mut self.random);
        let of_all = self.plans.empty_pages.draw(page_count, 0.1 * allowance_ns, &mut self.random);
        let occupied = Vec::from_iter(of_occupied.indices.iter().filter_map(|&index| self.pages.number(index)));
        let empty =
            Vec::from_iter(of_all.indices.iter().map(|&page| page as u64).filter(|&it| !self.pages.contains(it)));

        let started_ns = now_ns();
        occupied.iter().for_each(|&page| self.read_page(page, tick, of_occupied.probability, vm, frames));
        let between_ns = now_ns();
        empty.iter().for_each(|&page| self.read_page(page, tick, of_all.probability, vm, frames));
        self.plans.occupied_pages.note(occupied.len(), between_ns - started_ns);
        self.plans.empty_pages.note(empty.len(), now_ns() - between_ns);
    }

    /// Leaves the processes that were born during this tick to the next, as young ones.
    ///
    /// This tick has counted the short-lived already. One that it met again in a cold page, where each process stands for
    /// hundreds, would outweigh all the others. That happens when the tick is held up.
    fn drop_newborn(&mut self, visits: &mut Vec<Visit>, vm: &AttachedVm) {
        if visits.iter().any(|(_, member)| member.vitals.is_none()) {
            let born = self.visitor.reader.table.births(&vm.target).born;
            self.this_tick.upcoming.extend(&born);
            self.born_late.extend(born);
            visits.retain(|(slot, _)| !self.this_tick.upcoming.contains(slot));
        }
    }

    /// Reads the cold processes of one page.
    fn read_page(&mut self, page: u64, tick: &Tick, probability: f64, vm: &mut AttachedVm, frames: &mut Frames) {
        let mut entries = self.visitor.reader.table.list(&vm.target, page..page + 1).unwrap_or_default();
        let old = self.pages.take(page);
        if entries.is_empty() {
            return;
        }
        entries.retain(|entry| !self.this_tick.upcoming.contains(&entry.slot) && self.sets.get(entry.slot).is_none());
        let mut digests = Vec::with_capacity(entries.len());
        for batch in entries.chunks(QUIET_BATCH) {
            tick.check_deadline();
            let addresses = Vec::from_iter(batch.iter().map(|entry| entry.address));
            let mut visits = Vec::new();
            for (&Entry { slot, address }, vitals) in
                batch.iter().zip(self.visitor.reader.table.vitals(&vm.target, &addresses))
            {
                let Some(vitals) = vitals else { continue };
                match Digest::find(&old, vitals) {
                    Some(digest) if digest.is_hidden() => digests.push(digest),
                    known => {
                        let (vitals, has_run) = (known.map(|_| vitals), known.is_some_and(Digest::has_run));
                        visits.push((slot, Member { address: Some(address), vitals, has_run, ..Member::default() }));
                    }
                }
            }
            self.drop_newborn(&mut visits, vm);
            self.visitor.visit(&mut visits, tick.weight_ns / probability, &self.sets, vm, frames);
            for (slot, member) in visits {
                digests.extend(self.digest(&member));
                if member.is_busy || !member.is_idle {
                    self.this_tick.visited.push((None, (slot, member)));
                }
            }
        }
        self.pages.add(page, &digests);
    }
}
