//! Machine-checked claims about the code that ships.
//!
//! [`solver`] runs the product's arithmetic on symbols, and decides a claim for all 64-bit inputs.
//! [`search`] runs the fast allocator beside the model on every short sequence of ops.
//! The claims themselves are this crate's tests.

pub mod search;
pub mod solver;
