//! The lab's BMCs do what the other tests rely on.

use serde_json::json;

use lab::power::PowerCommand::{Off, On};
use lab::power::power_template;
use lab::{Kind, Lab, NodeSpec, Spec, eventually, secs};

#[test]
#[ignore = "slow: run by make test-long"]
fn the_example_template_switches_a_node_off_and_on_unless_its_bmc_fails_or_hangs() {
    let lab = Lab::take(Spec::new("bmc").nodes(2).node(1, NodeSpec::default().hosts_power()).setup(Lab::add_bmcs));
    let (namespace, node, bmc) = (lab.namespace("bmc"), lab.node("n2"), lab.bmc("n2"));
    lab.apply_power_template(&namespace);
    let succeeds = |name: &str, action: &str| {
        let mut pod = power_template()["template"].take();
        let annotations = json!({"fencing/node": "n2", "fencing/id": bmc.ip().to_string()});
        pod["metadata"] = json!({"name": name, "namespace": namespace, "annotations": annotations});
        (pod["spec"]["nodeName"], pod["spec"]["restartPolicy"]) = ("n1".into(), "Never".into());
        pod["spec"]["containers"][0]["args"] = json!([format!("--action={action}"), "--power-timeout=4"]);
        lab.create(Kind::POD, &pod);
        let name = format!("{namespace}/{name}");
        eventually("the pod ends", secs(90), || match lab.get(Kind::POD, &name).unwrap()["status"]["phase"].as_str() {
            Some("Succeeded") => Ok(true),
            Some("Failed") => Ok(false),
            _ => Err(lab.logs(&name, "fence")),
        })
    };

    lab.cut("n2");
    node.freeze();
    bmc.hang();
    assert!(!succeeds("hangs", "off") && node.is_on() && bmc.commands().is_empty());
    bmc.mend();
    bmc.fail();
    assert!(!succeeds("fails", "off") && node.is_on());
    bmc.mend();
    assert!(succeeds("off", "off") && !node.is_on());
    lab.heal("n2");
    assert!(succeeds("on", "on"));
    lab.await_ready("n2");
    assert_eq!((bmc.commands(), lab.bmc("n1").commands()), (vec![Off, Off, On], vec![]));
}
