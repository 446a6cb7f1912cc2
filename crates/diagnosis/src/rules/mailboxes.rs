//! Mailboxes that grow, or are long and stay so.

use super::rise::{Rise, members_rise};
use crate::Case;
use crate::activity::Activity;
use crate::facts::{Holder, latest};
use crate::finding::{Clues, Finding, Kind, Severity};
use crate::words::{amount, count, percent, size};

const NEXT: &str = "Messages come faster than they are taken, or these are never taken. Slow the senders down, as by a call \
    in place of a cast, or add a clause that drops them.";
/// A mailbox that does not grow is a note from the first length on, and a warning from the second.
const LONG: [u64; 2] = [1000, 10_000];
/// A mailbox that gains fewer messages does not grow.
const LEAST_GAIN: i64 = 50;
/// The same for the sum of the mailboxes of all processes that have one name.
const LEAST_GAIN_OF_GROUP: i64 = 1000;
/// With a smaller share of a process's bytes, its messages are not what makes it large. A heap has much free space.
const LEAST_QUEUED_SHARE: f64 = 0.1;

fn is_large_by_its_messages(holder: &Holder) -> bool {
    holder.queued_share.is_none_or(|share| share >= LEAST_QUEUED_SHARE)
}

/// A node that runs out of memory may do so on a few large messages, between a few sweeps.
fn sudden_rise(case: &Case, holder: &Holder) -> Option<Rise> {
    let rise = Rise::sudden(case, &holder.bytes).and(Rise::since_lowest(&holder.queue))?;
    (rise.gain() >= 10 && rise.to > 2 * rise.from && is_large_by_its_messages(holder)).then_some(rise)
}

fn rise(case: &Case, holder: &Holder) -> Option<Rise> {
    let least = if holder.members.is_empty() { LEAST_GAIN } else { LEAST_GAIN_OF_GROUP };
    sudden_rise(case, holder).or_else(|| Rise::steady(case, &holder.queue, least))
}

/// Whether a holder grows because its messages do. A mailbox or a bottleneck then tells of that.
pub(super) fn explains_bytes(case: &Case, holder: &Holder) -> bool {
    let is_told = !case.is_short_of_memory() || finding(case, holder).is_some();
    rise(case, holder).is_some() && is_large_by_its_messages(holder) && is_told
}

pub(super) fn backlogs(case: &Case) -> Vec<Finding> {
    case.holders().filter_map(|holder| finding(case, holder)).collect()
}

fn finding(case: &Case, holder: &Holder) -> Option<Finding> {
    if holder.members.is_empty() { backlog(case, holder) } else { spread_backlog(case, holder) }
}

fn severity(case: &Case, holder: &Holder, rise: Rise) -> Severity {
    let is_large = is_large_by_its_messages(holder) && latest(&holder.bytes) >= latest(&case.facts.resident) / 3;
    if sudden_rise(case, holder).is_some() || is_large && case.is_short_of_memory() {
        return Severity::Critical;
    }
    Severity::warning_if(!rise.is_levelling_off || rise.to >= LONG[1])
}

fn clues(holder: &Holder, rise: Option<Rise>) -> Clues {
    Clues {
        names: vec![holder.who.name.clone()],
        size: latest(&holder.queue) as f64,
        bytes: latest(&holder.bytes),
        bytes_rate: rise.and(Rise::since_lowest(&holder.bytes)).map_or(0.0, |bytes| bytes.rate),
        ..Clues::default()
    }
}

/// Many processes of one name fall behind, and no one of them stands out.
fn spread_backlog(case: &Case, group: &Holder) -> Option<Finding> {
    let (all, who) = (rise(case, group)?, &group.who);
    let mut members = case.holders().filter(|it| it.members.is_empty() && it.who.name == who.name);
    if members_rise(case, group).is_some()
        || members.any(|it| rise(case, it).is_some_and(|own| 2.0 * own.rate > all.rate))
    {
        return None;
    }
    let (have, get) = if case.facts.ending.is_some() { ("had", "got") } else { ("have", "get") };
    let summary = format!(
        "The mailboxes of {} processes called {} {have} {} messages, and {get} {} more each second",
        count(latest(&group.members)),
        who.title(),
        count(all.to),
        amount(all.rate)
    );
    let next = NEXT.to_owned() + &case.facts.suggest("memory", "shows what the messages are");
    let finding = Finding::new(Kind::Mailbox, severity(case, group, all), who.title(), summary, next);
    Some(finding.because([all.evidence(count)]).with(clues(group, Some(all))))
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
            severity(case, holder, rise),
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
    let clues = Clues {
        is_of_calls: shape.is_some_and(|(shape, share)| shape.starts_with("{'$gen_call'") && share > 0.5),
        is_starved: activity.is_some_and(|activity| activity.is_starved),
        ..clues(holder, rise)
    };
    let finding =
        Finding::new(Kind::Mailbox, severity, who.title(), summary, NEXT.to_owned() + &case.facts.suggest_dump(who));
    Some(finding.because(evidence.into_iter().flatten()).with(clues))
}
