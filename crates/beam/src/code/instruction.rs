//! An instruction, reduced to what matters for finding frames, on either architecture.

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// To the next instruction.
    Next,
    /// A no-op, which aligns what follows.
    Padding,
    /// The target of a call or a jump is `None` if it is computed at run time.
    Call(Option<u64>),
    Jump(Option<u64>),
    /// A conditional jump.
    Branch(u64),
    /// A jump through a table of `count` addresses.
    Table {
        address: u64,
        count: u64,
    },
    Return,
    /// Nowhere: the instruction faults, or is not a valid one.
    Trap,
}

/// A load or store of a field of the running process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    /// From the start of the VM's `Process`.
    pub offset: u32,
    /// The field's width.
    pub bytes: u8,
    pub store: bool,
    /// The register that is loaded or stored is the Erlang stack pointer.
    pub stack_pointer: bool,
}

/// What an instruction does, as far as the analysis of frames and the validation of offsets care.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    None,
    /// The Erlang stack grows by this many words, or shrinks if the number is negative.
    Push(i32),
    /// The link register is pushed on the Erlang stack.
    PushLink,
    /// The return address is copied to the register with this role in the record.
    MoveLink(usize),
    /// The top slot is overwritten. In [`super::Flavour::Separate`] that slot has held the return address.
    ClearTop,
    /// `leave`, which drops the whole frame. Only code with frame pointers has it.
    LeaveFrame,
    /// The Erlang stack pointer is copied to the register that keeps it during a call to C.
    SaveStack,
    /// The switch to the C stack, before a call to C.
    EnterRuntime,
    /// The switch back to the Erlang stack.
    LeaveRuntime,
    /// A `try` or `catch` begins.
    Catch,
    /// The address of a label is taken, so something may later jump there.
    Label(u64),
    /// A register is given a constant.
    Constant {
        value: u64,
        /// The register is that of a call's fourth argument, which tells a fragment what BIF to run.
        argument: bool,
    },
    Field(Access),
    /// The result of a call is moved to the register that holds the running process.
    SetProcess,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Instruction {
    pub address: u64,
    pub length: u8,
    pub flow: Flow,
    pub effect: Effect,
}

impl Instruction {
    /// The address of the next instruction. For a call, that is the return address.
    pub fn end(&self) -> u64 {
        self.address + u64::from(self.length)
    }
}

/// Each call among `instructions`, with its fourth argument if that is a constant.
pub(crate) fn calls(instructions: &[Instruction]) -> impl Iterator<Item = (&Instruction, Option<u64>)> {
    let mut argument = None;
    instructions.iter().filter_map(move |instruction| {
        if let Effect::Constant { value, argument: true } = instruction.effect {
            argument = Some(value);
        }
        matches!(instruction.flow, Flow::Call(_)).then(|| (instruction, argument.take()))
    })
}
