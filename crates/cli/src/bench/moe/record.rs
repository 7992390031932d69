//! What `oxccl bench moe` found, as a table and as the JSON format, which `docs/cli.md` describes.

use anyhow::Result;
use oxccl::Communicator;
use serde::Serialize;

use super::Model;
use crate::bench::record::Setting;
use crate::bench::words::type_name;
use crate::bench::{Args, table};

#[derive(Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    setting: Setting,
    #[serde(rename = "type")]
    dtype: &'static str,
    hidden: usize,
    inter: usize,
    experts: usize,
    topk: usize,
    bandwidth_gbps: f64,
    results: Vec<Row>,
    wrong: Option<u64>,
    /// The geometric mean.
    mean_of_bound: f64,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub tokens: usize,
    pub experts_us: f64,
    pub bound_us: f64,
    pub of_bound: f64,
    pub exchange_us: f64,
    pub layer_us: f64,
    /// These are `None` if nothing was checked.
    pub error: Option<f64>,
    pub wrong: Option<u64>,
}

impl Record {
    pub fn new(args: &Args, comm: &Communicator, model: &Model, bandwidth: f64) -> Result<Self> {
        let Model { hidden, inter, experts, topk, .. } = *model;
        let (setting, dtype, bandwidth_gbps) = (Setting::new(args, comm)?, type_name(model.dtype), bandwidth / 1e9);
        let (results, wrong, mean_of_bound) = Default::default();
        Ok(Self { setting, dtype, hidden, inter, experts, topk, bandwidth_gbps, results, wrong, mean_of_bound })
    }

    pub fn head(&self) -> String {
        let Self { dtype, hidden, inter, experts, topk, bandwidth_gbps, .. } = self;
        let model = format!("# {dtype}, hidden {hidden}, inter {inter}, {experts} experts, top {topk}");
        [
            table::title(&self.setting),
            format!("{model}; memory moves {bandwidth_gbps:.1} GB/s\n#\n"),
            table::even_line('#', ["tokens", "experts", "bound", "of bound", "exchange", "layer", "error", "#wrong"]),
            table::even_line('#', ["a rank", "(us)", "(us)", "", "(us)", "(us)", "", ""]),
        ]
        .concat()
    }

    /// Returns its line.
    pub fn add(&mut self, row: Row) -> String {
        let [experts, bound, of_bound, exchange, layer] =
            [row.experts_us, row.bound_us, row.of_bound, row.exchange_us, row.layer_us].map(|it| format!("{it:.2}"));
        let error = row.error.map_or("N/A".into(), |error| format!("{error:.2e}"));
        let (tokens, wrong) = (row.tokens.to_string(), row.wrong.map_or("N/A".into(), |wrong| wrong.to_string()));
        self.results.push(row);
        self.wrong = self.results.iter().map(|row| row.wrong).sum();
        let logarithms = self.results.iter().map(|row| row.of_bound.ln());
        self.mean_of_bound = (logarithms.sum::<f64>() / self.results.len() as f64).exp();
        table::even_line(' ', [tokens, experts, bound, of_bound, exchange, layer, error, wrong])
    }

    pub fn foot(&self) -> String {
        let (mean, least) = (self.mean_of_bound, self.results.iter().map(|row| row.of_bound).fold(f64::MAX, f64::min));
        table::verdict(self.wrong)
            + &format!("# Of the bound         : {mean:.2} by geometric mean, {least:.2} at least\n#\n")
    }
}
