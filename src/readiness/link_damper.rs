//! Decides what a plane's label says, so that it follows the link without flapping. Pure.

use std::time::{Duration, Instant};

/// How long a link is in trouble before its label says `down`.
const GRACE: Duration = Duration::from_secs(2);
/// The same while pods of this node use the link. A kubelet that restarts ends every pod whose node affinity no longer
/// matches, so a link that is only retraining must not change the label.
const GRACE_IN_USE: Duration = Duration::from_secs(20);
/// How long a link must stay up before its label says `up`, after the label's first, second or later fall.
const HOLDS: [Duration; 4] =
    [Duration::from_secs(10), Duration::from_secs(30), Duration::from_secs(90), Duration::from_secs(300)];
/// A link that has stayed up for this long starts again with the first hold.
const FORGET: Duration = Duration::from_secs(600);

/// One link's recent past.
#[derive(Debug)]
pub struct LinkDamper {
    /// What the label should say, once that is decided.
    label: Option<bool>,
    up_since: Option<Instant>,
    /// When the link went down. A return that is shorter than the first hold does not end the trouble.
    trouble_since: Option<Instant>,
    /// How often the label has turned to `down` of late.
    falls: usize,
}

impl LinkDamper {
    /// Goes on from the label that the Node has, so that a new agent changes nothing.
    pub fn new(label: Option<bool>) -> Self {
        Self { label, up_since: None, trouble_since: None, falls: 0 }
    }

    /// Whether the label should say `up`, once that is decided.
    pub fn label(&self) -> Option<bool> {
        self.label
    }

    /// Takes the link's state at `now`. Returns when to call again if nothing changes before.
    pub fn observe(&mut self, up: bool, in_use: bool, now: Instant) -> Option<Instant> {
        let held = self.up_since.map_or(Duration::ZERO, |since| now - since);
        self.trouble_since.take_if(|_| held >= HOLDS[0]);
        if held >= FORGET {
            self.falls = 0;
        }
        let due = if up {
            let since = *self.up_since.get_or_insert(now);
            self.label.map_or(since, |_| since + HOLDS[self.falls.clamp(1, HOLDS.len()) - 1])
        } else {
            self.up_since = None;
            *self.trouble_since.get_or_insert(now) + if in_use { GRACE_IN_USE } else { GRACE }
        };
        if self.label != Some(up) && due <= now {
            self.label = Some(up);
            self.falls += usize::from(!up);
        }
        (self.label != Some(up)).then_some(due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which the label changes, for a link that is down in the given spans of the first hour. The damper
    /// is called only when the link changes, and when it has asked to be.
    fn changes(label: Option<bool>, in_use: bool, downs: &[(u64, u64)]) -> Vec<(u64, bool)> {
        let (start, mut damper, mut changes) = (Instant::now(), LinkDamper::new(label), Vec::new());
        let (mut last, mut due) = (None, None);
        for second in 0..3600 {
            let (now, before) = (start + Duration::from_secs(second), damper.label());
            let up = !downs.iter().any(|(from, to)| (*from..*to).contains(&second));
            if last.replace(up) != Some(up) || due == Some(now) {
                due = damper.observe(up, in_use, now);
            }
            changes.extend(damper.label().filter(|it| Some(*it) != before).map(|label| (second, label)));
        }
        changes
    }

    #[test]
    fn a_new_node_is_labelled_without_a_hold() {
        assert_eq!(changes(None, false, &[]), [(0, true)]);
        assert_eq!(changes(None, false, &[(0, 1)]), [(1, true)]);
        assert_eq!(changes(None, false, &[(0, 3600)]), [(2, false)]);
    }

    #[test]
    fn a_new_agent_keeps_a_true_label_and_corrects_a_false_one_in_the_usual_time() {
        assert_eq!(changes(Some(true), false, &[]), []);
        assert_eq!(changes(Some(false), false, &[(0, 3600)]), []);
        assert_eq!(changes(Some(false), false, &[]), [(10, true)]);
        assert_eq!(changes(Some(true), true, &[(0, 3600)]), [(20, false)]);
    }

    #[test]
    fn the_label_falls_soon_and_rises_once_the_link_has_held() {
        assert_eq!(changes(Some(true), false, &[(100, 101), (200, 260)]), [(202, false), (270, true)]);
    }

    #[test]
    fn a_short_outage_changes_nothing_under_running_pods() {
        assert_eq!(changes(Some(true), true, &[(100, 119), (130, 149)]), []);
        assert_eq!(changes(Some(true), true, &[(100, 125)]), [(120, false), (135, true)]);
    }

    #[test]
    fn a_link_that_flaps_fast_is_down_until_it_stops() {
        let flaps: Vec<_> = (0..100).map(|nth| (100 + 5 * nth, 101 + 5 * nth)).collect();
        assert_eq!(changes(Some(true), false, &flaps), [(105, false), (606, true)]);
        assert_eq!(changes(Some(true), true, &flaps), [(120, false), (606, true)]);
    }

    #[test]
    fn a_link_that_flaps_slowly_is_held_ever_longer_and_then_forgiven() {
        let mut flaps: Vec<_> = (0..10).map(|nth| (120 * nth, 120 * nth + 5)).collect();
        flaps.push((2000, 2005));
        let seconds: Vec<_> = changes(Some(true), false, &flaps).into_iter().map(|(second, _)| second).collect();
        assert_eq!(seconds, [2, 15, 122, 155, 242, 335, 362, 1385, 2002, 2015]);
    }
}
