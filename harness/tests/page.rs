//! The page and the flame graph, in a real browser. `harness/browser/page.cjs` has the checks.

mod support;

use beamsight_diagnosis::Facts;
use beamsight_diagnosis::facts::{Calls, Holder, Memory, Seen, Who};
use beamsight_engine::diagnosis::Recording;
use beamsight_harness::repository;
use beamsight_harness::supply::{host, npm};
use beamsight_profile::{Heading, Kind, Measure, Origin, Process, Profile, Sample};
use std::process::Command;
use std::time::Duration;
use support::*;

const HOSTILE: &str = "</script><img src=x onerror=alert(1)>]]>&amp;";

/// A thousand samples in ten seconds, of the stack that `stack` gives for each.
fn profile(measure: Measure, stack: impl Fn(u64) -> Vec<&'static str>) -> Profile {
    let mut profile = Profile::new(Heading { measure, ..Heading::default() }, true);
    let origin =
        Origin { process: Some(Process { name: Some("cart".into()), ..Process::default() }), ..Origin::default() };
    for tick in 0..1000 {
        let kind = |name: &str| if name.starts_with('[') { Kind::Marker } else { Kind::function("erlang") };
        let stack = Vec::from_iter(stack(tick).iter().map(|name| profile.frames.named(kind(name), name)));
        let (place, _) = profile.place(&stack, origin.clone());
        profile.add(Sample { place, time_ns: tick * 10_000_000, count: 100, weight: 10_000_000 }, None);
    }
    profile.duration = Duration::from_secs(10);
    profile
}

/// In the first half, one sample in each `period` is in `tax`.
fn recording(period: u64) -> Recording {
    let cpu = profile(Measure::Cpu, |tick| match tick >= 500 {
        true => vec![HOSTILE],
        false => vec!["shop:checkout/1", if tick % period == 0 { "shop:tax/1" } else { "shop:price/1" }],
    });
    let who = |name: &str| Who { name: name.into(), ..Who::default() };
    let seen =
        vec![Seen { who: who(HOSTILE), callers: 30, waiters: 30, functions: vec![HOSTILE.into()], ..Seen::default() }];
    let holder = |(name, bytes)| Holder { who: who(name), bytes: vec![(0.0, bytes)], ..Holder::default() };
    let facts = Facts {
        host: HOSTILE.into(),
        calls: vec![Calls { seen, edges: vec![("cart".into(), HOSTILE.into(), 30.0)], ..Calls::default() }],
        memory: Some(Memory { processes: [(HOSTILE, 9000), ("cart", 800)].map(holder).into(), ..Memory::default() }),
        resident: vec![(0.0, 1000), (9.0, 2000)],
        ..Facts::default()
    };
    Recording {
        facts,
        profiles: vec![cpu, profile(Measure::Wall, |_| vec!["shop:serve/0", "[receive]"])],
        notices: Vec::new(),
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_browser_zooms_searches_selects_and_sorts_and_a_hostile_name_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    for (name, period) in [("new", 4), ("old", 100)] {
        let mut file = std::fs::File::create(folder.path().join(name)).unwrap();
        recording(period).write_capture(&mut file).unwrap();
    }
    for command in
        ["diagnose new -o diagnosis.html", "report new --base old -o difference.html", "report new -o flame.svg"]
    {
        succeeds(beamsight(command).current_dir(&folder));
    }
    let mut node = Command::new("node");
    node.arg(repository().join("harness/browser/page.cjs")).arg(host::require("chromium", "chromium").unwrap());
    node.env("NODE_PATH", npm::installed(&["playwright-core@1.56.1"]).unwrap().join("node_modules"));
    assert_eq!(succeeds(node.current_dir(&folder)).0, "passed\n");
}
