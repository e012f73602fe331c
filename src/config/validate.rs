//! The rules that span several keys: names, and which keys each mode takes.

use super::values::check_link_name;
use super::{Config, Plane, PlaneMode};

const MAX_PLANES: usize = 256;
const MAX_POOLS: usize = 1024;
const MAX_POD_CIDRS: usize = 256;
const MAX_SEAL_ALLOWS: usize = 64;
/// How many problems are reported at a time.
const MAX_FINDINGS: usize = 100;

/// What is wrong so far, as pairs of a key and a message.
#[derive(Default)]
pub(super) struct Findings(pub Vec<(String, String)>);

impl Findings {
    pub fn add(&mut self, key: impl Into<String>, message: impl Into<String>) {
        if self.0.len() < MAX_FINDINGS {
            self.0.push((key.into(), message.into()));
        }
    }
}

/// Everything that is wrong with `config`.
pub(super) fn validate(config: &Config) -> Findings {
    let mut found = Findings::default();
    if !config.fencing.watchdog.is_absolute() {
        found.add("fencing.watchdog", "the path is not absolute; write one such as /dev/watchdog");
    }
    if config.fencing.seal.allows.len() > MAX_SEAL_ALLOWS {
        found.add("fencing.sealAllows", format!("it opens over {MAX_SEAL_ALLOWS} ports and subnets; list fewer"));
    }
    if config.planes.len() > MAX_PLANES {
        found.add("planes", format!("there are {} planes; keep at most {MAX_PLANES}", config.planes.len()));
    } else if config.planes.iter().map(|plane| plane.pools.len()).sum::<usize>() > MAX_POOLS {
        found.add("planes", format!("they have over {MAX_POOLS} pools in all; list fewer"));
    } else if config.pod_cidrs.len() > MAX_POD_CIDRS {
        found.add("podCIDRs", format!("there are over {MAX_POD_CIDRS}; list the cluster's prefixes, not each node's"));
    } else {
        for (index, plane) in config.planes.iter().enumerate() {
            let mut report = |key: &str, message: String| found.add(format!("planes[{index}].{key}"), message);
            names(plane, &config.planes[..index], &mut report);
            keys(plane, &mut report);
        }
        super::addressing::validate(config, &mut found);
    }
    found
}

fn names(plane: &Plane, earlier: &[Plane], report: &mut impl FnMut(&str, String)) {
    let name = &plane.name;
    let (key, rename) = match plane.interface {
        Some(_) => ("interface", ""),
        None => ("name", ", or set `interface`"),
    };
    if !is_dns_label(name) {
        report("name", format!("`{name}` is no plane name; use up to 63 lower-case letters, digits and inner dashes"));
    } else if earlier.iter().any(|other| other.name == *name) {
        report("name", format!("an earlier plane is also called `{name}`; rename one"));
    } else if let Some(interface) = plane.named_interface() {
        if let Err(message) = check_link_name(interface) {
            report(key, format!("{message}{rename}"));
        } else if interface == "eth0" {
            report(key, format!("eth0 is the pod's primary NIC; choose another name{rename}"));
        } else if let Some(other) = earlier.iter().find(|other| other.named_interface() == Some(interface)) {
            // Two pods may well get the same `net1` from different Multus networks.
            if plane.mode.is_made() || other.mode.is_made() {
                report(
                    key,
                    format!("plane {} also names its NIC `{interface}`; choose another name{rename}", other.name),
                );
            }
        }
    }
    for (index, namespace) in plane.namespaces.iter().enumerate() {
        if namespace != "*" && !is_dns_label(namespace) {
            let message = format!("`{namespace}` is no namespace; list whole names, as in [a, b], or \"*\" for all");
            report(&format!("namespaces[{index}]"), message);
        }
    }
    if let Some(network) = &plane.network {
        let (namespace, name) = network.split_once('/').unwrap_or(("default", network));
        if !is_dns_label(namespace) || !name.split('.').all(is_dns_label) {
            report("network", format!("`{network}` is no Multus network; write `name` or `namespace/name`"));
        }
    }
}

fn keys(plane: &Plane, report: &mut impl FnMut(&str, String)) {
    let mode = plane.mode;
    let (adopt, host, made) = (mode == PlaneMode::Adopt, mode == PlaneMode::Host, mode.is_made());
    let unused = [
        ("parent", adopt && !plane.parent.is_empty(), "choose the pod's NIC by `network`, `interface` or `subnet`"),
        ("vlan", adopt && plane.vlan.is_some(), "set the VLAN where the NIC is made"),
        ("mtu", (adopt || host) && plane.mtu.is_some(), "set the MTU where the NIC is made"),
        ("network", !adopt && plane.network.is_some(), "remove it, or use mode adopt"),
        ("interface", host && plane.interface.is_some(), "name the node's NIC with `parent`"),
        ("gateway", host && !plane.gateway.is_empty(), "set up routes on the node"),
        ("routes", host && !plane.routes.is_empty(), "set up routes on the node"),
        ("addresses", !made && plane.addresses.is_some(), "its NICs come with their addresses"),
        ("exclude", !made && !plane.exclude.is_empty(), "its NICs come with their addresses"),
        ("pools", !made && !plane.pools.is_empty(), "its NICs come with their addresses"),
        ("isolation", !made && plane.isolation.is_some(), "Belay filters only the NICs that it makes"),
    ];
    for (key, _, fix) in unused.into_iter().filter(|(_, unused, _)| *unused) {
        report(key, format!("mode {mode} takes no `{key}`; {fix}"));
    }
    if plane.parent.is_empty() && (made || (host && plane.subnet.is_empty())) {
        report("parent", format!("mode {mode} needs the node's NIC; add a line such as `parent: eth1`"));
    }
    for (key, _) in [("exclude", plane.exclude.len()), ("pools", plane.pools.len())].iter().filter(|it| it.1 > 0) {
        if made && plane.is_derived() {
            let why = "addresses are derived here, as they are by default once podCIDRs is set";
            report(key, format!("{why}, and those cannot have `{key}`; add `addresses: claimed`"));
        }
    }
    if plane.subnet.is_empty() && plane.pools.is_empty() && made {
        report("subnet", format!("mode {mode} needs a subnet; add a line such as `subnet: 172.20.0.0/16`"));
    }
    let mut subnets = plane.pools.iter().flat_map(|pool| &pool.subnet).chain(&plane.subnet);
    if plane.mtu.is_some_and(|mtu| mtu < 1280) && subnets.any(|subnet| subnet.addr().is_ipv6()) {
        report("mtu", "it is too small for IPv6; write at least 1280".into());
    }
}

/// Whether `name` is a DNS label, as Kubernetes wants of a namespace or a Service.
pub(crate) fn is_dns_label(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&name.len()) && name.bytes().all(allowed) && !name.starts_with('-') && !name.ends_with('-')
}
