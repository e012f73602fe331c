//! How a node is to be switched off, by kube-fencing's annotations on its Node and its PodTemplate.

use std::sync::Arc;
use std::time::Duration;

use super::status::Options;
use crate::protocol::ids::NodeName;
use crate::protocol::node::Node;
use crate::protocol::record::Why;

const DEFAULT_TEMPLATE: &str = "fencing";

/// How one node is fenced.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The PodTemplate that switches it off.
    pub template: Arc<Template>,
    /// What that calls the machine.
    pub id: Arc<str>,
    /// `fencing/mode`.
    pub mode: Arc<str>,
    /// How much longer than it takes to be lost the node gets to come back.
    pub timeout: Duration,
    /// The name of the after-hook's PodTemplate.
    pub after_hook: Option<Arc<str>>,
}

/// What the controller reads from a PodTemplate.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Template {
    /// Its name.
    pub name: String,
    /// Its annotation `fencing/enabled`.
    pub enabled: Option<Arc<str>>,
    /// Its annotation `fencing/mode`.
    pub mode: Option<Arc<str>>,
    /// That annotation on its pod, which in kube-fencing outranks even the Node's.
    pub pod_mode: Option<Arc<str>>,
    /// Its other annotations.
    pub options: Options,
    /// The node to which its pod is bound, past the scheduler.
    pub node_name: Option<NodeName>,
}

/// The name of the node's PodTemplate.
pub fn template_name(node: &Node) -> &str {
    node.power.template.as_deref().unwrap_or(DEFAULT_TEMPLATE)
}

/// Says that the PodTemplate of that name is missing.
pub fn missing(name: &str) -> Why {
    let message = format!("there is no PodTemplate `{name}` in the namespace belay-power; create it, or name another");
    Why { reason: "TemplateMissing".into(), message }
}

impl Plan {
    /// The plan for a node with that template, or what is wrong with it. `None` if the node has not opted in.
    pub fn of(node: &Node, template: Option<Arc<Template>>) -> Option<Result<Self, Why>> {
        let default = template.as_ref().filter(|_| !node.control_plane).and_then(|template| template.enabled.as_ref());
        // A template that opted the node in may have been deleted, and that must not pass in silence.
        let was_in = template.is_none() && node.power.status().is_some();
        let enabled = node.enabled.as_ref().or(default).map_or(was_in, |value| value.eq_ignore_ascii_case("true"));
        enabled.then(|| Self::read(node, template.ok_or_else(|| missing(template_name(node)))?))
    }

    /// Whether a fence ends in a failover.
    pub fn fails_over(&self) -> bool {
        &*self.mode != "none"
    }

    fn read(node: &Node, template: Arc<Template>) -> Result<Self, Why> {
        let refuse = |reason: &str, message: String| Why { reason: reason.into(), message };
        let (own, default) = (&node.power.options, &template.options);
        let mode = template.pod_mode.as_ref().or(node.mode.as_ref()).or(template.mode.as_ref());
        let mode = mode.cloned().unwrap_or_else(|| "flush".into());
        match &*mode {
            "taint" | "flush" | "none" => {}
            "delete" => {
                let why = "fencing/mode=delete is refused, because only the Node keeps a machine out of service while a \
                           Job may still switch it off; use taint, and delete the Node in an after-hook";
                return Err(refuse("ModeRefused", why.into()));
            }
            _ => return Err(refuse("ModeRefused", format!("`{mode}` is no fencing/mode; write taint, flush or none"))),
        }
        let timeout = own.timeout.as_ref().or(default.timeout.as_ref()).map_or(Ok(0), |text| {
            let bad = |_| refuse("BadTimeout", format!("`{text}` is no fencing/timeout; write a number of seconds"));
            text.trim().parse::<i64>().map_err(bad)
        })?;
        if template.node_name.as_ref() == Some(&node.name) {
            let why = format!("PodTemplate `{}` binds its pod to this very node; remove its nodeName", template.name);
            return Err(refuse("RunsOnItsVictim", why));
        }
        Ok(Self {
            id: own.id.clone().or(default.id.clone()).unwrap_or_else(|| node.name.as_str().into()),
            mode,
            timeout: Duration::from_secs(timeout.try_into().unwrap_or(0)),
            after_hook: own.after_hook.clone().or(default.after_hook.clone()).filter(|name| !name.is_empty()),
            template,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::node::tests::node;

    fn text(value: &str) -> Option<Arc<str>> {
        Some(value.into())
    }

    fn plan(change: impl FnOnce(&mut Node, &mut Template)) -> Option<Result<Plan, String>> {
        let (mut node, mut template) = (Node { enabled: text("true"), ..node() }, Template::default());
        change(&mut node, &mut template);
        Plan::of(&node, Some(template.into())).map(|plan| plan.map_err(|why| why.reason))
    }

    #[test]
    fn a_node_outranks_its_template_which_outranks_the_defaults() {
        let read = |change: &dyn Fn(&mut Node, &mut Template)| {
            let plan = plan(change).unwrap().unwrap();
            format!("{} {} {:?} {:?}", plan.id, plan.mode, plan.timeout, plan.after_hook)
        };
        let options = |id, timeout, hook| Options { id: text(id), timeout: text(timeout), after_hook: text(hook) };
        let defaults = |_: &mut Node, it: &mut Template| (it.mode, it.options) = (text("none"), options("t", "5", "h"));
        assert_eq!(read(&|_, _| {}), "n flush 0ns None");
        assert_eq!(read(&defaults), "t none 5s Some(\"h\")");
        let own = |node: &mut Node, template: &mut Template| {
            defaults(node, template);
            (node.mode, node.power.options) = (text("taint"), options("own", "-1", ""));
        };
        assert_eq!(read(&own), "own taint 0ns None");
    }

    #[test]
    fn a_template_opts_in_the_workers_that_have_not_opted_out() {
        let is_in = |control_plane, own: Option<&str>, default: Option<&str>| {
            let change = |node: &mut Node, template: &mut Template| {
                (node.control_plane, node.enabled, template.enabled) =
                    (control_plane, own.map(Into::into), default.map(Into::into));
            };
            plan(change).is_some()
        };
        assert!(is_in(false, None, Some("true")) && is_in(true, Some("true"), None));
        assert!(
            !is_in(false, None, None) && !is_in(false, Some("false"), Some("true")) && !is_in(true, None, Some("true"))
        );
    }

    #[test]
    fn what_cannot_be_honoured_is_refused() {
        let reason = |change: fn(&mut Node, &mut Template)| plan(change).unwrap().unwrap_err();
        assert_eq!(reason(|node, _| node.mode = text("delete")), "ModeRefused");
        assert_eq!(reason(|_, template| template.pod_mode = text("Taint")), "ModeRefused");
        assert_eq!(reason(|node, _| node.power.options.timeout = text("1m")), "BadTimeout");
        assert_eq!(reason(|_, template| template.node_name = Some("n".into())), "RunsOnItsVictim");
        let without_template = Plan::of(&Node { enabled: text("true"), ..node() }, None);
        assert_eq!(without_template.unwrap().unwrap_err().reason, "TemplateMissing");
    }
}
