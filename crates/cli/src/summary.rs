//! The closing summary: how far the profile can be believed, and what stands out in it.

use beamsight_profile::{Callee, Measure, Profile, Ranking};
use std::cmp::Reverse;

/// How many functions, and how many processes, are listed.
const HOTTEST_ROWS: usize = 5;
/// The same for the pairs of a function and a state, in a wall-clock profile. One that would read 0.0% is left out.
const STATE_ROWS: usize = 8;

pub(crate) fn lines(profile: &Profile) -> Vec<String> {
    let mut lines = quality_lines(profile);
    if profile.samples > 0 && matches!(profile.heading.measure, Measure::Cpu | Measure::Blocked | Measure::Wall) {
        lines.extend(time_lines(profile));
    }
    lines
}

/// How many samples were taken, why some were lost or cut short, and how much of the time was traced.
fn quality_lines(profile: &Profile) -> Vec<String> {
    let lost = profile.lost;
    let taken = profile.samples + lost;
    let cut_short: u64 = profile.cut_short.values().sum();
    let seconds = profile.duration.as_secs_f64();
    let mut lines = vec![format!("{taken} samples taken in {seconds:.1} s: {lost} lost, {cut_short} cut short")];

    let mut reasons: Vec<_> =
        profile.cut_short.iter().map(|(stop, &count)| (count, format!("cut short: {}", stop.text()))).collect();
    if lost > 0 {
        let advice = if profile.heading.measure == Measure::Blocked { "" } else { "; try a lower --frequency" };
        reasons.push((lost, format!("lost: the buffer was full{advice}")));
    }
    reasons.sort_by_key(|&(count, _)| Reverse(count));
    for (count, reason) in reasons {
        let percent = 100.0 * count as f64 / taken as f64;
        lines.push(format!("{count:>9} {percent:>6.2}%  {reason}"));
    }
    if let Some(coverage) = &profile.coverage {
        lines.extend(coverage.describe(profile.duration));
    }
    lines
}

/// Where the time went: its shares by kind, and the hottest functions and processes.
fn time_lines(profile: &Profile) -> Vec<String> {
    let ranking = Ranking::of(profile, profile.os_processes().len() > 1);
    let state = match profile.heading.measure {
        Measure::Blocked => "blocked".into(),
        Measure::Wall => format!("elapsed, {:.1} at a time on average", at_once(ranking.total, profile)),
        _ => "on a CPU".into(),
    };
    let mut lines = vec![format!("{:.2} s {state}: {}", ranking.total as f64 / 1e9, ranking.shares_text())];
    lines.extend(profile.estimates.lines());
    lines.extend(callee_lines(profile));

    let mut functions = Vec::from_iter(ranking.functions.iter().filter(|(_, times)| times.own > 0));
    // A function's waits and its work are different findings, so they have different rows.
    if profile.heading.measure == Measure::Wall {
        functions.clear();
        lines.push("  elapsed  function and state".into());
        let row = |(state, time)| format!("{:>8.1}%  {state}", ranking.percent(time));
        let states = profile.leaf_states().into_iter().take_while(|&(_, time)| ranking.percent(time) >= 0.05);
        lines.extend(states.take(STATE_ROWS).map(row));
    }
    functions.sort_by_key(|&(name, times)| (Reverse(times.own), name));
    let mut processes = Vec::from_iter(&ranking.processes);
    processes.sort_by_key(|&(name, times)| (Reverse(times.total), name));
    for (title, rows) in [("function", functions), ("process", processes)] {
        if !rows.is_empty() {
            lines.push(format!("      own   total  {title}"));
        }
        for (name, times) in rows.into_iter().take(HOTTEST_ROWS) {
            lines.push(format!("{:>8.1}% {:>6.1}%  {name}", ranking.percent(times.own), ranking.percent(times.total)));
        }
    }
    lines
}

/// How many processes, on average, it takes to add up to `time_ns` during the recording.
fn at_once(time_ns: u64, profile: &Profile) -> f64 {
    time_ns as f64 / profile.duration.as_nanos().max(1) as f64
}

/// Who is waited for, by how many on average, and what it does meanwhile.
fn callee_lines(profile: &Profile) -> Vec<String> {
    let row = |Callee { name, total, own, activity }| {
        let doing =
            activity.map(|(what, time)| format!(": {:.0}% in {what}", 100.0 * time as f64 / total.max(1) as f64));
        format!("{:>9.2} {:>7.2}  {name}{}", at_once(own, profile), at_once(total, profile), doing.unwrap_or_default())
    };
    let mut lines = Vec::from_iter(Callee::ranked(profile).into_iter().take(HOTTEST_ROWS).map(row));
    if !lines.is_empty() {
        lines.insert(0, "      own   total  callee, by how many processes waited on it on average".into());
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_profile::Kind;
    use beamsight_unwinder::Stop;

    #[test]
    fn each_list_comes_largest_first() {
        let mut profile = Profile::default();
        let [run, add] = ["m:run/0", "m:add/2"].map(|name| profile.frames.named(Kind::function("erlang"), name));
        let [gc, wait] = [(Kind::Collection, "[gc]"), (Kind::Marker, "[busy-wait]")]
            .map(|(kind, name)| profile.frames.named(kind, name));
        let samples = [
            (&[run, run][..], Some("tax"), 20),
            (&[run, add], Some("cart"), 100),
            (&[run, add, gc], Some("cart"), 30),
            (&[wait], None, 50),
        ];
        for (stack, process, count) in samples {
            (0..count).for_each(|_| profile.add_named(stack, process));
        }
        (profile.lost, profile.cut_short) = (2, [(Stop::NoUnwindInfo, 1), (Stop::ErlangTooDeep, 30)].into());
        insta::assert_snapshot!(lines(&profile).join("\n"), @r"
        202 samples taken in 2.0 s: 2 lost, 31 cut short
               30  14.85%  cut short: Erlang stack too deep, both ends kept
                2   0.99%  lost: the buffer was full; try a lower --frequency
                1   0.50%  cut short: native code without unwind information
        2.00 s on a CPU: 60.0% application, 25.0% [busy-wait], 15.0% [gc]
              own   total  function
            65.0%   65.0%  m:add/2
            10.0%   75.0%  m:run/0
              own   total  process
            50.0%   65.0%  cart
            10.0%   10.0%  tax
        ");
    }
}
