//! Gives each frame of a record its fingerprint. Within an epoch that costs no read after the first time.

use crate::fingerprints::digest;
use crate::memory::window;
use crate::record::{Header, URGENT};
use crate::ruby::cursors::Epochs;
use crate::ruby::{Code, Examined, FRAME_WORDS, Frame, MAX_FRAMES, examine};
use crate::{Fault, Fingerprints, Memory, Step, Walk};

/// Each costs the verifier of Linux 7.2 thousands of instructions, of a million.
const FRAMES_PER_PROGRAM: usize = 98;
pub(super) const PROGRAMS: u64 = MAX_FRAMES.div_ceil(FRAMES_PER_PROGRAM) as u64;

impl Epochs {
    /// Without a count, each sample is an epoch of its own.
    #[inline(always)]
    pub fn set<M: Memory>(
        &mut self,
        header: &Header,
        count: Option<u64>,
        majors: Option<u64>,
        is_marking: bool,
        is_collecting: bool,
    ) {
        self.fork = header.fork.id();
        let process = header.serial ^ self.fork;
        let own = |span: u64, kind: u64| digest(span << 2 | kind, process) >> 32;
        let sample = own(header.time_ns, 3);
        let young = match count {
            Some(count) => own(count, is_marking.into()),
            None => sample,
        };
        let old = match majors {
            Some(majors) => own(majors, 2),
            None => young,
        };
        self.valid = [young, old];
        // What is seen while objects may be moving holds for no other sample.
        let never = M::opaque(sample);
        self.given = if is_collecting {
            [never; 2]
        } else if is_marking {
            [young; 2]
        } else {
            [young, old]
        };
    }
}

#[inline(always)]
pub(crate) fn stamp<M: Memory>(walk: &mut Walk, code: &Code, fingerprints: &mut Fingerprints, memory: &M) -> Step {
    for _ in 0..FRAMES_PER_PROGRAM {
        if walk.cursors.ruby.stamped >= walk.record.header.vm.ruby().frames {
            return Step::Emit;
        }
        let Some(&mut [pc, iseq, holder]) = next_words::<M>(walk) else { return Step::Emit };
        let frame = match look_up(walk, code, fingerprints, iseq, holder, memory) {
            Ok(Examined { method, fingerprint, .. }) => Frame { pc, iseq, method, fingerprint }.pack(),
            Err(Fault) => [M::opaque(0); FRAME_WORDS],
        };
        let Some(words) = next_words::<M>(walk) else { return Step::Emit };
        *words = frame;
        walk.cursors.ruby.stamped += 1;
    }
    if walk.cursors.ruby.stamped >= walk.record.header.vm.ruby().frames { Step::Emit } else { Step::Stamp }
}

#[inline(always)]
fn next_words<M: Memory>(walk: &mut Walk) -> Option<&mut [u64; FRAME_WORDS]> {
    let record = &mut walk.record;
    window::<M, _, FRAME_WORDS>(
        &mut record.words,
        record.header.vm_start() + FRAME_WORDS as u64 * walk.cursors.ruby.stamped,
    )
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
    let place = digest(iseq, holder);
    let cached = *fingerprints.slot::<M>(place);
    let epoch = cached >> 32 ^ u64::from(place as u32);
    if epoch == walk.cursors.ruby.epochs.valid[1] || epoch == walk.cursors.ruby.epochs.valid[0] {
        return Ok(Examined { method: holder, fingerprint: cached as u32, is_old: false });
    }

    let examined = examine(
        code,
        iseq,
        holder,
        walk.cursors.ruby.epochs.fork,
        walk.window.first_chunk_mut().ok_or(Fault)?,
        memory,
    )?;
    let place = digest(iseq, examined.method);
    let epoch = walk.cursors.ruby.epochs.given[M::opaque(examined.is_old.into()) as usize % 2];
    *fingerprints.slot::<M>(place) = (epoch ^ u64::from(place as u32)) << 32 | u64::from(examined.fingerprint);
    let key = Frame { pc: 0, iseq, method: examined.method, fingerprint: examined.fingerprint }.key();
    let process = walk.record.header.serial << 32 ^ walk.cursors.ruby.epochs.fork;
    if fingerprints.is_new::<M>(digest(key.iseq | key.method, process ^ u64::from(key.fingerprint))) {
        walk.record.header.flags |= URGENT;
    }
    Ok(examined)
}
