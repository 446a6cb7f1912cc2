//! The model of a recording, from which every output is made.
//!
//! A [`Profile`] keeps each distinct [`Frame`], stack and [`Origin`] once. A [`Sample`] refers to one stack and one
//! origin by their indices, and that pair is called a [`SampleKey`].

mod callees;
mod coverage;
mod difference;
mod estimates;
mod excerpt;
mod frames;
mod language;
mod origin;
mod packages;
mod ranking;
mod walks;

pub use callees::Callee;
pub use coverage::{Coverage, length, overlap, spans_text};
pub use difference::{Change, Difference, Rates};
pub use estimates::Estimates;
pub use excerpt::Excerpt;
pub use frames::*;
pub use language::Language;
pub use origin::{Origin, OsProcess, Process};
pub use packages::{Package, Packages, Tier};
pub use ranking::{Ranking, Times};
pub use walks::{WalkCounts, WalkFailure};

use beamsight_unwinder::Stop;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// A set that numbers its values from 0, in the order in which they were first inserted.
pub type Interned<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;

/// Once a profile has this many origins, new processes are told apart only by their names and initial calls.
const MAX_ORIGINS: usize = 200_000;
/// The timeline keeps this many samples, which take 128 MiB. Later samples still count, but lose their times.
const MAX_TIMELINE: usize = 4 << 20;
/// The limit on the summed lengths of all distinct stacks. This many frames take 256 MiB.
const MAX_STACKED_FRAMES: usize = 64 << 20;

/// What the weight of a sample measures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// Nanoseconds on a CPU.
    #[default]
    Cpu,
    /// Nanoseconds for which a thread was blocked, in an off-CPU recording.
    Blocked,
    /// Nanoseconds that elapsed for a process, whether it ran or waited.
    Wall,
    /// Nanoseconds that a traced event took.
    Duration,
    /// Bytes that a traced event involved.
    Bytes,
    /// The number of traced events.
    Count,
    /// Bytes that are held at one moment.
    Memory,
}

impl Measure {
    /// Such as `wall clock`.
    pub fn words(self) -> &'static str {
        match self {
            Measure::Cpu => "CPU",
            Measure::Blocked => "off CPU",
            Measure::Wall => "wall clock",
            Measure::Duration => "traced time",
            Measure::Bytes => "traced bytes",
            Measure::Count => "traced events",
            Measure::Memory => "memory",
        }
    }

    /// `rate` is a weight for each second.
    pub fn rate_text(self, rate: f64) -> String {
        match self {
            Measure::Count => format!("{rate:.1}/s"),
            Measure::Bytes | Measure::Memory => format!("{}/s", indicatif::HumanBytes(rate as u64)),
            _ => format!("{:.1} ms/s", rate / 1e6),
        }
    }

    /// Whether weights are in nanoseconds.
    pub fn is_time(self) -> bool {
        !matches!(self, Measure::Bytes | Measure::Count | Measure::Memory)
    }
}

/// What is known of a recording when it starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heading {
    pub measure: Measure,
    /// The sampling period, which is also the weight of one sample on a CPU.
    pub period_ns: u64,
    pub start_unix_ns: u64,
    /// The name of the machine.
    pub host: String,
}

/// A stack and whose it was, as indices into [`Profile::stacks`] and [`Profile::origins`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SampleKey {
    pub stack: u32,
    pub origin: u32,
}

/// One sample, or the sum of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub place: SampleKey,
    /// The time since the start of the recording.
    pub time_ns: u64,
    /// How many samples or events this stands for. Of a long block that comes in parts, only the first part counts.
    pub count: u64,
    /// In the unit of the profile's [`Measure`].
    pub weight: u64,
}

/// What a recording found: stacks, whose they were, and how often each was seen.
pub struct Profile {
    pub heading: Heading,
    pub duration: Duration,
    pub frames: Frames,
    /// Filled in when the recording ends.
    pub packages: Packages,
    /// The distinct stacks, each root first.
    pub stacks: Interned<Box<[FrameId]>>,
    /// The summed lengths of `stacks`, and the limit on that sum.
    stacked_frames: usize,
    max_stacked_frames: usize,
    pub origins: Interned<Origin>,
    /// The index of the origin that was last looked up.
    last_origin: usize,
    /// Each VM that has been seen with a node name, stored without that name. See [`Self::intern_origin`].
    named_vms: Interned<OsProcess>,
    /// Whether new samples go to the timeline while it has room. All other samples are added to the totals.
    pub keeps_timeline: bool,
    /// Single samples, with their times, in the order in which they were added.
    pub timeline: Vec<Sample>,
    /// For each place, the sum of its samples that are not in the timeline. A sum has the time of its latest sample.
    totals: foldhash::HashMap<SampleKey, Sample>,
    /// The sum of the counts of all samples that were added.
    pub samples: u64,
    /// How many samples were dropped because the kernel's buffer was full.
    pub lost: u64,
    /// `None` if all of the time was recorded.
    pub coverage: Option<Coverage>,
    /// How many samples have an incomplete stack, by reason. Each counts once, under the reason that cost it most.
    pub cut_short: BTreeMap<Stop, u64>,
    pub estimates: Estimates,
    /// How many stacks could be walked. It covers the whole recording: [`Self::take`] does not reset it.
    pub walks: WalkCounts,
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

    /// An empty profile. It needs a timeline only if it will be written in a format that shows time.
    pub fn new(heading: Heading, keeps_timeline: bool) -> Self {
        Self {
            heading,
            duration: Duration::ZERO,
            frames: Frames::default(),
            packages: Packages::default(),
            stacks: Interned::default(),
            stacked_frames: 0,
            max_stacked_frames: MAX_STACKED_FRAMES,
            origins: Interned::default(),
            last_origin: 0,
            named_vms: Interned::default(),
            keeps_timeline,
            timeline: Vec::new(),
            totals: foldhash::HashMap::default(),
            samples: 0,
            lost: 0,
            coverage: None,
            cut_short: BTreeMap::new(),
            estimates: Estimates::default(),
            walks: WalkCounts::default(),
        }
    }

    /// Interns a stack, which is root first, and an origin. If there is no room for a new stack, only its newest VM
    /// frame is kept, on top of `[truncated]`, and [`Stop::ProfileFull`] is returned too.
    pub fn place(&mut self, stack: &[FrameId], mut origin: Origin) -> (SampleKey, Option<Stop>) {
        let (stack, stop) = match self.stacks.get_index_of(stack) {
            Some(known) => (known, None),
            None if self.stacked_frames + stack.len() <= self.max_stacked_frames => {
                self.stacked_frames += stack.len();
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
        (SampleKey { stack: stack as u32, origin: self.intern_origin(origin) }, stop)
    }

    /// Returns the index of `origin` in [`Self::origins`].
    ///
    /// A VM may get its node name after its first samples. When the name is first seen, the VM's earlier origins get it
    /// too, so that the VM does not count as two.
    pub fn intern_origin(&mut self, origin: Origin) -> u32 {
        // Samples come in runs from one process, and comparing is cheaper than hashing all its names.
        if self.origins.get_index(self.last_origin) == Some(&origin) {
            return self.last_origin as u32;
        }
        if let Some(index) = self.origins.get_index_of(&origin) {
            self.last_origin = index;
            return index as u32;
        }
        let unnamed = OsProcess { node: None, ..(*origin.os_process).clone() };
        if origin.os_process.node.is_some() && self.named_vms.insert(unnamed.clone()) {
            let rename = |old: Origin| {
                if *old.os_process == unnamed { Origin { os_process: origin.os_process.clone(), ..old } } else { old }
            };
            self.origins = std::mem::take(&mut self.origins).into_iter().map(rename).collect();
        }
        self.origins.insert_full(origin).0 as u32
    }

    /// Adds a sample whose place is from [`Self::place`]. `stop` is why its stack is incomplete, if it is.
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
        for sample in std::mem::take(&mut self.timeline) {
            self.add_to_total(sample);
        }
    }

    /// Drops the samples, with their stacks and origins. The frames stay, as do counters such as [`Self::lost`].
    pub fn forget_samples(&mut self) {
        self.stacks = Interned::default();
        self.stacked_frames = 0;
        self.origins = Interned::default();
        self.named_vms = Interned::default();
        self.timeline = Vec::new();
        self.totals = foldhash::HashMap::default();
    }

    /// Returns what has been recorded, and starts again with no samples. The frames stay, since the VMs' caches hold
    /// their ids.
    pub fn take(&mut self) -> Self {
        let empty = Self::new(self.heading.clone(), self.keeps_timeline);
        let next = Self { frames: self.frames.clone(), walks: self.walks.clone(), ..empty };
        std::mem::replace(self, next)
    }

    /// The samples of the timeline and the totals, in order of time.
    pub fn in_order(&self) -> Vec<Sample> {
        let mut samples: Vec<_> = self.timeline.iter().chain(self.totals.values()).copied().collect();
        samples.sort_unstable_by_key(|sample| (sample.time_ns, sample.place));
        samples
    }

    /// The sum of all samples of each place.
    pub fn sums(&self) -> Vec<Sample> {
        if self.timeline.is_empty() {
            return self.in_order();
        }
        let mut sums = Self::default();
        for &sample in self.timeline.iter().chain(self.totals.values()) {
            sums.add_to_total(sample);
        }
        sums.in_order()
    }

    /// Asks `package_of` about each function that has no package yet.
    pub fn assign_packages(&mut self, mut package_of: impl FnMut(&Frame) -> Option<Package>) {
        for frame in self.frames.0.iter().filter(|frame| frame.kind.is_function()) {
            if !self.packages.contains_key(&frame.name) {
                self.packages.extend(package_of(frame).map(|package| (frame.name.clone(), package)));
            }
        }
    }

    /// The time of which its samples tell, in seconds. A trace may have left out a part of its duration.
    pub fn covered_seconds(&self) -> f64 {
        self.coverage.as_ref().map_or(self.duration.as_secs_f64(), |coverage| coverage.traced_ns as f64 / 1e9)
    }

    /// The frames of a place, root first.
    pub fn stack(&self, place: SampleKey) -> impl DoubleEndedIterator<Item = &Frame> + Clone {
        self.stacks[place.stack as usize].iter().map(|&id| self.frames.get(id))
    }

    pub fn origin(&self, place: SampleKey) -> &Origin {
        &self.origins[place.origin as usize]
    }

    /// The VMs that have samples.
    pub fn os_processes(&self) -> Interned<&OsProcess> {
        self.origins.iter().map(|origin| &*origin.os_process).collect()
    }

    /// The title that viewers show, such as `beamsight: OTP 27 (pid 7), off CPU`.
    pub fn title(&self) -> String {
        let measure = match self.heading.measure {
            Measure::Cpu => "",
            Measure::Blocked => ", off CPU",
            Measure::Wall => ", wall clock",
            Measure::Duration | Measure::Bytes | Measure::Count => ", traced",
            Measure::Memory => ", memory",
        };
        match Vec::from_iter(self.os_processes())[..] {
            [only] => format!("beamsight: {} ({}){measure}", only.runtime, only.details()),
            ref all => format!("beamsight: {} VMs{measure}", all.len()),
        }
    }
}

#[cfg(any(test, feature = "examples"))]
impl Profile {
    /// For tests: adds a sample, 10 ms after the last, in the process with this name. With `None`, it is the VM's own
    /// work.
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
