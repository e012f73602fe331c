//! The RDMA port under each of a pod's NICs, and the pod's entry in that port's table of GIDs.
//!
//! A port's first GID ends with an ID that comes from its NIC's hardware address. That ties the two together in any
//! namespace, through bonds, and on InfiniBand.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::configure::open_netlink;
use super::netlink::Netlink;
use super::observe::Link;
use super::sandbox::off_thread_then_drop;
use super::{Fault, Nic, NicError, Nics, Sandbox};
use crate::blocking::blocking;
use crate::sys::sysfs::Sysfs;

/// How long a GID may take to follow its address. The kernel adds it from a work queue.
const GID_DELAY: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(2);
const NODE_SYSFS: &str = "/sys";
const DEVICES: &str = "class/infiniband";

/// What a program in the pod needs to use RDMA on one NIC.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rdma {
    /// The RDMA device, such as `mlx5_0`.
    pub device: String,
    /// Its port, from 1.
    pub port: u32,
    /// The index of the RoCE v2 GID of the NIC's first address. InfiniBand has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gid_index: Option<u32>,
    /// The file that a container must have to open the device. There is none until the node loads `ib_uverbs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device_file: Option<String>,
}

/// Sets [`Nic::rdma`] for each of `nics`, to what is true now. A pod that cannot have RDMA still has IP, so a GID
/// that never comes is only logged.
pub async fn with_rdma(sandbox: &Sandbox, mut nics: Nics) -> Result<Nics, NicError> {
    // The folder exists once the kernel has RDMA's core, even if every device has been moved into a pod.
    if !blocking(|| Path::new(NODE_SYSFS).join(DEVICES).exists()).await {
        nics.values_mut().for_each(|nic| nic.rdma = None);
        return Ok(nics);
    }
    let sandbox = sandbox.clone();
    off_thread_then_drop(move |mount: &mut Option<Sysfs>| {
        // A device, or one of its GIDs, may show only in its own namespace, so each side is read from within.
        let (mut ports, mut node) = (Port::all(Path::new(NODE_SYSFS)), open_netlink()?);
        sandbox.enter()?;
        *mount = Sysfs::mount().inspect_err(|error| tracing::warn!("cannot look for RDMA devices: {error}")).ok();
        let Some(sysfs) = mount.as_ref().map(Sysfs::root) else { return Ok(nics) };
        ports.extend(Port::all(&sysfs));
        // In RDMA's exclusive mode, a pod can open only the devices that were moved into it.
        ports.retain(|port| port.folder(&sysfs).exists());

        let (mut pod, deadline) = (open_netlink()?, Instant::now() + GID_DELAY);
        for (plane, nic) in &mut nics {
            let addresses = hardware_addresses(&mut pod, &mut node, &nic.interface)?;
            // A device on the pod's own link comes before one on its parent.
            let under: Vec<_> = addresses.iter().flat_map(|mac| ports.iter().filter(|port| port.serves(mac))).collect();
            let find = |nic: &Nic| under.iter().find_map(|port| port.describe(&sysfs, nic));
            nic.rdma = find(nic);
            while let (None, Some(port)) = (&nic.rdma, under.first()) {
                if Instant::now() > deadline {
                    let (device, ips) = (&port.device, super::list(&nic.ips));
                    let fix = "its table of GIDs may be full, or RoCE v2 may be switched off";
                    tracing::warn!("plane {plane}: {device} has no GID for {ips}, so that pod gets no RDMA; {fix}");
                    break;
                }
                std::thread::sleep(POLL);
                nic.rdma = find(nic);
            }
        }
        Ok(nics)
    })
    .await
}

/// Those of the pod's link, and of the node's links on which it is stacked.
fn hardware_addresses(pod: &mut Netlink, node: &mut Netlink, interface: &str) -> Result<Vec<Vec<u8>>, NicError> {
    let link = Link::named(pod, interface)
        .map_err(|error| Fault::Kernel.because(format!("cannot look up {interface}: {error}")))?;
    let lower = |link: &Link| {
        let index = link.lower.filter(|_| ["macvlan", "ipvlan", "vlan"].contains(&link.kind.as_str()))?;
        Link::at(node, index).ok()?
    };
    // The kernel stacks no more links than this.
    Ok(std::iter::successors(link, lower).take(8).map(|link| link.mac).collect())
}

/// A port of an RDMA device.
struct Port {
    device: String,
    number: u32,
    first_gid: Ipv6Addr,
    is_infiniband: bool,
}

impl Port {
    fn all(sysfs: &Path) -> Vec<Self> {
        let ports_of = |device: String| {
            let ports = sysfs.join(DEVICES).join(&device).join("ports");
            names(&ports).into_iter().filter_map(move |number| {
                let first_gid = read(ports.join(&number).join("gids/0"))?.parse().ok()?;
                let is_infiniband = match read(ports.join(&number).join("link_layer"))?.as_str() {
                    "InfiniBand" => true,
                    "Ethernet" => false,
                    // Such as AWS's EFA, which has no RoCE GID to wait for.
                    _ => return None,
                };
                Some(Self { device: device.clone(), number: number.parse().ok()?, first_gid, is_infiniband })
            })
        };
        names(&sysfs.join(DEVICES)).into_iter().flat_map(ports_of).collect()
    }

    fn folder(&self, sysfs: &Path) -> PathBuf {
        sysfs.join(format!("{DEVICES}/{}/ports/{}", self.device, self.number))
    }

    /// Whether the link with this hardware address is on the port.
    fn serves(&self, mac: &[u8]) -> bool {
        let id = &self.first_gid.octets()[8..];
        match *mac {
            [a, b, c, d, e, f] => id == [a ^ 2, b, c, 0xff, 0xfe, d, e, f],
            // IP over InfiniBand.
            _ => mac.len() == 20 && mac.ends_with(id) && !self.first_gid.is_unspecified(),
        }
    }

    /// `None` if the port needs a GID for `nic`, and has none.
    fn describe(&self, sysfs: &Path, nic: &Nic) -> Option<Rdma> {
        let gid_index = if self.is_infiniband { None } else { Some(gid_index(&self.folder(sysfs), nic)?) };
        let verbs = sysfs.join("class/infiniband_verbs");
        let is_ours = |file: &String| read(verbs.join(file).join("ibdev")).as_ref() == Some(&self.device);
        let device_file = names(&verbs).into_iter().find(is_ours).map(|file| format!("/dev/infiniband/{file}"));
        Some(Rdma { device: self.device.clone(), port: self.number, gid_index, device_file })
    }
}

/// The table has gaps, and each address is in it once for each version of RoCE and each link that has it.
fn gid_index(port: &Path, nic: &Nic) -> Option<u32> {
    let wanted = match *nic.ips.first()? {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let has = |attribute: &str, index: u32, value: &str| {
        read(port.join(format!("gid_attrs/{attribute}/{index}"))).is_some_and(|found| found == value)
    };
    let gids = (0..).map_while(|index| Some((index, read(port.join(format!("gids/{index}")))?)));
    let mut ours = gids.filter(|(_, gid)| gid.parse() == Ok(wanted)).map(|(index, _)| index);
    ours.find(|index| has("types", *index, "RoCE v2") && has("ndevs", *index, &nic.interface))
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn read(file: PathBuf) -> Option<String> {
    fs::read_to_string(file).ok().map(|text| text.trim_end().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMPTY: &str = "0000:0000:0000:0000:0000:0000:0000:0000";

    /// The only port of a sysfs with the device `mlx5_0`. Each GID comes with its type and its link.
    fn port_with(link_layer: &str, gids: &[(&str, &str, &str)]) -> (tempfile::TempDir, Port) {
        let sysfs = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            let file = sysfs.path().join("class").join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        };
        write("infiniband_verbs/abi_version", "6");
        write("infiniband_verbs/uverbs0/ibdev", "mlx5_01");
        write("infiniband_verbs/uverbs1/ibdev", "mlx5_0");
        write("infiniband/mlx5_0/ports/2/link_layer", link_layer);
        for (index, (gid, kind, link)) in gids.iter().enumerate() {
            for (folder, text) in [("gids", gid), ("gid_attrs/types", kind), ("gid_attrs/ndevs", link)] {
                write(&format!("infiniband/mlx5_0/ports/2/{folder}/{index}"), text);
            }
        }
        let port = Port::all(sysfs.path()).remove(0);
        (sysfs, port)
    }

    fn nic(ips: &[&str]) -> Nic {
        let ips = ips.iter().map(|ip| ip.parse().unwrap()).collect();
        Nic { interface: "data".into(), ips, mac: String::new(), mtu: 1500, rdma: None }
    }

    #[test]
    fn the_index_is_that_of_roce_v2_for_the_first_address_on_the_pods_own_link() {
        let (v4, v6) = ("0000:0000:0000:0000:0000:ffff:ac14:0102", "fd00:0020:0000:0000:0000:0000:0000:0102");
        let (sysfs, port) = port_with(
            "Ethernet",
            &[
                ("fe80:0000:0000:0000:0e42:a1ff:fe00:0001", "IB/RoCE v1", "eth1"),
                (v4, "RoCE v2", "eth1.100"),
                (EMPTY, "", ""),
                (v4, "IB/RoCE v1", "data"),
                (v6, "RoCE v2", "data"),
                (v4, "RoCE v2", "data"),
            ],
        );
        assert!(port.serves(&[0x0c, 0x42, 0xa1, 0, 0, 1]) && !port.serves(&[0x0c, 0x42, 0xa1, 0, 0, 2]));
        let found = |ips| port.describe(sysfs.path(), &nic(ips));
        let expected = r#"{"device":"mlx5_0","port":2,"gidIndex":5,"deviceFile":"/dev/infiniband/uverbs1"}"#;
        assert_eq!(serde_json::to_string(&found(&["172.20.1.2", "fd00:20::102"])).unwrap(), expected);
        assert_eq!(found(&["fd00:20::102", "172.20.1.2"]).unwrap().gid_index, Some(4));
        assert_eq!(found(&["172.20.1.3"]), None);
    }

    #[test]
    fn an_infiniband_port_is_found_by_its_guid_and_has_no_index() {
        let gid = "fe80:0000:0000:0000:0c42:a103:0000:0001";
        let (sysfs, port) = port_with("InfiniBand", &[(gid, "IB/RoCE v1", "")]);
        let mut address = [&[0, 0, 0x10, 0x49][..], &gid.parse::<Ipv6Addr>().unwrap().octets()].concat();
        assert!(port.serves(&address));
        address[19] = 2;
        assert!(!port.serves(&address));
        let rdma = port.describe(sysfs.path(), &nic(&["172.20.1.2"])).unwrap();
        assert_eq!((rdma.device.as_str(), rdma.port, rdma.gid_index), ("mlx5_0", 2, None));
    }
}
