//! What tells a target from its neighbours: its arguments, its container, and the pid that it knows itself by.

use super::Target;
use std::io::Read;

impl Target {
    fn text(&self, name: &str) -> String {
        let mut bytes = Vec::new();
        let _ = self.folder.open_relative(name).map(|file| file.take(1 << 20).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into()
    }

    /// The argument that follows any of `flags`.
    pub fn argument_after(&self, flags: &[&str]) -> Option<String> {
        let arguments = self.text("cmdline");
        let value = arguments.split('\0').skip_while(|argument| !flags.contains(argument)).nth(1)?;
        Some(value.chars().take(255).collect())
    }

    pub fn container(&self) -> Option<String> {
        container(&self.text("cgroup"))
    }

    /// How many KiB of libraries and compiled code it has mapped.
    pub fn code_size(&self) -> Option<u64> {
        self.text("status").split_once("VmLib:")?.1.split_whitespace().next()?.parse().ok()
    }

    /// Its pid in its own namespace.
    pub fn own_pid(&self) -> u32 {
        let nested = self.folder.status().ok().and_then(|status| status.nspid?.pop());
        nested.map_or(self.pid, |pid| pid as u32)
    }
}

/// Docker, containerd, CRI-O and Podman all name a container's cgroup by its id of 64 hex digits.
fn container(cgroups: &str) -> Option<String> {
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
