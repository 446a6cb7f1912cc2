//! The facts that samples alone give, for a capture that `record` has made.

use crate::facts::{Calls, Deadlock, Facts, Seen, Source, Who};
use beamsight_profile::{DEADLOCK, GVL, Measure, Profile};
use std::collections::BTreeMap;

const MAX_SEEN: usize = 32;

impl Facts {
    /// `has_global_lock` is that of the runtime whose functions the profile has.
    pub fn of_profile(profile: &Profile, has_global_lock: bool) -> Self {
        let vms = profile.os_processes();
        let mut missing = vec!["Memory, limits and schedulers: a recording has only samples.".into()];
        missing.extend(
            (vms.len() > 1)
                .then(|| format!("Which of its {} VMs a finding is about: they are judged together.", vms.len())),
        );
        let has_waits =
            profile.heading.measure == Measure::Wall && profile.frames.0.iter().all(|frame| &*frame.name != GVL);
        Self {
            vm: vms.first().map(|&vm| vm.clone()).unwrap_or_default(),
            host: profile.heading.host.clone(),
            source: Source::Profile,
            start_unix_ns: profile.heading.start_unix_ns,
            seconds: profile.duration.as_secs_f64(),
            has_global_lock,
            calls: Vec::from_iter(has_waits.then(|| average_calls(profile))),
            missing,
            ..Self::default()
        }
    }
}

/// A wall-clock profile as one sweep, with how many waited on average. It knows processes only by name.
fn average_calls(wall: &Profile) -> Calls {
    let named = |name: &str| Who { name: name.into(), ..Who::default() };
    // By name: how many there are that do not rest, how many call them, and how many wait on them at all.
    let mut counts = BTreeMap::<&str, [f64; 3]>::new();
    let mut rings = BTreeMap::<Vec<&str>, f64>::new();
    for sum in wall.sums() {
        let at_once = sum.weight as f64 / wall.duration.as_nanos().max(1) as f64;
        let chain = Vec::from_iter(wall.stack(sum.place).filter_map(|frame| frame.callee()));
        wall.origin(sum.place).process.iter().for_each(|it| counts.entry(it.title()).or_default()[0] += at_once);
        chain.iter().take(1).for_each(|&callee| counts.entry(callee).or_default()[1] += at_once);
        chain.iter().for_each(|&callee| counts.entry(callee).or_default()[2] += at_once);
        if let Some((last, before)) =
            chain.split_last().filter(|_| wall.stack(sum.place).any(|it| &*it.name == DEADLOCK))
        {
            let mut ring = chain[before.iter().rposition(|name| name == last).map_or(0, |at| at + 1)..].to_vec();
            let first = (0..ring.len()).min_by_key(|&index| ring[index]).unwrap_or(0);
            ring.rotate_left(first);
            *rings.entry(ring).or_default() += at_once;
        }
    }
    // Tasks that each have one caller are no queue, however many they are.
    let queues = counts.iter().filter(|(_, [own, callers, _])| *callers >= 2.0 * own.max(1.0));
    let seen = |(name, [_, callers, waiters]): (&&str, &[f64; 3])| Seen {
        who: named(name),
        callers: callers.round() as u64,
        waiters: waiters.round() as u64,
        ..Seen::default()
    };
    let mut seen = Vec::from_iter(queues.map(seen));
    seen.sort_by_key(|seen| std::cmp::Reverse(seen.waiters));
    seen.truncate(MAX_SEEN);
    let deadlock = |(ring, stuck): (Vec<&str>, f64)| {
        let member =
            |(name, callee): (&&str, &&str)| Seen { who: named(name), callee: Some(named(callee)), ..Seen::default() };
        let size = ring.len() as u64;
        Deadlock {
            members: ring.iter().zip(ring.iter().cycle().skip(1)).map(member).collect(),
            size,
            behind: (stuck.round() as u64).saturating_sub(size),
        }
    };
    Calls { seen, deadlocks: rings.into_iter().take(MAX_SEEN).map(deadlock).collect(), ..Calls::default() }
}
