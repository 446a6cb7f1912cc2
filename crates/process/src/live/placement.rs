//! Tells what a process is deployed as: which Kubernetes pod, or which systemd service.

use super::LiveProcess;
use crate::target::Target;
use std::io::Read;
use std::path::Path;

/// The longest name of a host, a pod or a unit.
const MAX_NAME_BYTES: u64 = 255;
const NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// All texts are as the process has them, and are not yet fit to be shown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub pod: Option<Pod>,
    /// Without its `.service`.
    pub unit: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    /// Its host name, which is its own name unless its specification gives another, or shares the node's network.
    pub name: String,
    /// `None` if the pod has no service account mounted.
    pub namespace: Option<String>,
}

impl LiveProcess {
    /// This asks no server, and reads no environment, which may hold secrets and which a Ruby's title overwrites.
    pub fn placement(&self) -> Placement {
        let line = |path: &str| {
            let mut text = String::new();
            self.open_in_root(Path::new(path))?.take(MAX_NAME_BYTES).read_to_string(&mut text).ok()?;
            Some(text.lines().next()?.trim().to_owned()).filter(|line| !line.is_empty())
        };
        let (cgroups, namespace) = (self.text("cgroup"), line(NAMESPACE_FILE));
        // From another cgroup namespace, the part of the path that the two processes share is hidden.
        let is_in_pod = namespace.is_some() || cgroups.contains("kubepods") || has_pod_id(&cgroups);
        let pod = is_in_pod.then(|| line("/etc/hostname")).flatten().map(|name| Pod { name, namespace });
        Placement { pod, unit: unit(&cgroups).filter(|_| self.container().is_none()) }
    }
}

/// Whether a cgroup is named `pod` and then a UUID.
fn has_pod_id(cgroups: &str) -> bool {
    let is_uuid = |id: &str| id.len() == 36 && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    cgroups.split('/').any(|name| name.strip_prefix("pod").is_some_and(is_uuid))
}

/// A service counts only if it is the process's own cgroup. Further up are those of user sessions and of runtimes.
fn unit(cgroups: &str) -> Option<String> {
    cgroups.lines().find_map(|line| line.rsplit('/').next()?.strip_suffix(".service")).map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_and_a_pod_are_known_by_their_cgroups() {
        assert_eq!(unit("3:cpu:/\n0::/system.slice/shop.service\n").as_deref(), Some("shop"));
        assert_eq!(unit("0::/user.slice/user@1000.service/app.slice/terminal.scope\n"), None);
        assert!(has_pod_id("0::/../../pod0e1f6a2c-77aa-4b1e-9c3d-5a6b7c8d9e0f/4f\n"));
        assert!(!has_pod_id("0::/machine.slice/podman-12.scope\n"));
    }
}
