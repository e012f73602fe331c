//! Counts of what runs have reached, to show that they reach it.

/// Makes the enum `Seen`, and `Coverage`, which counts each of its variants.
macro_rules! seen {
    ($($name:ident),* $(,)?) => {
        /// Something that a run may reach.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Seen { $($name),* }

        impl Seen {
            pub const ALL: &[Seen] = &[$(Seen::$name),*];
        }

        #[derive(Clone, PartialEq)]
        pub struct Coverage([u64; Seen::ALL.len()]);

        impl Default for Coverage {
            fn default() -> Self {
                Self([0; Seen::ALL.len()])
            }
        }

        impl Coverage {
            pub fn note(&mut self, seen: Seen) {
                self.0[seen as usize] += 1;
            }
        }

        impl std::ops::Index<Seen> for Coverage {
            type Output = u64;

            fn index(&self, seen: Seen) -> &u64 {
                &self.0[seen as usize]
            }
        }

        impl std::ops::AddAssign<&Coverage> for Coverage {
            fn add_assign(&mut self, other: &Coverage) {
                self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
            }
        }

        impl std::fmt::Debug for Coverage {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_map().entries(Seen::ALL.iter().zip(self.0)).finish()
            }
        }
    };
}
pub(crate) use seen;

seen! {
    Arming, Disarming, GuardianChangeSent, GuardianChange, Query, Fence, Taint, NoSchedule, PodForceDeleted,
    PodDeletedBeforeTaint, PodFailed, Superseded, Rejoin,
    WatchdogReset, SysrqReset, RequestedReset, SlotTaken, SlotReturned, WouldFence, Conflict, WriteUnanswered,
    WriteLandedLate, CommandCarriedOutLate, KeeperCaughtMidAction, AgentCaughtMidCall, FeedOnClose, ReopenedWhileRunning,
    HeldUnstoppable, SaveFailed, PacketRefused, PacketWithNoSharedKey, KeyDropped, Sealed, Unsealed, FencedWhileSealed,
    ResetWhileSealed, ToldFenced, Withdrawn, JobStarted, JobStopped, JobDeleted, JobSucceeded, JobFailed,
    HookStarted, SwitchedOff, FencedByPower, LeaderChanged, WouldSwitchOff,
}
