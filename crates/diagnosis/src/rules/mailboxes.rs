//! Mailboxes that grow, or are long and stay so.

use super::rise::Rise;
use crate::Case;
use crate::activity::Activity;
use crate::facts::{Holder, latest};
use crate::finding::{Clues, Finding, Kind, Severity};
use crate::words::{amount, count, percent, size};

const LEAST_GAIN: i64 = 50;
/// A mailbox that does not grow is a note from the first length on, and a warning from the second.
const LONG: [u64; 2] = [1000, 10_000];

/// A node that runs out of memory may do so on a few large messages, between a few sweeps.
pub(super) fn rise(case: &Case, holder: &Holder) -> Option<Rise> {
    let sudden = Rise::sudden(case, &holder.bytes).and(Rise::since_lowest(&holder.queue));
    sudden
        .filter(|rise| rise.gain() >= 10 && rise.to > 2 * rise.from)
        .or_else(|| Rise::steady(case, &holder.queue, LEAST_GAIN))
}

pub(super) fn backlogs(case: &Case) -> Vec<Finding> {
    let holders = case.facts.memory.iter().flat_map(|memory| &memory.processes);
    holders.filter(|holder| holder.members.is_empty()).filter_map(|holder| backlog(case, holder)).collect()
}

fn backlog(case: &Case, holder: &Holder) -> Option<Finding> {
    let (who, length, rise) = (&holder.who, latest(&holder.queue), rise(case, holder));
    let seen = case.facts.calls.iter().flat_map(|calls| &calls.seen).filter(|seen| seen.who.pid == who.pid);
    // A message for each caller is what a bottleneck is, and no second finding.
    if length <= seen.map(|seen| seen.callers).max().unwrap_or(0).saturating_mul(2) {
        return None;
    }
    let shortest = holder.queue.iter().map(|&(_, length)| length.max(0) as u64).min()?;
    let is_draining = (length as f64) < 0.9 * holder.queue.first()?.1 as f64;
    let has = format!(
        "The mailbox of {who} {} {} messages",
        if case.facts.ending.is_some() { "had" } else { "has" },
        count(length)
    );
    let (severity, summary) = match rise {
        Some(rise) => (
            Rise::sudden(case, &holder.bytes).map_or(Severity::Warning, |_| Severity::Critical),
            format!(
                "{has}, and {} {} more each second",
                if case.facts.ending.is_some() { "got" } else { "gets" },
                amount(rise.rate)
            ),
        ),
        None if shortest < LONG[0] => return None,
        None if is_draining => (Severity::Note, format!("{has}, and is draining")),
        None => (Severity::warning_if(shortest >= LONG[1]), has),
    };
    let activity = Activity::of(case, who);
    let shape = holder.shapes.first().map(|(shape, messages)| (shape, (*messages as f64 / length as f64).min(1.0)));
    let evidence = [
        rise.map(|rise| rise.evidence(count)),
        shape.map(|(shape, share)| format!("{} of them are {shape}.", percent(share))),
        activity.as_ref().map(|activity| format!("It {activity}.")),
        Some(format!("With its messages it has {}.", size(latest(&holder.bytes)))).filter(|_| !holder.bytes.is_empty()),
    ];
    let next = "It takes messages more slowly than they come, or never takes these. Slow the senders down, as by a call in \
        place of a cast, or add a clause that drops them.";
    let clues = Clues {
        names: vec![who.name.clone()],
        size: length as f64,
        bytes_rate: rise.and(Rise::since_lowest(&holder.bytes)).map_or(0.0, |bytes| bytes.rate),
        is_of_calls: shape.is_some_and(|(shape, share)| shape.starts_with("{'$gen_call'") && share > 0.5),
        is_starved: activity.is_some_and(|activity| activity.is_starved),
        ..Clues::default()
    };
    let finding =
        Finding::new(Kind::Mailbox, severity, who.title(), summary, next.to_owned() + &case.facts.suggest_dump(who));
    Some(finding.because(evidence.into_iter().flatten()).with(clues))
}
