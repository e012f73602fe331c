//! `host` planes, for pods that share the node's namespace.

use belay::nic::{self, Fault, NicError, Nics, PodNics, Sandbox};

use crate::net::*;

const HOST: &str = "name: fabric, mode: host, subnet: 192.168.50.0/24";

fn configure(node: &Ns, plane: &str) -> Result<Nics, NicError> {
    let config = config(&[plane]);
    node.block_on(async {
        let sandbox = Sandbox::open(node.pid()).await?;
        nic::configure(
            &sandbox,
            &config,
            "cluster",
            &nic::PodInfo { namespace: "team".into(), ..Default::default() },
            &names(&config),
        )
        .await
    })
}

#[test]
fn pods_get_the_nodes_address_and_the_node_never_changes() {
    let switch = Switch::new();
    let [n1, n2] = [("n1", "ens1"), ("n2", "enp7")].map(|(node, nic)| switch.machine(node, &["eth0", nic]));
    n1.ip("addr add 192.168.50.1/24 dev ens1; addr add 192.168.60.1/24 dev ens1; addr add 10.0.0.1/24 dev eth0");
    n2.ip("addr add 192.168.50.2/24 dev enp7");
    let state = || (n1.snapshot(), n1.sysctl("ipv4/conf/ens1/arp_ignore"), n1.sysctl("ipv4/conf/ens1/rp_filter"));
    let before = state();

    let nics = [&n1, &n1, &n2].map(|node| configure(node, HOST).unwrap());
    let seen = serde_json::json!({"interface": "ens1", "ips": ["192.168.50.1"], "mac": n1.link("ens1")["address"], "mtu": 9000});
    assert_eq!(serde_json::to_value(&nics[0]["fabric"]).unwrap(), seen);
    assert_eq!(configure(&n1, "name: fabric, mode: host, parent: ens1").unwrap()["fabric"].ips.len(), 2);

    let members = [0, 1, 2].map(|rank| PodNics { pod: ["a", "b", "c"][rank], nics: &nics[rank] });
    let (planes, sandbox) = (["fabric".to_owned()], n1.block_on(Sandbox::open(n1.pid())).unwrap());
    nic::check_group(&config(&[HOST]), &planes, members).unwrap();
    n1.block_on(nic::probe(&sandbox, &planes, members[0], &members[1..])).unwrap();
    n1.block_on(nic::unconfigure(&sandbox, &nics[0])).unwrap();
    assert_fault(
        configure(&n1, &DATA.replace("eth1", "ens1")),
        Fault::Incompatible,
        &["would change the node's network"],
    );
    assert_fault(configure(&n1, "name: x, mode: adopt, interface: ens1"), Fault::Incompatible, &["mode host"]);
    assert_eq!(state(), before);

    switch.0.ip("link set n2-enp7 nomaster; link set n2-eth0 nomaster");
    let probed = n1.block_on(nic::probe(&sandbox, &planes, members[0], &members[1..]));
    assert_fault(probed, Fault::DeadPath, &["plane fabric", "from a (192.168.50.1) to c (192.168.50.2)"]);
}

#[test]
fn two_nodes_with_one_address_are_a_duplicate() {
    let switch = Switch::new();
    let nics = ["n1", "n2"].map(|name| {
        let node = switch.machine(name, &["eth1"]);
        node.ip("addr add 192.168.50.1/24 dev eth1");
        configure(&node, HOST).unwrap()
    });
    let members = [PodNics { pod: "a", nics: &nics[0] }, PodNics { pod: "b", nics: &nics[1] }];
    let checked = nic::check_group(&config(&[HOST]), &["fabric".into()], members);
    assert_fault(checked, Fault::DuplicateAddress, &["a and b both have 192.168.50.1"]);
}

#[test]
fn a_host_plane_needs_a_host_network_pod_and_an_address() {
    let switch = Switch::new();
    let node = switch.machine("n1", &["eth1"]);
    assert_fault(
        configure(&node, &format!("{HOST}, parent: eth1")),
        Fault::Parent,
        &["no address in 192.168.50.0/24 on eth1"],
    );
    Pod::new("a", &node, "10.244.1.2").refuses(&config(&[HOST]), Fault::Incompatible, &["hostNetwork: true"]);
}
