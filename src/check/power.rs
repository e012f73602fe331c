//! Whether each node that has opted in to power fencing could be switched off, by what the controller says on its Node.

use std::collections::BTreeMap;

use super::{Finding, Level, some_of};
use crate::cluster::node_list::ListedNode;
use crate::config::Mode;
use crate::fencing::power_cover::{PowerController, hook_warning, set_up, template};
use crate::protocol::record::State;

const CHECK: &str = "power";

/// One finding for all the nodes of which the same is true.
pub(super) fn check(mode: Mode, members: &[ListedNode], controller: PowerController) -> Vec<Finding> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for member in members.iter().filter(|member| template(&member.node).is_some()) {
        let warning = hook_warning(&member.node).map(|why| (Level::Warn, why.message));
        for found in assess(mode, member, controller).into_iter().chain(warning) {
            nodes.entry(found).or_default().push(&member.node.name);
        }
    }
    let finding = |((level, text), names): ((Level, String), Vec<_>)| {
        let text = format!("{}: {text}", some_of(&names));
        match level {
            Level::Ok => Finding::ok(CHECK, text),
            level => Finding { level, ..Finding::from_error(CHECK, &text, "correct the Node or its PodTemplate") },
        }
    };
    let unknown = (controller == PowerController::Unknown).then(|| {
        let fix = "check with credentials that may get the Lease belay-power in the namespace belay-power";
        Finding::warn(CHECK, "cannot tell whether a power controller runs", fix)
    });
    nodes.into_iter().map(finding).chain(unknown).collect()
}

fn assess(mode: Mode, member: &ListedNode, controller: PowerController) -> Option<(Level, String)> {
    let node = &member.node;
    // Such an annotation may be meant for kube-fencing, and matters little while the node does not rely on Belay's power.
    let relies = mode != Mode::Observe && member.record().is_none_or(|record| record.state != State::Armed);
    match set_up(node, controller) {
        Ok(status) => Some((Level::Ok, format!("PodTemplate {} is there to switch the machine off", status.template))),
        Err(why) if why.reason == "Disabled" => None,
        Err(why) if node.power.status().is_some() || relies => Some((Level::Fail, why.message)),
        Err(why) => Some((Level::Warn, why.message)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fencing::fleet::tests::{member, powered};

    fn found(mode: Mode, members: &[ListedNode], controller: PowerController) -> Vec<String> {
        let line = |it: Finding| format!("{:?} {} | {}", it.level, it.message, it.fix.unwrap_or_default());
        check(mode, members, controller).into_iter().map(line).collect()
    }

    #[test]
    fn a_missing_template_fails_and_a_missing_hook_warns() {
        let missing = json!({"reason": "TemplateMissing", "message": "there is none; create it"});
        let members = [
            powered("a", json!({"problem": missing})),
            powered("b", json!({"problem": missing})),
            powered("c", json!({"warning": missing})),
            member("d", &[], Value::Null),
        ];
        let expected = [
            "Ok c: PodTemplate ipmi is there to switch the machine off | ",
            "Warn c: its after-hook would not run: there is none | create it",
            "Fail a, b: there is none | create it",
        ];
        assert_eq!(found(Mode::Observe, &members, PowerController::Up), expected);
        assert!(found(Mode::Taint, &members, PowerController::Unknown)[3].starts_with("Warn cannot tell"));
    }

    #[test]
    fn a_template_with_no_controller_fails_if_nothing_else_would_fence_the_node() {
        let naming = |state: &str| {
            let mut node = member("a", &[], json!({"state": state}));
            node.node.power.template = Some("ipmi".into());
            [node]
        };
        for (mode, state, level) in
            [(Mode::Taint, "Unarmed", "Fail"), (Mode::Taint, "Armed", "Warn"), (Mode::Observe, "Unarmed", "Warn")]
        {
            let found = found(mode, &naming(state), PowerController::Down).remove(0);
            assert!(found.starts_with(&format!("{level} a: no power controller leads")), "{found}");
        }
        assert!(found(Mode::Taint, &naming("Unarmed"), PowerController::Up)[0].contains("fencing/enabled=true"));
        let mut disabled = naming("Unarmed");
        disabled[0].node.enabled = Some("false".into());
        assert_eq!(found(Mode::Taint, &disabled, PowerController::Down), [""; 0]);
    }
}
