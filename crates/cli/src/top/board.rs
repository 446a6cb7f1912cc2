//! What `top` knows: the last moment's figures, and the sums since it started.

use beamsight_profile::Profile;
use beamsight_profile::{Ranking, Times};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// Beyond this many rows, the smaller half is forgotten.
const MAX_ROWS: usize = 20_000;
const MAX_NEWS: usize = 20;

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

#[derive(Clone, Default)]
pub(super) struct Figures {
    pub now: Ranking,
    /// How long `now` took to record.
    pub moment: Duration,
    pub functions: HashMap<Arc<str>, Times>,
    pub processes: HashMap<Arc<str>, Times>,
    pub samples: u64,
    pub cut_short: u64,
    pub lost: u64,
}

pub(super) struct Board {
    pub subject: String,
    pub order: Column,
    pub news: Vec<String>,
    live: Figures,
    /// What is shown during a pause. Sampling goes on.
    pub paused: Option<Figures>,
}

impl Board {
    pub fn new(subject: String) -> Self {
        Self { subject, order: Column::OwnNow, news: Vec::new(), live: Figures::default(), paused: None }
    }

    pub fn update(&mut self, now: Ranking, moment: Duration, profile: &Profile) {
        let live = &mut self.live;
        for (sums, part) in [(&mut live.functions, &now.functions), (&mut live.processes, &now.processes)] {
            part.iter().for_each(|(name, &times)| *sums.entry(name.clone()).or_default() += times);
            if sums.len() > MAX_ROWS {
                let mut rows = Vec::from_iter(sums.drain());
                rows.sort_by_key(|(_, times)| std::cmp::Reverse(times.total));
                sums.extend(rows.into_iter().take(MAX_ROWS / 2));
            }
        }
        live.samples += profile.samples;
        live.cut_short += profile.cut_short.values().sum::<u64>();
        (live.now, live.moment, live.lost) = (now, moment, profile.lost);
    }

    pub fn tell(&mut self, news: Vec<String>) {
        self.news.extend(news);
        self.news.drain(..self.news.len().saturating_sub(MAX_NEWS));
    }

    pub fn toggle_pause(&mut self) {
        self.paused = self.paused.is_none().then(|| self.live.clone());
    }

    pub fn reset(&mut self) {
        (self.live, self.paused) = (Figures::default(), None);
    }

    pub fn shown(&self) -> &Figures {
        self.paused.as_ref().unwrap_or(&self.live)
    }

    /// Each name with its nanoseconds in each column, in order.
    pub fn rows<'a>(
        &self,
        now: &HashMap<Arc<str>, Times>,
        sums: &'a HashMap<Arc<str>, Times>,
    ) -> Vec<(&'a str, [u64; 4])> {
        let row = |(name, sum): (&'a Arc<str>, &Times)| {
            let now = now.get(name).copied().unwrap_or_default();
            (&**name, [now.own, now.total, sum.own, sum.total])
        };
        let mut rows = Vec::from_iter(sums.iter().map(row));
        rows.sort_by_key(|&(name, times)| (std::cmp::Reverse((times[self.order as usize], times)), name));
        rows
    }
}
