//! Keeps the last minutes of each VM of a recording, and has them saved when the VM dies or nears its memory limit.
//!
//! Samples are kept as compressed parts of a capture. Light sweeps come at a pace that their own cost sets, and sooner
//! whenever the resident size reaches a new height, so that a leak is seen however fast it is.

use super::gauges::Gauges;
use super::observer::{Observer, Shown};
use super::samples::Samples;
use crate::attached::AttachedVm;
use crate::memory::Depth;
use crate::recorder::Recorder;
use crate::registry::Registry;
use beamsight_diagnosis::Facts;
use beamsight_diagnosis::facts::{Ending, MemoryLimit, Source};
use beamsight_process::clock::own_cpu_ns;
use beamsight_process::{LiveProcess, ProcessError, Result, Target};
use beamsight_profile::formats::capture;
use beamsight_profile::{Measure, Origin, Profile};
use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::{Duration, Instant};

const MAX_VMS: usize = 32;
/// A younger VM is still making its structures.
const LEAST_AGE: Duration = Duration::from_secs(1);
/// A VM that cannot be attached to is tried this often, each time after twice as long as before.
const ATTEMPTS: u32 = 8;
/// A VM that ends sooner may well be a health check, such as `rabbitmq-diagnostics ping`.
const EARLY: Duration = Duration::from_secs(60);

/// How often the resident size is read, and how often the other gauges are.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
const GAUGE_INTERVAL: Duration = Duration::from_secs(2);
/// The shortest time between two routine sweeps. Those of all VMs together take one part in so many of a core, and those
/// that growth brings about one part in so many.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const ROUTINE_DIVISOR: u32 = 1000;
const URGENT_DIVISOR: u32 = 10;
/// From this share of the memory limit on, one collection can end the VM, and routine sweeps get this divisor.
const TIGHT: f64 = 0.7;
const TIGHT_DIVISOR: u32 = 100;
/// The resident size is at a new height if it is this much above any at which the VM has been swept: a tenth of that, or a
/// quarter of what is left until the limit, but at least the bytes.
const LEAST_GROWTH: u64 = 4 << 20;
/// One in this many routine sweeps is followed by one of calls.
const SWEEPS_FOR_EACH_OF_CALLS: u64 = 3;
const KEPT_CALL_SWEEPS: usize = 3;
/// How many sweeps of memory all VMs keep together, and the bounds for each.
const KEPT_SWEEPS: usize = 96;
const KEPT_SWEEPS_OF_EACH: [usize; 2] = [12, 48];

const PART_DURATION: Duration = Duration::from_secs(15);
/// The limit on the compressed parts of all VMs, and on those of each one as they are written out.
const MAX_KEPT_BYTES: usize = 6 << 20;
const MAX_CAPTURE_BYTES: u64 = 32 << 20;

/// After a capture near the limit there is no other until the use has fallen to this share, and this long has passed.
const FAR_FROM_LIMIT: f64 = 0.8;
const LIMIT_INTERVAL: Duration = Duration::from_secs(60);

/// Why a capture is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    OomKill,
    Exit,
    EarlyExit,
    NearLimit,
    Request,
}

/// Saves the capture of the VM with this pid, which the last argument writes.
pub type Save<'a> = &'a mut dyn FnMut(u32, Reason, &dyn Fn(&mut dyn Write) -> io::Result<()>);

pub struct FlightRecorder {
    registry: Registry,
    keep: Duration,
    flights: Vec<Flight>,
    shown: Shown,
    /// By the VM's serial number.
    admissions: HashMap<u64, Admission>,
    checked: Instant,
}

/// How far a VM has come towards a flight of its own.
#[derive(Clone, Copy, PartialEq)]
enum Admission {
    /// It has failed this often, and is tried again at that time.
    Due(u32, Instant),
    /// The user has been told that there is no room.
    Queued,
    /// It has a flight, or will get none.
    Settled,
}

/// One part of a capture.
struct Part {
    start: Instant,
    compressed: Vec<u8>,
    bytes: u64,
}

/// What is kept of one VM.
struct Flight {
    observer: Observer<LiveProcess>,
    gauges: Gauges,
    samples: Samples,
    parts: VecDeque<Part>,
    gauges_read: Instant,
    sweeps: u64,
    /// When the next routine sweep is due, and from when on there may be an urgent one.
    routine_due: Instant,
    urgent_allowed: Instant,
    /// The resident size at each sweep that set a new height, with its time.
    heights: VecDeque<(Instant, u64)>,
    /// When it was last saved for being near its limit, unless it has been far from that since.
    near_limit: Option<Instant>,
}

impl FlightRecorder {
    pub fn new(registry: Registry, keep: Duration, shown: Shown) -> Self {
        Self { registry, keep, flights: Vec::new(), shown, admissions: HashMap::default(), checked: Instant::now() }
    }

    pub fn time_until_due(&self) -> Duration {
        CHECK_INTERVAL.saturating_sub(self.checked.elapsed())
    }

    /// Takes the recorder's new samples.
    pub fn add_samples(&mut self, source: &Profile, measure: Measure) {
        let shown = |origin: &Origin| Origin { thread: origin.thread, ..(self.shown)(origin) };
        for flight in self.flights.iter_mut().filter(|_| !source.origins.is_empty()) {
            let pid = flight.observer.vm.target.pid;
            flight.samples.add(source, measure, |origin| (origin.os_process.pid == pid).then(|| shown(origin)));
        }
    }

    /// Must be called when the recorder has given its frames new ids.
    pub fn forget_frames(&mut self) {
        self.flights.iter_mut().for_each(|flight| flight.samples.forget_frames());
    }

    /// Does what is due. To be called after each poll of the recorder, once its samples have been added. Returns lines for the user.
    pub fn step(&mut self, recorder: &mut Recorder, save: Save) -> Vec<String> {
        let is_due = self.time_until_due().is_zero();
        let is_recorded =
            |flight: &Flight| recorder.vms.iter().any(|vm| vm.target.pid == flight.observer.vm.target.pid);
        let has_ended = |flight: &mut Flight| (is_due || !is_recorded(flight)) && flight.observer.vm.target.is_gone();
        for mut flight in Vec::from_iter(self.flights.extract_if(.., has_ended)) {
            if let Some(ending) = flight.gauges.ending(&flight.observer.vm.target).filter(|it| it.code != Some(0)) {
                let reason = match flight.observer.vm.age() {
                    _ if ending.is_oom_kill() => Reason::OomKill,
                    age if age < EARLY => Reason::EarlyExit,
                    _ => Reason::Exit,
                };
                flight.save(reason, Some(ending), recorder, save);
            }
        }
        if !is_due {
            return Vec::new();
        }
        self.checked = Instant::now();
        let notes = self.admit(recorder);
        let swept = self.flights.iter().filter(|flight| flight.observer.has_accounting()).count().max(1);
        for flight in &mut self.flights {
            flight.check(recorder, swept as u32, save);
            if flight.samples.start.elapsed() >= PART_DURATION.min(self.keep / 4) || flight.samples.is_large() {
                flight.close_part(recorder);
                flight.forget(self.keep, (KEPT_SWEEPS / swept).clamp(KEPT_SWEEPS_OF_EACH[0], KEPT_SWEEPS_OF_EACH[1]));
            }
        }
        let kept = |flight: &Flight| flight.parts.iter().map(|part| part.compressed.len()).sum::<usize>();
        while self.flights.iter().map(kept).sum::<usize>() > MAX_KEPT_BYTES {
            self.flights.iter_mut().max_by_key(|flight| kept(flight)).and_then(|flight| flight.parts.pop_front());
        }
        notes
    }

    /// Saves every VM as it is now.
    pub fn save_all(&mut self, recorder: &mut Recorder, save: Save) {
        self.flights.iter_mut().for_each(|flight| flight.save(Reason::Request, None, recorder, save));
    }

    fn admit(&mut self, recorder: &Recorder) -> Vec<String> {
        self.admissions.retain(|serial, _| recorder.vms.iter().any(|vm| vm.serial == *serial));
        let (mut notes, now) = (Vec::new(), Instant::now());
        for vm in recorder.vms.iter().filter(|vm| vm.age() >= LEAST_AGE) {
            let admission = self.admissions.entry(vm.serial).or_insert(Admission::Due(0, now));
            let mut leave_out =
                |why| notes.push(format!("note: the flight recorder leaves out pid {}: {why}", vm.target.pid));
            let failures = match *admission {
                Admission::Due(failures, time) if time <= now => failures,
                Admission::Queued if self.flights.len() < MAX_VMS => 0,
                _ => continue,
            };
            *admission = match (self.flights.len() < MAX_VMS).then(|| Flight::new(vm, &self.registry, recorder)) {
                Some(Ok(mut flight)) => {
                    flight.observer.shown = Some(self.shown.clone());
                    self.flights.push(flight);
                    Admission::Settled
                }
                Some(Err(_)) if failures + 1 < ATTEMPTS => {
                    Admission::Due(failures + 1, now + CHECK_INTERVAL * (1 << failures))
                }
                Some(Err(error)) => {
                    leave_out(error.to_string());
                    Admission::Settled
                }
                None => {
                    leave_out(format!("it keeps {MAX_VMS} VMs, and takes this one when another has ended"));
                    Admission::Queued
                }
            };
        }
        notes
    }
}

impl Flight {
    /// It attaches for itself, so that the recorder can be polled in the middle of a sweep.
    fn new(vm: &AttachedVm, registry: &Registry, recorder: &Recorder) -> Result<Self> {
        let target = LiveProcess::open(vm.target.pid)?;
        let attached = registry.attach_once(&target)?;
        if vm.target.is_gone() {
            return Err(ProcessError::Exited(target.pid).into());
        }
        let (mut gauges, now) = (Gauges::new(&target), Instant::now());
        gauges.read_all(&target, Duration::ZERO, false);
        Ok(Self {
            observer: Observer::new(target, attached)?,
            gauges,
            samples: Samples::new(&recorder.profile.heading),
            parts: VecDeque::new(),
            gauges_read: now,
            sweeps: 0,
            routine_due: now,
            urgent_allowed: now,
            heights: VecDeque::new(),
            near_limit: None,
        })
    }

    /// `swept` is how many VMs share the budget for sweeps.
    fn check(&mut self, recorder: &mut Recorder, swept: u32, save: Save) {
        let (target, time, now) = (&self.observer.vm.target, self.observer.start.elapsed(), Instant::now());
        let Some(resident) = self.gauges.read_resident(target, time) else { return };
        let height = self.heights.back().map_or(0, |&(_, bytes)| bytes);
        let left = self.gauges.limit.map_or(u64::MAX, |it| it.limit.saturating_sub(it.used));
        let is_new_height = resident > height + (height / 10).min(left / 4).max(LEAST_GROWTH);
        if is_new_height || self.gauges_read.elapsed() >= GAUGE_INTERVAL {
            self.gauges.read_all(target, time, false);
            self.gauges_read = now;
        }

        let (is_routine, is_urgent) = (now >= self.routine_due, is_new_height && now >= self.urgent_allowed);
        if is_routine || is_urgent {
            let before_ns = own_cpu_ns();
            let is_thorough = is_routine && self.sweeps.is_multiple_of(SWEEPS_FOR_EACH_OF_CALLS);
            self.sweep(recorder, is_thorough);
            self.sweeps += u64::from(is_routine);
            if height > 0 && (is_urgent || is_thorough) {
                // It may not live until the next, so its largest holders are looked into now.
                self.observer.facts();
            }
            let cost = Duration::from_nanos(own_cpu_ns() - before_ns) * swept;
            self.urgent_allowed = now + cost * URGENT_DIVISOR;
            if is_routine {
                let is_tight = self.gauges.limit.is_some_and(|it| it.concerns(resident) && it.share() >= TIGHT);
                self.routine_due =
                    now + SWEEP_INTERVAL.max(cost * if is_tight { TIGHT_DIVISOR } else { ROUTINE_DIVISOR });
            }
            self.heights.extend((resident > height).then_some((now, resident)));
        }

        let limit = self.gauges.limit.filter(|it| it.concerns(resident));
        let share = limit.map_or(0.0, MemoryLimit::share);
        self.near_limit.take_if(|saved| share < FAR_FROM_LIMIT && saved.elapsed() >= LIMIT_INTERVAL);
        if share >= MemoryLimit::NEAR && self.near_limit.is_none() {
            self.near_limit = Some(now);
            self.save(Reason::NearLimit, None, recorder, save);
        }
    }

    fn sweep(&mut self, recorder: &mut Recorder, with_calls: bool) {
        let mut polled = Instant::now();
        let meanwhile = &mut |_: &mut _, _: &mut _, _: &mut _| {
            if polled.elapsed() >= CHECK_INTERVAL {
                // An error comes again at the caller's own poll.
                let _ = recorder.poll(Duration::ZERO);
                polled = Instant::now();
            }
        };
        self.observer.sweep_memory(Depth::Light, meanwhile);
        if with_calls {
            self.observer.sweep_calls(meanwhile);
        }
    }

    fn close_part(&mut self, recorder: &mut Recorder) {
        let samples = std::mem::replace(&mut self.samples, Samples::new(&recorder.profile.heading));
        let (start, mut encoder) = (samples.start, DeflateEncoder::new(Vec::new(), Compression::fast()));
        let written =
            samples.finish(recorder).iter().try_for_each(|profile| capture::write_part(profile, &mut encoder));
        let bytes = written.and_then(|()| encoder.try_finish()).map(|()| encoder.total_in());
        if let (Ok(bytes), Ok(mut compressed)) = (bytes, encoder.finish()) {
            compressed.shrink_to_fit();
            self.parts.push_back(Part { start, compressed, bytes });
        }
        while self.parts.iter().map(|part| part.bytes).sum::<u64>() > MAX_CAPTURE_BYTES {
            self.parts.pop_front();
        }
    }

    fn forget(&mut self, keep: Duration, memory_sweeps: usize) {
        let since = self.observer.start.elapsed().saturating_sub(keep);
        self.observer.forget(since, memory_sweeps, KEPT_CALL_SWEEPS);
        self.gauges.forget(since);
        self.parts.retain(|part| part.start.elapsed() <= keep);
        self.heights.retain(|(time, _)| time.elapsed() <= keep);
    }

    fn save(&mut self, reason: Reason, ending: Option<Ending>, recorder: &mut Recorder, save: Save) {
        if reason == Reason::Request {
            self.gauges.read_all(&self.observer.vm.target, self.observer.start.elapsed(), false);
            self.sweep(recorder, true);
        }
        self.close_part(recorder);
        let (pid, seconds) = (self.observer.vm.target.pid, self.observer.start.elapsed().as_secs_f64());
        let is_stopped = ending.is_none() && self.observer.vm.target.is_stopped();
        let mut facts = Facts { source: Source::FlightRecorder, seconds, is_stopped, ending, ..self.observer.facts() };
        facts.host.clone_from(&recorder.profile.heading.host);
        self.gauges.add_to(&mut facts);
        facts.count_from_first_reading();
        if !facts.has_global_lock {
            facts
                .missing
                .push("Long schedules and the run queue: the flight recorder does not poll the schedulers.".into());
        }
        let copy =
            |out: &mut dyn Write, part: &Part| io::copy(&mut DeflateDecoder::new(&part.compressed[..]), out).map(drop);
        let parts = |out: &mut dyn Write| self.parts.iter().try_for_each(|part| copy(out, part));
        save(pid, reason, &|out| capture::write_with_facts(out, serde_json::to_value(&facts)?, parts));
    }
}
