//! Configuring a pod's NICs: Belay's own code, and the CNI chain that does the same.

use std::path::PathBuf;
use std::time::Instant;

use belay::nic::{self, Sandbox};
use serde_json::json;

use crate::figures::{Sample, table};
use crate::net::{self, Pod, Switch};
use crate::{caller, cni};

pub fn run(runs: usize) -> String {
    let switch = Switch::new();
    let node = switch.machine("n1", &["eth1"]);
    let mut made = 0;
    // Pods are kept, since the end of a namespace holds the kernel's network lock for a while.
    let mut pods = Vec::new();
    let mut time = |count: usize, configure: fn(&Pod, usize) -> f64| {
        made += 1;
        let pod = Pod::new(&format!("p{made}"), &node, &format!("10.244.{}.{}", made / 200, made % 200 + 2));
        let taken = configure(&pod, count);
        assert!(caller::rails().take(count).all(|(name, _)| pod.ns.addresses(&name).len() == 1));
        pods.push(pod);
        taken
    };
    let rows = [1, 8].map(|count| {
        let times: Vec<_> = (0..runs).map(|_| (time(count, with_cni), time(count, with_belay))).collect();
        let (cni, belay) = (Sample::of(&times, |pair| pair.0), Sample::of(&times, |pair| pair.1));
        let gain = cni.median() / belay.median();
        format!("{count} | {runs} | {} | {} | {gain:.0}×", cni.show(1, "ms"), belay.show(1, "ms"))
    });
    table("NICs | Runs | macvlan + tuning + sbr | Belay | Faster by", rows)
}

fn with_belay(pod: &Pod, count: usize) -> f64 {
    let plane = |(name, net)| format!("name: {name}, mode: macvlan, parent: eth1, subnet: 172.{net}.0.0/16");
    let config = net::config(&caller::rails().take(count).map(plane).collect::<Vec<_>>());
    pod.node.block_on(async {
        let start = Instant::now();
        let sandbox = Sandbox::open(pod.ns.pid()).await.unwrap();
        nic::configure(&sandbox, &config, "cluster", &pod.api, &net::names(&config)).await.unwrap();
        start.elapsed().as_secs_f64() * 1e3
    })
}

fn with_cni(pod: &Pod, count: usize) -> f64 {
    let (plugins, netns) = (lab::tools::bin().join("cni"), PathBuf::from(format!("/proc/{}/ns/net", pod.ns.pid())));
    let host_part = pod.api.ips[0].to_string().replace("10.244.", "");
    pod.node.inside(|| {
        let start = Instant::now();
        for (name, net) in caller::rails().take(count) {
            let setting = |key: &str| format!("net.ipv4.conf.{name}.{key}");
            let sysctl = json!({setting("arp_ignore"): "1", setting("arp_announce"): "2", setting("rp_filter"): "2"});
            let chain = [
                json!({"type": "macvlan", "master": "eth1"}),
                json!({"type": "tuning", "sysctl": sysctl}),
                json!({"type": "sbr"}),
            ];
            cni::attach(&plugins, &netns, &name, &json!([{"address": format!("172.{net}.{host_part}/16")}]), &chain);
        }
        start.elapsed().as_secs_f64() * 1e3
    })
}
