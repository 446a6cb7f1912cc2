//! Where control can go from each instruction of one function or fragment. Instructions are referred to by their index.

use super::{Flow, Instruction, Unit, calls};
use beamsight_process::ReadBudget;

/// A longer jump table is not followed. Those of `select_val` hold a few thousand labels at most.
const MAX_TABLE_ENTRIES: u64 = 1 << 16;

pub(super) struct Edges {
    /// The unit's entry.
    start: u64,
    /// Where each instruction is, in bytes from `start`.
    offsets: Vec<u32>,
    /// The instructions of this unit to which the first instruction jumps, then those of the second, and so on.
    targets: Vec<u32>,
    /// Where each instruction's part of `targets` begins, and then where the last one's ends.
    first_targets: Vec<u32>,
    is_label: Vec<bool>,
    falls_through: Vec<bool>,
}

impl Edges {
    /// Each entry of a jump table costs one of `steps`.
    pub fn new(unit: &Unit, instructions: &[Instruction], steps: &ReadBudget) -> Self {
        let start = unit.span.start;
        let falls_through = |instruction: &Instruction| {
            matches!(instruction.flow, Flow::Next | Flow::Padding | Flow::Branch(_) | Flow::Call(_))
        };
        let mut edges = Self {
            start,
            offsets: instructions.iter().map(|instruction| (instruction.address - start) as u32).collect(),
            targets: Vec::new(),
            first_targets: Vec::with_capacity(instructions.len() + 1),
            is_label: vec![false; instructions.len()],
            falls_through: instructions.iter().map(falls_through).collect(),
        };
        for instruction in instructions {
            edges.first_targets.push(edges.targets.len() as u32);
            match instruction.flow {
                Flow::Jump(Some(target)) | Flow::Branch(target) => edges.add_target(unit, target),
                Flow::Table { address, count } if count <= MAX_TABLE_ENTRIES && steps.spend(count).is_some() => {
                    for target in unit.code.words(address, count as usize).unwrap_or_default() {
                        edges.add_target(unit, target);
                    }
                }
                _ => {}
            }
        }
        edges.first_targets.push(edges.targets.len() as u32);
        for (call, _) in calls(instructions).filter(|&(call, argument)| never_returns(unit, call, argument)) {
            if let Some(index) = edges.index(call.address) {
                edges.falls_through[index] = false;
            }
        }
        edges
    }

    fn add_target(&mut self, unit: &Unit, address: u64) {
        if let Some(index) = self.index(unit.follow(address)) {
            self.targets.push(index as u32);
            self.is_label[index] = true;
        }
    }

    /// The instruction that starts at `address`.
    pub fn index(&self, address: u64) -> Option<usize> {
        self.offsets.binary_search(&u32::try_from(address.checked_sub(self.start)?).ok()?).ok()
    }

    /// The instructions to which the one at `index` jumps. The look costs one of `steps`, and so does each target. There
    /// are none once those are spent.
    pub fn targets(&self, index: usize, steps: &ReadBudget) -> impl Iterator<Item = usize> + use<'_> {
        let all = &self.targets[self.first_targets[index] as usize..self.first_targets[index + 1] as usize];
        steps.spend(1 + all.len() as u64).map_or(&[][..], |()| all).iter().map(|&target| target as usize)
    }

    /// Whether some jump leads to the instruction at `index`.
    pub fn is_label(&self, index: usize) -> bool {
        self.is_label.get(index) == Some(&true)
    }

    /// Whether the next instruction in memory can run after the one at `index`.
    pub fn falls_through(&self, index: usize) -> bool {
        self.falls_through[index]
    }
}

/// Whether `call`, with this fourth argument, leads to a fragment or a BIF from which control never comes back.
fn never_returns(unit: &Unit, call: &Instruction, argument: Option<u64>) -> bool {
    let Flow::Call(Some(target)) = call.flow else { return false };
    let target = unit.follow(target);
    (unit.fragment_returns)(target) == Some(false) || argument.is_some_and(|argument| (unit.raises)(target, argument))
}
