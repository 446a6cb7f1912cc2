//! Processes that others wait on: rings of calls, and bottlenecks.

use crate::Case;
use crate::activity::{Activity, Tally};
use crate::facts::{Calls, Deadlock, Seen, Who};
use crate::finding::{Clues, Finding, Kind, Severity};
use crate::words::count;
use std::collections::BTreeSet;

/// With fewer callers than this, a process has no queue. A task that is awaited has one caller, however slow it is.
const LEAST_QUEUED: u64 = 3;
/// The queues of all processes of one name are a note from the first sum on, and a warning from the second.
const QUEUED: [u64; 2] = [5, 10];
const MAX_CHAIN: usize = 8;

/// Whether `figure` has grown much from the first sweep to the last.
fn is_piling_up(case: &Case, figure: impl Fn(&Calls) -> u64) -> bool {
    let [first, .., last] = &case.facts.calls[..] else { return false };
    figure(last) > figure(first).saturating_add(20)
}

/// A call's timeout breaks a ring, and the same ring may then form again. So one that any sweep has proved is reported.
pub(super) fn deadlocks(case: &Case) -> Vec<Finding> {
    let names = |ring: &Deadlock| BTreeSet::from_iter(ring.members.iter().map(|member| member.who.name.clone()));
    let mut reported = BTreeSet::new();
    let newest_first = case.facts.calls.iter().rev().flat_map(|calls| &calls.deadlocks);
    let findings = newest_first.filter(|ring| reported.insert(names(ring))).take(MAX_CHAIN).map(|ring| {
        let own = names(ring);
        let in_sweep = |calls: &Calls| calls.deadlocks.iter().find(|it| names(it) == own).map(|it| it.behind);
        let (sweeps, seen) = (case.facts.calls.len(), case.facts.calls.iter().filter_map(in_sweep).count());
        let members = Vec::from_iter(ring.members.iter().map(|member| member.who.title()));
        let subject = members.join(", ") + if ring.size > members.len() as u64 { ", …" } else { "" };
        let behind = if ring.behind > 0 { format!(", with {} more waiting on them", count(ring.behind)) } else { String::new() };
        let summary = format!("{} processes wait on each other in a ring{behind}: {subject}", count(ring.size));
        let call = |member: &Seen| {
            let place = member.functions.iter().find(|it| !it.starts_with("gen") && !it.starts_with("Gen")).or(member.functions.last());
            let callee = member.callee.as_ref().map_or("the next".into(), Who::to_string);
            format!("{} waits on {callee}{}.", member.who, place.map_or(String::new(), |it| format!(", from `{it}`")))
        };
        let times = (seen < sweeps).then(|| format!("It was there in {seen} of {sweeps} sweeps, so it has just formed, or a timeout breaks it."));
        let next = "Ending any one of them breaks the ring, and fails the calls that wait on it. Then make one of these calls a cast, or hand it to another process.";
        let is_piling_up = is_piling_up(case, |calls| in_sweep(calls).unwrap_or(0));
        Finding::new(Kind::Deadlock, Severity::Critical, &subject, summary, next)
            .because(ring.members.iter().map(call).chain(times))
            .with(Clues { names: own.iter().cloned().collect(), size: ring.behind as f64, is_piling_up, ..Clues::default() })
    });
    findings.collect()
}

fn queued<'a>(calls: &'a Calls, name: &'a str) -> impl Iterator<Item = &'a Seen> {
    calls.seen.iter().filter(move |seen| seen.who.name == name && seen.callers >= LEAST_QUEUED)
}

pub(super) fn bottlenecks(case: &Case) -> Vec<Finding> {
    let Some(last) = case.facts.calls.iter().rev().take(2).max_by_key(|calls| calls.seen.len()) else {
        return Vec::new();
    };
    let rings = case.facts.calls.iter().flat_map(|calls| &calls.deadlocks).flat_map(|ring| &ring.members);
    let in_rings = BTreeSet::from_iter(rings.map(|member| &member.who.name));
    let mut names = BTreeSet::new();
    let firsts =
        last.seen.iter().filter(|seen| seen.callers >= LEAST_QUEUED && names.insert(&seen.who.name)).take(MAX_CHAIN);
    let mut findings = Vec::<Finding>::new();
    for first in firsts {
        let (name, chain) = (&first.who.name, chain(case, &first.who));
        let callers = case.usually(|calls| queued(calls, name).fold(0, |sum, seen| sum.saturating_add(seen.callers)));
        let is_told = findings.iter().any(|finding| chain.iter().any(|who| finding.clues.names.contains(&who.name)));
        if callers >= QUEUED[0] && !is_told && !chain.iter().any(|who| in_rings.contains(&who.name)) {
            findings.push(bottleneck(case, last, &chain, callers));
        }
    }
    findings
}

/// `first`, the process that it mostly waits on, and so on. A worker that is started for each call is no part of it.
fn chain(case: &Case, first: &Who) -> Vec<Who> {
    let next = |who: &Who| {
        let seen = Vec::from_iter(case.facts.calls.iter().flat_map(|it| &it.seen).filter(|it| it.who.name == who.name));
        let mut callees = Tally::default();
        seen.iter().for_each(|seen| callees.add(seen.callee.as_ref().map(Who::to_string), 1));
        let (commonest, _) = callees.largest().filter(|&(_, share)| share > 0.5)?;
        seen.iter().filter_map(|seen| seen.callee.clone()).find(|callee| callee.to_string() == commonest)
    };
    std::iter::successors(Some(first.clone()), next).take(MAX_CHAIN).collect()
}

fn bottleneck(case: &Case, last: &Calls, chain: &[Who], callers: u64) -> Finding {
    let (first, end) = (&chain[0], &chain[chain.len() - 1]);
    let waiters = |calls: &Calls| queued(calls, &first.name).fold(0u64, |sum, seen| sum.saturating_add(seen.waiters));
    let servers = queued(last, &first.name).count();
    let mut summary = format!("{} processes wait on {}", count(waiters(last).max(callers)), first.title());
    summary.extend(chain[1..].iter().map(|who| format!(", which waits on {}", who.title())));
    let activity = Activity::of(case, &Who { pid: None, ..end.clone() });
    let seen = Vec::from_iter(case.facts.calls.iter().flat_map(|it| &it.seen).filter(|it| it.who.name == end.name));
    let is_at_rest = 5 * seen.iter().filter(|seen| seen.is_at_rest).count() > 4 * seen.len();
    summary += &match &activity {
        _ if is_at_rest => ", which is idle, and has put off its answers".into(),
        Some(activity) => format!(", which {activity}"),
        None => String::new(),
    };

    let mut kinds = Tally::default();
    last.edges
        .iter()
        .filter(|edge| edge.1 == first.name)
        .for_each(|edge| kinds.add(Some(edge.0.clone()), edge.2.ceil() as u64));
    let whom = if servers > 1 { format!("the {servers} processes of that name") } else { first.to_string() };
    let evidence = [
        Some(format!("At least {} were in a call to {whom} nearly all the time.", count(callers)))
            .filter(|_| case.facts.calls.len() > 1),
        Some(
            waiters(last)
                .saturating_sub(queued(last, &first.name).fold(0, |sum, seen| sum.saturating_add(seen.callers))),
        )
        .filter(|&further| further > 0)
        .map(|further| format!("Another {} wait on those callers.", count(further))),
        kinds.largest().map(|(kind, _)| format!("Most of the callers are {kind}.")),
    ];
    let next = match is_at_rest {
        true => {
            "If it hands out work, this is how its workers wait. If it is a pool, all of its members are in use: enlarge it, or see what holds them."
        }
        false => {
            "It serves one caller at a time. Make that step faster, or move it out of the server: into the callers, or into a pool."
        }
    };
    let clues = Clues {
        names: chain.iter().map(|who| who.name.clone()).collect(),
        size: waiters(last) as f64,
        is_starved: activity.is_some_and(|activity| activity.is_starved),
        is_piling_up: is_piling_up(case, waiters),
        ..Clues::default()
    };
    let severity = Severity::warning_if(callers >= QUEUED[1] && (!is_at_rest || clues.is_piling_up));
    let finding =
        Finding::new(Kind::Bottleneck, severity, end.title(), summary, next.to_owned() + &case.facts.suggest_dump(end));
    finding.because(evidence.into_iter().flatten()).with(clues)
}
