//! What ranks that share memory would do. They need no planner: the tuning table decides.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::ptr;

use anyhow::{Result, ensure};
use oxccl_core::tuning::{Kind, Scope, Sharing, Tuning, spell};
use oxccl_core::{Algorithm, Call, Collective, Scalar, Settings};
use serde::Serialize;

use super::Args;
use super::report::FORMAT_VERSION;
use crate::tune::scope_here;
use crate::units::{bytes, counted};

#[derive(Serialize)]
pub struct Report {
    format_version: u32,
    oxccl_version: &'static str,
    collective: &'static str,
    size: usize,
    ranks: usize,
    tuned_for: String,
    table: Option<String>,
    plain: Choice,
    on_windows: Choice,
    values: BTreeMap<&'static str, Row>,
}

#[derive(Serialize)]
struct Choice {
    algorithm: &'static str,
    /// What one rank takes from the others, in an all-reduce.
    link_bytes: Option<usize>,
}

#[derive(Serialize)]
struct Row {
    value: usize,
    from: &'static str,
}

impl Report {
    pub fn new(args: &Args, ranks: usize) -> Result<Self> {
        let (settings, request) = (Settings::from_env()?, args.request(ranks)?);
        let scope = match args.on.clone() {
            Some(on) => {
                let is_alike = on.kind != Kind::Cluster && on.ranks.is_none_or(|stated| stated == ranks);
                ensure!(is_alike, "--on {on} is not where {ranks} ranks of one host are");
                Scope { sharing: on.sharing.or(Some(Sharing::Distinct)), ranks: Some(ranks), ..on }
            }
            None => scope_here(ranks, false)?,
        };
        let mut call = Call::new(request.collective, ptr::null(), ptr::null_mut(), request.count, request.dtype)
            .with_op(request.op)
            .with_root(request.root);
        call.scale = request.premultiplied.then_some(Scalar::Value([0; 8]));
        call.bias = if request.biased { ptr::dangling() } else { ptr::null() };
        call.validate_counts(ranks)?;

        let values = settings.tuning.values(&scope);
        let choice = |on_windows| {
            let algorithm = match scope.kind {
                Kind::Cpu => oxccl_cpu::Tuning::new(&values, ranks).algorithm(&call, on_windows),
                _ => oxccl_gpu::algorithm(&call, on_windows, ranks, &values, &settings),
            };
            Choice::new(algorithm, &call, ranks)
        };
        let built_in = Tuning::built_in().values(&scope);
        let row = |(key, value)| {
            let from = match value == built_in[key] {
                _ if settings.tuning.overrides().0.contains_key(&key) => "OXCCL_TUNING",
                true => "built in",
                false => "the table",
            };
            (key.name(), Row { value, from })
        };
        Ok(Self {
            format_version: FORMAT_VERSION,
            oxccl_version: env!("CARGO_PKG_VERSION"),
            collective: args.collective.name(),
            size: call.bytes() * if call.collective.has_parts() { ranks } else { 1 },
            ranks,
            tuned_for: scope.to_string(),
            table: settings.tuning.file().map(|path| path.display().to_string()),
            plain: choice(false),
            on_windows: choice(true),
            values: values.assignments().0.into_iter().map(row).collect(),
        })
    }
}

impl Choice {
    fn new(algorithm: Algorithm, call: &Call, ranks: usize) -> Self {
        let whole = call.bytes().saturating_mul(ranks - 1);
        // With a bias, every rank reduces all of the input.
        let sharded = if call.bias.is_null() { whole / ranks * 2 } else { whole };
        let (algorithm, link_bytes) = match algorithm {
            Algorithm::OneShot => ("one-shot", whole),
            Algorithm::TwoShot => ("two-shot", sharded),
            Algorithm::Direct => ("direct", sharded),
            Algorithm::Packets => ("packets", whole.saturating_mul(2)),
            Algorithm::Staged => ("staged", sharded),
            Algorithm::CopyEngines => ("copy engines", sharded),
            other => unreachable!("one host's ranks do not take {other:?}"),
        };
        Self { algorithm, link_bytes: (call.collective == Collective::AllReduce).then_some(link_bytes) }
    }
}

impl Display for Choice {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.algorithm)?;
        self.link_bytes.iter().try_for_each(|&it| write!(f, ", with {} on each rank's link", bytes(it as u64)))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (size, ranks) = (bytes(self.size as u64), counted(self.ranks, "rank"));
        writeln!(f, "Call        {} of {size}, among {ranks} that share memory", self.collective)?;
        writeln!(f, "Tuned for   [{}]", self.tuned_for)?;
        writeln!(f, "Table       {}", self.table.as_deref().unwrap_or("only the built-in one"))?;
        writeln!(f, "Choice      {}", self.plain)?;
        writeln!(f, "On windows  {}", self.on_windows)?;
        writeln!(f, "\n{:<20}{:>6}  from", "Key", "value")?;
        self.values.iter().try_for_each(|(key, row)| writeln!(f, "{key:<20}{:>6}  {}", spell(row.value), row.from))
    }
}
