//! The kernel's half of an Erlang VM's sample: find the process, copy its stack, and place the continuation pointers
//! in their modules. User space then drops the stale ones and names the rest.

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
