//! Encodes a profile so that the profile stores Parca and Pyroscope, with their default settings, keep all of it.
//!
//! Parca drops the labels of samples, so the VM and the process are frames as well. Pyroscope refuses a profile that is
//! too large, and cuts the leaf off a stack that is too deep.

use beamsight_profile::formats::{compressed, pprof};
use beamsight_profile::{FrameId, Kind, Origin, Profile, Sample, TRUNCATED, View};
use std::hash::BuildHasher;
use std::io;

/// The largest profile that a store takes whole.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// Distinct pairs of a stack and a label set.
    pub samples: usize,
    /// The size of the pprof message before compression.
    pub bytes: usize,
    /// Frames in one stack.
    pub depth: usize,
}

/// The defaults in Pyroscope's `pkg/validation/limits.go`. Pyroscope allows a profile 4 MiB, but its rate limiter has a
/// burst of 2 MiB, so a larger profile never passes. The limiter also counts the scraper's labels, hence the margin.
pub(super) const PYROSCOPE: Limits = Limits { samples: 16_000, bytes: 2_000_000, depth: 1000 };

/// When a stack is too deep, a tenth of the frames that are kept come from its root, and the rest from its leaf.
const ROOT_SHARE_DIVISOR: usize = 10;

/// Which frames to put at the root of each stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct RootFrames {
    pub vm: bool,
    pub process: bool,
}

pub(super) struct Encoded {
    /// Compressed with gzip.
    pub body: Vec<u8>,
    /// Its size before that.
    pub plain_bytes: usize,
    /// Whether the profile had to be resampled to fit.
    pub is_resampled: bool,
}

/// Writes a profile in one format, without compression.
pub(super) type Encoder<'a> = &'a dyn Fn(&Profile) -> io::Result<Vec<u8>>;

pub(super) fn as_pprof(profile: &Profile) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pprof::write(profile, View::default(), &mut bytes).map(|()| bytes)
}

/// Encodes `profile` within `limits`. `served` has the origin to serve for each of the profile's origins, by index.
///
/// A profile that is too large is resampled ever more coarsely. If that is not enough, its stacks are shortened too.
pub(super) fn encode(
    profile: &Profile,
    served: &[Origin],
    roots: RootFrames,
    limits: Limits,
    encoder: Encoder,
) -> io::Result<Encoded> {
    let mut depth = limits.depth;
    let mut whole = rewrite(profile, served, roots, depth);
    let mut min_count = 1;
    loop {
        let smaller = (min_count > 1).then(|| resample(&whole, min_count));
        if let Some(bytes) = write_within(smaller.as_ref().unwrap_or(&whole), limits, encoder)? {
            let mut body = Vec::new();
            compressed(&mut body, |out| out.write_all(&bytes))?;
            return Ok(Encoded { body, plain_bytes: bytes.len(), is_resampled: smaller.is_some() });
        }
        if min_count <= profile.samples {
            min_count *= 2;
        } else if depth > ROOT_SHARE_DIVISOR {
            // Only one stack is left for each label set, so the names of their frames must be what takes the room.
            depth /= 2;
            whole = rewrite(profile, served, roots, depth);
        } else {
            return Err(io::Error::other("its names alone are more than a store takes"));
        }
    }
}

/// The profile without compression, or `None` if that is over the limits.
fn write_within(profile: &Profile, limits: Limits, encoder: Encoder) -> io::Result<Option<Vec<u8>>> {
    let sums = profile.sums();
    // Each frame takes at least a byte, so a profile that is far too large need not be written to tell.
    let frames: usize = sums.iter().map(|sum| profile.stacks[sum.place.stack as usize].len()).sum();
    if sums.len() > limits.samples || frames > limits.bytes {
        return Ok(None);
    }
    Ok(Some(encoder(profile)?).filter(|bytes| bytes.len() <= limits.bytes))
}

/// An empty profile of the same interval, with the same frames, and with the given origins.
///
/// The origins are entered directly. When [`Profile::place`] enters the first origin that has a node's name, it gives
/// that name to earlier origins that are otherwise of the same VM. Without their pids, two VMs could be merged so.
fn empty_like<'a>(profile: &Profile, origins: impl IntoIterator<Item = &'a Origin>) -> Profile {
    let mut empty = Profile::new(profile.heading.clone(), false);
    empty.duration = profile.duration;
    empty.frames = profile.frames.clone();
    empty.origins = origins.into_iter().cloned().collect();
    empty
}

/// Gives each sample its served origin and its root frames, and keeps both ends of a stack that is deeper than `depth`.
fn rewrite(profile: &Profile, served: &[Origin], roots: RootFrames, depth: usize) -> Profile {
    let mut result = empty_like(profile, served);
    let gap = result.frames.named(Kind::Marker, TRUNCATED);
    let root_frames = |origin: &Origin| {
        let vm = if roots.vm { vm_name(origin) } else { None };
        let process = origin.process.as_ref().filter(|_| roots.process).map(|process| process.title());
        Vec::from_iter(vm.as_deref().into_iter().chain(process).map(|name| result.frames.named(Kind::Group, name)))
    };
    let root_frames = Vec::from_iter(served.iter().map(root_frames));
    for sum in profile.sums() {
        let index = sum.place.origin as usize;
        let mut stack = [&root_frames[index][..], &profile.stacks[sum.place.stack as usize]].concat();
        if stack.len() > depth {
            let at_root = (depth / ROOT_SHARE_DIVISOR).max(root_frames[index].len());
            let at_leaf = depth - at_root - 1;
            stack.splice(at_root..stack.len() - at_leaf, [gap]);
        }
        let (place, _) = result.place(&stack, served[index].clone());
        result.add(Sample { place, ..sum }, None);
    }
    result
}

/// The name of a VM's root frame, such as `OTP 27 (pid 7, node shop)`, with as much of that as the origin still has.
fn vm_name(origin: &Origin) -> Option<String> {
    let vm = &origin.os_process;
    let details = [
        (vm.pid != 0).then(|| format!("pid {}", vm.pid)),
        vm.node.as_ref().map(|node| format!("node {node}")),
        vm.container.as_ref().map(|container| format!("container {container}")),
    ];
    let details = Vec::from_iter(details.into_iter().flatten()).join(", ");
    let name = if details.is_empty() { vm.runtime.clone() } else { format!("{} ({details})", vm.runtime) };
    Some(name).filter(|name| !name.is_empty())
}

/// Thins out the stacks that have fewer than `min_count` samples, as a lower frequency would have.
///
/// Within a label set, the rare stacks are sorted from the root, so that neighbours share their callers. Neighbours are
/// pooled until the pool has `min_count` samples. One stack of each pool is drawn, with a chance in proportion to its
/// weight, and gets the weight of the whole pool. So each label set keeps its exact total, each bar of a flame graph is
/// off by a few times `min_count` at most, and every stack that is served was really seen.
fn resample(profile: &Profile, min_count: u64) -> Profile {
    let stack = |sum: &Sample| -> &[FrameId] { &profile.stacks[sum.place.stack as usize] };
    let (mut kept, mut rare): (Vec<_>, Vec<_>) = profile.sums().into_iter().partition(|sum| sum.count >= min_count);
    rare.sort_by_key(|sum| (sum.place.origin, stack(sum)));
    for same_labels in rare.chunk_by(|first, second| first.place.origin == second.place.origin) {
        let mut pooled = 0;
        let completes_pool = |sum: &Sample| {
            pooled += sum.count;
            let is_complete = pooled >= min_count;
            if is_complete {
                pooled = 0;
            }
            is_complete
        };
        for pool in same_labels.split_inclusive(completes_pool) {
            let count: u64 = pool.iter().map(|sum| sum.count).sum();
            let weight: u64 = pool.iter().map(|sum| sum.weight).sum();
            // A hash is as good as a random number here, and the same profile then gives the same answer.
            let drawn = foldhash::quality::FixedState::default().hash_one(pool[0].place) % weight.max(1);
            let mut passed = 0;
            let chosen = pool.iter().find(|sum| {
                passed += sum.weight;
                passed > drawn
            });
            kept.push(Sample { count, weight, ..*chosen.unwrap_or(&pool[0]) });
        }
    }
    let mut result = empty_like(profile, &profile.origins);
    for sum in kept {
        let (place, _) = result.place(stack(&sum), profile.origin(sum.place).clone());
        result.add(Sample { place, ..sum }, None);
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;

    const BOTH: RootFrames = RootFrames { vm: true, process: true };

    fn origins(profile: &Profile) -> Vec<Origin> {
        profile.origins.iter().cloned().collect()
    }

    fn add(profile: &mut Profile, names: impl IntoIterator<Item = String>, process: &str) {
        let stack = Vec::from_iter(names.into_iter().map(|name| profile.frames.named(Kind::function("erlang"), &name)));
        profile.add_named(&stack, Some(process));
    }

    #[test]
    fn a_deep_stack_keeps_its_vm_its_process_and_both_ends() {
        for (frames, gaps) in [(998, 0), (999, 1), (1300, 1)] {
            let mut profile = Profile::default();
            add(&mut profile, (1..=frames).map(|depth| format!("f{depth}")), "cart");
            let served = rewrite(&profile, &origins(&profile), BOTH, PYROSCOPE.depth);
            let names = Vec::from_iter(served.stack(served.sums()[0].place).map(|frame| &*frame.name));
            assert_eq!((&names[..3], names.len()), (&["OTP 27 (pid 7)", "cart", "f1"][..], 1000));
            assert_eq!(names[999], format!("f{frames}"));
            assert_eq!(names.iter().filter(|&&name| name == TRUNCATED).count(), gaps);
        }
    }

    #[test]
    fn resampling_keeps_totals_hot_stacks_and_the_shares_of_callers_and_leaves() {
        let mut profile = Profile::default();
        for each in 0..6000 {
            let (caller, leaf) = (if each % 3 == 0 { "left" } else { "right" }, if each % 4 == 0 { "a" } else { "z" });
            add(
                &mut profile,
                [caller.into(), format!("m{each}"), leaf.into()],
                if each % 5 == 0 { "tax" } else { "cart" },
            );
        }
        (0..50).for_each(|_| add(&mut profile, ["hot".into()], "cart"));
        let smaller = resample(&profile, 8);
        let count = |name: &str| {
            let has = |sum: &&Sample| {
                let process = smaller.origin(sum.place).process.as_ref().unwrap();
                process.title() == name || smaller.stack(sum.place).any(|frame| &*frame.name == name)
            };
            smaller.sums().iter().filter(has).map(|sum| sum.count).sum::<u64>()
        };
        assert_eq!(smaller.sums().len(), 6000 / 8 + 1);
        assert_eq!(smaller.sums().iter().map(|sum| sum.weight).sum::<u64>(), 6050 * profile.heading.period_ns);
        assert_eq!(["tax", "cart", "hot"].map(count), [1200, 4850, 50]);
        // The leaves' standard deviation is under 100.
        assert!(
            count("left").abs_diff(2000) <= 16 && count("a").abs_diff(1500) < 400,
            "{:?}",
            ["left", "a"].map(count)
        );
    }

    #[test]
    fn each_limit_is_met_and_a_small_profile_is_left_alone() {
        let mut profile = Profile::default();
        (0..200).for_each(|each| add(&mut profile, (0..100).map(|depth| format!("m{each}:f{depth}/0")), "cart"));
        let size = |limits| {
            let (encoded, mut bytes) =
                (encode(&profile, &origins(&profile), BOTH, limits, &as_pprof).unwrap(), Vec::new());
            flate2::read::GzDecoder::new(&encoded.body[..]).read_to_end(&mut bytes).unwrap();
            (bytes.len(), encoded.is_resampled)
        };
        let (whole, false) = size(PYROSCOPE) else { panic!("it was resampled") };
        assert!(matches!(size(Limits { samples: 100, ..PYROSCOPE }), (bytes, true) if bytes < whole * 6 / 10));
        // The second is less than one whole stack takes.
        for limit in [whole / 5, 2000] {
            assert!(matches!(size(Limits { bytes: limit, ..PYROSCOPE }), (bytes, true) if bytes <= limit));
        }
    }
}
