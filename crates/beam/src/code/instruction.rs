//! An instruction, reduced to what matters for finding frames, on either architecture.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// A no-op, which aligns what follows.
    Padding,
    /// A target is `None` when it is computed.
    Call(Option<u64>),
    Jump(Option<u64>),
    Branch(u64),
    /// A jump through a table of `count` addresses.
    Table {
        address: u64,
        count: u64,
    },
    Return,
    Trap,
}

/// A load or store of a field of the running process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub offset: u32,
    pub bytes: u8,
    pub store: bool,
    /// The register is the Erlang stack pointer.
    pub stack_pointer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    /// The Erlang stack grows by this many words.
    Push(i32),
    /// The link register is pushed on the Erlang stack.
    PushLink,
    /// The return address is copied to the register with this role in the record.
    MoveLink(usize),
    /// The top slot is overwritten.
    ClearTop,
    /// `leave`, with frame pointers.
    LeaveFrame,
    /// The Erlang stack pointer is copied to its saved register.
    SaveStack,
    /// To the C stack, and back.
    EnterRuntime,
    LeaveRuntime,
    /// A `try` or `catch` begins.
    Catch,
    /// The address of a label is taken: something will come back to it.
    Label(u64),
    /// A register is given a constant. `argument` if it is the fourth, which tells a fragment its BIF.
    Constant {
        value: u64,
        argument: bool,
    },
    Field(Access),
    /// The result of a call becomes the running process.
    SetProcess,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub address: u64,
    pub length: u8,
    pub flow: Flow,
    pub effect: Effect,
}

impl Instruction {
    pub fn end(&self) -> u64 {
        self.address + u64::from(self.length)
    }
}

/// Each call, with the constant that it passes as its fourth argument.
pub fn calls(instructions: &[Instruction]) -> impl Iterator<Item = (&Instruction, Option<u64>)> {
    let mut argument = None;
    instructions.iter().filter_map(move |instruction| {
        if let Effect::Constant { value, argument: true } = instruction.effect {
            argument = Some(value);
        }
        matches!(instruction.flow, Flow::Call(_)).then(|| (instruction, argument.take()))
    })
}
