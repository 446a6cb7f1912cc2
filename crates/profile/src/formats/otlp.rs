//! Writes an `ExportProfilesServiceRequest` of OpenTelemetry's profiles, which are still in development. The numbers of the
//! fields are those of opentelemetry/proto/profiles/v1development/profiles.proto.
//!
//! The crate `opentelemetry-proto` has these messages too, but brings OpenTelemetry's whole SDK with it.
//!
//! A field that names something holds an index into a table of the dictionary, whose first entry is always its zero value.

use super::pprof::labels;
use super::view::{View, Viewed};
use crate::model::{Interned, Measure, Profile};
use prost::Message;

#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = 1)]
    resources: Vec<ResourceProfiles>,
    #[prost(message, optional, tag = 2)]
    dictionary: Option<Dictionary>,
}

#[derive(Message)]
struct ResourceProfiles {
    #[prost(message, optional, tag = 1)]
    resource: Option<Resource>,
    #[prost(message, repeated, tag = 2)]
    scopes: Vec<ScopeProfiles>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = 1)]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(message, optional, tag = 2)]
    value: Option<Text>,
}

/// An `AnyValue` that is a string.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
struct Text {
    #[prost(string, optional, tag = 1)]
    text: Option<String>,
}

#[derive(Message)]
struct ScopeProfiles {
    #[prost(message, optional, tag = 1)]
    scope: Option<Scope>,
    #[prost(message, repeated, tag = 2)]
    profiles: Vec<OneProfile>,
}

#[derive(Message)]
struct Scope {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    version: String,
}

#[derive(Message)]
struct OneProfile {
    #[prost(message, optional, tag = 1)]
    sample_type: Option<ValueType>,
    #[prost(message, repeated, tag = 2)]
    samples: Vec<Sample>,
    #[prost(fixed64, tag = 3)]
    time_unix_nano: u64,
    #[prost(uint64, tag = 4)]
    duration_nano: u64,
    #[prost(message, optional, tag = 5)]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = 6)]
    period: u64,
    #[prost(bytes = "vec", tag = 7)]
    id: Vec<u8>,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint32, tag = 1)]
    name: u32,
    #[prost(uint32, tag = 2)]
    unit: u32,
}

#[derive(Message)]
struct Sample {
    #[prost(uint32, tag = 1)]
    stack: u32,
    #[prost(uint32, repeated, tag = 2)]
    attributes: Vec<u32>,
    #[prost(uint64, repeated, tag = 4)]
    values: Vec<u64>,
}

#[derive(Message)]
struct Dictionary {
    /// Only the zero value, since nothing is left to symbolize.
    #[prost(message, repeated, tag = 1)]
    mappings: Vec<()>,
    #[prost(message, repeated, tag = 2)]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = 3)]
    functions: Vec<Function>,
    /// Only the zero value.
    #[prost(message, repeated, tag = 4)]
    links: Vec<()>,
    #[prost(string, repeated, tag = 5)]
    strings: Vec<String>,
    #[prost(message, repeated, tag = 6)]
    attributes: Vec<Attribute>,
    #[prost(message, repeated, tag = 7)]
    stacks: Vec<Stack>,
}

#[derive(Message)]
struct Location {
    #[prost(message, repeated, tag = 3)]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint32, tag = 1)]
    function: u32,
    #[prost(uint32, tag = 2)]
    line: u32,
}

#[derive(PartialEq, Eq, Hash, Message)]
struct Function {
    #[prost(uint32, tag = 1)]
    name: u32,
    #[prost(uint32, tag = 3)]
    file: u32,
}

#[derive(PartialEq, Eq, Hash, Message)]
struct Attribute {
    #[prost(uint32, tag = 1)]
    key: u32,
    #[prost(message, optional, tag = 2)]
    value: Option<Text>,
}

#[derive(PartialEq, Eq, Hash, Message)]
struct Stack {
    /// Leaf first.
    #[prost(uint32, repeated, tag = 1)]
    locations: Vec<u32>,
}

fn table<T: Default + Eq + std::hash::Hash>() -> Interned<T> {
    [T::default()].into_iter().collect()
}

/// Encodes a profile of CPU time or of wall-clock time. `resource` has the attributes of whose it is, and `id` tells it from
/// all others.
pub fn encode(profile: &Profile, resource: &[(&str, String)], id: [u8; 16]) -> Vec<u8> {
    let viewed = Viewed::new(profile, View { lines: true, ..View::default() });
    let heading = &profile.heading;
    let (mut strings, mut functions, mut attributes, mut stacks) = (table::<String>(), table(), table(), table());
    let mut text = |text: &str| strings.get_index_of(text).unwrap_or_else(|| strings.insert_full(text.into()).0) as u32;

    let mut locations = vec![Location::default()];
    for frame in &viewed.frames.0 {
        let (file, line) = frame.location.as_ref().map_or(("", 0), |location| (&location.file, location.line));
        let function = functions.insert_full(Function { name: text(&frame.label(false)), file: text(file) }).0 as u32;
        locations.push(Location { lines: vec![Line { function, line }] });
    }
    let mut attribute = |(key, value): (&str, Option<String>)| {
        let value = Some(Text { text: Some(value.filter(|value| !value.is_empty())?) });
        Some(attributes.insert_full(Attribute { key: text(key), value }).0 as u32)
    };
    let by_origin = |origin| Vec::from_iter(labels(&heading.host, origin).into_iter().filter_map(&mut attribute));
    let by_origin = Vec::from_iter(profile.origins.iter().map(by_origin));

    // Pyroscope takes only this form for CPU time, and multiplies the counts by the period.
    let is_cpu = heading.measure == Measure::Cpu;
    let (sample_type, period_type) =
        if is_cpu { (["samples", "count"], "cpu") } else { (["wall", "nanoseconds"], "wall") };
    let samples = Vec::from_iter(profile.sums().into_iter().map(|sum| {
        let stack = Stack { locations: viewed.stack(sum.place).rev().map(|frame| frame as u32 + 1).collect() };
        Sample {
            stack: stacks.insert_full(stack).0 as u32,
            attributes: by_origin[sum.place.origin as usize].clone(),
            values: vec![if is_cpu { sum.count } else { sum.weight }],
        }
    }));
    let one = OneProfile {
        sample_type: Some(ValueType { name: text(sample_type[0]), unit: text(sample_type[1]) }),
        samples,
        time_unix_nano: heading.start_unix_ns,
        duration_nano: profile.duration.as_nanos() as u64,
        period_type: Some(ValueType { name: text(period_type), unit: text("nanoseconds") }),
        period: heading.period_ns,
        id: id.into(),
    };

    let key_value = |(key, value): &(&str, String)| KeyValue {
        key: (*key).into(),
        value: Some(Text { text: Some(value.clone()) }),
    };
    let scope = Some(Scope { name: "beamsight".into(), version: env!("CARGO_PKG_VERSION").into() });
    Request {
        resources: vec![ResourceProfiles {
            resource: Some(Resource { attributes: resource.iter().map(key_value).collect() }),
            scopes: vec![ScopeProfiles { scope, profiles: vec![one] }],
        }],
        dictionary: Some(Dictionary {
            mappings: vec![()],
            locations,
            functions: functions.into_iter().collect(),
            links: vec![()],
            strings: strings.into_iter().collect(),
            attributes: attributes.into_iter().collect(),
            stacks: stacks.into_iter().collect(),
        }),
    }
    .encode_to_vec()
}

/// An `ExportProfilesServiceResponse`.
#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = 1)]
    partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
struct PartialSuccess {
    #[prost(uint64, tag = 1)]
    rejected: u64,
    #[prost(string, tag = 2)]
    message: String,
}

/// The reason, if the body of a successful response says that the profile was not kept after all.
pub fn rejection(response: &[u8]) -> Option<String> {
    Response::decode(response).ok()?.partial_success.filter(|it| it.rejected > 0).map(|it| it.message)
}
