//! A trace as one JSON object a line.

use super::Printer;
use crate::View;
use crate::profile::{Frames, Measure};
use crate::trace::{Event, Message, Probe, Totals};
use serde::Serialize;
use serde_json::json;
use std::io::{self, Write};

pub(super) struct Lines {
    pub probe: Probe,
    pub view: View,
}

#[derive(Serialize)]
struct Line<'a> {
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
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    #[serde(flatten)]
    message: Option<&'a Message>,
    stack: Vec<String>,
}

impl Printer for Lines {
    fn event(&mut self, event: &Event, frames: &Frames, out: &mut dyn Write) -> io::Result<()> {
        let (process, value) =
            (event.origin.process.as_ref(), |measure| (self.probe.measure() == measure).then_some(event.value));
        let stack = event
            .stack
            .iter()
            .map(|&frame| frames.get(frame))
            .filter(|frame| !self.view.vm_frames_only || frame.kind.is_vm());
        let line = Line {
            kind: self.probe.name(),
            time_ns: event.time_ns,
            os_pid: event.origin.os_process.pid,
            thread: event.origin.thread,
            process: process.and_then(|process| process.pid.as_deref()),
            name: process.map(|process| process.title()),
            function: event.function.as_deref(),
            duration_ns: value(Measure::Duration),
            bytes: value(Measure::Bytes).filter(|_| event.message.is_none()),
            message: event.message.as_ref(),
            stack: stack.map(|frame| frame.label(self.view.lines)).collect(),
        };
        writeln!(out, "{}", serde_json::to_string(&line)?)
    }

    fn end(&mut self, totals: &[Totals], lost: u64, frames: &Frames, out: &mut dyn Write) -> io::Result<()> {
        for totals in totals.iter().filter(|_| self.probe.measure() == Measure::Duration) {
            let buckets = totals
                .histogram()
                .map(|(range, count)| json!({ "from_ns": range.start, "to_ns": range.end, "count": count }));
            let caller = |&(frame, count, measured): &(Option<_>, u64, bool)| json!({ "caller": frame.map(|it| frames.get(it).label(self.view.lines)), "count": count, "measured": measured });
            let line = json!({
                "kind": "histogram",
                "function": &*totals.function,
                "count": totals.began,
                "measured": totals.measured(),
                "buckets": Vec::from_iter(buckets),
                "callers": Vec::from_iter(totals.callers.iter().map(caller)),
            });
            writeln!(out, "{line}")?;
        }
        if lost > 0 { writeln!(out, "{}", json!({ "kind": "lost", "count": lost })) } else { Ok(()) }
    }
}
