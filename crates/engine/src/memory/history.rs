//! Each figure of each sweep, from which its growth is judged.

use super::resident::Part;
use super::sweep::{Sweep, binary_share, weight};
use super::trend::{self, Growth};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

/// What a figure is of.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Resident,
    Part(Part),
    /// By the VM's name for it.
    Class(&'static str),
    Allocator(&'static str),
    /// How many there are of `atoms`, `processes`, `ports` or `tables`.
    Count(&'static str),
    /// The binaries of `processes`, `mailboxes`, `tables` or `persistent_terms`.
    Binaries(&'static str),
    PersistentTerms,
    /// By its id.
    Process(u64),
    Group(Arc<str>),
    /// By its serial number.
    Table(u64),
    TableGroup(Arc<str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Figure {
    /// For a holder, with its share of binaries.
    Bytes,
    /// Its share of binaries alone.
    BinaryBytes,
    /// Of messages, rows or members.
    Count,
}

struct Round {
    seconds: f64,
    values: HashMap<(Subject, Figure), i64>,
    /// Bounds on the three figures of a process that is not in `values`, and on the bytes of such a table.
    process_cutoffs: [u64; 3],
    table_cutoff: u64,
    unread_processes: HashSet<u64>,
    has_all_tables: bool,
}

#[derive(Default)]
pub struct History {
    rounds: Vec<Round>,
}

impl History {
    /// From the first sweep to the last.
    pub fn duration(&self) -> Duration {
        Duration::from_secs_f64(self.rounds.last().map_or(0.0, |round| round.seconds))
    }

    pub fn sweeps(&self) -> usize {
        self.rounds.len()
    }

    /// Whether there have been enough sweeps for a trend.
    pub fn is_long_enough(&self) -> bool {
        self.rounds.len() >= trend::LEAST_SAMPLES
    }

    /// Its value in the first sweep.
    pub(super) fn first(&self, subject: Subject, figure: Figure) -> Option<i64> {
        self.rounds.first()?.values.get(&(subject, figure)).copied()
    }

    /// `None` if it is known from too few sweeps.
    pub fn growth(&self, subject: Subject, figure: Figure) -> Option<Growth> {
        let key = (subject, figure);
        let samples = Vec::from_iter(self.rounds.iter().filter_map(|round| Some((round.seconds, round.value(&key)?))));
        trend::judge(&samples, least_change(&key))
    }

    /// How fast it rises, or 0.
    pub(super) fn rise(&self, subject: Subject, figure: Figure) -> u64 {
        self.growth(subject, figure).map_or(0, |growth| growth.rate.ceil() as u64)
    }

    pub(super) fn add(&mut self, time: Duration, sweep: &Sweep) {
        use Figure::*;
        let mut values = HashMap::default();
        let mut put = |subject, figure, value: u64| values.insert((subject, figure), value.min(1 << 62) as i64);
        let totals = &sweep.totals;
        for (name, bytes) in totals.classes.iter().flat_map(|classes| classes.named()) {
            put(Subject::Class(name), Bytes, bytes);
        }
        for allocator in &totals.allocators {
            put(Subject::Allocator(allocator.name), Bytes, allocator.carriers);
        }
        for (name, limit) in [("atoms", totals.atoms), ("processes", totals.processes), ("ports", totals.ports)] {
            limit.map(|limit| put(Subject::Count(name), Count, limit.count));
        }
        put(Subject::Count("tables"), Count, sweep.table_count);
        for (name, held) in sweep.binaries.named() {
            put(Subject::Binaries(name), Bytes, held.share);
        }
        if let Ok((count, bytes, _)) = sweep.persistent_terms {
            put(Subject::PersistentTerms, Bytes, bytes + sweep.binaries.persistent_terms.share);
            put(Subject::PersistentTerms, Count, count);
        }
        for holder in [&sweep.heaviest, &sweep.binary_holders, &sweep.longest_queues].into_iter().flat_map(|it| &it.0) {
            let subject = Subject::Process(holder.at.id);
            if holder.memory.is_some() && holder.binaries.is_some() {
                put(subject.clone(), Bytes, weight(holder));
                put(subject.clone(), BinaryBytes, binary_share(holder));
            }
            holder.message_queue_len.map(|length| put(subject, Count, length));
        }
        for (name, group) in &sweep.groups {
            put(Subject::Group(name.clone()), Bytes, group.weight());
            put(Subject::Group(name.clone()), Count, group.count);
        }
        for owned in &sweep.tables.0 {
            put(Subject::Table(owned.table.serial), Bytes, owned.weight());
            put(Subject::Table(owned.table.serial), Count, owned.table.rows);
        }
        for (name, group) in sweep.table_groups.iter().filter(|(_, group)| group.count > 1) {
            put(Subject::TableGroup(name.clone()), Bytes, group.weight());
            put(Subject::TableGroup(name.clone()), Count, group.count);
        }
        if let Some(resident) = &sweep.resident {
            put(Subject::Resident, Bytes, resident.kernel.total);
            values.extend(resident.parts.iter().map(|&(part, bytes)| ((Subject::Part(part), Bytes), bytes)));
        }
        self.rounds.push(Round {
            seconds: time.as_secs_f64(),
            values,
            process_cutoffs: [sweep.heaviest.1, sweep.binary_holders.1, sweep.longest_queues.1],
            table_cutoff: sweep.tables.1,
            unread_processes: sweep.unread_processes.clone(),
            has_all_tables: sweep.unread_owners.is_empty(),
        });
    }
}

impl Round {
    /// A process or a table that was too small to be kept is taken to have been as large as it can have been. So its growth may
    /// be underrated, and is never made up.
    fn value(&self, key: &(Subject, Figure)) -> Option<i64> {
        self.values.get(key).copied().or_else(|| {
            let bound = match key {
                (Subject::Process(id), _) if self.unread_processes.contains(id) => return None,
                (Subject::Process(_), figure) => self.process_cutoffs[*figure as usize],
                (Subject::Table(_), _) if !self.has_all_tables => return None,
                (Subject::Table(_), Figure::Count) if self.table_cutoff > 0 => return None,
                (Subject::Table(_), _) => self.table_cutoff,
                (Subject::Group(_) | Subject::TableGroup(_), _) => 0,
                _ => return None,
            };
            Some(bound as i64)
        })
    }
}

/// Below this, a change over the whole duration is not worth a mention.
fn least_change((subject, figure): &(Subject, Figure)) -> i64 {
    match (subject, figure) {
        (_, Figure::Count) => 10,
        // A process is collected only once its new binaries come to about 360 KiB, so that much garbage is in order.
        (Subject::Process(_) | Subject::Group(_) | Subject::Binaries(_), _) => 400 << 10,
        (Subject::Table(_) | Subject::TableGroup(_) | Subject::PersistentTerms, _) => 32 << 10,
        _ => 1 << 20,
    }
}
