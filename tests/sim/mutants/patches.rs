//! Ways to break the rules, as edits to a copy of `src/protocol`.

pub struct Mutant {
    pub rule: u8,
    pub fault: &'static str,
    /// A file, a text that stands in it exactly once, and its replacement. In that, `@` is the text
    /// itself, and `BROKEN` is true while this mutant is switched on.
    pub edits: &'static [(&'static str, &'static str, &'static str)],
    /// The scenario that shows it, and what the checker must say.
    pub scenario: &'static str,
    pub objection: &'static str,
}

const TWO_COPIES: &str = "is Fenced while it runs";
const NEEDLESS: &str = "resets without asking";
const DOG_GUARD: &str = "(WatchdogState::Starting | WatchdogState::Armed, _) if !self.may_feed(now, permit) => None,";
const EACH_SET: &str = "self.sets.iter().map(|set| set.newest_promised(promised))";
const DEATH: &str = "with_drift(self.permit() + self.watchdog() * 2)";
const RECHECK: (&str, &str, &str) =
    ("agent/failover.rs", "Some(node) if node.taint == ours => {}", "_ if BROKEN => {} @");
const CLINGS: &str = "a_keeper_that_is_killed_and_restarted_at_each_last_moment_is_outwaited";
const STALLS: &str = "a_keeper_that_stalls_before_its_last_feed_and_then_is_killed_is_outwaited";
const PEERS_BLOCKED: &str = "nobody_fences_while_peer_traffic_is_blocked";
const STILL_HEARD: &str = "a_guardian_that_still_hears_the_ward_blocks_the_proof";
const SIGTERM: &str = "a_terminated_keeper_feeds_until_the_node_is_disarmed";

pub const MUTANTS: &[Mutant] = &[
    Mutant {
        rule: 1,
        fault: "the permit runs from the receipt of a promise",
        edits: &[(
            "keeper/mod.rs",
            "let enlisted = self.permit.promise(now, &message, path, load)?;",
            "let old = self.permit.promised(); @ if BROKEN && self.permit.promised() > old { self.extend(now); }",
        )],
        scenario: "promises_that_come_ever_later_do_not_prolong_the_permit",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 1,
        fault: "the permit runs from the answer to a write",
        edits: &[("keeper/mod.rs", "sent.min(now)", "if BROKEN { now } else { @ }")],
        scenario: "a_write_whose_answer_is_read_late_does_not_prolong_the_permit",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 1,
        fault: "one promise makes a permit",
        edits: &[("guardians.rs", "self.len().div_ceil(2).max(1)", "if BROKEN { 1 } else { @ }")],
        scenario: "one_guardian_of_four_makes_no_permit",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 1,
        fault: "writes make no permit",
        edits: &[("keeper/mod.rs", "if stance != NodeMode::Unarmed", "@ && !BROKEN")],
        scenario: PEERS_BLOCKED,
        objection: NEEDLESS,
    },
    Mutant {
        rule: 1,
        fault: "promises make no permit once the node is armed",
        edits: &[(
            "keeper/mod.rs",
            "fn extend_by_promises(&mut self) {",
            "@ if BROKEN && self.duty() == WatchdogState::Armed { return; }",
        )],
        scenario: "nobody_fences_while_the_api_is_down_for_everyone",
        objection: NEEDLESS,
    },
    Mutant {
        rule: 2,
        fault: "a feed is not checked",
        edits: &[(
            "keeper/watchdog.rs",
            DOG_GUARD,
            "(WatchdogState::Armed, Handle::Timed) if BROKEN => self.hungry.then_some(WatchdogOp::Feed), @",
        )],
        scenario: CLINGS,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 2,
        fault: "the check leaves out W",
        edits: &[("keeper/watchdog.rs", "now + self.timing().watchdog() <= end", "@ || (BROKEN && now <= end)")],
        scenario: STALLS,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 2,
        fault: "the open after a restart is not checked",
        edits: &[("keeper/watchdog.rs", DOG_GUARD, "(WatchdogState::Armed, Handle::Closed) if BROKEN => open(), @")],
        scenario: CLINGS,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 2,
        fault: "setting the timeout is not checked",
        edits: &[(
            "keeper/watchdog.rs",
            DOG_GUARD,
            "(WatchdogState::Armed, Handle::Open) if BROKEN => Some(WatchdogOp::SetTimeout(self.timing().watchdog())), @",
        )],
        scenario: "a_restarted_keeper_that_stalls_around_the_open_is_outwaited",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 2,
        fault: "a restarted keeper takes a new permit",
        edits: &[(
            "keeper/mod.rs",
            "Permit::new(saved.sets, saved.basis",
            "@.map(|basis| if BROKEN { now } else { basis })",
        )],
        scenario: CLINGS,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 2,
        fault: "there is no sysrq",
        edits: &[("keeper/mod.rs", "if self.dog.take_reset(now, self.permit_end())", "@ && !BROKEN")],
        scenario: "sysrq_stands_in_for_a_watchdog_that_does_not_fire",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 3,
        fault: "a node arms with no guardian",
        edits: &[
            ("agent/intent.rs", "if unguarded", "@ && !BROKEN"),
            (
                "keeper/mod.rs",
                "let permit = self.permit.promised().map(|sent| sent + terms.timing.permit());",
                "@ let permit = if BROKEN { self.extend(now); Some(now + terms.timing.permit()) } else { permit };",
            ),
        ],
        scenario: "a_lone_node_stays_unarmed_and_says_why",
        objection: "is Armed with no guardian",
    },
    Mutant {
        rule: 3,
        fault: "Armed is sent before the watchdog runs",
        edits: &[
            ("agent/intent.rs", "_ if !watchdog_runs", "@ && !BROKEN"),
            ("agent/intent.rs", "report.terms.as_ref() != Some(&settings.terms)", "@ && !BROKEN"),
            ("agent/tenure.rs", "draft.stance == NodeMode::Armed && (stance", "!BROKEN && @"),
        ],
        scenario: "a_rollout_resets_nobody",
        objection: "its watchdog does not run",
    },
    Mutant {
        rule: 3,
        fault: "the watchdog stops before Unarmed is committed",
        edits: &[(
            "agent/tenure.rs",
            "let sent = agent.world.now();",
            "@ if BROKEN && stance != NodeMode::Armed { self.order(Step::Committed { sent, stance, guardians: \
                 kept.guardians.clone(), timing }).await; }",
        )],
        scenario: "a_node_disarms_only_once_the_api_has_taken_that",
        objection: "gives up its watchdog while Armed",
    },
    Mutant {
        rule: 3,
        fault: "SIGTERM stops the watchdog",
        edits: &[(
            "keeper/mod.rs",
            "self.leaving.get_or_insert(self.now);",
            "@ if BROKEN { self.dog.release(self.dog.timing()); }",
        )],
        scenario: SIGTERM,
        objection: "gives up its watchdog while Armed",
    },
    Mutant {
        rule: 3,
        fault: "SIGTERM ends the keeper at once",
        edits: &[(
            "keeper/mod.rs",
            "matches!(self.dog.duty(), WatchdogState::Idle | WatchdogState::Held)",
            "(BROKEN || @)",
        )],
        scenario: SIGTERM,
        objection: "gives up its watchdog while Armed",
    },
    Mutant {
        rule: 3,
        fault: "a node stays armed on the API alone",
        edits: &[("agent/intent.rs", "now.since(guarded) >= ALONE_FOR", "@ && !BROKEN")],
        scenario: "the_survivor_of_two_nodes_taints_the_other_and_disarms",
        objection: "should be unarmed",
    },
    Mutant {
        rule: 4,
        fault: "only the old set counts during a change",
        edits: &[("keeper/permit.rs", EACH_SET, "@.take(if BROKEN { 1 } else { 2 })")],
        scenario: "a_change_of_guardians_that_lands_unanswered_binds_the_ward",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 4,
        fault: "only the new set counts during a change",
        edits: &[("keeper/permit.rs", EACH_SET, "@.skip(usize::from(BROKEN && self.sets.len() > 1))")],
        scenario: "a_change_of_guardians_that_never_lands_binds_the_ward",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 4,
        fault: "a change is sent before the keeper has saved it",
        edits: &[("agent/tenure.rs", "report.saved", "(@ || BROKEN)")],
        scenario: "a_change_of_guardians_waits_until_the_keeper_has_saved_it",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 5,
        fault: "D has one W",
        edits: &[("time.rs", DEATH, "if BROKEN { return with_drift(self.permit() + self.watchdog()); } @")],
        scenario: STALLS,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 5,
        fault: "D has no W",
        edits: &[("time.rs", DEATH, "if BROKEN { return with_drift(self.permit()); } @")],
        scenario: CLINGS,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 5,
        fault: "D allows for no drift",
        edits: &[("time.rs", DEATH, "if BROKEN { return self.permit() + self.watchdog() * 2; } @")],
        scenario: "the_slowest_ward_is_outwaited_by_the_fastest_guardian",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 5,
        fault: "D comes from the prover's profile",
        edits: &[(
            "agent/prove.rs",
            "lease.record.clone()",
            "@.map(|it| if BROKEN { Arc::new(Record { timing: self.world.settings().terms.timing, \
                 ..Record::clone(&it) }) } else { it })",
        )],
        scenario: "a_rounded_timeout_is_outwaited",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 6,
        fault: "silence reaches back past a restart",
        edits: &[("keeper/wards.rs", "floor: started", "floor: if BROKEN { Time(0) } else { started }")],
        scenario: "a_restarted_guardian_does_not_attest_to_what_it_has_forgotten",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 6,
        fault: "an answer does not end the silence",
        edits: &[("keeper/wards.rs", "now.since(self.position(ward)", "@.filter(|_| !BROKEN)")],
        scenario: STILL_HEARD,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 7,
        fault: "there is no wait on the version",
        edits: &[("proof.rs", "self.since + record.timing.fence_delay()", "if BROKEN { self.since } else { @ }")],
        scenario: PEERS_BLOCKED,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 7,
        fault: "a new version does not restart the wait",
        edits: &[("proof.rs", "last.version == *version", "@ || BROKEN")],
        scenario: PEERS_BLOCKED,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 7,
        fault: "the round trip is not taken off",
        edits: &[("proof.rs", "with_drift(answer.round_trip)", "@ * u32::from(!BROKEN)")],
        scenario: "silences_that_do_not_overlap_make_no_proof",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 7,
        fault: "one attestation too few makes a proof",
        edits: &[("proof.rs", "record.guardians.attestations_needed()", "(@ - usize::from(BROKEN)).max(1)")],
        scenario: STILL_HEARD,
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 7,
        fault: "answers to an earlier query count",
        edits: &[("keeper/queries.rs", "inquiry.sent == message.stamp", "(@ || BROKEN)")],
        scenario: "answers_to_an_earlier_query_make_no_proof",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 7,
        fault: "Fenced is written over any version",
        edits: &[(
            "agent/prove.rs",
            "self.world.write_lease(Some(lease), fenced, PATIENCE)",
            "let fresh = if BROKEN { self.world.lease(&record.node).await? } else { None }; let lease = \
                 fresh.as_ref().unwrap_or(lease); @",
        )],
        scenario: "a_proof_about_an_old_version_of_the_lease_fences_nobody",
        objection: TWO_COPIES,
    },
    Mutant {
        rule: 8,
        fault: "the kubelet's boot ID is not checked",
        edits: &[("node.rs", "self.kubelet_boot.as_ref() == boot", "(@ || BROKEN)")],
        scenario: "a_node_whose_kubelet_is_back_without_the_agent_is_not_tainted",
        objection: "after it reported",
    },
    Mutant {
        rule: 8,
        fault: "the agent's boot ID is not checked",
        edits: &[("node.rs", "self.agent_boot.as_ref() == boot", "(@ || BROKEN)")],
        scenario: "a_node_whose_agent_is_back_before_the_kubelet_is_not_tainted",
        objection: "after it reported",
    },
    Mutant {
        rule: 8,
        fault: "the Node's UID is not checked",
        edits: &[("node.rs", "self.uid == record.uid", "(@ || BROKEN)")],
        scenario: "a_node_that_replaces_the_fenced_one_is_not_tainted",
        objection: "is tainted with no Fenced Lease",
    },
    Mutant {
        rule: 8,
        fault: "the taint is written over any version",
        edits: &[(
            "agent/failover.rs",
            "let ours = Taint::Ours(record.boot.clone());",
            "@ let fresh = if BROKEN { self.world.node(&node.name).await? } else { None }; let node = \
                 fresh.as_ref().unwrap_or(node);",
        )],
        scenario: "a_node_that_boots_while_the_prover_stalls_is_not_tainted",
        objection: "is tainted while its Lease's boot runs",
    },
    Mutant {
        rule: 8,
        fault: "someone else's taint is replaced",
        edits: &[("agent/failover.rs", "Some(node) if node.taint == Taint::Foreign", "@ && !BROKEN")],
        scenario: "a_foreign_taint_is_left_to_its_owner",
        objection: "someone else's taint",
    },
    Mutant {
        rule: 8,
        fault: "pods that were listed after the taint had gone are deleted",
        edits: &[RECHECK],
        scenario: "a_stalled_prover_deletes_no_pod_of_the_next_boot",
        objection: "force-deleted while it runs",
    },
    Mutant {
        rule: 8,
        fault: "pods are deleted with no taint",
        edits: &[("agent/failover.rs", "if node.taint != ours", "@ && !BROKEN"), RECHECK],
        scenario: "the_api_breaks_the_tie_between_two_nodes",
        objection: "force-deleted with no taint",
    },
    Mutant {
        rule: 8,
        fault: "only the prover finishes a failover",
        edits: &[(
            "agent/failover.rs",
            "let Some(fence) = &record.fence else { return Ok(Next::Done) };",
            "@ if BROKEN && fence.prover != self.me.name { return Ok(Next::Done); }",
        )],
        scenario: "another_guardian_finishes_wherever_the_prover_dies",
        objection: "nobody finishes the failover",
    },
    Mutant {
        rule: 9,
        fault: "there is no budget",
        edits: &[("budget.rs", "others.len() < limit as usize", "@ || BROKEN")],
        scenario: "the_budget_limits_requests_until_a_node_rejoins",
        objection: "nodes hold slots",
    },
    Mutant {
        rule: 9,
        fault: "the ward's word counts without its kubelet's Lease",
        edits: &[("agent/grant.rs", "standstill.observe(version, writes, self.world.now())", "@ || BROKEN")],
        scenario: "a_bad_credential_is_no_partition",
        objection: "which is untrue",
    },
    Mutant {
        rule: 10,
        fault: "a node rejoins with its old pods",
        edits: &[("agent/standing.rs", "self.world.doomed_pods(&node.name).await?.first()", "@.filter(|_| !BROKEN)")],
        scenario: "a_node_rejoins_only_once_its_old_pods_are_gone",
        objection: "rejoins before its pods",
    },
];
