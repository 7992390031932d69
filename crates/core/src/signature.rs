//! What the ranks of a call must agree on, packed small enough to travel with the first flag.

use serde::{Deserialize, Serialize};

use crate::{ALL_REDUCE_RMSNORM, Call, Collective, DataType, Error, Norm, ReduceOp, error};

/// A call without its buffers. Two ranks' calls agree exactly when their signatures are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Signature {
    /// From the low end: 8 bits of collective, 4 of type, 4 of operator and 24 of root, then some flags. Below 2^56.
    pub shape: u64,
    /// Elements for a reduction, and bytes for a call that only moves data. Below 2^56.
    pub count: u64,
}

/// In the operator's place.
const PRE_MULTIPLIED_SUM: u64 = ReduceOp::ALL.len() as u64;
const _: () = assert!(DataType::ALL.len() <= 32 && PRE_MULTIPLIED_SUM < 16, "they have 5 bits and 4");
const HAS_BIAS: u64 = 1 << 40;
const ON_WINDOWS: u64 = 1 << 41;
const ZERO_CTAS: u64 = 1 << 42;
/// From a type's low bits up to its fifth, which is among the flags.
const FIFTH_BIT: u32 = 35;

/// `dtype`, with its low bits at `shift`.
const fn type_bits(dtype: DataType, shift: u32) -> u64 {
    (dtype as u64 & 0xf | dtype as u64 >> 4 << FIFTH_BIT) << shift
}

/// In the collective's place. The operator's then has the output's type, and the root's and the bits from
/// [`EPSILON_HIGH`] have epsilon. The count has the tokens above the hidden size.
const NORMED: u64 = 0xfe;
const EPSILON_HIGH: u32 = 48;

/// In the collective's place. The count is then the purpose's place in [`PURPOSES`].
const MEETING: u64 = 0xff;
const PURPOSES: [&str; 8] = ["a meeting", "set-up", "split", "suspend", "resume", "register_window", "shrink", "grow"];

impl Signature {
    /// That of the exchanges in which ranks change their communicator, for `purpose`.
    pub fn meeting(purpose: &str) -> Self {
        Self { shape: MEETING, count: PURPOSES.iter().position(|known| *known == purpose).unwrap_or(0) as u64 }
    }

    /// Whether it is one of those. They take no call number.
    #[inline]
    pub fn is_meeting(self) -> bool {
        self.shape == MEETING
    }

    /// The signature of a validated call.
    #[inline(always)]
    pub fn of(call: &Call) -> Self {
        if let Some(norm) = &call.norm {
            return Self::normed(call, norm);
        }
        let mut shape = call.collective as u64;
        let mut count = if call.collective == Collective::Barrier { 0 } else { call.bytes() };
        if call.collective.reduces() {
            let op = if call.scale.is_some() { PRE_MULTIPLIED_SUM } else { call.op as u64 };
            shape |= type_bits(call.dtype, 8) | op << 12 | if call.bias.is_null() { 0 } else { HAS_BIAS };
            count = call.count;
        }
        if call.collective.has_root() {
            shape |= (call.root as u64) << 16;
        }
        Self { shape, count: count as u64 }
    }

    #[inline(never)]
    fn normed(call: &Call, norm: &Norm) -> Self {
        let epsilon = u64::from(norm.epsilon.abs().to_bits());
        let types = type_bits(call.dtype, 8) | type_bits(norm.output_type, 12);
        let residual = if call.bias.is_null() { 0 } else { HAS_BIAS };
        Self {
            shape: NORMED | types | (epsilon & 0xff_ffff) << 16 | residual | epsilon >> 24 << EPSILON_HIGH,
            count: ((call.count / norm.hidden) as u64) << Norm::HIDDEN_BITS | norm.hidden as u64,
        }
    }

    /// For a back end on which the ranks must also agree on these, because it cannot ask them before it starts.
    #[must_use]
    pub fn with_route(self, on_windows: bool, zero_ctas: bool) -> Self {
        Self { shape: self.shape | (u64::from(on_windows) * ON_WINDOWS) | (u64::from(zero_ctas) * ZERO_CTAS), ..self }
    }

    /// "all_reduce #41", for call `number`.
    pub fn label(self, number: u64) -> String {
        if self.is_meeting() { self.collective_name().into() } else { format!("{} #{number}", self.collective_name()) }
    }

    /// The error for call `number`, on which two ranks disagree. It reads the same on both.
    #[cold]
    pub fn mismatch(number: u64, one: (usize, Self), other: (usize, Self)) -> Error {
        let ((rank_a, a), (rank_b, b)) = if one.0 < other.0 { (one, other) } else { (other, one) };
        let label = a.label(number);
        if a.collective_name() != b.collective_name() {
            let name_b = if a.is_meeting() { b.label(number) } else { b.collective_name().into() };
            return error!(Mismatch, "ranks disagree: rank {rank_a} called {label}, but rank {rank_b} called {name_b}");
        }
        let (of_a, of_b): (Vec<_>, Vec<_>) = a.fields().into_iter().zip(b.fields()).filter(|(a, b)| a != b).unzip();
        let (of_a, of_b) = (of_a.join(" and "), of_b.join(" and "));
        error!(Mismatch, "ranks disagree: rank {rank_a} called {label} with {of_a}, but rank {rank_b} with {of_b}")
    }

    fn collective(self) -> Option<Collective> {
        Collective::ALL.get((self.shape & 0xff) as usize).copied()
    }

    fn collective_name(self) -> &'static str {
        if self.shape & 0xff == NORMED {
            return ALL_REDUCE_RMSNORM;
        }
        let purpose = PURPOSES.get(self.count as usize).filter(|_| self.is_meeting());
        let other = purpose.copied().unwrap_or("an unknown collective");
        self.collective().map_or(other, Collective::name)
    }

    fn fields(self) -> Vec<String> {
        let Self { shape, count } = self;
        let code = |shift: u32| shape >> shift & 0xf | (shape >> (shift + FIFTH_BIT) & 1) << 4;
        let dtype = |shift: u32| DataType::ALL.get(code(shift) as usize).map_or("unknown", |it| it.name());
        let flag = |bit: u64, yes: &str, no: &str| if shape & bit != 0 { yes } else { no }.to_owned();
        let root = shape >> 16 & 0xff_ffff;
        let mut fields = if shape & 0xff == NORMED {
            vec![
                format!("{} tokens", count >> Norm::HIDDEN_BITS),
                format!("hidden size {}", count % (1 << Norm::HIDDEN_BITS)),
                format!("type {}", dtype(8)),
                format!("output type {}", dtype(12)),
                format!("epsilon {:e}", f32::from_bits((shape >> EPSILON_HIGH << 24 | root) as u32)),
                flag(HAS_BIAS, "a residual", "no residual"),
            ]
        } else {
            let unit = if self.collective().is_some_and(Collective::reduces) { "" } else { " bytes" };
            let op = match shape >> 12 & 0xf {
                PRE_MULTIPLIED_SUM => "pre-multiplied sum",
                code => ReduceOp::ALL.get(code as usize).map_or("unknown", |op| op.name()),
            };
            vec![
                format!("count {count}{unit}"),
                format!("type {}", dtype(8)),
                format!("operator {op}"),
                format!("root {root}"),
                flag(HAS_BIAS, "a bias", "no bias"),
            ]
        };
        fields.push(flag(ON_WINDOWS, "memory in a symmetric window", "other memory"));
        fields.push(flag(ZERO_CTAS, "the zero CTA policy", "the default CTA policy"));
        fields
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    fn call(collective: Collective, count: usize, dtype: DataType) -> Call {
        Call::new(collective, ptr::null(), ptr::null_mut(), count, dtype)
    }

    #[test]
    fn unused_fields_do_not_matter() {
        let words = call(Collective::AllGather, 2, DataType::F32).with_op(ReduceOp::Max).with_root(3);
        assert_eq!(Signature::of(&words), Signature::of(&call(Collective::AllGather, 8, DataType::U8)));
    }

    #[test]
    fn every_type_has_a_signature_and_a_name_of_its_own() {
        let of = |dtype| Signature::of(&call(Collective::AllReduce, 8, dtype));
        for &dtype in &DataType::ALL[1..] {
            let error = Signature::mismatch(1, (0, of(DataType::I8)), (1, of(dtype)));
            assert!(error.message().ends_with(&format!("with type i8, but rank 1 with type {dtype}")), "{error}");
        }
    }

    #[test]
    fn a_mismatch_names_the_fields_that_differ() {
        let ours = Signature::of(&call(Collective::AllReduce, 1024, DataType::F32));
        let theirs = Signature::of(&call(Collective::AllReduce, 2048, DataType::Bf16));
        assert_eq!(
            Signature::mismatch(41, (3, ours), (0, theirs)).message(),
            "ranks disagree: rank 0 called all_reduce #41 with count 2048 and type bf16, \
             but rank 3 with count 1024 and type f32"
        );
    }
}
