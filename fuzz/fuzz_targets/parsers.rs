//! Any file is refused, or is a trace that can be written out and run.

#![cfg_attr(fuzzing, no_main)]

allocheck_fuzz::target!(allocheck_fuzz::parsers);
