//! Writing a capture, as its recording goes.

use super::{Entry, MAGIC, MAX_BLOCK_BYTES, MAX_BYTES, VERSION, block_header};
use crate::model::{Profile, Sample};
use std::io::{self, Write};

pub struct Writer<W> {
    out: W,
    block: Vec<u8>,
    /// How much has been written.
    bytes: u64,
    frames: usize,
    stacks: usize,
    origins: usize,
}

impl<W: Write> Writer<W> {
    pub fn start(mut out: W, profile: &Profile) -> io::Result<Self> {
        let start = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        out.write_all(&start)?;
        let mut writer = Self { out, block: Vec::new(), bytes: start.len() as u64, frames: 0, stacks: 0, origins: 0 };
        writer.entry(Entry::Heading(profile.heading.clone()))?;
        writer.close_block().map(|()| writer)
    }

    /// Adds `samples`, with whatever else is new in `profile`.
    pub fn append(&mut self, profile: &Profile, samples: &[Sample]) -> io::Result<()> {
        let frames = profile.frames.0[self.frames..].iter().cloned().map(Entry::Frame);
        let stacks =
            profile.stacks[self.stacks..].iter().map(|stack| Entry::Stack(stack.iter().map(|id| id.0).collect()));
        let origins = profile.origins[self.origins..].iter().cloned().map(Entry::Origin);
        let samples = samples.iter().map(|&Sample { place, time_ns, count, weight }| {
            Entry::Sample(time_ns, place.stack, place.origin, count, weight)
        });
        frames.chain(stacks).chain(origins).chain(samples).try_for_each(|entry| self.entry(entry))?;
        (self.frames, self.stacks, self.origins) =
            (profile.frames.0.len(), profile.stacks.len(), profile.origins.len());
        self.entry(Entry::Progress {
            duration_ns: profile.duration.as_nanos() as u64,
            lost: profile.lost,
            coverage: profile.coverage.clone(),
            estimates: Some(profile.estimates).filter(|estimates| estimates.polls > 0),
            cut_short: profile.cut_short.iter().map(|(stop, &count)| (stop.code(), count)).collect(),
        })?;
        self.close_block()
    }

    pub fn finish(mut self, profile: &Profile, samples: &[Sample]) -> io::Result<W> {
        self.append(profile, samples)?;
        self.entry(Entry::End)?;
        self.close_block().map(|()| self.out)
    }

    pub fn get_mut(&mut self) -> &mut W {
        &mut self.out
    }

    /// No entry is near the size of a block, since each text in it is bounded.
    fn entry(&mut self, entry: Entry) -> io::Result<()> {
        if self.block.len() >= MAX_BLOCK_BYTES as usize / 64 {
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
        if self.bytes > MAX_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.out.write_all(&self.block)?;
        self.block.clear();
        self.out.flush()
    }
}
