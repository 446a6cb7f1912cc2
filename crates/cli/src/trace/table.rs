//! Prints a trace as text: a row for each event, and histograms at the end. Copies and allocations are too many for a
//! row each, so they are summed by call site, and printed as a top list.

use super::{Printer, Route};
use beamsight_engine::trace::{CallerCount, Event, Message, Totals, Unfinished};
use beamsight_profile::{Frames, Measure, Profile, UNKNOWN, spans_text};
use beamsight_runtime::Probe;
use indicatif::HumanBytes;
use std::collections::HashMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

/// How many of a stack's functions are shown, from the leaf.
const SHOWN_FRAMES: usize = 3;
const TOP_ROWS: usize = 15;
/// How often the top list is printed during the trace.
const TOP_INTERVAL: Duration = Duration::from_secs(5);
/// The length of a histogram's longest bar, in characters.
const BAR_WIDTH: u64 = 40;

pub(super) struct Table {
    probe: Probe,
    /// Whether the heading of the rows has been printed.
    has_heading: bool,
    /// The sums for the top list, by the text of the call site.
    sums: HashMap<String, SiteSum>,
    top_list_printed_at: Instant,
}

#[derive(Default)]
struct SiteSum {
    count: u64,
    bytes: u64,
}

fn duration_text(nanoseconds: u64) -> String {
    format!("{:.1?}", Duration::from_nanos(nanoseconds))
}

impl Table {
    pub fn new(probe: Probe) -> Self {
        Self { probe, has_heading: false, sums: HashMap::new(), top_list_printed_at: Instant::now() }
    }

    fn top_list(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.top_list_printed_at = Instant::now();
        let mut rows = Vec::from_iter(&self.sums);
        rows.sort_by_key(|&(site, sum)| (std::cmp::Reverse(sum.bytes), site));
        if !rows.is_empty() {
            writeln!(out, "\n{:>12} {:>10}  where, since the start", "bytes", "count")?;
        }
        for (site, SiteSum { count, bytes }) in rows.into_iter().take(TOP_ROWS) {
            writeln!(out, "{:>12} {count:>10}  {site}", HumanBytes(*bytes).to_string())?;
        }
        Ok(())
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
            let bar = "█".repeat((count * BAR_WIDTH).div_ceil(most) as usize);
            writeln!(out, "{:>10} to {:<9}{count:>10} {bar}", duration_text(range.start), duration_text(range.end))?;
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
        let vm_frames = event.stack.iter().rev().map(|&frame| frames.get(frame)).filter(|frame| frame.kind.is_vm());
        let mut names = Vec::from_iter(vm_frames.take(SHOWN_FRAMES).map(|frame| frame.label(false)));
        if matches!(self.probe, Probe::Copies | Probe::Allocations) {
            let sum = self.sums.entry(names.join(" < ")).or_default();
            sum.count += 1;
            sum.bytes = sum.bytes.saturating_add(event.value);
            return Ok(());
        }
        let (heading, value) = match (self.probe.measure(), event.message.as_ref().map(Message::sizes)) {
            (Measure::Duration, _) if event.unfinished.is_some() => {
                ("duration", format!("≥{}", duration_text(event.value)))
            }
            (Measure::Duration, _) => ("duration", duration_text(event.value)),
            (_, Some([copied, referenced])) => ("       bytes   referenced", format!("{copied:>12} {referenced:>12}")),
            _ => ("call", event.function.as_deref().unwrap_or_default().into()),
        };
        if !self.has_heading {
            self.has_heading = true;
            writeln!(out, "{:>9} {:>7} {heading:>12}  {:<32} where", "time", "os pid", "process")?;
        }
        if let (Probe::NativeCalls(_), Some(function)) = (&self.probe, &event.function) {
            names.insert(0, function.to_string());
        }
        let process = event.origin.process.as_ref();
        let who = process.map_or(event.origin.thread_label(), |it| {
            format!("{} {}", it.pid.as_deref().unwrap_or_default(), it.title())
        });
        let route = event.message.as_ref().map(|message| format!("{}: ", message.route())).unwrap_or_default();
        let ending = match event.unfinished {
            Some(Unfinished::Aborted) => "raised or killed: ",
            Some(Unfinished::Open) => "still open: ",
            Some(Unfinished::Unseen) => "end not seen: ",
            None => "",
        };
        let seconds = event.time_ns as f64 / 1e9;
        let pid = event.origin.os_process.pid;
        writeln!(out, "{seconds:>9.3} {pid:>7} {value:>12}  {who:<32} {ending}{route}{}", names.join(" < "))
    }

    fn after_batch(&mut self, out: &mut dyn Write) -> io::Result<()> {
        if self.top_list_printed_at.elapsed() >= TOP_INTERVAL { self.top_list(out) } else { Ok(()) }
    }

    fn end(&mut self, totals: &[Totals], routes: &[Route], profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
        self.top_list(out)?;
        if !routes.is_empty() {
            writeln!(out, "\n{:>12} {:>12} {:>10}  from and to", "bytes", "referenced", "count")?;
        }
        for Route { from, to, count, bytes, referenced_bytes } in routes.iter().take(TOP_ROWS) {
            let [bytes, referenced] = [bytes, referenced_bytes].map(|&it| HumanBytes(it).to_string());
            writeln!(out, "{bytes:>12} {referenced:>12} {count:>10}  {from} -> {to}")?;
        }
        if let more @ 1.. = routes.len().saturating_sub(TOP_ROWS) {
            writeln!(out, "{:36}  and {more} more pairs, which --json has", "")?;
        }
        if self.probe.measure() == Measure::Duration {
            // Of several functions, one that was traced throughout and never called gets no histogram.
            let is_only_function = totals.len() == 1;
            for function in totals.iter().filter(|it| it.began > 0 || it.took_turns || is_only_function) {
                self.histogram(function, &profile.frames, out)?;
            }
        }
        if let Some(coverage) = &profile.coverage {
            writeln!(out, "\n{}", coverage.describe(profile.duration).join("\n"))?;
        }
        Ok(())
    }
}
