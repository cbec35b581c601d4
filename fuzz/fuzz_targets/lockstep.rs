//! The fast allocator equals the model, under every policy and setting.

#![cfg_attr(fuzzing, no_main)]

allocheck_fuzz::target!(allocheck_fuzz::lockstep);
