//! Chooses the labels of served samples, which say which VM, thread and process a sample came from.
//!
//! A store keeps what it is given for weeks, and makes a series of each distinct set of labels. So [`Labels`] by
//! default takes users' data out of the labels, and [`LabelSets`] bounds the number of distinct sets. One [`Origin`] is
//! one set.

use beamsight_profile::{Origin, OsProcess, Process, Profile};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Stands for the processes that have no label set of their own.
const OTHER: &str = "[other]";

/// A label set that has been in no profile for this long gives up its slot.
const EXPIRY: Duration = Duration::from_secs(600);

// The value of `--labels`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Labels {
    /// Only the atoms of a process's label, with _ for the rest, and of a Ruby thread's name only the first word
    Shape,
    /// Labels and names as they are, with whatever users' data they hold
    Full,
}

impl Labels {
    /// Returns `origin` with only what may be served. The thread's id is always removed.
    pub fn apply(self, origin: &Origin) -> Origin {
        let mut origin = Origin { thread: 0, ..origin.clone() };
        if let Self::Full = self {
            return origin;
        }
        origin.thread_name = name_shape(&origin.thread_name);
        // A forked Ruby is named after the thread that forked it, which may hold users' data. Serve the runtime's name.
        let vm = Arc::make_mut(&mut origin.os_process);
        vm.name = vm.runtime.clone();
        if let Some(process) = &mut origin.process {
            process.pid = None;
            process.label = process.label.as_ref().map(|_| process.label_shape.clone().unwrap_or("_".into()));
        }
        // An Erlang process's name is an atom, and is served as it is. A Ruby thread's name is any string. Ruby also
        // gives it to the OS thread, cut off at 15 bytes, where an id may no longer look like one. So both names are
        // replaced.
        if !origin.os_process.names_are_constants {
            origin.thread_name = "".into();
            if let Some(name) = origin.process.as_mut().and_then(|process| process.name.as_mut()) {
                *name = first_word(name);
                origin.thread_name = name.clone();
            }
        }
        origin
    }
}

/// A thread's name with `_` for what looks like an id: each part that has a digit, and each word that has an `@`.
fn name_shape(name: &str) -> Arc<str> {
    let mut shape = String::new();
    for word in name.split_inclusive(' ') {
        if word.contains('@') {
            shape.push_str(if word.ends_with(' ') { "_ " } else { "_" });
            continue;
        }
        // Within an id such as a UUID, a part may have only hexadecimal letters.
        let has_digit = |text: &str| text.contains(char::is_numeric);
        let is_id = |part: &str| {
            has_digit(part) || has_digit(word) && part.len() >= 4 && u128::from_str_radix(part, 16).is_ok()
        };
        for piece in word.split_inclusive(|character: char| !character.is_alphanumeric()) {
            let part = piece.trim_end_matches(|character: char| !character.is_alphanumeric());
            let kept = if is_id(part) { &["_", &piece[part.len()..]].concat() } else { piece };
            for character in kept.chars() {
                // An id adds no `_` after another, so `erts_sched_3` becomes `erts_sched_`.
                if !(is_id(part) && character == '_' && shape.ends_with('_')) {
                    shape.push(character);
                }
            }
        }
    }
    shape.into()
}

/// A name's first word, with `_` for the rest. The first word is taken to be the programmer's, and not a user's data.
fn first_word(name: &str) -> Arc<str> {
    let shape = name_shape(name);
    match shape.char_indices().find(|(_, character)| !character.is_alphabetic()) {
        Some((end, '_')) => format!("{}_", &shape[..end]).into(),
        Some((end, separator)) => format!("{}{separator}_", &shape[..end]).into(),
        None => shape,
    }
}

/// One level of detail in labels, with its own share of the 256 label sets.
struct Tier {
    /// Removes the labels that this tier does not have.
    reduce: fn(&Origin) -> Origin,
    /// How many label sets the tier can have in use.
    slots: usize,
    /// To be given a slot, a set needs this many percent of a profile's samples.
    min_percent: u64,
}

/// An origin is served in the first tier that has a slot for it, or else as [`unattributed`], which is the 256th set.
///
/// The second tier keeps slots for busy processes, for when short-lived names have filled the first.
const TIERS: [Tier; 3] = [
    Tier { reduce: Origin::clone, slots: 160, min_percent: 0 },
    Tier { reduce: process_only, slots: 48, min_percent: 1 },
    Tier { reduce: vm_only, slots: 47, min_percent: 0 },
];

/// Removes the thread and the VM's pid. A server that forks for each job has an endless supply of pids.
fn process_only(origin: &Origin) -> Origin {
    let os_process = OsProcess { pid: 0, name: String::new(), ..(*origin.os_process).clone() };
    Origin { os_process: os_process.into(), process: origin.process.clone(), ..Origin::default() }
}

/// Keeps only the runtime, the node and the container, with [`OTHER`] as the process.
fn vm_only(origin: &Origin) -> Origin {
    Origin { process: unattributed().process, ..process_only(origin) }
}

/// The label set of the samples for which no tier has a slot.
fn unattributed() -> Origin {
    Origin { process: Some(Process { label: Some(OTHER.into()), ..Process::default() }), ..Origin::default() }
}

/// The label sets that have been served lately, to any client.
#[derive(Default)]
pub(super) struct LabelSets {
    /// For each tier, when each of its sets was last served.
    last_served: [HashMap<Origin, Instant>; TIERS.len()],
}

impl LabelSets {
    /// Returns the label set to serve for each of the profile's origins, by index. Where slots are short, the sets with
    /// the most samples get them.
    pub fn admit(&mut self, profile: &Profile, now: Instant) -> Vec<Origin> {
        let mut counts = vec![0; profile.origins.len()];
        for sum in profile.sums() {
            counts[sum.place.origin as usize] += sum.count;
        }
        let mut served = vec![unattributed(); counts.len()];
        // The indexes of the origins that no tier has taken yet.
        let mut waiting = Vec::from_iter(0..counts.len());
        for (tier, last_served) in TIERS.iter().zip(&mut self.last_served) {
            last_served.retain(|_, last| now.saturating_duration_since(*last) < EXPIRY);
            let mut candidates = HashMap::<Origin, Vec<usize>>::default();
            for index in waiting.drain(..) {
                candidates.entry((tier.reduce)(&profile.origins[index])).or_default().push(index);
            }
            let count = |members: &[usize]| members.iter().map(|&index| counts[index]).sum::<u64>();
            let mut candidates = Vec::from_iter(candidates);
            candidates.sort_by_cached_key(|(_, members)| std::cmp::Reverse(count(members)));
            for (set, members) in candidates {
                let has_room = last_served.len() < tier.slots;
                let is_large = count(&members) * 100 >= profile.samples * tier.min_percent;
                if last_served.contains_key(&set) || has_room && is_large {
                    for index in members {
                        served[index] = set.clone();
                    }
                    last_served.insert(set, now);
                } else {
                    waiting.extend(members);
                }
            }
        }
        served
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_profile::Sample;
    use foldhash::HashSet;

    fn origin(runtime: &str, os_pid: u32, process: Process) -> Origin {
        let os_process = OsProcess {
            pid: os_pid,
            runtime: runtime.into(),
            names_are_constants: runtime.starts_with("OTP"),
            ..OsProcess::default()
        }
        .into();
        Origin { os_process, thread: 9, thread_name: "erts_sched_12".into(), process: Some(process) }
    }

    fn named(os_pid: u32, name: &str) -> Origin {
        origin("OTP 27", os_pid, Process { name: Some(name.into()), ..Process::default() })
    }

    fn profile(origins: impl IntoIterator<Item = (Origin, u64)>) -> Profile {
        let mut profile = Profile::default();
        for (origin, count) in origins {
            let (place, _) = profile.place(&[], origin);
            profile.add(Sample { place, time_ns: 0, count, weight: count }, None);
        }
        profile
    }

    fn title(origin: &Origin) -> &str {
        origin.process.as_ref().unwrap().title()
    }

    #[test]
    fn by_default_no_id_is_in_a_label_a_title_or_a_threads_name() {
        let text = |text: &str| Some(Arc::from(text));
        let labelled = Process { pid: text("<0.4711.0>"), label: text("{room,4711}"), ..Process::default() };
        for (origin, expected) in [
            (origin("OTP 27", 7, Process { label_shape: text("{room,_}"), ..labelled.clone() }), "{room,_}"),
            (origin("OTP 27", 7, labelled), "_"),
            (origin("OTP 27", 7, Process { pid: text("<0.4711.0>"), ..Process::default() }), "[unknown]"),
            (named(7, "pool_3"), "pool_3"),
        ] {
            let served = Labels::Shape.apply(&origin);
            assert_eq!((title(&served), &*served.thread_name), (expected, "erts_sched_"));
            assert!(!format!("{served:?}").contains("4711"), "{served:?}");
            assert_eq!(Labels::Full.apply(&origin).process, origin.process);
        }
        let names = ["puma srv tp 001", "3_scheduler", "mail ann@shop.example now", "job:1f0e-abcd-77", "face__it"];
        let shapes = ["puma srv tp _", "_scheduler", "mail _ now", "job:_-_-_", "face__it"];
        assert_eq!(names.map(name_shape), shapes.map(Arc::from));
    }

    #[test]
    fn of_a_ruby_threads_name_only_the_first_word_is_served() {
        let names = ["worker", "user-4711", "job alice.smith@example.com", "alexandra.smith@example.com", "for_alice"];
        for (name, expected) in names.into_iter().zip(["worker", "user-_", "job _", "_", "for_"]) {
            let process = Process { name: Some(name.into()), ..Process::default() };
            let thread_name = name[..name.len().min(15)].into();
            let served = Labels::Shape.apply(&Origin { thread_name, ..origin("Ruby 3.4", 7, process) });
            assert_eq!((title(&served), &*served.thread_name), (expected, expected));
        }
    }

    #[test]
    fn sets_are_bounded_across_profiles_and_a_busy_newcomer_still_gets_its_own() {
        let (mut sets, start, mut seen) = (LabelSets::default(), Instant::now(), HashSet::default());
        for round in 0..20 {
            let passing = (0..500).map(|each| (named(round * 500 + each, &format!("job_{round}_{each}")), 1));
            let busy = format!("busy_{round}");
            let served = sets.admit(&profile(passing.chain([(named(7, &busy), 100)])), start);
            assert_eq!(title(&served[500]), busy);
            assert!(served.iter().all(|it| it.os_process.runtime == "OTP 27"));
            seen.extend(served);
        }
        assert!(seen.len() <= 256 && seen.iter().any(|it| title(it) == OTHER), "{}", seen.len());

        let quiet = profile([(named(7, "quiet"), 1), (named(7, "busy_0"), 1000)]);
        assert_eq!(title(&sets.admit(&quiet, start)[0]), OTHER);
        assert_eq!(title(&sets.admit(&quiet, start + EXPIRY)[0]), "quiet");
    }
}
