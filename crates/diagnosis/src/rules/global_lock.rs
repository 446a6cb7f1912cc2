//! Threads that queue for the global lock.

use crate::Case;
use crate::activity::{self, Tally};
use crate::finding::{Clues, Finding, Kind, Severity};
use crate::words::percent;
use beamsight_profile::GVL;

/// How many threads wait on average for a note, and for a warning. That also needs the lock to be nearly always held.
const WAITING: [f64; 2] = [0.4, 0.8];
const SATURATED_CORES: f64 = 0.7;

pub(super) fn contention(case: &Case) -> Vec<Finding> {
    let (facts, mut holders, mut places) = (case.facts, Tally::default(), Tally::default());
    let in_sweeps =
        || facts.calls.iter().map(|calls| calls.runnable as f64).sum::<f64>() / facts.calls.len().max(1) as f64;
    let waiting = case.wall.map_or_else(in_sweeps, |wall| {
        let waits = wall.sums().into_iter().filter(|sum| wall.stack(sum.place).any(|frame| &*frame.name == GVL));
        waits.map(|sum| sum.weight as f64).sum::<f64>() / wall.duration.as_nanos() as f64
    });
    if !facts.has_global_lock || waiting < WAITING[0] {
        return Vec::new();
    }

    if let Some(cpu) = case.cpu {
        for sum in cpu.sums() {
            holders.add(cpu.origin(sum.place).process.as_ref().map(|it| it.title_without_data().into()), sum.weight);
            places.add(activity::place(cpu, cpu.stack(sum.place)), sum.weight);
        }
    } else {
        for seen in facts.calls.iter().flat_map(|calls| &calls.seen).filter(|seen| seen.holds_global_lock) {
            holders.add(Some(seen.who.name.clone()), 1);
            places.add(seen.place(), 1);
        }
    }
    let (holder, place) = (holders.largest(), places.largest());
    let mut summary = format!("{waiting:.1} threads wait for the GVL on average");
    summary
        .extend(place.map(|(place, share)| format!(", while {} of the time under it goes to {place}", percent(share))));
    // The time that the machine or a quota withholds is time under the lock too. But a thread that only wakes up waits for a
    // core as well, and on a full machine those waits outweigh all work.
    let cores = facts.cpu.as_ref().map(|cpu| cpu.cores + cpu.waiting.unwrap_or(0.0).min(cpu.cores));
    let withheld = facts.cpu.as_ref().and_then(|cpu| cpu.waiting).filter(|&waiting| waiting >= 0.2);
    let evidence = [
        holder
            .as_ref()
            .map(|(name, share)| format!("The thread that holds it most is {name}, with {}.", percent(*share))),
        facts.cpu.as_ref().map(|cpu| {
            format!("The process uses {:.2} cores, and under the GVL it cannot use more than one.", cpu.cores)
        }),
        withheld.map(|waiting| format!("The machine is short of CPU too: {waiting:.1} threads wait for a core.")),
    ];
    let next = "More threads will not help. Make that code faster, move it to a job in another process, or run more processes with fewer threads each.";
    let severity = Severity::warning_if(waiting >= WAITING[1] && cores.is_none_or(|cores| cores >= SATURATED_CORES));
    let subject = holder.map_or("GVL".into(), |(name, _)| format!("GVL, held by {name}"));
    let finding =
        Finding::new(Kind::Bottleneck, severity, &subject, summary, next).because(evidence.into_iter().flatten());
    vec![finding.with(Clues { names: vec![GVL.into()], is_starved: true, ..Clues::default() })]
}
