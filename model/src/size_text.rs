//! Sizes as people write them: `512`, `2.4 MiB`, `3MiB+1`, `2^64-1`.
//!
//! Every unit is binary, `MB` and `M` too, as in PyTorch's own settings.

use std::fmt;
use std::str::FromStr;

use crate::{Bytes, KIB, MIB};

const UNITS: [&str; 7] = ["", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Why a text is not a size.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    /// It has no size's form.
    #[error("`{0}` is not a size; write one like 512, 2.5MiB or 3MiB+1")]
    Malformed(String),
    /// It is 2^64 or more.
    #[error("the size `{0}` overflows 64 bits")]
    Overflow(String),
    /// It is below zero.
    #[error("the size `{0}` is negative")]
    Negative(String),
}

impl FromStr for Bytes {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Bytes, SizeError> {
        if let Ok(plain) = text.parse() {
            return Ok(Bytes(plain));
        }
        let mut total: i128 = 0;
        let mut sign = 1;
        for (index, piece) in text.split_inclusive(['+', '-']).enumerate() {
            let term = piece.trim_end_matches(['+', '-']).trim();
            if index > 0 || !term.is_empty() {
                let value = parse_term(term).map_err(|error| error(text.to_owned()))?;
                total = total.saturating_add(sign * value);
            }
            sign = if piece.ends_with('-') { -1 } else { 1 };
        }
        match u64::try_from(total) {
            _ if text.trim().is_empty() || text.ends_with(['+', '-']) => {
                Err(SizeError::Malformed(text.to_owned()))
            }
            Ok(bytes) => Ok(Bytes(bytes)),
            Err(_) if total < 0 => Err(SizeError::Negative(text.to_owned())),
            Err(_) => Err(SizeError::Overflow(text.to_owned())),
        }
    }
}

type ErrorKind = fn(String) -> SizeError;

/// One number with its unit. A fraction of a byte counts as a byte.
fn parse_term(term: &str) -> Result<i128, ErrorKind> {
    let term = term.to_ascii_lowercase().replace('_', "");
    if let Some(hex) = term.strip_prefix("0x") {
        return integer(hex, 16);
    }
    if let Some(exponent) = term.strip_prefix("2^") {
        let exponent = integer(exponent, 10)?;
        return if exponent <= 64 { Ok(1 << exponent) } else { Err(SizeError::Overflow) };
    }
    let (number, unit) = term.split_at(term.find(char::is_alphabetic).unwrap_or(term.len()));
    let scale: i128 = match unit {
        "" | "b" | "byte" | "bytes" => 1,
        _ => {
            let prefix = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
            let rank = ["k", "m", "g", "t", "p", "e"].iter().position(|known| *known == prefix);
            1 << (10 * (1 + rank.ok_or(SizeError::Malformed as ErrorKind)?))
        }
    };
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let divisor = 10u128.checked_pow(fraction.len() as u32);
    let scaled = integer(&format!("{whole}{fraction}"), 10)?.checked_mul(scale);
    match scaled.zip(divisor) {
        // `1.500` with no unit is a thousands separator, not half a byte.
        _ if scale == 1 && !fraction.is_empty() => Err(SizeError::Malformed),
        Some((scaled, divisor)) => Ok((scaled as u128).div_ceil(divisor) as i128),
        None => Err(SizeError::Overflow),
    }
}

fn integer(digits: &str, radix: u32) -> Result<i128, ErrorKind> {
    i128::from_str_radix(digits, radix).map_err(|error| match error.kind() {
        std::num::IntErrorKind::PosOverflow => SizeError::Overflow as ErrorKind,
        _ => SizeError::Malformed,
    })
}

/// `bytes` in the largest unit that divides it.
fn in_whole_units(bytes: u128) -> String {
    let rank = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(6) };
    format!("{}{}", bytes >> (10 * rank), UNITS[rank])
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (bytes, mib) = (u128::from(self.0), u128::from(MIB));
        // Up here, a count of MiB has too many digits to show how near the size is to a wrap.
        let power = (bytes + bytes / 2).max(1).ilog2();
        let offset = bytes as i128 - (1 << power);
        if power >= 60 && offset != 0 && offset.abs() < 1 << 32 {
            return f.pad(&format!("2^{power}{offset:+}"));
        }
        let nearest_mib = (bytes + mib / 2) / mib * mib;
        let distance = bytes.abs_diff(nearest_mib);
        if nearest_mib == 0 || distance == 0 || distance > u128::from(KIB) {
            return f.pad(&in_whole_units(bytes));
        }
        let sign = if bytes > nearest_mib { '+' } else { '-' };
        f.pad(&format!("{}{sign}{distance}", in_whole_units(nearest_mib)))
    }
}

impl Bytes {
    /// Rounded for reading, exactly as PyTorch's messages have it (R41): `1.50 GiB`.
    pub fn approximate(self) -> String {
        match (1..=3).rfind(|rank| self.0 > 1 << (10 * rank)) {
            None => format!("{} bytes", self.0),
            Some(rank) => {
                format!("{:.2} {}", self.0 as f64 / (1u64 << (10 * rank)) as f64, UNITS[rank])
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GIB;

    #[test]
    fn sizes_parse_as_people_write_them() {
        for (text, bytes) in [
            ("0", 0),
            ("300_000 B", 300_000),
            ("3MiB+1", 3 * MIB + 1),
            ("3 mib + 1 b", 3 * MIB + 1),
            ("10M-512", 10 * MIB - 512),
            ("1.5MB", 3 * MIB / 2),
            ("2.4MiB", 2_516_583),
            ("0x200", 512),
            ("2^64 - 1", u64::MAX),
            ("16EiB-1", u64::MAX),
        ] {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
    }

    #[test]
    fn a_bad_size_says_why() {
        let long = "9".repeat(60);
        for text in ["2^64", "16EiB", "18446744073709551616", "2^200", long.as_str()] {
            assert_eq!(text.parse::<Bytes>(), Err(SizeError::Overflow(text.into())));
        }
        for text in ["", "MiB", "3 apples", "1 2", "1+", "1+-2", "1,5MiB", "1.500", "1.2.3K"] {
            assert_eq!(text.parse::<Bytes>(), Err(SizeError::Malformed(text.into())));
        }
        for text in ["-1", "1KiB-1025"] {
            assert_eq!(text.parse::<Bytes>(), Err(SizeError::Negative(text.into())));
        }
    }

    #[test]
    fn sizes_print_exactly_and_parse_back() {
        for text in ["0", "1000", "4KiB", "1MiB-1", "3MiB+1", "10MiB-512", "1536KiB", "8EiB"]
            .into_iter()
            .chain(["2^64-1", "2^64-1048575", "2^60+512", "2^63-2097152"])
        {
            assert_eq!(text.parse::<Bytes>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn approximate_sizes_have_inclusive_bounds_and_ties_to_even() {
        for (bytes, text) in [
            (1024, "1024 bytes"),
            (1152, "1.12 KiB"),
            (1408, "1.38 KiB"),
            (MIB, "1024.00 KiB"),
            (GIB, "1024.00 MiB"),
            (GIB + 1, "1.00 GiB"),
            (2048 * GIB, "2048.00 GiB"),
        ] {
            assert_eq!(Bytes(bytes).approximate(), text);
        }
    }
}
