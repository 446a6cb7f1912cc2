//! The eBPF time of single samples of OTP's compiler, beside that of a program that does next to nothing.

use super::cost::time_programs;
use super::floor::Floor;
use super::{heading, node, row};
use crate::footprint::{descriptors, field};
use crate::serving::Serving;
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::time::{Duration, Instant};

const ROUNDS: usize = 3;
/// Each frequency, and the seconds of its rounds.
const FREQUENCIES: [(u32, u64); 2] = [(99, 8), (997, 3)];
const PERCENTILES: [usize; 3] = [50, 90, 99];

pub fn run(beamsight: &Path) -> Result<()> {
    let (_timing, node) = (time_programs()?, node("", &["compiling"])?);
    heading(&["", "Median", "p90", "p99"]);
    for (frequency, seconds) in FREQUENCIES {
        let (mut floor, mut ours, mut ratios) = (Vec::new(), Vec::new(), Vec::new());
        let measure = |pid, between: &mut dyn FnMut()| runs(pid, frequency, Duration::from_secs(seconds), between);
        for _ in 0..ROUNDS {
            let mut program = Floor::start(node.pid(), frequency)?;
            let least = measure(std::process::id(), &mut || _ = program.discard())?;
            drop(program);
            let serving = Serving::start(beamsight, &format!("--pid {} --frequency {frequency}", node.pid()))?;
            let own = measure(serving.pid(), &mut || ())?;
            ratios.push(std::array::from_fn(|index| own[index] / least[index]));
            floor.push(least);
            ours.push(own);
        }
        row(&format!("The floor, {frequency} Hz"), &floor, [" µs"; _]);
        row("beamsight", &ours, [" µs"; _]);
        row::<3>("Ratio", &ratios, [""; _]);
    }
    Ok(())
}

/// The percentiles, in microseconds, of the runs of the busiest program of `pid`. The kernel keeps only their sum
/// and count, so those are read more often than the program runs. `between` is called now and then.
fn runs(pid: u32, frequency: u32, duration: Duration, between: &mut dyn FnMut()) -> Result<[f64; 3]> {
    let count = |text: &str| field(text, "run_cnt:");
    let before = descriptors(pid)?;
    std::thread::sleep(Duration::from_millis(300));
    let growth = |(path, text): &(std::path::PathBuf, String)| {
        count(&std::fs::read_to_string(path).ok()?)?.checked_sub(count(text)?)
    };
    let (path, _) = before.iter().max_by_key(|it| growth(it)).context("it has no program")?;
    let read = || {
        let text = std::fs::read_to_string(path)?;
        count(&text).zip(field(&text, "run_time_ns:")).context("it is no program")
    };

    let (start, mut last, mut times) = (Instant::now(), read()?, Vec::new());
    for turn in (0..).take_while(|_| start.elapsed() < duration) {
        std::thread::sleep(Duration::from_secs(1) / frequency / 2);
        let now = read()?;
        times.extend((now.0 == last.0 + 1).then(|| now.1 - last.1));
        last = now;
        if turn % 256 == 0 {
            between();
        }
    }
    ensure!(2.0 * times.len() as f64 >= duration.as_secs_f64() * f64::from(frequency), "too few runs were seen alone");
    times.sort_unstable();
    Ok(PERCENTILES.map(|percentile| times[times.len() * percentile / 100] as f64 / 1000.0))
}
