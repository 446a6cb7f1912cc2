//! Reads a capture. The file may have come from anywhere, so every size, index and text in it is checked.

use super::{
    Entry, HEADER_BYTES, MAGIC, MAX_BLOCK_BYTES, MAX_BYTES, MAX_STACK_FRAMES, MAX_TEXT_BYTES, Selection, VERSION,
    VERSION_WITH_FACTS, block_header,
};
use crate::model::{
    Frame, FrameId, Heading, Location, Origin, OsProcess, Package, Process, Profile, Sample, SampleKey, printable,
};
use beamsight_unwinder::Stop;
use serde_json::Value;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// The weights and counts of all samples must add up to no more than this. Then no sum overflows, either here or in a
/// viewer whose numbers are signed.
const MAX_TOTAL_WEIGHT: u64 = i64::MAX as u64;
/// The limit on each counter in an [`Entry::Progress`], so that the sum of all of them cannot overflow.
const MAX_COUNTER: u64 = (1 << 56) - 1;

/// Why a capture cannot be read. Each message is written to follow the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.kind())]
    Io(#[from] io::Error),
    #[error("it is not a capture: those are made by `beamsight record -o NAME.beamsight`")]
    NotACapture,
    #[error("it is a program or a core, and no capture: `diagnose`, `dump` and `memory` read a core with --core")]
    Elf,
    #[error("it has format {0}, and this beamsight reads up to format {VERSION_WITH_FACTS}: upgrade beamsight")]
    Newer(u32),
    #[error("it is over the limit of {} GiB", MAX_BYTES >> 30)]
    Oversized,
    #[error("it is damaged at byte {0}: {1}. What comes before can be read from a copy made with `head -c {0}`")]
    Damaged(u64, &'static str),
}

/// What has been read of a capture.
#[derive(Default)]
pub struct Capture {
    /// One for each measure. A capture of format 1 has exactly one.
    pub profiles: Vec<Profile>,
    /// What a diagnosis is made from. Each text in it is [`printable`].
    pub facts: Option<Value>,
    /// False if it was cut off, and has been read up to its last complete block.
    pub is_whole: bool,
    /// When all of it starts, after the Unix epoch, and how long it is, whatever was selected.
    pub start: Duration,
    pub duration: Duration,
    /// Whether the recording lost over 1% of its samples or left out some time, and the profiles do not say so. A capture
    /// does not tell how much of that fell into a selection.
    pub has_unplaced_losses: bool,
}

/// `size` is the size of the file, or 0 if that is not known, as for a pipe.
pub fn read(mut file: impl Read, size: u64, selection: Selection) -> Result<Capture, Error> {
    // Gives `None` if the file ends before `length` more bytes.
    let mut take = |length: usize| {
        let mut bytes = Vec::new();
        file.by_ref().take(length as u64).read_to_end(&mut bytes).map(|read| (read == length).then_some(bytes))
    };
    if size > MAX_BYTES {
        return Err(Error::Oversized);
    }
    let start = take(MAGIC.len() + 4)?.ok_or(Error::NotACapture)?;
    if !start.starts_with(MAGIC) {
        return Err(if start.starts_with(b"\x7fELF") { Error::Elf } else { Error::NotACapture });
    }
    let word = |bytes: &[u8], index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
    let version = match word(&start, MAGIC.len() / 4) {
        known @ (VERSION | VERSION_WITH_FACTS) => known,
        0 => return Err(Error::NotACapture),
        newer => return Err(Error::Newer(newer)),
    };

    let mut reader = Reader { selection, has_parts: version == VERSION_WITH_FACTS, ..Reader::default() };
    let mut offset = start.len() as u64;
    while let Some(header) = take(HEADER_BYTES)? {
        let damaged = |why| Error::Damaged(offset, why);
        let length = word(&header, 0);
        let checksum = word(&header, 1);
        if header != block_header(length, checksum) {
            return Err(damaged("a block's header is wrong"));
        } else if length > MAX_BLOCK_BYTES {
            return Err(damaged("a block is over the limit of 4 MiB"));
        }
        let Some(block) = take(length as usize)? else { break };
        if crc32fast::hash(&block) != checksum {
            return Err(damaged("a block's checksum is wrong"));
        }
        for entry in serde_json::Deserializer::from_slice(&block).into_iter() {
            entry.ok().and_then(|entry| reader.apply(entry)).ok_or(damaged("an entry makes no sense"))?;
        }
        offset += (header.len() + block.len()) as u64;
        if offset > MAX_BYTES {
            return Err(Error::Oversized);
        }
    }
    Ok(reader.finish())
}

/// Builds the profiles from the entries of a capture.
#[derive(Default)]
struct Reader<'a> {
    selection: Selection<'a>,
    has_parts: bool,
    capture: Capture,
    /// When the capture begins. This and the next are in nanoseconds after the Unix epoch.
    start_ns: u64,
    range: Range<u64>,
    part: Option<Part>,
    /// See [`MAX_TOTAL_WEIGHT`].
    total_weight: u64,
}

/// The part that is being read.
#[derive(Default)]
struct Part {
    /// An index into [`Capture::profiles`].
    profile: usize,
    start_ns: u64,
    duration_ns: u64,
    /// For each of its frames, stacks and origins, the index in the profile, and whether it is in focus.
    frames: Vec<(FrameId, bool)>,
    stacks: Vec<(u32, bool)>,
    origins: Vec<(u32, bool)>,
    /// Selected or not.
    samples: u64,
    lost: u64,
    cut_short: Vec<(Stop, u64)>,
}

impl Reader<'_> {
    /// `None` if the entry makes no sense at this point.
    fn apply(&mut self, entry: Entry) -> Option<()> {
        match entry {
            _ if self.capture.is_whole => return None,
            Entry::Facts(facts) if self.has_parts => self.capture.facts = Some(clean_json(facts)),
            Entry::Heading(heading) if self.has_parts || self.part.is_none() => self.begin_part(heading),
            Entry::End => self.capture.is_whole = true,
            other => self.apply_to_part(other)?,
        }
        Some(())
    }

    /// A part goes into the profile that has its measure.
    fn begin_part(&mut self, heading: Heading) {
        self.end_part();
        let (profiles, start_ns) = (&mut self.capture.profiles, heading.start_unix_ns);
        if profiles.is_empty() {
            // The facts of a flight recorder may reach further back than its samples.
            let of_facts = self.capture.facts.as_ref().and_then(|facts| facts["start_unix_ns"].as_u64());
            self.start_ns = of_facts.filter(|&time| time > 0).map_or(start_ns, |time| time.min(start_ns));
            self.range = self.selection.range(self.start_ns);
        }
        let profile = profiles.iter().position(|it| it.heading.measure == heading.measure).unwrap_or(profiles.len());
        if profile == profiles.len() {
            let heading =
                Heading { host: clean(&heading.host), start_unix_ns: start_ns.max(self.range.start), ..heading };
            profiles.push(Profile::new(heading, self.selection.keeps_timeline));
        }
        self.part = Some(Part { profile, start_ns, ..Part::default() });
    }

    fn end_part(&mut self) {
        let Some(part) = self.part.take() else { return };
        let (profile, end_ns) =
            (&mut self.capture.profiles[part.profile], part.start_ns.saturating_add(part.duration_ns));
        let until = |end_ns: u64, start_ns| Duration::from_nanos(end_ns.saturating_sub(start_ns));
        profile.duration = profile.duration.max(until(end_ns.min(self.range.end), profile.heading.start_unix_ns));
        self.capture.duration = self.capture.duration.max(until(end_ns, self.start_ns));
        if self.selection.has_range() || self.selection.focus.is_some() {
            let has_gaps = profile.coverage.take_if(|_| self.selection.has_range()).is_some();
            self.capture.has_unplaced_losses |= has_gaps || part.lost > part.samples / 100;
            profile.estimates = Default::default();
            return;
        }
        profile.lost = (profile.lost + part.lost).min(MAX_COUNTER);
        for (stop, count) in part.cut_short {
            let sum = profile.cut_short.entry(stop).or_default();
            *sum = (*sum + count).min(MAX_COUNTER);
        }
    }

    fn apply_to_part(&mut self, entry: Entry) -> Option<()> {
        let part = self.part.as_mut()?;
        let profile = &mut self.capture.profiles[part.profile];
        let focus = self.selection.focus;
        match entry {
            Entry::Frame(Frame { kind, name, location }) => {
                let location = location.map(|Location { file, line }| Location { file: clean_shared(file), line });
                let frame = Frame { kind, name: clean_shared(name), location };
                let is_in_focus = focus.is_none_or(|matches| matches(&frame.name));
                part.frames.push((profile.frames.intern(frame), is_in_focus));
            }
            Entry::Stack(frames) if (1..=MAX_STACK_FRAMES).contains(&frames.len()) => {
                let frames: Vec<_> =
                    frames.iter().map(|&frame| part.frames.get(frame as usize)).collect::<Option<_>>()?;
                let (stack, _) = profile.stacks.insert_full(frames.iter().map(|frame| frame.0).collect());
                part.stacks.push((stack as u32, frames.iter().any(|frame| frame.1)));
            }
            Entry::Origin(origin) => {
                let origin = clean_origin(origin);
                let is_in_focus = focus.zip(origin.process.as_ref()).is_some_and(|(matches, it)| matches(it.title()));
                part.origins.push((profile.intern_origin(origin), is_in_focus));
            }
            Entry::Sample(time_ns, stack, origin, count, weight) => {
                let (stack, origin) = (part.stacks.get(stack as usize)?, part.origins.get(origin as usize)?);
                self.total_weight =
                    self.total_weight.checked_add(weight.max(count)).filter(|&sum| sum <= MAX_TOTAL_WEIGHT)?;
                part.samples += count;
                let unix_ns = part.start_ns.saturating_add(time_ns);
                if (stack.1 || origin.1) && (self.range.contains(&unix_ns) || !self.selection.has_range()) {
                    let time_ns = unix_ns.saturating_sub(profile.heading.start_unix_ns);
                    profile.add(
                        Sample { place: SampleKey { stack: stack.0, origin: origin.0 }, time_ns, count, weight },
                        None,
                    );
                }
            }
            Entry::Progress { duration_ns, lost, cut_short, coverage, estimates, packages } => {
                profile.coverage = coverage;
                profile.estimates = estimates.unwrap_or_default();
                let checked = |count: u64| (count <= MAX_COUNTER).then_some(count);
                let reason = |(code, count)| Some((Stop::from_code(code)?, checked(count)?));
                part.cut_short = cut_short.into_iter().map(reason).collect::<Option<_>>()?;
                (part.duration_ns, part.lost) = (duration_ns, checked(lost)?);
                for (package, frames) in packages {
                    let package = Package { name: clean_shared(package.name), ..package };
                    for frame in frames {
                        let name = profile.frames.get(part.frames.get(frame as usize)?.0).name.clone();
                        profile.packages.insert(name, package.clone());
                    }
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn finish(mut self) -> Capture {
        self.end_part();
        self.capture.start = Duration::from_nanos(self.start_ns);
        if self.capture.profiles.is_empty() && !self.has_parts {
            self.capture.profiles.push(Profile::default());
        }
        self.capture
    }
}

/// The parser has limited its depth.
fn clean_json(value: Value) -> Value {
    match value {
        Value::String(text) => clean(&text).into(),
        Value::Array(items) => items.into_iter().map(clean_json).collect(),
        Value::Object(fields) => fields.into_iter().map(|(key, value)| (clean(&key), clean_json(value))).collect(),
        other => other,
    }
}

/// Cuts a text from the file to [`MAX_TEXT_BYTES`], and makes it [`printable`].
fn clean(text: &str) -> String {
    printable(&text[..text.floor_char_boundary(MAX_TEXT_BYTES)])
}

fn clean_shared(text: Arc<str>) -> Arc<str> {
    clean(&text).into()
}

fn clean_origin(Origin { os_process, thread, thread_name, process }: Origin) -> Origin {
    let OsProcess { pid, name, runtime, node, container, .. } = &*os_process;
    let [node, container] = [node, container].map(|text| text.as_deref().map(clean));
    let os_process =
        OsProcess { pid: *pid, name: clean(name), runtime: clean(runtime), node, container, ..Default::default() }
            .into();
    let process = process.map(|Process { pid, name, label, label_shape, initial_call }| {
        let [pid, name, label, label_shape, initial_call] =
            [pid, name, label, label_shape, initial_call].map(|text| text.map(clean_shared));
        Process { pid, name, label, label_shape, initial_call }
    });
    Origin { os_process, thread, thread_name: clean_shared(thread_name), process }
}
