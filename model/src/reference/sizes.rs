//! The arithmetic of the policies, as pure functions over any [`Word`].
//!
//! A request is at least 1 and below 2^60 (R4), so nothing here wraps.

use crate::MIB;
use crate::word::Word;

/// Every block's size is a multiple of this.
pub const MIN_BLOCK: u64 = 512;

/// The least multiple of `step`, a power of two, that is at least `size`.
pub fn up<W: Word>(size: W, step: W) -> W {
    let slack = step - W::from(1);
    (size + slack) & !slack
}

/// R7: whether a rounded request belongs in a small pool.
pub fn is_small<W: Word>(size: W) -> W::Bit {
    size.at_most(W::from(MIB))
}

/// A block's address and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent<W> {
    /// The first byte.
    pub address: W,
    /// The length.
    pub size: W,
}

/// R12: the low `size` bytes of a block, and the rest.
pub fn split<W: Word>(block: Extent<W>, size: W) -> (Extent<W>, Extent<W>) {
    let rest = Extent { address: block.address + size, size: block.size - size };
    (Extent { address: block.address, size }, rest)
}

/// R14: a block and its upper neighbour, as one.
pub fn join<W: Word>(low: Extent<W>, high: Extent<W>) -> Extent<W> {
    Extent { address: low.address, size: low.size + high.size }
}

/// The rules of the `documented` policy.
pub mod documented {
    use super::{MIB, MIN_BLOCK, Word, is_small, up};

    /// D1: steps of 512 bytes up to 1 MiB, then steps of 2 MiB.
    pub fn round<W: Word>(request: W) -> W {
        up(request, W::select(is_small(request), W::from(MIN_BLOCK), W::from(2 * MIB)))
    }

    /// D2: 2 MiB for a small request, and at least 20 MiB for a large one.
    pub fn segment<W: Word>(size: W) -> W {
        W::select(is_small(size), W::from(2 * MIB), size.larger(W::from(20 * MIB)))
    }

    /// D3: a block is split if the rest is a legal size for its pool.
    pub fn splits<W: Word>(block: W, size: W, small: W::Bit) -> W::Bit {
        W::select(small, W::from(MIN_BLOCK), W::from(2 * MIB)).at_most(block - size)
    }
}

/// The rules of PyTorch.
pub mod pytorch {
    use super::{MIB, MIN_BLOCK, Word, is_small, up};

    /// R5, R6. Each entry of `table` is 0 or a power of two.
    pub fn round<W: Word>(request: W, table: &[W; 16]) -> W {
        let divisions = (1..16).fold(table[0], |lower, slot| {
            W::select(request.below(W::from(MIB << slot)), lower, table[slot])
        });
        // `request > 512 * d`, in a form that holds for any `d`.
        let fine_enough = divisions.below(up(request, W::from(MIN_BLOCK)).shift_right(W::from(9)));
        let divided = W::from(1).below(divisions) & fine_enough;
        let step = W::from(1).shift_left(request.log2()).shift_right(divisions.log2());
        up(request, W::select(divided, step, W::from(MIN_BLOCK)))
    }

    /// R8: the segment that a rounded request opens. `large` is `L`.
    pub fn segment<W: Word>(size: W, large: W) -> W {
        let above_small =
            W::select(size.below(W::from(10 * MIB)), large, up(size, W::from(2 * MIB)));
        W::select(is_small(size), W::from(2 * MIB), above_small)
    }

    /// R11: whether a block that is big enough is too big. The settings are `M` and `N`.
    pub fn refuses<W: Word>(block: W, size: W, max_split: W, rounding: W) -> W::Bit {
        let oversize = max_split.at_most(size);
        !oversize & max_split.at_most(block) | oversize & rounding.at_most(block - size)
    }

    /// R12. Small blocks are split `finely`, and so are all while `expandable_segments` is on.
    pub fn splits<W: Word>(block: W, size: W, finely: W::Bit, max_split: W) -> W::Bit {
        let spare = block - size;
        finely & W::from(MIN_BLOCK).at_most(spare)
            | !finely & W::from(MIB).below(spare) & size.below(max_split)
    }
}
