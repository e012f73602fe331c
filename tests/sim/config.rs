//! As much of `src/config` as `claims` needs.

#![allow(dead_code, reason = "only the pool of addresses is used")]

#[path = "../../src/config/fields.rs"]
mod fields;
#[path = "../../src/config/pool.rs"]
mod pool;
#[path = "../../src/config/values.rs"]
mod values;

pub use self::pool::AddressPool;
