//! `serve --push`, to a receiver on loopback. What it gets is decoded by others' programs.

mod receiver;
#[path = "../support/mod.rs"]
mod support;

use beamsight_harness::driven::Node;
use beamsight_harness::serving::Serving;
use beamsight_harness::supply::{host, pypi};
use prost::Message;
use receiver::{HANG, Receiver, Request};
use serde_json::Value;
use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;
use support::*;

/// Pyroscope's `PushRequest`, with one series of one profile.
#[derive(Message)]
struct Push {
    #[prost(message, required, tag = 1)]
    series: Series,
}

#[derive(Message)]
struct Series {
    #[prost(btree_map = "string, string", tag = 1)]
    labels: BTreeMap<String, String>,
    #[prost(message, required, tag = 2)]
    profile: RawProfile,
}

#[derive(Message)]
struct RawProfile {
    #[prost(bytes = "vec", tag = 1)]
    pprof: Vec<u8>,
}

fn named_node(name: &str, workload: &str) -> Node {
    let mut command = erl("conda-27");
    command.args(["-sname", name, "-dist_listen", "false", "-start_epmd", "false", "-s", "driver", "main"]);
    let mut node = Node::spawn(command).unwrap();
    node.run(workload).unwrap();
    node
}

fn pushing(command: Command, node: &Node, options: &str) -> Serving {
    Serving::start_as(command, &format!("--pid {} -F 499 --host rack-7 {options}", node.pid())).unwrap()
}

fn series(request: &Request) -> Series {
    assert_eq!(request.line, "POST /push.v1.PusherService/Push HTTP/1.1");
    assert_eq!(request.headers["content-type"], "application/proto");
    Push::decode(&*request.body).unwrap().series
}

fn pprof(options: &str, series: &Series) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &series.profile.pprof).unwrap();
    succeeds(&mut go_pprof(options, file.path().to_str().unwrap())).0
}

/// As the protocol's own Python classes read it. They must know each of its fields.
fn otlp(request: &Request) -> Value {
    const SCRIPT: &str = "import gzip, sys
from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import ExportProfilesServiceRequest
request = ExportProfilesServiceRequest.FromString(gzip.open(sys.argv[1]).read())
size = request.ByteSize()
request.DiscardUnknownFields()
assert request.ByteSize() == size
print(MessageToJson(request))";
    assert_eq!(request.line, "POST /v1development/profiles HTTP/1.1");
    let kind = ["content-type", "content-encoding"].map(|name| &*request.headers[name]);
    assert_eq!(kind, ["application/x-protobuf", "gzip"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &request.body).unwrap();
    let packages = pypi::installed(&["opentelemetry-proto==1.46.2", "protobuf==7.37.1"]).unwrap();
    let json = succeeds(Command::new("python3").args(["-c", SCRIPT]).arg(file.path()).env("PYTHONPATH", packages)).0;
    serde_json::from_str(&json).unwrap()
}

fn metric(serving: &Serving, name: &str) -> f64 {
    serving.metrics().unwrap()[&format!("beamsight_{name}")]
}

#[test]
#[ignore = "needs root and downloads"]
fn each_vm_is_its_own_service_in_pyroscope() {
    let (nodes, store) = ([named_node("shop", "calls"), named_node("mailer", "wide")], Receiver::start(&[], None));
    let mut command = beamsight("");
    command.env("BEAMSIGHT_PUSH_AUTH", "ann:secret");
    let options =
        format!("--pid {} --push pyroscope={} --push-interval 1s --push-tenant t7", nodes[1].pid(), store.url);
    let _serving = pushing(command, &nodes[0], &options);

    let mut requests = [store.next(), store.next()];
    requests.sort_by_key(|request| series(request).labels["service_name"].clone());
    for (request, (name, own, other)) in
        requests.iter().zip([("mailer", "wide:", "calls:"), ("shop", "calls:", "wide:")])
    {
        assert_eq!(
            ["authorization", "x-scope-orgid"].map(|it| &*request.headers[it]),
            ["Basic YW5uOnNlY3JldA==", "t7"]
        );
        let series = series(request);
        let labels = ["__name__", "service_name", "node", "host", "runtime"].map(|it| &*series.labels[it]);
        assert_eq!(labels, ["process_cpu", name, name, "rack-7", "OTP 27"]);
        let top = pprof("-top", &series);
        assert!(top.contains("Type: cpu") && top.contains(own) && !top.contains(other), "{top}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn otlp_has_every_sample_with_its_stack() {
    let (node, store) = (named_node("shop", "calls"), Receiver::start(&[], None));
    let serving = pushing(beamsight(""), &node, &format!("--push otlp={} --push-interval 1m", store.url));
    while metric(&serving, "samples_total") < 300.0 {
        std::thread::sleep(Duration::from_millis(50));
    }
    serving.end().unwrap();

    let request = otlp(&store.next());
    let (dictionary, resource) = (&request["dictionary"], &request["resourceProfiles"][0]);
    let entry = |table: &str, index: &Value| dictionary[table][index.as_u64().unwrap_or(0) as usize].clone();
    let text = |index: &Value| entry("stringTable", index).as_str().unwrap().to_owned();
    let all = |list: &Value| list.as_array().unwrap().clone();
    let is_empty = |zero: &Value| *zero == "" || zero.as_object().is_some_and(|fields| fields.is_empty());
    assert!(dictionary.as_object().unwrap().values().all(|table| is_empty(&table[0])), "{dictionary}");
    let attributes = all(&resource["resource"]["attributes"]);
    for (key, value) in [("service.name", "shop"), ("host.name", "rack-7")] {
        assert!(attributes.iter().any(|it| it["key"] == key && it["value"]["stringValue"] == value), "{attributes:?}");
    }

    let profile = &resource["scopeProfiles"][0]["profiles"][0];
    let types =
        ["sampleType", "periodType"].map(|it| ["typeStrindex", "unitStrindex"].map(|part| text(&profile[it][part])));
    assert_eq!(types, [["samples", "count"], ["cpu", "nanoseconds"]]);
    assert_eq!(profile["period"], (1_000_000_000 / 499).to_string());
    let (mut total, mut right) = (0, 0);
    for sample in all(&profile["samples"]) {
        let function =
            |location| entry("functionTable", &entry("locationTable", location)["lines"][0]["functionIndex"]);
        let locations = all(&entry("stackTable", &sample["stackIndex"])["locationIndices"]);
        let stack = Vec::from_iter(locations.iter().rev().map(|it| text(&function(it)["nameStrindex"]))).join(";");
        let count: u32 = sample["values"][0].as_str().unwrap().parse().unwrap();
        total += count;
        right += count * u32::from(stack.contains(";calls:run/1;calls:") && stack.contains(";calls:work/2"));
    }
    assert!(total >= 300 && right * 10 >= total * 8, "{right} of {total}");
}

#[test]
#[ignore = "needs root and downloads"]
fn what_may_succeed_later_is_sent_again_and_the_rest_is_counted() {
    let answers = ["401 Unauthorized", "413 Too Large", "429 Slow Down\r\nRetry-After: 2", "500 Oops", "200 OK"];
    let (node, store) = (node("conda-27", "calls"), Receiver::start(&answers, None));
    let serving = pushing(beamsight(""), &node, &format!("--push pyroscope={} --push-interval 300ms", store.url));
    let [unauthorized, too_large, limited, failed, taken, later] = [(); 6].map(|()| store.next());

    assert!(unauthorized.body != too_large.body && too_large.body != limited.body && taken.body != later.body);
    assert!(limited.body == failed.body && failed.body == taken.body);
    assert!(failed.at - limited.at >= Duration::from_secs(2) && taken.at - failed.at >= Duration::from_secs(1));
    assert!(pprof("-top", &series(&taken)).contains("calls:work/2"));
    let lost = ["unauthorized", "too_large", "failed", "queue_full"];
    let lost = lost.map(|reason| metric(&serving, &format!("push_profiles_lost_total{{reason=\"{reason}\"}}")));
    assert_eq!((lost, metric(&serving, "push_retries_total")), ([1.0, 1.0, 0.0, 0.0], 2.0));
    assert!(metric(&serving, "push_samples_lost_total") > 0.0);
    let said = serving.end().unwrap();
    assert!(
        ["401 Unauthorized", "too large", "429", "takes profiles again"].iter().all(|it| said.contains(it)),
        "{said}"
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn a_login_page_and_a_redirect_are_losses() {
    let answers = ["302 Found\r\nLocation: /login", "200 OK\r\nContent-Type: text/html; charset=utf-8"];
    let (node, store) = (node("conda-27", "calls"), Receiver::start(&answers, None));
    let serving = pushing(beamsight(""), &node, &format!("--push pyroscope={} --push-interval 200ms", store.url));
    assert!((0..3).all(|_| series(&store.next()).labels["__name__"] == "process_cpu"));
    assert_eq!(metric(&serving, "push_profiles_lost_total{reason=\"refused\"}"), 2.0);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_store_that_hangs_holds_up_neither_sampling_nor_the_end() {
    let (node, store) = (node("conda-27", "calls"), Receiver::start(&[HANG; 9], None));
    let serving = pushing(beamsight(""), &node, &format!("--push otlp={} --push-interval 200ms", store.url));
    store.next();
    assert!(serving.profile(1.0).unwrap().count(|stack| stack.has("calls:work/2")) >= 50);
    let counts = ["push_profiles_total", "push_retries_total"].map(|name| metric(&serving, name));
    assert!(counts == [0.0; 2] && metric(&serving, "push_queue_profiles") >= 3.0, "{:#?}", serving.metrics());
    assert!(serving.end().unwrap().contains("profiles that have not reached"));
}

#[test]
#[ignore = "needs root and downloads"]
fn tls_takes_only_a_trusted_store_and_the_token_is_never_shown() {
    let (folder, shell) = (tempfile::tempdir().unwrap(), xshell::Shell::new().unwrap());
    shell.change_dir(folder.path());
    let openssl = host::require("openssl", "openssl").unwrap();
    let options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=store \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false";
    for name in ["server", "other"] {
        let options = options.split_whitespace();
        host::quietly(xshell::cmd!(shell, "{openssl} {options...} -keyout {name}.key -out {name}.pem")).unwrap();
    }
    let (node, store) = (node("conda-27", "calls"), Receiver::start(&[], Some(folder.path())));
    let start = |trusted: &str| {
        let mut command = beamsight("");
        command.current_dir(folder.path()).env("RUST_LOG", "trace,beamsight=off,aya=off");
        let options = format!("--push otlp={} --push-interval 200ms --push-auth token --push-ca {trusted}", store.url);
        pushing(command, &node, &options)
    };
    shell.write_file("token", "\u{feff}tk-first\r\n").unwrap();

    let serving = start("server.pem");
    assert_eq!(store.next().headers["authorization"], "Bearer tk-first");
    shell.write_file("token", "tk-second\n").unwrap();
    assert!((0..20).any(|_| store.next().headers["authorization"] == "Bearer tk-second"));
    let said = serving.end().unwrap();
    assert!(!said.contains("tk-") && !said.contains("ureq"), "{said}");

    store.rest();
    let serving = start("other.pem");
    while metric(&serving, "push_retries_total") == 0.0 {
        std::thread::sleep(Duration::from_millis(50));
    }
    assert!(serving.end().unwrap().contains("invalid peer certificate") && store.rest().is_empty());
}

#[test]
#[ignore = "needs root and downloads"]
fn without_push_nothing_is_sent_whatever_the_environment_says() {
    let (node, store) = (node("conda-27", "calls"), Receiver::start(&[], None));
    let (folder, strace) = (tempfile::tempdir().unwrap(), host::require("strace", "strace").unwrap());
    let connections = |options: &str| {
        let log = folder.path().join("calls");
        let mut command = Command::new(&strace);
        command
            .args(["-DD", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o"])
            .arg(&log)
            .arg(program());
        command.envs(["OTEL_EXPORTER_OTLP_ENDPOINT", "PYROSCOPE_SERVER_ADDRESS"].map(|name| (name, &store.url)));
        let serving = pushing(command, &node, options);
        serving.profile(0.3).unwrap();
        serving.end().unwrap();
        std::fs::read_to_string(log).unwrap().matches("AF_INET").count()
    };
    assert_eq!((connections(""), store.rest().len()), (0, 0));
    assert_eq!((connections(&format!("--push otlp={}", store.url)), store.rest().len()), (1, 1));
}

#[test]
#[ignore = "needs root and downloads"]
fn credentials_on_the_command_line_and_bad_files_are_refused() {
    let node = node("conda-27", "");
    let serve = |options: &str| beamsight(&format!("serve --listen 127.0.0.1:0 --pid {} {options}", node.pid()));
    let output = serve("--push otlp=http://ann:hunter2@127.0.0.1:1").output().unwrap();
    assert!(output.status.code() == Some(2) && !errors(&output).contains("hunter2"), "{}", errors(&output));
    for (options, cause) in [
        ("--push-auth /dev/null", "it is empty"),
        ("--push-auth /dev/zero", "over 16 KiB"),
        ("--push-ca /dev/null", "no certificate"),
    ] {
        let line = fails(&mut serve(&format!("--push otlp=https://127.0.0.1:1 {options}")));
        assert!(line.contains(cause), "{line}");
    }
}
