//! Tells which container a process is in.

/// The length of a container's full id, in hex digits.
const ID_DIGITS: usize = 64;
/// How many of them `docker ps` shows.
const SHORT_ID_DIGITS: usize = 12;

/// The container's short id, from the text of `/proc/PID/cgroup`. Docker, containerd, CRI-O and Podman all put the full
/// id in the name of a container's cgroup.
pub(super) fn short_id(cgroups: &str) -> Option<String> {
    let id = cgroups.rsplit(|character: char| !character.is_ascii_hexdigit()).find(|part| part.len() == ID_DIGITS)?;
    Some(id[..SHORT_ID_DIGITS].into())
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
        assert!(paths.iter().all(|path| super::short_id(path).as_deref() == Some("0123456789ab")));
        assert_eq!(super::short_id("0::/system.slice/rabbitmq-server.service\n"), None);
    }
}
