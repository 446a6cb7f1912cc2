//! The one model of a recording, from which every output is made.

mod coverage;
mod estimates;
mod excerpt;
mod frames;
mod language;
mod origin;
mod ranking;
mod walks;

pub use coverage::{Coverage, length, overlap, spans_text};
pub use estimates::Estimates;
pub use excerpt::Excerpt;
pub use frames::*;
pub use language::Language;
pub use origin::{Origin, OsProcess, Process};
pub use ranking::{Ranking, Times};
pub use walks::{Unwalked, Walks};

use beamsight_unwinder::Stop;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

pub type Interned<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;

/// Past this many, new processes are told apart only by name and initial call.
const MAX_ORIGINS: usize = 200_000;
/// Later samples still count, but without their times. This many take 128 MiB.
const MAX_TIMELINE: usize = 4 << 20;
/// The frames of all distinct stacks. This many take 256 MiB.
const ROOM: usize = 64 << 20;

/// What a sample's weight is of. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    #[default]
    Cpu,
    Blocked,
    /// These three are of the events of a trace.
    Duration,
    Bytes,
    Count,
}

impl Measure {
    pub fn is_time(self) -> bool {
        !matches!(self, Measure::Bytes | Measure::Count)
    }
}

/// What is known of a recording when it starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heading {
    pub measure: Measure,
    /// The weight of a sample on a CPU.
    pub period_ns: u64,
    pub start_unix_ns: u64,
    pub host: String,
}

/// Indices into [`Profile::stacks`] and [`Profile::origins`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub stack: u32,
    pub origin: u32,
}

/// One sample, or the sum of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub place: Place,
    /// From the start of the recording.
    pub time_ns: u64,
    pub count: u64,
    pub weight: u64,
}

/// What a recording found: stacks, whose they were, and how often each was seen.
pub struct Profile {
    pub heading: Heading,
    pub duration: Duration,
    pub frames: Frames,
    /// Root first.
    pub stacks: Interned<Box<[FrameId]>>,
    /// How many frames they have, and may have.
    stacked: usize,
    room: usize,
    pub origins: Interned<Origin>,
    /// The VMs of those origins that have a node name, each without it.
    named: Interned<OsProcess>,
    /// Each sample is either in the timeline, or in a total, which has the time of its last.
    pub keeps_timeline: bool,
    pub timeline: Vec<Sample>,
    totals: foldhash::HashMap<Place, Sample>,
    pub samples: u64,
    /// Samples that did not fit in the buffer.
    pub lost: u64,
    /// `None` if all of the time was recorded.
    pub coverage: Option<Coverage>,
    /// Samples whose stack is less than whole, each under the reason that cost it most.
    pub cut_short: BTreeMap<Stop, u64>,
    pub estimates: Estimates,
    /// Of the whole recording, also after [`Self::take`].
    pub walks: Walks,
}

impl Default for Profile {
    fn default() -> Self {
        Self::new(Heading::default(), false)
    }
}

impl Profile {
    /// How many samples the profile holds.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    pub fn new(heading: Heading, keeps_timeline: bool) -> Self {
        let (duration, frames, stacks, stacked, origins, timeline, totals, samples, lost, cut_short) =
            Default::default();
        Self {
            heading,
            duration,
            frames,
            stacks,
            stacked,
            room: ROOM,
            origins,
            named: Interned::default(),
            keeps_timeline,
            timeline,
            totals,
            samples,
            lost,
            coverage: None,
            cut_short,
            estimates: Estimates::default(),
            walks: Walks::default(),
        }
    }

    /// With [`Stop::ProfileFull`] if there was room only for the stack's leaf.
    pub fn place(&mut self, stack: &[FrameId], mut origin: Origin) -> (Place, Option<Stop>) {
        let (stack, stop) = match self.stacks.get_index_of(stack) {
            Some(known) => (known, None),
            None if self.stacked + stack.len() <= self.room => {
                self.stacked += stack.len();
                (self.stacks.insert_full(stack.into()).0, None)
            }
            None => {
                let leaf = stack.iter().rfind(|&&id| self.frames.get(id).kind.is_vm()).copied();
                let short = [self.frames.named(Kind::Marker, TRUNCATED)].into_iter().chain(leaf).collect();
                (self.stacks.insert_full(short).0, Some(Stop::ProfileFull))
            }
        };
        if self.origins.len() >= MAX_ORIGINS && !self.origins.contains(&origin) {
            origin = origin.anonymous();
        }
        (Place { stack: stack as u32, origin: self.intern_origin(origin) }, stop)
    }

    /// A node may get its name after its first samples. Those then get it too, so that it does not count as two VMs.
    pub fn intern_origin(&mut self, origin: Origin) -> u32 {
        if let Some(index) = self.origins.get_index_of(&origin) {
            return index as u32;
        }
        let unnamed = OsProcess { node: None, ..(*origin.os_process).clone() };
        if origin.os_process.node.is_some() && self.named.insert(unnamed.clone()) {
            let rename = |old: Origin| {
                if *old.os_process == unnamed { Origin { os_process: origin.os_process.clone(), ..old } } else { old }
            };
            self.origins = std::mem::take(&mut self.origins).into_iter().map(rename).collect();
        }
        self.origins.insert_full(origin).0 as u32
    }

    pub fn add(&mut self, sample: Sample, stop: Option<Stop>) {
        self.samples += sample.count;
        let stack = self.stacks[sample.place.stack as usize].iter().map(|&id| self.frames.get(id));
        self.walks.add(stack, sample.count, stop);
        if let Some(stop) = stop {
            *self.cut_short.entry(stop).or_default() += sample.count;
        }
        if self.keeps_timeline && self.timeline.len() < MAX_TIMELINE {
            self.timeline.push(sample);
        } else {
            self.add_to_total(sample);
        }
    }

    fn add_to_total(&mut self, sample: Sample) {
        let total = self.totals.entry(sample.place).or_insert(Sample { count: 0, weight: 0, ..sample });
        total.time_ns = total.time_ns.max(sample.time_ns);
        total.count += sample.count;
        total.weight = total.weight.saturating_add(sample.weight);
    }

    /// Moves the timeline into the totals.
    pub fn fold_timeline(&mut self) {
        std::mem::take(&mut self.timeline).into_iter().for_each(|sample| self.add_to_total(sample));
    }

    /// Keeps only the frames and the counts.
    pub fn forget_samples(&mut self) {
        (self.stacks, self.stacked, self.origins, self.named, self.timeline, self.totals) = Default::default();
    }

    /// Hands over what has been recorded. The frames stay, since their ids are in use.
    pub fn take(&mut self) -> Self {
        let (frames, walks) = (self.frames.clone(), self.walks.clone());
        let next = Self { frames, walks, ..Self::new(self.heading.clone(), self.keeps_timeline) };
        std::mem::replace(self, next)
    }

    /// All samples, in order of time.
    pub fn in_order(&self) -> Vec<Sample> {
        let mut samples: Vec<_> = self.timeline.iter().chain(self.totals.values()).copied().collect();
        samples.sort_unstable_by_key(|sample| (sample.time_ns, sample.place));
        samples
    }

    /// One sum for each place.
    pub fn sums(&self) -> Vec<Sample> {
        let mut sums = Self::default();
        self.timeline.iter().chain(self.totals.values()).for_each(|&sample| sums.add_to_total(sample));
        sums.in_order()
    }

    pub fn stack(&self, place: Place) -> impl DoubleEndedIterator<Item = &Frame> + Clone {
        self.stacks[place.stack as usize].iter().map(|&id| self.frames.get(id))
    }

    pub fn origin(&self, place: Place) -> &Origin {
        &self.origins[place.origin as usize]
    }

    /// The VMs that have samples.
    pub fn os_processes(&self) -> Interned<&OsProcess> {
        self.origins.iter().map(|origin| &*origin.os_process).collect()
    }

    pub fn title(&self) -> String {
        let measure = match self.heading.measure {
            Measure::Cpu => "",
            Measure::Blocked => ", off CPU",
            Measure::Duration | Measure::Bytes | Measure::Count => ", traced",
        };
        match Vec::from_iter(self.os_processes())[..] {
            [only] => format!("beamsight: {} ({}){measure}", only.runtime, only.details()),
            ref all => format!("beamsight: {} VMs{measure}", all.len()),
        }
    }
}

#[cfg(any(test, feature = "examples"))]
impl Profile {
    /// Adds a sample, 10 ms after the last, in the process with this name.
    pub fn add_named(&mut self, stack: &[FrameId], name: Option<&str>) {
        let pid = name.map(|name| format!("<0.{}.0>", name.len()).into());
        let origin = Origin {
            os_process: OsProcess { pid: 7, name: "beam.smp".into(), runtime: "OTP 27".into(), ..Default::default() }
                .into(),
            thread: 8,
            thread_name: "erts_sched_1".into(),
            process: name.map(|name| Process { pid, name: Some(printable(name).into()), ..Process::default() }),
        };
        let (place, _) = self.place(stack, origin);
        self.heading.period_ns = 10_000_000;
        self.duration += Duration::from_millis(10);
        self.add(Sample { place, time_ns: self.samples * 10_000_000, count: 1, weight: 10_000_000 }, None);
    }
}
