//! Memory in which an input has changed some words. They are chosen among those that a reader is known to look at.

use beamsight_process::{Memory, ReadError};
use std::cell::RefCell;
use std::collections::BTreeSet;

const MAX_EDITS: usize = 32;
/// Of a read that is longer than this, the pointers are places of their own.
const LONG_READ: usize = 1 << 16;

/// An address and a length.
pub(super) type Place = (u64, usize);

struct Edit {
    address: u64,
    /// `None` makes it unreadable.
    word: Option<u64>,
    /// How many reads still see what was there, as when the VM runs meanwhile.
    delay: u8,
}

thread_local! {
    static EDITS: RefCell<Vec<Edit>> = RefCell::default();
    static READS: RefCell<Option<BTreeSet<Place>>> = RefCell::default();
}

/// Memory with the edits that are in force.
pub(super) struct Edited<S>(pub S);

impl<S: Memory> Memory for Edited<S> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        self.0.read(address, into)?;
        let read = address..address + into.len() as u64;
        READS.with_borrow_mut(|reads| reads.as_mut().map(|reads| reads.insert((address, into.len()))));
        EDITS.with_borrow_mut(|edits| {
            for edit in edits.iter_mut().filter(|edit| edit.address < read.end && read.start < edit.address + 8) {
                if edit.delay > 0 {
                    edit.delay -= 1;
                    continue;
                }
                let bytes = (edit.address..)
                    .zip(edit.word.ok_or(ReadError::NotCopied)?.to_le_bytes())
                    .filter(|(at, _)| read.contains(at));
                bytes.for_each(|(at, byte)| into[(at - address) as usize] = byte);
            }
            Ok(())
        })
    }
}

/// What `work` reads of `memory`.
pub(super) fn places(memory: &dyn Memory, work: impl FnOnce()) -> Vec<Place> {
    READS.set(Some(BTreeSet::new()));
    work();
    let mut reads = READS.take().unwrap_or_default();
    reads.retain(|&(_, length)| length > 0);
    let is_followed = |word: u64| reads.range((word, 0)..(word.saturating_add(64), 0)).next().is_some();
    let long = reads.iter().filter(|&&(_, length)| length > LONG_READ);
    let words = long.flat_map(|&(at, length)| (at..).step_by(8).zip(memory.words(at, length / 8).unwrap_or_default()));
    words.filter(|&(_, word)| is_followed(word)).map(|(at, _)| (at, 64)).chain(reads.iter().copied()).collect()
}

/// Runs `work` with an edit for each 16 bytes of `input`: a place, an offset in it, a way, a delay and a value.
pub(super) fn with<T>(input: &[u8], places: &[Place], memory: &dyn Memory, work: impl FnOnce() -> T) -> T {
    let place = |number: u64| places.get((number as u32 as usize).checked_rem(places.len())?).copied();
    let edit = |pair: &[[u8; 8]; 2]| {
        let ([choice, value], [.., way, delay]) = (pair.map(u64::from_le_bytes), pair[0]);
        let (start, length) = place(choice)?;
        let address = (start + ((choice >> 32 & 0xffff) * 8) % length as u64) & !7;
        let (old, shift) = (memory.word(address, 0)?, (value >> 8) % 64);
        let word = match way % 9 {
            0 => Some(value),
            1 => Some(old.wrapping_add_signed((value as i8).into())),
            2 => Some(old ^ 1 << shift),
            3 => Some(old ^ (value & 0xff) << (shift & !7)),
            4 => Some(place(value)?.0 + (value >> 32) % 8),
            5 => memory.word(place(value)?.0, 0),
            6 => Some(address.wrapping_add_signed((value as i8).into())),
            7 => Some((u64::MAX >> shift).wrapping_add_signed((value as i8 / 8).into())),
            _ => None,
        };
        Some(Edit { address, word, delay: delay.saturating_sub(224) % 4 })
    };
    EDITS.set(input.as_chunks().0.as_chunks().0.iter().take(MAX_EDITS).filter_map(edit).collect());
    let result = work();
    EDITS.take();
    result
}
