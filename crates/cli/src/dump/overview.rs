//! What `dump` prints by default: first what matters in an incident, and then the processes grouped by their stacks.
//!
//! However many processes there are, it stays within [`MAX_LINES`], and says what it has left out.

use super::{Listing, Order};
use beamsight_engine::dump::Row;
use beamsight_profile::{FrameId, Process};
use beamsight_runtime::{GvlUse, Idleness, Peer};
use foldhash::HashMap;
use indicatif::HumanBytes;
use std::cmp::Reverse;
use std::io::{self, Write};

const MAX_LINES: usize = 400;
/// How many deadlocks, callees, queues and large processes are listed.
const TOP: usize = 5;
/// How many members of one deadlock are listed.
const RING_MEMBERS: usize = 8;
/// How many kinds of member a group names.
const KINDS_NAMED: usize = 4;
/// The limit on the lines of one stack is lowered through these, until the whole text fits.
const STACK_LINES: [usize; 3] = [usize::MAX, 40, 12];

/// The processes that have the same state and the same stack, and wait on the same kind of callee.
struct Group<'a> {
    first: &'a Row,
    count: u64,
    memory: Option<u64>,
    queued: Option<u64>,
    /// By [`Row::kind`]: how many members have that name and initial call, and the first of them.
    kinds: HashMap<u32, (u64, &'a Row)>,
    has_one_callee: bool,
}

/// What a group has of its members' callees.
#[derive(PartialEq, Eq, Hash)]
enum CalleeKind<'a> {
    /// By [`Row::kind`], if it is in the dump.
    Process(Option<u32>),
    Port,
    Node(&'a str),
}

struct Overview<'a> {
    listing: &'a Listing<'a>,
    /// Each callee, with how many call it and how many wait on it through those too. The largest total comes first.
    callees: Vec<(&'a Peer, u64, u64)>,
    longest_queues: Vec<&'a Row>,
    largest: Vec<&'a Row>,
    groups: Vec<Group<'a>>,
}

pub(super) fn write(listing: &Listing, order: Option<Order>, out: &mut dyn Write) -> io::Result<()> {
    let overview = Overview {
        listing,
        callees: callees(listing),
        longest_queues: top(listing, |row| row.sizes().message_queue_len),
        largest: top(listing, |row| row.sizes().memory),
        groups: groups(listing, order),
    };
    let mut texts = STACK_LINES.into_iter().map(|limit| overview.lines(limit));
    let fitting = texts.by_ref().take(STACK_LINES.len() - 1).find(|(_, is_whole)| *is_whole);
    let (lines, _) = fitting.or_else(|| texts.next()).unwrap_or_default();
    lines.iter().try_for_each(|line| writeln!(out, "{line}"))
}

/// The rows with the most of a figure, if they have any.
fn top<'a>(listing: &Listing<'a>, figure: impl Fn(&Row) -> Option<u64>) -> Vec<&'a Row> {
    let mut top: Vec<&Row> = Vec::new();
    let mut to_beat = Some(0);
    for row in listing.dump.rows.iter() {
        if figure(row) > to_beat {
            top.insert(top.partition_point(|other| figure(other) >= figure(row)), row);
            top.truncate(TOP);
            to_beat = top.get(TOP - 1).map_or(to_beat, |last| figure(last));
        }
    }
    top
}

fn callees<'a>(listing: &Listing<'a>) -> Vec<(&'a Peer, u64, u64)> {
    let dump = listing.dump;
    let next = |callee: &Peer| dump.rows.callee(&dump.rows[dump.index_of(callee.id()?)?]);
    // Each callee's counts, and its place in the order of the rows.
    let mut counts = HashMap::<&Peer, (u64, u64, usize)>::default();
    for (index, row) in dump.rows.iter().enumerate() {
        if let Some(callee) = dump.rows.callee(row) {
            counts.entry(callee).or_insert((0, 0, index)).0 += 1;
        }
    }
    for (callee, direct) in Vec::from_iter(counts.iter().map(|(&callee, &(direct, ..))| (callee, direct))) {
        let mut chain = Vec::new();
        for later in std::iter::successors(Some(callee), |callee| next(callee)).take(64) {
            if !chain.contains(&later) {
                chain.push(later);
                counts.entry(later).and_modify(|(_, total, _)| *total += direct);
            }
        }
    }
    let in_rings = foldhash::HashSet::from_iter(dump.deadlocks.iter().flatten().map(|&index| dump.rows[index].id));
    // The member of a ring that only the one before it calls has been shown with that ring.
    counts.retain(|callee, (direct, ..)| *direct > 1 || callee.id().is_none_or(|id| !in_rings.contains(&id)));
    let mut callees = Vec::from_iter(counts);
    callees.sort_unstable_by_key(|&(_, (direct, total, first))| (Reverse((total, direct)), first));
    callees.into_iter().take(TOP).map(|(callee, (direct, total, _))| (callee, direct, total)).collect()
}

fn groups<'a>(listing: &Listing<'a>, order: Option<Order>) -> Vec<Group<'a>> {
    let dump = listing.dump;
    let mut indices = HashMap::default();
    let mut groups = Vec::new();
    for row in dump.rows.iter() {
        let callee = dump.rows.callee(row);
        let callee_kind = callee.map(|callee| match callee {
            &Peer::Process { id, .. } => CalleeKind::Process(dump.index_of(id).map(|index| dump.rows[index].kind)),
            Peer::Port(_) => CalleeKind::Port,
            Peer::Remote { node, .. } => CalleeKind::Node(node),
        });
        let holds_gvl = dump.rows.gvl(row) == Some(GvlUse::Holds);
        let index = *indices.entry((row.stack, dump.rows.state(row), callee_kind, holds_gvl)).or_insert_with(|| {
            let kinds = HashMap::default();
            groups.push(Group { first: row, count: 0, memory: None, queued: None, kinds, has_one_callee: true });
            groups.len() - 1
        });
        let (group, sizes) = (&mut groups[index], row.sizes());
        let add = |sum: Option<u64>, part: Option<u64>| part.map(|part| part.saturating_add(sum.unwrap_or(0))).or(sum);
        group.count += 1;
        group.memory = add(group.memory, sizes.memory);
        group.queued = add(group.queued, sizes.message_queue_len);
        group.kinds.entry(row.kind).or_insert((0, row)).0 += 1;
        group.has_one_callee &= callee == dump.rows.callee(group.first);
    }
    match order {
        Some(order) => groups.sort_by_key(|group| order.key(group.memory, group.queued)),
        None => groups.sort_by_key(|group| (group.first.idleness != Idleness::Busy, Reverse(group.count))),
    }
    groups
}

impl Overview<'_> {
    /// The text with at most `limit` lines for each stack, and whether that has every group.
    fn lines(&self, limit: usize) -> (Vec<String>, bool) {
        let listing = self.listing;
        let dump = listing.dump;
        let mut lines = vec![listing.heading()];
        let mut section = |title: &str, body: Vec<String>| {
            if !body.is_empty() {
                lines.extend([String::new(), title.into()].into_iter().chain(body));
            }
        };
        for ring in dump.deadlocks.iter().take(TOP) {
            let title = format!(
                "Deadlock of {} processes: each is in a call to the next, and the last to the first",
                ring.len()
            );
            let mut members =
                Vec::from_iter(ring.iter().take(RING_MEMBERS).map(|&index| self.member(&dump.rows[index])));
            members.extend((ring.len() > RING_MEMBERS).then(|| format!("  and {} more", ring.len() - RING_MEMBERS)));
            section(&title, members);
        }
        if dump.deadlocks.len() > TOP {
            section(&format!("{} more deadlocks", dump.deadlocks.len() - TOP), vec!["  --json lists them all".into()]);
        }
        section(
            "Most waited for",
            self.callees.iter().flat_map(|&callee| self.callee(callee, limit.min(12))).collect(),
        );
        section("Longest queues", self.longest_queues.iter().map(|row| format!("  {}", listing.line(row))).collect());
        section("Largest", self.largest.iter().map(|row| format!("  {}", listing.line(row))).collect());

        let groups = self.groups.iter().map(|group| (self.group(group, limit), group.count, dump.noun()));
        let fibers = self.fibers().into_iter().map(|(stack, count, row)| {
            let title =
                format!("{count} parked {} of {}", if count == 1 { "fiber" } else { "fibers" }, listing.who(row));
            ([title].into_iter().chain(self.stack(stack, limit)).collect(), count, "fibers")
        });
        let mut left_out: Vec<(&str, u64, u64)> = Vec::new();
        for (text, count, noun) in groups.chain(fibers) {
            match left_out.last_mut() {
                None if lines.len() + text.len() + 4 <= MAX_LINES => {
                    lines.extend([String::new()].into_iter().chain(text))
                }
                Some((same, stacks, members)) if *same == noun => (*stacks, *members) = (*stacks + 1, *members + count),
                _ => left_out.push((noun, 1, count)),
            }
        }
        lines.extend(left_out.first().map(|_| String::new()));
        for (noun, stacks, members) in &left_out {
            lines.push(format!("{members} more {noun} have {stacks} other stacks: --each lists them all"));
        }
        (lines, left_out.is_empty())
    }

    /// A member of a deadlock, with the function of the application's that has made the call.
    fn member(&self, row: &Row) -> String {
        let labels = self.listing.dump.rows.stack(row).iter().map(|frame| &self.listing.labels[frame.0 as usize]);
        let is_library = |label: &str| {
            ["gen:", "gen_server:", "gen_statem:", "GenServer.", "Agent.", "Task."]
                .iter()
                .any(|it| label.starts_with(it))
        };
        let place = labels.clone().rfind(|label| !is_library(label)).or(labels.clone().next_back());
        format!("  {}, in {}", self.listing.who(row), place.map_or("", |label| label))
    }

    fn callee(&self, (callee, direct, total): (&Peer, u64, u64), limit: usize) -> Vec<String> {
        let dump = self.listing.dump;
        let others = if total > direct { format!(", and {} more behind them", total - direct) } else { String::new() };
        let count = format!("  {direct} {}{others}", if direct == 1 { "caller" } else { "callers" });
        let Some(row) = callee.id().and_then(|id| dump.index_of(id)).map(|index| &dump.rows[index]) else {
            return vec![format!("{count}: {}", self.listing.peer(callee))];
        };
        [format!("{count}: {}", self.listing.line(row))]
            .into_iter()
            .chain(self.stack(dump.rows.stack(row), limit))
            .collect()
    }

    fn group(&self, group: &Group, limit: usize) -> Vec<String> {
        let listing = self.listing;
        let (rows, first) = (&listing.dump.rows, group.first);
        let stack = self.stack(rows.stack(first), limit);
        if group.count == 1 {
            return [listing.line(first)].into_iter().chain(stack).collect();
        }
        let mut parts = vec![format!("{} {}: {}", group.count, listing.dump.noun(), rows.state(first))];
        parts.extend(group.memory.map(|bytes| HumanBytes(bytes).to_string()));
        parts.extend(group.queued.map(|count| format!("{count} queued")));
        let and_others = if group.has_one_callee { "" } else { " or another of its kind" };
        parts.extend(rows.callee(first).map(|callee| format!("in a call to {}{and_others}", listing.peer(callee))));
        parts.extend(listing.gvl(first));

        let title = |row: &Row| Process { pid: listing.dump.pid(row.id), ..rows.kind(row).clone() }.title().to_owned();
        let mut kinds = Vec::from_iter(group.kinds.iter());
        kinds.sort_unstable_by_key(|&(kind, &(count, _))| (Reverse(count), *kind));
        let name = |&(_, &(count, row)): &(_, &(u64, &Row))| match count {
            1 => listing.who(row),
            _ => format!("{count} × {}, such as {}", title(row), super::entries::names(&listing.dump.process(row))),
        };
        let mut members = Vec::from_iter(kinds.iter().take(KINDS_NAMED).map(name));
        let rest: u64 = kinds.iter().skip(KINDS_NAMED).map(|(_, (count, _))| count).sum();
        members.extend((rest > 0).then(|| format!("{rest} more")));
        [parts.join(", "), format!("  {}", members.join("; "))].into_iter().chain(stack).collect()
    }

    /// Each distinct stack of a thread's parked fibers, with how many have it.
    fn fibers(&self) -> Vec<(&[FrameId], u64, &Row)> {
        let dump = self.listing.dump;
        let mut groups = Vec::new();
        for (row, stacks) in dump.rows.iter().filter_map(|row| Some((row, dump.parked_stacks.get(&row.id)?))) {
            let mut stacks = Vec::from_iter(stacks);
            stacks.sort_unstable();
            groups.extend(stacks.chunk_by(PartialEq::eq).map(|same| (&same[0][..], same.len() as u64, row)));
        }
        groups.sort_by_key(|&(_, count, _)| Reverse(count));
        groups
    }

    /// The lines of a stack. If there are more than `limit`, a part near the root is left out.
    fn stack(&self, stack: &[FrameId], limit: usize) -> Vec<String> {
        let mut lines = Vec::from_iter(self.listing.stack_lines(stack));
        if lines.len() > limit {
            let gap = limit - limit / 4 - 1..lines.len() - limit / 4;
            lines.splice(gap.clone(), [format!("    ... {} more lines", gap.len())]);
        }
        lines
    }
}
