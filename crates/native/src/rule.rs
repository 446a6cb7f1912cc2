//! Builds the unwinder's compact [`Rule`] from a description of a frame.
//!
//! A rule says how to find the canonical frame address (CFA), which is the stack pointer before the call, and where
//! the caller's registers are saved relative to it.

use beamsight_unwinder::native::{Base, LOST, MAX_SPAN_WORDS, Rule, UNCHANGED};
use beamsight_unwinder::registers::TRACKED;

const WORD_BYTES: i64 = 8;

/// Where a frame keeps its caller's value of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Still in the register.
    Unchanged,
    /// On the stack, at this many bytes from the CFA.
    At(i64),
    /// Nowhere, or in a place that a rule cannot express.
    Lost,
}

/// `base`, `offset` and `addend` give the CFA, as [`Base`] explains. `places` has one entry for each tracked register.
///
/// The unwinder fetches all saved registers with one read, so the result is `None` if they are unaligned or more than
/// [`MAX_SPAN_WORDS`] apart. It is also `None` if a number is too large for its field.
pub(crate) fn compose(base: Base, offset: i64, addend: u8, places: [Place; TRACKED]) -> Option<Rule> {
    let mut rule = Rule { offset: offset.try_into().ok()?, addend, ..Rule::end(base) };
    let offsets = places.iter().filter_map(|place| if let Place::At(offset) = *place { Some(offset) } else { None });
    let lowest = offsets.min().unwrap_or(0);
    rule.span_start = (lowest / WORD_BYTES).try_into().ok()?;
    for (place, saved) in places.into_iter().zip(&mut rule.saved) {
        *saved = match place {
            Place::Unchanged => UNCHANGED,
            Place::Lost => LOST,
            Place::At(offset) => {
                let word = u8::try_from(offset.checked_sub(lowest)? / WORD_BYTES).ok()?;
                if word >= MAX_SPAN_WORDS || offset % WORD_BYTES != 0 {
                    return None;
                }
                rule.span_words = rule.span_words.max(word + 1);
                word
            }
        };
    }
    Some(rule)
}
