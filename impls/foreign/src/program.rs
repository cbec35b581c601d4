//! Any program as an allocator, over JSON lines. `docs/protocol.md` is the definition.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};

use allocheck_model::policy::Settings;
use allocheck_model::sim::Heartbeat;
use allocheck_model::{
    Address, AllocError, Allocation, Allocator, Bytes, Counter, Counters, Device, DriverError,
    Event, Features, Oom, PoolId, Request, Setup, Span, StreamId,
};
use nix::sys::{prctl, signal::Signal};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::{Value, json};

use super::exit;

const PROTOCOL: u32 = 1;

/// Longer output with no end of line is read as several lines.
const LONGEST_LINE: u64 = 1 << 20;

/// A running program.
pub struct Program {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    started: bool,
    features: Features,
    counters: Counters,
}

/// A line that ends an op.
#[derive(Deserialize)]
struct Reply {
    reply: Outcome,
    address: Option<Address>,
    size: Option<Bytes>,
    message: Option<String>,
    #[serde(default)]
    features: Features,
    #[serde(default)]
    counters: FxHashMap<Counter, u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Ok,
    Oom,
}

/// A line that calls the driver.
#[derive(Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
enum Call {
    Malloc { size: Bytes },
    Free { address: Address },
    Reserve { size: Bytes },
    Unreserve { address: Address, size: Bytes },
    Map { address: Address, size: Bytes },
    Unmap { address: Address, size: Bytes },
    RecordEvent { stream: u32 },
    EventFinished { event: u64 },
    WaitEvent { event: u64 },
    StreamWaitEvent { stream: u32, event: u64 },
    WaitStream { stream: u32 },
    MemoryInfo,
}

fn stream_numbered(number: u32) -> StreamId {
    if number >= StreamId::LIMIT {
        exit::cannot_run(format!(
            "the program names stream {number}; streams are below {}",
            StreamId::LIMIT
        ));
    }
    StreamId(number)
}

impl Call {
    fn answer(self, device: &mut dyn Device) -> Result<Value, DriverError> {
        let (id, nothing) = (stream_numbered, |()| json!({}));
        match self {
            Call::Malloc { size } => device.malloc(size).map(|address| json!({"address": address})),
            Call::Free { address } => device.free(address).map(nothing),
            Call::Reserve { size } => {
                device.reserve(size).map(|address| json!({"address": address}))
            }
            Call::Unreserve { address, size } => {
                device.unreserve(Span::new(address, size)).map(nothing)
            }
            Call::Map { address, size } => {
                device.map(Span::new(address, size), Bytes::mib(2)).map(nothing)
            }
            Call::Unmap { address, size } => device.unmap(Span::new(address, size)).map(nothing),
            Call::RecordEvent { stream } => {
                device.record_event(id(stream)).map(|e| json!({"event": e.0}))
            }
            Call::EventFinished { event } => {
                device.event_finished(Event(event)).map(|is| json!({"finished": is}))
            }
            Call::WaitEvent { event } => device.wait_event(Event(event)).map(nothing),
            Call::StreamWaitEvent { stream, event } => {
                device.stream_wait_event(id(stream), Event(event)).map(nothing)
            }
            Call::WaitStream { stream } => device.wait_stream(id(stream)).map(nothing),
            Call::MemoryInfo => {
                let info = device.memory_info();
                Ok(json!({"free": info.free, "total": info.total}))
            }
        }
    }
}

impl Program {
    /// Runs a shell command, and greets it.
    pub fn start(command: &str, setup: &Setup, device: &mut dyn Device) -> Program {
        let mut shell = Command::new("sh");
        shell.args(["-c", command]).stdin(Stdio::piped()).stdout(Stdio::piped());
        // SAFETY: one system call, which is safe between fork and exec.
        unsafe { shell.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let mut child =
            shell.spawn().unwrap_or_else(|error| exit::cannot_run(format!("sh: {error}")));
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are pipes");
        let (features, counters) = Default::default();
        let mut program = Program {
            child,
            input,
            output: BufReader::new(output),
            started: false,
            features,
            counters,
        };
        let (limit, total) = (setup.effective_limit(), setup.device.total());
        let greeting = json!({"op": "start", "protocol": PROTOCOL, "policy": setup.policy, "limit": limit, "total": total});
        program.features =
            Features { pools: false, adopt: false, ..program.ask(device, &greeting).features };
        program.started = true;
        program
    }

    /// Sends an op, and serves driver calls until its reply comes.
    fn ask(&mut self, device: &mut dyn Device, op: &Value) -> Reply {
        self.send(op);
        let mut line = Vec::new();
        loop {
            line.clear();
            if !matches!(
                (&mut self.output).take(LONGEST_LINE).read_until(b'\n', &mut line),
                Ok(1..)
            ) {
                self.ended();
            }
            // Whatever is neither a call nor a reply is the program's own chatter.
            let start = line.iter().position(|byte| *byte == b'{').unwrap_or(0);
            let Ok(Value::Object(message)) = serde_json::from_slice(&line[start..]) else {
                continue;
            };
            let malformed = |error: serde_json::Error| -> ! {
                let line = String::from_utf8_lossy(&line);
                exit::cannot_run(format!(
                    "the program's line {} breaks the protocol: {error}",
                    line.trim()
                ))
            };
            if message.contains_key("call") {
                let call = Call::deserialize(&message).unwrap_or_else(|error| malformed(error));
                self.send(
                    &call
                        .answer(device)
                        .unwrap_or_else(|error| json!({"error": error.to_string()})),
                );
            } else if message.contains_key("reply") {
                let reply = Reply::deserialize(&message).unwrap_or_else(|error| malformed(error));
                self.counters =
                    reply.counters.iter().map(|(name, value)| (*name, *value)).collect();
                Heartbeat::beat();
                return reply;
            }
        }
    }

    fn send(&mut self, message: &Value) {
        if self.input.write_all(format!("{message}\n").as_bytes()).is_err() {
            self.ended();
        }
    }

    /// The case ends as the program did, so that its last words on standard error are reported.
    fn ended(&mut self) -> ! {
        let status = self.child.wait();
        // Memory that runs short may be the cause, which the supervisor must know. A shell adds 128.
        let kill = Signal::SIGKILL as i32;
        let is_kill =
            |end: &ExitStatus| end.signal() == Some(kill) || end.code() == Some(128 + kill);
        if status.as_ref().is_ok_and(is_kill) {
            let _ = nix::sys::signal::raise(Signal::SIGKILL);
        }
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        if !self.started {
            exit::cannot_run(format!("the program ended ({status}) without a reply to `start`"));
        }
        eprintln!("the program ended with {status}");
        exit::now(1)
    }
}

impl Allocator for Program {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        let Request { size, stream, alignment } = request;
        match self.ask(
            device,
            &json!({"op": "alloc", "size": size, "stream": stream, "alignment": alignment}),
        ) {
            Reply { reply: Outcome::Oom, message, .. } => {
                Err(AllocError::OutOfMemory(message.map_or(Oom::Unexplained, Oom::Message)))
            }
            Reply { address: Some(address), size, .. } => {
                Ok(Allocation { size, ..Allocation::at(address) })
            }
            _ => exit::cannot_run("the program's reply to `alloc` has no address"),
        }
    }

    fn free(&mut self, device: &mut dyn Device, block: Allocation, request: Request) {
        if block.address != Address::NULL {
            let (size, stream) = (request.size, request.stream);
            self.ask(
                device,
                &json!({"op": "free", "address": block.address, "size": size, "stream": stream}),
            );
        }
    }

    fn features(&self) -> Features {
        self.features
    }

    fn record_stream(&mut self, device: &mut dyn Device, block: Allocation, stream: StreamId) {
        if block.address != Address::NULL {
            self.ask(
                device,
                &json!({"op": "record_stream", "address": block.address, "stream": stream}),
            );
        }
    }

    fn empty_cache(&mut self, device: &mut dyn Device, _: Option<PoolId>) {
        self.ask(device, &json!({"op": "empty_cache"}));
    }

    fn configure(&mut self, device: &mut dyn Device, conf: &str, _: &Settings) {
        self.ask(device, &json!({"op": "configure", "settings": conf}));
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
