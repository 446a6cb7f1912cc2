//! Folds recursion out of a stack, so that a function that recurses is one bar, and not a staircase of them.
//!
//! When a frame comes again, the loop back to its last place is dropped if that loop has nothing new. So no function
//! leaves the stack, and each frame still follows one that called it:
//!
//! ```text
//! main;map;map;map;work              main;map;work
//! main;a;b;a;b;a;b;work              main;a;b;work
//! main;each;outer;each;inner         main;each;outer;each;inner     `outer` would be lost
//! ```

/// Folds one stack after another.
#[derive(Default)]
pub(super) struct Folder {
    /// The folded stack so far.
    kept: Vec<Kept>,
    /// For each frame, its last index in `kept`.
    last: Vec<Option<usize>>,
}

struct Kept {
    frame: u32,
    /// The index at which the same frame was before.
    earlier: Option<usize>,
    /// The greatest index so far of a frame that was new, or that nothing is folded across.
    newest: usize,
}

impl Folder {
    /// `stack` is root first. Nothing is folded across a frame that `is_border`.
    pub fn fold(
        &mut self,
        stack: impl Iterator<Item = u32>,
        is_border: impl Fn(u32) -> bool,
    ) -> impl Iterator<Item = u32> {
        self.truncate(0);
        for frame in stack {
            if self.kept.last().is_some_and(|last| last.frame == frame) && !is_border(frame) {
                continue;
            }
            if self.last.len() <= frame as usize {
                self.last.resize(frame as usize + 1, None);
            }
            let (earlier, newest) = (self.last[frame as usize], self.kept.last().map_or(0, |kept| kept.newest));
            match earlier {
                Some(earlier) if earlier >= newest && !is_border(frame) => self.truncate(earlier + 1),
                _ => {
                    let index = self.kept.len();
                    let newest = if earlier.is_none() || is_border(frame) { index } else { newest };
                    self.kept.push(Kept { frame, earlier, newest });
                    self.last[frame as usize] = Some(index);
                }
            }
        }
        self.kept.iter().map(|kept| kept.frame)
    }

    fn truncate(&mut self, length: usize) {
        for Kept { frame, earlier, .. } in self.kept.drain(length..).rev() {
            self.last[frame as usize] = earlier;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    fn folded(stack: &str) -> String {
        let mut folder = Folder::default();
        folder.fold(stack.chars().map(u32::from), |frame| frame == u32::from('|')).filter_map(char::from_u32).collect()
    }

    #[test]
    fn recursion_is_folded_but_not_a_function_that_is_merely_used_twice() {
        let stacks = ["mrrrrw", "mabababw", "mababaw", "mabcabcabcw", "meoei", "ab|ab|ab"];
        assert_eq!(stacks.map(folded), ["mrw", "mabw", "mabaw", "mabcw", "meoei", "ab|ab|ab"]);
    }

    proptest! {
        #[test]
        fn no_function_is_lost_and_no_call_is_made_up(stack in "[a-e]{1,300}") {
            let (before, after) = (stack.as_bytes(), folded(&stack).into_bytes());
            prop_assert_eq!(BTreeSet::from_iter(before), BTreeSet::from_iter(&after));
            prop_assert!(after.windows(2).all(|call| before.windows(2).any(|real| real == call)));
            prop_assert_eq!((before.first(), before.last()), (after.first(), after.last()));
            prop_assert!(after.len() <= 15);
        }
    }
}
