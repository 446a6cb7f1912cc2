//! Records the [facts](beamsight_diagnosis::facts) of one VM. This only reads, and sets no probe.
//!
//! An `observer` makes the sweeps of memory and of `calls`, and `gauges` read what the kernel knows. They serve three
//! sources: a core, a VM that is watched for some seconds, and the [`FlightRecorder`]. Only the second polls the
//! schedulers' `turns`.

mod calls;
mod flight;
mod gauges;
mod observer;
mod samples;
mod turns;

pub use flight::{FlightRecorder, Reason, Save};
pub use observer::Shown;

use crate::dump::CrashSite;
use crate::memory::{Depth, REST_FACTOR, SWEEPS};
use crate::ptrace::PTRACE_OFFER;
use crate::recorder::{DEFAULT_FREQUENCY, Method, Mode, Recorder, Scope, WallOptions};
use crate::registry::Registry;
use beamsight_diagnosis::Facts;
use beamsight_diagnosis::facts::{Ending, Source};
use beamsight_diagnosis::trend::LEAST_SAMPLES;
use beamsight_process::{Core, ErrorKind, LiveProcess, ProcessError, Result, Target, signal_name};
use beamsight_profile::formats::capture;
use beamsight_profile::{Origin, Process, Profile};
use gauges::Gauges;
use observer::Observer;
use samples::Samples;
use std::io::{self, Write};
use std::time::{Duration, Instant, UNIX_EPOCH};
use turns::Turns;

/// How many sweeps of calls a duration is divided among.
const CALL_SWEEPS: u32 = 10;
/// The shares of the duration after which the heaps that grow are traced.
const TRACE_TIMES: [f64; 2] = [0.75, 0.95];
/// A VM that is slow to sweep is watched for up to this many times the duration, to get enough sweeps for a trend.
const OVERTIME_FACTOR: u32 = 3;

/// All that a diagnosis is made from.
pub struct Recording {
    pub facts: Facts,
    /// Of CPU time and by the wall clock, if the VM could be sampled.
    pub profiles: Vec<Profile>,
    /// What else the user should know of how it was made.
    pub notices: Vec<String>,
}

impl Recording {
    pub fn write_capture(&self, out: &mut dyn Write) -> io::Result<()> {
        let parts =
            |out: &mut dyn Write| self.profiles.iter().try_for_each(|profile| capture::write_part(profile, out));
        capture::write_with_facts(out, serde_json::to_value(&self.facts)?, parts)
    }
}

/// Spreads a number of sweeps over a duration, and rests the longer after one the longer it took.
struct Pace {
    interval: Duration,
    longest_rest: Duration,
    due: Instant,
}

impl Pace {
    fn new(duration: Duration, sweeps: u32, fewest: u32) -> Self {
        Self { interval: duration / sweeps, longest_rest: duration / fewest, due: Instant::now() }
    }

    fn run(&mut self, sweep: impl FnOnce()) {
        let began = Instant::now();
        if began >= self.due {
            sweep();
            self.due =
                (began + self.interval).max(Instant::now() + (began.elapsed() * REST_FACTOR).min(self.longest_rest));
        }
    }
}

/// A diagnosis is made to be passed on, so it has only the shapes of labels.
fn without_data(origin: &Origin) -> Option<Origin> {
    let process = origin.process.clone().map(|it| Process { label: it.label_shape.clone(), ..it });
    Some(Origin { process, ..origin.clone() })
}

/// Watches a running VM for `duration`, or until it exits or `goes_on` gives false. `began` is called once it is attached to.
pub fn watch(
    pid: u32,
    registry: &Registry,
    method: Method,
    duration: Duration,
    began: impl FnOnce(&Facts),
    goes_on: impl Fn() -> bool,
) -> Result<Recording> {
    let mut target = LiveProcess::open(pid)?;
    let attached = registry.attach(&mut target)?;
    let workers = Vec::from_iter(registry.workers(&target).iter().map(u32::to_string)).join(", ");
    let mut observer = Observer::new(target, attached)?;
    let mut missing = Vec::new();
    if !workers.is_empty() {
        missing.push(format!("Its workers, each of which is a VM of its own. Diagnose one by its pid: {workers}."));
    }
    let mut recorder = start_recorder(observer.vm.target.pid, registry, method)
        .inspect_err(|error| {
            let offer = if error.kind() == ErrorKind::NoEbpf { PTRACE_OFFER } else { "" };
            missing.push(format!("The profiles, and so any gc-pressure or busy-wait: {error}{offer}."));
        })
        .ok();
    let mut samples = recorder.as_ref().map(|recorder| Samples::new(&recorder.profile.heading));
    observer.restart_clock();
    began(&observer.blank_facts());

    let (start, was_stopped) = (observer.start, observer.vm.target.is_stopped());
    let (mut gauges, mut turns) = (Gauges::new(&observer.vm.target), Turns::new(start));
    let mut poll = |limit: Duration| match recorder.as_mut().zip(samples.as_mut()) {
        Some((recorder, samples)) => {
            let _ = recorder.poll(limit);
            recorder.hand_out_samples(|source, measure| samples.add(source, measure, without_data));
        }
        None => std::thread::sleep(limit),
    };
    let mut paces =
        [(SWEEPS, LEAST_SAMPLES as u32 + 2), (CALL_SWEEPS, 3)].map(|(most, fewest)| Pace::new(duration, most, fewest));
    let mut traces_due = TRACE_TIMES.map(|share| duration.mul_f64(share)).into_iter().peekable();
    gauges.read_all(&observer.vm.target, start.elapsed(), true);
    while goes_on() && !observer.vm.target.is_gone() {
        let is_over = start.elapsed() >= if observer.has_trend() { duration } else { duration * OVERTIME_FACTOR };
        if is_over {
            gauges.read_all(&observer.vm.target, start.elapsed(), true);
            break;
        }
        let meanwhile = &mut |vm: &mut _, reader: &mut _, frames: &mut _| {
            if turns.time_until_due().is_zero() {
                turns.poll(vm, reader, frames);
                poll(Duration::ZERO);
            }
        };
        paces[0].run(|| {
            observer.sweep_memory(Depth::Sampled, meanwhile);
            gauges.read_all(&observer.vm.target, start.elapsed(), false);
            if traces_due.next_if(|&due| start.elapsed() >= due).is_some() {
                observer.trace_growing();
            }
        });
        paces[1].run(|| observer.sweep_calls(meanwhile));
        observer.lend(meanwhile);
        poll(turns.time_until_due());
    }

    let (target, seconds) = (&observer.vm.target, start.elapsed().as_secs_f64());
    let ending = target.is_gone().then(|| gauges.ending(target).ok_or(ProcessError::Exited(pid))).transpose()?;
    let (is_stopped, schedulers) = (was_stopped && target.is_stopped(), turns.finish(target));
    let (mut profiles, mut notices) = (Vec::new(), observer.vm.symbolizer.vm.take_notices());
    if let Some((mut recorder, mut samples)) = recorder.zip(samples) {
        recorder.stop_sampler();
        recorder.hand_out_samples(|source, measure| samples.add(source, measure, without_data));
        profiles = samples.finish(&mut recorder);
        (profiles[0].lost, profiles[0].cut_short) = (recorder.profile.lost, recorder.profile.cut_short.clone());
        notices =
            recorder.take_messages().iter().filter_map(|line| line.strip_prefix("note: ").map(String::from)).collect();
    }
    let mut facts = Facts { seconds, is_stopped, schedulers, ending, ..observer.facts() };
    gauges.add_to(&mut facts);
    facts.missing.splice(..0, missing);
    Ok(Recording { facts, profiles, notices })
}

fn start_recorder(pid: u32, registry: &Registry, method: Method) -> Result<Recorder> {
    let mut recorder =
        Recorder::start(&Scope::Pids(vec![pid]), Mode::Cpu(DEFAULT_FREQUENCY), registry.clone(), method)?;
    recorder.start_wall(WallOptions { idle: false, private: true })?;
    recorder.poll(Duration::ZERO)?;
    recorder.hand_out_samples(|_, _| {});
    Ok(recorder)
}

/// What one moment tells.
pub fn of_core(core: Core, registry: &Registry) -> Result<Recording> {
    let written = core.written().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    let (mut attached, mut missing) = (registry.attach_once(&core)?, core.notices());
    missing.extend(attached.take_notices());
    let mut observer = Observer::new(core, attached)?;
    observer.sweep_memory(Depth::Whole, &mut |_, _, _| {});
    observer.sweep_calls(&mut |_, _, _| {});

    let ending = CrashSite::of(&mut observer.vm, &mut observer.frames).map(|CrashSite { crash, process, stack }| {
        let frames = stack.iter().rev().map(|&id| observer.frames.get(id));
        Ending {
            signal: Some(signal_name(crash.signal)),
            process: process.map(|process| calls::who(&process, None)),
            function: frames.clone().find(|frame| frame.kind.is_function()).map(|frame| frame.name.to_string()),
            stack: frames.map(|frame| frame.label(true)).collect(),
            address: crash.address,
            ..Ending::default()
        }
    });
    let start_unix_ns = written.as_nanos() as u64;
    let mut facts = Facts { source: Source::Core, host: String::new(), start_unix_ns, ending, ..observer.facts() };
    facts.missing.extend(missing);
    facts.missing.push("Growth, CPU time and the resident size: a core is of one moment.".into());
    Ok(Recording { facts, profiles: Vec::new(), notices: Vec::new() })
}
