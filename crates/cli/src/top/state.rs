//! The state behind `top`'s screen: the figures of the last refresh interval, and the sums since the start.

use beamsight_profile::{Profile, Ranking, Times};
use foldhash::HashMap;
use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

/// When a table has more rows than this, the half with the least time is forgotten.
const MAX_ROWS: usize = 20_000;
/// How many of the recorder's latest messages are kept, to be printed at exit.
const MAX_MESSAGES: usize = 20;

/// A column of numbers. The first two are of the last interval, and the others are sums since the start.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Column {
    OwnNow,
    TotalNow,
    OwnTime,
    TotalTime,
}

impl Column {
    pub const ALL: [Column; 4] = [Column::OwnNow, Column::TotalNow, Column::OwnTime, Column::TotalTime];
}

/// One row of a table.
pub(super) struct TableRow<'a> {
    pub name: &'a str,
    /// The value in each column, in the order of [`Column::ALL`].
    pub nanoseconds: [u64; Column::ALL.len()],
}

/// `latest` and `interval` are of the last refresh. The rest are sums since the start, or since a reset.
#[derive(Clone, Default)]
pub(super) struct Figures {
    pub latest: Ranking,
    /// How long `latest` took to record.
    pub interval: Duration,
    pub functions: HashMap<Arc<str>, Times>,
    pub processes: HashMap<Arc<str>, Times>,
    pub samples: u64,
    pub cut_short: u64,
    pub lost: u64,
}

pub(super) struct State {
    /// What is sampled, in words for the user.
    pub subject: String,
    pub sort_column: Column,
    /// The recorder's latest messages, oldest first.
    pub messages: Vec<String>,
    live: Figures,
    /// A copy of the figures, which is shown during a pause while `live` goes on being updated.
    pub paused: Option<Figures>,
}

impl State {
    pub fn new(subject: String) -> Self {
        Self { subject, sort_column: Column::OwnNow, messages: Vec::new(), live: Figures::default(), paused: None }
    }

    /// Adds one refresh interval. `profile` has the samples of that interval, and `latest` is their ranking.
    pub fn update(&mut self, latest: Ranking, interval: Duration, profile: &Profile) {
        let live = &mut self.live;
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
        self.live = Figures::default();
        self.paused = None;
    }

    pub fn shown(&self) -> &Figures {
        self.paused.as_ref().unwrap_or(&self.live)
    }

    /// A row for each name in `sums`, sorted by the chosen column, largest first.
    pub fn rows<'a>(&self, latest: &HashMap<Arc<str>, Times>, sums: &'a HashMap<Arc<str>, Times>) -> Vec<TableRow<'a>> {
        let row = |(name, sum): (&'a Arc<str>, &Times)| {
            let latest = latest.get(name).copied().unwrap_or_default();
            TableRow { name, nanoseconds: [latest.own, latest.total, sum.own, sum.total] }
        };
        let mut rows = Vec::from_iter(sums.iter().map(row));
        rows.sort_by_key(|row| (Reverse((row.nanoseconds[self.sort_column as usize], row.nanoseconds)), row.name));
        rows
    }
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
