//! Reading and printing the YAML files that users bring.

pub mod tree;
