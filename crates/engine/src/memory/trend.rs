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
pub(super) const LEAST_SAMPLES: usize = 2 * PERIODS;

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
pub(super) fn judge(samples: &[(f64, i64)], least_change: i64) -> Option<Growth> {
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

/// The rate at which the floor rises, if it does.
fn steady_rise(samples: &[(f64, i64)], least_change: i64) -> Option<f64> {
    let periods: [_; PERIODS] =
        std::array::from_fn(|index| &samples[index * samples.len() / PERIODS..(index + 1) * samples.len() / PERIODS]);
    let floors = periods.map(|period| period.iter().map(|&(_, value)| value).min().unwrap_or(0));
    let rise = floors[PERIODS - 1] - floors[0];
    // The deepest fall from any earlier value.
    let fall =
        samples.iter().fold((i64::MIN, 0), |(peak, fall), &(_, it)| (peak.max(it), fall.max(peak.max(it) - it))).1;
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
    fn noise_is_next_to_never_a_rise() {
        let mut random = fastrand::Rng::with_seed(1);
        let rises = (0..20_000).filter(|_| judged(|_| random.i64(0..10_000)).0 == Trend::Rising).count();
        assert!(rises <= 10, "{rises}");
    }
}
