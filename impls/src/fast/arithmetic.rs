//! The fast allocator's arithmetic, over any [`Word`] so that proofs can run it.
//!
//! It is written apart from the model's, and in other terms. A request is at least 1 and below 2^60.

use allocheck_model::MIB;
use allocheck_model::word::Word;

/// Every size is a multiple of this.
pub const QUANTUM: u64 = 512;

/// Each doubling of size is cut into 2^this classes.
const CLASS_BITS: u64 = 6;

/// More than the class of any 64-bit size.
pub const CLASSES: usize = 64 << CLASS_BITS;

/// `size`, which is not 0, rounded up to one more than a `mask` of low bits.
#[inline]
fn fill<W: Word>(size: W, mask: W) -> W {
    ((size - W::from(1)) | mask) + W::from(1)
}

/// PyTorch's default rounding.
#[inline]
pub fn to_quantum<W: Word>(request: W) -> W {
    fill(request, W::from(QUANTUM - 1))
}

/// The index of a request in the table of divisions.
#[inline]
pub fn division_slot<W: Word>(request: W) -> W {
    let slot = request.shift_right(W::from(20)).log2();
    W::select(slot.below(W::from(15)), slot, W::from(15))
}

/// Rounding that keeps `kept_bits` bits after the leading one, or the default if that is 0.
#[inline]
pub fn to_division<W: Word>(request: W, kept_bits: W) -> W {
    let below_leading = W::from(1).shift_left(request.log2()) - W::from(1);
    let mask =
        W::select(W::from(0).below(kept_bits), below_leading.shift_right(kept_bits), W::from(0));
    fill(request, mask | W::from(QUANTUM - 1))
}

/// The documented policy's rounding.
#[inline]
pub fn to_documented<W: Word>(request: W) -> W {
    fill(
        request,
        W::select(W::from(MIB).below(request), W::from(2 * MIB - 1), W::from(QUANTUM - 1)),
    )
}

/// The segment for a rounded request: a `shared` one if it is large but below `alone_from`.
#[inline]
pub fn segment_size<W: Word>(size: W, shared: W, alone_from: W) -> W {
    let shares = W::from(MIB).below(size) & size.below(alone_from);
    W::select(shares, shared, fill(size, W::from(2 * MIB - 1)))
}

/// The least size at which a cached block is too big for a rounded request.
#[inline]
pub fn too_big_from<W: Word>(size: W, max_split: W, non_split_rounding: W) -> W {
    let headroom = !size;
    let allowed = W::select(non_split_rounding.below(headroom), non_split_rounding, headroom);
    W::select(size.below(max_split), max_split, size + allowed)
}

/// The class that a free block is filed under. A larger size never has a lower class.
#[inline]
pub fn class<W: Word>(size: W) -> W {
    let quanta = size.shift_right(W::from(9));
    let dropped = (quanta | W::from(1 << CLASS_BITS)).log2() - W::from(CLASS_BITS);
    dropped.shift_left(W::from(CLASS_BITS)) + quanta.shift_right(dropped)
}
