//! `/metrics`, in Prometheus's text format. No name or other text from a target appears in it.

use super::memory::MemoryMetrics;
use super::page::Page;
use super::push::Pusher;
use beamsight_engine::recorder::Recorder;
use beamsight_unwinder::Stop;
use heck::ToSnakeCase;
use procfs::process::Process;

/// The counters that the recorder does not keep itself.
#[derive(Default)]
pub(super) struct Metrics {
    /// How many profiles have been served.
    pub profiles: u64,
    /// How many profiles were resampled, because they were too large for a store.
    pub resampled: u64,
    /// Samples of which a profile kept only the leaf, because it had reached its limit on frames.
    pub leaf_only_samples: u64,
    /// The highest count of lost samples so far. The recorder's own count can fall, since a sample that the kernel is
    /// still walking counts as lost for a moment, and a Prometheus counter must never fall.
    lost: u64,
    memory: MemoryMetrics,
}

impl Metrics {
    /// The whole page. `under_way` counts the profiles being recorded, and `refused` the error responses so far.
    pub fn text(&mut self, recorder: &mut Recorder, under_way: usize, refused: u64, pusher: Option<&Pusher>) -> String {
        recorder.update_losses();
        self.lost = self.lost.max(recorder.profile.lost);
        let profile = &recorder.profile;
        let mut page = Page::default();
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
            page.add(&format!("beamsight_{name}"), help, count as f64);
        }

        let name = "beamsight_samples_cut_short_total";
        page.describe(name, "Samples whose stack is less than whole.");
        for stop in Stop::ALL.iter() {
            let mut count = profile.cut_short.get(stop).copied().unwrap_or(0);
            if *stop == Stop::ProfileFull {
                count += self.leaf_only_samples;
            }
            page.add_labelled(name, &[("reason", &format!("{stop:?}").to_snake_case())], count as f64);
        }

        pusher.iter().for_each(|pusher| pusher.add_metrics(&mut page));

        let name = "beamsight_build_info";
        page.describe(name, "The version, as a label.");
        page.add_labelled(name, &[("version", env!("CARGO_PKG_VERSION"))], 1.0);

        if let Ok(stat) = Process::myself().and_then(|process| process.stat()) {
            let seconds = (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64;
            page.add("process_cpu_seconds_total", "CPU time, without that of eBPF.", seconds);
            let bytes = (stat.rss * procfs::page_size()) as f64;
            page.add("process_resident_memory_bytes", "Resident memory, without eBPF maps.", bytes);
        }
        page.0 + self.memory.text(&mut recorder.vms)
    }
}
