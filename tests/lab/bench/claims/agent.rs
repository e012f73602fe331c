//! An agent's claims and its client, with its own node's credentials, and no pods or NICs behind them.

use std::cell::RefCell;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use belay::claims::{
    Claim, Claimer, Holder, Member, NodeState, PodState, Progress, Scope, Standing, Stored, Want, World,
};
use belay::cluster::{ApiError, Cluster};
use belay::config::AddressPool;
use belay::protocol::ids::{BootId, NodeName};
use serde_json::{Value, json};

use lab::{Kind, Lab, NAMESPACE, secs};

pub const CLAIM: Kind = Kind("/apis/belay.dev/v1", "addressclaims");
const PLANE: &str = "storage";
const BOOT: &str = "boot";
/// The pause of a `belay wait` whose attempt has failed.
const RETRY: Duration = Duration::from_millis(500);

pub struct Agent {
    node: NodeName,
    claimer: Claimer,
    cluster: Cluster,
    failed_calls: RefCell<Vec<ApiError>>,
}

/// Makes a Node, and a kubeconfig whose token is bound to it, so that the admission policy has its usual work.
pub fn register(lab: &Lab, nth: usize) -> PathBuf {
    let name = node_name(nth);
    lab.create(Kind::NODE, &json!({"metadata": {"name": name}, "status": {"nodeInfo": {"bootID": BOOT}}}));
    let request = json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": name}}});
    let path = Kind::SERVICE_ACCOUNT.path(&format!("{NAMESPACE}/belay/token"));
    let (code, granted) = lab.request("POST", &path, Some(&request)).unwrap();
    assert_eq!(code, 201, "{granted}");
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(lab.kubeconfig()).unwrap()).unwrap();
    kubeconfig["users"][0]["user"]["token"] =
        serde_json::from_str::<Value>(&granted).unwrap()["status"]["token"].take();
    let file = lab.dir().join(format!("{name}.kubeconfig"));
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    file
}

pub fn member(job: &str, rank: usize) -> Member {
    Member {
        namespace: "default".into(),
        kind: "Job".into(),
        name: job.into(),
        index: rank as u32,
        ..Member::default()
    }
}

fn node_name(nth: usize) -> NodeName {
    format!("b{nth}").as_str().into()
}

impl Agent {
    /// It has one connection open, as an idle agent has.
    pub async fn connect((nth, kubeconfig): (usize, &PathBuf)) -> Self {
        let (node, cluster) = (node_name(nth), Cluster::connect(Some(kubeconfig)).await.unwrap());
        until_done(async || cluster.claims(Scope::All).await).await;
        Self { claimer: Claimer::new(node.clone(), BOOT.into()), node, cluster, failed_calls: RefCell::default() }
    }

    /// The calls that timed out or were turned away.
    pub fn failed_calls(&self) -> Vec<ApiError> {
        self.failed_calls.take()
    }

    pub async fn claim(&self, member: &Member, pool: &AddressPool) -> IpAddr {
        let (holder, mut progress) = (self.holder(member), Progress::default());
        let want = Want { plane: PLANE, pool, member, recorded: &[] };
        let claims = self.claimer.open(self, &holder.pod, &holder.uid, &holder.sandbox).await.unwrap();
        until_done(async || claims.acquire(self, want, &mut progress).await).await
    }

    /// Writes what a claim would, and searches for nothing.
    pub async fn create(&self, member: &Member, address: IpAddr) -> IpAddr {
        let (holder, plane, member) = (Some(self.holder(member)), PLANE.into(), member.clone());
        let claim = Claim { version: Claim::VERSION, address, plane, member, serial: 1, holder, released_at: None };
        until_done(async || self.write(None, &claim).await).await;
        address
    }

    fn holder(&self, member: &Member) -> Holder {
        let pod = format!("{}-{}", member.name, member.index);
        Holder { node: self.node.clone(), boot: BOOT.into(), uid: pod.clone(), sandbox: pod.clone(), pod }
    }

    fn counted<T>(&self, result: Result<T, ApiError>) -> Result<T, String> {
        self.failed_calls.borrow_mut().extend(result.as_ref().err().cloned());
        result.map_err(|error| error.to_string())
    }
}

async fn until_done<T, E: ToString>(mut attempt: impl AsyncFnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match attempt().await {
            Ok(done) => return done,
            Err(error) => assert!(start.elapsed() < secs(120), "{}", error.to_string()),
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// New ranks in a pool that has room need only lists and creates.
impl World for Agent {
    async fn list(&self, scope: Scope<'_>) -> Result<Vec<Stored>, String> {
        self.counted(self.cluster.claims(scope).await)
    }

    async fn write(&self, old: Option<&Stored>, claim: &Claim) -> Result<bool, String> {
        self.counted(self.cluster.write_claim(old, claim).await)
    }

    async fn delete(&self, old: &Stored) -> Result<bool, String> {
        self.counted(self.cluster.delete_claim(old).await)
    }

    async fn node(&self, name: &NodeName) -> Result<Option<NodeState>, String> {
        Ok(self.counted(self.cluster.node(name).await)?.map(NodeState::from))
    }

    async fn pod(&self, _: &str, _: &Holder) -> Result<PodState, String> {
        unreachable!("no pod is replaced")
    }

    async fn standing(&self, _: &Member) -> Result<Standing, String> {
        unreachable!("no claim is given up")
    }

    async fn remove_nics(&self, _: &str) -> Result<(), String> {
        unreachable!("no pod is replaced")
    }

    fn held_by(&self, _: &str, _: &Holder) -> Vec<IpAddr> {
        Vec::new()
    }

    fn published_boot(&self) -> Option<BootId> {
        Some(BOOT.into())
    }

    fn has_ended(&self, _: &str) -> bool {
        false
    }

    fn now(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap()
    }
}
