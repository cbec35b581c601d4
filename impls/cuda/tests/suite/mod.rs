//! What is asked of a GPU, real or not. It is one test, since it counts the GPU's free bytes.

use allocheck_cuda::{CudaDevice, Patterns};
use allocheck_model::{
    Address, Allocator, Bytes, Device, DriverError, Event, Request, Setup, Span, StreamId, contract,
};
use allocheck_planted::{Bug, Planted};

pub fn run() {
    let mut card = CudaDevice::open(0).unwrap();
    println!("on {}", card.name());
    // Streams and events take some memory at their first use.
    let mut patterns = Patterns::new(&mut card).unwrap();
    assert_eq!(contract::departures(&mut card), [""; 0]);

    // A made-up handle never reaches the driver, which would follow it as a pointer.
    let (event, refused) = (Event(0xdead_0000), Err(DriverError::InvalidValue));
    assert_eq!(card.wait_event(event), refused);
    assert_eq!(card.event_finished(event).map(drop), refused);
    assert_eq!(card.stream_wait_event(StreamId(0), event), refused);
    card.drop_event(event);
    assert_ne!(card.record_event(StreamId(0)).unwrap(), event);

    for (bug, corrupts) in [(Bug::None, false), (Bug::FiledSizeRoundedUp, true)] {
        assert_eq!(fill_and_read(&mut card, &mut patterns, bug, false), corrupts, "{bug}");
    }
    for (bug, corrupts) in [(Bug::None, false), (Bug::IgnoresRecordedStreams, true)] {
        assert_eq!(fill_and_read(&mut card, &mut patterns, bug, true), corrupts, "{bug}");
    }

    // One stream's reads are made while the other's are still owed.
    let block = Span::new(card.malloc(Bytes::mib(2)).unwrap(), Bytes::mib(2));
    let word = patterns.fill(&mut card, block, StreamId(0)).unwrap();
    [1, 0].into_iter().for_each(|stream| patterns.read_later(block, word, StreamId(stream)));
    patterns.fill(&mut card, block, StreamId(0)).unwrap();
    assert_eq!(patterns.corruption, None);
    patterns.run_all(&mut card).unwrap();
    assert_eq!(patterns.corruption.take().map(|found| found.stream), Some(StreamId(1)));
    card.give_everything_back();

    let free = card.memory_info().free;
    let range = Span::new(card.reserve(Bytes::mib(64)).unwrap(), Bytes::mib(40));
    card.map(range, Bytes::mib(20)).unwrap();
    let mut other = CudaDevice::open(0).unwrap();
    let [own, others] = [&mut card, &mut other].map(|device| device.malloc(Bytes::mib(4)).unwrap());
    let places = [own + Bytes(512), range.address, range.end(), Address(512), others + Bytes(512)];
    assert_eq!(places.map(|place| card.is_anothers(place)), [false, false, false, false, true]);
    drop(other);
    card.give_everything_back();
    assert_eq!(card.memory_info().free, free);
}

/// Says whether the patterns alone, with no look at addresses, find the allocator corrupting data.
fn fill_and_read(
    card: &mut CudaDevice,
    patterns: &mut Patterns,
    bug: Bug,
    on_another_stream: bool,
) -> bool {
    let (own, reader) = (StreamId(0), StreamId(on_another_stream.into()));
    let (mut allocator, mut live) = (Planted::new(bug, &Setup::default()), Vec::new());
    for step in 0..200 {
        let request = Request::new(Bytes(1 + step as u64 * 7919 % 30_000), own);
        let block = allocator.alloc(card, request).unwrap();
        let span = Span::new(block.address, request.size);
        live.push((block, request, span, patterns.fill(card, span, own).unwrap()));
        while live.len() > if step < 199 { 8 } else { 0 } {
            let (block, request, span, word) = live.remove(step % live.len());
            patterns.read_later(span, word, reader);
            allocator.record_stream(card, block, reader);
            allocator.free(card, block, request);
        }
    }
    patterns.run_all(card).unwrap();
    card.give_everything_back();
    patterns.corruption.take().is_some()
}
