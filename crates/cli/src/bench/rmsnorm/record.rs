//! What `oxccl bench rmsnorm` found, as a table and as the JSON format, which `docs/cli.md` describes.

use anyhow::Result;
use oxccl::Communicator;
use serde::Serialize;

use super::tokens::Tokens;
use crate::bench::record::Setting;
use crate::bench::words::type_name;
use crate::bench::{Args, table};

#[derive(Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    setting: Setting,
    results: Vec<Row>,
    wrong: Option<u64>,
    /// The geometric mean.
    mean_speedup: f64,
}

#[derive(Debug, Serialize)]
pub struct Row {
    hidden: usize,
    tokens: usize,
    #[serde(rename = "type")]
    dtype: &'static str,
    fused_us: f64,
    unfused_us: f64,
    norm_us: f64,
    speedup: f64,
    fused_error: f64,
    unfused_error: f64,
    /// `None` if nothing was checked.
    wrong: Option<u64>,
}

impl Row {
    pub fn new(data: &Tokens, tokens: usize, seconds: [f64; 3], wrong: Option<u64>) -> Self {
        let ([fused_us, unfused_us, norm_us], [fused_error, unfused_error]) = (seconds.map(|it| it * 1e6), data.errors);
        let (hidden, dtype, speedup) = (data.hidden(), type_name(data.dtype), unfused_us / fused_us);
        Self { hidden, tokens, dtype, fused_us, unfused_us, norm_us, speedup, fused_error, unfused_error, wrong }
    }
}

impl Record {
    pub fn new(args: &Args, comm: &Communicator) -> Result<Self> {
        Ok(Self { setting: Setting::new(args, comm)?, results: Vec::new(), wrong: None, mean_speedup: 0.0 })
    }

    pub fn head(&self) -> String {
        let names = ["hidden", "tokens", "type", "fused", "unfused", "norm", "speedup", "fused", "unfused", "#wrong"];
        let units = ["", "", "", "(us)", "(us)", "(us)", "", "error", "error", ""];
        table::title(&self.setting) + &table::even_line('#', names) + &table::even_line('#', units)
    }

    /// Returns its line.
    pub fn add(&mut self, row: Row) -> String {
        let Row { hidden, tokens, dtype, wrong, .. } = row;
        let [fused, unfused, norm, speedup] =
            [row.fused_us, row.unfused_us, row.norm_us, row.speedup].map(|it| format!("{it:.2}"));
        let [error, other_error] = [row.fused_error, row.unfused_error].map(|it| format!("{it:.2e}"));
        let (hidden, tokens, wrong) =
            (hidden.to_string(), tokens.to_string(), wrong.map_or("N/A".into(), |wrong| wrong.to_string()));
        self.results.push(row);
        self.wrong = self.results.iter().map(|row| row.wrong).sum();
        let logarithms = self.results.iter().map(|row| row.speedup.ln());
        self.mean_speedup = (logarithms.sum::<f64>() / self.results.len() as f64).exp();
        table::even_line(' ', [hidden, tokens, dtype.into(), fused, unfused, norm, speedup, error, other_error, wrong])
    }

    pub fn foot(&self) -> String {
        let (mean, least) = (self.mean_speedup, self.results.iter().map(|row| row.speedup).fold(f64::MAX, f64::min));
        table::verdict(self.wrong)
            + &format!("# Speedup              : {mean:.2} by geometric mean, {least:.2} at least\n#\n")
    }
}
