//! Chooses which members of a set a tick reads, when it cannot afford them all.
//!
//! Each member is chosen with the same probability, which is settled before any of them is looked at. A member that is
//! chosen stands for the tick's time divided by that probability. So sums are right on average, however the set was put
//! together, and however few are read (Horvitz and Thompson, 1952).

/// The weight of the newest tick in the average cost.
const SMOOTHING: f64 = 0.1;

/// How one set is sampled.
pub(super) struct Plan {
    /// What a member has lately cost to read.
    cost_ns: f64,
    /// A member is read in at most this share of the ticks.
    max_probability: f64,
}

/// The members that one tick reads.
pub(super) struct Draw {
    /// Ascending.
    pub indices: Vec<usize>,
    pub probability: f64,
    /// What reading that many is expected to cost.
    pub cost_ns: f64,
}

impl Plan {
    /// `cost_ns` is a first guess.
    pub fn new(cost_ns: f64, max_probability: f64) -> Self {
        Self { cost_ns, max_probability }
    }

    /// What reading this many is expected to cost.
    pub fn cost_ns(&self, members: usize) -> f64 {
        self.cost_ns * members as f64
    }

    /// Draws as many of `members` as `allowance_ns` pays for. They are evenly spaced, from a random start.
    pub fn draw(&self, members: usize, allowance_ns: f64, random: &mut fastrand::Rng) -> Draw {
        let whole_cost_ns = self.cost_ns(members);
        let probability = (allowance_ns / whole_cost_ns.max(1.0)).clamp(1e-9, self.max_probability);
        let start = random.f64();
        let indices = (0..).map(|step| ((start + f64::from(step)) / probability) as usize);
        let indices = indices.take_while(|&index| index < members).collect();
        Draw { indices, probability, cost_ns: whole_cost_ns * probability }
    }

    /// Learns from a tick that spent `spent_ns` on `members`.
    pub fn note(&mut self, members: usize, spent_ns: u64) {
        if members > 0 {
            // A reading that was held up, or that had to copy a module, says little of the next.
            let cost_ns = (spent_ns as f64 / members as f64).min(8.0 * self.cost_ns);
            self.cost_ns = (self.cost_ns + SMOOTHING * (cost_ns - self.cost_ns)).max(10.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_gets_its_true_time_on_average_whatever_the_allowance() {
        let mut random = fastrand::Rng::with_seed(1);
        for allowance_ns in [30.0, 250.0, 990.0, 5000.0] {
            let mut ticks = [0.0; 10];
            for _ in 0..100_000 {
                let draw = Plan::new(100.0, 1.0).draw(10, allowance_ns, &mut random);
                assert!(draw.indices.len() as f64 <= (allowance_ns / 100.0).ceil());
                draw.indices.iter().for_each(|&index| ticks[index] += 1.0 / draw.probability);
            }
            assert!(ticks.iter().all(|&sum| (92_000.0..108_000.0).contains(&sum)), "{allowance_ns}: {ticks:?}");
        }
    }
}
