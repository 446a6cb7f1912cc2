//! What has changed between two recordings, by rate, beyond what chance explains.
//!
//! A rate has two kinds of error. Samples are a random draw, which gives the variance of a Poisson sum. And the load
//! itself wavers, which shows as variance between slices of one recording. Ten slices give only a
//! rough estimate, so what they add is judged by Student's distribution. Lost samples may have been of any function.
//!
//! More load or a slower machine changes all functions alike. So a function must also have changed by more than the rest.

use super::{BUSY_WAIT, Profile};
use foldhash::HashMap;
use std::sync::Arc;

const SLICES: usize = 10;
/// The chance that two recordings of the same thing show any change, however many functions they have.
const FALSE_ALARM: f64 = 0.01;
/// A smaller change is not shown however certain it is, since machines drift by that much: as a share of the function's
/// own rate, and of the whole.
const LEAST_OF_ITSELF: f64 = 0.03;
const LEAST_OF_WHOLE: f64 = 0.005;
/// A smaller share of the whole is too little to compare a function with.
const LEAST_REST: f64 = 0.05;

/// A weight for each second, in both recordings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub old: f64,
    pub new: f64,
    /// The smallest change that is not put down to chance.
    pub margin: f64,
}

impl Rates {
    pub fn change(self) -> f64 {
        self.new - self.old
    }

    pub fn has_changed(self) -> bool {
        self.change().abs() > self.margin
    }

    /// Widens the margin by what a change of everything by this factor would explain.
    fn beyond(self, factor: f64) -> Self {
        Self { margin: self.margin + ((factor - 1.0) * self.old * self.change().signum()).max(0.0), ..self }
    }

    /// The factor by which the rest of the `whole` has changed. `None` if there is next to no rest.
    fn factor_of_rest(self, whole: Self) -> Option<f64> {
        let (old, new) = (whole.old - self.old, whole.new - self.new);
        (old > LEAST_REST * whole.old).then(|| new / old)
    }
}

/// A function or a marker whose own rate or total rate has changed.
#[derive(Debug)]
pub struct Change {
    pub name: Arc<str>,
    /// With the C code and the collections that it caused.
    pub own: Rates,
    /// With all that it called.
    pub total: Rates,
}

impl Change {
    /// Its own change if that is certain, since that is where the cause lies.
    pub fn leading(&self) -> Rates {
        if self.own.has_changed() { self.own } else { self.total }
    }
}

pub struct Difference {
    pub whole: Rates,
    /// What rose comes before what fell. Within each, functions that changed by themselves come first, largest first.
    pub changes: Vec<Change>,
}

/// The weight of some samples of one recording.
#[derive(Clone, Default)]
struct Sum {
    slices: [f64; SLICES],
    /// The variance that sampling gives it.
    squares: f64,
}

struct Rate {
    value: f64,
    /// The two parts of its variance.
    of_counting: f64,
    of_load: f64,
    /// What it would be higher by with its share of the lost samples.
    lost: f64,
}

impl Sum {
    fn add(&mut self, slice: usize, weight: f64, count: u64) {
        self.slices[slice] += weight;
        self.squares += weight * weight / count.max(1) as f64;
    }

    fn rate(&self, profile: &Profile) -> Rate {
        let (sum, slices) = (self.slices.iter().sum::<f64>(), SLICES as f64);
        let spread = self.slices.iter().map(|slice| (slice - sum / slices).powi(2)).sum::<f64>();
        // The gaps in a trace would pass for a wavering load.
        let between_slices = if profile.coverage.is_none() { spread * slices / (slices - 1.0) } else { 0.0 };
        let seconds = profile.covered_seconds().max(1e-9);
        Rate {
            value: sum / seconds,
            of_counting: self.squares / (seconds * seconds),
            of_load: (between_slices - self.squares).max(0.0) / (seconds * seconds),
            lost: sum / seconds * profile.lost as f64 / profile.samples.max(1) as f64,
        }
    }
}

/// Adds `profile` to one `side` of each name's own and total sums, and returns the sum of all.
fn add(profile: &Profile, side: usize, sums: &mut HashMap<Arc<str>, [[Sum; 2]; 2]>) -> Sum {
    let mut by_stack = HashMap::<u32, Sum>::default();
    for sample in profile.in_order() {
        let slice = sample.time_ns as f64 / profile.duration.as_nanos().max(1) as f64 * SLICES as f64;
        let sum = by_stack.entry(sample.place.stack).or_default();
        sum.add((slice as usize).min(SLICES - 1), sample.weight as f64, sample.count);
    }
    let mut whole = Sum::default();
    for (stack, sum) in by_stack {
        let merge_into = |into: &mut Sum| {
            into.slices.iter_mut().zip(sum.slices).for_each(|(slice, weight)| *slice += weight);
            into.squares += sum.squares;
        };
        let frames = profile.stacks[stack as usize].iter().map(|&id| profile.frames.get(id));
        let frames = Vec::from_iter(frames.filter(|frame| frame.kind.is_vm()));
        // Spinning is no work, and comes and goes with whatever else the machine does.
        if frames.first().is_some_and(|root| &*root.name == BUSY_WAIT) {
            continue;
        }
        merge_into(&mut whole);
        let owner = frames.iter().rfind(|frame| frame.kind.is_function()).or(frames.last()).map(|frame| &frame.name);
        for name in foldhash::HashSet::from_iter(frames.iter().map(|frame| &frame.name)) {
            let [own, total] = sums.entry(name.clone()).or_default();
            merge_into(&mut total[side]);
            if Some(name) == owner {
                merge_into(&mut own[side]);
            }
        }
    }
    whole
}

/// How many standard deviations a normal variable exceeds with this `chance` (Abramowitz and Stegun, 26.2.22).
fn deviations(chance: f64) -> f64 {
    let t = (-2.0 * chance.ln()).sqrt();
    t - (2.30753 + 0.27061 * t) / (1.0 + 0.99229 * t + 0.04481 * t * t)
}

/// What stands for `z` standard deviations if the variance is estimated from the slices of both recordings (26.7.5 there).
fn students_deviations(z: f64) -> f64 {
    let freedom = 2.0 * (SLICES - 1) as f64;
    z + (z.powi(3) + z) / (4.0 * freedom) + (5.0 * z.powi(5) + 16.0 * z.powi(3) + 3.0 * z) / (96.0 * freedom * freedom)
}

impl Difference {
    /// Both profiles must have the same measure, and their timelines.
    pub fn between(old: &Profile, new: &Profile) -> Self {
        let mut sums = HashMap::default();
        let wholes = [add(old, 0, &mut sums), add(new, 1, &mut sums)];
        let least = LEAST_OF_WHOLE * wholes[0].rate(old).value.max(wholes[1].rate(new).value);
        // Only what is large enough to be shown can raise a false alarm, in either direction.
        let is_tested = |[before, after]: &&[Sum; 2]| before.rate(old).value.max(after.rate(new).value) > least;
        let tests = 1 + sums.values().flatten().filter(is_tested).count();
        let deviations = deviations(FALSE_ALARM / (2 * tests) as f64);
        let rates = |[before, after]: &[Sum; 2]| {
            let (old, new) = (before.rate(old), after.rate(new));
            let of_counting = deviations * (old.of_counting + new.of_counting).sqrt();
            let of_load = students_deviations(deviations) * (old.of_load + new.of_load).sqrt();
            let error = of_counting.hypot(of_load) + old.lost.max(new.lost);
            Rates {
                old: old.value,
                new: new.value,
                margin: error.max(least).max(LEAST_OF_ITSELF * old.value.min(new.value)),
            }
        };
        let whole = rates(&wholes);
        let beyond_rest = |sums: &[Sum; 2], otherwise: f64| {
            let rates = rates(sums);
            rates.beyond(rates.factor_of_rest(whole).unwrap_or(otherwise))
        };
        // A function that calls all others has changed by itself only if one of those stands out.
        let is_uneven = sums.values().any(|[own, _]| beyond_rest(own, 1.0).has_changed());
        let factor_of_roots = if is_uneven { 1.0 } else { whole.new / whole.old };
        let change = |(name, [own, total]): (Arc<str>, [[Sum; 2]; 2])| Change {
            name,
            own: beyond_rest(&own, 1.0),
            total: beyond_rest(&total, factor_of_roots),
        };
        let mut changes = Vec::from_iter(sums.into_iter().map(change).filter(|it| it.leading().has_changed()));
        let class = |it: &Change| (it.leading().change() < 0.0, !it.own.has_changed());
        let size = |it: &Change| it.leading().change().abs();
        changes.sort_by(|one, other| {
            class(one).cmp(&class(other)).then(size(other).total_cmp(&size(one))).then(one.name.cmp(&other.name))
        });
        Self { whole, changes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Kind, Origin, Sample};
    use std::time::Duration;

    /// At each of a hundred ticks a second, `main` calls the function of each index with the chance that `load` gives.
    fn recording(seed: u64, seconds: u64, load: impl Fn(usize, u64) -> f64) -> Profile {
        let (mut profile, mut random) = (Profile::new(Default::default(), true), fastrand::Rng::with_seed(seed));
        for index in 0..20 {
            let stack =
                ["main".into(), format!("f{index}")].map(|name| profile.frames.named(Kind::function("lua"), &name));
            let (place, _) = profile.place(&stack, Origin::default());
            for tick in (0..100 * seconds).filter(|tick| random.f64() < load(index, tick / 100)) {
                profile.add(Sample { place, time_ns: tick * 10_000_000, count: 1, weight: 10_000_000 }, None);
            }
        }
        profile.duration = Duration::from_secs(seconds);
        profile
    }

    fn changed(old: &Profile, new: &Profile) -> Vec<String> {
        Difference::between(old, new).changes.iter().map(|change| change.name.to_string()).collect()
    }

    #[test]
    fn a_tenth_more_is_found_in_the_function_that_has_it_whatever_the_durations() {
        let (old, new) =
            (recording(1, 60, |_, _| 0.05), recording(2, 30, |index, _| if index == 7 { 0.15 } else { 0.05 }));
        assert_eq!(changed(&old, &new), ["f7", "main"]);
        assert!((Difference::between(&old, &new).changes[0].own.change() / 1e9 - 0.1).abs() < 0.02);
    }

    #[test]
    fn neither_chance_nor_a_load_that_wavers_is_a_change() {
        let alarms = (0..100).filter(|seed| {
            let [old, new] = [2 * seed, 2 * seed + 1].map(|seed| recording(seed, 10, |_, _| 0.05));
            !changed(&old, &new).is_empty()
        });
        assert!(alarms.count() <= 2);
        let bursts = |count| move |_, second| if second % 10 < count { 0.3 } else { 0.02 };
        assert_eq!(changed(&recording(1, 10, bursts(3)), &recording(2, 10, bursts(5))), [""; 0]);
    }

    #[test]
    fn lost_samples_are_no_change() {
        let (mut old, new) = (recording(1, 60, |_, _| 0.04), recording(2, 60, |_, _| 0.05));
        assert!(Difference::between(&old, &new).whole.has_changed());
        old.lost = old.samples / 4;
        assert!(!Difference::between(&old, &new).whole.has_changed());
    }

    #[test]
    fn a_slower_machine_changes_the_whole_and_no_function_and_hides_no_regression() {
        let slower = |factor: f64| recording(2, 60, move |index, _| 0.6 * if index == 7 { factor } else { 1.0 });
        let old = recording(1, 60, |_, _| 0.5);
        assert!(Difference::between(&old, &slower(1.0)).whole.has_changed());
        assert_eq!(changed(&old, &slower(1.0)), [""; 0]);
        assert_eq!(changed(&old, &slower(1.3)), ["f7", "main"]);
    }
}
