//! Gives each frame of a record its fingerprint. Within an epoch that costs no read after the first time.

use super::{Code, Examined, FRAME_WORDS, Frame, MAX_FRAMES, examine};
use crate::fingerprints::digest;
use crate::memory::window;
use crate::record::{ADDRESS_BITS, URGENT};
use crate::{Fault, Fingerprints, Memory, Step, Walk};

const FRAMES_PER_PROGRAM: usize = 146;
pub(super) const PROGRAMS: u64 = MAX_FRAMES.div_ceil(FRAMES_PER_PROGRAM) as u64;

#[inline(always)]
pub(crate) fn stamp<M: Memory>(walk: &mut Walk, code: &Code, fingerprints: &mut Fingerprints, memory: &M) -> Step {
    for _ in 0..FRAMES_PER_PROGRAM {
        if walk.ruby.stamped >= walk.record.header.ruby.frames {
            return Step::Emit;
        }
        let Some(&mut [pc, iseq, holder]) = next_words::<M>(walk) else { return Step::Emit };
        let frame = match look_up(walk, code, fingerprints, iseq, holder, memory) {
            Ok(Examined { method, fingerprint }) => Frame { pc, iseq, method, fingerprint }.pack(),
            Err(Fault) => [M::opaque(0); FRAME_WORDS],
        };
        let Some(words) = next_words::<M>(walk) else { return Step::Emit };
        *words = frame;
        walk.ruby.stamped += 1;
    }
    if walk.ruby.stamped >= walk.record.header.ruby.frames { Step::Emit } else { Step::Stamp }
}

#[inline(always)]
fn next_words<M: Memory>(walk: &mut Walk) -> Option<&mut [u64; FRAME_WORDS]> {
    let record = &mut walk.record;
    window::<M, _, FRAME_WORDS>(&mut record.words, record.header.vm_start() + FRAME_WORDS as u64 * walk.ruby.stamped)
}

#[inline(always)]
fn look_up<M: Memory>(
    walk: &mut Walk,
    code: &Code,
    fingerprints: &mut Fingerprints,
    iseq: u64,
    holder: u64,
    memory: &M,
) -> Result<Examined, Fault> {
    let place = |walk: &Walk, method| digest(iseq ^ walk.record.header.serial << ADDRESS_BITS, method);
    let stamp = |walk: &Walk, place| digest(place, walk.ruby.epoch) >> 32 | 1;
    let cached = *fingerprints.slot::<M>(place(walk, holder));
    if cached >> 32 == stamp(walk, place(walk, holder)) {
        return Ok(Examined { method: holder, fingerprint: cached as u32 });
    }

    let examined = examine(code, iseq, holder, walk.window.first_chunk_mut().ok_or(Fault)?, memory)?;
    let place = place(walk, examined.method);
    let slot = fingerprints.slot::<M>(place);
    if *slot as u32 != examined.fingerprint {
        walk.record.header.flags |= URGENT;
    }
    *slot = (stamp(walk, place) & walk.ruby.unsettled.wrapping_sub(1)) << 32 | u64::from(examined.fingerprint);
    Ok(examined)
}
