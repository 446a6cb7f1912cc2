//! Code that is replaced while it is recorded. See `swaps.erl` for how a wrong name shows.

use super::{Check, Session};
use crate::checks::recording::{FREQUENCY, fold};
use crate::folded::Stack;
use anyhow::Result;
use beamsight_profile::View;
use beamsight_runtime::RawSample;
use beamsight_unwinder::beam::record::{Pointer, flag, role};
use std::collections::{BTreeMap, BTreeSet};

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    session.run("swaps")?;
    session.recording()?.log.replace(Some(Vec::new()));
    // A second holds 20 generations.
    let seconds = if session.job.emulated { 0.6 } else { 2.0 };
    let profile = fold(&session.profile((seconds * f64::from(FREQUENCY)) as u64)?, View::default())?;
    let samples = session.recording()?.log.take().unwrap_or_default();
    let records = Vec::from_iter(samples.iter().map(|raw| (raw.header, pointers(raw))));

    // Samples that are, or may be, in the replaced module.
    let inside = profile.filter(|stack| {
        caller(stack).is_some() && (stack.has("[unknown]") || stack.0.iter().any(|frame| frame.starts_with("swapped:")))
            || stack.0[0] == "[truncated]"
    });
    let generations: BTreeSet<u64> = inside.0.iter().filter_map(|(stack, _)| generation(stack)).collect();
    let is_named = |stack: &Stack| !stack.has("[unknown]") && !stack.has("[truncated]");
    let mut checks = vec![
        Check::share("hot loading: none misnamed", &inside, 1.0, is_right),
        Check::share("hot loading: named", &inside, 0.85, is_named),
        Check::of("hot loading: many generations", generations.len() >= 8, vec![format!("{generations:?}")]),
    ];

    // What the kernel itself said: which instances were at each address, and in each epoch.
    let mut by_address = BTreeMap::<u64, BTreeSet<u32>>::new();
    let mut by_epoch = BTreeMap::<(u64, u64), BTreeSet<u32>>::new();
    let in_modules =
        records.iter().filter(|(header, pointers)| header.has(flag::PROCESS) && pointers[role::JIT_PC].module != 0);
    for (header, pointers) in in_modules.clone() {
        for pointer in pointers.iter().filter(|pointer| pointer.module != 0) {
            by_address.entry(pointer.module).or_default().insert(pointer.fingerprint);
            by_epoch.entry((header.vm.beam().epoch, pointer.module)).or_default().insert(pointer.fingerprint);
        }
    }
    let epochs: BTreeSet<u64> = by_epoch.keys().map(|&(epoch, _)| epoch).collect();
    let most_at_one_address = by_address.values().map(BTreeSet::len).max().unwrap_or(0);
    let carried = in_modules.count() >= 100
        && most_at_one_address >= 4
        && (8..records.len() / 4).contains(&epochs.len())
        && by_epoch.values().all(|instances| instances.len() == 1);
    let seen =
        format!("{} records, {} epochs, {most_at_one_address} instances at one address", records.len(), epochs.len());
    checks.push(Check::of("raw records carry module and epoch", carried, vec![seen]));

    let old = session.measure("swaps old", 150)?.filter(|stack| !stack.is_overhead());
    checks.push(Check::share("old code is named", &old, 0.99, |stack| {
        stack.erlang() == ["swapped:run/1", "swapped:g00001/1"]
    }));
    checks.push(idle_then_purged(session)?);
    Ok(checks)
}

/// A module is sampled, lies idle while `serve` would twice renew its frames, runs again, and is purged
/// before those samples are read.
fn idle_then_purged(session: &mut Session) -> Result<Check> {
    session.run("")?;
    session.node.run("swaps first")?;
    session.profile(150)?;
    session.run("")?;
    for _ in 0..2 {
        session.recorder()?.forget_frames();
    }
    session.node.run("swaps last")?;
    // A scheduler's own stack may have `[unknown]` among its C frames, and says nothing of the module.
    let profile = fold(&session.profile(150)?, View::default())?.filter(|stack| !stack.is_overhead());
    let inside =
        profile.filter(|stack| stack.has("swapped:run/1") || stack.has("[unknown]") || stack.0[0] == "[truncated]");
    Ok(Check::share("hot loading: idle, then purged", &inside, 0.99, |stack| {
        stack.has("swaps:as_3/1") && stack.has("swapped:run/1") && !stack.has("[unknown]")
    }))
}

fn pointers(raw: &RawSample) -> Vec<Pointer> {
    let count = raw.header.vm.beam().pointers as usize;
    raw.vm.as_chunks().0.iter().take(count).map(|&words| Pointer::unpack(words)).collect()
}

fn number_after(stack: &Stack, prefix: &str) -> Option<u64> {
    stack.0.iter().find_map(|frame| frame.strip_prefix(prefix)?.strip_suffix("/1")?.parse().ok())
}

fn caller(stack: &Stack) -> Option<u64> {
    number_after(stack, "swaps:as_")
}

pub(crate) fn is_right(stack: &Stack) -> bool {
    generation(stack).zip(caller(stack)).is_none_or(|(generation, caller)| generation % 4 == caller)
}

pub(crate) fn generation(stack: &Stack) -> Option<u64> {
    number_after(stack, "swapped:g")
}
