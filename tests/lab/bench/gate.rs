//! From a change of a plane's carrier until the API shows a gated pod's readiness to match.

use std::fs;
use std::time::SystemTime;

use crate::figures::{Sample, seconds, table};
use crate::scenario;
use lab::{BUSYBOX, Kind, Lab, Net, Spec, eventually, image_name, is_ready, repo, secs};

pub fn run(runs: usize) -> String {
    let lab = Lab::boot(Spec::new("gate").install(scenario::CONFIG));
    let example = fs::read_to_string(repo("examples/readiness.yaml")).unwrap();
    let example = example.replace("image: busybox", &format!("image: {BUSYBOX}"));
    lab.apply("default", &example.replace("belay.invalid/belay:0.1.0", &image_name()));
    let pods = [0, 1, 2].map(|rank| lab.await_pod(&format!("default/store-{rank}")));
    let flip = |on: bool| {
        std::thread::sleep(secs(2));
        let (watch, start) = (lab.watch(Kind::POD, "default"), SystemTime::now());
        lab.set_carrier(pods[0]["spec"]["nodeName"].as_str().unwrap(), Net::Data, on);
        let follows = || watch.first(|pod| pod["metadata"]["name"] == "store-0" && is_ready(pod) == on);
        seconds(start, eventually("the pod follows the carrier", secs(30), follows)) * 1e3
    };
    let times: Vec<_> = (0..runs).map(|_| [false, true].map(flip)).collect();
    let row = |nth: usize, name: &str| format!("{name} | {runs} | {}", Sample::of(&times, |it| it[nth]).show(0, "ms"));
    table("The switch port goes | Runs | Until `Ready` follows", [row(0, "down"), row(1, "up")])
}
