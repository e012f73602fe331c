//! Finds the NIC that Multus, SR-IOV or DRA gave a pod. Pure.
//!
//! An annotation only says which link to look at. Its addresses, MAC and MTU come from the kernel.

use ipnet::IpNet;
use serde::Deserialize;

use super::observe::{Link, NetnsState};
use super::{ANNOTATIONS, Fault, NicError, PodInfo, list};
use crate::config::Plane;

/// One entry of Multus's `network-status`.
#[derive(Deserialize)]
struct Attachment {
    #[serde(default)]
    name: String,
    #[serde(default)]
    interface: String,
    #[serde(default)]
    ips: Option<Vec<String>>,
}

/// The pod's link on `plane`, and its addresses there.
pub(super) fn find<'a>(
    state: &'a NetnsState,
    plane: &Plane,
    pod: &PodInfo,
) -> Result<(&'a Link, Vec<IpNet>), NicError> {
    let refuse = |fault: Fault, detail: String| Err(fault.on(&plane.name, detail));
    let ranges: Vec<_> = plane.ranges().collect();
    let is_primary = |link: &Link| state.addresses_of(link).any(|address| pod.ips.contains(&address.net.addr()));
    let secondary: Vec<_> =
        state.links.iter().filter(|link| !link.ours && link.name != "lo" && !is_primary(link)).collect();

    let (mut found, mut wanted) = (secondary.clone(), Vec::new());
    if let Some(network) = &plane.network {
        let attachments = attachments(plane, network, pod)?;
        found.retain(|link| attachments.iter().any(|attachment| attachment.is(state, link)));
        wanted.push(format!("on network {network}"));
    }
    if let Some(name) = plane.named_interface() {
        found.retain(|link| link.name == name);
        wanted.push(format!("named {name}"));
    }
    if !ranges.is_empty() {
        found.retain(|link| ranges.iter().all(|range| !state.addresses_in(link, &[*range]).is_empty()));
        wanted.push(format!("with an address in {}", list(&ranges)));
    }
    let (wanted, names) = (wanted.join(" "), |links: &[&Link]| list(links.iter().take(16).map(|link| &link.name)));
    let link = match found[..] {
        [link] => link,
        [] => {
            let has = if secondary.is_empty() { "none".into() } else { names(&secondary) };
            let fix = "attach it with Multus or a DRA claim";
            return refuse(Fault::Incompatible, format!("the pod has no secondary NIC {wanted} (it has {has}); {fix}"));
        }
        _ => {
            let fix = "tell them apart with `interface` or `range` in Belay's config";
            return refuse(
                Fault::Incompatible,
                format!("the pod has several NICs {wanted} ({}); {fix}", names(&found)),
            );
        }
    };

    let (name, addresses) = (&link.name, state.addresses_in(link, &ranges));
    if addresses.is_empty() {
        refuse(Fault::Incompatible, format!("{name} has no address; give its network an IPAM section"))
    } else if let Some(address) = addresses.iter().find(|address| address.duplicate) {
        refuse(Fault::DuplicateAddress, format!("another NIC holds {}, the address of {name}", address.net.addr()))
    } else if !link.up || !link.carrier {
        refuse(Fault::NotYet, format!("{name} is down, or has no carrier"))
    } else if addresses.iter().any(|address| address.tentative) {
        refuse(Fault::NotYet, format!("the kernel is still checking the IPv6 address of {name} for duplicates"))
    } else {
        Ok((link, addresses.iter().map(|address| address.net).collect()))
    }
}

/// What Multus reports for `network`.
fn attachments(plane: &Plane, network: &str, pod: &PodInfo) -> Result<Vec<Attachment>, NicError> {
    let refuse = |fault: Fault, detail: String| fault.on(&plane.name, detail);
    let [status, older_status, request] = ANNOTATIONS;
    let ask = format!("add {network} to the pod's {request} annotation");
    let Some((key, json)) = [status, older_status].iter().find_map(|key| pod.annotations.get_key_value(*key)) else {
        return Err(match pod.annotations.contains_key(request) {
            true => refuse(Fault::NotYet, format!("the pod has no {status} annotation yet; is Multus running?")),
            false => refuse(Fault::Incompatible, format!("the pod asks Multus for no network; {ask}")),
        });
    };
    let mut all: Vec<Attachment> = serde_json::from_str(json).map_err(|error| {
        refuse(Fault::Incompatible, format!("the pod's {key} annotation is not Multus's ({error})"))
    })?;
    // Older releases of Multus leave the namespace out, whichever it is.
    let (namespace, name) = network.split_once('/').unwrap_or((&pod.namespace, network));
    let has = list(all.iter().take(16).map(|attachment| attachment.name.escape_debug()));
    all.retain(|attachment| attachment.name == name || attachment.name.split_once('/') == Some((namespace, name)));
    if all.is_empty() {
        return Err(refuse(
            Fault::Incompatible,
            format!("the pod is not on network {namespace}/{name}, only on {has}; {ask}"),
        ));
    }
    Ok(all)
}

impl Attachment {
    /// The interface is optional in the annotation. Without it, the addresses tell.
    fn is(&self, state: &NetnsState, link: &Link) -> bool {
        if !self.interface.is_empty() {
            return link.name == self.interface;
        }
        let mut ips = self.ips.iter().flatten().filter_map(|ip| ip.split('/').next()?.parse::<std::net::IpAddr>().ok());
        ips.any(|ip| state.addresses_of(link).any(|address| address.net.addr() == ip))
    }
}
