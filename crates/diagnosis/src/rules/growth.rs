//! What grows: heaps, binaries, tables, atoms, processes, ports, and the rest of the memory.

use super::mailboxes;
use super::rise::{LEAST_COUNT, Rise, members_rise};
use crate::Case;
use crate::facts::{Counter, Holder, Series, latest};
use crate::finding::{Clues, Finding, Kind, Severity};
use crate::trend::{self, Contents};
use crate::words::{amount, count, roughly, size};

/// A smaller gain is no finding. A process may have about 360 KiB of binaries as garbage.
const LEAST_BYTES: i64 = 512 << 10;
/// Over minutes, many a healthy heap rises more slowly than this until its next full collection.
const LEAST_RATE_OF_HEAP: f64 = 2000.0;
/// A heap's rise is garbage if what it can reach grows by less than this share of that.
const LEAST_LIVE_SHARE: f64 = 0.15;
/// A slower leak is only a note, unless it reaches the limit within [`DAY`]. This is 8 GiB a day.
const WARNING_RATE: f64 = 100_000.0;
const DAY: f64 = 86_400.0;
/// For what has no holder to vouch for it, and so may be an allocator's whim.
const LEAST_UNHELD_BYTES: i64 = 4 << 20;
/// What an atom with a long name takes, with its entries in the table.
const MOST_BYTES_OF_ATOM: u64 = 400;
const WARNING_COUNT_RATE: f64 = 5.0;

fn bytes_rise(case: &Case, series: &Series, least: i64) -> Option<Rise> {
    Rise::sudden(case, series).or_else(|| Rise::steady(case, series, least))
}

/// A finding on `what`, whose bytes have this `rise`.
fn leak(case: &Case, kind: Kind, subject: &str, what: String, rise: Rise, next: String) -> Finding {
    let limit = case.facts.memory_limit.filter(|_| !rise.is_levelling_off && case.facts.ending.is_none());
    let left =
        limit.map(|it| (it, it.limit.saturating_sub(it.used) as f64 / rise.rate)).filter(|&(_, left)| left < DAY);
    // A slow leak has gained most of what it holds before it was watched.
    let resident = latest(&case.facts.resident);
    let is_large = rise.gain() >= resident / 10 || rise.to >= resident / 3;
    let severity = match left {
        _ if case.is_short_of_memory() && is_large => Severity::Critical,
        Some((_, left)) if left < 600.0 => Severity::Critical,
        _ => Severity::warning_if(!rise.is_levelling_off && (rise.rate >= WARNING_RATE || left.is_some())),
    };
    let summary = match case.facts.ending {
        Some(_) => format!(
            "{what} grew by {} in the last {:.0} s, to {}",
            size(rise.gain()),
            rise.seconds.ceil(),
            size(rise.to)
        ),
        None => format!("{what} grows by {} a second, and has {}", size(rise.rate as u64), size(rise.to)),
    };
    let forecast =
        left.map(|(it, left)| format!("At this rate the limit of {} is reached in {}.", size(it.limit), roughly(left)));
    Finding::new(kind, severity, subject, summary, next)
        .because([rise.evidence(size)].into_iter().chain(forecast))
        .with(Clues { size: rise.rate, bytes: rise.to, bytes_rate: rise.rate, ..Clues::default() })
}

fn holder_rise(case: &Case, holder: &Holder) -> Option<Rise> {
    let contents = Contents { surviving: &holder.surviving, filled: &holder.filled };
    let steady = || Rise::judged(case, &holder.bytes, |sizes| trend::judge_heap(sizes, contents, LEAST_BYTES));
    Rise::sudden(case, &holder.bytes).or_else(|| {
        // A heap grows in steps, and what it keeps more smoothly.
        let smooth = contents.rise(LEAST_BYTES).map(|(samples, _)| samples);
        // A cache that is full and has its entries replaced goes on filling its heap, with garbage.
        let live_rate =
            holder.live.last_chunk().map(|[(start, before), (end, after)]| (after - before) as f64 / (end - start));
        let is_levelling_off = |rise: Rise| {
            live_rate.is_some_and(|live| live < LEAST_LIVE_SHARE * rise.rate)
                || smooth.map_or(rise.is_levelling_off, trend::is_levelling_off)
        };
        steady().map(|rise| Rise { is_levelling_off: is_levelling_off(rise) && !case.is_short_of_memory(), ..rise })
    })
}

pub(super) fn heaps_and_binaries(case: &Case) -> Vec<Finding> {
    let rising = Vec::from_iter(case.holders().filter_map(|holder| Some((holder, holder_rise(case, holder)?))));
    // Either a group tells of its members, or one member of its group.
    let is_told_better = |holder: &Holder, rise: Rise| {
        let mut related = rising
            .iter()
            .filter(|(it, _)| it.who.name == holder.who.name && it.members.is_empty() != holder.members.is_empty());
        related.any(|(_, other)| {
            if holder.members.is_empty() { other.rate > 1.5 * rise.rate } else { rise.rate <= 1.5 * other.rate }
        })
    };
    let finding = |&(holder, rise): &(&Holder, Rise)| {
        if is_told_better(holder, rise)
            || mailboxes::explains_bytes(case, holder)
            || members_rise(case, holder).is_some()
        {
            return None;
        }
        let who = match latest(&holder.members) {
            0 => holder.who.to_string(),
            members => format!("{} processes called {}", count(members), holder.who.title()),
        };
        let look = case.facts.suggest("memory", "tells what it holds");
        let found = if Rise::since_lowest(&holder.binaries).is_some_and(|binaries| 2 * binaries.gain() > rise.gain()) {
            let (next, cause) = binary_advice(holder);
            leak(
                case,
                Kind::BinaryGrowth,
                holder.who.title(),
                format!("The binary data held by {who}"),
                rise,
                next + &look,
            )
            .because(cause)
        } else {
            let next = format!("Find what its state, its stack or its dictionary keeps adding, and bound that.{look}");
            leak(case, Kind::HeapGrowth, holder.who.title(), format!("The heap of {who}"), rise, next)
        };
        let clues = Clues { names: vec![holder.who.name.clone()], ..found.clues.clone() };
        Some(found.with(clues)).filter(|it| it.severity != Severity::Note || rise.rate >= LEAST_RATE_OF_HEAP)
    };
    rising.iter().filter_map(finding).collect()
}

/// An old leak is large, and its heap may not have to grow while it is watched.
pub(super) fn filling_heaps(case: &Case) -> Vec<Finding> {
    let finding = |holder: &Holder| {
        let (who, bytes) = (&holder.who, latest(&holder.bytes));
        let (_, rate) = Contents { surviving: &holder.surviving, filled: &holder.filled }.rise(LEAST_BYTES)?;
        let is_told = holder_rise(case, holder).is_some() || mailboxes::explains_bytes(case, holder);
        (!is_told && rate >= WARNING_RATE && bytes >= latest(&case.facts.resident) / 10).then(|| {
            let summary = format!("The heap of {who} has {}, and fills by {} a second", size(bytes), size(rate as u64));
            let next =
                "That survives its collections, but only a full one tells a leak from garbage. Watch for longer.";
            Finding::new(Kind::HeapGrowth, Severity::Note, who.title(), summary, next)
        })
    };
    case.holders().filter_map(finding).collect()
}

/// What to do, and the evidence for that.
fn binary_advice(holder: &Holder) -> (String, Option<String>) {
    let half = latest(&holder.binaries) / 2;
    let (next, cause) = match *holder {
        Holder { garbage, .. } if garbage > half => (
            "It is collected too seldom: have it hibernate, or lower its fullsweep_after.",
            Some(format!("{} of that is garbage, which a full collection would free.", size(garbage))),
        ),
        Holder { pinned, .. } if pinned > half => (
            "Have it keep copies of those pieces, made with binary:copy/1.",
            Some(format!("It keeps small pieces of binaries, which pin {}.", size(pinned))),
        ),
        _ => ("Find which binaries it keeps, and bound those.", None),
    };
    (next.into(), cause)
}

pub(super) fn tables(case: &Case) -> Vec<Finding> {
    let tables = case.facts.memory.iter().flat_map(|memory| &memory.tables);
    let rising =
        Vec::from_iter(tables.filter_map(|table| Some((table, bytes_rise(case, &table.bytes, LEAST_BYTES / 4)?))));
    let findings = rising.iter().filter_map(|&(table, rise)| {
        let (name, counted) = (&table.name, count(latest(&table.count)));
        let (what, detail) = match &table.owner {
            Some(owner) => {
                (format!("The ETS table {name}"), format!("It has {counted} rows, and is owned by {owner}."))
            }
            None if rising
                .iter()
                .any(|(it, own)| it.owner.is_some() && it.name == *name && 1.5 * own.rate >= rise.rate) =>
            {
                return None;
            }
            None => (format!("The sum of the ETS tables called {name}"), format!("There are {counted} of them.")),
        };
        let next = "Find who inserts there and never deletes. Give its rows an expiry, or the table a bound.".into();
        Some(leak(case, Kind::EtsGrowth, name, what, rise, next).because([detail]))
    });
    findings.collect()
}

/// The counter of this name, its rise, and the seconds until it reaches its limit.
fn counter_rise<'a>(case: &Case<'a>, name: &str) -> Option<(&'a Counter, Rise, f64)> {
    let counter = case.facts.counters.iter().find(|counter| counter.name == name)?;
    let rise = Rise::steady(case, &counter.count, LEAST_COUNT)?;
    Some((counter, rise, counter.limit.saturating_sub(rise.to) as f64 / rise.rate))
}

fn forecast(case: &Case, counter: &Counter, left: f64) -> String {
    let limit = format!("{} {}", count(counter.limit), counter.name);
    match case.facts.ending {
        Some(_) => format!("The limit was {limit}."),
        None => format!("At this rate the limit of {limit} is reached in {}.", roughly(left)),
    }
}

/// Loading and compiling code make atoms too, but those are not all alike.
pub(super) fn atoms(case: &Case) -> Vec<Finding> {
    let Some((counter, rise, left)) = counter_rise(case, "atoms") else { return Vec::new() };
    let pattern = case.facts.memory.as_ref().and_then(|memory| memory.atom_pattern.as_deref());
    let severity = match pattern {
        _ if rise.is_levelling_off => return Vec::new(),
        _ if left < 300.0 => Severity::Critical,
        Some(_) => Severity::Warning,
        None if left < DAY => Severity::Note,
        None => return Vec::new(),
    };
    let like = pattern.map_or(String::new(), |pattern| format!(", most of them like {pattern}"));
    let summary = format!("{} atoms are made each second{like}", amount(rise.rate));
    let next = "Atoms are never freed, and the VM dies at their limit. Find the list_to_atom, binary_to_atom or \
        String.to_atom that gets outside data, and use the existing_atom form.";
    let finding = Finding::new(Kind::AtomGrowth, severity, pattern.unwrap_or("atoms"), summary, next);
    vec![finding.because([rise.evidence(count), forecast(case, counter, left)])]
}

fn count_severity(rise: Rise, left: f64) -> Severity {
    match left {
        _ if rise.is_levelling_off => Severity::Note,
        ..300.0 => Severity::Critical,
        _ => Severity::warning_if(rise.rate >= WARNING_COUNT_RATE),
    }
}

pub(super) fn processes(case: &Case) -> Vec<Finding> {
    let all = counter_rise(case, "processes");
    let finding = |holder: &Holder| {
        let (rise, name) = (members_rise(case, holder)?, holder.who.title());
        let summary = format!(
            "Processes called {name} pile up: {} more each second, and {} now",
            amount(rise.rate),
            count(rise.to)
        );
        let next = "Find who starts them, and why they do not end.".to_owned()
            + &case.facts.suggest("dump", "shows where they wait");
        let sudden = Rise::sudden(case, &holder.bytes);
        let severity =
            sudden.map_or(count_severity(rise, all.map_or(f64::MAX, |(.., left)| left)), |_| Severity::Critical);
        let memory = format!("Together they have {}.", size(latest(&holder.bytes)));
        let bytes_rate = Rise::since_lowest(&holder.bytes).map_or(0.0, |bytes| bytes.rate);
        let finding =
            Finding::new(Kind::ProcessGrowth, severity, name, summary, next).because([rise.evidence(count), memory]);
        Some(finding.because(all.map(|(counter, _, left)| forecast(case, counter, left))).with(Clues {
            size: rise.rate,
            bytes: latest(&holder.bytes),
            bytes_rate,
            ..Clues::default()
        }))
    };
    let mut findings = Vec::from_iter(case.holders().filter_map(finding));
    // Each may have a name of its own.
    findings.extend(all.filter(|_| findings.is_empty()).map(|(counter, rise, left)| {
        let next = "Find who starts them, and why they do not end.".to_owned()
            + &case.facts.suggest("dump", "groups them by stack");
        let summary = format!("Processes pile up: {} more each second, and {} now", amount(rise.rate), count(rise.to));
        Finding::new(Kind::ProcessGrowth, count_severity(rise, left), "processes", summary, next)
            .because([rise.evidence(count), forecast(case, counter, left)])
    }));
    findings
}

pub(super) fn ports(case: &Case) -> Vec<Finding> {
    let rising = counter_rise(case, "ports").or_else(|| counter_rise(case, "open files"));
    Vec::from_iter(rising.map(|(counter, rise, left)| {
        let summary = format!(
            "The number of {} grows by {} each second, and is {}",
            counter.name,
            amount(rise.rate),
            count(rise.to)
        );
        let next = format!(
            "Unless clients are connecting, find what is opened and never closed. `ls -l /proc/{}/fd` lists the files.",
            case.facts.vm.pid
        );
        Finding::new(Kind::PortGrowth, count_severity(rise, left), &counter.name, summary, next)
            .because([rise.evidence(count), forecast(case, counter, left)])
    }))
}

/// The parts that no process or table holds.
pub(super) fn other_memory(case: &Case) -> Vec<Finding> {
    let Some(memory) = &case.facts.memory else { return Vec::new() };
    let gain = |series| Rise::since_lowest(series).map_or(0, Rise::gain);
    let held =
        memory.processes.iter().map(|it| gain(&it.bytes)).chain(memory.tables.iter().map(|it| gain(&it.bytes))).max();
    let findings = memory.parts.iter().filter_map(|(part, series)| {
        let (what, next) = match &**part {
            "malloc" => ("Memory outside the VM's allocators", "A NIF or a C library allocates, and does not free."),
            "other_system" => (
                "The VM's memory for ports, drivers, NIFs and literals",
                "Look for a port's queue, or a NIF that allocates and does not free.",
            ),
            "binary" => (
                "Binary data that no one process or table holds",
                "Look for a port's queue, or a NIF that keeps binaries.",
            ),
            "code" => ("Loaded code", "Find who keeps loading modules."),
            "persistent_term" => ("The store of persistent terms", "Find who puts new keys there."),
            _ => return None,
        };
        let explained = match &**part {
            "binary" => 2 * held.unwrap_or(0),
            "other_system" => counter_rise(case, "atoms").map_or(0, |(_, rise, _)| rise.gain() * MOST_BYTES_OF_ATOM),
            _ => 0,
        };
        let rise = bytes_rise(case, series, LEAST_UNHELD_BYTES).filter(|rise| rise.gain() > explained)?;
        let trace = case.facts.suggest("trace allocations", "shows the stacks that allocate");
        Some(leak(case, Kind::MemoryGrowth, part, what.into(), rise, next.to_owned() + &trace))
    });
    findings.collect()
}

/// For a VM whose holders cannot be read. Its heap grows for minutes after a start, so this is a note unless the limit is near.
pub(super) fn resident_size(case: &Case) -> Vec<Finding> {
    let rise = bytes_rise(case, &case.facts.resident, LEAST_UNHELD_BYTES).filter(|_| case.facts.memory.is_none());
    Vec::from_iter(rise.map(|rise| {
        let next = "See whether it levels off.".to_owned()
            + &case.facts.suggest("trace allocations", "shows the stacks that allocate");
        let finding = leak(case, Kind::MemoryGrowth, "resident", "The resident size".into(), rise, next);
        Finding {
            severity: if finding.severity == Severity::Critical { Severity::Critical } else { Severity::Note },
            ..finding
        }
    }))
}
