//! What is known about the Erlang stack at one instruction, and how each instruction changes that.

use super::{Effect, Flavour};
use beamsight_unwinder::beam::record::role;

/// No real frame has nearly this many words. The bound keeps sums of depths and slots from overflowing on garbage.
const MAX_DEPTH: i32 = 1 << 24;

/// Where the address is to which the running function will return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReturnAddress {
    /// On the Erlang stack, at the root end of the frame.
    Stack,
    /// In a register. The number is that register's [`role`] in a record.
    Register(usize),
    /// Its slot has been overwritten, and no register is known to hold it.
    Lost,
}

/// Where the Erlang stack pointer is kept during a call to C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SavedIn {
    /// In the process's field `stop`.
    Process,
    /// Only in [`Flavour::stack_register`]. `stop` is stale.
    Register,
}

/// The state of a function's frame just before an instruction runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    /// How many words the function has put on the Erlang stack since its entry.
    pub depth: i32,
    pub(crate) return_address: ReturnAddress,
    /// `Some` from the switch to the C stack until the switch back. The JIT's source calls these "entering" and
    /// "leaving the runtime".
    pub(crate) in_runtime: Option<SavedIn>,
    /// The Erlang stack pointer has been copied to its register, for a call to C that is about to be made.
    register_is_current: bool,
}

impl State {
    /// The state of ordinary Erlang code that has a frame of `depth` words. At a function's entry that is 0.
    pub(crate) fn at_depth(flavour: Flavour, depth: i32) -> Self {
        let is_in_link_register = flavour == Flavour::Aarch64 && depth == 0;
        let return_address =
            if is_in_link_register { ReturnAddress::Register(role::LINK) } else { ReturnAddress::Stack };
        Self { depth, return_address, in_runtime: None, register_is_current: false }
    }

    /// The state after an instruction that has `effect`.
    pub(super) fn after(mut self, effect: Effect, flavour: Flavour) -> Self {
        let is_on_c_stack = self.in_runtime.is_some() && flavour.uses_native_stack();
        match effect {
            Effect::LeaveRuntime => self.leave_runtime(),
            // Loading rsp from the process's `stop` also switches back.
            Effect::Field(access) if access.stack_pointer && !access.store && is_on_c_stack => self.leave_runtime(),
            // While rsp is on the C stack, pushes and pops do not touch the Erlang stack.
            _ if is_on_c_stack => {}
            Effect::Push(words) => self.depth = self.depth.saturating_add(words).clamp(-MAX_DEPTH, MAX_DEPTH),
            Effect::PushLink => {
                self.depth = self.depth.saturating_add(1).clamp(-MAX_DEPTH, MAX_DEPTH);
                self.return_address = ReturnAddress::Stack;
            }
            Effect::MoveLink(role) if self.depth == 0 => self.return_address = ReturnAddress::Register(role),
            Effect::ClearTop if self.depth == 0 && self.return_address == ReturnAddress::Stack => {
                self.return_address = ReturnAddress::Lost;
            }
            Effect::LeaveFrame => self.depth = 0,
            Effect::SaveStack => self.register_is_current = true,
            Effect::EnterRuntime => {
                self.in_runtime = Some(if self.register_is_current { SavedIn::Register } else { SavedIn::Process });
            }
            _ => {}
        }
        self
    }

    fn leave_runtime(&mut self) {
        self.in_runtime = None;
        self.register_is_current = false;
    }
}
