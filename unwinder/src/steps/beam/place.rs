//! [`Step::Place`]: finds the module that holds each of a record's pointers, and adds that module's fingerprint.

use crate::beam::record::{MAX_POINTERS, Pointer, SLOTS_BELOW, WAKE_WINDOW_BITS, fingerprint, flag};
use crate::beam::{Config, Ranges};
use crate::fingerprints::digest;
use crate::memory::{ADDRESS_BITS, array_at};
use crate::record::URGENT;
use crate::{Fault, Fingerprints, Memory, Span, Step, Walk};

const POINTERS_PER_PROGRAM: usize = 160;
/// The most programs that this step takes.
pub(super) const PROGRAMS: u64 = MAX_POINTERS.div_ceil(POINTERS_PER_PROGRAM) as u64;

/// Rewrites one program's share of the pointers, from the `[address, slot]` that the scan left to a packed [`Pointer`].
/// Returns [`Step::Emit`] when all are done.
#[inline(always)]
pub(crate) fn place<M: Memory>(
    walk: &mut Walk,
    vm: &Config,
    ranges: &Ranges,
    fingerprints: &mut Fingerprints,
    memory: &M,
) -> Step {
    for _ in 0..POINTERS_PER_PROGRAM {
        if walk.cursors.beam.place.next >= u64::from(walk.record.header.vm.beam().pointers) {
            return Step::Emit;
        }
        let Some(&mut [address, _]) = next_words::<M>(walk) else {
            return Step::Emit;
        };
        // Without a process the ranges were not refreshed, and only fragments matter.
        if !walk.cursors.beam.place.module.contains(address) && walk.record.header.has(flag::PROCESS) {
            find_module(walk, vm, ranges, fingerprints, address, memory);
        }
        let (module, fingerprint) = (walk.cursors.beam.place.module, walk.cursors.beam.place.fingerprint as u32);
        let Some(words) = next_words::<M>(walk) else {
            return Step::Emit;
        };
        let [address, slot] = *words;
        *words = if module.contains(address) {
            Pointer { address, slot: slot as u16, module: module.start, fingerprint }
        } else {
            let address = if address >> ADDRESS_BITS == 0 { address } else { 0 };
            Pointer { address, slot: slot as u16, module: 0, fingerprint: 0 }
        }
        .pack();
        walk.cursors.beam.place.next += 1;

        // A scan that did not know the stack's end has run past it. Drop what follows the first `normal_exit`.
        let at_root = address == vm.structures.normal_exit && slot >= u64::from(SLOTS_BELOW);
        if at_root && walk.record.header.has(flag::OPEN_ENDED) {
            walk.record.header.vm.beam_mut().pointers = walk.cursors.beam.place.next as u32;
        }
    }
    if walk.cursors.beam.place.next >= u64::from(walk.record.header.vm.beam().pointers) {
        Step::Emit
    } else {
        Step::Place
    }
}

/// The two words in the record of the pointer at the cursor.
#[inline(always)]
fn next_words<M: Memory>(walk: &mut Walk) -> Option<&mut [u64; 2]> {
    let record = &mut walk.record;
    array_at::<M, _, 2>(&mut record.words, record.header.vm_start() + 2 * walk.cursors.beam.place.next)
}

/// If a module holds `address`, puts its range and its fingerprint in the cursor.
#[inline(always)]
fn find_module<M: Memory>(
    walk: &mut Walk,
    vm: &Config,
    ranges: &Ranges,
    fingerprints: &mut Fingerprints,
    address: u64,
    memory: &M,
) {
    let Some((index, module)) = ranges.find::<M>(address) else {
        return;
    };
    walk.cursors.beam.place.module = module;
    // A cached fingerprint is valid if its tag matches: the same target, the same range and the same epoch.
    let module_key = digest(module.start ^ walk.record.header.serial << ADDRESS_BITS, module.end);
    let tag = digest(module_key, walk.record.header.vm.beam().epoch) >> 32;
    // A VM's modules use consecutive slots, since each further page that a sample touches is a cache miss.
    let cached = fingerprints.slot::<M>(digest(walk.record.header.serial, 1).wrapping_add(index << 32));
    walk.cursors.beam.place.fingerprint = *cached;
    if walk.cursors.beam.place.fingerprint >> 32 == tag {
        return;
    }
    match read_fingerprint(&walk.cursors.beam.place.module, vm, memory) {
        Ok(fingerprint) => {
            walk.cursors.beam.place.fingerprint = tag << 32 | u64::from(fingerprint);
            *cached = walk.cursors.beam.place.fingerprint;
            // Wake user space to copy the module, unless that has been done in this window of time. The epoch also moves
            // when nothing is purged, as at each update of a persistent term.
            let window = walk.record.header.time_ns >> WAKE_WINDOW_BITS;
            let woken = digest(module_key, window << 32 | u64::from(fingerprint));
            if core::mem::replace(fingerprints.slot::<M>(woken), woken) != woken {
                walk.record.header.flags |= URGENT;
            }
        }
        Err(Fault) => walk.cursors.beam.place.module.end = 0,
    }
}

#[inline(always)]
fn read_fingerprint<M: Memory>(module: &Span, vm: &Config, memory: &M) -> Result<u32, Fault> {
    let md5 = memory.read_word(memory.read_word(module.start + vm.structures.header_md5)?)?;
    Ok(fingerprint(md5, module.end - module.start))
}
