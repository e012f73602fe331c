//! A job under `belay run` outlasts the loss of nodes.

use serde_json::json;

use super::rig::{armed, text};
use crate::ranks::{PROGRAM, Ranks, called, name, plain};
use lab::{Kind, eventually, secs};

/// One rank on each node, at first.
fn spread(kind: &str, program: &str) -> Vec<serde_json::Value> {
    let mut objects = plain(kind, program);
    let template = &mut objects[0]["spec"]["template"];
    template["metadata"]["labels"]["app"] = "train".into();
    template["spec"]["topologySpreadConstraints"] = json!([{
        "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": {"app": "train"}},
    }]);
    objects
}

#[test]
fn a_job_runs_again_after_rank_0_has_lost_its_node_and_a_pod_goes_during_the_restart() {
    let rig = armed("failover");
    let ranks = Ranks::start(&rig, "lost-node", "--max-restarts 0", &spread("statefulset", PROGRAM));
    let before = ranks.run(1, 3);
    let node = text(&before[0]["spec"]["nodeName"]);
    // The restart cannot end until the scheduler is back.
    rig.scheduler().freeze();
    rig.fails_over(&node, || {
        rig.node(&node).crash();
        // As a collective does when a peer stops answering.
        ranks.exit(&before[2], 1);
    });
    eventually("the group knows what it waits for", secs(60), || {
        let groups = ranks.groups("train").ok();
        if groups.contains("its node was fenced") && groups.contains("2 of 3; rank 0 ") { Ok(()) } else { Err(groups) }
    });
    rig.delete(Kind::POD, &ranks.at(&name(&before[1])));
    rig.scheduler().thaw();

    let after = ranks.run(2, 3);
    ranks.all_say(&after, &format!("because {} was lost: its node was fenced", called(0, &before)));
    ranks.kept(&before[2..]);
    rig.rejoin(&node);
    ranks.run(2, 3);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_job_whose_policy_ignores_disruptions_completes_after_a_partition() {
    let rig = armed("failover");
    let mut objects = spread("job", &format!("trap '' TERM; {PROGRAM}"));
    objects[0]["spec"]["backoffLimit"] = 0.into();
    objects[0]["spec"]["podFailurePolicy"] =
        json!({"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]});
    let ranks = Ranks::start(&rig, "partition", "", &objects);
    let before = ranks.run(1, 3);
    let node = text(&before[1]["spec"]["nodeName"]);
    rig.fails_over(&node, || rig.cut(&node));
    let after = ranks.run(2, 3);
    ranks.all_say(&after, &format!("because {} was lost: its node was fenced", called(1, &before)));
    ranks.all_say(&after[..1], "so it is killed");
    after.iter().for_each(|pod| ranks.exit(pod, 0));
    ranks.job_ends("Complete");
    ranks.kept([&before[0], &before[2]]);
    rig.rejoin(&node);
}
