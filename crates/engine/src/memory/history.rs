//! Each figure of each sweep, from which its growth is judged.

use super::resident::Part;
use super::sweep::{Sweep, binary_share, weight};
use beamsight_diagnosis::trend::{self, Contents, Growth};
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
    /// Of a process: what has survived a collection, with its share of binaries.
    Surviving,
    /// The same with all its terms, live or not.
    Filled,
    /// Of a group: the messages of all its members.
    Messages,
}

struct Round {
    seconds: f64,
    values: HashMap<(Subject, Figure), i64>,
    /// Bounds on the three figures of a process that is not in `values`, and on the bytes of such a table.
    process_cutoffs: [u64; 3],
    table_cutoff: u64,
    /// The processes and tables whose size is not known.
    unread: HashSet<Subject>,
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
        let own = self.judge(subject.clone(), figure)?;
        if !matches!(subject, Subject::Process(_)) || figure != Figure::Bytes {
            return Some(own);
        }
        let [sizes, surviving, filled] =
            [Figure::Bytes, Figure::Surviving, Figure::Filled].map(|figure| self.samples(&(subject.clone(), figure)));
        trend::judge_heap(&sizes, Contents { surviving: &surviving, filled: &filled }, least_change(&(subject, figure)))
    }

    fn samples(&self, key: &(Subject, Figure)) -> Vec<(f64, i64)> {
        self.rounds.iter().filter_map(|round| Some((round.seconds, round.value(key)?))).collect()
    }

    /// Its values over time. Of the bounds that stand in for it before its first own value, only the last is given.
    pub(crate) fn series(&self, subject: Subject, figure: Figure) -> Vec<(f64, i64)> {
        let key = (subject, figure);
        let first = self.rounds.iter().find(|round| round.values.contains_key(&key) || round.value(&key) == Some(0));
        let mut samples = self.samples(&key);
        let before = samples.partition_point(|&(time, _)| first.is_none_or(|first| time < first.seconds));
        samples.split_off(if first.is_some() { before.saturating_sub(1) } else { before })
    }

    /// Drops the sweeps from before `since` that a trend can do without, and as many others as leaves `count`. Recent ones
    /// stay closer together.
    pub(crate) fn thin_out(&mut self, since: Duration, count: usize) {
        let now = self.duration().as_secs_f64();
        let old = self.rounds.partition_point(|round| round.seconds < since.as_secs_f64());
        self.rounds.drain(..old.min(self.rounds.len().saturating_sub(trend::LEAST_SAMPLES)));
        while self.rounds.len() > count.max(2) {
            let loss = |[before, own, after]: &[Round; 3]| (after.seconds - before.seconds) / (now - own.seconds + 1.0);
            let least =
                self.rounds.array_windows().map(loss).enumerate().min_by(|one, other| one.1.total_cmp(&other.1));
            self.rounds.remove(least.map_or(0, |(index, _)| index + 1));
        }
    }

    fn judge(&self, subject: Subject, figure: Figure) -> Option<Growth> {
        let key = (subject, figure);
        let samples = self.samples(&key);
        // The bounds that stand in for a small holder can rise by themselves, so most of its values must be its own.
        let is_bound = |round: &&Round| !round.values.contains_key(&key) && round.value(&key) > Some(0);
        trend::judge(&samples, least_change(&key))
            .filter(|_| 2 * self.rounds.iter().filter(is_bound).count() < samples.len())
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
            for (figure, bytes) in [(Surviving, holder.surviving), (Filled, holder.filled)] {
                bytes.zip(holder.binaries).map(|(bytes, _)| put(subject.clone(), figure, bytes + binary_share(holder)));
            }
            holder.message_queue_len.map(|length| put(subject, Count, length));
        }
        for (name, group) in &sweep.groups {
            put(Subject::Group(name.clone()), Bytes, group.weight());
            put(Subject::Group(name.clone()), Count, group.count);
            if group.count > 1 {
                put(Subject::Group(name.clone()), BinaryBytes, group.binaries.saturating_add(group.queued_binaries));
                put(Subject::Group(name.clone()), Messages, group.message_queue_len);
            }
        }
        let mut unread = HashSet::from_iter(sweep.unread_processes.iter().map(|&id| Subject::Process(id)));
        for owned in &sweep.tables.0 {
            match owned.binaries {
                Some(_) => _ = put(Subject::Table(owned.table.serial), Bytes, owned.weight()),
                None => _ = unread.insert(Subject::Table(owned.table.serial)),
            }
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
            unread,
            has_all_tables: sweep.unread_owners.is_empty(),
        });
    }
}

impl Round {
    /// A process or a table that was too small to be kept is taken to have been as large as it can have been.
    fn value(&self, key: &(Subject, Figure)) -> Option<i64> {
        self.values.get(key).copied().or_else(|| {
            let bound = match key {
                (subject, _) if self.unread.contains(subject) => return None,
                (_, Figure::Surviving | Figure::Filled | Figure::Messages) => return None,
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
        (_, Figure::Count | Figure::Messages) => 10,
        // A process is collected only once its new binaries come to about 360 KiB, so that much garbage is in order.
        (Subject::Process(_) | Subject::Group(_) | Subject::Binaries(_), _) => 400 << 10,
        (Subject::Table(_) | Subject::TableGroup(_) | Subject::PersistentTerms, _) => 32 << 10,
        _ => 1 << 20,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_diagnosis::trend::Trend;

    /// The trend and the rate of a process, from its size and what survives of it at each second, in MiB.
    fn judged(figures: impl Fn(i64) -> Option<[i64; 2]>, cutoff: impl Fn(u64) -> u64) -> Option<(Trend, f64)> {
        let round = |second: i64| {
            let keys = [Figure::Bytes, Figure::Surviving].map(|figure| (Subject::Process(1), figure));
            Round {
                seconds: second as f64,
                values: keys.into_iter().zip(figures(second).into_iter().flatten().map(|it| it << 20)).collect(),
                process_cutoffs: [cutoff(second as u64) << 20; 3],
                table_cutoff: 0,
                unread: HashSet::default(),
                has_all_tables: true,
            }
        };
        let growth = History { rounds: (0..32).map(round).collect() }.growth(Subject::Process(1), Figure::Bytes)?;
        Some((growth.trend, growth.rate / f64::from(1 << 20)))
    }

    #[test]
    fn one_step_of_a_heap_is_a_rise_only_if_what_survives_rises() {
        let stepped = |second| if second < 20 { 50 } else { 80 };
        assert_eq!(judged(|second| Some([stepped(second), 10 + second]), |_| 0), Some((Trend::Rising, 1.0)));
        assert_eq!(judged(|second| Some([stepped(second), 10]), |_| 0), Some((Trend::Sawtooth, 0.0)));
        assert_eq!(judged(|second| Some([50, 10 + second]), |_| 0), Some((Trend::Filling, 0.0)));
    }

    #[test]
    fn a_newcomer_does_not_rise_with_the_cutoff() {
        assert_eq!(judged(|second| (second == 31).then_some([40, 1]), |second| second), None);
    }
}
