//! A diagnosis as a page.

use crate::facts::{Facts, Series, Source, latest};
use crate::words::{count, size};
use crate::{Case, Finding, Kind, verdict, vital_signs};
use beamsight_profile::formats::html::{self, Card, Figure, Page, Table, Wait};
use std::collections::BTreeMap;

pub fn page<'a>(case: &Case<'a>, findings: &[Finding]) -> Page<'a> {
    let facts = case.facts;
    let card = |it: &Finding| Card {
        severity: it.severity.name(),
        kind: it.kind.name(),
        summary: it.summary.clone(),
        evidence: it.evidence.clone(),
        next: it.next.clone(),
    };
    let at =
        |&(time, bytes): &(f64, i64)| (facts.start_unix_ns.saturating_add((time * 1e9) as u64), bytes.max(0) as u64);
    let resident = html::Series { name: "resident".into(), points: facts.resident.iter().map(at).collect() };
    // Samples alone do not show that all is well.
    let is_silent = facts.source == Source::Profile && findings.is_empty();
    // The page opens with the profile that shows the first finding.
    let is_of_waits = findings.first().is_some_and(|it| matches!(it.kind, Kind::Bottleneck | Kind::Deadlock));
    let profiles = if is_of_waits { [case.wall, case.cpu] } else { [case.cpu, case.wall] };
    Page {
        title: format!("beamsight: {} ({})", facts.vm.runtime, facts.vm.details()),
        subtitle: Page::subtitle(&facts.host, facts.start_unix_ns, facts.seconds),
        start_unix_ns: Some(facts.start_unix_ns).filter(|&time| time > 0),
        verdict: (!is_silent).then(|| verdict(case, findings)),
        findings: findings.iter().map(card).collect(),
        vital_signs: vital_signs(case),
        missing: facts.missing.iter().filter(|_| !is_silent).map(|line| format!("Missing: {line}")).collect(),
        profiles: profiles.into_iter().flatten().collect(),
        base: None,
        series: Vec::from_iter((facts.resident.len() > 1).then_some(resident)),
        waits: waits(facts),
        tables: memory_tables(facts),
    }
}

/// The average of the sweeps.
fn waits(facts: &Facts) -> Vec<Wait> {
    let mut counts = BTreeMap::<_, f64>::new();
    for (caller, callee, count) in facts.calls.iter().flat_map(|calls| &calls.edges) {
        *counts.entry((caller, callee)).or_default() += count / facts.calls.len() as f64;
    }
    counts
        .into_iter()
        .map(|((caller, callee), count)| Wait { caller: caller.clone(), callee: callee.clone(), count })
        .collect()
}

fn now(series: &Series, spell: fn(u64) -> String) -> Figure {
    (latest(series) as f64, if latest(series) == 0 { String::new() } else { spell(latest(series)) })
}

fn change(series: &Series) -> Figure {
    let change = series.last().zip(series.first()).map_or(0, |(last, first)| last.1 - first.1);
    let sign = if change < 0 { '−' } else { '+' };
    (change as f64, if change == 0 { String::new() } else { format!("{sign}{}", size(change.unsigned_abs())) })
}

fn memory_tables(facts: &Facts) -> Vec<Table> {
    let Some(memory) = &facts.memory else { return Vec::new() };
    let parts = memory.parts.iter().filter(|(_, bytes)| latest(bytes) > 0);
    let parts = parts.map(|(name, bytes)| (name.replace('_', " "), vec![now(bytes, size), change(bytes)]));
    let processes = memory.processes.iter().map(|it| {
        let name = if it.members.is_empty() {
            it.who.to_string()
        } else {
            format!("{} × {}", count(latest(&it.members)), it.who)
        };
        (name, vec![now(&it.bytes, size), change(&it.bytes), now(&it.binaries, size), now(&it.queue, count)])
    });
    let tables = memory.tables.iter().map(|it| match &it.owner {
        Some(owner) => (
            format!("{}, owned by {owner}", it.name),
            vec![now(&it.bytes, size), change(&it.bytes), now(&it.count, count)],
        ),
        None => (
            format!("{} × {}", count(latest(&it.count)), it.name),
            vec![now(&it.bytes, size), change(&it.bytes), Figure::default()],
        ),
    });
    let mut all = vec![
        Table {
            title: "Memory of processes",
            columns: vec!["Process", "Size", "Change", "Binaries", "Messages"],
            rows: processes.collect(),
        },
        Table { title: "Memory of tables", columns: vec!["Table", "Size", "Change", "Rows"], rows: tables.collect() },
        Table { title: "Memory by kind", columns: vec!["Kind", "Size", "Change"], rows: parts.collect() },
    ];
    all.iter_mut().for_each(|table| table.rows.sort_by(|one, other| other.1[0].0.total_cmp(&one.1[0].0)));
    all
}
