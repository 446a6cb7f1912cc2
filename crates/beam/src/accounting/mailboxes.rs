//! Samples the messages of one process, from all along its queue.
//!
//! A message that the process takes is freed, and one on its heap moves with each collection. So unless the process stood
//! still, the queue is walked twice, and a sample counts only if it reads the same both times.

use super::BeamAccounting;
use super::heaps::Marks;
use super::shapes::Printer;
use crate::processes::header::Header;
use crate::processes::messages::{self, MESSAGE_BYTES, Message as Queued, QUEUES};
use crate::references::Tally;
use beamsight_process::{CachedMemory, Memory};
use beamsight_runtime::accounting::{Message, ProcessAt};
use foldhash::HashSet;

const SAMPLES: u64 = 2000;
/// How many words are followed of all the samples that are on the heap.
const MAX_MEASURED_WORDS: u64 = 8 << 20;
const ATTEMPTS: usize = 4;
/// The shape of a message that is still in the external format.
const ENCODED: &str = "(from another node, not decoded yet)";

impl BeamAccounting {
    /// See [`beamsight_runtime::accounting::Accounting::messages`].
    pub(super) fn sample_messages(&self, live: &dyn Memory, process: ProcessAt, with_contents: bool) -> Vec<Message> {
        let attempt = || {
            let (vitals, first) = self.with_header(live, process, |header| {
                (header.vitals(), self.read_messages(live, header, chooser(live, header), with_contents))
            })?;
            let proved = self.with_header(live, process, |header| {
                if header.vitals() == vitals && header.is_state_saved() {
                    return first;
                }
                let addresses = HashSet::from_iter(first.iter().map(|(queued, _)| queued.address));
                let second = self.read_messages(live, header, |it| addresses.contains(&it.address), with_contents);
                // Messages keep their order. One that does not has been freed, and its memory has come back as a later one.
                let mut rest = first.iter();
                Vec::from_iter(second.into_iter().filter(|again| {
                    let position = rest.clone().position(|earlier| earlier == again);
                    position.is_some_and(|position| rest.nth(position).is_some())
                }))
            })?;
            Some(Vec::from_iter(proved.into_iter().map(|(_, message)| message))).filter(|all| !all.is_empty())
        };
        (0..ATTEMPTS).find_map(|_| attempt()).unwrap_or_default()
    }

    /// The messages that are `chosen`, of each queue that can be walked to its end.
    fn read_messages(
        &self,
        live: &dyn Memory,
        header: Header,
        mut chosen: impl FnMut(&Queued) -> bool,
        with_contents: bool,
    ) -> Vec<(Queued, Message)> {
        let memory = &CachedMemory::new(live);
        let mut left = messages::count(memory, header).unwrap_or(0).min(self.form.max_bytes / 32);
        let mut samples = Vec::new();
        for queue in QUEUES {
            let earlier = samples.len();
            let is_whole = messages::walk(memory, header, queue, |message| {
                if chosen(&message) && samples.len() < 2 * SAMPLES as usize {
                    samples.push(message);
                }
                left.checked_sub(1).map(|rest| left = rest).is_some()
            });
            samples.truncate(if is_whole { samples.len() } else { earlier });
        }
        let words_for_each = MAX_MEASURED_WORDS / samples.len().max(1) as u64;
        let describe =
            |it: Queued| Some((it.clone(), self.describe(memory, header, &it, words_for_each, with_contents)?));
        samples.into_iter().filter_map(describe).collect()
    }

    fn describe(
        &self,
        memory: &dyn Memory,
        header: Header,
        queued: &Queued,
        words: u64,
        with_contents: bool,
    ) -> Option<Message> {
        let text = |with_contents| {
            let atom = &|term| self.atom(memory, term);
            let printer = Printer { memory, has_bitstrings: self.form.has_bitstrings, with_contents, atom };
            if queued.is_encoded() { ENCODED.into() } else { beamsight_profile::printable(&printer.text(queued.term)) }
        };
        let (bytes, binary_share, is_cut) = if queued.terms.is_empty() && !queued.is_encoded() {
            (!header.is_collecting()).then_some(())?;
            let mut marks = Marks::new(memory, self.form, header.used_heaps().into(), words);
            let bytes = marks.mark([queued.term]);
            (MESSAGE_BYTES + bytes, marks.binary_shares(), marks.is_cut())
        } else {
            let mut tally = Tally::new(memory, self.form, 1);
            queued.references(memory, self.form, |reference| tally.add(0, 0, reference)).then_some(())?;
            (queued.bytes(), tally.finish()[0].share, false)
        };
        Some(Message { shape: text(false), contents: with_contents.then(|| text(true)), bytes, binary_share, is_cut })
    }
}

/// Chooses one message from each of [`SAMPLES`] equal stretches of the queue. Its place in the stretch is random, since
/// messages may come in a fixed pattern. Of a queue that cannot be counted it chooses none.
fn chooser(live: &dyn Memory, header: Header) -> impl FnMut(&Queued) -> bool + use<> {
    let count = messages::count(&CachedMemory::small(live), header).unwrap_or(u64::MAX);
    let stretch = count.div_ceil(SAMPLES).max(1);
    let mut random = fastrand::Rng::with_seed(count);
    let (mut index, mut place) = (0, 0);
    move |_| {
        if index % stretch == 0 {
            place = random.u64(..stretch);
        }
        index += 1;
        (index - 1) % stretch == place
    }
}
