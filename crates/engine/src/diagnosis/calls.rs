//! Sums up a sweep of calls, which may have a million rows, in a few dozen facts.

use crate::dump::{Row, Waiting};
use beamsight_diagnosis::facts::{Calls, Deadlock, Seen, Who};
use beamsight_profile::{Frames, Process, UNKNOWN};
use beamsight_runtime::{Activity, GvlUse, Idleness, Peer, ProcessTable, RuntimeInfo};
use foldhash::HashMap;
use std::cmp::Reverse;

const MAX_CALLEES: usize = 32;
const MAX_EDGES: usize = 40;
const MAX_DEADLOCKS: usize = 8;
const MAX_MEMBERS: usize = 8;
/// A chain of calls is followed this far.
const MAX_CHAIN: usize = 16;
const FUNCTIONS: usize = 4;

/// What it takes to name a row.
#[derive(Clone, Copy)]
pub(super) struct Names<'a> {
    pub table: &'a dyn ProcessTable,
    pub frames: &'a Frames,
    pub info: &'a RuntimeInfo,
}

pub(super) fn who(process: &Process, function: Option<&str>) -> Who {
    Who {
        pid: process.pid.as_deref().map(String::from),
        name: process.title_without_data().into(),
        function: function.map(String::from),
    }
}

struct Summary<'a> {
    waiting: &'a Waiting,
    names: Names<'a>,
    /// For each callee, its callers and all that wait on it.
    counts: HashMap<&'a Peer, [u64; 2]>,
}

/// `wanted` is what the sweep was given.
pub(super) fn summarise(waiting: &Waiting, wanted: &[u64], names: Names) -> Calls {
    let (rows, mut summary) = (&waiting.rows, Summary { waiting, names, counts: HashMap::default() });
    let rings = waiting
        .deadlocks
        .iter()
        .enumerate()
        .flat_map(|(ring, members)| members.iter().map(move |&it| (rows[it].id, ring)));
    let (rings, mut behind) = (HashMap::from_iter(rings), vec![0; waiting.deadlocks.len()]);
    for row in rows.iter() {
        let chain = summary.chain(row);
        for (index, &callee) in chain.iter().enumerate() {
            let [callers, waiters] = summary.counts.entry(callee).or_default();
            (*callers, *waiters) = (*callers + u64::from(index == 0), *waiters + 1);
        }
        let ring = chain.iter().find_map(|callee| rings.get(&callee.id()?)).filter(|_| !rings.contains_key(&row.id));
        ring.into_iter().for_each(|&ring| behind[ring] += 1);
    }
    let deadlock = |(ring, behind): (&Vec<usize>, u64)| {
        let members = ring.iter().take(MAX_MEMBERS).map(|&index| summary.seen(&rows[index])).collect();
        Deadlock { members, size: ring.len() as u64, behind }
    };
    let mut deadlocks = Vec::from_iter(waiting.deadlocks.iter().zip(behind));
    deadlocks.sort_by_key(|&(_, behind)| Reverse(behind));

    let mut runnable = HashMap::<_, u64>::default();
    for row in rows.iter().filter(|row| row.activity == Activity::Runnable) {
        *runnable.entry(summary.title(row)).or_default() += 1;
    }
    Calls {
        time: 0.0,
        processes: waiting.processes,
        runnable: waiting.runnable,
        runnable_name: runnable.into_iter().max_by_key(|&(name, count)| (count, name)).map(|(name, _)| name.into()),
        seen: summary.notable(wanted),
        edges: summary.edges(),
        deadlocks: deadlocks.into_iter().take(MAX_DEADLOCKS).map(deadlock).collect(),
    }
}

impl<'a> Summary<'a> {
    fn row_of(&self, peer: &Peer) -> Option<&'a Row> {
        Some(&self.waiting.rows[*self.waiting.indices.get(&peer.id()?)?])
    }

    /// Its callee, that one's callee, and so on until one comes again.
    fn chain(&self, row: &Row) -> Vec<&'a Peer> {
        let (rows, mut chain) = (&self.waiting.rows, Vec::new());
        for callee in
            std::iter::successors(rows.callee(row), |callee| rows.callee(self.row_of(callee)?)).take(MAX_CHAIN)
        {
            if chain.contains(&callee) {
                break;
            }
            chain.push(callee);
        }
        chain
    }

    /// Root first.
    fn functions(&self, row: &Row) -> impl DoubleEndedIterator<Item = &'a str> {
        let frames = self.waiting.rows.stack(row).iter().map(|&id| self.names.frames.get(id));
        frames.filter(|frame| frame.kind.is_function()).map(|frame| &*frame.name)
    }

    /// Its oldest function, if its names say nothing.
    fn function(&self, row: &Row) -> Option<&'a str> {
        let is_anonymous = Some(self.waiting.rows.kind(row).title_without_data()) == self.names.info.anonymous_call;
        self.functions(row).next().filter(|_| is_anonymous)
    }

    fn title(&self, row: &Row) -> &'a str {
        self.function(row).unwrap_or(self.waiting.rows.kind(row).title_without_data())
    }

    fn who(&self, row: &Row) -> Who {
        who(&Process { pid: self.names.table.pid(row.id), ..self.waiting.rows.kind(row).clone() }, self.function(row))
    }

    /// A port or a node is named as in a wall-clock profile.
    fn peer(&self, peer: &Peer) -> Who {
        let other =
            |name: &str, pid: Option<&str>| Who { pid: pid.map(String::from), name: name.into(), function: None };
        match peer {
            Peer::Process { id, .. } => self
                .row_of(peer)
                .map_or_else(|| other(UNKNOWN, self.names.table.pid(*id).as_deref()), |row| self.who(row)),
            Peer::Port(port) => other("#Port", port.as_deref()),
            Peer::Remote { node, pid, name } => other(node, name.as_deref().or(pid.as_deref())),
        }
    }

    fn seen(&self, row: &Row) -> Seen {
        let rows = &self.waiting.rows;
        let own =
            self.names.table.slot_of(row.id).and_then(|slot| self.counts.get(&Peer::Process { id: row.id, slot }));
        let [callers, waiters] = own.copied().unwrap_or_default();
        Seen {
            who: self.who(row),
            callers,
            waiters,
            callee: rows.callee(row).map(|callee| self.peer(callee)),
            functions: self.functions(row).rev().take(FUNCTIONS).map(String::from).collect(),
            is_at_rest: row.idleness == Idleness::AtRest,
            is_runnable: row.activity == Activity::Runnable,
            holds_global_lock: rows.gvl(row) == Some(GvlUse::Holds),
        }
    }

    /// See [`Calls::seen`]. Those with the most callers come first.
    fn notable(&self, wanted: &[u64]) -> Vec<Seen> {
        let mut callees = Vec::from_iter(self.counts.iter().filter(|(_, [_, waiters])| *waiters > 1));
        callees.sort_by_key(|&(peer, &[callers, waiters])| (Reverse(waiters), Reverse(callers), peer.id()));
        callees.truncate(MAX_CALLEES);
        callees.sort_by_key(|&(_, &[callers, _])| Reverse(callers));
        let others = self.waiting.rows.iter().filter(|row| {
            let is_listed = || callees.iter().any(|(peer, _)| peer.id() == Some(row.id));
            (wanted.contains(&row.id) || self.waiting.rows.gvl(row) == Some(GvlUse::Holds)) && !is_listed()
        });
        let callee = |&(peer, &[callers, waiters]): &(&&Peer, &[u64; 2])| match self.row_of(peer) {
            Some(row) => self.seen(row),
            None => Seen { who: self.peer(peer), callers, waiters, ..Seen::default() },
        };
        callees.iter().map(callee).chain(others.take(MAX_CALLEES).map(|row| self.seen(row))).collect()
    }

    fn edges(&self) -> Vec<(String, String, f64)> {
        let (rows, mut counts) = (&self.waiting.rows, HashMap::<_, u64>::default());
        for (row, callee) in rows.iter().filter_map(|row| Some((row, rows.callee(row)?))) {
            let callee = match callee {
                Peer::Process { .. } => self.row_of(callee).map_or(UNKNOWN, |callee| self.title(callee)),
                Peer::Port(_) => "#Port",
                Peer::Remote { node, .. } => node,
            };
            *counts.entry((self.title(row), callee)).or_default() += 1;
        }
        let mut edges = Vec::from_iter(counts);
        edges.sort_by_key(|&(names, count)| (Reverse(count), names));
        edges
            .into_iter()
            .take(MAX_EDGES)
            .map(|((caller, callee), count)| (caller.into(), callee.into(), count as f64))
            .collect()
    }
}
