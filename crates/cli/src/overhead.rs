//! The option `--max-overhead`, which `trace` and `record --off-cpu` share.

use beamsight_engine::sampler::DEFAULT_MAX_OVERHEAD;

#[derive(clap::Args)]
pub(crate) struct Overhead {
    /// The share of a thread's time that probes or --off-cpu may take, or `none`. Beyond it, only a part of the time is traced [default: 5%]
    #[arg(long, value_name = "PERCENT", value_parser = limit)]
    max_overhead: Option<Limit>,
}

/// A share of a thread's time, from 0 to 1. `None` is no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Limit(Option<f64>);

impl Overhead {
    /// The share that was given, or else the default. `None` is no limit.
    pub fn max(&self) -> Option<f64> {
        self.max_overhead.map_or(Some(DEFAULT_MAX_OVERHEAD), |Limit(share)| share)
    }

    pub fn is_given(&self) -> bool {
        self.max_overhead.is_some()
    }
}

/// A bare number is a percentage too, unless it is below 1: `0.05` could be meant either way.
fn limit(text: &str) -> Result<Limit, String> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("none") {
        return Ok(Limit(None));
    }
    let least = if text.ends_with('%') { 0.01 } else { 1.0 };
    match text.trim_end_matches('%').trim().parse::<f64>() {
        Ok(percent) if (least..=100.0).contains(&percent) => Ok(Limit(Some(percent / 100.0))),
        _ => Err("expected a percentage from 0.01% to 100%, such as 5% or 0.5%, or `none`".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_reads_as_people_type_it() {
        let good = ["5%", "5", " 12.5 % ", "0.5%", "None"].map(|text| limit(text).unwrap().0);
        assert_eq!(good, [Some(0.05), Some(0.05), Some(0.125), Some(0.005), None]);
        assert!(["0", "0%", "0.05", "101%", "-5%", "NaN", "low", ""].iter().all(|text| limit(text).is_err()));
    }
}
