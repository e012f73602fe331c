//! The workload objects that say how large a group is.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::runtime::watcher;

use super::pods::Pod;
use super::{ApiError, Cluster, Watched};

/// The owner reference that controls an object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Controller {
    /// Its API group and version, such as `apps/v1`.
    pub api_version: String,
    /// Its kind.
    pub kind: String,
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
}

/// Where the API serves one kind of workload object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResourceType {
    /// Its API group, which is empty for the core group.
    pub group: &'static str,
    /// The version that Belay reads.
    pub version: &'static str,
    /// Its kind.
    pub kind: &'static str,
    /// Its name in API paths.
    pub plural: &'static str,
}

/// A workload object of any kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Owner {
    /// Its UID.
    pub uid: String,
    /// What controls it in turn.
    pub controller: Option<Controller>,
    /// Its `spec` and `status`.
    pub body: serde_json::Value,
}

impl Controller {
    pub(super) fn of(meta: &ObjectMeta) -> Option<Self> {
        let owner = meta.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))?.clone();
        Some(Self { api_version: owner.api_version, kind: owner.kind, name: owner.name, uid: owner.uid })
    }

    /// A reference to `pod` itself.
    pub fn for_pod(pod: &Pod) -> Self {
        Self { api_version: "v1".into(), kind: "Pod".into(), name: pod.name.clone(), uid: pod.uid.clone() }
    }
}

impl ResourceType {
    /// Whether an object with this `apiVersion` and `kind` is of this type, in any version.
    pub fn matches(self, api_version: &str, kind: &str) -> bool {
        kind == self.kind && api_version.split_once('/').map_or("", |(group, _)| group) == self.group
    }

    /// A reference to one object of this type.
    pub fn reference(self, name: &str, uid: &str) -> Controller {
        Controller {
            api_version: self.resource().api_version,
            kind: self.kind.into(),
            name: name.into(),
            uid: uid.into(),
        }
    }

    pub(super) fn resource(self) -> ApiResource {
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(self.group, self.version, self.kind), self.plural)
    }

    pub(super) fn api_in(self, namespace: &str) -> impl Fn(kube::Client) -> Api<DynamicObject> + use<> {
        let (resource, namespace) = (self.resource(), namespace.to_owned());
        move |client| Api::namespaced_with(client, &namespace, &resource)
    }
}

impl Cluster {
    /// Watches one object, and keeps what `from_k8s` makes of it.
    pub fn watch_owner<T: PartialEq + Send + Sync + 'static>(
        &self,
        kind: ResourceType,
        namespace: &str,
        name: &str,
        from_k8s: impl Fn(Owner) -> T + Send + Sync + 'static,
    ) -> Watched<T> {
        let selector = watcher::Config::default().fields(&format!("metadata.name={name}"));
        self.watch(kind.api_in(namespace), selector, move |object: DynamicObject| Some(from_k8s(object.into())))
    }

    /// Reads one object, with a list, which is the right that agents have. Its kind may have been uninstalled.
    pub async fn owner(&self, kind: ResourceType, namespace: &str, name: &str) -> Result<Option<Owner>, ApiError> {
        let (api, only) = (kind.api_in(namespace)(self.client()), format!("metadata.name={name}"));
        let what = format!("read {} {namespace}/{name}", kind.kind);
        let first = async {
            match api.list(&ListParams::default().fields(&only)).await {
                // Its framework has been uninstalled. That answer is plain text, with no reason.
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
                listed => listed.map(|list| list.items.into_iter().next()),
            }
        };
        Ok(self.call(what, first).await?.map(Owner::from))
    }
}

impl From<DynamicObject> for Owner {
    fn from(object: DynamicObject) -> Self {
        let controller = Controller::of(&object.metadata);
        Self { uid: object.metadata.uid.unwrap_or_default(), controller, body: object.data }
    }
}
