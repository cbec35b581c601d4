//! No refusal of any driver call makes the fast allocator or the model unsafe.

#![cfg_attr(fuzzing, no_main)]

allocheck_fuzz::target!(allocheck_fuzz::refusals);
