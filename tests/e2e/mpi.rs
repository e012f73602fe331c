//! Open MPI runs from the files that `belay wait` writes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::groups_lab::spec;
use crate::planes::{allow_privileged, link, start};
use crate::workload::{Tenant, bare_pod};
use lab::{Lab, Run, WITNESS, eventually, repo, secs, tools};

const PODS: [&str; 3] = ["p0", "p1", "p2"];
/// The size of the array in `allreduce.c`.
const BYTES: u64 = 4 << 20;
/// Stands in for ssh: each pod's main process runs what arrives on a port.
const REMOTE_SHELL: &str = "#!/bin/sh\nhost=$1; shift; echo \"$*\" | /bin/nc \"$host\" 2222\n";
/// What the lab needs beside the documented command, and a value of the user's own that only the launcher has.
const LAB_SETTINGS: &str = "export MPIEXEC_TIMEOUT=180 OMPI_MCA_plm_rsh_agent=/job/rsh \
                            OMPI_MCA_plm_rsh_no_tree_spawn=1 OMPI_MCA_mpi_yield_when_idle=1 \
                            OMPI_MCA_hwloc_base_binding_policy=none MASTER_PORT=23456";

/// The first block of code under the heading "Open MPI".
fn documented_command() -> String {
    let page = fs::read_to_string(repo("docs/launchers.md")).unwrap();
    let mut paragraphs = page.split_once("## Open MPI\n").unwrap().1.split("\n\n");
    paragraphs.find(|paragraph| paragraph.starts_with("    ")).unwrap().into()
}

#[test]
#[ignore = "slow: run by make test-long"]
fn open_mpi_runs_an_allreduce_over_the_plane_and_every_rank_gets_the_variables() {
    tools::script("tools").arg("mpi").run().ok();
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "open-mpi");
    allow_privileged(&tenant);
    let job = lab.witness().join("mpi");
    fs::create_dir_all(&job).unwrap();
    let mut compile = Command::new("mpicc");
    compile.args(["-Wall", "-Werror", "-o"]).arg(job.join("allreduce")).arg(repo("tests/e2e/allreduce.c")).run().ok();
    fs::write(job.join("rsh"), REMOTE_SHELL).unwrap();
    for path in [job.join("rsh"), job.join("allreduce"), job] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    // The pods borrow this machine's Open MPI, which spares each node the import of an image.
    let mut pod = bare_pod("p0", "")["spec"].take();
    let borrowed = ["/usr", "/lib", "/lib64", "/etc/alternatives", "/etc/openmpi"].into_iter();
    let mounts = borrowed.filter(|path| Path::new(path).exists()).map(|path| (path.to_owned(), path));
    for (index, (source, target)) in mounts.chain([(format!("{WITNESS}/mpi"), "/job")]).enumerate() {
        let name = format!("borrowed-{index}");
        pod["volumes"].as_array_mut().unwrap().push(json!({"name": name, "hostPath": {"path": source}}));
        let mount = json!({"name": name, "mountPath": target, "readOnly": true});
        pod["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(mount);
    }
    pod["containers"][0]["command"] = json!(["/bin/nc", "-ll", "-p", "2222", "-e", "/bin/sh"]);
    pod["containers"][0]["env"] = json!([{"name": "TMPDIR", "value": "/dev/shm"}, {"name": "HOME", "value": "/dev/shm"}, {"name": "PATH", "value": "/bin:/usr/bin"}]);
    let more = json!({"spec": {"volumes": pod["volumes"], "containers": pod["containers"]}});
    start(&tenant, &["n1", "n2", "n3"], "--plane data", &more);
    let table = tenant.group(&PODS);
    for pod in PODS {
        lab.await_pod(&tenant.at(pod));
        let listening = || lab.sh_in_pod_network(&tenant.at(pod), "ss -Hltn sport 2222").ok().contains("2222");
        eventually("the remote shell listens", secs(60), listening);
    }

    let sent = |nic| PODS.map(|pod| link(&tenant, pod, nic)["stats64"]["tx"]["bytes"].as_u64().unwrap());
    let before = [sent("data"), sent("eth0")];
    let run = format!("{LAB_SETTINGS}\n{}", documented_command().replace("PROGRAM", "/job/allreduce"));
    let output = lab.exec(&tenant.at("p0"), "main", &["/bin/sh", "-ec", &run]).ok();
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort();
    let master = table["peers"][0]["planes"]["data"]["ips"][0].as_str().unwrap();
    let variables = format!("{master} 23456 =data AF_INET data");
    assert_eq!(lines, [0, 1, 2].map(|rank| format!("rank {rank} on p{rank}: sum 6, with {variables}")));
    let after = [sent("data"), sent("eth0")];
    for rank in 0..3 {
        let [plane, primary] = [0, 1].map(|nic| after[nic][rank] - before[nic][rank]);
        assert!(plane >= BYTES && primary < BYTES / 100, "rank {rank} sent {plane} on the plane, {primary} on eth0");
    }
}
