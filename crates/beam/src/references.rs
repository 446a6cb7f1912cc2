//! Follows references to large binaries, and adds up what each holder keeps alive (erl_message.h, erl_binary.h).
//!
//! A binary of over 64 bytes lives outside any heap, with a count of its references. Each heap, message, row and literal
//! area has a list of its references, its *off-heap list*:
//!
//! ```text
//! first ─► reference ─► fun ─► reference ─► null        the entries lie among the holder's own terms
//!              └─► binary          └─► binary
//! ```

use beamsight_process::{Gathered, Memory};
use beamsight_runtime::accounting::HeldBinaries;
use foldhash::HashSet;
use std::ops::Range;

// offsets/src/beam/probe.c asserts these.
/// The header of a reference: a `BinRef` from OTP 27, and a `ProcBin` before.
const BIN_REF: u64 = 0xa8;
const PROC_BIN: u64 = 0x160;
/// The header of a piece of a binary: an `ErlSubBits` from OTP 27, and an `ErlSubBin` before. Each has five words.
const SUB_BITS: u64 = 0x124;
const SUB_BIN: u64 = 0xe8;
const PIECE_BYTES: u64 = 40;
/// The tags of what else can be on a list: funs, magic references, and pids, ports and references of other nodes.
const OTHER_TAGS: [u64; 6] = [0x04, 0x14, 0x10, 0x30, 0x34, 0x38];

/// How many binaries are read together.
const BATCH: usize = 2048;
/// How many shared binaries are remembered, so that each counts once for its holder.
const MAX_REMEMBERED: usize = 1 << 19;
const MAX_REFERENCE_COUNT: u64 = 1 << 34;

/// Whether a term with this header can be on an off-heap list, in any release.
pub(crate) fn is_off_heap_header(header: u64) -> bool {
    header == BIN_REF || header == PROC_BIN || OTHER_TAGS.contains(&(header & 63))
}

/// How one release lays out binaries, and how large they can be in one VM.
#[derive(Clone, Copy)]
pub(crate) struct BinaryForm {
    pub has_bitstrings: bool,
    /// A larger size is taken to be garbage.
    pub max_bytes: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Reference {
    /// Where it is, and where its binary is.
    pub address: u64,
    pub binary: u64,
    /// The size of the piece that it was made for, if that is known.
    pub piece_bytes: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Binary {
    pub bytes: u64,
    pub references: u64,
}

impl Binary {
    /// See [`HeldBinaries::share`].
    pub fn share(self) -> u64 {
        self.bytes / self.references
    }
}

impl BinaryForm {
    /// Calls `take` with each reference on the list that starts at `first`, and returns whether it reached the end. It stops
    /// at an entry that is not `within` its holder's memory, where a list that changes meanwhile leads astray.
    ///
    /// `is_copy` tells that the terms were copied in one go, as those of a message or a row are.
    pub fn follow(
        self,
        memory: &dyn Memory,
        first: u64,
        is_copy: bool,
        mut within: impl FnMut(u64) -> bool,
        mut take: impl FnMut(Reference),
    ) -> bool {
        let mut cycle = CycleCheck::default();
        let mut address = first;
        while address != 0 {
            let is_sound = within(address) && !cycle.has_come_back_to(address);
            let Some([header, second, next]) = is_sound.then(|| memory.array(address)).flatten() else { return false };
            if header == self.reference_header() {
                let Some(mut reference) = self.reference(memory, address, second) else { return false };
                if is_copy && self.has_bitstrings {
                    // A copy has the piece just before its reference.
                    let piece = address.checked_sub(PIECE_BYTES).and_then(|at| self.piece(memory.array(at)?));
                    reference.piece_bytes = piece.filter(|&(whole, _)| whole == address).map(|(_, bytes)| bytes);
                }
                take(reference);
            } else if !OTHER_TAGS.contains(&(header & 63)) {
                return false;
            }
            address = next;
        }
        true
    }

    pub fn reference_header(self) -> u64 {
        if self.has_bitstrings { BIN_REF } else { PROC_BIN }
    }

    /// Whether a term with this header is a large binary or a piece of one.
    pub fn is_binary(self, header: u64) -> bool {
        if self.has_bitstrings { header == SUB_BITS } else { header == PROC_BIN || header == SUB_BIN }
    }

    /// `second` is the word after its header: its binary from OTP 27, and its size before.
    fn reference(self, memory: &dyn Memory, address: u64, second: u64) -> Option<Reference> {
        Some(match self.has_bitstrings {
            true => Reference { address, binary: second, piece_bytes: None },
            false => Reference { address, binary: memory.word(address, 24)?, piece_bytes: Some(second) },
        })
    }

    pub fn reference_at(self, memory: &dyn Memory, address: u64) -> Option<Reference> {
        let [header, second] = memory.array(address)?;
        (header == self.reference_header()).then(|| self.reference(memory, address, second))?
    }

    /// If these are the words of a piece of a binary: the address of the term that it is a piece of, and its size.
    pub fn piece(self, words: [u64; 5]) -> Option<(u64, u64)> {
        match (words, self.has_bitstrings) {
            ([SUB_BITS, _, start, end, whole], true) => Some((whole & !3, end.checked_sub(start)?.div_ceil(8))),
            ([SUB_BIN, bytes, _, _, whole], false) => Some((whole & !3, bytes)),
            _ => None,
        }
    }

    /// Reads the binary at each of `addresses`, with `None` where there is none any more.
    pub fn read(self, memory: &dyn Memory, addresses: impl ExactSizeIterator<Item = u64>) -> Vec<Option<Binary>> {
        // It starts with its flags, and ends with its count and its size. OTP 27 added a word in between.
        let (count, words) = (addresses.len(), if self.has_bitstrings { 4 } else { 3 });
        let copies = Gathered::read_at(memory, addresses, 8 * words as u64);
        let binary = |index| {
            let word = |at: usize| Some(u64::from_le_bytes(*copies.get(index)?.as_chunks().0.get(at)?));
            let binary = Binary { references: word(words - 2)?, bytes: word(words - 1)? };
            let is_sound = word(0)? < 16 && (1..MAX_REFERENCE_COUNT).contains(&binary.references);
            (is_sound && binary.bytes <= self.max_bytes).then_some(binary)
        };
        (0..count).map(binary).collect()
    }
}

/// Notices that a list has a cycle, with no memory of where it has been (Brent, 1980).
#[derive(Default)]
pub(crate) struct CycleCheck {
    steps: u64,
    mark: u64,
}

impl CycleCheck {
    pub fn has_come_back_to(&mut self, address: u64) -> bool {
        let has_come_back = address == self.mark;
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.mark = address;
        }
        has_come_back
    }
}

/// Adds up references into numbered accounts. Their binaries are read in batches.
pub(crate) struct Tally<'a> {
    memory: &'a dyn Memory,
    form: BinaryForm,
    /// Each with its account and its holder.
    pending: Vec<(usize, usize, Reference)>,
    accounts: Vec<HeldBinaries>,
    /// The binaries with several references that have been counted, each with its holder.
    counted: HashSet<(usize, u64)>,
}

impl<'a> Tally<'a> {
    pub fn new(memory: &'a dyn Memory, form: BinaryForm, accounts: usize) -> Self {
        let accounts = vec![HeldBinaries::default(); accounts];
        Self { memory, form, pending: Vec::new(), accounts, counted: HashSet::default() }
    }

    /// A binary counts once in all the accounts of one `holder`.
    pub fn add(&mut self, account: usize, holder: usize, reference: Reference) {
        self.pending.push((account, holder, reference));
        if self.pending.len() >= BATCH {
            self.settle();
        }
    }

    /// An account is an estimate if one of its binaries was gone, or if it has too many shared ones to count each once.
    pub fn finish(mut self) -> Vec<HeldBinaries> {
        self.settle();
        self.accounts
    }

    fn settle(&mut self) {
        let binaries = self.form.read(self.memory, self.pending.iter().map(|(.., reference)| reference.binary));
        for ((account, holder, reference), binary) in self.pending.drain(..).zip(binaries) {
            let account = &mut self.accounts[account];
            let Some(binary) = binary else {
                account.is_estimate = true;
                continue;
            };
            let key = (holder, reference.binary);
            let (bytes, is_estimate) = match binary.references {
                1 => (binary.bytes, false),
                _ if self.counted.contains(&key) => (0, false),
                _ if self.counted.len() >= MAX_REMEMBERED => (binary.share(), true),
                _ => {
                    self.counted.insert(key);
                    (binary.bytes, false)
                }
            };
            let used = reference.piece_bytes.map_or(binary.share(), |piece| piece.min(binary.share()));
            account.add(&HeldBinaries { references: 1, bytes, share: binary.share(), used, is_estimate });
        }
    }
}

/// The binaries of one list whose entries are all in `extent`. `None` if it changed while it was read.
pub(crate) fn of_list(memory: &dyn Memory, form: BinaryForm, first: u64, extent: Range<u64>) -> Option<HeldBinaries> {
    let mut tally = Tally::new(memory, form, 1);
    let is_whole = form.follow(memory, first, true, |it| extent.contains(&it), |it| tally.add(0, 0, it));
    is_whole.then(|| tally.finish()[0])
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::Snapshot;

    const FORM: BinaryForm = BinaryForm { has_bitstrings: true, max_bytes: 1 << 30 };

    /// Three references: a piece of 10 bytes of a binary of 1,000, and twice one of 600 that has a third holder.
    fn heap(last_next: u64) -> Snapshot {
        let mut memory = Snapshot::default();
        let mut write = |address, words: &[u64]| memory.write(address, object::pod::bytes_of_slice(words));
        write(0x1000, &[SUB_BITS, 0, 80, 160, 0x1028 + 2, BIN_REF, 0x2000, 0x1040]);
        write(0x1040, &[BIN_REF, 0x2100, 0x1058, 0x14, 0, 0x1070, BIN_REF, 0x2100, last_next]);
        write(0x2000, &[0, 0, 1, 1000]);
        write(0x2100, &[0, 0, 3, 600]);
        memory
    }

    #[test]
    fn a_shared_binary_counts_once_and_is_divided_among_its_references() {
        let held = HeldBinaries { references: 3, bytes: 1600, share: 1400, used: 410, is_estimate: false };
        assert_eq!(of_list(&heap(0), FORM, 0x1028, 0x1000..0x1100), Some(held));
    }

    #[test]
    fn a_list_that_has_a_cycle_or_leaves_its_holder_gives_nothing() {
        assert_eq!(of_list(&heap(0x1040), FORM, 0x1028, 0x1000..0x1100), None);
        assert_eq!(of_list(&heap(0), FORM, 0x1028, 0x1000..0x1070), None);
    }
}
