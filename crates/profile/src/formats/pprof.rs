//! Writes pprof's protocol buffer. The numbers of the fields are those of pprof's profile.proto.
//!
//! A field that names something, such as `Function::name`, holds an index into the document's table of strings.

use super::view::{View, Viewed};
use crate::model::{Interned, Measure, Origin, Profile};
use prost::Message;
use std::io::{self, Write};

#[derive(Message)]
struct Document {
    #[prost(message, repeated, tag = 1)]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = 2)]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = 3)]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = 4)]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = 5)]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = 6)]
    strings: Vec<String>,
    #[prost(uint64, tag = 9)]
    time_nanos: u64,
    #[prost(uint64, tag = 10)]
    duration_nanos: u64,
    #[prost(message, optional, tag = 11)]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = 12)]
    period: u64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(uint64, tag = 1)]
    name: u64,
    #[prost(uint64, tag = 2)]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Leaf first.
    #[prost(uint64, repeated, tag = 1)]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = 2)]
    values: Vec<u64>,
    #[prost(message, repeated, tag = 3)]
    labels: Vec<Label>,
}

#[derive(Clone, Message)]
struct Label {
    #[prost(uint64, tag = 1)]
    key: u64,
    #[prost(uint64, tag = 2)]
    text: u64,
}

/// The document has a single mapping, whose only job is to tell readers that nothing is left to symbolize.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 5)]
    file: u64,
    #[prost(bool, tag = 7)]
    has_functions: bool,
    #[prost(bool, tag = 8)]
    has_files: bool,
    #[prost(bool, tag = 9)]
    has_lines: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    mapping: u64,
    #[prost(message, repeated, tag = 4)]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = 1)]
    function: u64,
    #[prost(uint64, tag = 2)]
    line: u64,
}

/// The field `system_name` is left out. pprof would take it for C++, and cut the name at its first `(` or `<`.
#[derive(Message)]
struct Function {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    name: u64,
    #[prost(uint64, tag = 4)]
    file: u64,
}

/// Writes the profile without compression. pprof always gets files and lines, whatever `view` says.
pub fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    let viewed = Viewed::new(profile, View { lines: true, ..view });
    let heading = &profile.heading;
    let mut strings = Interned::from_iter([String::new()]);
    let mut text = |text: &str| strings.get_index_of(text).unwrap_or_else(|| strings.insert_full(text.into()).0) as u64;

    // Ids count from 1.
    let mut functions = Interned::default();
    let locations = (1..).zip(&viewed.frames.0).map(|(id, frame)| {
        let (file, line) = frame.location.as_ref().map_or(("", 0), |location| (&location.file, location.line));
        let function = functions.insert_full((text(&frame.label(false)), text(file))).0 as u64 + 1;
        Location { id, mapping: 1, lines: vec![Line { function, line: line.into() }] }
    });
    let locations = locations.collect();
    let mut label = |(key, value): (&str, Option<String>)| {
        Some(Label { text: text(&value.filter(|value| !value.is_empty())?), key: text(key) })
    };
    let mut labels_of = |origin| Vec::from_iter(labels(&heading.host, origin).into_iter().filter_map(&mut label));
    // Samples that follow one another mostly have one origin.
    let mut last = None;
    let samples = profile.sums().into_iter().map(|sample| {
        let place = sample.place;
        let known = last.take().filter(|&(origin, _)| origin == place.origin);
        let (_, labels) = last.insert(known.unwrap_or_else(|| (place.origin, labels_of(profile.origin(place)))));
        Sample {
            locations: viewed.stack(place).rev().map(|frame| frame as u64 + 1).collect(),
            values: vec![sample.count, sample.weight],
            labels: labels.clone(),
        }
    });
    // A reader merges messages that follow one another. So each sample is written as a document of its own, and they
    // need not all be in memory.
    for sample in samples {
        out.write_all(&Document { samples: vec![sample], ..Document::default() }.encode_to_vec())?;
    }

    let (count_name, weight_name, unit) = match heading.measure {
        Measure::Cpu => ("samples", "cpu", "nanoseconds"),
        Measure::Blocked => ("blocks", "off_cpu", "nanoseconds"),
        Measure::Wall => ("samples", "wall", "nanoseconds"),
        Measure::Duration => ("events", "duration", "nanoseconds"),
        Measure::Bytes => ("events", "space", "bytes"),
        Measure::Memory => ("inuse_objects", "inuse_space", "bytes"),
        Measure::Count => ("events", "calls", "count"),
    };
    let weight_type = ValueType { name: text(weight_name), unit: text(unit) };
    let file = text(profile.os_processes().first().map_or("", |first| &first.name));
    let document = Document {
        sample_types: vec![ValueType { name: text(count_name), unit: text("count") }, weight_type],
        samples: Vec::new(),
        mappings: vec![Mapping { id: 1, file, has_functions: true, has_files: true, has_lines: true }],
        locations,
        functions: (1..).zip(functions).map(|(id, (name, file))| Function { id, name, file }).collect(),
        strings: strings.into_iter().collect(),
        time_nanos: heading.start_unix_ns,
        duration_nanos: profile.duration.as_nanos() as u64,
        period_type: Some(weight_type),
        period: heading.period_ns,
    };
    out.write_all(&document.encode_to_vec())
}

/// The key and value of each label of a sample. A label whose value is missing or empty is not written.
pub(super) fn labels(host: &str, origin: &Origin) -> [(&'static str, Option<String>); 12] {
    let process = origin.process.clone().unwrap_or_default();
    let owned = |text: Option<std::sync::Arc<str>>| text.as_deref().map(String::from);
    [
        ("process", origin.process.as_ref().map(|process| process.title().into())),
        ("pid", owned(process.pid)),
        ("registered_name", owned(process.name)),
        ("label", owned(process.label)),
        ("initial_call", owned(process.initial_call)),
        ("thread", Some(origin.thread_name.to_string())),
        ("os_pid", (origin.os_process.pid != 0).then(|| origin.os_process.pid.to_string())),
        ("node", origin.os_process.node.clone()),
        ("container", origin.os_process.container.clone()),
        // The same again. In Kubernetes a scraper sets its own `node` and `container`, and a profile store prefers
        // those.
        ("vm_node", origin.os_process.node.clone()),
        ("vm_container", origin.os_process.container.clone()),
        ("host", Some(host.into())),
    ]
}
