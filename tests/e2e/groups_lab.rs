//! The cluster that the tests of groups and planes share.

use lab::Spec;

pub const CONFIG: &str = r#"
podCIDRs: [10.244.0.0/16]
planes:
  - {name: data, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16, namespaces: ["*"]}
  - {name: six, mode: macvlan, parent: eth2, subnet: "fd00:20::/64", namespaces: ["*"]}
  - {name: private, mode: macvlan, parent: eth1, subnet: 172.21.0.0/16, namespaces: [someone-else]}
  - {name: orphan, mode: macvlan, parent: eth9, subnet: 172.22.0.0/16, namespaces: ["*"]}
  - {name: fast, mode: adopt, network: fast-net, namespaces: ["*"]}
  - {name: fabric, mode: host, subnet: 10.78.0.0/24, namespaces: ["*"]}
  # The MAC is that of eth2 on n1, which is on another network than the other nodes' eth1.
  - {name: miscabled, mode: macvlan, parent: ["02:77:00:00:02:01", eth1], subnet: 172.23.0.0/16, namespaces: ["*"]}
  - &rail
    name: rail0
    mode: macvlan
    parent: eth2
    subnet: [172.24.0.0/13, "fd00:24::/64"]
    range: [172.24.0.0/16, "fd00:24::/112"]
    namespaces: ["*"]
  - {<<: *rail, name: rail1, range: [172.25.0.0/16, "fd00:24::1:0/112"]}
  - {<<: *rail, name: rail2, range: [172.26.0.0/16, "fd00:24::2:0/112"]}
  - {<<: *rail, name: rail3, range: [172.27.0.0/16, "fd00:24::3:0/112"]}
  - {<<: *rail, name: rail4, range: [172.28.0.0/16, "fd00:24::4:0/112"]}
  - {<<: *rail, name: rail5, range: [172.29.0.0/16, "fd00:24::5:0/112"]}
  - {<<: *rail, name: rail6, range: [172.30.0.0/16, "fd00:24::6:0/112"]}
  - {<<: *rail, name: rail7, range: [172.31.0.0/16, "fd00:24::7:0/112"]}
"#;

pub fn spec() -> Spec {
    Spec::new("groups").dual_stack().data_addresses().install(CONFIG)
}
