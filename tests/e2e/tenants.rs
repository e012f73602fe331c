//! Namespaces that share a plane, through the shipped agent. `tests/nic` has the forged frames and the variations.

use std::net::{IpAddr, UdpSocket};

use serde_json::{Value, json};

use crate::planes::start;
use crate::workload::{Tenant, bare_pod, with};
use crate::{claims_lab, groups_lab};
use lab::{Kind, Lab, Signal, eventually, holds_for, secs};

const RECORD: &str = "belay.dev/member";

/// A pod that has its NICs.
struct Member<'a> {
    lab: &'a Lab,
    /// `namespace/name`.
    pod: String,
    ips: Vec<IpAddr>,
}

impl<'a> Member<'a> {
    fn of(tenant: &Tenant<'a>, pod: &str) -> Self {
        let table = tenant.table(pod);
        let own = lab::items(&table["peers"]).iter().find(|peer| peer["pod"] == pod).unwrap();
        let ips = own["planes"].as_object().unwrap().values().flat_map(claims_lab::addresses).collect();
        Self { lab: tenant.lab, pod: tenant.at(pod), ips }
    }

    /// Starts a pod that is in no group.
    fn alone(tenant: &Tenant<'a>, pod: &str, node: &str, planes: &str) -> Self {
        let alone = json!({"metadata": {"labels": null}, "spec": {"nodeName": node, "subdomain": null}});
        tenant.create(&with(bare_pod(pod, &format!("--no-barrier --plane {planes}")), alone));
        Self::of(tenant, pod)
    }

    /// How many of the other's addresses get a datagram from this pod.
    fn reaches(&self, other: &Member) -> usize {
        let arrives = |ip: &&IpAddr| {
            let listener = self.lab.in_pod_network(&other.pod, || UdpSocket::bind((**ip, 0)).unwrap());
            let any = if ip.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
            let sender = self.lab.in_pod_network(&self.pod, || UdpSocket::bind(any).unwrap());
            let _ = sender.send_to(b"hello", listener.local_addr().unwrap());
            listener.set_read_timeout(Some(secs(1) / 4)).unwrap();
            listener.recv(&mut [0; 8]).is_ok()
        };
        other.ips.iter().filter(arrives).count()
    }

    fn talks_with(&self, other: &Member) -> bool {
        self.reaches(other) == other.ips.len() && other.reaches(self) == self.ips.len()
    }

    fn is_apart_from(&self, other: &Member) -> bool {
        self.reaches(other) + other.reaches(self) == 0
    }

    fn admits(&self, other: &Member) -> bool {
        let set = self.lab.sh_in_pod_network(&self.pod, "nft list set netdev belay-tenant peers4").ok();
        set.split([' ', ',', '\t', '\n']).any(|word| word == other.ips[0].to_string())
    }

    /// Adds the victim's addresses to this pod's record, as its owner can.
    fn forge_record(&self, victim: &Member) {
        let pod = self.lab.get(Kind::POD, &self.pod).unwrap();
        let mut record: Value = serde_json::from_str(pod["metadata"]["annotations"][RECORD].as_str().unwrap()).unwrap();
        record["planes"]["forged"] = json!({"interface": "x", "ips": victim.ips, "mac": "", "mtu": 1500});
        self.lab.patch(Kind::POD, &self.pod, &json!({"metadata": {"annotations": {RECORD: record.to_string()}}}));
        eventually("the forger's own filter believes it", secs(60), || self.admits(victim));
    }
}

#[test]
fn two_namespaces_on_one_plane_are_apart_even_with_a_forged_record() {
    let lab = Lab::share(groups_lab::spec());
    let [red, blue] = ["red", "blue"].map(|name| Tenant::new(&lab, name));
    [&red, &blue].iter().for_each(|tenant| start(tenant, &["n1", "n2"], "--plane data,six", &json!({})));
    let [[r0, r1], [b0, b1]] = [&red, &blue].map(|tenant| ["p0", "p1"].map(|pod| Member::of(tenant, pod)));
    let other_job = Member::alone(&red, "other", "n3", "data,six");
    for (one, other) in [(&r0, &r1), (&b0, &b1), (&r0, &other_job)] {
        eventually(&format!("{} and {} talk", one.pod, other.pod), secs(30), || one.talks_with(other));
    }
    assert!(r0.is_apart_from(&b0) && r0.is_apart_from(&b1));
    b0.forge_record(&r0);
    eventually("so does its neighbour's", secs(60), || b1.admits(&r0));
    assert!(r0.is_apart_from(&b0) && r0.is_apart_from(&b1));
}

#[test]
fn the_filter_outlasts_its_agent_and_follows_the_config() {
    let lab = Lab::take(groups_lab::spec());
    let [red, blue] = ["red", "blue"].map(|name| Tenant::new(&lab, name));
    let [r0, r1, b] = [(&red, "r0", "n1"), (&red, "r1", "n2"), (&blue, "b", "n1")]
        .map(|(tenant, pod, node)| Member::alone(tenant, pod, node, "data"));
    let as_it_should_be = || r0.talks_with(&r1) && r0.is_apart_from(&b) && r1.is_apart_from(&b);
    eventually("only the pods of one namespace talk", secs(30), as_it_should_be);
    lab.node("n1").agent().unwrap().signal(Signal::SIGKILL);
    holds_for("that lasts while the agent restarts", secs(5), as_it_should_be);
    lab.await_rollout();

    let open = groups_lab::CONFIG.replace("{name: data,", "{name: data, isolation: none,");
    lab.reload(&open, "the namespaces talk", || b.talks_with(&r0) && b.talks_with(&r1));
    assert_eq!(lab.sh_in_pod_network(&r0.pod, "nft list ruleset").ok(), "");
    // The pods are now as an agent without the filter leaves them.
    lab.configure(groups_lab::CONFIG);
    [(&red, "r0"), (&red, "r1"), (&blue, "b")]
        .iter()
        .for_each(|(it, pod)| it.await_event(pod, "Isolated", "has one now"));
    eventually("only the pods of one namespace talk again", secs(30), as_it_should_be);

    lab.sh_in_pod_network(&r0.pod, "nft flush ruleset").ok();
    // Any change to the pod spares the wait for the next check.
    lab.patch(Kind::POD, &r0.pod, &json!({"metadata": {"labels": {"changed": "yes"}}}));
    let has_filter = || !lab.sh_in_pod_network(&r0.pod, "nft list tables").ok().is_empty();
    eventually("the filter is back", secs(90), || has_filter() && r0.admits(&r1) && as_it_should_be());
}

#[test]
fn a_claimed_address_that_passes_to_another_namespace_leaves_the_old_ones_filters() {
    let lab = Lab::take(claims_lab::spec());
    let [red, blue] = ["red", "blue"].map(|name| Tenant::new(&lab, name));
    let [stays, leaves] = [("stays", "n1"), ("leaves", "n2")].map(|(pod, node)| Member::alone(&red, pod, node, "tiny"));
    eventually("the first holder is admitted", secs(30), || stays.talks_with(&leaves));
    red.remove("leaves");
    let heir = Member::alone(&blue, "heir", "n2", "tiny");
    assert_eq!(heir.ips, leaves.ips);
    heir.forge_record(&stays);
    assert!(!stays.admits(&heir) && stays.is_apart_from(&heir));
}
