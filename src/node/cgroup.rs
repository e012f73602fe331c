//! Finds a process's pod in the paths of its cgroups. Pure.

/// Where a process runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// In the pod with this UID.
    Pod(String),
    /// In a static pod, whose cgroup names a hash and not the UID of any object in the API.
    StaticPod(String),
    /// Outside any pod, or in the agent's own.
    Node,
}

/// Where the process runs whose `/proc/PID/cgroup` is `theirs`. `ours` is the agent's own.
///
/// Only the part of a path below its fork from the agent's counts. That is all that a private cgroup namespace
/// shows, and it leaves out the outer pod of a node that is itself a container. In that part the outermost pod
/// counts, because a container may name the cgroups below its own as it likes.
pub fn origin(theirs: &str, ours: &str) -> Result<Origin, String> {
    let mut found = None;
    for (hierarchy, path) in paths(theirs) {
        let own = paths(ours).find(|(other, _)| *other == hierarchy).map_or("", |(_, path)| path);
        let shared = path.split('/').zip(own.split('/')).take_while(|(one, other)| one == other).count();
        let Some(origin) = path.split('/').skip(shared).find_map(pod_in) else { continue };
        if found.get_or_insert_with(|| origin.clone()) != &origin {
            return Err("its cgroups name more than one pod".into());
        }
    }
    match paths(theirs).next() {
        Some(_) => Ok(found.unwrap_or(Origin::Node)),
        None => Err("it is in no cgroup".into()),
    }
}

fn paths(cgroups: &str) -> impl Iterator<Item = (&str, &str)> {
    cgroups.lines().filter_map(|line| {
        let (hierarchy, rest) = line.split_once(':')?;
        Some((hierarchy, rest.split_once(':')?.1))
    })
}

/// Reads `pod<UID>` from the cgroupfs driver, and `kubepods-<QOS>-pod<UID>.slice` from the systemd driver, which
/// writes `_` for `-`. A runtime on the one driver under a kubelet on the other adds `:<runtime>:<container>`.
fn pod_in(segment: &str) -> Option<Origin> {
    let uid = match segment.split(':').next()?.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1.replace('_', "-"),
        None => segment.strip_prefix("pod")?.to_owned(),
    };
    let hex = uid.chars().all(|letter| letter.is_ascii_hexdigit() || letter == '-');
    match uid.split('-').map(str::len).collect::<Vec<_>>()[..] {
        [8, 4, 4, 4, 12] if hex => Some(Origin::Pod(uid)),
        [length] if hex && length >= 32 => Some(Origin::StaticPod(uid)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "2c48913c-b29f-11e7-9350-020968147796";
    const OTHER: &str = "72f7f152-440c-66ac-9084-e0fc1d8a910c";

    /// Fills in the pod under test (`$P`) and another (`$O`); `%` stands for the systemd driver's spelling.
    fn fill(text: &str) -> String {
        let text = text.replace("$P", UID).replace("$O", OTHER);
        text.replace("%P", &UID.replace('-', "_")).replace("%O", &OTHER.replace('-', "_"))
    }

    fn v2(theirs: &str, ours: &str) -> Result<Origin, String> {
        origin(&fill(&format!("0::{theirs}\n")), &fill(&format!("0::{ours}\n")))
    }

    #[test]
    fn every_driver_and_runtime_names_the_pod_on_v1_and_v2() {
        let paths = [
            "/kubepods/pod$P/9bca8d63",
            "/kubepods/burstable/pod$P/9bca8d63",
            "/kubepods/besteffort/pod$P/crio-9bca8d63",
            "/kubepods.slice/kubepods-pod%P.slice/cri-containerd-9bca8d63.scope",
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod%P.slice/cri-containerd-9bca8d63.scope",
            "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod%P.slice/crio-9bca8d63.scope/container",
            "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod%P.slice/cri-containerd-9bca8d63.scope",
            "/system.slice/containerd.service/kubepods-burstable-pod%P.slice:cri-containerd:9bca8d63",
        ];
        let agents = ["/system.slice/belay.service", "/kubepods/burstable/pod$O/1", "/"];
        for (path, agent) in paths.iter().flat_map(|path| agents.map(|agent| (path, agent))) {
            assert_eq!(v2(path, agent), Ok(Origin::Pod(UID.into())), "{path}");
            let v1 = |path| fill(&format!("9:rdma:/\n4:cpu,cpuacct:{path}\n1:name=systemd:{path}\n0::/\n"));
            assert_eq!(origin(&v1(path), &v1(&agent)), Ok(Origin::Pod(UID.into())), "{path}");
        }
    }

    #[test]
    fn a_private_cgroup_namespace_shows_enough() {
        let pod = Ok(Origin::Pod(UID.into()));
        assert_eq!(v2("/../../kubepods-burstable-pod%P.slice/cri-containerd-9b.scope", "/"), pod);
        assert_eq!(v2("/../../../besteffort/pod$P/9b", "/"), pod);
        assert_eq!(v2("/../../../../user.slice/session-1.scope", "/"), Ok(Origin::Node));
        assert_eq!(v2("/../cri-containerd-keeper.scope", "/"), Ok(Origin::Node));
        assert_eq!(v2("/", "/"), Ok(Origin::Node));
    }

    #[test]
    fn the_node_and_the_agents_own_pod_are_no_callers_pod() {
        let agent = "/kubepods/burstable/pod$O/agent";
        for path in [agent, "/kubepods/burstable/pod$O/keeper", "/system.slice/podman.service", "/podcast", "/"] {
            assert_eq!(v2(path, agent), Ok(Origin::Node), "{path}");
        }
    }

    #[test]
    fn a_cgroup_that_a_container_names_after_another_pod_counts_for_nothing() {
        let agent = "/kubepods/pod$O/agent";
        assert_eq!(v2("/kubepods/pod$P/9b/kubepods/pod$O/agent", agent), Ok(Origin::Pod(UID.into())));
    }

    #[test]
    fn a_node_that_is_itself_a_pod_sees_its_own_pods() {
        let agent = "/kubepods/pod$O/node/system.slice/belay.service";
        assert_eq!(v2("/kubepods/pod$O/node/kubepods/pod$P/9b", agent), Ok(Origin::Pod(UID.into())));
    }

    #[test]
    fn a_static_pod_is_not_the_node() {
        let hash = "5e1f0a9c".repeat(4);
        assert_eq!(v2(&format!("/kubepods/burstable/pod{hash}/9b"), "/"), Ok(Origin::StaticPod(hash)));
    }

    #[test]
    fn hierarchies_that_disagree_or_are_missing_identify_nobody() {
        assert!(origin(&fill("2:cpu:/kubepods/pod$P/1\n1:memory:/kubepods/pod$O/1\n"), "2:cpu:/\n").is_err());
        assert!(origin("", "0::/\n").is_err());
    }
}
