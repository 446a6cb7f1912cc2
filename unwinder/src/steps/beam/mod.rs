//! The kernel's half of an Erlang VM's sample: find the process, copy its stack, and look up the module of each
//! continuation pointer (the VM's word for a return address). User space then drops the stale pointers, which earlier
//! calls left in slots that are not yet filled, and symbolizes the rest.

mod identify;
mod in_flight;
mod label;
mod locate;
mod place;
mod scan;

pub(super) use identify::identify;
pub(super) use label::{after_stack, copy_label};
pub(super) use locate::{locate, locate_suspended};
pub(super) use place::place;
pub(super) use scan::scan;

use crate::record::Header;

/// Where the next pointer goes among a record's words.
#[inline(always)]
fn pointers_end(header: &Header) -> u64 {
    header.vm_start() + header.vm.beam().pointer_words()
}
