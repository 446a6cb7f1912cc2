//! Writes the Firefox Profiler's processed format, which has a timeline for each thread.

use super::view::{View, Viewed};
use crate::model::{Kind, Measure, Profile};
use foldhash::HashMap;
use fxprof_processed_profile::{
    self as firefox, CategoryColor, CpuDelta, FrameFlags, FrameInfo, ReferenceTimestamp, SamplingInterval, Timestamp,
    WeightType,
};
use std::io::{self, Write};
use std::time::Duration;

const NS_PER_MS: u64 = 1_000_000;

pub(super) fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    let viewed = Viewed::new(profile, view);
    let heading = &profile.heading;
    let start = ReferenceTimestamp::from_duration_since_unix_epoch(Duration::from_nanos(heading.start_unix_ns));
    let mut document = firefox::Profile::new(&profile.title(), start, SamplingInterval::from_nanos(heading.period_ns));
    document.set_symbolicated(true);

    let mut categories = HashMap::default();
    let frames: Vec<_> = (viewed.frames.0.iter())
        .map(|frame| {
            let add = |name: &String| document.add_category(name, colour(frame.kind));
            let category = *categories.entry(category(frame.kind)).or_insert_with_key(add);
            FrameInfo {
                frame: firefox::Frame::Label(document.intern_string(&frame.label(true))),
                category_pair: category.into(),
                // The viewer's JavaScript filter hides every frame that lacks this flag.
                flags: if frame.kind.is_vm() { FrameFlags::IS_JS } else { FrameFlags::empty() },
            }
        })
        .collect();

    let zero = Timestamp::from_nanos_since_reference(0);
    let mut processes = HashMap::default();
    let mut threads = HashMap::default();
    let mut stacks = HashMap::default();
    for sample in profile.in_order() {
        let origin = profile.origin(sample.place);
        let vm = &origin.os_process;
        let process = *processes.entry(vm).or_insert_with(|| document.add_process(&vm.label(), vm.pid, zero));
        let thread = *threads.entry((vm, origin.thread)).or_insert_with(|| {
            let thread = document.add_thread(process, origin.thread, zero, false);
            document.set_thread_name(thread, &origin.thread_name);
            match heading.measure {
                Measure::Blocked | Measure::Wall | Measure::Duration => {
                    document.set_thread_samples_weight_type(thread, WeightType::TracingMs)
                }
                Measure::Bytes | Measure::Memory => document.set_thread_samples_weight_type(thread, WeightType::Bytes),
                Measure::Cpu | Measure::Count => {}
            }
            thread
        });
        let stack = *stacks.entry(sample.place).or_insert_with(|| {
            document.intern_stack_frames(thread, viewed.stack(sample.place).map(|frame| frames[frame].clone()))
        });
        let (cpu_ns, weight) = match heading.measure {
            Measure::Cpu => (sample.weight, sample.count),
            Measure::Bytes | Measure::Count | Measure::Memory => (0, sample.weight),
            // A weight must be whole milliseconds. Rounding would lose all short blocks, so this counts the ticks of a
            // millisecond clock during the block, which keeps the sums right.
            Measure::Blocked | Measure::Wall | Measure::Duration => {
                (0, (sample.time_ns % NS_PER_MS + sample.weight) / NS_PER_MS)
            }
        };
        let time = Timestamp::from_nanos_since_reference(sample.time_ns);
        document.add_sample(thread, time, stack, CpuDelta::from_nanos(cpu_ns), weight.try_into().unwrap_or(i32::MAX));
    }
    Ok(serde_json::to_writer(out, &document)?)
}

fn category(kind: Kind) -> String {
    match kind {
        Kind::Function(language) => language.title(),
        Kind::Fragment => "JIT fragment".into(),
        Kind::Native => "Native".into(),
        Kind::Kernel => "Kernel".into(),
        Kind::Collection => "GC".into(),
        Kind::Marker | Kind::NativeMarker | Kind::Group => "Marker".into(),
    }
}

fn colour(kind: Kind) -> CategoryColor {
    match kind {
        Kind::Function(language) if language.name() == "ruby" => CategoryColor::Red,
        Kind::Function(_) => CategoryColor::Green,
        Kind::Fragment => CategoryColor::LightBlue,
        Kind::Native => CategoryColor::Yellow,
        Kind::Kernel => CategoryColor::Orange,
        Kind::Collection => CategoryColor::Purple,
        Kind::Marker | Kind::NativeMarker | Kind::Group => CategoryColor::Gray,
    }
}
