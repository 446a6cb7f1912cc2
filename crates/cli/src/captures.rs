//! Reads a capture that the user has named, with the user's own rights.

use crate::console::{Outcome, say};
use beamsight_diagnosis::{Case, Facts};
use beamsight_engine::diagnosis::Recording;
use beamsight_engine::registry::Registry;
use beamsight_process::user_rights::as_user;
use beamsight_profile::formats::capture::{self, Selection};
use beamsight_profile::formats::html::Page;
use beamsight_profile::{Measure, Profile};
use std::fs::File;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::path::Path;

/// The file that `path` stands for, which is `-` for standard input.
pub(crate) fn source(path: &Path) -> &Path {
    if path == Path::new("-") { Path::new("/dev/stdin") } else { path }
}

/// A capture of `record` gets the facts that its samples give. There is a notice only if the selection's rates are not known.
pub(crate) fn read(path: &Path, selection: Selection, registry: &Registry) -> Outcome<Recording> {
    let read = || {
        // Standard input is not opened again by its name: the user may have the descriptor, and no right to the file.
        let file = if source(path) == path {
            File::open(path)?
        } else {
            std::io::stdin().as_fd().try_clone_to_owned()?.into()
        };
        capture::read(BufReader::new(&file), file.metadata()?.len(), selection)
    };
    let name = path.display();
    let mut capture = as_user(read).map_err(|error| format!("cannot read {name}: {error}"))?;
    if !capture.is_whole && (capture.facts.is_some() || !capture.profiles.is_empty()) {
        say("note: the capture was cut off, or is still being written; this is what it has");
    }
    if selection.has_range() && capture.profiles.iter().all(|profile| profile.duration.is_zero()) {
        let start = humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + capture.start);
        return Err(format!(
            "{name} has nothing in that range: it is of {:.1} s from {start}",
            capture.duration.as_secs_f64()
        )
        .into());
    }
    let unplaced = || {
        format!("{name} lost samples or left out some time, and does not tell how much of that is in this selection")
    };
    let notices = Vec::from_iter(capture.has_unplaced_losses.then(unplaced));
    capture.profiles.iter_mut().for_each(|profile| registry.guess_packages(profile));
    let facts = match (capture.facts, capture.profiles.first()) {
        (Some(facts), _) => serde_json::from_value(facts).ok().and_then(Facts::checked),
        (None, profile) => profile.map(|profile| facts_of(profile, registry)),
    };
    let why =
        if capture.is_whole { "its facts are missing, or make no sense" } else { "it ends before its first content" };
    let facts = facts.ok_or_else(|| format!("cannot read {name}: {why}"))?;
    Ok(Recording { facts, profiles: capture.profiles, notices })
}

fn facts_of(profile: &Profile, registry: &Registry) -> Facts {
    let mut locking = registry.infos().filter(|info| info.has_global_lock);
    Facts::of_profile(
        profile,
        locking.any(|info| profile.frames.0.iter().any(|frame| frame.kind == info.function_kind)),
    )
}

/// The page of one profile, with what its samples alone show.
pub(crate) fn page_of<'a>(profile: &'a Profile, registry: &Registry) -> Page<'a> {
    if !matches!(profile.heading.measure, Measure::Cpu | Measure::Wall) {
        return Page::of(profile);
    }
    let facts = &facts_of(profile, registry);
    let case = &Case::new(facts, std::slice::from_ref(profile));
    let Page { verdict, findings, vital_signs, missing, .. } =
        beamsight_diagnosis::page(case, &beamsight_diagnosis::findings(case));
    Page { verdict, findings, vital_signs, missing, ..Page::of(profile) }
}
