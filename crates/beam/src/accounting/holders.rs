//! Reads the memory and the binaries of many processes.
//!
//! As for their stacks, a batch takes three rounds of reads: the headers, what those point to, and the headers again.

use super::BeamAccounting;
use crate::processes::header::Header;
use crate::processes::{binaries, dictionary, sizes};
use crate::structures::Mfa;
use crate::{ets, names};
use beamsight_offsets::Field;
use beamsight_process::{BudgetedMemory, CachedMemory, Gathered, Memory, Overlay, ReadBudget};
use beamsight_profile::{Process, printable};
use beamsight_runtime::accounting::{HeldBinaries, Holder, ProcessAt};
use std::ops::Range;
use std::rc::Rc;

/// A heap is copied if it has a dictionary or binaries, and is no larger than this. A larger one is read by the page.
const MAX_COPIED_HEAP_BYTES: u64 = 8 << 10;
/// Enough for a dictionary as `proc_lib` leaves it, and for a link or a monitor.
const SMALL_STRUCTURE_BYTES: u64 = 144;
/// How many ranges are copied for each process, beside its header.
const RANGES: usize = 6;
const MAX_CACHED_NAMES: usize = 8192;

impl BeamAccounting {
    /// See [`beamsight_runtime::accounting::Accounting::holders`].
    pub(super) fn read_holders(
        &mut self,
        live: &dyn Memory,
        addresses: &[u64],
        reads: &ReadBudget,
    ) -> Vec<Option<Holder>> {
        let layout = self.processes.layout.clone();
        let headers = layout.copy(live, addresses);
        let ranges = (0..addresses.len()).flat_map(|index| headers.get(index).map_or([const { 0..0 }; RANGES], ranges));
        let ranges = Vec::from_iter(ranges);
        let copies = Gathered::read(live, &ranges);

        let rest = &CachedMemory::new(live);
        let mut binaries = binaries::Count::new(live, self.form, addresses.len());
        let mut read = |index: usize| {
            let header = headers.get(index)?;
            let copy = |part: usize| {
                (ranges[RANGES * index + part].start, copies.get(RANGES * index + part).unwrap_or_default())
            };
            let copies: [_; RANGES] = std::array::from_fn(copy);
            let copied = &Overlay { copies: &copies, rest };
            let memory = &BudgetedMemory { memory: copied, reads };
            binaries.add_heaps(index, memory, header);
            binaries.scan_if_needed(index, memory, header);
            let (length, parts) = sizes::of(memory, header, |message| binaries.add_message(index, memory, message));
            let identity = (header.name(copied), dictionary::initial_call(copied, header, self.initial_call_key));
            let names = self.names_of(rest, identity);
            let holder = Holder {
                at: ProcessAt { id: header.pid(), address: header.address },
                is_anonymous: names.name.is_none() && names.initial_call.as_deref() == Some("erlang:apply/2"),
                names,
                site: header.vitals().site,
                message_queue_len: length.filter(|&length| length <= self.form.max_bytes / 32),
                memory: parts.filter(|parts| parts.total() <= self.form.max_bytes),
                surviving: header.surviving_bytes().filter(|&bytes| bytes <= self.form.max_bytes),
                filled: header.filled_bytes().filter(|&bytes| bytes <= self.form.max_bytes),
                binaries: None,
                queued_binaries: HeldBinaries::default(),
                owns_tables: ets::first_owned(copied, header) != 0,
            };
            Some((holder, identity))
        };
        let holders = Vec::from_iter((0..addresses.len()).map(&mut read));

        let binaries = binaries.finish();
        let again = layout.copy(live, addresses);
        let mut prove = |(index, holder): (usize, Option<(Holder, _)>)| {
            let (mut holder, (mut name, mut initial_call)): (_, (u64, Option<Mfa>)) = holder?;
            let before = headers.get(index)?;
            let after = again.get(index).filter(|after| after.pid() == before.pid())?;
            holder.binaries = binaries.in_heaps(index, before, after);
            holder.queued_binaries = binaries.in_queue(index);
            holder.queued_binaries.is_estimate |= holder.memory.is_none_or(|parts| parts.is_estimate);
            // What the process has freed meanwhile may be another's by now.
            if before.registration() != after.registration() || before.was_collected_by(after) {
                name = if before.registration() == after.registration() { name } else { 0 };
                initial_call
                    .take_if(|_| before.or_zero(Field::ProcessDictionary) != 0 && before.was_collected_by(after));
                holder.names = self.names_of(rest, (name, initial_call));
            }
            Some(holder)
        };
        holders.into_iter().enumerate().map(&mut prove).collect()
    }

    /// `identity` is the atom of a registered name, or 0, and an initial call.
    fn names_of(&mut self, memory: &dyn Memory, identity: (u64, Option<Mfa>)) -> Rc<Process> {
        if let Some(known) = self.names.get(&identity) {
            return known.clone();
        }
        let text = |atom| self.atoms.text(memory, atom);
        let function =
            |it: Mfa| Some(names::function(&text(it.module)?, &text(it.function)?, it.arity.into(), self.release));
        let name = self.atom(memory, identity.0).map(Into::into);
        let initial_call = identity.1.and_then(function).map(|text| printable(&text).into());
        if self.names.len() >= MAX_CACHED_NAMES {
            self.names.clear();
        }
        self.names.entry(identity).or_insert(Process { name, initial_call, ..Process::default() }.into()).clone()
    }
}

/// What to copy of a process: its two heaps, and the small structures that reading it is likely to need.
fn ranges(header: Header) -> [Range<u64>; RANGES] {
    let small = |address: u64| if address == 0 { 0..0 } else { address..address.saturating_add(SMALL_STRUCTURE_BYTES) };
    let dictionary = header.or_zero(Field::ProcessDictionary);
    let needs_heaps = dictionary != 0 || header.off_heap_lists().is_some_and(|lists| lists != [0, 0]);
    let is_copied = |heap: &Range<u64>| needs_heaps && heap.end.wrapping_sub(heap.start) <= MAX_COPIED_HEAP_BYTES;
    let [young, old] = header.used_heaps().map(|heap| if is_copied(&heap) { heap } else { 0..0 });
    let specific_data = header.specific_data().unwrap_or(0);
    [young, old, small(dictionary), small(header.link_tree()), small(header.monitor_tree()), small(specific_data)]
}
