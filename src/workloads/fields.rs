//! Reading a pod's labels and an owner's fields, any of which may be missing or malformed.

use serde_json::Value;

use crate::cluster::pods::Pod;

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
