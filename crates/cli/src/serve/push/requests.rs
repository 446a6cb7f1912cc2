//! Makes one service's profile into the body of a request.

use super::queue::Request;
use super::services::Service;
use super::store::Protocol;
use crate::serve::stores::{self, Limits, RootFrames};
use beamsight_profile::formats::otlp;
use beamsight_profile::{Measure, Origin, Profile};
use prost::Message;
use std::io;

// The messages of Pyroscope's api/push/v1/push.proto.
#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = 1)]
    series: Vec<Series>,
}

#[derive(Message)]
struct Series {
    #[prost(message, repeated, tag = 1)]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = 2)]
    profiles: Vec<RawProfile>,
}

#[derive(Message)]
struct Label {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    value: String,
}

#[derive(Message)]
struct RawProfile {
    #[prost(bytes = "vec", tag = 1)]
    pprof: Vec<u8>,
    #[prost(string, tag = 2)]
    id: String,
}

/// `served` is as for [`stores::encode`]. The request has one id however often it is sent.
pub(super) fn make(
    protocol: Protocol,
    service: &Service,
    profile: &Profile,
    served: &[Origin],
    limits: Limits,
) -> io::Result<Request> {
    let id = fastrand::u128(1..);
    let labels = labels(protocol, service, &profile.heading.host);
    // Pyroscope keeps the labels of samples. The stores behind OTLP may not, so there the process is a frame too.
    let roots = RootFrames { vm: false, process: protocol == Protocol::Otlp };
    let as_otlp = |profile: &Profile| Ok(otlp::encode(profile, &labels, id.to_be_bytes()));
    let encoder: stores::Encoder = if protocol == Protocol::Otlp { &as_otlp } else { &stores::as_pprof };
    let stores::Encoded { mut body, plain_bytes, .. } = stores::encode(profile, served, roots, limits, encoder)?;
    if protocol == Protocol::Pyroscope {
        let name = if profile.heading.measure == Measure::Wall { "wall" } else { "process_cpu" };
        // Without `__delta__`, Pyroscope may take a profile for a running total.
        let own = [("__name__", name.into()), ("__delta__", "false".into())];
        let labels = own.into_iter().chain(labels).map(|(name, value)| Label { name: name.into(), value }).collect();
        let profiles = vec![RawProfile { pprof: body, id: uuid(id) }];
        body = PushRequest { series: vec![Series { labels, profiles }] }.encode_to_vec();
    }
    Ok(Request { body, samples: profile.samples, profile_bytes: plain_bytes })
}

/// Those of OTLP are OpenTelemetry's semantic conventions, where it has one.
fn labels(protocol: Protocol, service: &Service, host: &str) -> Vec<(&'static str, String)> {
    let Service { name, runtime, node, container, pod, namespace } = service.clone();
    let all = [
        ("service_name", "service.name", Some(name)),
        ("runtime", "process.runtime.description", Some(runtime)),
        ("node", "service.instance.id", node),
        ("container", "container.id", container),
        ("pod", "k8s.pod.name", pod),
        ("namespace", "k8s.namespace.name", namespace),
        ("host", "host.name", Some(host.into())),
    ];
    let label = |(pyroscope, otlp, value): (_, _, Option<String>)| {
        Some((if protocol == Protocol::Otlp { otlp } else { pyroscope }, value.filter(|it| !it.is_empty())?))
    };
    all.into_iter().filter_map(label).collect()
}

fn uuid(id: u128) -> String {
    let hex = format!("{id:032x}");
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-")
}
