//! Finds the loop in which a `receive` looks at one message after another.
//!
//! The JIT emits the same shape for each (jit/*/instr_msg.cpp):
//!
//! ```text
//! head:  lea  ARG1, [head]         where the process resumes, when it has waited or yielded
//!        call i_loop_rec_shared    gives the next message
//!        ...                       the clauses' tests; a match leaves the loop
//! skip:  call set_save_next        nothing matched
//!        jmp  head
//! ```
//!
//! A `receive` whose last clause matches anything has no `skip`, and so no loop.

use super::{Effect, Flow, Instruction, Paths};
use std::ops::Range;

/// The call of the fragment is within this many instructions after the head.
const LONGEST_HEAD: usize = 6;

/// One `receive` that has a clause. All ranges are addresses.
#[derive(Debug, PartialEq)]
pub(crate) struct Receive {
    /// From any padding before the head to the return address of its call.
    pub head: Range<u64>,
    /// The blocks that run only when a message is passed over.
    skips: Vec<Range<u64>>,
    /// The code from which a skip can still be reached, with the skips.
    body: Vec<Range<u64>>,
}

impl Receive {
    /// `is_fetch` says whether a call's target is the fragment that gives the next message.
    pub(super) fn all(instructions: &[Instruction], paths: &Paths, is_fetch: impl Fn(u64) -> bool) -> Vec<Self> {
        let receive = |(index, call): (usize, &Instruction)| {
            let Flow::Call(Some(target)) = call.flow else { return None };
            let takes_own_address = |&at: &usize| instructions[at].effect == Effect::Label(instructions[at].address);
            let first =
                (index.saturating_sub(LONGEST_HEAD)..index).rfind(takes_own_address).filter(|_| is_fetch(target))?;
            let padded = (0..first).rev().take_while(|&at| instructions[at].flow == Flow::Padding).last();
            let head = instructions[padded.unwrap_or(first)].address..call.end();

            let jumps_back = |jump: &&Instruction| matches!(jump.flow, Flow::Jump(Some(to)) if head.contains(&to));
            let back = Vec::from_iter(instructions[index..].iter().filter(jumps_back));
            let skips = back.iter().map(|jump| paths.last_label(jump.address).max(head.end)..jump.end()).collect();
            let body = paths.leading_to(back.iter().map(|jump| jump.end() - 1), head.end);
            Some(Self { head, skips, body })
        };
        instructions.iter().enumerate().filter_map(receive).collect()
    }

    /// Whether the instruction at `address` is run for each message that is passed over.
    pub fn is_in_loop(&self, address: u64) -> bool {
        !self.skips.is_empty() && self.body.iter().chain([&self.head]).any(|range| range.contains(&address))
    }

    /// Whether it is run for no other message.
    pub fn is_skipping(&self, address: u64) -> bool {
        self.skips.iter().any(|range| range.contains(&address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::paths::Jump;

    #[test]
    fn a_matched_clause_is_outside_the_loop_although_it_lies_in_between() {
        const FETCH: u64 = 9000;
        let flows = [
            Flow::Next,
            Flow::Padding,
            Flow::Next, // 120: the head
            Flow::Call(Some(FETCH)),
            Flow::Branch(170), // 140: the first clause's test
            Flow::Next,
            Flow::Jump(Some(100)),
            Flow::Branch(190), // 170: the second clause's test
            Flow::Return,
            Flow::Call(None), // 190: the skip
            Flow::Jump(Some(110)),
            Flow::Next,
        ];
        let instruction = |(index, flow)| {
            let address = 100 + 10 * index as u64;
            let effect = if address == 120 { Effect::Label(120) } else { Effect::None };
            Instruction { address, length: 10, flow, effect }
        };
        let instructions = Vec::from_iter(flows.into_iter().enumerate().map(instruction));
        let jumps = [(20, 20), (40, 70), (60, 0), (70, 90), (100, 10)].map(|(from, to)| Jump { from, to });
        let paths = Paths::new(100, jumps.into(), vec![70, 90, 110]);
        let [receive] = &Receive::all(&instructions, &paths, |target| target == FETCH)[..] else { panic!() };
        let those =
            |test: fn(&Receive, u64) -> bool| Vec::from_iter((100..220).step_by(10).filter(|&at| test(receive, at)));
        assert_eq!(those(Receive::is_in_loop), [110, 120, 130, 140, 170, 190, 200]);
        assert_eq!(those(Receive::is_skipping), [190, 200]);
    }
}
