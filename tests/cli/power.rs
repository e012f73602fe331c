//! `belay fence` and `belay nodes` on a node that relies on power, against a mock that plays the controller's part.

use std::collections::VecDeque;
use std::process::{Child, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::{belay, serve_api, text};

const REQUEST: &str = "power.belay.dev/request";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces";

struct Api {
    status: Value,
    /// The phases of the fence, one for each read of the Node while the request stands.
    phases: VecDeque<&'static str>,
    request: Value,
    /// The value of each patch.
    requests: Vec<Value>,
    armed: bool,
    agent_silent: bool,
    /// The codes with which the leader's Lease is read, and the Node is patched.
    leader: u16,
    patch: u16,
}

type Shared = Arc<Mutex<Api>>;
type Answer = (StatusCode, Json<Value>);

impl Api {
    fn new(phases: &[&'static str]) -> Self {
        Self {
            status: json!({"version": 1, "template": "ipmi", "failsOver": true}),
            phases: phases.iter().copied().collect(),
            request: Value::Null,
            requests: Vec::new(),
            armed: false,
            agent_silent: false,
            leader: 200,
            patch: 200,
        }
    }

    fn enter(&mut self, phase: &str) {
        self.status["fence"] = json!({
            "id": "7", "bootID": "b", "phase": phase, "message": format!("the mock says {phase}"), "attempts": 1,
            "requested": true, "failsOver": self.status["failsOver"], "hooked": false,
        });
    }

    fn node(&mut self) -> Value {
        if let Some(phase) = self.phases.pop_front_if(|_| !self.request.is_null()) {
            self.enter(phase);
            if phase == "off" || (phase == "failing" && self.phases.is_empty()) {
                self.request = Value::Null;
            }
        }
        let mut annotations = json!({"belay.dev/boot-id": "b", "power.belay.dev/status": self.status.to_string()});
        if !self.request.is_null() {
            annotations[REQUEST] = self.request.clone();
        }
        json!({
            "metadata": {"name": "n1", "uid": "u", "annotations": annotations},
            "status": {"nodeInfo": {"bootID": "b"}},
        })
    }

    fn lease(&self) -> Value {
        let mut record = json!({
            "protocol": 1, "counter": 1, "node": "n1", "nodeUID": "u", "bootID": "b", "epoch": 1, "uptime": 50,
            "mode": "taint", "state": "Armed", "addresses": [], "guardians": [],
            "timing": {"permitMs": 3000, "watchdogMs": 1000, "heartbeatMs": 100},
        });
        if self.status["fence"]["phase"] == "off" && self.status["failsOver"] == true {
            record["state"] = "Fenced".into();
            record["fence"] = json!({"bootID": "b", "at": "", "prover": "p", "attested": [], "outcome": "FailedOver"});
        } else if !self.armed {
            (record["state"], record["why"]) = (json!("Unarmed"), json!({"reason": "PowerOnly", "message": ""}));
        }
        let mut lease = renewed(if self.agent_silent { 100 } else { 0 });
        lease["metadata"] = json!({"name": "n1", "annotations": {"belay.dev/record": record.to_string()}});
        lease
    }
}

fn renewed(seconds_ago: u64) -> Value {
    let time = humantime::format_rfc3339_micros(SystemTime::now() - Duration::from_secs(seconds_ago));
    json!({"metadata": {}, "spec": {"renewTime": time.to_string()}})
}

fn answer(code: u16, object: Value) -> Answer {
    let reason = if code == 404 { "NotFound" } else { "Forbidden" };
    let refusal = json!({"code": code, "reason": reason, "message": "the mock refuses"});
    (StatusCode::from_u16(code).unwrap(), Json(if code == 200 { object } else { refusal }))
}

async fn annotate(State(api): State<Shared>, body: String) -> Answer {
    let mut api = api.lock().unwrap();
    if api.patch == 200 {
        let request = serde_json::from_str::<Value>(&body).unwrap()["metadata"]["annotations"][REQUEST].take();
        api.requests.push(request.clone());
        api.request = request;
    }
    answer(api.patch, json!({"metadata": {}}))
}

/// Runs `belay WORDS` against `api`, and gives its output and the requests that it wrote.
fn run(api: Api, words: &str, meanwhile: impl FnOnce(&Shared, &Child)) -> (Output, Vec<Value>) {
    let api = Arc::new(Mutex::new(api));
    let read =
        |what: fn(&mut Api) -> Answer| get(async move |State(api): State<Shared>| what(&mut api.lock().unwrap()));
    let routes = Router::new()
        .route("/api/v1/nodes", read(|api| answer(200, json!({"metadata": {}, "items": [api.node()]}))))
        .route("/api/v1/nodes/n1", read(|api| answer(200, api.node())).patch(annotate))
        .route(
            &format!("{LEASES}/belay-system/leases"),
            read(|api| answer(200, json!({"metadata": {}, "items": [api.lease()]}))),
        )
        .route(&format!("{LEASES}/belay-system/leases/n1"), read(|api| answer(200, api.lease())))
        .route(&format!("{LEASES}/belay-power/leases/belay-power"), read(|api| answer(api.leader, renewed(0))));
    let (_server, dir) = serve_api(routes.with_state(api.clone()));
    let mut command = belay(&format!("{words} --kubeconfig kubeconfig"));
    let child = command.current_dir(&dir).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let child = child.unwrap();
    meanwhile(&api, &child);
    let output = child.wait_with_output().unwrap();
    (output, api.lock().unwrap().requests.clone())
}

/// Returns the requests that the command wrote.
#[track_caller]
fn ends(api: Api, words: &str, code: i32, parts: &[&str]) -> Vec<Value> {
    let (output, requests) = run(api, words, |_, _| {});
    let said = format!("{}{}", text(&output.stdout), text(&output.stderr));
    assert!(output.status.code() == Some(code) && parts.iter().all(|part| said.contains(part)), "{output:?}");
    requests
}

#[test]
fn a_power_fence_is_followed_to_the_taint_or_in_mode_none_to_the_jobs_end() {
    let phases = ["pending", "running", "off"];
    let said = ["the mock says running\nthe mock says off\nn1 is tainted"];
    assert_eq!(ends(Api::new(&phases), "fence n1 --yes", 0, &said), ["b/50"]);
    ends(Api { armed: true, agent_silent: true, ..Api::new(&phases) }, "fence n1 --yes", 0, &said);

    let mut none = Api::new(&phases);
    none.status["failsOver"] = false.into();
    let (output, _) = run(none, "fence n1 --yes", |_, _| {});
    assert!(output.status.success() && text(&output.stdout).ends_with("the mock says off\n"), "{output:?}");
}

#[test]
fn an_earlier_failure_or_refusal_is_not_taken_for_the_answer() {
    for earlier in ["failing", "refused"] {
        let mut api = Api::new(&[earlier, "running", "off"]);
        api.enter(earlier);
        ends(api, "fence n1 --yes", 0, &["n1 is tainted"]);
    }
}

#[test]
fn a_refusal_a_failed_job_and_a_timeout_each_withdraw_the_request() {
    for (phases, flags, cause) in [
        (&["pending", "refused"][..], "", "the power controller refuses: the mock says refused"),
        (&["running", "failing"], "", "the mock says failing"),
        (&[], "--timeout 1s", "no Job has started after 1s"),
    ] {
        let requests = ends(Api::new(phases), &format!("fence n1 --yes {flags}"), 1, &[cause, "is withdrawn\n"]);
        assert_eq!(requests, [json!("b/50"), Value::Null]);
    }
}

#[test]
fn ctrl_c_withdraws_the_request_and_warns_of_a_job_that_runs() {
    let (output, requests) = run(Api::new(&["running"]), "fence n1 --yes", |api, child| {
        let start = Instant::now();
        while !api.lock().unwrap().phases.is_empty() && start.elapsed() < Duration::from_secs(60) {
            std::thread::sleep(Duration::from_millis(10));
        }
        kill(Pid::from_raw(child.id().try_into().unwrap()), Signal::SIGINT).unwrap();
    });
    assert!(output.status.code() == Some(1) && text(&output.stderr).contains("off all the same"), "{output:?}");
    assert_eq!(requests, [json!("b/50"), Value::Null]);
}

#[test]
fn nothing_is_requested_without_a_confirmation_a_leader_a_template_or_the_right() {
    let mut unfit = Api::new(&[]);
    unfit.status["problem"] = json!({"reason": "TemplateMissing", "message": "it has no template"});
    for (api, words, cause) in [
        (Api::new(&[]), "fence n1", "switches the machine n1 off with PodTemplate ipmi"),
        (Api { armed: true, ..Api::new(&[]) }, "fence n1", "resets n1"),
        (Api { leader: 404, ..Api::new(&[]) }, "fence n1 --yes", "no power controller leads"),
        (unfit, "fence n1 --yes", "it has no template"),
        (Api { patch: 403, ..Api::new(&[]) }, "fence n1 --yes", "use a kubeconfig that may patch Nodes"),
    ] {
        assert!(ends(api, words, 1, &[cause]).is_empty());
    }
}

#[test]
fn nodes_goes_by_the_leaders_lease_and_says_if_it_may_not_read_that() {
    ends(Api::new(&[]), "nodes --strict", 0, &["POWER", "1 of 1 nodes"]);
    ends(Api { leader: 404, ..Api::new(&[]) }, "nodes --strict", 3, &["blocked (NoController)"]);
    ends(Api { leader: 403, ..Api::new(&[]) }, "nodes --strict", 0, &["assumes that the controller runs"]);
}
