//! Several small draws from one word. The word 0 makes the first, simplest choice every time.

/// A word read as a fraction, whose digits are drawn off the top.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dice(u64);

impl Dice {
    pub fn new(word: u64) -> Dice {
        Dice(word)
    }

    /// A number below `bound`, or 0 if that is 0.
    #[inline]
    pub fn below(&mut self, bound: u64) -> u64 {
        let product = u128::from(self.0) * u128::from(bound.max(1));
        let drawn = (product >> 64) as u64;
        // The spent digits come back in at the bottom, so that a long run of draws never dries up.
        self.0 = product as u64 ^ drawn.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24;
        drawn
    }

    #[inline]
    pub fn index(&mut self, length: usize) -> usize {
        self.below(length as u64) as usize
    }

    #[inline]
    pub fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == count - 1
    }

    #[inline]
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.index(choices.len())]
    }

    /// A number from `low` to `high`, both at least 1, with every doubling as likely.
    #[inline]
    pub fn log_uniform(&mut self, low: u64, high: u64) -> u64 {
        let (least, most) = (low.ilog2(), high.max(low).ilog2());
        let floor = 1 << (u64::from(least) + self.below(u64::from(most - least + 1)));
        (floor + self.below(floor)).clamp(low, high.max(low))
    }
}

/// Choices with weights, as a table with one entry for each unit of weight.
#[derive(Debug)]
pub(super) struct Weighted<T>(Vec<T>);

impl<T: Copy> Weighted<T> {
    pub fn new(choices: impl IntoIterator<Item = (T, u64)>) -> Weighted<T> {
        let mut table = Vec::with_capacity(128);
        for (choice, weight) in choices {
            table.extend(std::iter::repeat_n(choice, weight as usize));
        }
        Weighted(table)
    }

    #[inline]
    pub fn draw(&self, dice: &mut Dice) -> T {
        dice.pick(&self.0)
    }
}
