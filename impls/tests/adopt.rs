//! A malformed segment is an error, since the arena follows its links unchecked.

use allocheck_impls::{Basic, Fast};
use allocheck_model::BlockState::{self, Free, Live, Pending, Unmapped};
use allocheck_model::{Address, Block, Bytes, Home, MIB, Segment, Setup, Span};

const BASE: u64 = 64 * MIB;

fn segment(blocks: &[(u64, u64, BlockState)]) -> Segment {
    let span = |address, size| Span::new(Address(address), Bytes(size));
    let blocks = blocks.iter().map(|&(at, size, state)| Block { span: span(at, size), state });
    let (home, blocks) = (Home::default(), blocks.collect());
    Segment { span: span(BASE, 2 * MIB), home, expandable: false, blocks }
}

#[test]
fn only_a_well_formed_segment_is_adopted() {
    let whole = (BASE, 2 * MIB, Live);
    for (blocks, requests, why) in [
        (&[whole, (0, 512, Live)][..], 2, "do not follow each other"),
        (&[whole, (BASE + 2 * MIB, 0, Live)], 2, "do not follow each other"),
        (&[(BASE, 4, Live), (BASE + 4, 2 * MIB - 4, Free)], 1, "multiples of 256"),
        (&[(BASE, 4 * MIB, Live)], 1, "do not fill it"),
        (&[], 0, "do not fill it"),
        (&[(BASE, 2 * MIB, Pending)], 0, "pending"),
        (&[(BASE, 2 * MIB, Unmapped)], 0, "not expandable"),
        (&[whole], 0, "one request for each"),
    ] {
        let mut fast = Fast::<Basic>::new(&Setup::default());
        let error = fast.try_adopt(&segment(blocks), &vec![Bytes(1); requests]).unwrap_err();
        assert!(error.to_string().contains(why), "{blocks:?}: {error}");
    }
    let mut fast = Fast::<Basic>::new(&Setup::default());
    assert_eq!(fast.try_adopt(&segment(&[whole]), &[Bytes(1)]).unwrap()[0].address.0, BASE);
    let again = fast.try_adopt(&segment(&[whole]), &[Bytes(1)]).unwrap_err();
    assert!(again.to_string().contains("overlaps another"));
}
