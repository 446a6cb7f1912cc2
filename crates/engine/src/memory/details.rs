//! Ranks what a sweep has kept, and looks inside the first few: at their messages, their heaps and their labels.

use super::history::{Figure, History, Subject};
use super::sweep::{Depth, Sweep, binary_share, weight};
use super::{Options, PersistentTerms, ProcessRow, Reader, Survey, atoms};
use beamsight_process::Target;
use beamsight_runtime::accounting::{HeapTrace, Holder, Message};
use foldhash::{HashMap, HashSet};
use std::cmp::Reverse;
use std::sync::Arc;

/// How many of each ranking are looked into.
const DETAILED: usize = 20;
/// A heap is traced only if it has this much, with its binaries.
const LEAST_TRACED_BYTES: u64 = 64 << 10;
/// Of a mailbox's further shapes only the sum is kept.
const MAX_SHAPES: usize = 10;
const OTHER_SHAPES: &str = "(other shapes)";
const NEWEST_ATOMS: u64 = 1000;

pub struct Mailbox {
    pub process: ProcessRow,
    pub length: u64,
    /// How many of its messages have been read. If that is fewer than all, the shapes' figures are estimates.
    pub sampled: u64,
    /// Whether none could be read, although that was tried, because the process took them first.
    pub is_elusive: bool,
    /// The commonest first.
    pub shapes: Vec<Shape>,
}

/// The messages of one mailbox that look alike.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    pub shape: String,
    pub count: u64,
    pub bytes: u64,
    pub binary_share: u64,
    pub is_estimate: bool,
    /// The start of the oldest, if contents were asked for.
    pub example: Option<String>,
}

/// Sorts by growth and then by size, and keeps the first `top`.
fn ranked<T>(items: impl IntoIterator<Item = T>, top: usize, key: impl Fn(&T) -> (u64, u64)) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_by_cached_key(|item| Reverse(key(item)));
    items.truncate(top);
    items
}

/// The caller adds the history.
pub(super) fn survey(
    reader: &mut Reader<impl Target>,
    sweep: Sweep,
    history: Option<&History>,
    options: Options,
) -> Survey {
    let Options { top, with_contents, .. } = options;
    let is_light = sweep.depth == Depth::Light;
    let rise = |subject, figure| history.map_or(0, |history| history.rise(subject, figure));
    let mut missing = missing(&sweep, history);

    let mut details = HashMap::default();
    let mut rows = |holders: Vec<Holder>, figure, size: fn(&Holder) -> u64| {
        let holders = ranked(holders, top, |holder| (rise(Subject::Process(holder.at.id), figure), size(holder)));
        let row = |(index, holder): (usize, Holder)| {
            if index < DETAILED {
                details.entry(holder.at.id).or_insert_with(|| {
                    let [label, function] = identify(reader, &holder, with_contents);
                    (label, function, (!is_light).then(|| trace(reader, &holder)).flatten())
                });
            }
            let (label, function, trace) = details.get(&holder.at.id).cloned().unwrap_or_default();
            ProcessRow { holder, label, function, trace }
        };
        Vec::from_iter(holders.into_iter().enumerate().map(row))
    };
    let processes = rows(sweep.heaviest.0, Figure::Bytes, weight);
    let binary_holders = rows(sweep.binary_holders.0, Figure::BinaryBytes, binary_share);
    let queues = rows(sweep.longest_queues.0, Figure::Count, |holder| holder.message_queue_len.unwrap_or(0));

    let mut groups = Vec::from_iter(sweep.groups.into_values());
    groups.sort_by(|one, other| one.name.cmp(&other.name));
    let mut groups =
        ranked(groups, usize::MAX, |it| (rise(Subject::Group(it.name.clone()), Figure::Bytes), it.weight()));
    for group in groups.iter_mut() {
        // With a small lead, there may be no commonest site.
        let typical = group.typical.take().filter(|(_, lead)| 4 * lead > group.count);
        group.function = typical.and_then(|(holder, _)| identify(reader, &holder, false)[1].take());
    }

    let (memory, accounting) = (&reader.vm.target, &reader.accounting);
    let mailbox = |(index, process): (usize, ProcessRow)| {
        let length = process.holder.message_queue_len.unwrap_or(0);
        // A short queue is as quick to read as its process.
        let is_read = (index < DETAILED || length <= 100) && !memory.is_gone();
        let messages = if is_read { accounting.messages(memory, process.holder.at, with_contents) } else { Vec::new() };
        Mailbox {
            process,
            length,
            is_elusive: is_read && messages.is_empty(),
            sampled: messages.len() as u64,
            shapes: shapes(messages, length),
        }
    };
    let mailboxes = Vec::from_iter(queues.into_iter().enumerate().map(mailbox));

    let mut table_groups = Vec::from_iter(sweep.table_groups.into_values());
    table_groups.sort_by(|one, other| one.name.cmp(&other.name));
    let table_groups =
        ranked(table_groups, usize::MAX, |it| (rise(Subject::TableGroup(it.name.clone()), Figure::Bytes), it.weight()));
    let tables = ranked(sweep.tables.0, top, |it| (rise(Subject::Table(it.table.serial), Figure::Bytes), it.weight()));

    let persistent_terms = sweep.persistent_terms.ok().map(|(count, bytes, terms)| {
        let keyed = terms.into_iter().take(top).map(|term| (accounting.key_of(memory, &term, with_contents), term));
        PersistentTerms { count, memory: bytes, largest: keyed.collect() }
    });
    let modules = if is_light { Vec::new() } else { accounting.modules(memory) };
    let modules = ranked(modules, usize::MAX, |it| (0, it.code + it.literals.unwrap_or(0)));

    // While atoms are being made, only those tell of the leak.
    let count = sweep.totals.atoms.map_or(0, |atoms| atoms.count);
    let at_start = history.and_then(|history| history.first(Subject::Count("atoms"), Figure::Count));
    let first = at_start.filter(|_| rise(Subject::Count("atoms"), Figure::Count) > 0).unwrap_or(0) as u64;
    let newest_atoms =
        atoms::patterns(&accounting.atoms(memory, first.max(count.saturating_sub(NEWEST_ATOMS))..count), with_contents);

    if memory.is_gone() {
        missing.push(("shapes, stacks and modules", "the VM has exited".into()));
    } else if modules.is_empty() && !is_light {
        missing.push(("modules", "code kept being loaded".into()));
    }

    let rows = processes.iter().chain(&binary_holders).chain(mailboxes.iter().map(|mailbox| &mailbox.process));
    let ids = HashSet::from_iter(rows.map(|row| row.holder.at.id).chain(tables.iter().map(|table| table.owner.id)));
    Survey {
        os_process: reader.vm.os_process.clone(),
        pids: ids.into_iter().filter_map(|id| Some((id, reader.processes.table.pid(id)?))).collect(),
        table_count: Some(sweep.table_count).filter(|&count| count > 0),
        totals: sweep.totals,
        resident: sweep.resident,
        processes,
        binary_holders,
        groups,
        mailboxes,
        tables,
        table_groups,
        binaries: sweep.binaries,
        persistent_terms,
        modules,
        newest_atoms,
        history: None,
        missing,
        notices: Vec::new(),
    }
}

/// The `label` and the `function` of a [`ProcessRow`].
fn identify(reader: &mut Reader<impl Target>, holder: &Holder, with_contents: bool) -> [Option<Arc<str>>; 2] {
    let Reader { vm, processes, frames, .. } = reader;
    let mut read =
        || processes.read(vm, &[holder.at.address], None, frames).pop()?.filter(|it| it.vitals.id == holder.at.id);
    let Some(reading) = holder.names.name.is_none().then(&mut read).flatten() else { return [None, None] };
    let names = &reading.names;
    let label =
        if with_contents { names.label.clone() } else { names.label_shape.clone().filter(|shape| &**shape != "_") };
    let mut stack = reading.stack.iter().flat_map(|stack| stack.iter()).map(|&frame| frames.get(frame));
    let oldest = stack.find(|frame| frame.kind.is_function()).filter(|_| holder.is_anonymous);
    [label, oldest.map(|frame| frame.name.clone())]
}

/// The trace of a heap that is large enough to matter.
fn trace(reader: &Reader<impl Target>, holder: &Holder) -> Option<HeapTrace> {
    let has_roots_to_tell_apart = holder.binaries.is_some_and(|held| held.share >= LEAST_TRACED_BYTES)
        || holder.memory.is_some_and(|memory| memory.dictionary > 0 && memory.heap >= LEAST_TRACED_BYTES);
    has_roots_to_tell_apart.then(|| reader.accounting.trace_heap(&reader.vm.target, holder.at))?
}

/// Sums `messages`, which stand for a queue of this `length`, by their shapes.
fn shapes(messages: Vec<Message>, length: u64) -> Vec<Shape> {
    let sampled = messages.len() as u64;
    let mut by_shape = indexmap::IndexMap::<_, Shape, foldhash::fast::RandomState>::default();
    for Message { shape, contents, bytes, binary_share, is_cut } in messages {
        let sum = by_shape.entry(shape.clone()).or_insert(Shape { shape, example: contents, ..Shape::default() });
        sum.add(&Shape { count: 1, bytes, binary_share, is_estimate: is_cut, ..Shape::default() });
    }
    let mut shapes = ranked(by_shape.into_values(), usize::MAX, |shape| (shape.count, shape.bytes));
    if shapes.len() > MAX_SHAPES + 1 {
        let mut others = Shape { shape: OTHER_SHAPES.into(), ..Shape::default() };
        shapes.drain(MAX_SHAPES..).for_each(|shape| others.add(&shape));
        shapes.push(others);
    }
    for shape in shapes.iter_mut().filter(|_| sampled != length) {
        for sum in [&mut shape.count, &mut shape.bytes, &mut shape.binary_share] {
            *sum = (*sum as f64 * length as f64 / sampled as f64).round() as u64;
        }
        shape.is_estimate = true;
    }
    shapes
}

impl Shape {
    fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.binary_share = self.binary_share.saturating_add(other.binary_share);
        self.is_estimate |= other.is_estimate;
    }
}

fn missing(sweep: &Sweep, history: Option<&History>) -> Vec<(&'static str, String)> {
    let totals = &sweep.totals;
    let not_found = |is_missing: bool| is_missing.then(|| "they could not be found in this build".to_owned());
    let changing = |count: usize, what: &str| (count > 0).then(|| format!("{count} {what}"));
    let has_no_pages =
        sweep.resident.as_ref().is_some_and(|it| it.in_allocators.is_empty() && !totals.allocators.is_empty());
    let parts = [
        ("classes", totals.classes.err().map(String::from)),
        ("resident pages", has_no_pages.then(|| "/proc/PID/pagemap cannot be read, so the rest is unexplained".into())),
        ("atoms", not_found(totals.atoms.is_none())),
        ("ports", not_found(totals.ports.is_none())),
        ("tables", not_found(sweep.table_count == 0)),
        ("persistent terms", sweep.persistent_terms.as_ref().err().map(|&why| why.into())),
        (
            "some processes",
            changing(
                sweep.unread_processes.len(),
                "kept changing, or came after the limit on reads. Their memory or binaries are left out",
            ),
        ),
        (
            "some tables",
            changing(sweep.unread_owners.len(), "owners kept making or deleting tables")
                .filter(|_| sweep.table_count > 0),
        ),
        (
            "growth",
            history.filter(|it| !it.is_long_enough()).map(|it| format!("too few sweeps were made ({})", it.sweeps())),
        ),
    ];
    parts.into_iter().filter_map(|(part, why)| Some((part, why?))).collect()
}
