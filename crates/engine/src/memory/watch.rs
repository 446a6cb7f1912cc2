//! Sweeps that a caller makes at a pace of its own, and what they come to as the facts of a diagnosis.

use super::history::{Figure, History, Subject};
use super::sweep::{Depth, Sweep, binary_share, weight};
use super::{LEAST_KEPT, Options, ProcessRow, Reader, Survey, details};
use beamsight_diagnosis::facts::{Counter, Holder, Memory, Series, Table, Who};
use beamsight_process::{Result, Target};
use beamsight_profile::{Process, UNKNOWN};
use foldhash::{HashMap, HashSet};
use std::time::Duration;

/// How many of each ranking a light sweep keeps, and how many go into the facts.
const LIGHTLY_KEPT: usize = 40;
const RECORDED: usize = 12;
/// How many of the longest queues are worth a look at their processes, and from which length on.
const WATCHED_QUEUES: usize = 3;
const WATCHED_LENGTH: u64 = 20;
/// How many of the fastest growing heaps are traced.
const TRACED: usize = 2;

#[derive(Default)]
pub(crate) struct Watch {
    pub history: History,
    last: Option<Sweep>,
    /// By the id of the process. See [`Holder::live`].
    live: HashMap<u64, Series>,
}

impl Watch {
    /// A sweep during which the VM exits is dropped.
    pub fn sweep(&mut self, reader: &mut Reader<impl Target>, time: Duration, depth: Depth) -> Result<()> {
        let sweep = Sweep::new(reader, if depth == Depth::Light { LIGHTLY_KEPT } else { LEAST_KEPT }, depth)?;
        if !reader.vm.target.is_gone() {
            self.history.add(time, &sweep);
            self.last = Some(sweep);
        }
        Ok(())
    }

    /// Measures what the fastest growing processes can still reach. To be called just after a sweep.
    pub fn trace_growing(&mut self, reader: &Reader<impl Target>, time: Duration) {
        let holders = self.last.iter().flat_map(|sweep| &sweep.heaviest.0);
        let rising = holders.map(|holder| (self.history.rise(Subject::Process(holder.at.id), Figure::Bytes), holder));
        let mut rising = Vec::from_iter(rising.filter(|&(rate, _)| rate > 0));
        rising.sort_by_key(|&(rate, _)| std::cmp::Reverse(rate));
        for (_, holder) in rising.into_iter().take(TRACED) {
            let Some(trace) = reader.accounting.trace_heap(&reader.vm.target, holder.at) else { continue };
            let outside_heap = binary_share(holder).saturating_sub(trace.garbage)
                + holder.memory.map_or(0, |it| it.total().saturating_sub(it.heap));
            self.live
                .entry(holder.at.id)
                .or_default()
                .push((time.as_secs_f64(), (trace.live_terms + outside_heap) as i64));
        }
    }

    /// Whether the VM's own totals were found. They are not while it is starting.
    pub fn has_totals(&self) -> bool {
        self.last.as_ref().is_none_or(|sweep| sweep.totals.classes.is_ok())
    }

    /// The ids of the processes with the longest queues.
    pub fn longest_queues(&self) -> Vec<u64> {
        let longest = self.last.iter().flat_map(|sweep| &sweep.longest_queues.0).take(WATCHED_QUEUES);
        longest.filter(|holder| holder.message_queue_len >= Some(WATCHED_LENGTH)).map(|holder| holder.at.id).collect()
    }

    /// Also returns what is missing. `None` before the first sweep.
    pub fn facts(&self, reader: &mut Reader<impl Target>) -> Option<(Memory, Vec<Counter>, Vec<String>)> {
        let options = Options { top: RECORDED, duration: None, with_contents: false };
        let survey = &details::survey(reader, self.last.clone()?, Some(&self.history), options);
        let totals = &survey.totals;
        let limits = [("atoms", totals.atoms), ("processes", totals.processes), ("ports", totals.ports)];
        let counters = limits.into_iter().filter_map(|(name, limit)| {
            Some(Counter {
                name: name.into(),
                count: self.history.series(Subject::Count(name), Figure::Count),
                limit: limit?.limit,
            })
        });

        let parts = survey
            .resident
            .iter()
            .flat_map(|resident| &resident.parts)
            .map(|&(part, _)| (part.name(), Subject::Part(part)));
        // A core has no resident size, only the VM's own classes.
        let classes = ["processes", "binary", "ets", "code", "atom"].into_iter().filter(|_| survey.resident.is_none());
        let parts = parts
            .chain(classes.map(|name| (name, Subject::Class(name))))
            .chain([("persistent_term", Subject::PersistentTerms)]);
        let unused = survey.resident.iter().flat_map(|resident| totals.allocators.iter().zip(&resident.in_allocators));
        let pattern = survey.newest_atoms.first().filter(|it| 2 * it.count > it.among);
        let memory = Memory {
            processes: self.processes(survey).chain(self.groups(survey)).collect(),
            tables: self.tables(survey).collect(),
            parts: parts.map(|(name, subject)| (name.into(), self.history.series(subject, Figure::Bytes))).collect(),
            most_unused: unused
                .map(|(it, resident)| (it.name.into(), resident.saturating_sub(it.blocks)))
                .max_by_key(|it| it.1),
            atom_pattern: pattern.map(|it| it.pattern.clone()),
        };
        // A process that was being collected at the last sweep is in the earlier ones.
        let is_told = |part: &str| !part.starts_with("some") && (part == "growth" || !reader.vm.target.is_gone());
        let missing = survey.missing.iter().filter(|(part, _)| is_told(part));
        Some((memory, counters.collect(), missing.map(|(part, why)| format!("The memory's {part}: {why}.")).collect()))
    }

    fn processes(&self, survey: &Survey) -> impl Iterator<Item = Holder> {
        let rows = survey
            .mailboxes
            .iter()
            .map(|mailbox| &mailbox.process)
            .chain(&survey.processes)
            .chain(&survey.binary_holders);
        let mut seen = HashSet::default();
        rows.filter(move |row| seen.insert(row.holder.at.id)).map(|ProcessRow { holder, label, function, trace }| {
            let series = |figure| self.history.series(Subject::Process(holder.at.id), figure);
            let mailbox = survey.mailboxes.iter().find(|mailbox| mailbox.process.holder.at == holder.at);
            let shapes = mailbox.map_or(&[][..], |mailbox| &mailbox.shapes);
            // Messages that a collection has moved to the heap are only in the first sum, and their envelopes only in the second.
            let in_terms =
                shapes.iter().fold(0u64, |sum, it| sum.saturating_add(it.bytes).saturating_add(it.binary_share));
            let queued = in_terms.max(holder.memory.map_or(0, |it| it.mailbox) + holder.queued_binaries.share);
            let names = Process { label_shape: label.clone(), ..(*holder.names).clone() };
            Holder {
                who: Who {
                    function: function.as_deref().filter(|_| label.is_none()).map(String::from),
                    ..who(survey, holder.at.id, &names)
                },
                members: Vec::new(),
                bytes: series(Figure::Bytes),
                binaries: series(Figure::BinaryBytes),
                surviving: series(Figure::Surviving),
                filled: series(Figure::Filled),
                live: self.live.get(&holder.at.id).cloned().unwrap_or_default(),
                queue: series(Figure::Count),
                queued_share: (!shapes.is_empty()).then(|| queued as f64 / weight(holder).max(1) as f64),
                shapes: shapes.iter().take(3).map(|it| (it.shape.clone(), it.count)).collect(),
                garbage: trace.map_or(0, |trace| trace.garbage),
                pinned: trace.map_or(0, |trace| trace.pinned),
            }
        })
    }

    fn groups(&self, survey: &Survey) -> impl Iterator<Item = Holder> {
        survey.groups.iter().filter(|group| group.count > 1).take(RECORDED).map(|group| {
            let series = |figure| self.history.series(Subject::Group(group.name.clone()), figure);
            Holder {
                who: Who {
                    pid: None,
                    name: group.name.to_string(),
                    function: group.function.as_deref().map(String::from),
                },
                members: series(Figure::Count),
                bytes: series(Figure::Bytes),
                binaries: series(Figure::BinaryBytes),
                queue: series(Figure::Messages),
                ..Holder::default()
            }
        })
    }

    fn tables(&self, survey: &Survey) -> impl Iterator<Item = Table> {
        let table = |name: &str, owner, subject: Subject| {
            let [bytes, count] =
                [Figure::Bytes, Figure::Count].map(|figure| self.history.series(subject.clone(), figure));
            Table { name: name.into(), owner, bytes, count }
        };
        let single = survey.tables.iter().map(move |it| {
            table(&it.table.name, Some(who(survey, it.owner.id, &it.owner_names)), Subject::Table(it.table.serial))
        });
        let groups = survey.table_groups.iter().filter(|group| group.count > 1).take(RECORDED / 2);
        single.chain(groups.map(move |group| table(&group.name, None, Subject::TableGroup(group.name.clone()))))
    }
}

fn who(survey: &Survey, id: u64, names: &Process) -> Who {
    let pid = survey.pids.get(&id).map(|pid| pid.to_string());
    let name = Some(names.title_without_data()).filter(|&name| name != UNKNOWN).map(String::from);
    Who { name: name.or(pid.clone()).unwrap_or_default(), pid, function: None }
}
