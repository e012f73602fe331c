//! NICs against the real kernel, in network namespaces that each test makes for itself. Needs root.

mod adopt;
mod claimed;
mod cni;
mod host;
mod macvlan;
mod net;
mod parents;
mod preflight;
mod refusals;
mod repair;
mod routing;
mod seal;
mod seal_gaps;
mod tenancy;
mod tenants;
