//! What the page's scripts draw from: JSON, compressed and in base64. `web/data.js` has the same types.

use super::{Page, Wait};
use crate::formats::compressed;
use crate::formats::picture::{Class, Colour, Picture};
use crate::formats::view::View;
use crate::model::{Interned, Kind, Measure, Origin, Profile};
use base64::Engine;
use serde::Serialize;
use std::collections::BTreeMap;
use std::io;

/// The timeline is divided into at most this many steps, of a round length.
const MAX_STEPS: u64 = 600;
const SHORTEST_STEP_NS: u64 = 100_000_000;
/// The steps are made longer until all profiles together have no more entries than this.
const MAX_ENTRIES: usize = 400_000;
/// Further processes are summed up as one.
const MAX_PROCESSES: usize = 2000;
const MAX_WAITS: usize = 40;

#[derive(Serialize)]
struct Data<'a> {
    step: f64,
    steps: u64,
    seconds: f64,
    start_unix_ms: u64,
    looks: Vec<Look<'a>>,
    legend: Vec<(Colour, String)>,
    /// For each node, how far before it its parent is, and its look. Small numbers compress well.
    parents: Vec<u32>,
    frames: Vec<u32>,
    processes: Vec<String>,
    profiles: Vec<Entries>,
    base: Option<Entries>,
    series: Vec<(&'a str, Vec<(f64, u64)>)>,
    waits: Vec<&'a Wait>,
}

#[derive(Serialize)]
struct Look<'a> {
    name: &'a str,
    spellings: &'a [String],
    colour: Colour,
    package: Option<&'a str>,
    /// `function`, `call`, `marker` or `native`.
    role: &'static str,
    /// See [`Picture::directions`].
    direction: i8,
}

/// The sums of one profile by node, process and step, as columns.
#[derive(Default, Serialize)]
struct Entries {
    title: &'static str,
    /// `µs`, `bytes` or `events`.
    unit: &'static str,
    seconds: f64,
    /// Each is the distance from the one before.
    nodes: Vec<u32>,
    processes: Vec<u32>,
    steps: Vec<u64>,
    counts: Vec<u64>,
    weights: Vec<u64>,
}

/// One sample: its node, its process, its time from the page's start, its count and its weight.
type Placed = (u32, u32, u64, u64, u64);

/// Also tells whether stacks were cut, because there are too many.
pub(super) fn encode(page: &Page, view: View) -> io::Result<(String, bool)> {
    let starts = page.profiles.iter().map(|it| it.heading.start_unix_ns);
    let times = page.series.iter().flat_map(|series| &series.points).map(|&(time, _)| time);
    let start_ns = starts.chain(times.clone()).chain(page.start_unix_ns).min().unwrap_or(0);
    let ends = page.profiles.iter().map(|it| it.heading.start_unix_ns.saturating_add(it.duration.as_nanos() as u64));
    let duration_ns = ends.chain(times).max().unwrap_or(0).saturating_sub(start_ns).max(1);

    let (mut picture, mut processes) = (Picture::new(view), Interned::from_iter([String::new(), "(others)".into()]));
    let mut place = |profile: &Profile| {
        let (ends, several_vms) = (picture.add(profile), profile.os_processes().len() > 1);
        let mut number = |origin: &Origin| match process_name(origin, several_vms) {
            name if processes.len() < MAX_PROCESSES || processes.contains(&name) => {
                processes.insert_full(name).0 as u32
            }
            _ => 1,
        };
        let numbers = Vec::from_iter(profile.origins.iter().map(&mut number));
        let offset_ns = profile.heading.start_unix_ns.saturating_sub(start_ns);
        Vec::from_iter(profile.in_order().into_iter().map(|it| {
            let time_ns = it.time_ns.saturating_add(offset_ns).min(duration_ns - 1);
            (ends[&it.place], numbers[it.place.origin as usize], time_ns, it.count, it.weight)
        }))
    };
    let placed = Vec::from_iter(page.profiles.iter().map(|profile| place(profile)));
    let base = page.base.map(|(old, _)| entries(old, &place(old), u64::MAX));

    let mut step_ns = round_step(if base.is_some() { duration_ns } else { duration_ns / MAX_STEPS });
    let profiles = loop {
        let all = Vec::from_iter(page.profiles.iter().zip(&placed).map(|(it, placed)| entries(it, placed, step_ns)));
        if all.iter().map(|it| it.nodes.len()).sum::<usize>() <= MAX_ENTRIES || step_ns >= duration_ns {
            break all;
        }
        step_ns = round_step(step_ns.saturating_mul(2));
    };

    let directions = page.base.map_or(Vec::new(), |(_, difference)| picture.directions(difference));
    let looks = picture.looks.values().enumerate().map(|(index, look)| Look {
        name: &look.name,
        spellings: &look.spellings,
        colour: look.class.colour(),
        package: look.package.as_deref(),
        role: match look.kind {
            Kind::Function(_) => "function",
            _ if look.class == Class::Call => "call",
            kind if kind.is_vm() => "marker",
            _ => "native",
        },
        direction: directions.get(index).copied().unwrap_or(0),
    });
    let seconds = |time_ns: u64| (time_ns - start_ns) as f64 / 1e9;
    let series = page
        .series
        .iter()
        .map(|it| (&*it.name, it.points.iter().map(|&(time, bytes)| (seconds(time), bytes)).collect()));
    let wall = page.profiles.iter().find(|it| it.heading.measure == Measure::Wall && page.waits.is_empty());
    let of_profile = wall.map_or(Vec::new(), |wall| waits(wall));
    let mut waits = Vec::from_iter(page.waits.iter().chain(&of_profile));
    waits.sort_by(|one, other| other.count.total_cmp(&one.count));
    waits.truncate(MAX_WAITS);
    let data = Data {
        step: step_ns as f64 / 1e9,
        steps: duration_ns.div_ceil(step_ns),
        seconds: duration_ns as f64 / 1e9,
        start_unix_ms: start_ns / 1_000_000,
        looks: looks.collect(),
        // The heaviest stacks were added first.
        legend: picture.legend((0..picture.looks.len() as u32).map(|look| (look, u64::from(u32::MAX - look)))),
        parents: picture.nodes.iter().zip(0..).map(|(node, number)| number - node.parent).collect(),
        frames: picture.nodes.iter().map(|node| node.look).collect(),
        processes: processes.into_iter().collect(),
        profiles,
        base,
        series: series.collect(),
        waits,
    };
    let mut bytes = Vec::new();
    compressed(&mut bytes, |out| Ok(serde_json::to_writer(out, &data)?))?;
    Ok((base64::engine::general_purpose::STANDARD.encode(bytes), picture.is_full()))
}

/// A page is made to be passed on, so it has no label that may hold users' data. Empty for the VM's own work.
fn process_name(origin: &Origin, several_vms: bool) -> String {
    origin.process.as_ref().map_or(String::new(), |it| origin.qualified(it.title_without_data(), several_vms))
}

/// The shortest step of 1, 2 or 5 times a power of ten that is at least this long.
fn round_step(least_ns: u64) -> u64 {
    let decades = std::iter::successors(Some(SHORTEST_STEP_NS), |step| step.checked_mul(10));
    decades
        .flat_map(|step| [1, 2, 5].map(|factor| step.saturating_mul(factor)))
        .find(|&step| step >= least_ns)
        .unwrap_or(u64::MAX)
}

fn entries(profile: &Profile, placed: &[Placed], step_ns: u64) -> Entries {
    let measure = profile.heading.measure;
    let (unit, divisor) = match measure {
        Measure::Count => ("events", 1),
        Measure::Bytes | Measure::Memory => ("bytes", 1),
        _ => ("µs", 1000),
    };
    let mut sorted = Vec::from_iter(placed.iter().map(|it| ((it.0, it.1, it.2 / step_ns), it.3, it.4)));
    sorted.sort_unstable();
    let mut entries =
        Entries { title: measure.words(), unit, seconds: profile.covered_seconds(), ..Entries::default() };
    let mut previous = 0;
    for alike in sorted.chunk_by(|one, other| one.0 == other.0) {
        let (node, process, step) = alike[0].0;
        entries.nodes.push(node - std::mem::replace(&mut previous, node));
        entries.processes.push(process);
        entries.steps.push(step);
        entries.counts.push(alike.iter().map(|it| it.1).fold(0, u64::saturating_add));
        entries.weights.push(alike.iter().map(|it| it.2).fold(0, u64::saturating_add).div_ceil(divisor));
    }
    entries
}

/// Each sample gives the first call of its chain. The later ones are in the samples of the callees themselves.
fn waits(wall: &Profile) -> Vec<Wait> {
    let mut times = BTreeMap::<(String, String), f64>::new();
    let several_vms = wall.os_processes().len() > 1;
    // A marker may have the callee's whole label, where the same process as a caller goes by the label's shape.
    let processes = wall.origins.iter().filter_map(|origin| origin.process.as_ref());
    let shapes = BTreeMap::from_iter(processes.map(|it| (it.title(), it.title_without_data())));
    for sum in wall.sums() {
        if let Some(callee) = wall.stack(sum.place).find_map(|frame| frame.callee()) {
            let origin = wall.origin(sum.place);
            let edge = (
                process_name(origin, several_vms),
                origin.qualified(shapes.get(callee).unwrap_or(&callee), several_vms),
            );
            *times.entry(edge).or_default() += sum.weight as f64;
        }
    }
    let duration = wall.duration.as_nanos().max(1) as f64;
    times.into_iter().map(|((caller, callee), time)| Wait { caller, callee, count: time / duration }).collect()
}
