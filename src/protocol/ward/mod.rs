//! What an agent does for its own node.

mod desired_state;
mod fence_request;
mod guardian_search;
mod lease_writer;
mod next_record;
mod own_lease;
mod own_node;

pub use self::lease_writer::LeaseStatus;
