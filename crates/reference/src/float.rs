//! Floating-point formats, converted by arithmetic on their definitions.

/// A sign bit, then an exponent, then a mantissa.
#[derive(Clone, Copy)]
pub struct Float {
    pub mantissa_bits: u32,
    exponent_bits: u32,
    /// The bits of the largest finite value.
    pub largest: u64,
    has_infinity: bool,
    /// Whether rounding gives the largest finite value in place of infinity.
    saturates: bool,
    /// Whether the bias is one more, and the bits of a negative zero are the only NaN.
    is_fnuz: bool,
}

impl Float {
    pub const F64: Self = Self::ieee(11, 52);
    pub const F32: Self = Self::ieee(8, 23);
    pub const F16: Self = Self::ieee(5, 10);
    pub const BF16: Self = Self::ieee(8, 7);
    pub const E5M2: Self = Self { saturates: true, ..Self::ieee(5, 2) };
    pub const E4M3: Self = Self { largest: 0x7e, has_infinity: false, saturates: true, ..Self::ieee(4, 3) };

    const fn ieee(exponent_bits: u32, mantissa_bits: u32) -> Self {
        let infinity = ((1 << exponent_bits) - 1) << mantissa_bits;
        Self {
            mantissa_bits,
            exponent_bits,
            largest: infinity - 1,
            has_infinity: true,
            saturates: false,
            is_fnuz: false,
        }
    }

    pub const fn fnuz(exponent_bits: u32, mantissa_bits: u32) -> Self {
        Self { mantissa_bits, exponent_bits, largest: 0x7f, has_infinity: false, saturates: true, is_fnuz: true }
    }

    pub fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    pub fn bias(self) -> i32 {
        (1 << (self.exponent_bits - 1)) - i32::from(!self.is_fnuz)
    }

    /// The exact value of `bits`, in a format narrower than `f64`.
    #[inline]
    pub fn value(self, bits: u64) -> f64 {
        let unsigned = bits & (self.sign_bit() - 1);
        if self.is_fnuz && bits == self.sign_bit() {
            return f64::NAN;
        }
        let magnitude = if unsigned <= self.largest {
            let field = (unsigned >> self.mantissa_bits) as i32;
            let mantissa = unsigned & ((1 << self.mantissa_bits) - 1);
            let leading_one = u64::from(field != 0) << self.mantissa_bits;
            (leading_one + mantissa) as f64 * power_of_two(field.max(1) - self.bias() - self.mantissa_bits as i32)
        } else if self.has_infinity && unsigned == self.largest + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits & self.sign_bit() == 0 { magnitude } else { -magnitude }
    }

    /// The bits nearest to `value`, ties to even, in a format narrower than `f64`.
    #[inline]
    pub fn round(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.sign_bit() - u64::from(!self.is_fnuz);
        }
        let sign = if value.is_sign_negative() { self.sign_bit() } else { 0 };
        // Everything from here up overflows alike.
        let magnitude = value.abs().min(power_of_two(self.bias() + 2));
        // Subnormals are spaced like the lowest normal numbers.
        let lowest = 1 - self.bias();
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(lowest);
        let steps = (magnitude / power_of_two(exponent - self.mantissa_bits as i32)).round_ties_even() as u64;
        // The leading one of `steps`, and any carry from rounding up, add to the exponent field.
        let unsigned = (((exponent - lowest) as u64) << self.mantissa_bits) + steps;
        if self.is_fnuz && unsigned == 0 {
            return 0;
        }
        sign | unsigned.min(if self.saturates { self.largest } else { self.largest + 1 })
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
