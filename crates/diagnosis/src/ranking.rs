//! Runs the rules, and puts their findings in order: the worst first, and each cause before its symptoms.

use crate::facts::Source;
use crate::finding::{Finding, Kind, Severity};
use crate::{Case, rules};

/// Further findings of one kind are left out.
const MAX_OF_A_KIND: usize = 3;

pub fn findings(case: &Case) -> Vec<Finding> {
    ranked(rules::ALL.iter().flat_map(|rule| rule(case)).collect())
}

/// One line on all of them.
pub fn verdict(case: &Case, findings: &[Finding]) -> String {
    match findings.iter().filter(|finding| finding.severity != Severity::Note).count() {
        0 if case.facts.source == Source::Watched && !case.facts.missing.is_empty() => {
            "Nothing found that calls for a warning, but not all could be read".into()
        }
        0 if findings.is_empty() => "Nothing found".into(),
        0 => "Nothing found that calls for a warning".into(),
        1 => "1 problem found".into(),
        problems => format!("{problems} problems found, causes first"),
    }
}

/// Whether the first may well have brought about the second.
fn explains(cause: &Finding, symptom: &Finding) -> bool {
    use Kind::*;
    let is_of_same = cause.clues.names.iter().any(|name| symptom.clues.names.contains(name));
    let is_serious = cause.severity != Severity::Note;
    match (cause.kind, symptom.kind) {
        (Deadlock, Bottleneck | Mailbox | HeapGrowth) => is_of_same,
        (Bottleneck, Mailbox) => is_of_same && symptom.clues.is_of_calls,
        (Mailbox, Bottleneck) => is_of_same && !cause.clues.is_of_calls,
        (Deadlock | Bottleneck, ProcessGrowth) => cause.clues.is_piling_up,
        (Mailbox | HeapGrowth, GcPressure) => is_of_same,
        (GcPressure, Bottleneck) => is_of_same && is_serious,
        (CpuThrottled, RunQueue) => is_serious,
        (LongSchedule, RunQueue) => is_serious && cause.clues.size >= 0.2,
        (CpuThrottled | LongSchedule | RunQueue, Bottleneck | Mailbox) => is_serious && symptom.clues.is_starved,
        (BusyWait, CpuThrottled) => is_serious,
        (AtomGrowth, Limit) => symptom.subject == "atoms",
        (PortGrowth, Limit) => ["ports", "open files"].contains(&&*symptom.subject),
        (ProcessGrowth, Limit) if symptom.subject == "processes" => true,
        (_, Limit) => {
            let holds_much = cause.clues.bytes >= symptom.clues.bytes / 10;
            symptom.subject == "memory" && cause.clues.bytes_rate > 0.0 && holds_much
        }
        _ => false,
    }
}

fn ranked(mut all: Vec<Finding>) -> Vec<Finding> {
    all.sort_by(|one, other| {
        (one.kind, one.severity).cmp(&(other.kind, other.severity)).then(other.clues.size.total_cmp(&one.clues.size))
    });
    all = all.chunk_by(|one, other| one.kind == other.kind).flat_map(first_few).collect();
    // Among leaks, the kind matters less than the rate.
    let is_leak = |it: &Finding| (Kind::EtsGrowth..=Kind::MemoryGrowth).contains(&it.kind);
    let leaks =
        all.iter().position(is_leak).map_or(0..0, |first| first..first + all.iter().filter(|it| is_leak(it)).count());
    all[leaks].sort_by(|one, other| other.clues.bytes_rate.total_cmp(&one.clues.bytes_rate));
    all.sort_by_key(|finding| (finding.kind != Kind::Exit, finding.severity));

    let mut left = Vec::from_iter(all.into_iter().map(Some));
    let mut ranked = Vec::new();
    for index in 0..left.len() {
        left[index].take().into_iter().for_each(|finding| place(finding, &mut left, &mut ranked));
    }
    ranked
}

/// Of findings of one kind. The last that is kept names the others.
fn first_few(alike: &[Finding]) -> Vec<Finding> {
    let (kept, others) = alike.split_at(alike.len().min(MAX_OF_A_KIND));
    let (mut kept, subjects) = (kept.to_vec(), Vec::from_iter(others.iter().map(|it| &*it.subject)));
    if let Some(last) = kept.last_mut().filter(|_| !subjects.is_empty()) {
        last.evidence.push(format!("The same was found, and is left out, for: {}.", subjects.join(", ")));
    }
    kept
}

/// Adds `finding` after its likeliest cause, which is then taken to be as severe as it is.
fn place(mut finding: Finding, left: &mut [Option<Finding>], ranked: &mut Vec<Finding>) {
    if !ranked.iter().any(|cause| explains(cause, &finding))
        && let Some(cause) = left.iter_mut().find_map(|it| it.take_if(|cause| explains(cause, &finding)))
    {
        place(Finding { severity: cause.severity.min(finding.severity), ..cause }, left, ranked);
    }
    let cause = ranked.iter().find(|cause| explains(cause, &finding));
    finding
        .evidence
        .extend(cause.map(|it| format!("This likely follows from the {} finding on {}.", it.kind.name(), it.subject)));
    ranked.push(finding);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::Clues;
    use {Kind::*, Severity::*};

    fn order(findings: &[(Kind, Severity, &str, Clues)]) -> Vec<(Kind, Severity)> {
        let finding = |(kind, severity, subject, clues): &(_, _, &str, Clues)| {
            Finding::new(*kind, *severity, subject, String::new(), "").with(clues.clone())
        };
        ranked(findings.iter().map(finding).collect()).iter().map(|it| (it.kind, it.severity)).collect()
    }

    #[test]
    fn a_cause_comes_before_its_symptom_and_is_as_severe() {
        let (plain, leak) = (Clues::default, |bytes_rate| Clues { bytes_rate, ..Clues::default() });
        let found = [
            (Limit, Critical, "memory", plain()),
            (EtsGrowth, Warning, "a", leak(1.0)),
            (HeapGrowth, Warning, "b", leak(2.0)),
        ];
        assert_eq!(order(&found), [(HeapGrowth, Critical), (Limit, Critical), (EtsGrowth, Warning)]);

        let with_calls = |is_of_calls| {
            order(&[(Mailbox, Warning, "db", Clues { is_of_calls, ..plain() }), (Bottleneck, Warning, "db", plain())])
                [0]
            .0
        };
        assert_eq!([with_calls(true), with_calls(false)], [Bottleneck, Mailbox]);

        let starved = Clues { is_starved: true, ..plain() };
        let found =
            [(Bottleneck, Warning, "db", starved), (RunQueue, Warning, "job", plain()), (Exit, Note, "vm", plain())];
        assert_eq!(order(&found), [(Exit, Note), (RunQueue, Warning), (Bottleneck, Warning)]);
    }
}
