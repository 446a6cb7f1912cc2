//! Writes speedscope's own format. The file's first profile has all samples, and a profile for each thread follows.

use super::view::{View, Viewed};
use crate::model::{Measure, Profile, Sample};
use serde::Serialize;
use std::collections::BTreeMap;
use std::io::{self, Write};

#[derive(Serialize)]
struct Document<'a> {
    #[serde(rename = "$schema")]
    schema: &'static str,
    name: String,
    exporter: &'static str,
    shared: Shared<'a>,
    profiles: Vec<Sampled<'a>>,
}

#[derive(Serialize)]
struct Shared<'a> {
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct Frame<'a> {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "sampled", rename_all = "camelCase")]
struct Sampled<'a> {
    name: String,
    unit: &'static str,
    start_value: u64,
    end_value: u64,
    samples: Vec<&'a [usize]>,
    weights: Vec<u64>,
}

pub(super) fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    let viewed = Viewed::new(profile, view);
    let samples = profile.in_order();
    let stacks: foldhash::HashMap<_, Vec<_>> =
        profile.sums().iter().map(|sum| (sum.place, viewed.stack(sum.place).collect())).collect();
    let sampled = |name, samples: &[Sample]| Sampled {
        name,
        unit: match profile.heading.measure {
            Measure::Bytes | Measure::Memory => "bytes",
            Measure::Count => "none",
            _ => "nanoseconds",
        },
        start_value: 0,
        end_value: samples.iter().map(|sample| sample.weight).sum(),
        samples: samples.iter().map(|sample| &stacks[&sample.place][..]).collect(),
        weights: samples.iter().map(|sample| sample.weight).collect(),
    };

    let mut threads = BTreeMap::<_, Vec<Sample>>::new();
    for &sample in &samples {
        let origin = profile.origin(sample.place);
        threads.entry((origin.os_process.pid, origin.thread)).or_default().push(sample);
    }
    let mut profiles = Vec::new();
    // The profile of all threads has sums and no timeline, since interleaved samples of several threads look like
    // noise.
    if threads.len() != 1 {
        profiles.push(sampled("all threads".into(), &profile.sums()));
    }
    profiles.extend(threads.values().map(|samples| sampled(profile.origin(samples[0].place).thread_label(), samples)));

    let frames = viewed.frames.0.iter().map(|frame| Frame {
        name: frame.label(true),
        file: frame.location.as_ref().map(|location| &*location.file),
        line: frame.location.as_ref().map(|location| location.line).filter(|&line| line != 0),
    });
    let document = Document {
        schema: "https://www.speedscope.app/file-format-schema.json",
        name: profile.title(),
        exporter: concat!("beamsight@", env!("CARGO_PKG_VERSION")),
        shared: Shared { frames: frames.collect() },
        profiles,
    };
    Ok(serde_json::to_writer(out, &document)?)
}
