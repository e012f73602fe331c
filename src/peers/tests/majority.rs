//! What a member of a StatefulSet that has been whole waits for.

use std::time::Duration;

use super::*;
use crate::peers::majority::{PATIENCE, mode_once_whole};

fn passes(api: &FakeApi, waited: Duration) -> bool {
    let (barrier, state) = (api.barrier("train-1"), api.group_state("train-1").unwrap());
    let mode = mode_once_whole(barrier.clone(), &state, waited);
    matches!(Barrier { mode, ..barrier }.evaluate(&state).unwrap(), BarrierState::Open(_))
}

#[test]
fn it_does_not_wait_for_a_rank_that_cannot_be_scheduled_and_not_long_for_any_other() {
    let mut api = FakeApi::statefulset(5);
    api.hold("train-0", Stage::Unschedulable(String::new()));
    assert!(passes(&api, Duration::ZERO));
    api.hold("train-4", Stage::Scheduled);
    assert!(!passes(&api, Duration::ZERO) && passes(&api, PATIENCE));
}

#[test]
fn it_never_goes_on_with_half_or_fewer() {
    let mut api = FakeApi::statefulset(4);
    ["train-0", "train-3"].iter().for_each(|uid| api.hold(uid, Stage::Unschedulable(String::new())));
    assert!(!passes(&api, Duration::MAX));
}

#[test]
fn it_does_not_wait_for_a_rank_that_would_come_only_after_it() {
    let mut api = FakeApi::statefulset(3);
    api.owner["spec"]["podManagementPolicy"] = "OrderedReady".into();
    api.remove("train-2");
    assert!(passes(&api, Duration::ZERO));
}
