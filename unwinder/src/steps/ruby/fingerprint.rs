//! [`Step::Fingerprint`]: gives each frame of a record its fingerprint. Fingerprints are cached, so within one epoch the same
//! code costs reads of the target only the first time.

use crate::fingerprints::digest;
use crate::memory::array_at;
use crate::record::{Header, URGENT};
use crate::ruby::cursors::Epochs;
use crate::ruby::{Code, Examined, FRAME_WORDS, Frame, MAX_FRAMES, examine};
use crate::{Fault, Fingerprints, Memory, Step, Walk};

/// Each frame costs the verifier of Linux 7.2 thousands of the million instructions that it will simulate.
const FRAMES_PER_PROGRAM: usize = 98;
/// The most programs that this step takes.
pub(super) const PROGRAMS: u64 = MAX_FRAMES.div_ceil(FRAMES_PER_PROGRAM) as u64;

impl Epochs {
    /// Computes the sample's epochs from the counts of all and of major collections. Without the first count, each
    /// sample has an epoch of its own. Without the second, old objects are treated as young.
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
        let epoch_of = |span: u64, kind: u64| digest(span << 2 | kind, process) >> 32;
        let sample = epoch_of(header.time_ns, 3);
        let young = match count {
            Some(count) => epoch_of(count, is_marking.into()),
            None => sample,
        };
        let old = match majors {
            Some(majors) => epoch_of(majors, 2),
            None => young,
        };
        self.valid = [young, old];
        // During a collection objects may be moving, so a fingerprint that is computed now is valid for no other
        // sample.
        let this_sample_only = M::opaque(sample);
        self.given = if is_collecting {
            [this_sample_only; 2]
        } else if is_marking {
            [young; 2]
        } else {
            [young, old]
        };
    }
}

/// Rewrites one program's share of the frames, from `[pc, iseq, holder]` to a packed [`Frame`]. A frame whose code
/// cannot be read becomes zeros.
#[inline(always)]
pub(crate) fn fingerprint_frames<M: Memory>(
    walk: &mut Walk,
    code: &Code,
    fingerprints: &mut Fingerprints,
    memory: &M,
) -> Step {
    for _ in 0..FRAMES_PER_PROGRAM {
        if walk.cursors.ruby.fingerprinted >= walk.record.header.vm.ruby().frames {
            return Step::Emit;
        }
        let Some(&mut [pc, iseq, holder]) = next_words::<M>(walk) else { return Step::Emit };
        let frame = match look_up(walk, code, fingerprints, iseq, holder, memory) {
            Ok(Examined { method, fingerprint, .. }) => Frame { pc, iseq, method, fingerprint }.pack(),
            Err(Fault) => [M::opaque(0); FRAME_WORDS],
        };
        let Some(words) = next_words::<M>(walk) else { return Step::Emit };
        *words = frame;
        walk.cursors.ruby.fingerprinted += 1;
    }
    if walk.cursors.ruby.fingerprinted >= walk.record.header.vm.ruby().frames { Step::Emit } else { Step::Fingerprint }
}

/// The words in the record of the first frame that has no fingerprint yet.
#[inline(always)]
fn next_words<M: Memory>(walk: &mut Walk) -> Option<&mut [u64; FRAME_WORDS]> {
    let record = &mut walk.record;
    array_at::<M, _, FRAME_WORDS>(
        &mut record.words,
        record.header.vm_start() + FRAME_WORDS as u64 * walk.cursors.ruby.fingerprinted,
    )
}

/// Takes a frame's fingerprint from the cache, or computes and caches it. Code that has not been seen before makes the
/// record [`URGENT`].
#[inline(always)]
fn look_up<M: Memory>(
    walk: &mut Walk,
    code: &Code,
    fingerprints: &mut Fingerprints,
    iseq: u64,
    holder: u64,
    memory: &M,
) -> Result<Examined, Fault> {
    let cache_key = digest(iseq, holder);
    let cached = *fingerprints.slot::<M>(cache_key);
    // The slot's tag is the epoch XOR the low half of the key, so this is a valid epoch only if the key matches too.
    let epoch = cached >> 32 ^ u64::from(cache_key as u32);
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
    let cache_key = digest(iseq, examined.method);
    let epoch = walk.cursors.ruby.epochs.given[M::opaque(examined.is_old.into()) as usize % 2];
    *fingerprints.slot::<M>(cache_key) = (epoch ^ u64::from(cache_key as u32)) << 32 | u64::from(examined.fingerprint);
    let key = Frame { pc: 0, iseq, method: examined.method, fingerprint: examined.fingerprint }.key();
    let process = walk.record.header.serial << 32 ^ walk.cursors.ruby.epochs.fork;
    if fingerprints.is_new::<M>(digest(key.iseq | key.method, process ^ u64::from(key.fingerprint))) {
        walk.record.header.flags |= URGENT;
    }
    Ok(examined)
}
