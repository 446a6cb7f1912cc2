//! Writes Chrome's trace events, which Perfetto and `chrome://tracing` show as nested bars.

use crate::model::{Interned, Measure, Profile};
use serde_json::json;
use std::io::{self, Write};

pub(super) fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    if profile.heading.measure != Measure::Duration {
        return Err(io::Error::other("a Chrome trace needs durations, as `beamsight trace calls` records them"));
    }
    // Samples that did not fit in the timeline exist only as sums, and cannot be drawn.
    let mut samples = profile.timeline.clone();
    let left_out = profile.samples.saturating_sub(samples.len() as u64);
    // Of bars that start together, the outer one comes first.
    samples.sort_by_key(|sample| (sample.time_ns, std::cmp::Reverse(sample.weight)));
    let mut tracks = Interned::default();
    let mut separator = "";
    write!(out, "{{\"displayTimeUnit\":\"ns\",\"otherData\":{{\"left_out\":{left_out}}},\"traceEvents\":[")?;
    let mut emit = |event: serde_json::Value| write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","));
    for sample in samples {
        let origin = profile.origin(sample.place);
        let Some(leaf) = profile.stack(sample.place).next_back() else { continue };
        // An Erlang call may move between threads, so its track is its process.
        let process = origin.process.as_ref().filter(|_| leaf.kind.is_function());
        let name = match process {
            Some(process) => format!("{} {}", process.title(), process.pid.as_deref().unwrap_or_default()),
            None => origin.thread_label(),
        };
        let pid = origin.os_process.pid;
        let (track, is_new) = tracks.insert_full((pid, name.clone()));
        if is_new {
            // Events of the phase `M` are metadata, which name the track.
            emit(
                json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": origin.os_process.label() } }),
            )?;
            emit(json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": track + 1, "args": { "name": name } }))?;
        }
        let caller = profile
            .stack(sample.place)
            .rev()
            .skip(1)
            .find(|frame| frame.kind.is_function())
            .map(|frame| frame.label(true));
        // An event of the phase `X` is a whole bar. Its times are in microseconds.
        emit(json!({
            "ph": "X",
            "name": &*leaf.name,
            "pid": pid,
            "tid": track + 1,
            "ts": sample.time_ns as f64 / 1e3,
            "dur": sample.weight as f64 / 1e3,
            "args": { "process": origin.process.as_ref().and_then(|process| process.pid.as_deref()), "under": caller },
        }))?;
    }
    writeln!(out, "\n]}}")
}
