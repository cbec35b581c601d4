//! Writes a trace as text that parses back to the same trace.

use std::fmt;

use super::expect::segment_head;
use super::words::quoted;
use super::{FORMAT_VERSION, Op, Setup, Trace};
use crate::sim::{Call, DeviceSpec, Holder, Refusal};
use crate::{AllocId, BlockState, Contract, PoolId};

impl Trace {
    /// What the trace calls an allocation.
    pub fn name(&self, id: AllocId) -> String {
        self.names.get(id.0 as usize).map_or_else(|| id.to_string(), |name| name.to_string())
    }

    /// An op as its line.
    pub fn line(&self, op: &Op) -> String {
        match op {
            Op::Alloc { id, request, pool } => {
                let mut line = format!("{} = alloc {}", self.name(*id), request.size);
                if request.stream.0 != 0 {
                    line += &format!(" @{}", request.stream);
                }
                if *pool != PoolId::DEFAULT {
                    line += &format!(" in {pool}");
                }
                if request.alignment != 0 {
                    line += &format!(" align {}", request.alignment);
                }
                line
            }
            Op::Free(id) => format!("free {}", self.name(*id)),
            Op::Use(id, stream) => format!("use {} @{stream}", self.name(*id)),
            Op::Stream(op, stream) => format!("{op} {stream}"),
            Op::EmptyCache(None) => "empty_cache".to_owned(),
            Op::EmptyCache(Some(pool)) => format!("empty_cache {pool}"),
            Op::Pool(pool, options) => format!(
                "pool {pool}{}{}",
                if options.no_split { " no_split" } else { "" },
                if options.use_on_oom { " use_on_oom" } else { "" },
            ),
            Op::Enter(pool) => format!("enter {pool}"),
            Op::Capture(pool, stream) => format!("capture {pool} @{stream}"),
            Op::Leave(pool) => format!("leave {pool}"),
            Op::Release(pool) => format!("release {pool}"),
            Op::Refuse(Refusal { call, after, times }) => {
                let mut line = "refuse".to_owned();
                if *call != Call::Memory {
                    line += &format!(" {call}");
                }
                if *times != 1 {
                    line += &format!(" times {times}");
                }
                if *after != 0 {
                    line += &format!(" after {after}");
                }
                line
            }
            Op::Claim(Holder::Library, size) => format!("library {size}"),
            Op::Claim(Holder::Process(pid), size) => format!("process {pid} {size}"),
            Op::Claim(Holder::Peer { owner, mapper }, size) => {
                format!("peer gpu{mapper} maps gpu{owner} {size}")
            }
            Op::Configure(conf) => format!("settings {conf}").trim_end().to_owned(),
        }
    }

    /// The lines that come before the first op. Defaults are left out.
    pub fn header(&self) -> Vec<String> {
        let Setup { policy, limit, contract, device, start } = &self.setup;
        let usual = DeviceSpec::default();
        let settings = [
            policy.as_ref().map(|policy| format!("policy {policy}")),
            (*contract != Contract::default()).then(|| format!("contract {contract}")),
            (device.capacity != usual.capacity).then(|| format!("capacity {}", device.capacity)),
            limit.map(|limit| format!("limit {limit}")),
            (device.reserve != usual.reserve).then(|| format!("reserve {}", device.reserve)),
            (device.context != usual.context).then(|| format!("context {}", device.context)),
            (device.page != usual.page).then(|| format!("page {}", device.page)),
            (device.addresses != usual.addresses)
                .then(|| format!("addresses {}", device.addresses)),
            (device.gpu != usual.gpu).then(|| format!("gpu {}", device.gpu)),
            device.mps.then(|| "mps".to_owned()),
            device.idle_streams.then(|| "streams idle".to_owned()),
            device.recorded_grants_only.then(|| "grants recorded".to_owned()),
            self.room_is_assumed.then(|| "room assumed".to_owned()),
        ];
        let mut lines: Vec<String> = settings.into_iter().flatten().collect();
        lines.extend(self.inferred.iter().map(|what| format!("inferred {}", quoted(what))));
        for start in start {
            lines.push(format!("segment {}", segment_head(&start.segment)));
            let mut live = start.live.iter();
            for block in &start.segment.blocks {
                let (address, size) = (block.span.address, block.span.size);
                if block.state == BlockState::Unmapped {
                    lines.push(format!("unmapped {address} {size}"));
                } else if let Some((id, requested)) =
                    (block.state == BlockState::Live).then(|| live.next()).flatten()
                {
                    lines.push(format!(
                        "{} = block {address} {size} for {requested}",
                        self.name(*id)
                    ));
                }
            }
        }
        lines
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "format {FORMAT_VERSION}")?;
        self.header().iter().try_for_each(|line| writeln!(f, "{line}"))?;
        let mut expectations = self.expectations.iter().peekable();
        for done in 0..=self.ops.len() {
            while let Some(expectation) = expectations.next_if(|next| next.after == done) {
                writeln!(f, "expect {}", expectation.what)?;
            }
            if let Some(op) = self.ops.get(done) {
                writeln!(f, "{}", self.line(op))?;
            }
        }
        Ok(())
    }
}
