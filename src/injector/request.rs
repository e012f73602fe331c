//! What a pod asks for with its labels and annotations.

use std::fmt;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use crate::inject::Injection;
use crate::workloads::INJECT_LABEL;

const PLANES: &str = "belay.dev/planes";
const FLAGS: &str = "belay.dev/flags";
/// The most words in the flags. Some lists of them take time that grows with their square.
const MAX_WORDS: usize = 512;

/// The flags of `belay inject` that a pod asks for.
pub struct Request(Vec<String>);

impl Request {
    /// `None` for a pod without the label.
    pub fn of(metadata: &Value) -> anyhow::Result<Option<Self>> {
        let (labels, annotations) = (&metadata["labels"], &metadata["annotations"]);
        let mut words = match labels[INJECT_LABEL].as_str() {
            None => return Ok(None),
            Some("wait") => Vec::new(),
            Some("run") => vec!["--run".to_owned()],
            Some(other) => {
                bail!("the label {INJECT_LABEL} must be wait or run, not {other:?}; remove it to do without Belay")
            }
        };
        // A label's value cannot hold a comma, and a plane's name holds no dot.
        let planes = match (names(&annotations[PLANES], ','), names(&labels[PLANES], '.')) {
            (Some(one), Some(other)) if one != other => {
                bail!("the annotation {PLANES} and the label {PLANES} name different planes; remove one of them")
            }
            (one, other) => one.or(other).unwrap_or_default(),
        };
        words.extend(planes.into_iter().flat_map(|plane| ["--plane", plane]).map(String::from));
        let flags = shlex::split(annotations[FLAGS].as_str().unwrap_or_default());
        let flags = flags.with_context(|| format!("the annotation {FLAGS} ends inside quotes or after a backslash"))?;
        ensure!(
            !flags.iter().any(|it| it == "--run"),
            "remove --run from {FLAGS}, and set the label {INJECT_LABEL} to run"
        );
        // It could overrule the label, and would miss a pod whose task a later webhook names, as LeaderWorkerSet's does.
        ensure!(
            !flags.iter().any(|it| it.starts_with("--task-flags")),
            "remove --task-flags from {FLAGS}, and give each task's template that annotation with its own flags"
        );
        words.extend(flags);
        let count = words.iter().flat_map(|word| word.split(',')).count();
        ensure!(count <= MAX_WORDS, "{PLANES} and {FLAGS} are over the limit of {MAX_WORDS} words");
        Ok(Some(Self(words)))
    }

    /// `image` is that of `belay wait`, unless the pod names another.
    pub fn injection(&self, image: &str) -> anyhow::Result<Injection> {
        let words = ["--image", image].into_iter().chain(self.0.iter().map(String::as_str));
        Injection::from_words(words).with_context(|| format!("{PLANES} and {FLAGS} ask for `{self}`"))
    }
}

/// The command that would do the same.
impl fmt::Display for Request {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = ["belay", "inject"].into_iter().chain(self.0.iter().map(String::as_str));
        out.write_str(&shlex::Quoter::new().allow_nul(true).join(words).unwrap_or_default())
    }
}

fn names(list: &Value, separator: char) -> Option<Vec<&str>> {
    Some(list.as_str()?.split(separator).map(str::trim).filter(|name| !name.is_empty()).collect())
}
