//! The planted allocator passes. With a bug on, this measures how soon libFuzzer finds it.

#![cfg_attr(fuzzing, no_main)]

allocheck_fuzz::target!(allocheck_fuzz::planted);
