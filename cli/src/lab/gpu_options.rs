//! The options that pick a file's GPU and change its size.

use allocheck_model::Bytes;

use crate::options;

#[derive(clap::Args)]
pub struct GpuOptions {
    /// What if the allocator could obtain this much? [default: the trace's]
    #[arg(long, value_name = "SIZE", value_parser = options::capacity)]
    pub capacity: Option<Bytes>,
    /// What if the process could reserve this much? [default: the trace's]
    #[arg(long, value_name = "SIZE")]
    pub limit: Option<Bytes>,
    /// The device, where a file has several [default: the busiest]
    #[arg(long, value_name = "N")]
    pub gpu: Option<u32>,
}
