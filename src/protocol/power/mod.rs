//! Power as a proof: a controller that has lost nodes switched off by a Job (rules 18 to 24).
//!
//! All that must outlast a replica is on the Node and in the Jobs, and each write is a compare-and-swap. So two leaders
//! cost some calls, and never a second Job.
//!
//! | File | Does |
//! |---|---|
//! | `controller` | looks at every node twice a second, and gives a turn to those that need one |
//! | `election` | says which replica leads, and whether it reaches the API server |
//! | `liveness` | says which nodes are lost |
//! | `plan` | reads kube-fencing's annotations |
//! | `turn/` | takes one node's fence one step on |
//! | `slots` | keeps the budget |

mod controller;
mod election;
mod liveness;
pub mod plan;
mod slots;
pub mod status;
mod turn;
pub mod world;

pub use self::controller::Controller;
