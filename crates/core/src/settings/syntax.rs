//! The kinds of value that a setting can have: how each is read, and shown.

use std::ops::RangeInclusive;
use std::time::Duration;

/// A value as NCCL's parameter calls give it to C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// A string: the value as it is shown.
    Text,
    /// An `enum`.
    Enum(i32),
    /// An `int32_t`.
    I32(i32),
    /// A `uint32_t`.
    U32(u32),
    /// A `uint64_t`.
    U64(u64),
}

pub trait Syntax {
    type Value: Clone;

    /// Spaces belong to the value, and an empty one is not the default.
    const VERBATIM: bool = false;

    fn parse(&self, text: &str) -> Option<Self::Value>;

    /// Follows "expected".
    fn expected(&self) -> String;

    /// What is wrong with `text`, if more can be said than what was expected.
    fn fault(&self, _text: &str) -> Option<String> {
        None
    }

    fn show(&self, value: &Self::Value) -> String;

    fn binary(&self, _value: Option<&Self::Value>) -> Binary {
        Binary::Text
    }
}

/// A name or a path.
pub struct Text;

impl Syntax for Text {
    type Value = String;

    fn parse(&self, text: &str) -> Option<String> {
        Some(text.to_owned())
    }

    fn expected(&self) -> String {
        "text".into()
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }
}

/// One word of a list. A value's first word is the one shown.
pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Choice<T> {
    fn words(&self) -> String {
        self.0.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", ")
    }
}

impl<T: Copy + PartialEq> Syntax for Choice<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        self.0.iter().find(|choice| choice.0.eq_ignore_ascii_case(text)).map(|choice| choice.1)
    }

    fn expected(&self) -> String {
        format!("one of {}", self.words())
    }

    fn show(&self, value: &T) -> String {
        self.0.iter().find(|choice| choice.1 == *value).map_or("", |choice| choice.0).into()
    }
}

/// Words joined by commas, each of which stands for bits. After a `^` they are the ones to leave out.
pub struct Bits {
    pub words: Choice<u64>,
    pub binary: fn(u64) -> Binary,
}

impl Syntax for Bits {
    type Value = u64;

    fn parse(&self, text: &str) -> Option<u64> {
        let (list, inverted) = text.strip_prefix('^').map_or((text, false), |list| (list, true));
        let mut words = list.split(',').map(str::trim).filter(|word| !word.is_empty());
        let bits = words.try_fold(0, |bits, word| Some(bits | self.words.parse(word)?))?;
        Some(if inverted { self.words.parse("ALL")? & !bits } else { bits })
    }

    fn expected(&self) -> String {
        format!("some of {}, joined by commas", self.words.words())
    }

    fn show(&self, bits: &u64) -> String {
        let is_in = |word: &&(&str, u64)| word.1.is_power_of_two() && word.1 & bits != 0;
        match self.words.show(bits) {
            word if !word.is_empty() => word,
            _ => self.words.0.iter().filter(is_in).map(|word| word.0).collect::<Vec<_>>().join(","),
        }
    }

    fn binary(&self, bits: Option<&u64>) -> Binary {
        (self.binary)(bits.copied().unwrap_or(0))
    }
}

/// On or off.
pub struct Flag;

impl Syntax for Flag {
    type Value = bool;

    fn parse(&self, text: &str) -> Option<bool> {
        match (c_integer(text), text.to_ascii_lowercase().as_str()) {
            (Some(0), _) | (_, "f" | "false" | "no" | "off") => Some(false),
            (Some(1), _) | (_, "t" | "true" | "yes" | "on") => Some(true),
            _ => None,
        }
    }

    fn expected(&self) -> String {
        "0 or 1".into()
    }

    fn show(&self, value: &bool) -> String {
        u8::from(*value).to_string()
    }

    fn binary(&self, value: Option<&bool>) -> Binary {
        value.map_or(UNSET, |&value| Binary::I32(value.into()))
    }
}

/// A positive `int`.
pub struct Count;

impl Syntax for Count {
    type Value = usize;

    fn parse(&self, text: &str) -> Option<usize> {
        c_integer(text).filter(|&count| count > 0).map(|count| count as usize)
    }

    fn expected(&self) -> String {
        "a positive whole number".into()
    }

    fn show(&self, value: &usize) -> String {
        value.to_string()
    }

    fn binary(&self, value: Option<&usize>) -> Binary {
        value.map_or(UNSET, |&value| Binary::I32(value as i32))
    }
}

pub struct Seconds;

impl Syntax for Seconds {
    type Value = Duration;

    fn parse(&self, text: &str) -> Option<Duration> {
        Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|duration| !duration.is_zero())
    }

    fn expected(&self) -> String {
        "a positive number of seconds".into()
    }

    fn show(&self, value: &Duration) -> String {
        value.as_secs_f64().to_string()
    }
}

/// NCCL's `NCCL_CTA_POLICY_*` bits, by name or number.
pub struct CtaPolicy;

impl CtaPolicy {
    pub const ZERO: i32 = 2;
    const NAMES: Choice<i32> = Choice(&[("DEFAULT", 0), ("EFFICIENCY", 1), ("ZERO", 2), ("EFFICIENCY|ZERO", 3)]);
}

impl Syntax for CtaPolicy {
    type Value = i32;

    fn parse(&self, text: &str) -> Option<i32> {
        let policy = |word| Self::NAMES.parse(word).or(c_integer(word).filter(|&bits| bits <= 3));
        text.split('|').try_fold(0, |bits, word| Some(bits | policy(word.trim())?))
    }

    fn expected(&self) -> String {
        "DEFAULT (0), EFFICIENCY (1) or ZERO (2), or several joined by |".into()
    }

    fn show(&self, bits: &i32) -> String {
        Self::NAMES.show(bits)
    }

    fn binary(&self, bits: Option<&i32>) -> Binary {
        bits.map_or(UNSET, |&bits| Binary::I32(bits))
    }
}

/// `NCCL_CONFIG_UNDEF_INT`.
const UNSET: Binary = Binary::I32(i32::MIN);

/// A decimal, `0x` hexadecimal or `0` octal `int` that is not negative.
pub(super) fn c_integer(text: &str) -> Option<i32> {
    let (digits, radix) = match text.strip_prefix('+').unwrap_or(text).as_bytes() {
        [b'0', b'x' | b'X', digits @ ..] => (digits, 16),
        digits @ [b'0', ..] => (digits, 8),
        digits => (digits, 10),
    };
    // `from_str_radix` would take another sign.
    let digits = str::from_utf8(digits).ok().filter(|digits| !digits.starts_with(['+', '-']))?;
    i32::from_str_radix(digits, radix).ok()
}

/// An `int` within limits.
pub struct Whole(pub RangeInclusive<i32>);

impl Syntax for Whole {
    type Value = i32;

    fn parse(&self, text: &str) -> Option<i32> {
        if text == "-1" { Some(-1) } else { c_integer(text) }.filter(|value| self.0.contains(value))
    }

    fn expected(&self) -> String {
        format!("a whole number from {} to {}", self.0.start(), self.0.end())
    }

    fn show(&self, value: &i32) -> String {
        value.to_string()
    }

    fn binary(&self, value: Option<&i32>) -> Binary {
        value.map_or(Binary::Text, |&value| Binary::I32(value))
    }
}

pub struct Fraction;

impl Syntax for Fraction {
    type Value = f64;

    fn parse(&self, text: &str) -> Option<f64> {
        text.parse().ok().filter(|value| (0.0..=1.0).contains(value))
    }

    fn expected(&self) -> String {
        "a number from 0 to 1".into()
    }

    fn show(&self, value: &f64) -> String {
        value.to_string()
    }
}
