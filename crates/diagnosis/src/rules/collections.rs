//! CPU time that goes to collecting garbage.

use crate::Case;
use crate::activity::{self, Tally};
use crate::facts::latest;
use crate::finding::{Clues, Finding, Kind, Severity};
use crate::words::{percent, size};
use beamsight_profile::{GVL, Kind as FrameKind};

/// Collections that take less of a core are no finding.
const LEAST_CORES: f64 = 0.15;
/// The shares of the time for a note and for a warning. Where each process is collected by itself and others run on, a
/// healthy compiler or broker spends up to half of its time so.
const SHARES: [f64; 2] = [0.45, 0.65];
const SHARES_UNDER_GLOBAL_LOCK: [f64; 2] = [0.2, 0.35];

pub(super) fn pressure(case: &Case) -> Vec<Finding> {
    let Some(cpu) = case.cpu else { return Vec::new() };
    let samples = Vec::from_iter(cpu.sums().into_iter().filter_map(|sum| {
        let name = cpu.origin(sum.place).process.as_ref()?.title_without_data();
        Some((name, cpu.stack(sum.place).any(|frame| frame.kind == FrameKind::Collection), sum))
    }));
    let (mut collected, mut places) = (Tally::default(), Tally::default());
    samples
        .iter()
        .filter(|sample| sample.1)
        .for_each(|(name, _, sum)| collected.add(Some(name.to_string()), sum.weight));
    let Some((name, its_part)) = collected.largest() else { return Vec::new() };
    let own = samples.iter().filter(|sample| sample.0 == name);
    own.clone()
        .filter(|sample| sample.1)
        .for_each(|(.., sum)| places.add(activity::place(cpu, cpu.stack(sum.place)), sum.weight));

    let (all_time, own_time) =
        (samples.iter().map(|it| it.2.weight as f64).sum::<f64>(), own.map(|it| it.2.weight as f64).sum::<f64>());
    let (cores, overall) = (collected.total as f64 / cpu.duration.as_nanos() as f64, collected.total as f64 / all_time);
    let its_share = places.total as f64 / own_time;
    let is_global = case.facts.has_global_lock;
    let (share, [note, warning]) = match is_global {
        true => (overall, SHARES_UNDER_GLOBAL_LOCK),
        false if cores * its_part >= LEAST_CORES => (its_share.max(overall), SHARES),
        false => (overall, SHARES),
    };
    if cores < LEAST_CORES || share < note {
        return Vec::new();
    }

    let holder = case
        .holders()
        .filter(|holder| holder.who.name == name && holder.members.is_empty())
        .max_by_key(|it| latest(&it.bytes));
    let title = holder.map_or(&*name, |holder| holder.who.title());
    let (summary, next) = match is_global {
        true => (
            format!("{} of the CPU time goes to garbage collection, which stops all threads", percent(overall)),
            "Allocate fewer objects there, or let the heap be larger with RUBY_GC_HEAP_FREE_SLOTS and RUBY_GC_MALLOC_LIMIT.",
        ),
        false => (
            format!("{title} spends {} of its CPU time in garbage collection", percent(its_share)),
            "A collection copies all that a process keeps. Move large state to ETS, raise its min_heap_size, and check that \
             nothing forces full collections: erlang:garbage_collect, hibernation or a low fullsweep_after.",
        ),
    };
    let evidence = [
        Some(format!(
            "Collections take {cores:.2} cores, which is {} of the application's CPU time.",
            percent(overall)
        )),
        places.largest().map(|(place, share)| {
            format!("{} of the time that {title} collects is set off by {place}.", percent(share))
        }),
        holder.map(|holder| format!("{} has {}.", holder.who, size(latest(&holder.bytes)))),
    ];
    let finding = Finding::new(Kind::GcPressure, Severity::warning_if(share >= warning), title, summary, next);
    let names = [name.clone()].into_iter().chain(is_global.then(|| GVL.into())).collect();
    vec![finding.because(evidence.into_iter().flatten()).with(Clues { names, ..Clues::default() })]
}
