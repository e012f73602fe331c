//! Reading a pod's labels and an owner's fields, any of which may be missing or malformed.

use serde_json::Value;

use crate::cluster::pods::Pod;
use crate::yaml::tree::Node;

pub fn label<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    pod.labels.get(key).map(String::as_str)
}

/// `key` must be in [`super::Framework::annotations`].
pub fn annotation<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    pod.annotations.get(key).map(String::as_str)
}

pub fn label_number(pod: &Pod, key: &str) -> Option<u32> {
    label(pod, key)?.parse().ok()
}

pub fn count(value: &Value) -> Option<u32> {
    value.as_u64().map(|count| u32::try_from(count).unwrap_or(u32::MAX))
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// The number at the end of a pod's name.
pub fn ordinal(pod: &Pod) -> Option<u32> {
    pod.name.rsplit_once('-')?.1.parse().ok()
}

/// The label that asks the admission webhook for Belay.
pub const INJECT_LABEL: &str = "belay.dev/inject";

/// Whether a pod template has [`INJECT_LABEL`].
pub fn is_labelled(template: &Value) -> bool {
    template["metadata"]["labels"][INJECT_LABEL].is_string()
}

/// The pod's `spec` at `path`, as that of `task`.
pub fn template<'a>(node: &'a mut Node, path: &str, task: &str) -> Option<(String, &'a mut Node)> {
    node.all_mut(path).pop().map(|spec| (task.to_owned(), spec))
}

/// The pod's `spec` of a job that has no tasks.
pub fn only_template(spec: &mut Node) -> Vec<(String, &mut Node)> {
    Vec::from_iter(template(spec, "template.spec", ""))
}

/// The pod's `spec` in each value of a map whose keys name tasks, as Kubeflow has them.
pub fn replica_templates(specs: &mut Node) -> Vec<(String, &mut Node)> {
    specs.fields_mut().filter_map(|(task, spec)| template(spec, "template.spec", &task.to_lowercase())).collect()
}
