//! Prints a trace for `--json`: one object on a line for each event, and then objects for the totals.

use super::{Printer, Route};
use beamsight_engine::trace::{CallerCount, Event, Message, Totals, Unfinished};
use beamsight_profile::{Frames, Measure, Profile, View, length};
use beamsight_runtime::Probe;
use serde::Serialize;
use serde_json::json;
use std::io::{self, Write};
use std::ops::Range;

pub(super) struct JsonLines {
    pub probe: Probe,
    pub view: View,
}

#[derive(Serialize)]
struct EventLine<'a> {
    kind: &'static str,
    time_ns: u64,
    os_pid: u32,
    thread: u32,
    process: Option<&'a str>,
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    duration_ns: Option<u64>,
    /// Set if the end was not seen. The duration is then a lower bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    unfinished: Option<Unfinished>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    #[serde(flatten)]
    message: Option<&'a Message>,
    stack: Vec<String>,
}

impl Printer for JsonLines {
    fn event(&mut self, event: &Event, frames: &Frames, out: &mut dyn Write) -> io::Result<()> {
        let process = event.origin.process.as_ref();
        let value_if = |measure| (self.probe.measure() == measure).then_some(event.value);
        let stack = event
            .stack
            .iter()
            .map(|&frame| frames.get(frame))
            .filter(|frame| !self.view.vm_frames_only || frame.kind.is_vm());
        let line = EventLine {
            kind: self.probe.name(),
            time_ns: event.time_ns,
            os_pid: event.origin.os_process.pid,
            thread: event.origin.thread,
            process: process.and_then(|process| process.pid.as_deref()),
            name: process.map(|process| process.title()),
            function: event.function.as_deref(),
            duration_ns: value_if(Measure::Duration),
            unfinished: event.unfinished,
            bytes: value_if(Measure::Bytes).filter(|_| event.message.is_none()),
            message: event.message.as_ref(),
            stack: stack.map(|frame| frame.label(self.view.lines)).collect(),
        };
        writeln!(out, "{}", serde_json::to_string(&line)?)
    }

    fn end(&mut self, totals: &[Totals], routes: &[Route], profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
        for totals in totals.iter().filter(|_| self.probe.measure() == Measure::Duration) {
            let buckets = totals
                .histogram()
                .map(|(range, count)| json!({ "from_ns": range.start, "to_ns": range.end, "count": count }));
            let caller = |CallerCount { frame, count, is_covered, .. }: &CallerCount| {
                let name = frame.map(|it| profile.frames.get(it).label(self.view.lines));
                json!({ "caller": name, "count": count, "measured": is_covered })
            };
            let mut line = json!({
                "kind": "histogram",
                "function": &*totals.function,
                "count": totals.began,
                "measured": totals.measured(),
                "unfinished_count": totals.unfinished,
                "buckets": Vec::from_iter(buckets),
                "callers": Vec::from_iter(totals.callers.iter().map(caller)),
            });
            if totals.took_turns {
                line["traced_ns"] = length(&totals.spans).into();
                line["windows"] = windows(&totals.spans);
            }
            writeln!(out, "{line}")?;
        }
        if !routes.is_empty() {
            writeln!(out, "{}", json!({ "kind": "routes", "routes": routes }))?;
        }
        if let Some(coverage) = &profile.coverage {
            let line = json!({
                "kind": "coverage",
                "elapsed_ns": profile.duration.as_nanos() as u64,
                "traced_ns": coverage.traced_ns,
                "windows": windows(&coverage.windows),
                "overhead": coverage.max_overhead.map(|_| coverage.overhead(profile.duration)),
                "max_overhead": coverage.max_overhead,
            });
            writeln!(out, "{line}")?;
        }
        if profile.lost > 0 {
            writeln!(out, "{}", json!({ "kind": "lost", "count": profile.lost }))?;
        }
        Ok(())
    }
}

/// The intervals during which probes were set, as a JSON array.
fn windows(spans: &[Range<u64>]) -> serde_json::Value {
    spans.iter().map(|span| json!({ "from_ns": span.start, "to_ns": span.end })).collect()
}
