//! Rails on one subnet, gateways and extra routes.

use crate::net::*;

const NICS: [&str; 8] = ["r0", "r1", "r2", "r3", "r4", "r5", "r6", "r7"];

#[test]
fn eight_rails_on_one_subnet_each_send_from_their_own_nic() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&NICS);
    let rails = [0, 1, 2, 3, 4, 5, 6, 7].map(|rail| {
        let ranges = format!("[172.{}.0.0/16, fd00:20::{}:0/112]", 17 + rail, 1 + rail);
        let shared = "subnet: [172.16.0.0/12, fd00:20::/64], gateway: [172.16.0.1, fd00:20::1]";
        let routes = "routes: [{to: 192.168.0.0/24}, {to: fd00:99::/64}]";
        format!("name: rail{rail}, mode: macvlan, parent: r{rail}, range: {ranges}, {shared}, {routes}")
    });
    for pod in [&mut a, &mut b] {
        pod.ns.set_sysctl("ipv4/conf/all/rp_filter", "1");
        pod.configure(&config(&rails)).unwrap();
    }
    a.probe(&[&b]).unwrap();

    let bytes = |pod: &Pod, rail, way| pod.ns.link(&format!("rail{rail}"))["stats64"][way]["bytes"].as_u64().unwrap();
    for rail in 0..8 {
        let name = format!("rail{rail}");
        let before = [bytes(&a, rail, "tx"), bytes(&b, rail, "rx"), bytes(&b, rail, "tx")];
        for (mine, theirs) in a.nics[&name].ips.iter().zip(&b.nics[&name].ips) {
            assert_eq!(exchange(&a.ns, &b.ns, &theirs.to_string()), mine.to_string());
            let neighbour = a.ns.show(&format!("neigh show to {theirs} dev {name}")).remove(0);
            assert_eq!(neighbour["lladdr"], b.ns.link(&name)["address"]);
            // A bound socket stays on its rail even for another rail's address.
            let elsewhere = b.nics[&format!("rail{}", (rail + 3) % 8)].ips[usize::from(mine.is_ipv6())];
            assert_eq!(a.ns.route(&format!("{elsewhere} from {mine}")), name);
        }
        let after = [bytes(&a, rail, "tx"), bytes(&b, rail, "rx"), bytes(&b, rail, "tx")];
        assert!(before.iter().zip(after).all(|(before, after)| after - before >= 2000), "{name}: {before:?} {after:?}");
    }
    let whole = a.ns.snapshot();
    a.configure(&config(&rails)).unwrap();
    assert_eq!(a.ns.snapshot(), whole);
}

#[test]
fn rails_whose_pools_share_a_subnet_each_reach_the_other_pool() {
    let switch = Switch::new();
    let mut a = Pod::new("a", &switch.machine("n1", &NICS[..2]), "10.244.1.2");
    let rails = [0, 1].map(|rail| {
        a.api.claimed.insert(format!("rail{rail}"), vec![[10, 1, 10 + rail, 5].into()]);
        let pool =
            |rack| format!("{{nodeSelector: {{rack: {rack}}}, subnet: 10.1.0.0/16, range: 10.1.{rack}{rail}.0/24}}");
        format!(
            "name: rail{rail}, mode: macvlan, parent: r{rail}, addresses: claimed, pools: [{}, {}]",
            pool(1),
            pool(2)
        )
    });
    a.configure(&config(&rails).on_node(&[("rack".into(), "1".into())].into())).unwrap();
    assert_eq!(["10.1.20.5", "10.1.21.5"].map(|peer| a.ns.route(peer)), ["rail0", "rail1"]);
}

#[test]
fn the_gateway_serves_plane_addresses_and_extra_routes_serve_all() {
    let switch = Switch::new();
    let mut a = Pod::new("a", &switch.machine("n1", &["eth1"]), "10.244.1.2");
    let router = switch.machine("gw", &["eth1"]);
    router.ip("addr add 172.20.0.1/15 dev eth1; addr add fd00:20::1/64 dev eth1 nodad");
    router.ip("addr add 192.168.7.7/32 dev lo; addr add fd00:99::7/128 dev lo");
    let plane = "name: data, mode: macvlan, parent: eth1, subnet: [172.20.0.0/15, fd00:20::/64], \
                 range: [172.21.0.0/16, fd00:20::1:0/112], gateway: [172.20.0.1, fd00:20::1]";
    let routes = "routes: [{to: 192.168.7.0/24}, {to: 192.168.8.0/24, via: 172.20.0.2}, {to: fd00:99::/64}]";
    a.configure(&config(&[format!("{plane}, {routes}")])).unwrap();

    assert_eq!(exchange(&a.ns, &router, "192.168.7.7"), "172.21.1.2");
    assert_eq!(exchange(&a.ns, &router, "fd00:99::7"), "fd00:20::1:102");
    assert_eq!(a.ns.route("192.168.8.1"), "data via 172.20.0.2");
    assert_eq!(a.ns.route("192.168.8.1 from 172.21.1.2"), "data via 172.20.0.2");
    assert_eq!(a.ns.route("198.51.100.1 from 172.21.1.2"), "data via 172.20.0.1");
    assert_eq!(a.ns.route("2001:db8::1 from fd00:20::1:102"), "data via fd00:20::1");
    assert_eq!(a.ns.route("198.51.100.1"), "eth0");

    a.configure(&config(&[format!("{plane}, routes: [{{to: 192.168.8.0/24}}]")])).unwrap();
    assert_eq!([a.ns.route("192.168.7.7"), a.ns.route("192.168.8.1")], ["eth0", "data via 172.20.0.1"]);
}
