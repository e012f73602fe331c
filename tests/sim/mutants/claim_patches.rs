//! Ways to break claimed addresses, as edits to a copy of `src/claims`. The rules are in its `mod.rs`.

use super::patches::Mutant;

/// In place of a scenario: the first seeds have to find it.
pub const SEEDS: &str = "";

const TWO_NICS: &str = "is on two NICs";
const MOVES: &str = "needlessly moves";
const LOSES: &str = "needlessly loses";
const UNSERVED: &str = "waits though the pool can serve it";
const RELEASE_LOCK: &str = "let _lock = self.lock(&holder.uid).await;";
const NODE_ENDED: &str = "Some(node) => Ok(node.has_ended(&holder.boot)),";

/// A rule or a promise, a fault, one edit, and the scenario and the objection that show it.
macro_rules! mutants {
    ($($rule:literal, $fault:literal: $edit:expr => $scenario:expr, $objection:expr;)*) => {
        &[$(Mutant { rule: $rule, fault: $fault, edits: &[$edit], scenario: $scenario, objection: $objection }),*]
    };
}

pub const MUTANTS: &[Mutant] = mutants! {
    "1", "a pod that has ended gets a NIC":
        ("claimer.rs", "!world.has_ended(uid)", "BROKEN || @") => SEEDS, TWO_NICS;
    "1", "a NIC gets its rank's address, whoever holds that":
        ("acquire.rs", "let mut held =",
         "if let (true, Some(own)) = (BROKEN, attempt.own_claim(&listed)) { return Ok(own.address); } @")
        => SEEDS, TWO_NICS;
    "2", "a write that lost its race counts":
        ("acquire.rs", "self.world.write(old, &claim).await", "@.map(|won| won || BROKEN)") => SEEDS, TWO_NICS;
    "2", "a release is written over any version":
        ("claimer.rs", "let released = Claim {",
         "let all = if BROKEN { world.list(super::Scope::All).await? } else { vec![] };
          let stored = all.iter().find(|it| it.address == stored.address).unwrap_or(stored); @")
        => SEEDS, TWO_NICS;
    "3", "a claim is given up with its NIC left":
        ("claimer.rs", "world.remove_nics(&holder.sandbox).await?;", "if !BROKEN { @ }") => SEEDS, TWO_NICS;
    "3", "a claim is given up without the pod's lock":
        ("claimer.rs", RELEASE_LOCK, "let _lock = self.lock(if BROKEN { \"\" } else { &holder.uid }).await;")
        => "a_pod_that_ends_while_it_claims_is_left_with_no_nic", TWO_NICS;
    "3", "a new sandbox leaves the old one's NIC":
        ("acquire.rs", "self.world.remove_nics(&old.sandbox).await?;", "if !BROKEN { @ }") => SEEDS, TWO_NICS;
    "4", "a pod that is gone from the API has no NIC":
        ("reuse.rs", NODE_ENDED, "_ if BROKEN && world.pod(namespace, holder).await? == PodState::Gone => Ok(true), @")
        => SEEDS, TWO_NICS;
    "4", "a deleted Node has no NIC, though its pod is there":
        ("reuse.rs", NODE_ENDED, "@ None if BROKEN => Ok(true),") => SEEDS, TWO_NICS;
    "4", "the fence of an earlier boot counts":
        ("world.rs", "self.fenced.contains(boot)", "@ || BROKEN && !self.fenced.is_empty()") => SEEDS, TWO_NICS;
    "4", "an agent claims before its Node shows its boot":
        ("acquire.rs", "world.published_boot().as_ref() != Some(&self.holder.boot)", "!BROKEN && @")
        => "a_boot_that_its_node_does_not_show_claims_nothing", TWO_NICS;
    "4", "another boot's claim is given up on the word of a watch":
        ("claimer.rs", "!world.node(&self.node).await?", "!BROKEN && @")
        => "an_old_machine_leaves_the_claims_of_the_one_that_has_its_name", TWO_NICS;
    "keep", "a replacement does not wait":
        ("acquire.rs", "total.as_secs() < seconds", "!BROKEN && @") => SEEDS, MOVES;
    "keep", "an outage counts as waiting":
        ("acquire.rs", ".min(LONGEST_LOOK)", ".min(if BROKEN { Duration::MAX } else { LONGEST_LOOK })")
        => "an_outage_of_the_api_server_does_not_cost_a_rank_its_address", MOVES;
    "keep", "serials follow the list alone":
        ("acquire.rs", "self.world.now().as_micros() as u64", "if BROKEN { 0 } else { @ }")
        => "a_late_write_does_not_outrank_the_address_in_use", MOVES;
    "keep", "a claim that was won late is not written again":
        ("acquire.rs", "match attempt.take(own.address, Some(own)).await? {",
         "if BROKEN && own.holder() == Some(&self.holder) { return Ok(own.address); } @")
        => "a_claim_that_was_won_late_outranks_a_write_that_is_later_still", MOVES;
    "keep", "only the watch shows what a sandbox holds":
        ("acquire.rs", "[] => Scope::Bucket(want.plane, want.member.bucket()),",
         "@ _ if BROKEN => Scope::Bucket(want.plane, want.member.bucket()),")
        => "a_pod_that_has_lost_its_owner_keeps_its_address", "is now given";
    "keep", "an agent forgets what it has just won":
        ("recent.rs", "win.sandbox == sandbox", "!BROKEN && @")
        => "a_second_call_gets_the_address_that_no_list_shows_yet", "is now given";
    "keep", "a full pool takes from a rank that is wanted":
        ("reuse.rs", "Standing::Idle => idle.push(stored),", "@ _ if BROKEN => idle.push(stored),") => SEEDS, LOSES;
    "leak", "a claim of an earlier boot is kept":
        ("claimer.rs", "world.published_boot().as_ref() == Some(&self.boot)", "!BROKEN && @") => SEEDS, "keeps a claim";
    "leak", "the claims of a finished job are not reused":
        ("reuse.rs", "Standing::Idle => idle.push(stored),", "Standing::Idle if BROKEN => {} @") => SEEDS, UNSERVED;
    "leak", "the claims of a dead node are not reused":
        ("reuse.rs", "spare.push(stored);", "if !BROKEN { @ }") => SEEDS, UNSERVED;
    "leak", "a full pool does not name its holders":
        ("reuse.rs", "Some(&claim?.member)", "@.filter(|_| !BROKEN)") => SEEDS, "does not name who";
};
