//! `serve`, scraped without pause, while one VM reloads code, one churns processes, and others start and die.

use crate::beam::checks::hot_loading::{generation, is_right};
use crate::bench::node;
use crate::footprint::Footprint;
use crate::ruby::{Ruby, workloads};
use crate::serving::Serving;
use crate::supply::conda;
use anyhow::{Result, ensure};
use std::path::Path;
use std::time::Duration;

const SCRAPE: Duration = Duration::from_secs(10);
const PARTS: usize = 6;

/// By how many MiB the last part may exceed the second. The first fills caches.
const SLACK: f64 = 1.0;

pub fn run(beamsight: &Path, duration: Duration) -> Result<()> {
    let ruby = Ruby(vec![conda::environment(&["ruby=3.4.8"])?.join("bin/ruby")]);
    let _residents = [node("", &["swaps"])?, node("", &["crowd workers 1000"])?];
    let serving = Serving::start(beamsight, &format!("--subprocesses --pid {}", std::process::id()))?;
    println!(
        "| Minute | Memory | eBPF maps | Descriptors | VMs so far | Samples | Lost | In reloaded code | Misnamed |"
    );
    println!("|{}", "---|".repeat(9));
    let (mut parts, mut reloaded, mut misnamed) = (Vec::new(), 0, 0);
    let scrapes = (duration.div_duration_f64(SCRAPE) as usize).div_ceil(PARTS);
    for part in 1..=PARTS {
        let mut footprints = Vec::new();
        for scrape in 0..scrapes {
            let profile = std::thread::scope(|scope| {
                let profile = scope.spawn(|| serving.profile(SCRAPE.as_secs_f64()));
                let mut visitor = if scrape % 3 == 2 { ruby.start(&workloads()?, &[])? } else { node("", &[])? };
                visitor.run(if scrape % 3 == 2 { "calls" } else { "compiling" })?;
                std::thread::sleep(SCRAPE / 2);
                drop(visitor);
                profile.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })?;
            reloaded += profile.count(|stack| generation(stack).is_some());
            misnamed += profile.count(|stack| !is_right(stack));
            footprints.push(Footprint::of(serving.pid())?);
        }
        let memory = footprints.iter().map(|it| it.resident + it.in_kernel).sum::<f64>() / scrapes as f64;
        let least = |count: fn(&Footprint) -> usize| footprints.iter().map(count).min().unwrap_or(0);
        let (maps, descriptors, metrics) = (least(|it| it.maps), least(|it| it.descriptors), serving.metrics()?);
        let [vms, samples, lost] =
            ["vms_attached", "samples", "samples_lost"].map(|it| metrics[&format!("beamsight_{it}_total")]);
        let minute = (SCRAPE * (part * scrapes) as u32).as_secs() / 60;
        println!(
            "| {minute} | {memory:.1} MiB | {maps} | {descriptors} | {vms} | {samples} | {lost} | {reloaded} | {misnamed} |"
        );
        parts.push((memory, maps, descriptors, vms));
    }
    let (second, last) = (parts[1], parts[PARTS - 1]);
    ensure!(last.0 <= second.0 + SLACK && last.1 <= second.1 && last.2 <= second.2, "it grew: {second:?} to {last:?}");
    ensure!(last.3 >= (PARTS * scrapes) as f64, "it missed VMs");
    ensure!(reloaded > 0 && misnamed == 0, "{misnamed} of {reloaded} samples in reloaded code are misnamed");
    Ok(())
}
