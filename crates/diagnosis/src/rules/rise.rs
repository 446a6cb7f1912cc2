//! Whether a figure has grown in a way that matters.

use crate::Case;
use crate::facts::{Holder, Series, Source, latest};
use crate::trend::{self, Growth, LEAST_SAMPLES, Trend};

/// When memory is short, any gain of this share of the resident size counts.
const SHARE_OF_RESIDENT: f64 = 0.1;
/// A smaller gain of processes, atoms or ports is none.
pub(super) const LEAST_COUNT: i64 = 30;

#[derive(Clone, Copy)]
pub(super) struct Rise {
    pub from: u64,
    pub to: u64,
    pub seconds: f64,
    /// In a second.
    pub rate: f64,
    pub is_levelling_off: bool,
}

impl Rise {
    /// A steady rise by at least `least`.
    pub fn steady(case: &Case, series: &Series, least: i64) -> Option<Self> {
        Self::judged(case, series, |samples| trend::judge(samples, least))
    }

    /// A flight recorder's minutes may have a rise only at their end, so their last half is tried too.
    pub fn judged(case: &Case, series: &Series, judge: impl Fn(&[(f64, i64)]) -> Option<Growth>) -> Option<Self> {
        let has_half = case.facts.source == Source::FlightRecorder && series.len() >= 2 * LEAST_SAMPLES;
        [0].into_iter().chain(has_half.then_some(series.len() / 2)).find_map(|first| {
            let samples = &series[first..];
            let rate = judge(samples).filter(|growth| growth.trend == Trend::Rising)?.rate;
            let is_levelling_off = trend::is_levelling_off(samples) && !case.is_short_of_memory();
            Some(Self { rate, is_levelling_off, ..Self::between(samples)? })
        })
    }

    /// From the last time that it was near its lowest.
    pub fn since_lowest(series: &Series) -> Option<Self> {
        let (lowest, last) = (series.iter().map(|it| it.1).min()?, series.last()?.1);
        let first = series.iter().rposition(|it| it.1 <= lowest + (last - lowest) / 50)?;
        Self::between(&series[first..])
    }

    /// Any large gain of bytes, if memory is short. A node may die too soon for a steady rise to show.
    pub fn sudden(case: &Case, bytes: &Series) -> Option<Self> {
        let least = SHARE_OF_RESIDENT * latest(&case.facts.resident) as f64;
        Self::since_lowest(bytes).filter(|rise| case.is_short_of_memory() && rise.gain() as f64 >= least.max(1.0))
    }

    fn between(samples: &[(f64, i64)]) -> Option<Self> {
        let [(start, from), .., (end, to)] = *samples else { return None };
        let (seconds, [from, to]) = (end - start, [from, to].map(|value| value.max(0) as u64));
        (seconds > 0.0).then(|| Self {
            from,
            to,
            seconds,
            rate: to.saturating_sub(from) as f64 / seconds,
            is_levelling_off: false,
        })
    }

    pub fn gain(self) -> u64 {
        self.to.saturating_sub(self.from)
    }

    /// Such as `It went from 1 MiB to 9 MiB in 10 s.`
    pub fn evidence(self, spell: fn(u64) -> String) -> String {
        let end = if self.is_levelling_off { ", and is levelling off, as a cache does that warms up" } else { "" };
        format!("It went from {} to {} in {:.1} s{end}.", spell(self.from), spell(self.to), self.seconds)
    }
}

/// The rise in the number of processes that have one name.
pub(super) fn members_rise(case: &Case, group: &Holder) -> Option<Rise> {
    let are_many = |rise: &Rise| rise.to > 2 * rise.from && rise.gain() >= LEAST_COUNT as u64;
    let sudden = || Rise::sudden(case, &group.bytes).and(Rise::since_lowest(&group.members)).filter(are_many);
    Rise::steady(case, &group.members, LEAST_COUNT).or_else(sudden)
}
