//! Puts the difference between two recordings into words.

use beamsight_profile::formats::html::Table;
use beamsight_profile::{Change, Difference, Measure, Profile, Rates};

/// How many rows there are of functions that changed by themselves, and of their callers, in each direction.
const OWN_ROWS: usize = 10;
const CALLER_ROWS: usize = 4;
const ROWS_OF_PAGE: usize = 500;

fn change_text(rates: Rates, measure: Measure) -> String {
    format!("{}{}", if rates.change() < 0.0 { '-' } else { '+' }, measure.rate_text(rates.change().abs()))
}

fn percent_text(rates: Rates) -> String {
    if rates.old > 0.0 { format!("{:+.0}%", 100.0 * rates.change() / rates.old) } else { "new".into() }
}

pub(crate) fn verdict(difference: &Difference, measure: Measure) -> String {
    let whole = difference.whole;
    let [old, new] = [whole.old, whole.new].map(|rate| measure.rate_text(rate));
    match (whole.has_changed(), difference.changes.is_empty()) {
        (true, false) => format!("In all, {old} before and {new} now: {}", percent_text(whole)),
        (true, true) => format!(
            "In all, {old} before and {new} now: {}. No function stands out, as with another load or a busier machine",
            percent_text(whole)
        ),
        (false, false) => format!("In all, {old} before and {new} now, which is within sampling error"),
        (false, true) => format!("No change stands out from sampling error: in all, {old} before and {new} now"),
    }
}

pub(crate) fn lines(difference: &Difference, old: &Profile, new: &Profile) -> Vec<String> {
    let measure = new.heading.measure;
    let size = |it: &Profile| {
        let lost = if it.lost > 0 { format!(" and {} lost", it.lost) } else { String::new() };
        format!("{} samples{lost} in {:.1} s", it.samples, it.duration.as_secs_f64())
    };
    let mut lines = vec![format!("Comparing {} with {} before", size(new), size(old)), verdict(difference, measure)];
    if difference.changes.is_empty() {
        let margin = measure.rate_text(difference.whole.margin);
        lines.push(format!(
            "A change of up to {margin} could be hidden. Longer recordings, or a higher --frequency, show smaller ones."
        ));
        return lines;
    }
    lines.push(format!("{:>14} {:>6} {:>13} {:>13}  function", "change", "", "before", "now"));
    let class = |it: &Change| (it.leading().change() < 0.0, it.own.has_changed());
    for alike in difference.changes.chunk_by(|one, other| class(one) == class(other)) {
        let (rows, remark) =
            if alike[0].own.has_changed() { (OWN_ROWS, "") } else { (CALLER_ROWS, ", with its callees") };
        lines.extend(alike.iter().take(rows).map(|it| {
            let rates = it.leading();
            let [old, new] = [rates.old, rates.new].map(|rate| measure.rate_text(rate));
            format!(
                "{:>14} {:>6} {old:>13} {new:>13}  {}{remark}",
                change_text(rates, measure),
                percent_text(rates),
                it.name
            )
        }));
        lines.extend((alike.len() > rows).then(|| format!("{:51}and {} more", "", alike.len() - rows)));
    }
    lines
}

pub(crate) fn table(difference: &Difference, measure: Measure) -> Table {
    let row = |it: &Change| {
        let change = |rates: Rates| match rates.has_changed() {
            true => (rates.change(), format!("{} ({})", change_text(rates, measure), percent_text(rates))),
            false => (0.0, String::new()),
        };
        let [before, now] = [it.total.old, it.total.new].map(|rate| (rate, measure.rate_text(rate)));
        (it.name.to_string(), vec![change(it.own), change(it.total), before, now])
    };
    let rows = difference.changes.iter().take(ROWS_OF_PAGE).map(row).collect();
    Table {
        title: "What has changed",
        columns: vec!["Function", "Own change", "Total change", "Total before", "Total now"],
        rows,
    }
}
