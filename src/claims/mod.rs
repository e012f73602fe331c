//! Claimed addresses: who gets which, and when one may move. It has no client, clock or socket of its own.
//!
//! No two NICs hold one address, because of four rules:
//!
//! 1. A NIC gets an address only while a claim names its sandbox, and only under the [`PodClaims`] of a pod that lives.
//! 2. A claim is created under its address's name, and changes only by compare-and-swap.
//! 3. An agent gives up a claim of its own boot only after it has removed the NIC, under that same lock.
//! 4. It takes or gives up another boot's claim only if it has read, after the claim, that that boot is over. So that
//!    this is sound, no agent claims until its Node shows the present boot. Whoever deletes a Node is taken to say that
//!    its boot is over, once its pods are gone too.

mod acquire;
mod claim;
mod claimer;
mod recent;
mod reuse;
mod usage;
mod world;

pub use acquire::{Progress, Refusal, Want};
pub use claim::{Claim, Holder, Member, Stored};
pub use claimer::{Claimer, PodClaims};
pub use usage::{Newest, largest_owners};
pub use world::{NodeState, PodState, Scope, Standing, World};
