//! Reading and printing the YAML files that users bring, at a bounded cost.

mod error;
mod events;
mod input;
mod limits;
mod print;
pub mod tree;

pub use error::{Error, shorten};
pub use events::events;
pub use input::{decode, read};
pub use limits::Limits;

/// Whether a scalar without quotes means "no value".
pub fn is_null(plain: &str) -> bool {
    matches!(plain, "" | "~" | "null" | "Null" | "NULL")
}
