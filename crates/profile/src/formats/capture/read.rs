//! Reads a capture. The file may have come from anywhere, so every size, index and text in it is checked.

use super::{
    Entry, HEADER_BYTES, MAGIC, MAX_BLOCK_BYTES, MAX_BYTES, MAX_STACK_FRAMES, MAX_TEXT_BYTES, VERSION, block_header,
};
use crate::model::{
    Frame, FrameId, Heading, Location, Origin, OsProcess, Process, Profile, Sample, SampleKey, printable,
};
use beamsight_unwinder::Stop;
use std::io::{self, Read};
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
    #[error("it has format {0}, and this beamsight reads up to format {VERSION}: upgrade beamsight")]
    Newer(u32),
    #[error("it is over the limit of {} GiB", MAX_BYTES >> 30)]
    Oversized,
    #[error("it is damaged at byte {0}: {1}. What comes before can be read from a copy made with `head -c {0}`")]
    Damaged(u64, &'static str),
}

/// Returns the profile, and whether the capture is whole. One that was cut off is read up to its last complete block.
///
/// `size` is the size of the file, or 0 if that is not known, as for a pipe.
pub fn read(mut file: impl Read, size: u64, keeps_timeline: bool) -> Result<(Profile, bool), Error> {
    // Gives `None` if the file ends before `length` more bytes.
    let mut take = |length: usize| {
        let mut bytes = Vec::new();
        file.by_ref().take(length as u64).read_to_end(&mut bytes).map(|read| (read == length).then_some(bytes))
    };
    if size > MAX_BYTES {
        return Err(Error::Oversized);
    }
    let start = take(MAGIC.len() + 4)?.filter(|start| start.starts_with(MAGIC)).ok_or(Error::NotACapture)?;
    let word = |bytes: &[u8], index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
    match word(&start, MAGIC.len() / 4) {
        VERSION => {}
        0 => return Err(Error::NotACapture),
        newer => return Err(Error::Newer(newer)),
    }

    let mut reader = Reader { profile: Profile::new(Heading::default(), keeps_timeline), ..Reader::default() };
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
    Ok((reader.profile, reader.ended))
}

/// Builds a profile from the entries of a capture.
#[derive(Default)]
struct Reader {
    profile: Profile,
    /// For each frame, stack and origin of the capture, its index in `profile`. The two differ if the capture has
    /// duplicates.
    frames: Vec<FrameId>,
    stacks: Vec<u32>,
    origins: Vec<u32>,
    /// See [`MAX_TOTAL_WEIGHT`].
    total_weight: u64,
    ended: bool,
}

impl Reader {
    /// `None` if the entry makes no sense at this point.
    fn apply(&mut self, entry: Entry) -> Option<()> {
        let profile = &mut self.profile;
        match entry {
            _ if self.ended => return None,
            Entry::Heading(heading) => profile.heading = Heading { host: clean(&heading.host), ..heading },
            Entry::Frame(Frame { kind, name, location }) => {
                let location = location.map(|Location { file, line }| Location { file: clean_shared(file), line });
                self.frames.push(profile.frames.intern(Frame { kind, name: clean_shared(name), location }));
            }
            Entry::Stack(frames) if frames.is_empty() || frames.len() > MAX_STACK_FRAMES => return None,
            Entry::Stack(frames) => {
                let stack =
                    frames.iter().map(|&frame| self.frames.get(frame as usize).copied()).collect::<Option<_>>()?;
                self.stacks.push(profile.stacks.insert_full(stack).0 as u32);
            }
            Entry::Origin(origin) => self.origins.push(profile.intern_origin(clean_origin(origin))),
            Entry::Sample(time_ns, stack, origin, count, weight) => {
                let place =
                    SampleKey { stack: *self.stacks.get(stack as usize)?, origin: *self.origins.get(origin as usize)? };
                self.total_weight =
                    self.total_weight.checked_add(weight.max(count)).filter(|&sum| sum <= MAX_TOTAL_WEIGHT)?;
                profile.add(Sample { place, time_ns, count, weight }, None);
            }
            Entry::Progress { duration_ns, lost, cut_short, coverage, estimates } => {
                profile.coverage = coverage;
                profile.estimates = estimates.unwrap_or_default();
                let checked = |count: u64| (count <= MAX_COUNTER).then_some(count);
                let reason = |(code, count)| Some((Stop::from_code(code)?, checked(count)?));
                profile.cut_short = cut_short.into_iter().map(reason).collect::<Option<_>>()?;
                profile.duration = Duration::from_nanos(duration_ns);
                profile.lost = checked(lost)?;
            }
            Entry::End => self.ended = true,
        }
        Some(())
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
    let process = process.map(|Process { pid, name, label, initial_call, .. }| {
        let [pid, name, label, initial_call] = [pid, name, label, initial_call].map(|text| text.map(clean_shared));
        Process { pid, name, label, label_shape: None, initial_call }
    });
    Origin { os_process, thread, thread_name: clean_shared(thread_name), process }
}
