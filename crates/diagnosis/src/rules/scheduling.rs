//! Processes that do not get a scheduler, and schedulers that do not get a CPU or waste it.

use crate::Case;
use crate::activity::{self, Tally};
use crate::facts::Holds;
use crate::finding::{Clues, Finding, Kind, Severity};
use crate::words::{count, percent};
use beamsight_profile::{BUSY_WAIT, Ranking};

/// The shares of one scheduler's time in long turns, for a note and for a warning.
const HELD: [f64; 2] = [0.03, 0.08];
/// A warning also takes one turn of this many seconds, or this share of the time of all schedulers that work.
const LONG_TURN: f64 = 0.1;
const HELD_OF_ALL: f64 = 0.02;
/// Processes that wait while less than this share of the schedulers is busy are suspended, or wait for a dirty scheduler.
const SATURATED: f64 = 0.7;
/// The processes that wait for each scheduler, for a note and for a warning.
const QUEUED: [u64; 2] = [4, 10];
/// The shares of the periods in which the quota runs out, for a note and for a warning.
const THROTTLED: [f64; 2] = [0.05, 0.25];
/// A cgroup with next to no work has few periods, so a warning also takes this many seconds of throttling in each.
const LEAST_THROTTLED: f64 = 0.02;
/// Spinning is a note from this many cores on, if it is also this share of the CPU time.
const SPINNING_CORES: f64 = 0.25;
const SPINNING_SHARE: f64 = 0.5;

pub(super) fn long_turns(case: &Case) -> Vec<Finding> {
    let facts = case.facts;
    let Some(schedulers) = facts.schedulers.as_ref().filter(|_| !facts.is_stopped) else { return Vec::new() };
    let all = schedulers.holds.iter();
    let findings = all.filter(|holds| holds.total >= HELD[0] * facts.seconds).take(10).map(|holds| {
        let (who, share) = (&holds.who, holds.total / facts.seconds);
        let place = match &holds.blocked_in[..] {
            [] => place_on_cpu(case, holds).map(|place| format!(", in {place}")),
            stack => Some(format!(", blocked in `{}`", stack.join("` < `"))),
        };
        let summary = format!(
            "{who} holds a scheduler for up to {:.0} ms at a time{}",
            1000.0 * holds.longest,
            place.unwrap_or_default()
        );
        let evidence = format!(
            "{} long turns took {} of one scheduler's time. A turn should take about 1 ms.",
            count(holds.count),
            percent(share)
        );
        let next = "All else on that scheduler waits meanwhile. Split up its work or its input, or make the NIF dirty. If it is collecting, keep its heap smaller."
            .to_owned()
            + &facts.suggest("trace schedules", "lists each long turn");
        let of_all = share / schedulers.used.max(1) as f64;
        let severity = Severity::warning_if(share >= HELD[1] && (holds.longest >= LONG_TURN || of_all >= HELD_OF_ALL));
        Finding::new(Kind::LongSchedule, severity, who.title(), summary, next)
            .because([evidence])
            .with(Clues { size: of_all, ..Clues::default() })
    });
    findings.collect()
}

/// Where the samples are that were taken during the turns.
fn place_on_cpu(case: &Case, holds: &Holds) -> Option<String> {
    let (cpu, mut places) = (case.cpu?, Tally::default());
    let offset = (cpu.heading.start_unix_ns as f64 - case.facts.start_unix_ns as f64) / 1e9;
    for sample in &cpu.timeline {
        let time = offset + sample.time_ns as f64 / 1e9;
        let is_its =
            cpu.origin(sample.place).process.as_ref().is_some_and(|it| it.title_without_data() == holds.who.name);
        if is_its && holds.spans.iter().any(|&(start, end)| (start..end).contains(&time)) {
            places.add(activity::place(cpu, cpu.stack(sample.place)), sample.weight);
        }
    }
    places.largest().map(|(place, _)| place)
}

pub(super) fn run_queue(case: &Case) -> Vec<Finding> {
    let Some(schedulers) = &case.facts.schedulers else { return Vec::new() };
    let (waiting, used) = (case.usually(|calls| calls.runnable), schedulers.used.max(1));
    if waiting / used < QUEUED[0] || schedulers.busy < SATURATED * used as f64 {
        return Vec::new();
    }
    let (mut names, mut places) = (Tally::default(), Tally::default());
    case.facts.calls.iter().for_each(|calls| names.add(calls.runnable_name.clone(), calls.runnable));
    for (cpu, sum) in case.cpu.iter().flat_map(|cpu| cpu.sums().into_iter().map(move |sum| (cpu, sum))) {
        places.add(activity::place(cpu, cpu.stack(sum.place)), sum.weight);
    }
    let name = names.largest().map_or("processes".into(), |(name, _)| name);
    let summary =
        format!("At least {} processes wait for {used} busy schedulers, and most of them are {name}", count(waiting));
    let evidence =
        places.largest().map(|(place, share)| format!("{} of the CPU time goes to {place}.", percent(share)));
    let next = "There is more work than CPU. Limit how many run at once, make that code faster, or add cores."
        .to_owned()
        + &case.facts.suggest("record --group-by process", "shows where the time goes");
    vec![
        Finding::new(Kind::RunQueue, Severity::warning_if(waiting / used >= QUEUED[1]), &name, summary, next)
            .because(evidence),
    ]
}

pub(super) fn throttling(case: &Case) -> Vec<Finding> {
    let Some((cpu, quota)) = case.facts.cpu.as_ref().and_then(|cpu| Some((cpu, cpu.quota.as_ref()?))) else {
        return Vec::new();
    };
    if quota.throttled_periods < THROTTLED[0] {
        return Vec::new();
    }
    let summary = format!(
        "Its cgroup's quota of {:.2} cores runs out in {} of the periods",
        quota.cores,
        percent(quota.throttled_periods)
    );
    let evidence = [
        format!(
            "Its threads are held back for {:.0} ms in each second, summed over the CPUs.",
            1000.0 * quota.throttled
        ),
        format!("The VM uses {:.2} cores of the quota.", cpu.cores),
    ];
    let next = match case.facts.has_global_lock {
        true => "Raise the container's CPU limit, or give it less to do.",
        false => {
            "Raise the container's CPU limit. Or run no more schedulers than it has cores (+S), and stop their spinning (+sbwt none)."
        }
    };
    vec![
        Finding::new(
            Kind::CpuThrottled,
            Severity::warning_if(quota.throttled_periods >= THROTTLED[1] && quota.throttled >= LEAST_THROTTLED),
            "CPU quota",
            summary,
            next,
        )
        .because(evidence),
    ]
}

/// Spinning does harm only where it uses up a quota.
pub(super) fn busy_waiting(case: &Case) -> Vec<Finding> {
    let Some(cpu) = case.cpu else { return Vec::new() };
    let ranking = Ranking::of(cpu, false);
    let spun = ranking.shares.get(BUSY_WAIT).copied().unwrap_or(0) as f64;
    let (cores, share) = (spun / cpu.duration.as_nanos() as f64, spun / ranking.total.max(1) as f64);
    let is_throttled = throttling(case).iter().any(|finding| finding.severity == Severity::Warning);
    if share < SPINNING_SHARE || cores < SPINNING_CORES && !is_throttled {
        return Vec::new();
    }
    let summary = format!("{} of the CPU time is schedulers that spin while they wait for work", percent(share));
    let evidence = format!("That is {cores:.2} cores, which the operating system shows as load.");
    let next = "This buys latency with CPU time. If the CPU is shared or has a quota, start the VM with +sbwt none +sbwtdcpu none +sbwtdio none.";
    vec![
        Finding::new(Kind::BusyWait, Severity::warning_if(is_throttled), "schedulers", summary, next)
            .because([evidence]),
    ]
}
