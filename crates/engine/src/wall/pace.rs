//! When ticks happen, and how much each may read.
//!
//! Much of a tick's cost is for waking up with cold caches, so a few whole ticks tell more than many partial ones. A tick
//! therefore reads all busy processes, up to a limit, and the time until the next is what keeps the cost within budget.

use crate::realtime::RealTime;
use crate::sampler::Beat;
use beamsight_process::clock::{now_ns, own_cpu_ns};
use rustix::thread::{current_timer_slack, set_current_timer_slack};
use std::cell::Cell;
use std::num::NonZeroU64;
use std::ops::Range;
use std::time::Duration;

/// The share of a core that the whole recorder aims to take, beside its eBPF programs. A frequency above the default
/// raises it in proportion.
const BUDGET: f64 = 0.0135;
const MAX_BUDGET: f64 = 0.3;
const DEFAULT_PERIOD_NS: f64 = 1e9 / 99.0;
/// The part of that which goes to the quiet processes.
const PART_FOR_QUIET: f64 = 0.2;
/// A further share of a core for those, which grows with their number up to a million.
const BUDGET_FOR_A_MILLION: f64 = 0.02;
/// The most CPU time that a tick plans to spend on the busy processes.
const BUSY_ALLOWANCE_NS: f64 = 900_000.0;

/// The bounds on the average number of beats from one tick to the next. The upper one is for where the timer's samples use
/// up the budget. It gives way if the ticks alone would then do so.
const MIN_BEATS_APART: f64 = 2.0;
const MAX_BEATS_APART: f64 = 26.0;
/// A tick that takes longer than this goes on at ordinary priority.
const MAX_REAL_TIME_NS: u64 = 4_000_000;
/// The weight of the newest tick in the average cost.
const SMOOTHING: f64 = 0.1;
/// A tick that is late, as after beamsight was stopped, stands for at most this much of the time that was missed.
const MAX_DELAY_NS: u64 = 1_000_000_000;

/// A tick starts early enough to allow for a wake-up that is this late.
const USUAL_LATENESS_NS: u64 = 200_000;
/// It also allows this long for going back to sleep before the beat.
const LEAD_MARGIN_NS: u64 = 20_000;
/// Once this share of recent ticks has been over twice as late as is usual, the machine counts as busy for `BUSY_NS`.
const OFTEN_LATE: f64 = 0.12;
const BUSY_NS: u64 = 20_000_000_000;

/// A sample is on the beat if it comes at most this long after it.
const TOLERANCE_NS: u64 = 200_000;
/// The beat is lost when a quarter of this many samples are off it.
const SAMPLES_JUDGED: u32 = 500;

/// One tick.
pub(super) struct Tick {
    pub start_ns: u64,
    /// From the first CPU's timer to the last's.
    pub beat: Range<u64>,
    /// The time that the tick stands for.
    pub weight_ns: f64,
    /// The CPU time that it may spend on each VM's busy processes, and on its quiet ones.
    pub busy_allowance_ns: f64,
    pub quiet_allowance_ns: f64,
    pub priority: Cell<Option<RealTime>>,
}

impl Tick {
    /// Gives up real-time priority if the tick has overrun. The allowances are only estimates, and the VM may be waiting
    /// for this CPU.
    pub fn check_deadline(&self) {
        if now_ns() > self.start_ns + MAX_REAL_TIME_NS {
            self.priority.take();
        }
    }
}

pub(super) struct Pace {
    beat: Beat,
    /// The beat around which the next tick is placed.
    next_beat_ns: u64,
    last_tick_ns: u64,
    cpu_at_last_tick_ns: u64,
    /// How long before its beat a tick starts.
    lead_ns: f64,
    /// The average CPU time from one tick to the next.
    cost_ns: f64,
    /// The part of that which is the tick's own.
    tick_cost_ns: f64,
    /// The share of a core that the whole should be.
    budget: f64,
    /// The share of recent ticks that were late, and until when that makes the machine count as busy.
    late_share: f64,
    busy_until_ns: u64,
    samples: u32,
    samples_off_beat: u32,
    random: fastrand::Rng,
}

impl Pace {
    pub fn new(beat: Beat) -> Self {
        let mut pace = Self {
            beat,
            next_beat_ns: 0,
            last_tick_ns: 0,
            cpu_at_last_tick_ns: 0,
            lead_ns: 400_000.0,
            cost_ns: 500_000.0,
            tick_cost_ns: 500_000.0,
            budget: BUDGET,
            late_share: 0.0,
            busy_until_ns: 0,
            samples: 0,
            samples_off_beat: 0,
            random: fastrand::Rng::new(),
        };
        pace.restart();
        pace
    }

    pub fn restart(&mut self) {
        (self.last_tick_ns, self.cpu_at_last_tick_ns) = (now_ns(), own_cpu_ns());
        self.schedule();
    }

    pub fn set_beat(&mut self, beat: Beat) {
        self.beat = beat;
        self.schedule();
    }

    pub fn period_ns(&self) -> u64 {
        self.beat.period_ns
    }

    fn schedule(&mut self) {
        let first = self.beat.next_after(now_ns() + self.lead_ns as u64);
        let beats_to_pay = |cost_ns: f64| cost_ns / self.budget / self.beat.period_ns as f64;
        let most = beats_to_pay(self.tick_cost_ns).max(MAX_BEATS_APART);
        let beats = beats_to_pay(self.cost_ns).min(most).max(MIN_BEATS_APART);
        // The interval varies, so that no cycle of the VM's keeps step with it.
        let beats = (beats * (0.5 + self.random.f64())).round() as u64;
        self.next_beat_ns = first + (beats - 1) * self.beat.period_ns;
    }

    pub fn due_ns(&self) -> u64 {
        self.next_beat_ns - self.lead_ns as u64
    }

    /// `None` if no tick is due, unless it `is_forced`. The VMs have this many `processes` together.
    pub fn begin(&mut self, processes: usize, vms: usize, is_forced: bool) -> Option<Tick> {
        let start_ns = now_ns();
        if start_ns < self.due_ns() && !is_forced {
            return None;
        }
        let weight_ns = start_ns.min(self.next_beat_ns + MAX_DELAY_NS).saturating_sub(self.last_tick_ns) as f64;
        self.last_tick_ns = start_ns;

        let base = (BUDGET * (DEFAULT_PERIOD_NS / self.beat.period_ns as f64).max(1.0)).min(MAX_BUDGET);
        let for_size = BUDGET_FOR_A_MILLION * (processes as f64 / 1e6).min(1.0);
        self.budget = base + for_size;
        let cpu_ns = own_cpu_ns();
        let spent_ns = (cpu_ns - std::mem::replace(&mut self.cpu_at_last_tick_ns, cpu_ns)) as f64;
        // One costly event, such as a new library, moves the average only a little.
        self.cost_ns += SMOOTHING * (spent_ns.min(3.0 * self.cost_ns) - self.cost_ns);

        let vms = vms.max(1) as f64;
        Some(Tick {
            start_ns,
            beat: self.next_beat_ns..self.next_beat_ns + self.beat.spread_ns,
            weight_ns,
            busy_allowance_ns: BUSY_ALLOWANCE_NS / vms,
            quiet_allowance_ns: (PART_FOR_QUIET * base + for_size) * weight_ns / vms,
            priority: Cell::default(),
        })
    }

    /// `ready_ns` is when the tick had read all that it must read before the beat.
    ///
    /// The lead moves to where six ticks in seven are ready in time. A longer one would give more chains time to change.
    pub fn end(&mut self, tick: &Tick, ready_ns: u64) {
        let spent_ns = (own_cpu_ns() - self.cpu_at_last_tick_ns) as f64;
        self.tick_cost_ns += SMOOTHING * (spent_ns.min(3.0 * self.tick_cost_ns) - self.tick_cost_ns);
        // On a busy machine a wake-up is now and then milliseconds late, which no lead should make up for.
        let late_ns = tick.start_ns.saturating_sub(self.due_ns());
        self.late_share += SMOOTHING * (f64::from(late_ns > 2 * USUAL_LATENESS_NS) - self.late_share);
        if self.late_share > OFTEN_LATE {
            self.busy_until_ns = ready_ns + BUSY_NS;
        }
        let needed_ns = late_ns.min(USUAL_LATENESS_NS) + (ready_ns - tick.start_ns) + LEAD_MARGIN_NS;
        let factor = if needed_ns as f64 > self.lead_ns { 1.12 } else { 0.98 };
        self.lead_ns = (self.lead_ns * factor).min(2.0 * BUSY_ALLOWANCE_NS);
        self.schedule();
    }

    pub fn is_often_late(&self) -> bool {
        self.last_tick_ns < self.busy_until_ns
    }

    pub fn note_sample(&mut self, time_ns: u64) {
        self.samples += 1;
        self.samples_off_beat += u32::from(self.beat.phase(time_ns) > self.beat.spread_ns + TOLERANCE_NS);
    }

    /// A timer restarts when its CPU comes online, and slips when other perf events come and go.
    pub fn has_lost_the_beat(&mut self) -> bool {
        if self.samples < SAMPLES_JUDGED {
            return false;
        }
        4 * std::mem::take(&mut self.samples_off_beat) > std::mem::take(&mut self.samples)
    }
}

/// Sleeps without the 50 µs by which the kernel may otherwise put off a wake-up.
pub(super) fn sleep_until(time_ns: u64) {
    let slack = current_timer_slack().ok().and_then(NonZeroU64::new);
    let _ = set_current_timer_slack(Some(NonZeroU64::MIN));
    std::thread::sleep(Duration::from_nanos(time_ns.saturating_sub(now_ns())));
    let _ = set_current_timer_slack(slack);
}
