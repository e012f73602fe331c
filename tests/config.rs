//! The config file: what reads the same as a clean one, and what is refused with its key, line and fix.

use std::process::Command;

use belay::config::{Budget, Config, Invalid, Mode, Parent, PlaneMode};
use proptest::prelude::*;

const CLEAN: &str = "\
podCIDRs: [10.244.0.0/16]
planes:
  - name: data
    mode: macvlan
    parent: eth1
    subnet: 172.20.0.0/15
    range: 172.21.0.0/16
    gateway: 172.20.0.1
    mtu: 9000
    namespaces: [\"*\"]
fencing:
  mode: annotated
  port: 9000
  loadSoftdog: true
";

fn parse(text: impl AsRef<[u8]>) -> Config {
    Config::parse(text.as_ref()).unwrap_or_else(|error| panic!("{error}\n{}", String::from_utf8_lossy(text.as_ref())))
}

fn edit(from: &str, to: &str) -> String {
    assert!(CLEAN.contains(from), "{from}");
    CLEAN.replacen(from, to, 1)
}

/// The clean file with a second plane on line 11.
fn with_plane(keys: &str) -> String {
    edit("fencing:", &format!("  - {{{keys}}}\nfencing:"))
}

fn with_key(line: &str) -> String {
    edit("mtu: 9000", line)
}

/// Asserts that each text has one problem, whose report starts and goes on as given.
#[track_caller]
fn assert_refused(cases: &[(String, &str, &str)]) {
    for (text, start, fix) in cases {
        let error = Config::parse(text.as_bytes()).expect_err(text).to_string();
        assert!(error.starts_with(start) && error.contains(fix), "wanted `{start}` and `{fix}`, got: {error}");
    }
}

#[test]
fn the_clean_file_reads_as_written() {
    let config = parse(CLEAN);
    let plane = config.plane("data").unwrap();
    assert_eq!((plane.mode, plane.mtu, plane.interface_name()), (PlaneMode::Macvlan, Some(9000), "data"));
    assert_eq!(plane.ranges().collect::<Vec<_>>(), ["172.21.0.0/16".parse().unwrap()]);
    assert_eq!((config.fencing.mode, config.fencing.port.get()), (Mode::Annotated, 9000));
    assert!(config.fencing.watchdog_module.as_deref() == Some("softdog") && plane.is_open_to("any"));
}

#[test]
fn a_file_that_says_nothing_is_the_safe_default() {
    let shipped = include_str!("../daemonset/config.yaml");
    for text in
        ["", "\n\n", "# later\n", "---\n", "{}", "\u{feff}", "planes:\nfencing:\n", "fencing:\n  mode:\n", shipped]
    {
        let config = parse(text);
        assert_eq!(config, Config::default(), "{text}");
        assert!(config.planes.is_empty() && config.fencing.mode == Mode::Observe);
        assert_eq!(config.fencing.budget, Budget::Percent(10));
    }
}

#[test]
fn a_duration_reads_in_any_units_and_needs_one() {
    let with = |text: &str| format!("readiness:\n  repairAfter: {text}\n");
    let seconds =
        ["20s", "'20s'", "90s", "1m30s", "1m 30s"].map(|text| parse(with(text)).readiness.repair_after.as_secs());
    assert_eq!(seconds, [20, 20, 90, 90, 90]);
    assert_refused(&[
        (with("30"), "line 2: readiness.repairAfter", "such as 20s or 1m30s"),
        (with("5s"), "line 2: readiness.repairAfter", "write 20s or more"),
    ]);
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    let texts = [
        windows.clone(),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', " \t# why\n\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.trim_end().into(),
        format!("%YAML 1.2\n---\n{CLEAN}...\n"),
        format!("---\n# one\n---\n{CLEAN}---\n"),
        CLEAN.replace("9000", "\"9000\"").replace("true", "'yes'"),
        edit("[10.244.0.0/16]", "10.244.0.0/16").replace("[\"*\"]", "'*'").replace("eth1", "[eth1]"),
        edit("mode: macvlan", "<<: {mode: macvlan, mtu: 1500}\n    routes:"),
        CLEAN.replacen("9000", "&size 9000", 1).replace("port: 9000", "port: *size"),
        format!("  {}", CLEAN.replace('\n', "\n  ")),
        format!("# réseau\n{}", edit("planes:", &format!("planes:{}", "\n  # a long note".repeat(200)))),
        config_map(CLEAN),
        format!("---\n---\n{}", config_map(&windows)),
    ];
    let encoded = [utf16(&windows, u16::to_le_bytes), utf16(&windows, u16::to_be_bytes)];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        assert_eq!(parse(&bytes), parse(CLEAN), "{}", String::from_utf8_lossy(&bytes));
    }
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn a_comment_in_latin_1_changes_nothing() {
    let commented = [b"# r\xe9seau\n", CLEAN.as_bytes(), b"# caf\xe9"].concat();
    assert_eq!(Config::parse(&commented).unwrap(), Config::parse(CLEAN.as_bytes()).unwrap());
}

#[test]
fn bytes_that_do_not_decode_are_refused_with_their_line() {
    let marked = utf16(&format!("\u{feff}{}", CLEAN.trim_end()), u16::to_le_bytes);
    let cases = [
        ([CLEAN.as_bytes(), b"r\xe9seau: 1\n"].concat(), "line 15: this is neither UTF-8 nor UTF-16"),
        (marked[..marked.len() - 1].to_vec(), "line 14: this is neither UTF-8 nor UTF-16"),
        (utf16(CLEAN, u16::to_le_bytes), "UTF-16 with a byte-order mark"),
        (utf16(CLEAN, u16::to_be_bytes), "UTF-16 with a byte-order mark"),
        (utf16(&format!("# a comment\n{CLEAN}"), u16::to_le_bytes), "UTF-16 with a byte-order mark"),
    ];
    for (bytes, cause) in cases {
        let error = Config::parse(&bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_empty_value_is_the_same_as_leaving_its_key_out() {
    let empty = |keys: &str| keys.split(' ').map(|key| format!("{key}: ")).collect::<Vec<_>>().join(", ");
    let fencing =
        empty("mode profile watchdog loadSoftdog port budget onDeadKubelet onDeadRuntime repeatLimit networks");
    let text = format!("podCIDRs: ~\nplanes: {{}}\nfencing: {{{fencing}}}\nreadiness: {{repairAfter: null}}");
    assert_eq!(parse(text), Config::default());
    let plane = empty("interface parent vlan network subnet range gateway routes mtu namespaces");
    assert_eq!(parse(with_plane(&format!("name: x, mode: adopt, {plane}"))), parse(with_plane("name: x, mode: adopt")));
}

#[test]
fn a_single_name_keeps_its_spelling_where_yaml_would_see_a_number_or_a_boolean() {
    for name in ["no", "y", "true", "1e3", "007", "0x10", "1234", "123456789012345678901234567890"] {
        assert_eq!(parse(edit("[\"*\"]", name)).planes[0].namespaces, [name]);
    }
    assert_eq!(parse(edit("eth1", "1.10")).planes[0].parent, [Parent::Name("1.10".into())]);
}

#[test]
fn planes_share_settings_through_an_anchor_and_errors_in_them_keep_their_key() {
    let shared = |keys: &str| format!("planes:\n- &a {{name: a, mode: host, parent: eth1}}\n- <<: *a\n  {keys}\n");
    let planes = parse(shared("name: b")).planes;
    assert_eq!((planes[1].name.as_str(), &planes[1].parent), ("b", &planes[0].parent));
    assert_refused(&[
        (shared("vlan: 7"), "line 3: planes[1].name: ", "rename one"),
        (shared("vlam: 7"), "line 4: planes[1].vlam: unknown key", "did you mean `vlan`?"),
        (shared("name: b") + "fencing: *a", "line 5: fencing.name: unknown key", "one of mode, profile"),
    ]);
}

fn config_map(config: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\ndata:\n  config.yaml: |\n    {}", config.replace('\n', "\n    "))
}

#[test]
fn names_stay_text_and_parents_are_told_apart_by_spelling() {
    let text = edit("[\"*\"]", "[no, 1e3, 007]").replace("eth1", "[eth1.100, 0C-42-A1-00-00-01, 3B:00.1, fd00::/64]");
    let plane = parse(text).planes.remove(0);
    assert_eq!(plane.namespaces, ["no", "1e3", "007"]);
    let (mac, subnet) = (Parent::Mac([0x0c, 0x42, 0xa1, 0, 0, 1]), Parent::Subnet("fd00::/64".parse().unwrap()));
    assert_eq!(plane.parent, [Parent::Name("eth1.100".into()), mac, Parent::Pci("0000:3b:00.1".into()), subnet]);
}

#[test]
fn broken_yaml_is_refused_with_its_line() {
    assert_refused(&[
        (edit("  mode: annotated", "\tmode: annotated"), "line 12: ", "indent with spaces"),
        (edit("  port", "\u{a0}\u{a0}port"), "line 13: ", "no-break spaces"),
        (edit("[\"*\"]", "[*]"), "line 10: ", "put the star in quotes"),
        (edit("    parent", "     parent"), "line 5: ", "check the indentation"),
        (edit("port: 9000", "mode: taint"), "line 13: `mode` is also on line 12", "keep one"),
        (edit("fencing:", "---\nfencing:"), "line 12: a second YAML document", "remove the `---`"),
        (edit("fencing:", "\0fencing:"), "line 11: ", "U+0000"),
        (edit("eth1", "{{ .Values.nic }}"), "line 5: ", "template"),
        ("a: &a [*a]".into(), "line 1: ", "its own anchor"),
        ("[".repeat(100), "line 1: ", "check the"),
        (
            (1..30).fold("a0: &a0 x\n".into(), |text, n| format!("{text}a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)),
            "line 17: ",
            "aliases",
        ),
        ("#".repeat(2 << 20), "line 1: ", "over 1 MiB"),
        ("kind: ConfigMap\ndata: {config.yml: ''}".into(), "line 1: ", "no `config.yaml`"),
    ]);
}

#[test]
fn a_wrong_key_or_value_gets_a_suggestion() {
    assert_refused(&[
        (edit("podCIDRs", "pod_cidr"), "line 1: pod_cidr: unknown key", "did you mean `podCIDRs`?"),
        (edit("subnet", "subent"), "line 6: planes[0].subent: unknown key", "did you mean `subnet`?"),
        (config_map(&edit("subnet", "subent")), "line 10: planes[0].subent", "`subnet`"),
        (edit("port: 9000", "profle:"), "line 13: fencing.profle: ", "did you mean `profile`?"),
        (
            edit("  mode: annotated\n  port: 9000\n  l", "mode: annotated\n#"),
            "line 12: mode: unknown key",
            "indentation",
        ),
        (edit("macvlan", "MacVLAN"), "line 4: planes[0].mode: ", "did you mean `macvlan`?"),
        (edit("annotated", "reboot"), "line 12: fencing.mode: ", "one of observe, annotated, taint"),
        (edit("    mode: macvlan\n", ""), "line 3: planes[0]: `mode` is missing", "add it"),
        (edit("  - name", "    name"), "line 3: planes: ", "`- ` before each entry"),
        (edit("mtu: 9000", "mtu: 9k"), "line 9: planes[0].mtu: ", "576 to 65535"),
        (edit("port: 9000", "port: 70000"), "line 13: fencing.port: ", "up to 65535"),
        (edit("port: 9000", "port: 0"), "line 13: fencing.port: ", "above 0"),
        (edit("port: 9000", "budget: 120%"), "line 13: fencing.budget: ", "10%"),
        (edit("port: 9000", "watchdog: watchdog0"), "line 13: fencing.watchdog: ", "/dev/watchdog"),
        (edit("port: 9000", "repeatLimit: -1"), "line 13: fencing.repeatLimit: ", "whole number"),
        (edit("port: 9000", "port: [9000]"), "line 13: fencing.port: ", "a single value"),
        ("fencing: taint".into(), "line 1: fencing: ", "`key: value` pairs"),
        (edit("true", "maybe"), "line 14: fencing.loadSoftdog: ", "true or false"),
        (edit("172.20.0.0/15", "172.20.0.1/15"), "line 6: planes[0].subnet: ", "write 172.20.0.0/15"),
        (edit("172.20.0.0/15", "172.020.0.0/15"), "line 6: planes[0].subnet: ", "no prefix"),
        (edit("172.20.0.1", "172.20.0.1/15"), "line 8: planes[0].gateway: ", "such as 172.20.0.1"),
        (edit("eth1", "192.168.1.5"), "line 5: planes[0].parent: ", "or a subnet"),
        (with_key("vlan: 4095"), "line 9: planes[0].vlan: ", "1 to 4094"),
        (with_key("routes: [192.168.0.0/16]"), "line 9: planes[0].routes[0]: ", "the keys to, via"),
        (edit("[\"*\"]", "a, b"), "line 10: planes[0].namespaces[0]: ", "[a, b]"),
        (edit("\"*\"", "team-*"), "line 10: planes[0].namespaces[0]: ", "whole names"),
    ]);
}

#[test]
fn addresses_that_could_collide_are_refused() {
    let rail = |keys| with_plane(&format!("name: rail, mode: macvlan, parent: eth2, {keys}"));
    assert_refused(&[
        (rail("subnet: 172.21.0.0/16"), "line 11: planes[1].subnet: 172.21.0.0/16 overlaps", "`range` of its own"),
        (rail("subnet: 172.20.0.0/16"), "line 11: planes[1].subnet: ", "gateway 172.20.0.1 of plane data"),
        (rail("subnet: fd00::/113"), "line 11: planes[1].subnet: fd00::/113 is too small", "use a /112"),
        (rail("subnet: 10.0.0.0/8"), "line 11: planes[1].subnet[0]: ", "outside podCIDRs"),
        (rail("subnet: 224.0.0.0/8"), "line 11: planes[1].subnet[0]: ", "unicast"),
        (rail("subnet: [172.30.0.0/16, 172.31.0.0/16]"), "line 11: planes[1].subnet: ", "one IPv4 and one IPv6"),
        (rail("subnet: fd00::/64, mtu: 1000"), "line 11: planes[1].mtu: ", "at least 1280"),
        (edit("172.21.0.0/16", "172.21.0.0/17"), "line 7: planes[0].range: 172.21.0.0/17 is too small", "use a /16"),
        (edit("/16]", "/16, 10.250.0.0/24]"), "line 7: planes[0].range: ", "use a /15"),
        (edit("10.244.0.0/16", "fd00:10::/56"), "line 7: planes[0].range: ", "use an IPv6 subnet"),
        (edit("172.21.0.0/16", "172.22.0.0/16"), "line 7: planes[0].range[0]: ", "not inside `subnet`"),
        (
            edit("172.20.0.1", "172.21.0.1"),
            "line 7: planes[0].range: 172.21.0.0/16 covers the gateway",
            "leaves it out",
        ),
        (edit("    range: 172.21.0.0/16\n", ""), "line 6: planes[0].subnet: 172.20.0.0/15 covers", "set `range`"),
        (edit("172.20.0.1", "192.168.0.1"), "line 8: planes[0].gateway[0]: ", "not in `subnet`"),
        (edit("10.244.0.0/16", "10.244.0.0/17, 10.244.1.0/24"), "line 1: podCIDRs[1]: ", "list each address once"),
        (
            with_key("addresses: derived").replace("podCIDRs: [10.244.0.0/16]", ""),
            "line 9: planes[0].addresses: ",
            "`podCIDRs: [10.244.0.0/16]`",
        ),
        (with_key("routes: [{to: 0.0.0.0/0}]"), "line 9: planes[0].routes[0].to: ", "set `gateway`"),
        (with_key("routes: [{to: 10.0.0.0/8}]"), "line 9: planes[0].routes[0].to: ", "narrow the route"),
        (with_key("routes: [{to: fd00::/8}]"), "line 9: planes[0].routes[0].to: ", "address family"),
        (with_key("routes: [{to: 11.0.0.0/8}, {to: 11.0.0.0/8}]"), "line 9: planes[0].routes[1].to: ", "remove"),
        (with_key("routes: [{to: 11.0.0.0/8, via: 12.0.0.1}]"), "line 9: planes[0].routes[0].via: ", "`subnet`"),
        (with_key("routes: [{to: 11.0.0.0/8, via: 172.21.0.9}]"), "line 7: planes[0].range: ", "172.21.0.9"),
    ]);
}

#[test]
fn addresses_are_claimed_unless_there_are_pod_cidrs_to_derive_them_from() {
    let is_claimed = |text: &str| parse(text).planes[0].is_claimed();
    assert!(!is_claimed(CLEAN));
    assert!(is_claimed(&with_key("addresses: claimed")));
    assert!(is_claimed(&edit("podCIDRs: [10.244.0.0/16]", "")));

    let keys = "subnet: 10.1.0.0/24, gateway: 10.1.0.1, exclude: [10.1.0.9, 10.1.0.16/28, 10.1.0.30-10.1.0.250]";
    let pools = parse(format!("planes: [{{name: a, mode: macvlan, parent: eth1, {keys}}}]")).planes[0].address_pools();
    let spans: Vec<_> = pools[0].spans().map(|span| format!("{}-{}", span.start(), span.end())).collect();
    assert_eq!(spans, ["10.1.0.2-10.1.0.8", "10.1.0.10-10.1.0.15", "10.1.0.251-10.1.0.254"]);
}

#[test]
fn pools_that_could_not_work_are_refused() {
    let plane = |keys: &str| format!("planes:\n- {{name: a, mode: macvlan, parent: eth1, {keys}}}");
    let first = "{nodeSelector: {rack: a}, subnet: 10.1.0.0/24, gateway: 10.1.0.1}";
    let second = |keys: &str| plane(&format!("pools: [{first}, {{nodeSelector: {{rack: b}}, {keys}}}]"));
    let whole = second("subnet: 10.2.0.0/24, gateway: 10.2.0.1");
    parse(&whole);
    assert_refused(&[
        (with_key("exclude: 172.21.0.5"), "line 9: planes[0].exclude: ", "`addresses: claimed`"),
        (plane("subnet: 10.1.0.0/24, exclude: 10.2.0.5"), "line 2: planes[0].exclude[0]: ", "not inside `subnet`"),
        (plane("subnet: 10.1.0.0/24, exclude: 10.1.0.0/24"), "line 2: planes[0].subnet: ", "leaves no address"),
        (plane("subnet: 10.1.0.0/24, exclude: 10.1.0.9-10.1.0.1"), "line 2: planes[0].exclude: ", "10.1.0.9"),
        (plane(&format!("subnet: 10.1.0.0/24, pools: [{first}]")), "line 2: planes[0].subnet: ", "into each pool"),
        (second("subnet: 10.2.0.0/24"), "line 2: planes[0].pools[1]: ", "add it as `gateway`"),
        (whole.replace("pools:", "routes: [{to: 10.2.0.0/24}], pools:"), "line 2: planes[0].routes[0].to: ", "already"),
        (second("gateway: 10.2.0.1"), "line 2: planes[0].pools[1]: ", "needs a subnet"),
        (
            second("subnet: 10.1.0.0/24, gateway: 10.1.0.1"),
            "line 2: planes[0].pools[1].subnet: ",
            "each pool a `range` of its own",
        ),
        (second("subnet: fd00::/64"), "line 2: planes[0].pools[1].subnet: ", "other address families"),
        (second("subnet: 10.2.0.0/24, gateway: 10.1.0.1"), "line 2: planes[0].pools[1].gateway[0]: ", "`subnet`"),
        (whole.replace("rack: b", "rack: a, row: x"), "line 2: planes[0].pools[1]: ", "put this one first"),
        (with_plane("name: x, mode: adopt, isolation: none"), "line 11: planes[1].isolation: ", "NICs that it makes"),
    ]);
}

#[test]
fn a_rack_that_is_a_number_selects_as_its_text() {
    let pools = "[{nodeSelector: {rack: 01, gpu: true}, subnet: 10.1.0.0/24}]";
    let config = parse(format!("planes: [{{name: a, mode: macvlan, parent: eth1, pools: {pools}}}]"));
    let labels = |rack: &str| [("rack".into(), rack.into()), ("gpu".into(), "true".into())].into();
    assert_eq!(["01", "1"].map(|rack| config.on_node(&labels(rack)).planes[0].subnet.len()), [1, 0]);
}

#[test]
fn names_and_keys_that_do_not_fit_the_mode_are_refused() {
    assert_refused(&[
        (with_plane("name: data, mode: adopt"), "line 11: planes[1].name: ", "rename one"),
        (with_plane("name: x, mode: adopt, interface: data"), "line 11: planes[1].interface: ", "plane data also"),
        (edit("name: data", "name: Data_1"), "line 3: planes[0].name: ", "lower-case"),
        (edit("name: data", "name: storage-backend-1"), "line 3: planes[0].name: ", "or set `interface`"),
        (edit("name: data", "name: all"), "line 3: planes[0].name: ", "reserves"),
        (with_key("interface: eth0"), "line 9: planes[0].interface: ", "primary NIC"),
        (with_key("interface: ../x"), "line 9: planes[0].interface: ", "letters, digits"),
        (with_key("network: x"), "line 9: planes[0].network: ", "use mode adopt"),
        (edit("    parent: eth1\n", ""), "line 3: planes[0].parent: ", "`parent: eth1`"),
        (with_plane("name: x, mode: ipvlan, parent: eth2"), "line 11: planes[1].subnet: ", "`subnet: "),
        (with_plane("name: x, mode: host"), "line 11: planes[1].parent: ", "`parent: eth1`"),
        (with_plane("name: x, mode: host, parent: eth2, mtu: 1500"), "line 11: planes[1].mtu: ", "takes no `mtu`"),
        (with_plane("name: x, mode: adopt, parent: eth2"), "line 11: planes[1].parent: ", "`network`"),
        (with_plane("name: x, mode: adopt, network: a/b/c"), "line 11: planes[1].network: ", "`namespace/name`"),
    ]);
}

#[test]
fn check_offline_reports_the_planes_or_every_problem() {
    let check = |text: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let output = Command::new(env!("CARGO_BIN_EXE_belay"))
            .args(["check", "--offline", "--config"])
            .arg(file.path())
            .output()
            .unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    let (code, report) = check(&edit("eth1", "not-here"));
    assert!(
        code == Some(0) && report.contains("ok    plane data: mode macvlan, interface data, parent not-here"),
        "{report}"
    );
    let (code, report) = check(&edit("    namespaces: [\"*\"]\n", ""));
    assert!(
        code == Some(0) && report.contains("warn  plane data") && report.contains("closed to every pod"),
        "{report}"
    );
    let (code, report) = check(&with_key("interface: eth0").replace("172.21.0.0/16", "172.21.0.0/17"));
    assert!(
        code == Some(1) && report.contains("2 problems\n  line 7: ") && report.contains("\n  line 9: "),
        "{report}"
    );
}

#[test]
fn every_config_in_the_docs_is_valid() {
    let pages =
        [include_str!("../docs/config.md"), include_str!("../docs/planes.md"), include_str!("../docs/addresses.md")];
    for page in pages {
        let examples: Vec<_> =
            page.split("```yaml\n").skip(1).map(|rest| parse(rest.split("```").next().unwrap())).collect();
        assert!(!examples.is_empty() && examples.iter().all(|config| !config.planes.is_empty()));
    }
}

proptest! {
    #[test]
    fn a_damaged_file_never_panics_and_always_has_a_line(at in 0..CLEAN.len(), cut in 0..12usize, junk in "[ -~\n\té]{0,6}") {
        let text = format!("{}{junk}{}", &CLEAN[..at], CLEAN.get(at + cut..).unwrap_or_default());
        if let Err(error) = Config::parse(text.as_bytes()) {
            let Invalid(problems) = error.downcast().unwrap();
            prop_assert!(problems.iter().all(|problem| (1..=text.lines().count() + 1).contains(&problem.line)), "{problems:?}");
        }
    }
}

#[test]
fn the_seal_takes_names_ports_addresses_and_subnets() {
    use belay::protocol::seal::SealAllow::{Network, Tcp, Udp};
    let settings = |keys: &str| parse(format!("fencing: {{{keys}}}")).fencing.settings().seal;
    assert_eq!(settings("").map(|seal| (seal.limit.as_secs(), seal.allows.len())), Some((600, 0)));
    assert_eq!(settings("onIsolation: reset"), None);
    assert_eq!(*settings("sealAllows: ssh").unwrap().allows, [Tcp(22)]);
    let seal = settings("sealLimit: 1h, sealAllows: [BGP, udp/53, 10.0.0.1, 'fd00::/64']").unwrap();
    let ip = |text: &str| text.parse().unwrap();
    assert_eq!(*seal.allows, [Tcp(179), Udp(53), Network(ip("10.0.0.1"), 32), Network(ip("fd00::"), 64)]);
    assert_eq!(seal.limit.as_secs(), 3600);

    let refused = |keys: &str, fix| (format!("fencing: {{{keys}}}"), "line 1: fencing.", fix);
    assert_refused(&[
        refused("sealLimit: 600", "with its unit"),
        refused("sealLimit: 0s", "from 10s to 24h"),
        refused("sealAllows: [tcp/0]", "has no port"),
        refused("sealAllows: [0.0.0.0/0]", "nothing sealed"),
        refused("sealAllows: [10.0.0.1/8]", "host bits"),
        refused("sealAllows: [telnet]", "write ssh, bgp"),
        refused(&format!("sealAllows: [{}]", "bfd, ".repeat(22)), "over 64"),
        refused("watchdogModule: --force", "no module's name"),
        refused("onIsolation: reboot", "reset"),
    ]);
}
