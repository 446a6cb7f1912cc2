//! Reads the stacks and labels of a pprof profile whose ids count from 1, as beamsight's do.

use crate::folded::{Folded, Stack};
use anyhow::Result;
use prost::Message;
use std::collections::BTreeMap;
use std::io::Read;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = 2)]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = 4)]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = 5)]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = 6)]
    strings: Vec<String>,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = 1)]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = 2)]
    values: Vec<u64>,
    #[prost(message, repeated, tag = 3)]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = 1)]
    key: u64,
    #[prost(uint64, tag = 2)]
    text: u64,
}

#[derive(Message)]
struct Location {
    #[prost(message, required, tag = 4)]
    line: Line,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = 1)]
    function: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = 2)]
    name: u64,
}

pub struct Decoded {
    /// One for each of the profile's samples.
    pub stacks: Folded,
    /// In the same order.
    pub labels: Vec<BTreeMap<String, String>>,
    /// Every text in it.
    pub strings: Vec<String>,
}

pub fn decode(compressed: &[u8]) -> Result<Decoded> {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(compressed).read_to_end(&mut bytes)?;
    let Profile { samples, locations, functions, strings } = Profile::decode(&bytes[..])?;
    let text = |index: u64| strings[index as usize].clone();
    let name = |&id: &u64| text(functions[locations[id as usize - 1].line.function as usize - 1].name);
    let stack = |sample: &Sample| (Stack(sample.locations.iter().rev().map(name).collect()), sample.values[0]);
    let labels = |sample: &Sample| sample.labels.iter().map(|label| (text(label.key), text(label.text))).collect();
    let (stacks, labels) = (Folded(samples.iter().map(stack).collect()), samples.iter().map(labels).collect());
    Ok(Decoded { stacks, labels, strings })
}

pub fn stacks(compressed: &[u8]) -> Result<Folded> {
    Ok(decode(compressed)?.stacks)
}
