//! What tells a process from its neighbours, such as its arguments and its container.

use super::LiveProcess;
use std::io::Read;

impl LiveProcess {
    /// The start of a file in its folder of `/proc`. Empty if that cannot be read.
    pub(super) fn text(&self, name: &str) -> String {
        let mut bytes = Vec::new();
        let _ = self.folder.open_relative(name).map(|file| file.take(1 << 20).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into()
    }
}

/// Docker, containerd, CRI-O and Podman all name a container's cgroup by its id of 64 hex digits.
pub(super) fn container(cgroups: &str) -> Option<String> {
    let id = cgroups.rsplit(|character: char| !character.is_ascii_hexdigit()).find(|part| part.len() == 64)?;
    Some(id[..12].into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_container_is_known_by_its_cgroup() {
        let id = "0123456789abcdef".repeat(4);
        let paths = [
            format!("0::/system.slice/docker-{id}.scope\n"),
            format!("4:cpu:/docker/{id}\n0::/\n"),
            format!("0::/kubepods.slice/kubepods-pod7f3a_11.slice/cri-containerd-{id}.scope\n"),
        ];
        assert!(paths.iter().all(|path| super::container(path).as_deref() == Some("0123456789ab")));
        assert_eq!(super::container("0::/system.slice/rabbitmq-server.service\n"), None);
    }
}
