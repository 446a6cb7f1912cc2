//! Looks at the processes that a tick has chosen, and starts a chain for each that is to be shown.
//!
//! Most need no more than their vitals: those show either that the last reading still stands, or that the process is idle.

use super::chains::{Chain, Follower, Seen};
use super::sets::{Member, Sets};
use crate::attached::AttachedVm;
use crate::sweep::ProcessReader;
use beamsight_process::clock::now_ns;
use beamsight_profile::Frames;
use beamsight_runtime::{Activity, Idleness, Vitals};
use foldhash::HashSet;
use std::rc::Rc;

/// How long a site is trusted to be one of rest. Other code may come to have its address.
const SITE_LIFETIME_NS: u64 = 2_000_000_000;
/// How long a process is [timed](Member::timed_until_ns) after its chain needed a stack from the timer. It is shorter for a
/// process that was itself on a scheduler: there the beat tells only whether it had a CPU, and waiting for it makes a tick
/// cost more.
const TIMED_NS: u64 = 20_000_000_000;
const TIMED_FOR_ITSELF_NS: u64 = 300_000_000;

/// A process that has been chosen: its slot, and what is known of it.
pub(super) type Visit = (u64, Member);

pub(super) struct Visitor {
    pub reader: ProcessReader,
    /// The chains that have been read, oldest first, until the timer's samples of their time have arrived.
    pub chains: Vec<Chain>,
    /// The callees in those chains, until the tick is over.
    pub callees: Vec<Rc<Seen>>,
    pub shows_idle: bool,
    /// See [`Vitals::site`].
    resting_sites: HashSet<u64>,
    sites_expire_ns: u64,
}

impl Visitor {
    pub fn new(reader: ProcessReader, shows_idle: bool) -> Self {
        let (chains, callees, resting_sites) = Default::default();
        Self { reader, chains, callees, shows_idle, resting_sites, sites_expire_ns: 0 }
    }

    /// Whether its vitals alone show that a process is idle.
    pub fn looks_idle(&self, vitals: Vitals, has_run: bool) -> bool {
        let has_nothing_to_do = self.resting_sites.contains(&vitals.site) || !has_run && vitals.is_surely_in_no_call;
        vitals.activity == Activity::Waiting && has_nothing_to_do
    }

    /// Visits a batch of processes, each of which stands for `weight_ns`. Each [`Member`] is brought up to date, and is left
    /// with no vitals if its process has exited. `sets` has the earlier readings of callees.
    pub fn visit(
        &mut self,
        visits: &mut [Visit],
        weight_ns: f64,
        sets: &Sets,
        vm: &mut AttachedVm,
        frames: &mut Frames,
    ) {
        let time_ns = now_ns();
        if time_ns >= self.sites_expire_ns {
            self.resting_sites.clear();
            self.sites_expire_ns = time_ns + SITE_LIFETIME_NS;
        }
        self.read_vitals(visits, vm);
        self.read_changed(visits, vm, frames);

        let shows_idle = self.shows_idle;
        let is_shown = |member: &Member| member.seen.is_some() && (!member.is_idle || shows_idle);
        let roots = visits.iter().filter(|(_, member)| is_shown(member)).filter_map(|(_, member)| member.seen.clone());
        let earlier = &|slot| sets.get(slot)?.seen.clone();
        let mut follower = Follower::new(&mut self.reader, vm, frames, earlier);
        let chains = follower.follow_all(roots.collect(), time_ns, weight_ns as u64);
        self.callees.extend(follower.into_callees());
        for ((_, member), chain) in visits.iter_mut().filter(|(_, member)| is_shown(member)).zip(&chains) {
            if chain.needs_beat() {
                let is_itself = chain.links[0].reading.vitals.activity == Activity::Running;
                let until_ns = time_ns + if is_itself { TIMED_FOR_ITSELF_NS } else { TIMED_NS };
                member.timed_until_ns = member.timed_until_ns.max(until_ns);
            }
        }
        self.chains.extend(chains);
        for (_, member) in visits.iter_mut().filter(|(_, member)| member.is_busy || !member.is_idle) {
            member.active_ns = time_ns;
        }
    }

    /// Drops the last reading of each process that has changed since.
    fn read_vitals(&self, visits: &mut [Visit], vm: &AttachedVm) {
        let table = &self.reader.table;
        let unplaced = Vec::from_iter(visits.iter().filter(|(_, it)| it.address.is_none()).map(|&(slot, _)| slot));
        let mut found = table.look_up(&vm.target, &unplaced).into_iter();
        for (_, member) in visits.iter_mut().filter(|(_, member)| member.address.is_none()) {
            member.address = found.next().flatten();
        }

        let addresses = Vec::from_iter(visits.iter().filter_map(|(_, member)| member.address));
        let mut all_vitals = table.vitals(&vm.target, &addresses).into_iter();
        for (_, member) in visits {
            let vitals = member.address.and_then(|_| all_vitals.next().flatten());
            // Another process may have come to have the address.
            let vitals = vitals.filter(|now| member.vitals.is_none_or(|before| before.id == now.id));
            member.is_busy = std::mem::replace(&mut member.vitals, vitals) != vitals;
            member.has_run |= member.is_busy;
            member.seen.take_if(|seen| member.is_busy || !seen.is_whole());
            member.is_idle = vitals.is_none_or(|vitals| self.looks_idle(vitals, member.has_run));
        }
    }

    /// Reads each process that has no reading and may have to be shown, and settles whether it is idle.
    fn read_changed(&mut self, visits: &mut [Visit], vm: &mut AttachedVm, frames: &mut Frames) {
        let is_unread = |it: &Member| it.vitals.is_some() && it.seen.is_none() && (!it.is_idle || self.shows_idle);
        let unread = Vec::from_iter(visits.iter_mut().filter(|(_, member)| is_unread(member)));
        let addresses = Vec::from_iter(unread.iter().filter_map(|(_, member)| member.address));
        let readings = self.reader.read(vm, &addresses, None, frames);
        for (((slot, member), address), reading) in unread.into_iter().zip(addresses).zip(readings) {
            let reading = reading.filter(|reading| member.vitals.is_some_and(|vitals| vitals.id == reading.vitals.id));
            member.vitals = reading.as_ref().map(|reading| reading.vitals);
            member.seen = reading.map(|reading| Seen::new(*slot, address, reading).into());
        }

        for (_, member) in visits {
            let Some(Seen { reading, .. }) = member.seen.as_deref() else { continue };
            member.is_idle = match reading.idleness {
                Idleness::AtRest => true,
                Idleness::UnlessItRuns => !member.has_run,
                Idleness::Busy => false,
            };
            if reading.idleness == Idleness::AtRest && reading.vitals.site != 0 {
                self.resting_sites.insert(reading.vitals.site);
            }
        }
    }
}
