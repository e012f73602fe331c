//! Claimed addresses on a healthy cluster: small pools, and ranks that keep theirs.

use std::net::{IpAddr, Ipv6Addr, TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::claims_lab::{CLAIM, addresses, claims, move_to, nic, nodes_with, place_next, replace, spec, start_set};
use crate::planes::{link, start};
use crate::workload::{Tenant, bare_pod, example, service, set_flags, with};
use lab::{Kind, Lab, eventually, secs};

/// A claim that a later release has made.
fn later_claim(plane: &str, address: IpAddr) -> Value {
    let name = match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => address.segments().map(|group| format!("{group:x}")).join("-"),
    };
    let metadata = json!({"name": name, "labels": {"belay.dev/plane": plane}});
    json!({"apiVersion": "belay.dev/v1", "kind": "AddressClaim", "metadata": metadata, "spec": {"version": 2}})
}

#[test]
fn a_part_of_a_storage_network_serves_pods_up_to_its_last_address() {
    let lab = Lab::share(spec());
    let tenant = Tenant { lab: &lab, namespace: "default".into() };
    let v4 = |last: u8| IpAddr::from([192, 168, 50, last]);
    let v6 = |last: u8| IpAddr::from(Ipv6Addr::new(0xfd00, 0x50, 0, 0, 0, 0, 0, last.into()));
    let planes = [("storage", v4 as fn(u8) -> IpAddr), ("storage6", v6)];
    for (plane, address) in planes {
        (65..127)
            .filter(|last| *last != 100)
            .for_each(|last| _ = lab.create(CLAIM, &later_claim(plane, address(last))));
    }
    start(&tenant, &["n1", "n2"], "--plane storage,storage6", &json!({}));
    let table = tenant.group(&["p0", "p1"]);

    for (plane, address) in planes {
        let mut given = [0, 1].map(|rank| addresses(nic(&table, rank, plane))[0]);
        let listener = lab.host("filer").in_network(|| TcpListener::bind((address(10), 0)).unwrap());
        let filer = listener.local_addr().unwrap();
        let _stream = lab.in_pod_network("default/p0", || TcpStream::connect_timeout(&filer, secs(20)).unwrap());
        assert_eq!(listener.accept().unwrap().1.ip(), given[0]);
        given.sort();
        assert_eq!(given, [address(64), address(127)]);

        let late = bare_pod(plane, &format!("--plane {plane} --size 1 --selector late={plane}"));
        tenant.create(&with(late, json!({"metadata": {"labels": {"late": plane}}})));
        tenant.await_log(plane, "is full: its 63 addresses are held by unreadable claims (61), Pod default/p");
    }
    tenant.remove("p1");
    for (plane, _) in planes {
        let (now, before) = (tenant.table(plane), nic(&table, 1, plane));
        assert_eq!(nic(&now, 0, plane), before);
        assert_eq!(nodes_with(&lab, addresses(before)[0]).len(), 1);
    }
    ["p0", "storage", "storage6"].into_iter().for_each(|pod| tenant.remove(pod));
    eventually("pods without a rank leave no claim", secs(60), || {
        planes.iter().all(|(plane, _)| claims(&lab, plane) == vec![json!({"version": 2}); 61])
    });
}

#[test]
fn a_rank_keeps_its_address_and_mac_on_any_node_and_when_all_pods_go() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "lasting");
    let pods = ["train-0", "train-1"];
    let first = start_set(&tenant, "lasting", &["n1", "n2"]);
    let nics = |table: &Value| [0, 1].map(|rank| nic(table, rank, "lasting").clone());
    let [stays, moves] = nics(&first);
    // With these, the peer asks nobody where the address is.
    for address in addresses(&moves) {
        let entry = format!("{address} lladdr {} dev lasting nud permanent", moves["mac"].as_str().unwrap());
        lab.sh_in_pod_network(&tenant.at("train-0"), &format!("ip neighbour replace {entry}")).ok();
    }
    for node in ["n2", "n3"] {
        assert_eq!(nics(&move_to(&tenant, "train-1", node)), nics(&first));
        assert_eq!(link(&tenant, "train-1", "lasting")["address"], moves["mac"]);
        for (from, to) in addresses(&stays).into_iter().zip(addresses(&moves)) {
            assert_eq!(tenant.connect("train-0", "train-1", to), from);
            assert_eq!(nodes_with(&lab, to), [node]);
        }
    }

    place_next(&tenant, "n2");
    replace(&tenant, &pods, || _ = lab.kubectl(&["delete", "pods", "--all", "--wait=false", "-n", "lasting"]).ok());
    assert_eq!(nics(&tenant.group(&pods)), nics(&first));
    assert_eq!(claims(&lab, "lasting").iter().filter(|it| it["member"]["namespace"] == "lasting").count(), 4);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_rank_of_a_job_keeps_its_address_and_mac() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "job-rank");
    let [service, mut job] = example("job").try_into().unwrap();
    tenant.create(&service);
    set_flags(&mut job["spec"]["template"], "--plane lasting");
    job["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["sleep", "3600"]);
    let grace = json!({"spec": {"terminationGracePeriodSeconds": 1}});
    tenant.create(&with(
        job,
        json!({"spec": {"completions": 2, "parallelism": 2, "backoffLimit": 1, "template": grace}}),
    ));
    let old = [0, 1].map(|index| tenant.job_pod("train", index));
    let first = tenant.group(&old);
    tenant.remove(&old[1]);
    assert_eq!(nic(&tenant.table(&tenant.job_pod("train", 1)), 1, "lasting"), nic(&first, 1, "lasting"));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_rank_from_a_label_keeps_its_address_and_mac_under_another_name() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "label-rank");
    let start_rank = |name: &str, node: &str| {
        let pod = bare_pod(name, "--plane lasting --size 1 --rank-label rank");
        tenant.create(&with(pod, json!({"metadata": {"labels": {"rank": "0"}}, "spec": {"nodeName": node}})));
        nic(&tenant.table(name), 0, "lasting").clone()
    };
    tenant.create(&service());
    let first = start_rank("old", "n1");
    tenant.remove("old");
    assert_eq!(start_rank("new", "n2"), first);
}

#[test]
fn a_pool_of_two_serves_job_after_job_and_names_the_set_that_fills_it() {
    let lab = Lab::share(spec());
    let (tenant, database) = (Tenant::new(&lab, "jobs"), Tenant::new(&lab, "database"));
    let start_job = |name: &str| {
        let [service, mut job] = example("job").try_into().unwrap();
        set_flags(&mut job["spec"]["template"], "--plane tiny");
        let (named, selector) = (json!({"name": name}), json!({"batch.kubernetes.io/job-name": name}));
        let size = json!({"completions": 2, "parallelism": 2, "template": {"spec": {"subdomain": name}}});
        tenant.create(&with(service, json!({"metadata": named, "spec": {"selector": selector}})));
        tenant.create(&with(job, json!({"metadata": named, "spec": size})));
    };
    let await_end = |name: &str| {
        eventually(&format!("Job {name} succeeds"), secs(180), || {
            let status = lab.get(Kind::JOB, &tenant.at(name)).unwrap()["status"].take();
            assert!(status["failed"].is_null(), "{status}");
            if status["succeeded"] == 2 { Ok(()) } else { Err(tenant.log(&tenant.job_pod(name, 0))) }
        });
    };
    // What a job has left whose framework is no longer installed.
    let member = json!({"namespace": "jobs", "kind": "JobSet", "name": "old"});
    let left = json!({"version": 1, "address": "192.168.52.1", "plane": "tiny", "member": member, "serial": 1});
    lab.create(CLAIM, &with(later_claim("tiny", [192, 168, 52, 1].into()), json!({"spec": left})));
    for name in ["first", "second"] {
        start_job(name);
        await_end(name);
    }
    start_set(&database, "tiny", &["n1", "n2"]);
    start_job("third");
    let full =
        "plane tiny: the pool 192.168.52.0/30 is full: its 2 addresses are held by StatefulSet database/train (2)";
    tenant.await_log(&tenant.job_pod("third", 0), full);
    lab.delete(Kind::STATEFUL_SET, "database/train");
    await_end("third");
    eventually("the ended pods hold nothing", secs(60), || {
        let left = claims(&lab, "tiny");
        if left.len() == 2 && left.iter().all(|claim| claim["holder"].is_null()) { Ok(()) } else { Err(left) }
    });
}
