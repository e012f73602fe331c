//! Adds the `belay wait` init container and its volumes to the pod templates of a manifest. Pure.

use anyhow::{Context, bail, ensure};

use crate::workloads::{self, Warning, WorkloadKind};
use crate::yaml::tree::{self as yaml, Node};

const CONTAINER: &str = "belay-wait";
const SOCKET_VOLUME: &str = "belay-socket";
const PEERS_VOLUME: &str = "belay-peers";

const NEEDS_SIZE: &str =
    "left as it is, because it does not say how large its group is; pass --size, --min or --no-barrier";

/// All that the `restricted` Pod Security level asks of a container.
const SECURITY: &str = "{allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, readOnlyRootFilesystem: true, \
                        runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}";

/// What to add to each pod template.
#[derive(Clone, Debug)]
pub struct Injection {
    /// Belay's image.
    pub image: String,
    /// The flags of `belay wait`, without `--out`.
    pub flags: Vec<String>,
    /// Where every container finds the files.
    pub out: String,
    /// The CSI driver that brings the socket.
    pub driver: &'static str,
    /// The folder in which `belay wait` looks for the socket.
    pub socket_folder: String,
}

/// The image that `daemonset/` named when this was built.
pub fn default_image() -> Option<String> {
    let documents = yaml::parse(include_str!("../../daemonset/kustomization.yaml")).ok()?;
    let image = documents.first()?.items_at("images").first()?;
    Some(format!("{}:{}", image.text_at("newName")?, image.text_at("newTag")?))
}

impl Injection {
    /// The changed manifest, and warnings about what would stop its pods from passing the barrier.
    pub fn apply(&self, manifest: &str) -> anyhow::Result<(String, Vec<String>)> {
        let mut documents = yaml::parse(manifest)?;
        let (mut warnings, mut changed) = (Vec::new(), 0);
        for document in &mut documents {
            let is_list = document.text_at("kind") == Some("List");
            for object in if is_list { document.all_mut("items.*") } else { vec![document] } {
                let Some(kind) = workloads::kind_of(object) else { continue };
                let name = [object.text_at("kind"), object.text_at("metadata.name")].map(Option::unwrap_or_default);
                let name = name.join(" ");
                if kind.needs_size && !self.has_flag(&["--size", "--min", "--no-barrier"]) {
                    warnings.push(format!("{name}: {NEEDS_SIZE}"));
                    continue;
                }
                let texts = (kind.warnings)(object).into_iter().filter_map(|warning| self.warning_text(warning));
                warnings.extend(texts.map(|text| format!("{name}: {text}")));
                for spec in (kind.pod_specs)(object) {
                    self.add_to(spec).with_context(|| name.clone())?;
                    changed += 1;
                }
            }
        }
        ensure!(changed > 0, "it has no pod template to add to; {}", known_kinds());
        Ok((documents.iter().map(Node::print).collect::<Vec<_>>().join("---\n"), warnings))
    }

    /// What to tell the user, unless a flag of `belay wait` lifts the warning.
    fn warning_text(&self, warning: Warning) -> Option<String> {
        let (lifted_by, text): (&[&str], _) = match warning {
            Warning::StartsInTurn(fix) => (
                &["--min", "--selector"],
                format!("its pods start in turn, so the first cannot wait for the rest; {fix}"),
            ),
            Warning::NoRanks(text) => (&["--size", "--min"], text.into()),
            Warning::NoService(text) => (&["--service"], text.into()),
        };
        (!self.has_flag(lifted_by) && !self.has_flag(&["--no-barrier"])).then_some(text)
    }

    fn has_flag(&self, any_of: &[&str]) -> bool {
        self.flags.iter().any(|flag| any_of.contains(&flag.as_str()))
    }

    fn add_to(&self, spec: &mut Node) -> anyhow::Result<()> {
        let first = spec.items_at("containers").first().context("a pod template has no containers")?;
        let mut fresh = snippet(&format!("{{name: {CONTAINER}, image: , args: , securityContext: {SECURITY}}}"))?;
        if matches!(spec.text_at("securityContext.runAsUser"), None | Some("0")) {
            *fresh.entry("securityContext")?.entry("runAsUser")? = Node::Plain("65532".into());
        }
        if let Some(resources) = resources_like(first) {
            *fresh.entry("resources")? = resources;
        }
        let wait = named(spec.list("initContainers")?, CONTAINER, fresh);
        let args = std::iter::once("wait").chain(self.flags.iter().map(String::as_str)).chain(["--out", &self.out]);
        *wait.entry("image")? = Node::string(&self.image);
        *wait.entry("args")? = Node::List(args.map(Node::string).collect());
        mount(wait, SOCKET_VOLUME, &self.socket_folder, true)?;
        mount(wait, PEERS_VOLUME, &self.out, false)?;
        for container in spec.all_mut("containers.*") {
            mount(container, PEERS_VOLUME, &self.out, true)?;
        }
        let socket = snippet(&format!("{{name: {SOCKET_VOLUME}, csi: {{driver: {}, readOnly: true}}}}", self.driver))?;
        named(spec.list("volumes")?, SOCKET_VOLUME, socket);
        named(spec.list("volumes")?, PEERS_VOLUME, snippet(&format!("{{name: {PEERS_VOLUME}, emptyDir: {{}}}}"))?);
        Ok(())
    }
}

fn known_kinds() -> String {
    let (with_flags, always): (Vec<&WorkloadKind>, _) = workloads::KINDS.iter().partition(|kind| kind.needs_size);
    let list = |kinds: Vec<&WorkloadKind>| kinds.iter().map(|kind| kind.title).collect::<Vec<_>>().join(", ");
    format!("Belay knows {}, and with --size, --min or --no-barrier also {}", list(always), list(with_flags))
}

/// The container's CPU and memory. An init container with the same adds nothing to what the pod requests, passes the
/// same quota, and leaves a Guaranteed pod Guaranteed, which pinned CPUs depend on.
fn resources_like(container: &Node) -> Option<Node> {
    let map = |fields: Vec<(Node, Node)>| (!fields.is_empty()).then_some(Node::Map(fields));
    let bound = |bound: &str| {
        let amount =
            |name: &str| Some((Node::string(name), container.at(&format!("resources.{bound}.{name}"))?.clone()));
        Some((Node::string(bound), map(["cpu", "memory"].into_iter().filter_map(amount).collect())?))
    };
    map(["requests", "limits"].into_iter().filter_map(bound).collect())
}

fn mount(container: &mut Node, volume: &str, path: &str, read_only: bool) -> anyhow::Result<()> {
    let name = container.text_at("name").unwrap_or_default().to_owned();
    let mounts = container.list("volumeMounts")?;
    let there = mounts.iter().filter(|it| it.text_at("mountPath").map(std::path::Path::new) == Some(path.as_ref()));
    if let Some(other) = there.filter_map(|it| it.text_at("name")).find(|other| *other != volume) {
        bail!("container {name} already has volume {other} at {path}; choose another folder with --out");
    }
    let fresh = format!("{{name: {volume}, mountPath: {}}}", if read_only { ", readOnly: true" } else { "" });
    *named(mounts, volume, snippet(&fresh)?).entry("mountPath")? = Node::string(path);
    Ok(())
}

/// The item with this name. `fresh` is appended only if there is none, so that changes made by hand stay.
fn named<'a>(items: &'a mut Vec<Node>, name: &str, fresh: Node) -> &'a mut Node {
    let at = items.iter().position(|item| item.text_at("name") == Some(name)).unwrap_or_else(|| {
        items.push(fresh);
        items.len() - 1
    });
    &mut items[at]
}

fn snippet(text: &str) -> anyhow::Result<Node> {
    yaml::parse(text)?.pop().context("an empty snippet")
}
