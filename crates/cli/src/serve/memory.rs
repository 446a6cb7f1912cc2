//! The metrics of each VM's memory. They come from the VM's own counters, so reading them takes no sweep.

use super::page::Page;
use beamsight_engine::attached::AttachedVm;
use beamsight_process::{Residency, Target};
use beamsight_runtime::accounting::{Accounting, Totals};
use foldhash::HashMap;
use std::time::{Duration, Instant};

/// Only the VMs that were attached to first have these metrics. Each has 37 series at most.
const MAX_VMS: usize = 32;
/// The page is kept for this long, so that a flood of requests cannot keep the sampler from its samples.
const LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct MemoryMetrics {
    /// By the VM's serial number. `None` for a VM that has no accounting.
    readers: HashMap<u64, Option<Box<dyn Accounting>>>,
    last: Option<(Instant, String)>,
}

/// A metric's name, its help, and the name of the label that it has beside `os_pid`, if any.
type Metric = (&'static str, &'static str, &'static str);

const METRICS: [Metric; 7] = [
    ("beamsight_vm_memory_bytes", "What the VM has allocated, as erlang:memory/0 has it.", "class"),
    ("beamsight_vm_allocator_blocks_bytes", "What an allocator has handed out.", "allocator"),
    ("beamsight_vm_allocator_carriers_bytes", "What an allocator has from the system.", "allocator"),
    ("beamsight_vm_resource_count", "How many atoms, processes or ports there are.", "resource"),
    ("beamsight_vm_resource_limit", "How many there may be.", "resource"),
    ("beamsight_vm_resident_bytes", "The VM's resident size.", ""),
    ("beamsight_vm_cgroup_limit_bytes", "The lowest limit on memory among the VM's cgroups.", ""),
];

/// For each of [`METRICS`], the values of its label with their figures.
fn series(totals: &Totals, residency: Option<Residency>) -> [Vec<(&'static str, u64)>; 7] {
    let limits = [("atoms", totals.atoms), ("processes", totals.processes), ("ports", totals.ports)];
    let limits = limits.into_iter().filter_map(|(name, limit)| Some((name, limit?)));
    [
        totals.classes.iter().flat_map(|classes| classes.named()).collect(),
        totals.allocators.iter().map(|it| (it.name, it.blocks)).collect(),
        totals.allocators.iter().map(|it| (it.name, it.carriers)).collect(),
        limits.clone().map(|(name, it)| (name, it.count)).collect(),
        limits.map(|(name, it)| (name, it.limit)).collect(),
        residency.iter().map(|it| ("", it.total)).collect(),
        residency.iter().flat_map(|it| it.cgroup).map(|it| ("", it.limit)).collect(),
    ]
}

impl MemoryMetrics {
    pub fn text(&mut self, vms: &mut [AttachedVm]) -> &str {
        self.last.take_if(|(made, _)| made.elapsed() >= LIFETIME);
        if self.last.is_none() {
            self.last = Some((Instant::now(), self.read(vms)));
        }
        self.last.as_ref().map_or("", |(_, text)| text)
    }

    fn read(&mut self, vms: &mut [AttachedVm]) -> String {
        self.readers.retain(|serial, _| vms.iter().any(|vm| vm.serial == *serial));
        let read = |vm: &mut AttachedVm| {
            let reader = self.readers.entry(vm.serial).or_insert_with(|| vm.symbolizer.vm.accounting(&vm.target)?.ok());
            let totals = reader.as_mut()?.totals(&vm.target);
            // A VM that is just starting has no tables to find the others by, so it is searched again the next time.
            if totals.classes.is_err() && vm.target.lifetime() < Duration::from_secs(60) {
                self.readers.remove(&vm.serial);
            }
            Some((vm.target.pid().to_string(), series(&totals, vm.target.residency())))
        };
        let all = Vec::from_iter(vms.iter_mut().filter_map(read).take(MAX_VMS));
        let mut page = Page::default();
        for (index, (name, help, label)) in METRICS.into_iter().enumerate() {
            if all.iter().any(|(_, series)| !series[index].is_empty()) {
                page.describe(name, help);
            }
            for (pid, series) in &all {
                for &(value, figure) in &series[index] {
                    let labels = [("os_pid", &**pid), (label, value)];
                    page.add_labelled(name, &labels[..if label.is_empty() { 1 } else { 2 }], figure as f64);
                }
            }
        }
        page.0
    }
}
