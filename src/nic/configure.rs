//! Observe, plan and apply, for all of a pod's planes at once.

use super::apply::{Kernel, explain};
use super::filter::{self, Connection, MadeNic};
use super::netlink::Netlink;
use super::observe::{Link, NetnsState};
use super::plan::{self, DesiredNic, Step};
use super::sandbox::off_thread;
use super::{Derived, Fault, NetnsId, Nic, NicError, Nics, PodInfo, Sandbox, adopt, derive, list, open_planes, parent};
use crate::config::{Config, Plane, PlaneMode};

/// Gives the pod its NIC on each of `planes`, or changes nothing. It checks [`open_planes`] itself.
///
/// `cluster` is any text that is the same on every node and differs between clusters. A repeat puts back what is
/// missing and leaves the rest alone. If the future is dropped the work still ends, ahead of any later call.
pub async fn configure(
    sandbox: &Sandbox,
    config: &Config,
    cluster: &str,
    pod: &PodInfo,
    planes: &[String],
) -> Result<Nics, NicError> {
    let mut requests = Vec::new();
    for plane in open_planes(config, &pod.namespace, planes)? {
        if (plane.mode == PlaneMode::Host) != sandbox.is_host() {
            return Err(Fault::Incompatible.on(
                &plane.name,
                match sandbox.is_host() {
                    true => format!(
                        "mode {} would change the node's network; a hostNetwork pod needs a plane in mode host",
                        plane.mode
                    ),
                    false => {
                        "mode host is for pods with `hostNetwork: true`; set that, or ask for another plane".into()
                    }
                },
            ));
        }
        let derived = plane.mode.is_made().then(|| derive(config, plane, cluster, pod)).transpose()?;
        requests.push((plane.clone(), derived));
    }
    if requests.is_empty() {
        return Ok(Nics::new());
    }
    let (config, pod) = (config.clone(), pod.clone());
    sandbox.run_locked_then_drop(move |sandbox, filter| configure_now(sandbox, filter, &config, &pod, &requests)).await
}

/// Takes away the links, rules, routes and filter that [`configure`] added for `nics`, also before an agent restart.
///
/// Adopted and host NICs stay. Safe to repeat. It goes on past an error, and reports all of them.
pub async fn unconfigure(sandbox: &Sandbox, nics: &Nics) -> Result<(), NicError> {
    if sandbox.is_host() || nics.is_empty() {
        return Ok(());
    }
    let nics = nics.clone();
    let work = move |sandbox: &Sandbox, filter: &mut Connection| {
        let mut kernel = Kernel::enter(open_netlink()?, sandbox)?;
        let state = NetnsState::of_everything(&mut kernel.pod)?;
        let steps = nics.iter().flat_map(|(plane, nic)| {
            let link = state.link(&nic.interface).cloned().unwrap_or_default();
            plan::teardown(&state, nic).into_iter().map(move |step| (plane.as_str(), link.clone(), step))
        });
        apply_all(&mut kernel, steps).and(remove_unused(filter, &mut kernel))
    };
    sandbox.run_locked_then_drop(work).await
}

/// This node's NIC for `plane`, if it is there and fit to serve now. An `adopt` plane has none.
pub async fn find_parent(plane: &Plane) -> Result<Nic, NicError> {
    let plane = plane.clone();
    off_thread(move || parent::record(&parent::observe(&mut open_netlink()?, &[&plane])?, &plane)).await
}

pub(super) fn open_netlink() -> Result<Netlink, NicError> {
    Netlink::open().map_err(NicError::kernel("open a netlink socket"))
}

fn configure_now(
    sandbox: &Sandbox,
    filter: &mut Connection,
    config: &Config,
    pod: &PodInfo,
    requests: &[(Plane, Option<Derived>)],
) -> Result<Nics, NicError> {
    let mut netlink = open_netlink()?;
    let on_node: Vec<_> =
        requests.iter().map(|(plane, _)| plane).filter(|plane| plane.mode != PlaneMode::Adopt).collect();
    let node = parent::observe(&mut netlink, &on_node)?;
    if sandbox.is_host() {
        return on_node.iter().map(|plane| Ok((plane.name.clone(), parent::record(&node, plane)?))).collect();
    }
    let made = requests.iter().filter_map(|(plane, derived)| Some(to_make(&node, plane, derived.as_ref()?)));
    let mut desired = made.collect::<Result<Vec<_>, _>>()?;

    if requests.iter().any(|(plane, _)| plane.is_claimed()) {
        // `remove_claimed` finds the NIC by this, once the pod's processes are gone.
        NetnsId::assign(&mut netlink, sandbox)?;
    }
    let mut kernel = Kernel::enter(netlink, sandbox)?;
    let state = NetnsState::of_everything(&mut kernel.pod)?;
    // After the kubelet has made a new sandbox, the API shows the old IP for a while, and another pod may have it.
    if pod.ips.is_empty() || !pod.ips.iter().all(|ip| state.addresses.iter().any(|held| held.net.addr() == *ip)) {
        let shown = if pod.ips.is_empty() { "none".into() } else { list(&pod.ips) };
        return Err(Fault::NotYet.because(format!("the API does not show the pod's present IP yet (it shows {shown})")));
    }
    for (plane, _) in requests.iter().filter(|(plane, _)| plane.mode == PlaneMode::Adopt) {
        let (link, addresses) = adopt::find(&state, plane, pod)?;
        desired.push(DesiredNic { plane, link: link.clone(), addresses });
    }
    let plans = plan::plan(&state, &desired)?;

    let mut rollback = Vec::new();
    let isolate = |nics: &[MadeNic]| filter.apply(config, &pod.namespace, nics);
    if let Err(error) = apply(&mut kernel, &state, &mut desired, &plans, isolate, &mut rollback) {
        return Err(match apply_all(&mut kernel, rollback.into_iter().rev()).and(remove_unused(filter, &mut kernel)) {
            Ok(()) => error,
            Err(worse) => Fault::Kernel.because(format!("{error}; and while undoing that: {worse}")),
        });
    }
    Ok(desired.iter().map(|nic| (nic.plane.name.clone(), nic.link.record(nic.ips()))).collect())
}

fn to_make<'a>(node: &NetnsState, plane: &'a Plane, derived: &Derived) -> Result<DesiredNic<'a>, NicError> {
    let parent = parent::find(node, plane)?;
    // A macvlan cannot hear its own parent, so no probe would find this duplicate.
    if let Some(net) =
        derived.addresses.iter().find(|net| node.addresses.iter().any(|held| held.net.addr() == net.addr()))
    {
        let fix =
            if plane.is_claimed() { "add the nodes' addresses to `exclude`" } else { "keep nodes out of `range`" };
        let detail = format!("the node itself holds the pod's address {}; {fix}", net.addr());
        return Err(Fault::DuplicateAddress.on(&plane.name, detail));
    }
    let link = Link {
        name: plane.interface_name().into(),
        kind: plane.mode.to_string(),
        mac: derived.mac.map_or(parent.mac.clone(), Vec::from),
        mtu: plane.mtu.unwrap_or(parent.mtu),
        lower: Some(parent.index),
        ours: true,
        ..Link::default()
    };
    Ok(DesiredNic { plane, link, addresses: derived.addresses.clone() })
}

/// The filter needs the links, and must stand before one of them can send or receive.
fn apply<'a>(
    kernel: &mut Kernel,
    state: &NetnsState,
    desired: &mut [DesiredNic<'a>],
    plans: &[Vec<Step>],
    isolate: impl FnOnce(&[MadeNic]) -> Result<(), NicError>,
    rollback: &mut Vec<(&'a str, Link, Step)>,
) -> Result<(), NicError> {
    let mut take_steps = |desired: &mut [DesiredNic<'a>], creating: bool| {
        for (DesiredNic { plane, link, .. }, steps) in desired.iter_mut().zip(plans) {
            for step in steps.iter().filter(|step| (**step == Step::CreateLink) == creating) {
                let back = kernel.apply(link, step).map_err(|error| explain(&plane.name, link, step, &error))?;
                rollback.extend(back.map(|back| (plane.name.as_str(), link.clone(), back)));
            }
        }
        Ok::<_, NicError>(())
    };
    desired.iter_mut().for_each(|nic| nic.link.index = state.link(&nic.link.name).map_or(0, |present| present.index));
    take_steps(desired, true)?;
    // A NIC that works is left to `filter::isolate`, so a kernel that cannot filter keeps no running pod from repair.
    if plans.iter().flatten().any(|step| matches!(step, Step::SetUp(true) | Step::AddAddress(_))) {
        let mut nics = filter::made_nics(state);
        for nic in desired.iter().filter(|nic| nic.link.ours) {
            nics.retain(|present| present.link.index != nic.link.index);
            nics.push(MadeNic::new(&nic.link, nic.ips()));
        }
        isolate(&nics)?;
    }
    take_steps(desired, false)?;
    desired.iter().flat_map(DesiredNic::ips).filter(|ip| ip.is_ipv6()).try_for_each(|ip| kernel.settle(ip))
}

fn remove_unused(filter: &mut Connection, kernel: &mut Kernel) -> Result<(), NicError> {
    if NetnsState::of_links(&mut kernel.pod)?.links.iter().any(|link| link.ours) { Ok(()) } else { filter.remove() }
}

/// Takes every step, whatever became of the ones before it. What is gone already counts as removed.
fn apply_all<'a>(kernel: &mut Kernel, steps: impl Iterator<Item = (&'a str, Link, Step)>) -> Result<(), NicError> {
    use nix::errno::Errno::{EADDRNOTAVAIL, ENODEV, ENOENT, ESRCH};
    let failures = steps.filter_map(|(plane, mut link, step)| {
        let error = kernel.apply(&mut link, &step).err()?;
        (!matches!(error.errno(), ENODEV | ENOENT | ESRCH | EADDRNOTAVAIL))
            .then(|| explain(plane, &link, &step, &error))
    });
    let failures: Vec<_> = failures.map(|failure| failure.to_string()).collect();
    if failures.is_empty() { Ok(()) } else { Err(Fault::Kernel.because(failures.join("; "))) }
}
