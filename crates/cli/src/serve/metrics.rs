//! `/metrics`, in Prometheus's text format. It has no text from a target.

use beamsight_engine::recorder::Recorder;
use beamsight_unwinder::Stop;
use heck::ToSnakeCase;
use procfs::process::Process;

#[derive(Default)]
pub(super) struct Metrics {
    /// How many have been served.
    pub profiles: u64,
    /// How many of those were too large for a store.
    pub resampled: u64,
    /// Samples of which a profile kept only the leaf.
    pub leaf_only_samples: u64,
    /// A sample that is under way counts as lost for a moment, and a counter must never fall.
    lost: u64,
}

impl Metrics {
    pub fn text(&mut self, recorder: &mut Recorder, under_way: usize, refused: u64) -> String {
        recorder.count_lost();
        self.lost = self.lost.max(recorder.profile.lost);
        let (profile, mut text) = (&recorder.profile, String::new());
        let mut add = |name: &str, help: &str, series: &[(String, f64)]| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
            text.extend(series.iter().map(|(labels, value)| format!("{name}{labels} {value}\n")));
        };
        let counts = [
            ("samples_total", "Samples taken in.", profile.samples),
            ("samples_lost_total", "Samples dropped because the buffer was full.", self.lost),
            ("vms", "VMs being sampled.", recorder.vms.len() as u64),
            ("vms_attached_total", "VMs attached to.", recorder.attached),
            ("vms_left_out_total", "VMs found that could not be sampled.", recorder.left_out),
            ("profiles_total", "Profiles served.", self.profiles),
            ("profiles_resampled_total", "Profiles whose rare stacks were thinned out to fit a store.", self.resampled),
            ("profiles_under_way", "Profiles being recorded.", under_way as u64),
            ("requests_refused_total", "Requests answered with an error.", refused),
        ];
        for (name, help, count) in counts {
            add(&format!("beamsight_{name}"), help, &[(String::new(), count as f64)]);
        }
        let reason = |stop: &Stop| {
            let labels = format!("{{reason=\"{}\"}}", format!("{stop:?}").to_snake_case());
            let in_profiles = if *stop == Stop::ProfileFull { self.leaf_only_samples } else { 0 };
            (labels, (profile.cut_short.get(stop).unwrap_or(&0) + in_profiles) as f64)
        };
        let reasons = Vec::from_iter(Stop::ALL.iter().map(reason));
        add("beamsight_samples_cut_short_total", "Samples whose stack is less than whole.", &reasons);
        let version = format!("{{version=\"{}\"}}", env!("CARGO_PKG_VERSION"));
        add("beamsight_build_info", "The version, as a label.", &[(version, 1.0)]);
        if let Ok(own) = Process::myself().and_then(|process| process.stat()) {
            let seconds = (own.utime + own.stime) as f64 / procfs::ticks_per_second() as f64;
            add("process_cpu_seconds_total", "CPU time, without that of eBPF.", &[(String::new(), seconds)]);
            let bytes = (own.rss * procfs::page_size()) as f64;
            add("process_resident_memory_bytes", "Resident memory, without eBPF maps.", &[(String::new(), bytes)]);
        }
        text
    }
}
