//! What is near its limit, and memory that the allocators hold unused.

use crate::Case;
use crate::facts::latest;
use crate::finding::{Clues, Finding, Kind, Severity};
use crate::words::{count, percent, size};

/// The shares of a limit for a warning, and from which it is critical.
const NEAR: [f64; 2] = [0.8, 0.95];
/// Unused memory is a note from the first pair of bytes and a share of the resident size, and a warning from the second.
const UNUSED: [(u64, f64); 2] = [(64 << 20, 0.4), (128 << 20, 0.55)];

fn severity(share: f64) -> Severity {
    if share >= NEAR[1] { Severity::Critical } else { Severity::Warning }
}

pub(super) fn counters(case: &Case) -> Vec<Finding> {
    let findings = case.facts.counters.iter().filter_map(|counter| {
        let (name, used) = (&counter.name, latest(&counter.count));
        let share = Some(used as f64 / counter.limit.max(1) as f64).filter(|&share| share >= NEAR[0])?;
        let (effect, setting) = match &**name {
            "atoms" => ("the VM dies", "+t"),
            "processes" => ("each spawn fails", "+P"),
            "ports" => ("no socket can be opened", "+Q"),
            _ => ("no socket or file can be opened", "ulimit -n or LimitNOFILE"),
        };
        let summary =
            format!("{} of its {} {name} are in use, which is {}", count(used), count(counter.limit), percent(share));
        let groups = case.holders().filter(|_| name == "processes");
        let most = groups.max_by_key(|holder| latest(&holder.members)).filter(|holder| latest(&holder.members) > 1);
        let most = most.map(|holder| format!("{} of them are {}.", count(latest(&holder.members)), holder.who.title()));
        let next = format!("Unless they leak, raise the limit with {setting}.");
        let finding = Finding::new(Kind::Limit, severity(share), name, summary, next);
        Some(
            finding
                .because([format!("At the limit {effect}.")].into_iter().chain(most))
                .with(Clues { size: share, ..Clues::default() }),
        )
    });
    findings.collect()
}

/// The three largest processes or tables, in a sentence.
pub(super) fn largest_holders(case: &Case) -> Option<String> {
    let memory = case.facts.memory.as_ref()?;
    let processes = memory.processes.iter().map(|holder| match latest(&holder.members) {
        0 => (latest(&holder.bytes), holder.who.to_string()),
        members => (latest(&holder.bytes), format!("{} × {}", count(members), holder.who.title())),
    });
    let tables = memory
        .tables
        .iter()
        .filter(|it| it.owner.is_some())
        .map(|it| (latest(&it.bytes), format!("the table {}", it.name)));
    let mut all = Vec::from_iter(processes.chain(tables));
    all.sort_by(|one, other| other.cmp(one));
    let named = Vec::from_iter(all.iter().take(3).map(|(bytes, name)| format!("{name} with {}", size(*bytes))));
    (!named.is_empty()).then(|| format!("The largest holders: {}.", named.join(", ")))
}

pub(super) fn memory(case: &Case) -> Vec<Finding> {
    let limit = case.near_limit().filter(|_| case.facts.ending.is_none());
    Vec::from_iter(limit.map(|limit| {
        let whose = if limit.is_of_cgroup { "its cgroup's limit" } else { "the machine's memory" };
        let summary = format!("{} of {whose} of {} is in use", percent(limit.share()), size(limit.limit));
        let own = format!(
            "The VM has {} resident. At the limit the kernel kills a process, which leaves no crash dump.",
            size(latest(&case.facts.resident))
        );
        let next =
            "Free what is held, or raise the limit.".to_owned() + &case.facts.suggest("memory", "tells who holds it");
        Finding::new(Kind::Limit, severity(limit.share()), "memory", summary, next)
            .because([own].into_iter().chain(largest_holders(case)))
            .with(Clues { bytes: limit.used, ..Clues::default() })
    }))
}

/// Only what stayed unused in every sweep counts, since freed carriers are cached for a while.
pub(super) fn fragmentation(case: &Case) -> Vec<Finding> {
    let finding = || {
        let (memory, resident) = (case.facts.memory.as_ref()?, latest(&case.facts.resident));
        let (_, series) = memory.parts.iter().find(|(part, _)| part == "unused")?;
        let unused = series.iter().map(|&(_, bytes)| bytes.max(0) as u64).min()?;
        let share = unused as f64 / resident.max(1) as f64;
        let [is_note, is_warning] = UNUSED.map(|(bytes, least_share)| unused >= bytes && share >= least_share);
        let (allocator, its) = memory.most_unused.as_ref().filter(|_| is_note)?;
        let summary = format!(
            "The allocators hold {} that is not in use, which is {} of the resident size",
            size(unused),
            percent(share)
        );
        let evidence =
            format!("{allocator} has {} of it: a few live blocks keep whole carriers from being returned.", size(*its));
        let next = "The VM will reuse it, but the system does not get it back. It is what a peak leaves behind, so find what \
            peaked. Smaller carriers (+Mulmbcs 512) that are filled oldest first (+Muas ageffcbf) can leave less.";
        Some(
            Finding::new(Kind::Fragmentation, Severity::warning_if(is_warning), allocator, summary, next)
                .because([evidence]),
        )
    };
    Vec::from_iter(finding())
}
