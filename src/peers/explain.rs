//! Says what a barrier waits for, in one line however large the group.

use std::collections::HashMap;
use std::sync::Arc;

use super::barrier::{Ask, Rule};
use super::member::Member;
use super::roster::{Roster, Seat};
use super::{Code, Refusal};
use crate::cluster::pods::Stage;
use crate::workloads::{Job, Place};

/// The most causes in one line, and the most runs of ranks for each.
const SHOWN: usize = 6;
/// The most characters that are quoted from the scheduler.
const QUOTED: usize = 160;

/// Such as "6 of 8; rank 3 held by scheduling gate kueue.x-k8s.io/topology; rank 5 unschedulable".
pub fn progress(roster: &Roster, ask: &Ask, present: &[(u32, Arc<Member>)]) -> String {
    let size = roster.size.map_or(roster.seats.len(), |size| size as usize);
    let mut parts = vec![match ask.rule {
        Rule::AtLeast(min) if roster.size.is_none() => format!("{} of at least {min}", present.len()),
        Rule::AtLeast(min) => format!("{} of {size}, and {min} are needed", present.len()),
        _ => format!("{} of {size}", present.len()),
    }];
    parts.extend(roster.spec.job().filter(|_| roster.layout.suspended).map(|job| format!("{job} is suspended")));
    if ask.rule == Rule::All && roster.seats.len() > size {
        parts
            .push(format!("{} pods match, which is more than --size; narrow them with --selector", roster.seats.len()));
    }
    let mut causes: HashMap<String, Vec<u32>> = HashMap::new();
    for (rank, seat) in (0..).zip(&roster.seats) {
        if present.binary_search_by_key(&rank, |(rank, _)| *rank).is_err() {
            causes.entry(cause(seat, &ask.planes)).or_default().push(rank);
        }
    }
    let mut causes: Vec<_> = causes.into_iter().collect();
    causes.sort_unstable_by_key(|(_, ranks)| ranks.first().copied());
    parts.extend(causes.iter().take(SHOWN).map(|(cause, held)| format!("{} {cause}", ranks(held))));
    let others: usize = causes.iter().skip(SHOWN).map(|(_, ranks)| ranks.len()).sum();
    parts.extend((others > 0).then(|| format!("and {others} more")));
    parts.join("; ")
}

/// Why the caller itself is no part of the group, if it is not.
pub fn unplaced(roster: &Roster, caller: &Member, place: Place) -> Option<String> {
    let job = roster.spec.job().map_or("the group".into(), ToString::to_string);
    match place {
        _ if caller.terminating && roster.layout.suspended => Some(format!("{job} is suspended")),
        _ if caller.terminating => Some("this pod is terminating".into()),
        Place::Rank(_) | Place::Onlooker => None,
        Place::Superseded => Some(format!("this pod is not of the present attempt of {job}")),
        Place::Nowhere => Some(format!("{job} has no rank for this pod")),
    }
}

pub fn no_size(roster: &Roster, caller: &Member) -> Refusal {
    Code::NoRank.because(format!(
        "the size of group {} is unknown: no owner of pod {} counts the pods that this call selects. \
         Pass --size or --min",
        roster.spec.name(),
        caller.name,
    ))
}

pub fn impossible(roster: &Roster, job: &Job, task: &str, held: &[u32]) -> Refusal {
    let order = roster.layout.order.unwrap_or("its pods start in turn. Start them together");
    let narrow = job.framework.task_label.filter(|_| roster.layout.roles.iter().any(|role| !role.after.is_empty()));
    let narrow = narrow.map(|label| format!("--selector {label}={task}, ")).unwrap_or_default();
    Code::Impossible.because(format!(
        "the barrier can never open: {} cannot start while this pod waits. In {job}, {order}, \
         or pass {narrow}--min or --no-barrier",
        ranks(held),
    ))
}

fn cause(seat: &Seat, planes: &[String]) -> String {
    match seat {
        Seat::Empty => "without a pod".into(),
        Seat::Terminating(_) => "terminating, and not replaced yet".into(),
        Seat::Contested(one, two) => format!("claimed by both {} and {}", one.name, two.name),
        Seat::Finished(pod) if pod.stage == Stage::Failed => "failed, and not replaced yet".into(),
        Seat::Finished(_) => "finished without this membership".into(),
        Seat::Unlisted(pod) | Seat::Live(pod) => match (&pod.stage, &pod.record, pod.lacks(planes)) {
            (Stage::Gated(gates), ..) => format!("held by scheduling gate {}", gates.join(" and ")),
            (Stage::Unschedulable(why), ..) if why.is_empty() => "unschedulable".into(),
            (Stage::Unschedulable(why), ..) => format!("unschedulable ({})", first_sentence(why)),
            (Stage::Unscheduled, ..) => "not scheduled yet".into(),
            (Stage::Stuck { container, reason }, ..) => format!("stuck in init container {container} ({reason})"),
            _ if pod.ips.is_empty() => "without an IP yet".into(),
            (_, None, _) => "yet to call belay wait".into(),
            (_, _, Some(plane)) => format!("without plane {plane}"),
            _ => "not in the Service's EndpointSlices yet".into(),
        },
    }
}

fn first_sentence(text: &str) -> String {
    let sentence = text.split(". ").next().unwrap_or_default().trim_end_matches('.');
    sentence.chars().filter(|letter| !letter.is_control()).take(QUOTED).collect()
}

/// Such as "rank 3" or "ranks 0-2, 7".
fn ranks(sorted: &[u32]) -> String {
    let mut runs = sorted.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(ToString::to_string).collect(),
    });
    let mut shown: Vec<String> = runs.by_ref().take(SHOWN).collect();
    shown.extend(runs.next().map(|_| format!("… ({} in all)", sorted.len())));
    format!("{} {}", if sorted.len() == 1 { "rank" } else { "ranks" }, shown.join(", "))
}
