//! What all ranks of an exchange agree on.

use std::ops::Range;

use oxccl_core::{DataType, Result, ensure, error};

/// Counts of rows and experts are `i32`s, and kernels add two of them.
const MOST: usize = 1 << 30;

/// The sizes of an [`Exchange`](super::Exchange). Every rank must give the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExchangeConfig {
    /// The type of the tokens and the results: `F16` or `Bf16`.
    pub dtype: DataType,
    /// The elements of a token: a multiple of 8, or of 16 if tokens are to travel as fp8.
    pub hidden: usize,
    /// The experts of all ranks.
    pub experts: usize,
    /// The slots of a token, each of which names an expert.
    pub topk: usize,
    /// The most tokens that a rank dispatches at once.
    pub max_tokens: usize,
    /// The most rows that may arrive at one rank, if that is less than all slots of all ranks.
    pub max_rows: Option<usize>,
}

impl ExchangeConfig {
    /// One with room for any routing.
    pub fn new(dtype: DataType, hidden: usize, experts: usize, topk: usize, max_tokens: usize) -> Self {
        Self { dtype, hidden, experts, topk, max_tokens, max_rows: None }
    }

    /// Saves memory, and makes it an error if more than `rows` arrive at one rank.
    #[must_use]
    pub fn max_rows(self, rows: usize) -> Self {
        Self { max_rows: Some(rows), ..self }
    }

    /// The experts that `rank` of `size` holds.
    pub(super) fn experts_of(&self, rank: usize, size: usize) -> Range<usize> {
        rank * self.experts / size..(rank + 1) * self.experts / size
    }

    pub(super) fn rows(&self, size: usize) -> usize {
        let all = size.saturating_mul(self.max_tokens).saturating_mul(self.topk);
        self.max_rows.map_or(all, |rows| rows.min(all))
    }

    pub(super) fn validate(&self, size: usize) -> Result<()> {
        let Self { dtype, hidden, experts, topk, max_tokens, .. } = *self;
        let is_known = matches!(dtype, DataType::F16 | DataType::Bf16);
        ensure!(is_known, InvalidArgument, "an exchange takes f16 or bf16, not {dtype}");
        for (name, value, most) in [
            ("hidden", hidden, 1 << 20),
            ("experts", experts, 1 << 16),
            ("topk", topk, super::layout::MAX_TOPK),
            ("max_tokens", max_tokens, MOST),
            ("max_rows", self.max_rows.unwrap_or(1), usize::MAX),
        ] {
            ensure!(value > 0, InvalidArgument, "an exchange's {name} is 0");
            ensure!(value <= most, InvalidArgument, "an exchange's {name} is {value}, and may be {most} at most");
        }
        ensure!(hidden % 8 == 0, InvalidArgument, "an exchange's hidden is {hidden}, which is no multiple of 8");
        ensure!(
            size * max_tokens * topk <= MOST,
            InvalidArgument,
            "{size} ranks with max_tokens {max_tokens} and topk {topk} have more than {MOST} slots"
        );
        Ok(())
    }

    /// For ranks to compare.
    pub(super) fn terms(&self, size: usize) -> Vec<(String, String)> {
        let Self { hidden, experts, topk, max_tokens, .. } = *self;
        let sizes = [("hidden", hidden), ("experts", experts), ("topk", topk), ("max_tokens", max_tokens)];
        let sizes = sizes.into_iter().chain([("max_rows", self.rows(size))]);
        let sizes = sizes.map(|(name, value)| (name.to_owned(), value.to_string()));
        [("type".to_owned(), self.dtype.to_string())].into_iter().chain(sizes).collect()
    }
}

/// Refuses ranks whose [terms](ExchangeConfig::terms) differ.
pub fn compare<'a>(mut all: impl Iterator<Item = &'a Vec<(String, String)>>) -> Result<()> {
    let first = all.next().expect("there is a rank");
    for (rank, terms) in (1..).zip(all) {
        if let Some(((name, ours), (_, theirs))) = first.iter().zip(terms).find(|(ours, theirs)| ours != theirs) {
            return Err(error!(
                InvalidUsage,
                "ranks disagree: rank 0 made an exchange with {name} {ours}, but rank {rank} with {theirs}"
            ));
        }
    }
    Ok(())
}
