//! Places each of a record's pointers in its module, and notes which instance of the module that is.

use crate::beam::record::{MAX_POINTERS, Pointer, SLOTS_BELOW, fingerprint, flag};
use crate::beam::{Config, Ranges};
use crate::fingerprints::digest;
use crate::memory::ADDRESS_BITS;
use crate::memory::window;
use crate::record::URGENT;
use crate::{Fault, Fingerprints, Memory, Span, Step, Walk};

const POINTERS_PER_PROGRAM: usize = 160;
pub(super) const PROGRAMS: u64 = MAX_POINTERS.div_ceil(POINTERS_PER_PROGRAM) as u64;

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
            enter_module(walk, vm, ranges, fingerprints, address, memory);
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

#[inline(always)]
fn next_words<M: Memory>(walk: &mut Walk) -> Option<&mut [u64; 2]> {
    let record = &mut walk.record;
    window::<M, _, 2>(&mut record.words, record.header.vm_start() + 2 * walk.cursors.beam.place.next)
}

/// Makes the module that holds `address`, if any does, the cursor's.
#[inline(always)]
fn enter_module<M: Memory>(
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
    let place = digest(module.start ^ walk.record.header.serial << ADDRESS_BITS, module.end);
    let stamp = digest(place, walk.record.header.vm.beam().epoch) >> 32;
    // A VM's slots lie together, since each page that a sample touches is cold.
    let cached = fingerprints.slot::<M>(digest(walk.record.header.serial, 1).wrapping_add(index << 32));
    walk.cursors.beam.place.fingerprint = *cached;
    if walk.cursors.beam.place.fingerprint >> 32 == stamp {
        return;
    }
    let previous = walk.cursors.beam.place.fingerprint as u32;
    match read_fingerprint(&walk.cursors.beam.place.module, vm, memory) {
        Ok(fingerprint) => {
            walk.cursors.beam.place.fingerprint = stamp << 32 | u64::from(fingerprint);
            *cached = walk.cursors.beam.place.fingerprint;
            // The same module may have been purged and loaded again, and forgotten in between.
            if vm.structures.epoch != 0 || fingerprint != previous {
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
