//! The state behind `top`'s screen: the figures of the last refresh interval, and the sums since the start.

use beamsight_engine::census::Group;
use beamsight_profile::{FrameId, Frames, Profile, Ranking, Sample, Times, waiting_on};
use foldhash::HashMap;
use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

/// When a table has more rows than this, the half with the least time is forgotten.
const MAX_ROWS: usize = 20_000;
/// How many of the recorder's latest messages are kept, to be printed at exit.
const MAX_MESSAGES: usize = 20;

/// A column of numbers. The first two are of the last interval, and the next two are sums since the start. Only
/// processes have the others, which are of the last sweep.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Column {
    OwnNow,
    TotalNow,
    OwnTime,
    TotalTime,
    Queue,
    Memory,
    Callers,
}

impl Column {
    pub const ALL: [Self; 7] =
        [Self::OwnNow, Self::TotalNow, Self::OwnTime, Self::TotalTime, Self::Queue, Self::Memory, Self::Callers];
    pub const OF_FUNCTIONS: &[Self] = Self::ALL.split_at(4).0;
}

/// One row of a table.
pub(super) struct TableRow<'a> {
    pub name: &'a Arc<str>,
    /// The value in each column, in the order of [`Column::ALL`]. Times are in nanoseconds.
    pub values: [Option<u64>; Column::ALL.len()],
}

/// What is shown of the selected process.
pub(super) struct Detail {
    pub heading: String,
    /// Leaf first.
    pub stack: Vec<String>,
}

/// `latest` and `interval` are of the last refresh. The rest are sums since the start, or since a reset.
#[derive(Clone, Default)]
pub(super) struct Figures {
    pub latest: Ranking,
    /// How long `latest` took to record.
    pub interval: Duration,
    pub functions: HashMap<Arc<str>, Times>,
    pub processes: HashMap<Arc<str>, Times>,
    /// The last sweep of each VM, by its serial number. Processes are named as in `processes`.
    pub sweeps: HashMap<u64, HashMap<Arc<str>, Group>>,
    /// The commonest stack of each process among the samples of `latest`.
    pub sampled_stacks: HashMap<Arc<str>, Vec<FrameId>>,
    pub samples: u64,
    pub cut_short: u64,
    pub lost: u64,
}

pub(super) struct State {
    /// What is sampled, in words for the user.
    pub subject: String,
    pub sort_column: Column,
    /// The name of the process whose stack is shown.
    pub selected: Option<Arc<str>>,
    /// The recorder's latest messages, oldest first.
    pub messages: Vec<String>,
    pub live: Figures,
    /// A copy of the figures, which is shown during a pause while `live` goes on being updated.
    pub paused: Option<Figures>,
}

impl State {
    pub fn new(subject: String) -> Self {
        Self {
            subject,
            sort_column: Column::OwnNow,
            selected: None,
            messages: Vec::new(),
            live: Figures::default(),
            paused: None,
        }
    }

    /// Adds one refresh interval. `profile` has the samples of that interval.
    pub fn update(&mut self, profile: &Profile, interval: Duration, several_vms: bool) {
        let latest = Ranking::of(profile, several_vms);
        let live = &mut self.live;
        let mut sums = profile.sums();
        sums.sort_by_key(|sum| sum.count);
        let stack = |sum: &Sample| {
            let origin = profile.origin(sum.place);
            let name = origin.qualified(origin.process.as_ref()?.title(), several_vms);
            Some((name.into(), profile.stacks[sum.place.stack as usize].to_vec()))
        };
        live.sampled_stacks = sums.iter().filter_map(stack).collect();
        add_times(&mut live.functions, &latest.functions);
        add_times(&mut live.processes, &latest.processes);
        live.samples += profile.samples;
        live.cut_short += profile.cut_short.values().sum::<u64>();
        live.lost = profile.lost;
        live.latest = latest;
        live.interval = interval;
    }

    pub fn add_messages(&mut self, messages: Vec<String>) {
        self.messages.extend(messages);
        self.messages.drain(..self.messages.len().saturating_sub(MAX_MESSAGES));
    }

    pub fn toggle_pause(&mut self) {
        self.paused = if self.paused.is_some() { None } else { Some(self.live.clone()) };
    }

    pub fn reset(&mut self) {
        self.live = Figures { sweeps: std::mem::take(&mut self.live.sweeps), ..Figures::default() };
        self.paused = None;
    }

    pub fn shown(&self) -> &Figures {
        self.paused.as_ref().unwrap_or(&self.live)
    }

    fn group(&self, name: &str) -> Option<&Group> {
        self.shown().sweeps.values().find_map(|groups| groups.get(name))
    }

    pub fn function_rows(&self) -> Vec<TableRow<'_>> {
        let Figures { latest, functions, .. } = self.shown();
        self.sorted(functions.keys().map(|name| row(name, &latest.functions, functions, None)))
    }

    /// The processes that have used a CPU, and those that the last sweep found.
    pub fn process_rows(&self) -> Vec<TableRow<'_>> {
        let Figures { latest, processes, sweeps, .. } = self.shown();
        let others = sweeps.values().flat_map(HashMap::keys).filter(|&name| !processes.contains_key(name));
        self.sorted(
            processes.keys().chain(others).map(|name| row(name, &latest.processes, processes, self.group(name))),
        )
    }

    /// By the chosen column, largest first.
    fn sorted<'a>(&self, rows: impl Iterator<Item = TableRow<'a>>) -> Vec<TableRow<'a>> {
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| (Reverse((row.values[self.sort_column as usize], row.values)), row.name));
        rows
    }

    /// Moves the selection down by `steps` rows. Above the first row, nothing is selected.
    pub fn move_selection(&mut self, steps: isize) {
        let rows = self.process_rows();
        let index = rows.iter().position(|row| Some(row.name) == self.selected.as_ref());
        let next = index.map_or(usize::try_from(steps - 1).ok(), |index| index.checked_add_signed(steps));
        self.selected = next.and_then(|next| rows.get(next).or(rows.last())).map(|row| row.name.clone());
    }

    /// The stack of the selected process: as the last sweep found it, or if it was running, as the timer did.
    pub fn detail(&self, frames: &Frames) -> Option<Detail> {
        let name = self.selected.as_ref()?;
        let group = self.group(name);
        let saved = group.and_then(|group| group.example.stack.as_deref());
        let stack = saved.or(self.shown().sampled_stacks.get(name).map(Vec::as_slice)).unwrap_or_default();
        let heading = match group {
            Some(Group { count, example, .. }) => {
                let among = if *count > 1 { format!(", one of {count}") } else { String::new() };
                format!("{name} {}{among}: {}", example.pid.as_deref().unwrap_or_default(), example.state)
            }
            None => format!("{name}, as last sampled"),
        };
        let callee = group.and_then(|group| group.example.waiting_on.as_deref()).map(waiting_on);
        let labels = stack.iter().rev().map(|&id| frames.get(id)).filter(|frame| frame.kind.is_vm());
        Some(Detail { heading, stack: callee.into_iter().chain(labels.map(|frame| frame.label(true))).collect() })
    }
}

fn row<'a>(
    name: &'a Arc<str>,
    latest: &HashMap<Arc<str>, Times>,
    sums: &HashMap<Arc<str>, Times>,
    group: Option<&Group>,
) -> TableRow<'a> {
    let [latest, sum] = [latest, sums].map(|times| times.get(name).copied().unwrap_or_default());
    let [own, total, own_time, total_time] = [latest.own, latest.total, sum.own, sum.total].map(Some);
    let (queue, memory) = group.map_or((None, None), |group| (group.message_queue_len, group.memory));
    // Only a runtime that has messages has calls.
    let callers = queue.and(group).map(|group| group.callers);
    TableRow { name, values: [own, total, own_time, total_time, queue, memory, callers] }
}

/// Adds `latest` to `sums`, and keeps `sums` within [`MAX_ROWS`].
fn add_times(sums: &mut HashMap<Arc<str>, Times>, latest: &HashMap<Arc<str>, Times>) {
    for (name, &times) in latest {
        *sums.entry(name.clone()).or_default() += times;
    }
    if sums.len() > MAX_ROWS {
        let mut rows = Vec::from_iter(sums.drain());
        rows.sort_by_key(|(_, times)| Reverse(times.total));
        sums.extend(rows.into_iter().take(MAX_ROWS / 2));
    }
}
