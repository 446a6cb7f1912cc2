//! Who is waited for in a wall-clock profile, by how many, and what it does meanwhile.

use super::{Frame, Kind, Profile};
use foldhash::HashMap;
use std::cmp::Reverse;

/// A process, port or node that others were in a call to. Times are sums over the callers, in nanoseconds.
#[derive(Debug, Default, PartialEq)]
pub struct Callee {
    pub name: String,
    /// The time of all callers whose chain of calls had it.
    pub total: u64,
    /// The part of that in which the chain ended with it, so that it was what held them up.
    pub own: u64,
    /// What it did for most of `total`, such as `gen_tcp:recv/3 [receive]`, and for how much. `None` for a port or a
    /// node.
    pub activity: Option<(String, u64)>,
}

impl Callee {
    /// Every callee of `profile`, with the most own time first.
    pub fn ranked(profile: &Profile) -> Vec<Self> {
        if profile.frames.0.iter().all(|frame| frame.callee().is_none()) {
            return Vec::new();
        }
        let several_vms = profile.os_processes().len() > 1;
        let mut sums = HashMap::<String, (Self, HashMap<String, u64>)>::default();
        for sample in profile.sums() {
            let stack = Vec::from_iter(profile.stack(sample.place));
            let markers = Vec::from_iter((0..stack.len()).filter_map(|at| Some((at, stack[at].callee()?))));
            for (index, &(at, name)) in markers.iter().enumerate() {
                // A ring names a process twice, and so does a chain through two workers of one kind.
                if markers[index + 1..].iter().any(|&(_, later)| later == name) {
                    continue;
                }
                let next = markers.get(index + 1).map(|&(at, _)| at);
                let (callee, activities) =
                    sums.entry(profile.origin(sample.place).qualified(name, several_vms)).or_default();
                callee.total += sample.weight;
                callee.own += if next.is_none() { sample.weight } else { 0 };
                let activity = match next {
                    Some(next) => Some(stack[next].name.to_string()),
                    None => activity(&stack[at + 1..]),
                };
                if let Some(activity) = activity {
                    *activities.entry(activity).or_default() += sample.weight;
                }
            }
        }
        let finish = |(name, (callee, activities)): (String, (Self, HashMap<String, u64>))| {
            let activity = activities.into_iter().min_by_key(|(text, time)| (Reverse(*time), text.clone()));
            Self { name, activity, ..callee }
        };
        let mut callees = Vec::from_iter(sums.into_iter().map(finish));
        callees.sort_by(|one, other| (other.own, other.total, &one.name).cmp(&(one.own, one.total, &other.name)));
        callees
    }
}

/// What the last process in a chain does: its newest function, the marker on top of that, and that function's caller. The
/// newest function is often a library's, and its caller tells what for.
fn activity(frames: &[&Frame]) -> Option<String> {
    let state = state(frames)?;
    let functions = Vec::from_iter(frames.iter().filter(|frame| frame.kind.is_function()));
    Some(match functions[..] {
        [_, .., caller, _] => format!("{state}, from {}", caller.name),
        _ => state,
    })
}

/// The newest function among `frames`, and the marker on top of it.
fn state(frames: &[&Frame]) -> Option<String> {
    let function = frames.iter().rposition(|frame| frame.kind.is_function());
    let above = &frames[function.map_or(0, |at| at + 1)..];
    let marker = above.iter().rfind(|frame| matches!(frame.kind, Kind::Marker | Kind::Collection));
    let names = Vec::from_iter(function.map(|at| &frames[at]).into_iter().chain(marker).map(|frame| &*frame.name));
    (!names.is_empty()).then(|| names.join(" "))
}

impl Profile {
    /// The time in each function and state at the leaf, such as `IO#read [gvl]` or `IO#read, blocked`. The most comes first.
    pub fn leaf_states(&self) -> Vec<(String, u64)> {
        let mut sums = HashMap::<String, u64>::default();
        for sample in self.sums() {
            let stack = Vec::from_iter(self.stack(sample.place));
            let Some(mut text) = state(&stack) else { continue };
            // Only the timer's samples have a thread, but a callee's stack comes with its caller's origin.
            if !text.ends_with(']') && stack.iter().all(|frame| frame.callee().is_none()) {
                text += if self.origin(sample.place).thread == 0 { ", blocked" } else { ", running" };
            }
            *sums.entry(text).or_default() += sample.weight;
        }
        let mut states = Vec::from_iter(sums);
        states.sort_by(|one, other| (other.1, &one.0).cmp(&(one.1, &other.0)));
        states
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_the_chain_comes_first_and_a_ring_counts_each_member_once() {
        let mut profile = Profile::default();
        for (stack, count) in [
            ("web;[waiting on pool];loop;[waiting on db];query;recv;[receive]", 6),
            ("web;[waiting on pool];loop;[waiting on db];query;parse", 2),
            ("web;[waiting on pool];loop;[runnable]", 1),
            ("web;[waiting on a];f;[waiting on b];g;[waiting on a];[deadlock]", 3),
            ("web;[waiting on other@host]", 2),
        ] {
            let kind = |name: &str| if name.starts_with('[') { Kind::Marker } else { Kind::function("erlang") };
            let stack = Vec::from_iter(stack.split(';').map(|name| profile.frames.named(kind(name), name)));
            (0..count).for_each(|_| profile.add_named(&stack, Some("web")));
        }
        let row = |Callee { name, total, own, activity }| {
            let (text, time) = activity.unwrap_or_default();
            format!("{name}: {} of {}, {} in {text}", own / 10_000_000, total / 10_000_000, time / 10_000_000)
        };
        assert_eq!(
            Vec::from_iter(Callee::ranked(&profile).into_iter().map(row)),
            [
                "db: 8 of 8, 6 in recv [receive]",
                "a: 3 of 3, 3 in [deadlock]",
                "other@host: 2 of 2, 0 in ",
                "pool: 1 of 9, 8 in [waiting on db]",
                "b: 0 of 3, 3 in [waiting on a]",
            ]
        );
        let states = profile.leaf_states();
        assert_eq!([&states[0].0, &states[1].0], ["recv [receive]", "g [deadlock]"]);
    }
}
