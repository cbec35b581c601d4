//! What the simulated device does on purpose: addresses, refusals, streams and the ledger.

use allocheck_model::sim::{
    AddressOrder, Call, DeviceSpec, Holder, Misuse, Refusal, SimDevice, StreamOp,
};
use allocheck_model::{Address, Bytes, Device, DriverError, KIB, MIB, PageHandles, Span, StreamId};

const S0: StreamId = StreamId(0);
const S1: StreamId = StreamId(1);
const S2: StreamId = StreamId(2);
const PAGE: Bytes = Bytes::mib(2);

fn device(change: impl FnOnce(&mut DeviceSpec)) -> SimDevice {
    let mut spec = DeviceSpec::default();
    change(&mut spec);
    SimDevice::new(&spec)
}

#[test]
fn addresses_come_adjacent_descending_or_reused() {
    for (order, steps) in [
        (AddressOrder::Ascending, [2, 4]),
        (AddressOrder::Descending, [-2, -4]),
        (AddressOrder::Reused, [2, 0]),
    ] {
        let mut device = device(|spec| spec.addresses = order);
        let first = device.malloc(PAGE).unwrap();
        let second = device.malloc(PAGE).unwrap();
        device.free(first).unwrap();
        let third = device.malloc(PAGE).unwrap();
        assert_eq!(
            [second, third].map(|at| (at.0 as i64 - first.0 as i64) / MIB as i64),
            steps,
            "{order}"
        );
    }
}

#[test]
fn addresses_never_run_out_while_memory_is_given_back() {
    for order in [AddressOrder::Ascending, AddressOrder::Descending, AddressOrder::Scattered] {
        let mut device =
            device(|spec| (spec.addresses, spec.capacity) = (order, DeviceSpec::LARGEST));
        let kept = Span::new(device.malloc(PAGE).unwrap(), PAGE);
        for _ in 0..1000 {
            let size = Bytes(DeviceSpec::LARGEST.0 / 2);
            let address = device.malloc(size).unwrap();
            assert!(!kept.overlaps(Span::new(address, size)));
            device.free(address).unwrap();
        }
    }
}

#[test]
fn memory_is_charged_by_the_page() {
    for (page, request, charged) in [
        (PAGE, 3 * MIB + 1, 4 * MIB),
        (PAGE, 1, 2 * MIB),
        (Bytes(64 * KIB), 3 * MIB + 1, 3 * MIB + 64 * KIB),
        (Bytes(64 * KIB), 1, 64 * KIB),
    ] {
        let mut device = device(|spec| spec.page = page);
        let address = device.malloc(Bytes(request)).unwrap();
        assert_eq!(device.ledger().allocator(), Bytes(charged));
        device.free(address).unwrap();
        assert_eq!(device.ledger().allocator(), Bytes::ZERO);
    }
}

#[test]
fn a_refusal_waits_for_its_call_and_changes_nothing() {
    let mut device = device(|_| {});
    device.refuse(Refusal { call: Call::Memory, after: 1, times: 2 });
    device.refuse(Refusal { call: Call::Free, ..Refusal::ONCE });
    let answers = [(); 4].map(|()| device.malloc(PAGE));
    assert_eq!(answers.map(|answer| answer.is_ok()), [true, false, false, true]);
    assert_eq!(device.free(answers[0].unwrap()), Err(DriverError::Unknown));
    assert_eq!((device.held(), &device.seen().misuse), (PAGE * 2, &None));
}

#[test]
fn a_stream_finishes_only_when_told_or_waited_for() {
    type Finisher = fn(&mut SimDevice, Span);
    let cases: [(Finisher, bool); 5] = [
        (|device, _| device.streams_mut().apply(StreamOp::Done, S1), true),
        (|device, _| device.wait_stream(S1).unwrap(), true),
        (|device, _| device.wait_stream(S0).unwrap(), false),
        (|device, _| device.malloc(PAGE).and_then(|address| device.free(address)).unwrap(), true),
        (|device, pages| device.unmap(pages).unwrap(), false),
    ];
    for (index, (finisher, finishes)) in cases.into_iter().enumerate() {
        let mut device = device(|_| {});
        let pages = Span::new(device.reserve(PAGE).unwrap(), PAGE);
        device.map(pages, PAGE).unwrap();
        let event = device.record_event(S1).unwrap();
        finisher(&mut device, pages);
        assert_eq!(device.event_finished(event), Ok(finishes), "case {index}");
    }
}

#[test]
fn waits_order_streams_transitively_and_only_for_earlier_work() {
    let mut device = device(|_| {});
    let [early, late] = [0, 512].map(|at| Span::new(Address(4096 + at), Bytes(512)));
    device.touch(S0, early);
    let event = device.record_event(S0).unwrap();
    device.touch(S0, late);
    assert_eq!(device.races_with(S0, early), None);
    assert_eq!(device.races_with(S2, early), Some(S0));

    device.stream_wait_event(S1, event).unwrap();
    let relayed = device.record_event(S1).unwrap();
    device.stream_wait_event(S2, relayed).unwrap();
    assert_eq!(device.races_with(S2, early), None);
    assert_eq!(device.races_with(S2, late), Some(S0));
    device.wait_stream(S2).unwrap();
    assert_eq!(device.event_finished(event), Ok(true));
}

#[test]
fn later_work_on_the_middle_of_a_range_leaves_its_ends_as_they_were() {
    let mut device = device(|_| {});
    let span = |start, end| Span::between(Address(start), Address(end));
    device.touch(S0, span(100, 400));
    let event = device.record_event(S0).unwrap();
    device.touch(S0, span(200, 300));
    let races = |device: &mut SimDevice| {
        [0, 100, 200, 300, 400].map(|at| device.races_with(S1, span(at, at + 100)).is_some())
    };
    assert_eq!(races(&mut device), [false, true, true, true, false]);
    device.wait_event(event).unwrap();
    assert_eq!(races(&mut device), [false, false, true, false, false]);
}

#[test]
fn unmapping_under_unfinished_work_is_misuse() {
    let mut device = device(|_| {});
    let pages = Span::new(device.reserve(PAGE).unwrap(), PAGE);
    device.map(pages, PAGE).unwrap();
    device.touch(S1, Span::new(pages.address, Bytes(1)));
    device.unmap(pages).unwrap();
    assert_eq!(device.seen().misuse, Some(Misuse::EarlyUnmap(pages, S1)));
}

#[test]
fn a_page_that_is_mapped_twice_has_an_alias() {
    let mut device = device(|_| {});
    let (base, handle) = (device.reserve(PAGE * 2).unwrap(), device.create(PAGE).unwrap());
    device.map_handle(Span::new(base, PAGE), handle).unwrap();
    device.map_handle(Span::new(base + PAGE, PAGE), handle).unwrap();
    let bytes = Span::new(base + Bytes(512), Bytes(100));
    assert_eq!(device.aliases(bytes), [Span::new(bytes.address + PAGE, bytes.size)]);
    assert_eq!(device.held(), PAGE);
}

#[test]
fn the_ledger_charges_contexts_peers_and_the_mps_server() {
    for (mps, processes, free) in
        [(false, vec![(None, 130), (Some(7), 300)], 670), (true, vec![(Some(1), 330)], 770)]
    {
        let mut device = device(|spec| {
            (spec.capacity, spec.context, spec.reserve) =
                (Bytes::mib(1000), Bytes::mib(100), Bytes::mib(50));
            spec.mps = mps;
        });
        device.malloc(Bytes::mib(20)).unwrap();
        let ledger = device.ledger_mut();
        ledger.set(Holder::Library, Bytes::mib(10)).unwrap();
        ledger.set(Holder::Process(7), Bytes::mib(200)).unwrap();
        ledger.set(Holder::Peer { owner: 1, mapper: 0 }, Bytes::mib(900)).unwrap();
        assert_eq!(ledger.set(Holder::Process(8), Bytes(u64::MAX)), Err(DriverError::OutOfMemory));

        let card = ledger.card(0);
        assert_eq!(
            card.processes.iter().map(|p| (p.pid, p.used.0 / MIB)).collect::<Vec<_>>(),
            processes
        );
        assert_eq!((card.total, card.free), (Bytes::mib(1150), Bytes::mib(free)));
        assert_eq!((ledger.free(), ledger.card(1).free), (card.free, Bytes::mib(100)));
    }
}

#[test]
fn an_event_that_was_never_recorded_is_a_misuse() {
    let mut device = device(|_| {});
    let event = device.record_event(S1).unwrap();
    assert_eq!(device.wait_event(event), Ok(()));
    let made_up = allocheck_model::Event(event.0 + 1);
    assert_eq!(device.wait_event(made_up), Err(DriverError::InvalidValue));
    assert!(matches!(device.seen().misuse, Some(Misuse::Illegal(_))));
}
