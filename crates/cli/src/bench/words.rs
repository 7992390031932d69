//! Values as people type them, in nccl-tests' spelling or ours.

use oxccl::DataType;

use super::operation::{Operation, Operator};

/// Far beyond any memory, and small enough that sums of a few sizes cannot overflow.
const MAX_BYTES: f64 = (1u64 << 56) as f64;

/// The value of a flag that also takes `all`.
#[derive(Clone, Copy, Debug)]
pub enum Choice<T> {
    One(T),
    All,
}

impl<T: Copy> Choice<T> {
    pub fn among(self, all: &[T]) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::All => all.to_vec(),
        }
    }
}

pub fn operation(text: &str) -> Result<Operation, String> {
    let letters = |name: &str| name.to_ascii_lowercase().replace(['_', '-'], "");
    let (wanted, all) = (letters(text), Operation::all());
    let found = all.iter().find(|it| letters(it.name()) == wanted.strip_suffix("perf").unwrap_or(&wanted));
    found.copied().ok_or_else(|| format!("expected one of {}", list(&all, Operation::name)))
}

pub fn op(text: &str) -> Result<Choice<Operator>, String> {
    choose(text, &Operator::all(), &[Operator::name])
}

pub fn dtype(text: &str) -> Result<Choice<DataType>, String> {
    choose(text, DataType::NCCL, &[type_name, DataType::name])
}

/// The name in nccl-tests, whose output scripts read.
pub fn type_name(dtype: DataType) -> &'static str {
    match dtype {
        DataType::I8 => "int8",
        DataType::U8 => "uint8",
        DataType::I32 => "int32",
        DataType::U32 => "uint32",
        DataType::I64 => "int64",
        DataType::U64 => "uint64",
        DataType::F16 => "half",
        DataType::F32 => "float",
        DataType::F64 => "double",
        DataType::Bf16 => "bfloat16",
        _ => dtype.name(),
    }
}

pub fn root(text: &str) -> Result<Choice<usize>, &'static str> {
    match text {
        "all" | "-1" => Ok(Choice::All),
        _ => text.parse().map(Choice::One).map_err(|_| "expected a rank, or all"),
    }
}

pub fn bytes(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let shift = match unit {
        "" | "B" => Some(0),
        "K" | "KB" | "KIB" => Some(10),
        "M" | "MB" | "MIB" => Some(20),
        "G" | "GB" | "GIB" => Some(30),
        "T" | "TB" | "TIB" => Some(40),
        _ => None,
    };
    match number.parse::<f64>().ok().zip(shift).map(|(number, shift)| number * (1u64 << shift) as f64) {
        Some(bytes @ 0.0..MAX_BYTES) => Ok(bytes as usize),
        Some(MAX_BYTES..) => Err("that is more than any memory holds"),
        _ => Err("expected a number of bytes, such as 4096, 64K or 1.5G"),
    }
}

fn choose<T: Copy>(text: &str, all: &[T], spellings: &[fn(T) -> &'static str]) -> Result<Choice<T>, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(Choice::All);
    }
    let found = all.iter().copied().find(|&it| spellings.iter().any(|name| name(it).eq_ignore_ascii_case(text)));
    found.map(Choice::One).ok_or_else(|| format!("expected one of {}, or all", list(all, spellings[0])))
}

fn list<T: Copy>(all: &[T], name: fn(T) -> &'static str) -> String {
    all.iter().copied().map(name).collect::<Vec<_>>().join(", ")
}
