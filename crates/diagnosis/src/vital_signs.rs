//! The few figures that say how a VM is doing, whether or not anything is wrong.

use crate::Case;
use crate::facts::latest;
use crate::words::{count, percent, size};
use beamsight_profile::Ranking;

/// Each a name and a value.
pub fn vital_signs(case: &Case) -> Vec<(String, String)> {
    let (facts, mut signs) = (case.facts, Vec::new());
    let mut add = |name: &str, value: Option<String>| signs.extend(value.map(|value| (name.into(), value)));
    add(
        "CPU",
        facts.cpu.as_ref().map(|cpu| {
            let quota = cpu.quota.as_ref().map(|it| format!(" of a quota of {:.2}", it.cores));
            let waiting = cpu.waiting.filter(|&it| it >= 0.1).map(|it| format!(", and {it:.1} threads wait for one"));
            format!("{:.2} cores{}{}", cpu.cores, quota.unwrap_or_default(), waiting.unwrap_or_default())
        }),
    );
    let ranking = case.cpu.filter(|cpu| cpu.samples > 0).map(|cpu| Ranking::of(cpu, false));
    add("CPU time", ranking.as_ref().map(Ranking::shares_text));
    add(
        "Hottest",
        ranking.as_ref().and_then(|ranking| {
            let (name, times) = ranking.functions.iter().max_by_key(|&(name, times)| (times.own, name))?;
            Some(format!("{name}, {:.0}%", ranking.percent(times.own)))
        }),
    );
    let runnable = case.usually(|calls| calls.runnable);
    add(
        "Schedulers",
        facts.schedulers.as_ref().map(|it| format!("{:.1} busy, and a run queue of {}", it.busy, count(runnable))),
    );
    add(
        "Memory",
        facts.resident.first().map(|&(_, first)| {
            let now = latest(&facts.resident);
            let change = Some(first.max(0) as u64)
                .filter(|first| first.abs_diff(now) > now / 100)
                .map(|it| format!(", from {}", size(it)));
            let limit = facts.memory_limit.map(|it| {
                let whose = if it.is_of_cgroup { "its cgroup" } else { "the machine" };
                format!("; {whose} uses {} of {}, without cached files", percent(it.share()), size(it.limit))
            });
            format!("{} resident{}{}", size(now), change.unwrap_or_default(), limit.unwrap_or_default())
        }),
    );
    add(
        "Threads",
        facts.calls.last().filter(|it| facts.has_global_lock && it.processes > 0).map(|calls| count(calls.processes)),
    );
    for counter in facts.counters.iter().filter(|counter| !counter.count.is_empty()) {
        let mut letters = counter.name.chars();
        let name = String::from_iter(letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters));
        add(&name, Some(format!("{} of {}", count(latest(&counter.count)), count(counter.limit))));
    }
    let holders = facts.memory.iter().flat_map(|memory| &memory.processes).filter(|holder| holder.members.is_empty());
    let longest = holders.max_by_key(|holder| latest(&holder.queue));
    add(
        "Longest mailbox",
        longest.map(|it| {
            if latest(&it.queue) == 0 {
                "all are empty".into()
            } else {
                format!("{}, {}", count(latest(&it.queue)), it.who)
            }
        }),
    );
    let largest = case.holders().filter(|holder| holder.members.is_empty()).max_by_key(|holder| latest(&holder.bytes));
    add("Largest process", largest.map(|it| format!("{}, {}", size(latest(&it.bytes)), it.who)));
    signs
}
