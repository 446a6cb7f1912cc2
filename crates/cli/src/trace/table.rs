//! A trace for people: a row for each event, or for copies and allocations a top list, and then histograms.

use super::Printer;
use beamsight_engine::trace::{CallerCount, Event, Message, Totals, Unfinished};
use beamsight_profile::Profile;
use beamsight_profile::{Frames, Measure, UNKNOWN, spans_text};
use beamsight_runtime::Probe;
use indicatif::HumanBytes;
use std::collections::HashMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

/// How many of a stack's functions are shown, from the leaf.
const FRAMES: usize = 3;
const TOP_ROWS: usize = 15;
const TOP_INTERVAL: Duration = Duration::from_secs(5);
const BAR: u64 = 40;

pub(super) struct Table {
    probe: Probe,
    has_heading: bool,
    /// The count and the bytes of each place.
    sums: HashMap<String, [u64; 2]>,
    shown: Instant,
}

fn time(nanoseconds: u64) -> String {
    format!("{:.1?}", Duration::from_nanos(nanoseconds))
}

impl Table {
    pub fn new(probe: Probe) -> Self {
        Self { probe, has_heading: false, sums: HashMap::new(), shown: Instant::now() }
    }

    fn top_list(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.shown = Instant::now();
        let mut rows = Vec::from_iter(&self.sums);
        rows.sort_by_key(|&(place, [_, bytes])| (std::cmp::Reverse(bytes), place));
        if !rows.is_empty() {
            writeln!(out, "\n{:>12} {:>10}  where, since the start", "bytes", "count")?;
        }
        let write = |(place, [count, bytes]): (&String, &[u64; 2])| {
            writeln!(out, "{:>12} {count:>10}  {place}", HumanBytes(*bytes).to_string())
        };
        rows.into_iter().take(TOP_ROWS).try_for_each(write)
    }

    fn histogram(&self, totals: &Totals, frames: &Frames, out: &mut dyn Write) -> io::Result<()> {
        let title = if matches!(self.probe, Probe::Calls(_) | Probe::NativeCalls(_)) {
            &totals.function
        } else {
            self.probe.name()
        };
        writeln!(out, "\n{title}: {} began, {} measured", totals.began, totals.measured())?;
        if totals.took_turns {
            let turns = if totals.spans.is_empty() { "it had none".into() } else { spans_text(&totals.spans) };
            writeln!(
                out,
                "Functions took turns with a thread's four breakpoints. These counts are of its own: {turns}"
            )?;
        }
        let most = totals.histogram().map(|(_, count)| count).max().unwrap_or(1);
        for (range, count) in totals.histogram() {
            let bar = "█".repeat((count * BAR).div_ceil(most) as usize);
            writeln!(out, "{:>10} to {:<9}{count:>10} {bar}", time(range.start), time(range.end))?;
        }
        if totals.unfinished > 0 {
            writeln!(out, "{} that were not seen to return are listed with a lower bound.", totals.unfinished)?;
        }
        if totals.measured() + totals.unfinished < totals.began && matches!(self.probe, Probe::Calls(_)) {
            writeln!(
                out,
                "The others were not seen to return or to take long: they raised, called themselves last, or returned to a place with no breakpoint."
            )?;
            for &CallerCount { frame, count, is_covered, .. } in &totals.callers {
                let remark = if is_covered { "" } else { ": no durations, since a thread has only four breakpoints" };
                writeln!(
                    out,
                    "{count:>10} from {}{remark}",
                    frame.map_or(UNKNOWN.into(), |it| frames.get(it).label(true))
                )?;
            }
        }
        Ok(())
    }
}

impl Printer for Table {
    fn event(&mut self, event: &Event, frames: &Frames, out: &mut dyn Write) -> io::Result<()> {
        let own = event.stack.iter().rev().map(|&frame| frames.get(frame)).filter(|frame| frame.kind.is_vm());
        let mut names = Vec::from_iter(own.take(FRAMES).map(|frame| frame.label(false)));
        if matches!(self.probe, Probe::Copies | Probe::Allocations) {
            let [count, bytes] = self.sums.entry(names.join(" < ")).or_default();
            (*count, *bytes) = (*count + 1, bytes.saturating_add(event.value));
            return Ok(());
        }
        let (heading, value) = match (self.probe.measure(), event.message.as_ref().map(Message::sizes)) {
            (Measure::Duration, _) if event.unfinished.is_some() => ("duration", format!("≥{}", time(event.value))),
            (Measure::Duration, _) => ("duration", time(event.value)),
            (_, Some([copied, referenced])) => ("       bytes   referenced", format!("{copied:>12} {referenced:>12}")),
            _ => ("call", event.function.as_deref().unwrap_or_default().into()),
        };
        if !std::mem::replace(&mut self.has_heading, true) {
            writeln!(out, "{:>9} {:>7} {heading:>12}  {:<32} where", "time", "os pid", "process")?;
        }
        if let (Probe::NativeCalls(_), Some(function)) = (&self.probe, &event.function) {
            names.insert(0, function.to_string());
        }
        let process = event.origin.process.as_ref();
        let who = process.map_or(event.origin.thread_label(), |it| {
            format!("{} {}", it.pid.as_deref().unwrap_or_default(), it.title())
        });
        let to = event.message.as_ref().map(|message| format!("{}: ", message.route())).unwrap_or_default();
        let how = match event.unfinished {
            Some(Unfinished::Aborted) => "raised or killed: ",
            Some(Unfinished::Open) => "still open: ",
            Some(Unfinished::Unseen) => "end not seen: ",
            None => "",
        };
        let (seconds, pid) = (event.time_ns as f64 / 1e9, event.origin.os_process.pid);
        writeln!(out, "{seconds:>9.3} {pid:>7} {value:>12}  {who:<32} {how}{to}{}", names.join(" < "))
    }

    fn pause(&mut self, out: &mut dyn Write) -> io::Result<()> {
        if self.shown.elapsed() >= TOP_INTERVAL { self.top_list(out) } else { Ok(()) }
    }

    fn end(&mut self, totals: &[Totals], profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
        self.top_list(out)?;
        let is_shown = |own: &&Totals| {
            self.probe.measure() == Measure::Duration && (own.began > 0 || own.took_turns || totals.len() == 1)
        };
        totals.iter().filter(is_shown).try_for_each(|totals| self.histogram(totals, &profile.frames, out))?;
        let mut coverage = profile.coverage.iter().map(|coverage| coverage.describe(profile.duration).join("\n"));
        coverage.try_for_each(|text| writeln!(out, "\n{text}"))
    }
}
