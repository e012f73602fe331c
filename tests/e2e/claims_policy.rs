//! The admission policy that confines an agent to its claims. Each write of an agent is a dry run.

use serde_json::{Value, json};

use crate::caller::{Caller, Write};
use crate::claims_lab::{CLAIM, spec};
use crate::workload::with;
use lab::{Kind, Lab, eventually, secs};

fn claim(name: &str, holder: Option<(&str, &str)>) -> Value {
    let holder = holder.map(|(node, boot)| json!({"holder": {"node": node, "bootID": boot}}));
    let spec = with(json!({"version": 1}), holder.unwrap_or(json!({})));
    json!({"apiVersion": "belay.dev/v1", "kind": "AddressClaim", "metadata": {"name": name}, "spec": spec})
}

fn create(object: Value) -> Write {
    ("POST", format!("{}/{}", CLAIM.0, CLAIM.1), object)
}

fn give(stored: &Value, node: Option<&str>, labels: Value) -> Write {
    let name = stored["metadata"]["name"].as_str().unwrap();
    let metadata = json!({"resourceVersion": stored["metadata"]["resourceVersion"], "labels": labels});
    ("PUT", CLAIM.path(name), with(claim(name, node.map(|node| (node, "new"))), json!({"metadata": metadata})))
}

fn delete(stored: &Value) -> Write {
    ("DELETE", CLAIM.path(stored["metadata"]["name"].as_str().unwrap()), json!({"dryRun": ["All"]}))
}

#[test]
fn an_agent_changes_only_its_own_claims_and_those_whose_holder_is_gone() {
    let lab = Lab::take(spec());
    let taint = json!({"key": "belay.dev/fenced", "value": "b1", "effect": "NoSchedule"});
    let status = json!({"nodeInfo": {"bootID": "b1"}});
    lab.create(Kind::NODE, &json!({"metadata": {"name": "fenced"}, "spec": {"taints": [taint]}, "status": status}));
    let boot = lab.node("n2").boot_id();
    let holders = [("n1", "b0"), ("n2", boot.as_str()), ("n2", "earlier"), ("fenced", "b1"), ("deleted", "b1")];
    let mut number = 0;
    let mut store = |holder| {
        number += 1;
        lab.create(CLAIM, &claim(&format!("10.9.9.{number}"), holder))
    };
    let ([own, held, rebooted, fenced, deleted], free) = (holders.map(|it| store(Some(it))), store(None));
    let (plain, over) = (|| json!({}), || json!({"belay.dev/taken-over": "true"}));
    for agent in [Caller::agent(&lab, Some("n1")), Caller::unchecked_agent(&lab, "n1")] {
        agent.may(create(claim("10.9.9.99", Some(("n1", "b")))));
        agent.may(give(&free, Some("n1"), plain()));
        agent.may(give(&own, None, plain()));
        agent.may(delete(&own));
        for gone in [&rebooted, &deleted, &fenced] {
            eventually("the policy has seen the Node", secs(30), || {
                let (method, path, body) = give(gone, Some("n1"), over());
                Some(agent.send(method, &path, &body))
                    .filter(|answer| answer["status"] == "Failure")
                    .map_or(Ok(()), Err)
            });
        }

        agent.may_not(create(claim("10.9.9.99", Some(("n2", "b")))), "only for its own node");
        agent.may_not(create(claim("10.9.9.99", None)), "only for its own node");
        agent.may_not(give(&own, Some("n2"), over()), "only for its own node");
        for write in [give(&held, None, plain()), delete(&held), delete(&free), give(&free, None, plain())] {
            agent.may_not(write, "only for its own node");
        }
        agent.may_not(give(&held, Some("n1"), plain()), "that another node holds");
        let (method, path, body) = give(&held, Some("n1"), over());
        let answer = agent.send(method, &path, &body);
        assert!(answer["message"].as_str().is_some_and(|it| it.contains("only once that has been fenced")), "{answer}");
        let lasting = json!({"metadata": {"finalizers": ["example.com/keep"]}});
        agent.may_not(create(with(claim("10.9.9.99", Some(("n1", "b"))), lasting)), "no finalizer");
    }
    Caller::kubelet(&lab, "n1").is_forbidden(create(claim("10.9.9.99", Some(("n1", "b")))));
    lab.delete(Kind::NODE, "fenced");
    (1..=number).for_each(|number| lab.delete(CLAIM, &format!("10.9.9.{number}")));
}
