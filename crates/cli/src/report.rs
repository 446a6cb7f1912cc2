//! `beamsight report`: reads a capture, and writes it in another format or view, or against an older one.

use crate::console::{Outcome, say, wrong_usage};
use crate::destination::{Destination, refuse_to_replace};
use crate::output_options::Output;
use crate::{captures, changes, quantities, summary};
use beamsight_diagnosis::Case;
use beamsight_diagnosis::facts::Source;
use beamsight_engine::diagnosis::Recording;
use beamsight_engine::registry::Registry;
use beamsight_profile::formats::capture::{Moment, Selection};
use beamsight_profile::formats::html::Page;
use beamsight_profile::{Difference, Format, Measure, Profile, View};
use regex_lite::Regex;
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Arguments {
    /// A .beamsight file, or - for standard input
    capture: PathBuf,
    /// Show what has changed since this older capture
    #[arg(long, value_name = "CAPTURE")]
    base: Option<PathBuf>,
    /// Leave out what is before this: a time after the start, such as 30s, or a date and time in UTC
    #[arg(long, value_name = "TIME", value_parser = quantities::moment)]
    from: Option<Moment>,
    /// Leave out what is after this
    #[arg(long, value_name = "TIME", value_parser = quantities::moment)]
    to: Option<Moment>,
    /// Keep only the samples in which a frame or the process matches this
    #[arg(long, value_name = "REGEX")]
    focus: Option<String>,
    /// Take the wall-clock profile of a capture that has two
    #[arg(short, long)]
    wall: bool,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(arguments: Arguments, registry: &Registry) -> Outcome {
    let Arguments { capture, base, from, to, focus: typed, wall, output } = arguments;
    let (format, view) = (output.format(), output.view());
    if base.is_some() && !matches!(format, Format::Svg | Format::Html) {
        wrong_usage("--base gives a flame graph or a page: end the file's name in .svg or .html");
    }
    let target = output.path(&captures::source(&capture).file_stem().unwrap_or_default().to_string_lossy());
    base.iter().chain([&capture]).try_for_each(|input| refuse_to_replace(captures::source(input), &target.path))?;
    let destination = Destination::check(target)?;

    let matches = typed.as_deref().map(matcher);
    let focus = matches.as_ref().map(|matches| matches as &dyn Fn(&str) -> bool);
    let selection = Selection { keeps_timeline: format.shows_time() || base.is_some(), from, to, focus };
    let recording = &captures::read(&capture, selection, registry)?;
    recording.notices.iter().for_each(|notice| say(format!("note: {notice}")));
    // Findings are of the whole capture. On a part of its samples the rules would find what is not there.
    let is_narrowed = selection.has_range() || focus.is_some();
    let has_facts = recording.facts.source != Source::Profile;
    if has_facts && !is_narrowed && base.is_none() && matches!(format, Format::Html | Format::Capture) {
        let case = &Case::new(&recording.facts, &recording.profiles);
        let page = || beamsight_diagnosis::page(case, &beamsight_diagnosis::findings(case));
        let write = |out: &mut dyn Write| {
            if format == Format::Html { page().write(view, out) } else { recording.write_capture(out) }
        };
        return Ok(destination.write(&write)?);
    }

    let profile = chosen(recording, wall, &capture)?;
    if let Some(typed) = typed.as_ref().filter(|_| profile.samples == 0) {
        let invalid = Regex::new(typed).err().map(|error| format!(", which is no valid expression either: {error}"));
        say(format!("note: no frame and no process matches --focus{}", invalid.unwrap_or_default()));
    }
    match base {
        Some(base) => {
            // A date is in one of the two recordings only.
            let [from, to] = [from, to].map(|it| it.filter(|moment| matches!(moment, Moment::AfterStart(_))));
            let old = &captures::read(&base, Selection { from, to, ..selection }, registry)?;
            if let Some(notice) = recording.notices.iter().chain(&old.notices).next() {
                return Err(format!("{notice}, so it has no rates: compare the whole captures").into());
            }
            compare(chosen(old, wall, &base)?, profile, (format, view), destination)
        }
        None => {
            summary::lines(profile).iter().for_each(say);
            let write = |out: &mut dyn Write| match format {
                Format::Html if is_narrowed => narrowed_page(recording, profile).write(view, out),
                Format::Html => captures::page_of(profile, registry).write(view, out),
                _ => profile.write(format, view, out),
            };
            Ok(destination.write(&write)?)
        }
    }
}

/// A name as it is printed matches too, though `[busy-wait]` or `Cart.valid?/1` mean something else as expressions.
fn matcher(typed: &str) -> impl Fn(&str) -> bool {
    let is_marker = typed.starts_with('[') && typed.ends_with(']');
    let regex = Regex::new(typed).ok().filter(|_| !is_marker);
    move |name| name.contains(typed) || regex.as_ref().is_some_and(|regex| regex.is_match(name))
}

fn narrowed_page<'a>(recording: &'a Recording, chosen: &'a Profile) -> Page<'a> {
    let missing = vec!["This has only the samples that --from, --to or --focus selected, and so no findings.".into()];
    Page { profiles: recording.profiles.iter().collect(), missing, ..Page::of(chosen) }
}

fn chosen<'a>(recording: &'a Recording, wall: bool, path: &Path) -> Result<&'a Profile, String> {
    let profile = recording.profiles.iter().find(|profile| !wall || profile.heading.measure == Measure::Wall);
    profile.ok_or_else(|| format!("{} has no {}profile", path.display(), if wall { "wall-clock " } else { "" }))
}

fn compare(old: &Profile, new: &Profile, (format, view): (Format, View), destination: Destination) -> Outcome {
    let [was, is] = [old, new].map(|profile| profile.heading.measure);
    if was != is {
        return Err(format!("the two captures measure different things: {} and {}", is.words(), was.words()).into());
    }
    if old.duration.is_zero() || new.duration.is_zero() {
        return Err("one of the two captures covers no time, so it has no rates".into());
    }
    let difference = &Difference::between(old, new);
    changes::lines(difference, old, new).iter().for_each(say);
    let page = || Page {
        verdict: Some(changes::verdict(difference, is)),
        base: Some((old, difference)),
        tables: vec![changes::table(difference, is)],
        ..Page::of(new)
    };
    let write = |out: &mut dyn Write| match format {
        Format::Html => page().write(view, out),
        _ => new.write_differential(old, difference, view, out),
    };
    Ok(destination.write(&write)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_focus_is_a_name_as_it_is_printed_or_an_expression() {
        for name in ["[busy-wait]", "[gc]", "{global,pricing}", "Array#[]", "Cart.valid?/1"] {
            assert!(matcher(name)(name) && !matcher(name)("gen:call/4"), "{name}");
        }
        assert!(matcher("^gen.*4$")("gen:call/4"));
    }
}
