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
    for command in [
        "diagnose new -o diagnosis.html",
        "report new --base old --to 5500ms -o difference.html",
        "report new -o flame.svg",
    ] {
        succeeds(beamsight(command).current_dir(&folder));
    }
    let mut node = Command::new("node");
    node.arg(repository().join("harness/browser/page.cjs")).arg(host::require("chromium", "chromium").unwrap());
    node.env("NODE_PATH", npm::installed(&["playwright-core@1.56.1"]).unwrap().join("node_modules"));
    assert_eq!(succeeds(node.current_dir(&folder)).0, "passed\n");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_regression_tops_the_table_and_a_part_of_a_capture_has_no_findings() {
    let folder = tempfile::tempdir().unwrap();
    for (name, period) in [("new", 4), ("old", 100)] {
        recording(period).write_capture(&mut std::fs::File::create(folder.path().join(name)).unwrap()).unwrap();
    }
    let report = |options: &str| succeeds(beamsight(&format!("report new {options}")).current_dir(&folder));
    let (_, table) = report("--base old --to 5s -o /dev/null");
    assert!(table.lines().nth(3).is_some_and(|row| row.contains(" +2400% ") && row.ends_with("shop:tax/1")), "{table}");
    assert!(report("--base new -o /dev/null").1.contains("No change stands out"));
    assert_eq!(report("--from 1s --to 2s --focus tax -f folded -o -").0, "shop:checkout/1;shop:tax/1 2500\n");
    let has_findings = |options: &str| report(&format!("{options} -f html -o -")).0.contains("<article");
    assert_eq!(["", "--focus tax", "--from 1s"].map(has_findings), [true, false, false]);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_flame_graph_tells_the_users_application_from_a_library_and_from_otp_by_the_nodes_own_records() {
    let script = r#"
        defmodule Till, do: def(run, do: (Codec.encode(); run()))
        defmodule Codec, do: def(encode, do: {:lists.sort(Enum.to_list(1..999))})
        :ok = :application.load({:application, :shop, modules: [Till], applications: [:wire]})
        :ok = :application.load({:application, :wire, modules: [Codec]})
        spawn(Till, :run, [])"#;
    let (mut node, folder) = (elixir(script), tempfile::tempdir().unwrap());
    node.run("").unwrap();
    let run = |arguments: &str| succeeds(beamsight(arguments).current_dir(&folder)).0;
    run(&format!("record --pid {} -d 500ms -F 997 -o a.beamsight", node.pid()));
    drop(node);
    let picture = run("report a.beamsight --focus Till --frames vm -f svg -o -");
    assert!([">shop<", ">libraries: wire<", "OTP"].iter().all(|entry| picture.contains(entry)), "{picture}");
    assert!(!picture.contains(">kernel<"), "{picture}");
}
