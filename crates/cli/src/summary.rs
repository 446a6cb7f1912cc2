//! The closing summary: how far the profile can be believed, and what stands out in it.

use beamsight_profile::Profile;
use beamsight_profile::{Measure, Ranking};

const HOTTEST: usize = 5;

pub(crate) fn lines(profile: &Profile) -> Vec<String> {
    let taken = profile.samples + profile.lost;
    let cut_short: u64 = profile.cut_short.values().sum();
    let (seconds, lost) = (profile.duration.as_secs_f64(), profile.lost);
    let mut lines = vec![format!("{taken} samples taken in {seconds:.1} s: {lost} lost, {cut_short} cut short")];

    let blocked = profile.heading.measure == Measure::Blocked;
    let full = format!("lost: the buffer was full{}", if blocked { "" } else { "; try a lower --frequency" });
    let mut reasons: Vec<_> =
        profile.cut_short.iter().map(|(stop, &count)| (count, format!("cut short: {}", stop.text()))).collect();
    reasons.extend((lost > 0).then_some((lost, full)));
    reasons.sort_by_key(|&(count, _)| std::cmp::Reverse(count));
    let percent = |count: u64| 100.0 * count as f64 / taken as f64;
    lines.extend(reasons.iter().map(|(count, reason)| format!("{count:>9} {:>6.2}%  {reason}", percent(*count))));
    lines.extend(profile.coverage.iter().flat_map(|coverage| coverage.describe(profile.duration)));
    if profile.samples == 0 || !matches!(profile.heading.measure, Measure::Cpu | Measure::Blocked) {
        return lines;
    }

    let ranking = Ranking::of(profile, profile.os_processes().len() > 1);
    let what = if blocked { "blocked" } else { "on a CPU" };
    lines.push(format!("{:.2} s {what}: {}", ranking.total as f64 / 1e9, ranking.shares_text()));
    lines.extend(profile.estimates.lines());
    for (title, rows, by_own) in [("function", &ranking.functions, true), ("process", &ranking.processes, false)] {
        let mut rows = Vec::from_iter(rows.iter().filter(|(_, times)| !by_own || times.own > 0));
        rows.sort_by_key(|&(name, times)| (std::cmp::Reverse(if by_own { times.own } else { times.total }), name));
        lines.extend((!rows.is_empty()).then(|| format!("      own   total  {title}")));
        lines.extend(rows.into_iter().take(HOTTEST).map(|(name, times)| {
            format!("{:>8.1}% {:>6.1}%  {name}", ranking.percent(times.own), ranking.percent(times.total))
        }));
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
