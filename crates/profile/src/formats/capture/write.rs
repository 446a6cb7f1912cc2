//! Writes a capture bit by bit, while its recording goes on.

use super::{Entry, MAGIC, MAX_BLOCK_BYTES, MAX_BYTES, VERSION, VERSION_WITH_FACTS, block_header};
use crate::model::{Package, Profile, Sample};
use std::collections::BTreeMap;
use std::io::{self, Write};

/// A block is closed once it has this many bytes. One more entry cannot take it over [`MAX_BLOCK_BYTES`], since every
/// text in an entry is bounded.
const FULL_BLOCK_BYTES: usize = MAX_BLOCK_BYTES as usize / 64;

/// Only this many frames have their packages written, so that those fit in one block.
const MAX_PACKAGED_FRAMES: usize = 200_000;
const MAX_PACKAGES: usize = 1000;

/// Writes a capture of format 2. `parts` writes what [`write_part`] has made, oldest first.
pub fn write_with_facts(
    out: &mut dyn Write,
    facts: serde_json::Value,
    parts: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut writer = Writer::new(out, &[&MAGIC[..], &VERSION_WITH_FACTS.to_le_bytes()].concat())?;
    writer.add_entry(Entry::Facts(facts))?;
    writer.close_block()?;
    parts(&mut writer.out)?;
    writer.add_entry(Entry::End)?;
    writer.close_block()
}

/// Writes `profile` as one part of a capture of format 2.
pub fn write_part(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut writer = Writer::new(out, &[])?;
    writer.add_entry(Entry::Heading(profile.heading.clone()))?;
    writer.append(profile, &profile.in_order())
}

fn packages(profile: &Profile) -> Vec<(Package, Vec<u32>)> {
    let frames =
        profile.frames.0.iter().zip(0..).take(if profile.packages.is_empty() { 0 } else { MAX_PACKAGED_FRAMES });
    let mut packages = BTreeMap::<_, Vec<u32>>::new();
    for (package, number) in frames.filter_map(|(frame, number)| Some((profile.packages.get(&frame.name)?, number))) {
        packages.entry(package.clone()).or_default().push(number);
    }
    packages.into_iter().take(MAX_PACKAGES).collect()
}

/// Writes one capture. After each call, all that was passed so far can be read back from the output.
pub struct Writer<W> {
    out: W,
    /// The entries that have not been sent to `out` yet.
    block: Vec<u8>,
    /// How many bytes have been sent to `out`.
    bytes: u64,
    /// How many of the profile's frames, stacks and origins have been written.
    frames: usize,
    stacks: usize,
    origins: usize,
    /// How many functions had packages when those were last written.
    packaged: usize,
}

impl<W: Write> Writer<W> {
    fn new(mut out: W, start: &[u8]) -> io::Result<Self> {
        out.write_all(start)?;
        Ok(Self { out, block: Vec::new(), bytes: start.len() as u64, frames: 0, stacks: 0, origins: 0, packaged: 0 })
    }

    /// Writes the start of the file, and the heading of `profile`.
    pub fn start(out: W, profile: &Profile) -> io::Result<Self> {
        let mut writer = Self::new(out, &[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        writer.add_entry(Entry::Heading(profile.heading.clone()))?;
        writer.close_block()?;
        Ok(writer)
    }

    /// Writes the frames, stacks and origins that `profile` has gained since the last call, then `samples`, and then
    /// the totals so far.
    pub fn append(&mut self, profile: &Profile, samples: &[Sample]) -> io::Result<()> {
        let frames = profile.frames.0[self.frames..].iter().cloned().map(Entry::Frame);
        let stacks =
            profile.stacks[self.stacks..].iter().map(|stack| Entry::Stack(stack.iter().map(|id| id.0).collect()));
        let origins = profile.origins[self.origins..].iter().cloned().map(Entry::Origin);
        let samples = samples.iter().map(|&Sample { place, time_ns, count, weight }| {
            Entry::Sample(time_ns, place.stack, place.origin, count, weight)
        });
        for entry in frames.chain(stacks).chain(origins).chain(samples) {
            self.add_entry(entry)?;
        }
        self.frames = profile.frames.0.len();
        self.stacks = profile.stacks.len();
        self.origins = profile.origins.len();
        let has_new_packages = std::mem::replace(&mut self.packaged, profile.packages.len()) != self.packaged;
        self.add_entry(Entry::Progress {
            duration_ns: profile.duration.as_nanos() as u64,
            lost: profile.lost,
            coverage: profile.coverage.clone(),
            estimates: Some(profile.estimates).filter(|estimates| estimates.polls > 0),
            cut_short: profile.cut_short.iter().map(|(stop, &count)| (stop.code(), count)).collect(),
            packages: if has_new_packages { packages(profile) } else { Vec::new() },
        })?;
        self.close_block()
    }

    /// Appends the last `samples`, marks the capture as whole, and returns the output.
    pub fn finish(mut self, profile: &Profile, samples: &[Sample]) -> io::Result<W> {
        // A function that is known may have got further frames.
        self.packaged = 0;
        self.append(profile, samples)?;
        self.add_entry(Entry::End)?;
        self.close_block()?;
        Ok(self.out)
    }

    /// The output that is being written to.
    pub fn get_mut(&mut self) -> &mut W {
        &mut self.out
    }

    fn add_entry(&mut self, entry: Entry) -> io::Result<()> {
        if self.block.len() >= FULL_BLOCK_BYTES {
            self.close_block()?;
        }
        serde_json::to_writer(&mut self.block, &entry)?;
        self.block.push(b'\n');
        Ok(())
    }

    fn close_block(&mut self) -> io::Result<()> {
        let header = block_header(self.block.len() as u32, crc32fast::hash(&self.block));
        self.block.splice(..0, header);
        self.bytes += self.block.len() as u64;
        if self.bytes > MAX_BYTES || self.block.len() > MAX_BLOCK_BYTES as usize {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.out.write_all(&self.block)?;
        self.block.clear();
        self.out.flush()
    }
}
