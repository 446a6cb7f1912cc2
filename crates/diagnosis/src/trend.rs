//! Tells a steady rise from the sawtooth of collections.
//!
//! The samples are divided into four periods, and the lowest value of each is its *floor*. Garbage comes and goes above the floor,
//! and a leak lifts the floor itself:
//!
//! ```text
//!   /|  /|  /|  /|                 /|  /
//!  / | / | / | / |         /|  /| / |_/
//! /  |/  |/  |/  |     /|_/ |_/ |/
//!     a sawtooth           a leak
//! ```

const PERIODS: usize = 4;
/// A trend needs this many samples.
pub const LEAST_SAMPLES: usize = 2 * PERIODS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trend {
    /// It changed too little to matter.
    Flat,
    /// It went up and down, or took a single step.
    Sawtooth,
    /// Of a heap: more and more of it survives collections, but it has not had to grow yet. Until its next full collection that
    /// may be a leak or garbage.
    Filling,
    Rising,
    Falling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Growth {
    pub trend: Trend,
    /// In a second. 0 unless it is rising or falling.
    pub rate: f64,
}

/// `samples` are times in seconds, with values. A change of less than `least_change` is none. `None` if they are too few.
pub fn judge(samples: &[(f64, i64)], least_change: i64) -> Option<Growth> {
    if samples.len() < LEAST_SAMPLES {
        return None;
    }
    let negated = Vec::from_iter(samples.iter().map(|&(time, value)| (time, -value)));
    let (lowest, highest) =
        samples.iter().fold((i64::MAX, i64::MIN), |(low, high), &(_, it)| (low.min(it), high.max(it)));
    Some(match (steady_rise(samples, least_change), steady_rise(&negated, least_change)) {
        (Some(rate), _) => Growth { trend: Trend::Rising, rate },
        (_, Some(rate)) => Growth { trend: Trend::Falling, rate: -rate },
        _ => Growth { trend: if highest - lowest < least_change { Trend::Flat } else { Trend::Sawtooth }, rate: 0.0 },
    })
}

/// What is in a heap over time: what has survived a collection, and all its terms, live or not.
#[derive(Clone, Copy)]
pub struct Contents<'a> {
    pub surviving: &'a [(f64, i64)],
    pub filled: &'a [(f64, i64)],
}

impl<'a> Contents<'a> {
    /// The samples that show a steady rise of what the heap keeps, and its rate.
    ///
    /// A large heap may be collected only once while it is watched. It then fills steadily, and that collection frees
    /// next to nothing.
    pub fn rise(self, least_change: i64) -> Option<(&'a [(f64, i64)], f64)> {
        let rate = |samples| judge(samples, least_change).filter(|it| it.trend == Trend::Rising).map(|it| it.rate);
        let is_kept = gain(self.surviving) >= least_change && 3 * deepest_fall(self.filled) < gain(self.filled);
        let of_filled = rate(self.filled).filter(|_| is_kept).map(|rate| (self.filled, rate));
        of_filled.or_else(|| Some((self.surviving, rate(self.surviving)?)))
    }
}

fn gain(samples: &[(f64, i64)]) -> i64 {
    samples.last().zip(samples.first()).map_or(0, |(last, first)| last.1 - first.1)
}

/// From any earlier value.
fn deepest_fall(samples: &[(f64, i64)]) -> i64 {
    samples.iter().fold((i64::MIN, 0), |(peak, fall), &(_, it)| (peak.max(it), fall.max(peak.max(it) - it))).1
}

/// As [`judge`], for the `sizes` of a process.
///
/// The older a leak, the rarer are the steps in which its heap grows. One is enough if what it keeps rises steadily.
pub fn judge_heap(sizes: &[(f64, i64)], contents: Contents, least_change: i64) -> Option<Growth> {
    let own = judge(sizes, least_change)?;
    let Some((_, rate)) = contents.rise(least_change).filter(|_| own.trend != Trend::Falling) else { return Some(own) };
    // A full collection may shrink a heap although all survives it.
    let has_kept_all = 10 * deepest_fall(contents.surviving) < gain(contents.surviving);
    let has_grown = gain(sizes) >= least_change && (has_kept_all || sizes.iter().all(|it| it.1 >= sizes[0].1));
    Some(match own.trend == Trend::Rising || has_grown {
        true => Growth { trend: Trend::Rising, rate },
        false => Growth { trend: Trend::Filling, rate: 0.0 },
    })
}

/// Whether a rise is coming to an end, as that of a cache does while it warms up: it has stopped, or it keeps getting slower.
pub fn is_levelling_off(samples: &[(f64, i64)]) -> bool {
    // Each value gives way to the lowest that follows it, which leaves out the garbage.
    let mut floor = samples.to_vec();
    (1..floor.len()).rev().for_each(|index| floor[index - 1].1 = floor[index - 1].1.min(floor[index].1));
    let [(start, first), .., (end, last)] = floor[..] else { return false };

    let least_step = (last - first) / (10 * floor.len() as i64);
    let steps =
        floor.array_windows().filter(|[before, after]| after.1 - before.1 > least_step).map(|[_, after]| after.0);
    let steps = Vec::from_iter([start].into_iter().chain(steps));
    let longest_pause = steps.array_windows().map(|[before, after]| after - before).fold(0.0, f64::max);
    let has_stopped = end - steps[steps.len() - 1] > (2.0 * longest_pause).max((end - start) / 10.0);

    let rate = |from: usize, to: usize| {
        let [from, to] = [from, to].map(|quarter| floor[quarter * (floor.len() - 1) / 4]);
        (to.1 - from.1) as f64 / (to.0 - from.0)
    };
    let is_smooth = longest_pause < (end - start) / 5.0;
    let is_slowing = rate(2, 4) < 0.86 * rate(0, 2) && rate(3, 4) < 0.79 * rate(0, 1);
    has_stopped || is_smooth && is_slowing && rate(0, 2) - rate(2, 4) > 3.0 * chance_difference(&floor)
}

/// The standard deviation of the difference between the rates in the two halves of `samples`, as when the bytes come with
/// requests that arrive at random. The differences between neighbouring rates show that, and hardly any slow change.
fn chance_difference(samples: &[(f64, i64)]) -> f64 {
    // Over several steps it matters less that a value is read a little after its time.
    const STRIDE: usize = 3;
    let rate = |first: usize| {
        (samples[first + STRIDE].1 - samples[first].1) as f64 / (samples[first + STRIDE].0 - samples[first].0)
    };
    let squares =
        (0..samples.len().saturating_sub(2 * STRIDE)).map(|first| (rate(first + STRIDE) - rate(first)).powi(2));
    let variance_of_stride = squares.clone().sum::<f64>() / (2 * squares.len().max(1)) as f64;
    (4.0 * variance_of_stride * STRIDE as f64 / samples.len() as f64).sqrt()
}

/// The rate at which the floor rises, if it does.
fn steady_rise(samples: &[(f64, i64)], least_change: i64) -> Option<f64> {
    let periods: [_; PERIODS] =
        std::array::from_fn(|index| &samples[index * samples.len() / PERIODS..(index + 1) * samples.len() / PERIODS]);
    let floors = periods.map(|period| period.iter().map(|&(_, value)| value).min().unwrap_or(0));
    let rise = floors[PERIODS - 1] - floors[0];
    let fall = deepest_fall(samples);
    // One large step with a little drift beside it is a single step.
    let steps = floors.array_windows().filter(|[earlier, later]| later - earlier > rise / 16).count();
    // A heap grows in steps, so it may stand still for a period. The rise must then be the clearer.
    let is_steady = match steps {
        3 => 3 * rise > 2 * fall,
        2 => rise > fall && floors.is_sorted(),
        _ => false,
    };
    // Steps fall between the floors by chance, so a line through all samples is the better measure, unless garbage blurs that.
    let of_floors = || rise as f64 / (periods[PERIODS - 1][0].0 - periods[0][0].0);
    (is_steady && rise >= least_change)
        .then(|| Some(slope(samples)).filter(|&it| rise > 2 * fall && it > 0.0).unwrap_or_else(of_floors))
}

/// By least squares.
fn slope(samples: &[(f64, i64)]) -> f64 {
    let mean_time = samples.iter().map(|&(time, _)| time).sum::<f64>() / samples.len() as f64;
    let covariance: f64 = samples.iter().map(|&(time, value)| (time - mean_time) * (value - samples[0].1) as f64).sum();
    covariance / samples.iter().map(|&(time, _)| (time - mean_time).powi(2)).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(value: impl FnMut(i64) -> i64) -> (Trend, i64) {
        let samples = Vec::from_iter((0..32).map(value).enumerate().map(|(time, value)| (time as f64, value)));
        judge(&samples, 100).map(|growth| (growth.trend, growth.rate.round() as i64)).unwrap()
    }

    #[test]
    fn a_leak_is_a_rise_even_under_a_sawtooth_or_in_steps() {
        assert_eq!(judged(|time| 50 * time), (Trend::Rising, 50));
        assert_eq!(judged(|time| 50 * time + time % 4 * 600), (Trend::Rising, 50));
        assert_eq!(judged(|time| time / 8 * 427), (Trend::Rising, 50));
        assert_eq!(judged(|time| 5000 - 50 * time), (Trend::Falling, -50));
    }

    #[test]
    fn garbage_a_single_step_and_a_small_drift_are_none() {
        for period in 2..28 {
            assert_eq!(judged(|time| time % period * 500), (Trend::Sawtooth, 0), "{period}");
        }
        assert_eq!(judged(|time| time + if time > 9 { 9000 } else { 0 }), (Trend::Sawtooth, 0));
        assert_eq!(judged(|time| 3 * time), (Trend::Flat, 0));
        assert_eq!(judge(&[(0.0, 0), (1.0, 900)], 100), None);
    }

    #[test]
    fn a_heap_that_is_collected_once_is_a_leak_if_that_frees_next_to_nothing() {
        let series = |value: &dyn Fn(i64) -> i64| Vec::from_iter((0..32).map(|time| (time as f64, value(time))));
        let step = |before, after| series(&|time| if time < 20 { before } else { after });
        let trend = |surviving: &[_], freed: i64| {
            let filled = &series(&|time| 2500 + 100 * time - if time < 20 { 0 } else { freed });
            judge_heap(&step(6700, 8200), Contents { surviving, filled }, 400).unwrap().trend
        };
        assert_eq!(trend(&step(2500, 4500), 0), Trend::Rising);
        assert_eq!([trend(&step(2500, 3000), 1500), trend(&step(2500, 2500), 0)], [Trend::Sawtooth; 2]);
    }

    #[test]
    fn a_cache_that_warms_up_levels_off_and_a_leak_does_not() {
        let levels = |value: &dyn Fn(i64) -> i64| {
            is_levelling_off(&Vec::from_iter((0..32).map(|time| (time as f64, value(time)))))
        };
        assert!(levels(&|time| 1000 * time.min(26)));
        assert!(
            [8.0, 20.0, 60.0].iter().all(|decay| levels(&|time| (1e6 * (1.0 - (-time as f64 / decay).exp())) as i64))
        );
        assert!(!levels(&|time| 1000 * time) && !levels(&|time| time * time));
        assert!(
            (2..12).all(
                |period| !levels(&|time| time / period * 1000) && !levels(&|time| 500 * time + time % period * 900)
            )
        );
    }

    #[test]
    fn a_leak_that_comes_with_random_requests_next_to_never_levels_off() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut leak = || {
            let mut bytes = 0;
            Vec::from_iter((0..32).map(|time| {
                bytes += 200_000 * (0..60).filter(|_| random.f64() < 0.1).count() as i64;
                (f64::from(time), bytes)
            }))
        };
        let mistaken = (0..1000).filter(|_| is_levelling_off(&leak())).count();
        assert!(mistaken <= 5, "{mistaken}");
    }

    #[test]
    fn noise_is_next_to_never_a_rise() {
        let mut random = fastrand::Rng::with_seed(1);
        let rises = (0..20_000).filter(|_| judged(|_| random.i64(0..10_000)).0 == Trend::Rising).count();
        assert!(rises <= 10, "{rises}");
    }
}
