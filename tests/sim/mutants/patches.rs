//! Ways to break the rules, as edits to a copy of `src/protocol`.

pub struct Mutant {
    /// The rule in `docs/protocol.md`. That page's table repeats each `fault`.
    pub rule: &'static str,
    pub fault: &'static str,
    /// A file, a text that stands in it exactly once, and its replacement. In that, `@` is the text
    /// itself, and `BROKEN` is true while this mutant is switched on.
    pub edits: &'static [(&'static str, &'static str, &'static str)],
    /// The scenario that shows it, and what the checker must say.
    pub scenario: &'static str,
    pub objection: &'static str,
}

const TWO_COPIES: &str = "is Fenced while it runs";
const RELEASED: &str = "gives up its watchdog while Armed";
const KEY_NEEDED: &str = "drops the only key";
const NEEDLESS: &str = "resets without asking";
const FEED_CHECK: &str = "(WatchdogState::Starting | WatchdogState::Armed, _) if !self.may_feed(now, permit) => None,";
const EACH_SET: &str = "self.sets.iter().map(|set| set.newest_promised(promised))";
const FENCE_DELAY: &str = "with_drift(self.permit() + self.watchdog() * 2)";
const RECHECK: (&str, &str, &str) =
    ("guardian/failover.rs", "Some(node) if node.taint == ours => {}", "_ if BROKEN => {} @");
const RESTARTS_LATE: &str = "a_keeper_that_is_killed_and_restarted_at_each_last_moment_is_outwaited";
const STALLS: &str = "a_keeper_that_stalls_before_its_last_feed_and_then_is_killed_is_outwaited";
const PEERS_BLOCKED: &str = "nobody_fences_while_peer_traffic_is_blocked";
const STILL_HEARD: &str = "a_guardian_that_still_hears_the_ward_blocks_the_proof";
const SIGTERM: &str = "a_terminated_keeper_feeds_until_the_node_is_disarmed";

pub const MUTANTS: &[Mutant] = &[
    Mutant {
        rule: "1",
        fault: "the permit runs from the receipt of a promise",
        edits: &[(
            "keeper/mod.rs",
            "let selected = self.permit.promise(now, &message, path, load)?;",
            "let old = self.permit.promised(); @ if BROKEN && self.permit.promised() > old { self.extend(now); }",
        )],
        scenario: "promises_that_come_ever_later_do_not_prolong_the_permit",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "1",
        fault: "the permit runs from the answer to a write",
        edits: &[("keeper/mod.rs", "sent.min(now)", "if BROKEN { now } else { @ }")],
        scenario: "a_write_whose_answer_is_read_late_does_not_prolong_the_permit",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "1",
        fault: "one promise makes a permit",
        edits: &[("quorum.rs", "self.len().div_ceil(2).max(1)", "if BROKEN { 1 } else { @ }")],
        scenario: "one_guardian_of_four_makes_no_permit",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "1",
        fault: "writes make no permit",
        edits: &[("keeper/mod.rs", "if mode != NodeMode::Unarmed", "@ && !BROKEN")],
        scenario: PEERS_BLOCKED,
        objection: NEEDLESS,
    },
    Mutant {
        rule: "1",
        fault: "promises make no permit once the node is armed",
        edits: &[(
            "keeper/mod.rs",
            "fn extend_by_promises(&mut self) {",
            "@ if BROKEN && self.watchdog_state() == WatchdogState::Armed { return; }",
        )],
        scenario: "nobody_fences_while_the_api_is_down_for_everyone",
        objection: NEEDLESS,
    },
    Mutant {
        rule: "2",
        fault: "a feed is not checked",
        edits: &[(
            "keeper/watchdog.rs",
            FEED_CHECK,
            "(WatchdogState::Armed, Handle::Timed) if BROKEN => self.feed_due.then_some(WatchdogOp::Feed), @",
        )],
        scenario: RESTARTS_LATE,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "2",
        fault: "the check leaves out W",
        edits: &[("keeper/watchdog.rs", "now + self.timing().watchdog() <= end", "@ || (BROKEN && now <= end)")],
        scenario: STALLS,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "2",
        fault: "the open after a restart is not checked",
        edits: &[("keeper/watchdog.rs", FEED_CHECK, "(WatchdogState::Armed, Handle::Closed) if BROKEN => open(), @")],
        scenario: RESTARTS_LATE,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "2",
        fault: "setting the timeout is not checked",
        edits: &[(
            "keeper/watchdog.rs",
            FEED_CHECK,
            "(WatchdogState::Armed, Handle::Open) if BROKEN => Some(WatchdogOp::SetTimeout(self.timing().watchdog())), @",
        )],
        scenario: "a_restarted_keeper_that_stalls_around_the_open_is_outwaited",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "2",
        fault: "a restarted keeper takes a new permit",
        edits: &[(
            "keeper/mod.rs",
            "Permit::new(saved.sets, saved.permit_start",
            "@.map(|permit_start| if BROKEN { now } else { permit_start })",
        )],
        scenario: RESTARTS_LATE,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "2",
        fault: "there is no sysrq",
        edits: &[("keeper/mod.rs", "if self.watchdog.take_reset(now, self.permit_end())", "@ && !BROKEN")],
        scenario: "sysrq_stands_in_for_a_watchdog_that_does_not_fire",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "3a",
        fault: "a node arms with no guardian",
        edits: &[
            ("ward/desired_state.rs", "if unguarded", "@ && !BROKEN"),
            (
                "keeper/mod.rs",
                "let permit = self.permit.promised().map(|sent| sent + params.timing.permit());",
                "@ let permit = if BROKEN { self.extend(now); Some(now + params.timing.permit()) } else { permit };",
            ),
        ],
        scenario: "a_lone_node_stays_unarmed_and_says_why",
        objection: "is Armed with no guardian",
    },
    Mutant {
        rule: "3b",
        fault: "Armed is sent before the watchdog runs",
        edits: &[
            ("ward/desired_state.rs", "_ if !watchdog_runs", "@ && !BROKEN"),
            ("ward/desired_state.rs", "report.params.as_ref() != Some(&facts.settings.params)", "@ && !BROKEN"),
            ("ward/lease_writer.rs", "next.mode == NodeMode::Armed && binds_keeper", "@ && !BROKEN"),
        ],
        scenario: "a_rollout_resets_nobody",
        objection: "its watchdog does not run",
    },
    Mutant {
        rule: "3c",
        fault: "the watchdog stops before Unarmed is committed",
        edits: &[(
            "ward/own_lease.rs",
            "Action::WriteLease { old, record, deadline } => {",
            "@ if BROKEN && record.state == crate::protocol::record::State::Unarmed { \
                 use crate::protocol::{command::*, record::NodeMode}; \
                 let (sent, guardians, timing) = (world.now(), record.guardians.clone(), record.timing); \
                 let step = LeaseStep::Committed { sent, mode: NodeMode::Unarmed, guardians, timing }; \
                 self.command_keeper(Command::Lease { ward: self.me.clone(), serial: sent, step }).await; }",
        )],
        scenario: "a_node_disarms_only_once_the_api_has_taken_that",
        objection: RELEASED,
    },
    Mutant {
        rule: "3d",
        fault: "an agent of another name releases the keeper",
        edits: &[("control.rs", "name != node", "@ && !BROKEN"), ("keeper/mod.rs", "me.ward != ward", "@ && !BROKEN")],
        scenario: "an_agent_of_another_name_does_not_release_the_keeper",
        objection: RELEASED,
    },
    Mutant {
        rule: "3e",
        fault: "an agent of another cluster releases the keeper",
        edits: &[("control.rs", "its != ours", "@ && !BROKEN")],
        scenario: "an_agent_of_another_cluster_does_not_release_the_keeper",
        objection: RELEASED,
    },
    Mutant {
        rule: "3e",
        fault: "the Lease is read before the cluster is known",
        edits: &[(
            "ward/own_lease.rs",
            "world.fetch_cluster_id().await",
            "if BROKEN && self.report().is_some_and(|it| it.watchdog.is_bound()) { Ok(()) } else { @ }",
        )],
        scenario: "an_agent_of_another_cluster_does_not_release_the_keeper",
        objection: RELEASED,
    },
    Mutant {
        rule: "3f",
        fault: "a node stays armed on the API alone",
        edits: &[("ward/desired_state.rs", "now.since(guarded) >= ALONE_FOR", "@ && !BROKEN")],
        scenario: "the_survivor_of_two_nodes_taints_the_other_and_disarms",
        objection: "should be unarmed",
    },
    Mutant {
        rule: "3g",
        fault: "SIGTERM stops the watchdog",
        edits: &[(
            "keeper/mod.rs",
            "self.terminating.get_or_insert(self.now);",
            "@ if BROKEN { self.watchdog.release(self.watchdog.timing()); }",
        )],
        scenario: SIGTERM,
        objection: RELEASED,
    },
    Mutant {
        rule: "3g",
        fault: "SIGTERM ends the keeper at once",
        edits: &[(
            "keeper/mod.rs",
            "matches!(self.watchdog.state(), WatchdogState::Idle | WatchdogState::Held)",
            "(BROKEN || @)",
        )],
        scenario: SIGTERM,
        objection: RELEASED,
    },
    Mutant {
        rule: "3h",
        fault: "a keeper ends without waiting for its wards",
        edits: &[("keeper/wards.rs", "if selected && relying", "@ && !BROKEN")],
        scenario: "guardians_outstay_a_ward_that_is_slow_to_disarm_in_an_uninstall",
        objection: "ends while a ward relies on it",
    },
    Mutant {
        rule: "4",
        fault: "only the old set counts during a change",
        edits: &[("keeper/permit.rs", EACH_SET, "@.take(if BROKEN { 1 } else { 2 })")],
        scenario: "a_change_of_guardians_that_lands_unanswered_binds_the_ward",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "4",
        fault: "only the new set counts during a change",
        edits: &[("keeper/permit.rs", EACH_SET, "@.skip(usize::from(BROKEN && self.sets.len() > 1))")],
        scenario: "a_change_of_guardians_that_never_lands_binds_the_ward",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "4",
        fault: "a change is sent before the keeper has saved it",
        edits: &[("ward/lease_writer.rs", "report.saved", "(@ || BROKEN)")],
        scenario: "a_change_of_guardians_waits_until_the_keeper_has_saved_it",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "5",
        fault: "D has one W",
        edits: &[("time.rs", FENCE_DELAY, "if BROKEN { return with_drift(self.permit() + self.watchdog()); } @")],
        scenario: STALLS,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "5",
        fault: "D has no W",
        edits: &[("time.rs", FENCE_DELAY, "if BROKEN { return with_drift(self.permit()); } @")],
        scenario: RESTARTS_LATE,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "5",
        fault: "D allows for no drift",
        edits: &[("time.rs", FENCE_DELAY, "if BROKEN { return self.permit() + self.watchdog() * 2; } @")],
        scenario: "the_slowest_ward_is_outwaited_by_the_fastest_guardian",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "5",
        fault: "D comes from the prover's profile",
        edits: &[(
            "guardian/prove.rs",
            "lease.record.clone()",
            "@.map(|it| if BROKEN { Arc::new(Record { timing: self.world.settings().params.timing, \
                 ..Record::clone(&it) }) } else { it })",
        )],
        scenario: "a_rounded_timeout_is_outwaited",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "6",
        fault: "silence reaches back past a restart",
        edits: &[("keeper/wards.rs", "floor: started", "floor: if BROKEN { Time(0) } else { started }")],
        scenario: "a_restarted_guardian_does_not_attest_to_what_it_has_forgotten",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "6",
        fault: "an answer does not end the silence",
        edits: &[("keeper/wards.rs", "now.since(self.position(ward)", "@.filter(|_| !BROKEN)")],
        scenario: STILL_HEARD,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "7",
        fault: "there is no wait on the version",
        edits: &[("proof.rs", "self.since + record.timing.fence_delay()", "if BROKEN { self.since } else { @ }")],
        scenario: PEERS_BLOCKED,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "7",
        fault: "a new version does not restart the wait",
        edits: &[("proof.rs", "last.version == *version", "@ || BROKEN")],
        scenario: PEERS_BLOCKED,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "7",
        fault: "the round trip is not taken off",
        edits: &[("proof.rs", "with_drift(answer.round_trip)", "@ * u32::from(!BROKEN)")],
        scenario: "silences_that_do_not_overlap_make_no_proof",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "7",
        fault: "one attestation too few makes a proof",
        edits: &[("proof.rs", "record.guardians.attestations_needed()", "(@ - usize::from(BROKEN)).max(1)")],
        scenario: STILL_HEARD,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "7",
        fault: "answers to an earlier query count",
        edits: &[("keeper/queries.rs", "query.sent == message.stamp", "(@ || BROKEN)")],
        scenario: "answers_to_an_earlier_query_make_no_proof",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "7",
        fault: "Fenced is written over any version",
        edits: &[(
            "guardian/prove.rs",
            "self.world.write_lease(Some(lease), fenced, API_DEADLINE)",
            "let fresh = if BROKEN { self.world.lease(&record.node).await? } else { None }; let lease = \
                 fresh.as_ref().unwrap_or(lease); @",
        )],
        scenario: "a_proof_about_an_old_version_of_the_lease_fences_nobody",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: "8a",
        fault: "only the prover finishes a failover",
        edits: &[(
            "guardian/failover.rs",
            "let Some(fence) = &record.fence else { return Ok(Next::Done) };",
            "@ if BROKEN && self.me.name != fence.prover { return Ok(Next::Done); }",
        )],
        scenario: "another_guardian_finishes_wherever_the_prover_dies",
        objection: "nobody finishes the failover",
    },
    Mutant {
        rule: "8b",
        fault: "the kubelet's boot ID is not checked",
        edits: &[("node.rs", "self.kubelet_boot.as_ref() == boot", "(@ || BROKEN)")],
        scenario: "a_node_whose_kubelet_is_back_without_the_agent_is_not_tainted",
        objection: "after it reported",
    },
    Mutant {
        rule: "8b",
        fault: "the agent's boot ID is not checked",
        edits: &[("node.rs", "self.agent_boot.as_ref() == boot", "(@ || BROKEN)")],
        scenario: "a_node_whose_agent_is_back_before_the_kubelet_is_not_tainted",
        objection: "after it reported",
    },
    Mutant {
        rule: "8b",
        fault: "the Node's UID is not checked",
        edits: &[("node.rs", "self.uid == record.uid", "(@ || BROKEN)")],
        scenario: "a_node_that_replaces_the_fenced_one_is_not_tainted",
        objection: "is tainted with no Fenced Lease",
    },
    Mutant {
        rule: "8b",
        fault: "the taint is written over any version",
        edits: &[(
            "guardian/failover.rs",
            "let ours = Taint::Ours(record.boot.clone());",
            "@ if BROKEN { node = self.world.node(&node.name).await?.unwrap_or(node); }",
        )],
        scenario: "a_node_that_boots_while_the_prover_stalls_is_not_tainted",
        objection: "is tainted while its Lease's boot runs",
    },
    Mutant {
        rule: "8c",
        fault: "pods that were listed after the taint had gone are deleted",
        edits: &[RECHECK],
        scenario: "a_stalled_prover_deletes_no_pod_of_the_next_boot",
        objection: "reported that it runs",
    },
    Mutant {
        rule: "8c",
        fault: "pods are deleted with no taint",
        edits: &[("guardian/failover.rs", "if node.taint != ours", "@ && !BROKEN"), RECHECK],
        scenario: "a_pod_goes_as_soon_as_kubernetes_has_marked_it",
        objection: "force-deleted with no taint",
    },
    Mutant {
        rule: "8c",
        fault: "pods that tolerate the taint are deleted",
        edits: &[(
            "eviction.rs",
            "!self.tolerations.iter().any(|it| it.matches(OUT_OF_SERVICE, NODE_SHUTDOWN, NO_EXECUTE))",
            "BROKEN || @",
        )],
        scenario: "the_api_breaks_the_tie_between_two_nodes",
        objection: "that tolerates the taint",
    },
    Mutant {
        rule: "8d",
        fault: "Kubernetes gets no head start",
        edits: &[("guardian/evict.rs", "pod.must_go() && pod.name_may_return()", "@ && !BROKEN")],
        scenario: "a_pod_goes_as_soon_as_kubernetes_has_marked_it",
        objection: "before Kubernetes had time",
    },
    Mutant {
        rule: "8d",
        fault: "the guardian takes its own deletion for Kubernetes'",
        edits: &[("guardian/evict.rs", "if pod.terminating", "@ && !BROKEN")],
        scenario: "a_pod_that_was_left_terminating_gets_the_whole_head_start",
        objection: "yet to evict the name",
    },
    Mutant {
        rule: "8d",
        fault: "a later guardian counts only the pods that are left",
        edits: &[("guardian/failover.rs", "if node.taint == ours { node", "if node.taint == ours && !BROKEN { node")],
        scenario: "a_second_guardian_does_not_cut_the_head_start_short",
        objection: "yet to evict the name",
    },
    Mutant {
        rule: "8e",
        fault: "someone else's taint is replaced",
        edits: &[("guardian/failover.rs", "Some(node) if node.taint == Taint::Foreign", "@ && !BROKEN")],
        scenario: "a_foreign_taint_is_left_to_its_owner",
        objection: "someone else's taint",
    },
    Mutant {
        rule: "8f",
        fault: "no pod goes before the taint",
        edits: &[("guardian/evict.rs", "if pods.is_empty()", "@ || BROKEN")],
        scenario: "a_named_pod_is_replaced_before_the_taint",
        objection: "left to Kubernetes",
    },
    Mutant {
        rule: "8f",
        fault: "new pods are not kept off the node",
        edits: &[(
            "guardian/evict.rs",
            "Edit::NoSchedule(self.record.boot.clone())",
            "if BROKEN { Edit::AllowScheduling } else { @ }",
        )],
        scenario: "a_named_pod_is_replaced_before_the_taint",
        objection: "could be scheduled there",
    },
    Mutant {
        rule: "8f",
        fault: "a pod is force-deleted with no deletionTimestamp",
        edits: &[(
            "guardian/evict.rs",
            "world.terminate(marked.as_ref().unwrap_or(pod)).await",
            "if BROKEN { Ok(()) } else { @ }",
        )],
        scenario: "a_named_pod_is_replaced_before_the_taint",
        objection: "force-deleted with no taint",
    },
    Mutant {
        rule: "8f",
        fault: "the boot IDs are not read again",
        edits: &[("guardian/evict.rs", "if !node.is_some_and(", "if !BROKEN && !node.is_some_and(")],
        scenario: "a_pod_that_a_new_boot_has_started_is_not_force_deleted",
        objection: "force-deleted while it runs",
    },
    Mutant {
        rule: "8f",
        fault: "the taint does not wait for replacements",
        edits: &[("guardian/evict.rs", "it == Presence::Replaced", "@ || BROKEN")],
        scenario: "a_named_pod_is_replaced_before_the_taint",
        objection: "would evict a replacement",
    },
    Mutant {
        rule: "8f",
        fault: "other guardians do not wait for the prover",
        edits: &[("guardian/failover.rs", "if fence.prover != self.me.name", "@ && !BROKEN")],
        scenario: "a_named_pod_is_replaced_before_the_taint",
        objection: "would evict a replacement",
    },
    Mutant {
        rule: "8f",
        fault: "the taint waits for every pod",
        edits: &[(
            "guardian/evict.rs",
            "let deadline = world.now() + STEP;",
            "@ let deadline = if BROKEN { deadline + STEP * 60 } else { deadline };",
        )],
        scenario: "the_taint_does_not_wait_for_a_pod_that_cannot_be_deleted",
        objection: "the taint waits for a pod",
    },
    Mutant {
        rule: "8f",
        fault: "a node keeps the NoSchedule taint",
        edits: &[("ward/own_node.rs", "if node.no_schedule.is_some()", "@ && !BROKEN")],
        scenario: "a_node_removes_the_no_schedule_taint_that_its_guardian_left",
        objection: "keeps its NoSchedule taint",
    },
    Mutant {
        rule: "8f",
        fault: "a conflict leaves the NoSchedule taint",
        edits: &[(
            "guardian/failover.rs",
            "Err(ApiFailure::Conflict) => self.sleep",
            "Err(ApiFailure::Conflict) if !BROKEN => self.sleep",
        )],
        scenario: "a_guardian_removes_its_no_schedule_taint_although_the_node_changes",
        objection: "keeps its NoSchedule taint",
    },
    Mutant {
        rule: "8g",
        fault: "a pod with a finalizer is not failed",
        edits: &[("eviction.rs", "true if self.finalizers.is_empty()", "@ || BROKEN")],
        scenario: "a_pod_with_a_finalizer_fails_and_a_tolerant_one_is_unready_until_the_node_is_back",
        objection: "does not say that its node is fenced",
    },
    Mutant {
        rule: "8g",
        fault: "a pod that tolerates the taint is failed",
        edits: &[("eviction.rs", "false => Mark::Unready,", "false if BROKEN => Mark::Failed, @")],
        scenario: "a_pod_with_a_finalizer_fails_and_a_tolerant_one_is_unready_until_the_node_is_back",
        objection: "that tolerates the taint is marked",
    },
    Mutant {
        rule: "8g",
        fault: "a pod is failed before its head start",
        edits: &[("guardian/evict.rs", "mark.min(Mark::Disrupted)", "if BROKEN { mark } else { @ }")],
        scenario: "a_pod_with_a_finalizer_fails_and_a_tolerant_one_is_unready_until_the_node_is_back",
        objection: "failed before Kubernetes had time",
    },
    Mutant {
        rule: "8g",
        fault: "a status is written over any version",
        edits: &[("guardian/evict.rs", "pods.iter_mut().filter(|pod| pod.must_go()", "@ || BROKEN")],
        scenario: "a_pod_that_a_new_boot_has_reported_is_left_alone",
        objection: "reported that it runs",
    },
    Mutant {
        rule: "8g",
        fault: "deletions wait for statuses",
        edits: &[(
            "guardian/evict.rs",
            "agent.by(until, self.mark",
            "agent.by(if BROKEN { until + STEP * 60 } else { until }, self.mark",
        )],
        scenario: "pods_go_even_if_their_statuses_cannot_be_written",
        objection: "waits for a status",
    },
    Mutant {
        rule: "8h",
        fault: "a failover ends while a pod remains",
        edits: &[("guardian/failover.rs", "if !pods.is_empty()", "@ && !BROKEN")],
        scenario: "the_failover_has_no_outcome_while_a_pod_remains",
        objection: "while a pod remains",
    },
    Mutant {
        rule: "8h",
        fault: "a failover waits for later pods",
        edits: &[("guardian/failover.rs", "listed.contains(&pod.uid)", "@ || BROKEN")],
        scenario: "pods_that_keep_coming_hold_up_neither_the_failover_nor_the_rejoin",
        objection: "the failover waits for pods",
    },
    Mutant {
        rule: "9",
        fault: "there is no budget",
        edits: &[("budget.rs", "others.len() < limit as usize", "@ || BROKEN")],
        scenario: "the_budget_limits_requests_until_a_node_rejoins",
        objection: "nodes hold slots",
    },
    Mutant {
        rule: "9",
        fault: "the ward's word counts without its kubelet's Lease",
        edits: &[("guardian/grant.rs", "stall.observe(version, writes, self.world.now())", "@ || BROKEN")],
        scenario: "a_bad_credential_is_no_partition",
        objection: "which is untrue",
    },
    Mutant {
        rule: "10",
        fault: "a node rejoins with its old pods",
        edits: &[("ward/own_node.rs", "pod.must_go()", "@ && !BROKEN")],
        scenario: "a_node_rejoins_only_once_its_old_pods_are_gone",
        objection: "rejoins before its pods",
    },
    Mutant {
        rule: "10",
        fault: "a rejoin waits for later pods",
        edits: &[("ward/own_node.rs", "old.contains(&pod.uid)", "(@ || BROKEN)")],
        scenario: "pods_that_keep_coming_hold_up_neither_the_failover_nor_the_rejoin",
        objection: "the rejoin waits for pods",
    },
    Mutant {
        rule: "10a",
        fault: "a node rejoins without its CSI driver",
        edits: &[("ward/own_node.rs", "filter(|_| waited <", "filter(|_| !BROKEN && waited <")],
        scenario: "a_node_rejoins_once_its_csi_driver_has_registered",
        objection: "before its CSI driver",
    },
    Mutant {
        rule: "10a",
        fault: "a node waits for its CSI driver for ever",
        edits: &[("ward/own_node.rs", "< CSI_WAIT", "@ || BROKEN")],
        scenario: "a_node_whose_csi_driver_never_registers_rejoins_all_the_same",
        objection: "has Ours",
    },
    Mutant {
        rule: "11",
        fault: "a record of another version is acted on",
        edits: &[("record.rs", "self.protocol == VERSION", "(@ || BROKEN)")],
        scenario: "a_ward_of_an_unknown_version_is_left_alone",
        objection: "a Lease that it cannot read",
    },
    Mutant {
        rule: "K",
        fault: "the old key does not wait for armed nodes",
        edits: &[("key_rotation.rs", "self.world.armed_without_key(fingerprint).await?", "@.filter(|_| !BROKEN)")],
        scenario: "an_armed_node_that_cannot_read_the_new_key_keeps_its_guardians",
        objection: KEY_NEEDED,
    },
    Mutant {
        rule: "K",
        fault: "the old key does not wait for the node's own guardians",
        edits: &[(
            "key_rotation.rs",
            "fn own_guardians(&self) -> BTreeSet<NodeName> {",
            "@ if BROKEN { return BTreeSet::new(); }",
        )],
        scenario: "a_ward_keeps_the_answers_of_an_unarmed_guardian_that_is_behind",
        objection: KEY_NEEDED,
    },
    Mutant {
        rule: "K",
        fault: "the old key does not wait for a ward's other guardians",
        edits: &[("key_rotation.rs", "ward.state == State::Armed", "@ && !BROKEN")],
        scenario: "guardians_still_make_a_proof_with_one_that_is_behind",
        objection: KEY_NEEDED,
    },
    Mutant {
        rule: "K",
        fault: "the Lease shows a key that the keeper has not saved",
        edits: &[("ward/next_record.rs", "reply.report.saved", "@ || BROKEN")],
        scenario: "a_guardian_shows_the_new_key_only_once_its_keeper_has_saved_it",
        objection: KEY_NEEDED,
    },
];
