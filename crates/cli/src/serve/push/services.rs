//! Tells which service a VM's samples are filed under.

use beamsight_engine::attached::AttachedVm;
use beamsight_process::{Placement, Pod};
use beamsight_profile::{OsProcess, printable};
use foldhash::HashMap;

/// The characters from which Kubernetes draws the endings of pods' names (apimachinery/pkg/util/rand).
const GENERATED: &str = "bcdfghjklmnpqrstvwxz2456789";

/// The VMs of one push. Several have the same only if nothing tells them apart but their pids, as with a server's workers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Service {
    pub name: String,
    pub runtime: String,
    pub node: Option<String>,
    pub container: Option<String>,
    pub pod: Option<String>,
    pub namespace: Option<String>,
}

impl Service {
    /// Its name is the first of these that stays the same from one start to the next.
    fn new(vm: &OsProcess, Placement { pod, unit }: &Placement) -> Self {
        let node = vm.node.as_deref().and_then(|node| node.split('@').next());
        let workload = pod.as_ref().map(|pod| workload(&pod.name));
        let known = [node, workload, unit.as_deref(), vm.container.as_deref()];
        let kind = vm.runtime.split(' ').next().unwrap_or_default().to_lowercase();
        Self {
            name: known.into_iter().flatten().find(|name| !name.is_empty()).map_or(kind, printable),
            runtime: vm.runtime.clone(),
            node: vm.node.clone(),
            container: vm.container.clone(),
            pod: pod.as_ref().map(|pod| printable(&pod.name)),
            namespace: pod.as_ref().and_then(|Pod { namespace, .. }| namespace.as_deref()).map(printable),
        }
    }
}

/// A pod's name without what a Deployment, a DaemonSet or a StatefulSet has added to its own.
fn workload(pod: &str) -> &str {
    fn without(name: &str, is_ending: impl Fn(&str) -> bool) -> Option<&str> {
        name.rsplit_once('-').filter(|(_, ending)| is_ending(ending)).map(|(rest, _)| rest)
    }
    let is_generated = |ending: &str| ending.chars().all(|character| GENERATED.contains(character));
    match without(pod, |ending| ending.len() == 5 && is_generated(ending)) {
        Some(owner) => {
            without(owner, |ending| (6..=10).contains(&ending.len()) && is_generated(ending)).unwrap_or(owner)
        }
        None => without(pod, |ending| ending.parse::<u16>().is_ok()).unwrap_or(pod),
    }
}

/// Where each VM is deployed, which can only be read while it lives.
#[derive(Default)]
pub(super) struct Services {
    /// By pid, with the VM's serial number.
    placements: HashMap<u32, (u64, OsProcess, Placement)>,
}

impl Services {
    /// Reads those of `vms` that are new.
    pub fn note(&mut self, vms: &[AttachedVm]) {
        for vm in vms {
            if self.placements.get(&vm.target.pid).is_none_or(|(serial, ..)| *serial != vm.serial) {
                self.placements.insert(vm.target.pid, (vm.serial, (*vm.os_process).clone(), vm.target.placement()));
            }
        }
    }

    pub fn keep_only(&mut self, vms: &[AttachedVm]) {
        self.placements.retain(|_, (serial, ..)| vms.iter().any(|vm| vm.serial == *serial));
    }

    /// A fork that has not been attached to is where its ancestor is, if all VMs that can be that agree.
    pub fn of(&self, vm: &OsProcess) -> Service {
        let of_ancestor = || {
            let is_alike = |other: &OsProcess| OsProcess { pid: vm.pid, ..other.clone() } == *vm;
            let mut alike = self.placements.values().filter(|(_, other, _)| is_alike(other)).map(|(.., it)| it);
            alike.next().filter(|first| alike.all(|other| other == *first))
        };
        let own = self.placements.get(&vm.pid).map(|(.., placement)| placement);
        Service::new(vm, own.or_else(of_ancestor).unwrap_or(&Placement::default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_keeps_its_name_from_one_start_to_the_next() {
        let pods = ["shop-web-7d9c6b5f44-x2k8p", "shop-web-x2k8p", "shop-web-12", "shop-web"];
        assert_eq!(pods.map(workload), ["shop-web"; 4]);

        let mut vm = OsProcess { runtime: "Ruby 3.4".into(), ..OsProcess::default() };
        let mut placement = Placement::default();
        let mut names = vec![Service::new(&vm, &placement).name];
        placement.unit = Some("mailer".into());
        names.push(Service::new(&vm, &placement).name);
        placement.pod = Some(Pod { name: pods[0].into(), namespace: None });
        names.push(Service::new(&vm, &placement).name);
        vm.node = Some("rabbit@10.0.0.7".into());
        names.push(Service::new(&vm, &placement).name);
        assert_eq!(names, ["ruby", "mailer", "shop-web", "rabbit"]);
    }
}
