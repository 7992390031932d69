//! The flags of `oxccl bench`, which are those of nccl-tests wherever it has one.

use clap::builder::RangedU64ValueParser;
use clap::{ValueEnum, value_parser};
use oxccl::raw::Norm;
use oxccl::{Config, DataType};

use super::operation::{Operation, Operator};
use super::words::{self, Choice};

/// Of all pretended hosts together, which one machine has to run.
const MOST_RANKS: u64 = 1024;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// all_reduce, reduce_scatter, all_gather, broadcast, reduce, barrier, all_to_all, gather, scatter,
    /// all_reduce_bias, all_to_all_v, sendrecv, rmsnorm or moe
    #[arg(value_name = "COLLECTIVE", value_parser = words::operation)]
    pub operation: Operation,

    /// How many ranks to start. Without it, this process is one rank of a job of torchrun, mpirun, Slurm or `oxccl run`
    #[arg(short = 'n', long, value_parser = RangedU64ValueParser::<usize>::from(1..=MOST_RANKS))]
    pub ranks: Option<usize>,

    /// Pretend that the ranks are on this many hosts, so that they use the network
    #[arg(long, value_name = "COUNT", value_parser = positive(), requires = "ranks", conflicts_with = "threads")]
    pub hosts: Option<usize>,

    /// Where the collective runs [default: OXCCL_DEVICE, or auto]
    #[arg(long, value_parser = ["auto", "cpu", "cuda", "hip"], ignore_case = true)]
    pub device: Option<String>,

    /// Ranks are threads, as they are by default on a GPU
    #[arg(long, conflicts_with = "processes", requires = "ranks")]
    pub threads: bool,

    /// Ranks are processes, as they are by default on the CPU
    #[arg(long)]
    pub processes: bool,

    /// The first size; sizes take the suffixes K, M and G [default: 8]
    #[arg(short = 'b', long, value_name = "BYTES", value_parser = words::bytes)]
    pub minbytes: Option<usize>,

    /// The largest size [default: 32M]
    #[arg(short = 'e', long, value_name = "BYTES", value_parser = words::bytes)]
    pub maxbytes: Option<usize>,

    /// Add this to each size for the next, unless -f is above 1
    #[arg(short = 'i', long, value_name = "BYTES", value_parser = words::bytes)]
    pub stepbytes: Option<usize>,

    /// Multiply each size by this for the next [default: 2, unless -i is given]
    #[arg(short = 'f', long, value_name = "FACTOR", value_parser = positive())]
    pub stepfactor: Option<usize>,

    /// For rmsnorm and moe, the elements of a token [default: 4096,8192, or for moe 2048]
    #[arg(long, value_name = "COUNT,...", value_delimiter = ',')]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=Norm::MAX_HIDDEN as u64))]
    pub hidden: Vec<usize>,

    /// For rmsnorm and moe, a rank's tokens in a call [default: 1,2,4,...,4096, or for moe up to 256]
    #[arg(long, value_name = "COUNT,...", value_delimiter = ',', value_parser = positive())]
    pub tokens: Vec<usize>,

    /// For moe, the elements between an expert's two products [default: 512]
    #[arg(long, value_name = "COUNT", value_parser = positive())]
    pub inter: Option<usize>,

    /// For moe, the experts of all ranks [default: 16]
    #[arg(long, value_name = "COUNT", value_parser = positive())]
    pub experts: Option<usize>,

    /// For moe, the experts of each token [default: 4]
    #[arg(long, value_name = "COUNT", value_parser = positive())]
    pub topk: Option<usize>,

    /// Timed iterations of each size [default: from 200 for small sizes down to 5]
    #[arg(long, value_name = "COUNT", value_parser = positive())]
    pub iters: Option<usize>,

    /// Untimed iterations before those
    #[arg(short = 'w', long = "warmup_iters", alias = "warmup-iters", value_name = "COUNT", default_value_t = 1)]
    pub warmup_iters: usize,

    /// Calls in an iteration, made as one group
    #[arg(short = 'm', long = "agg_iters", alias = "agg-iters", value_name = "COUNT")]
    #[arg(default_value_t = 1, value_parser = positive())]
    pub agg_iters: usize,

    /// sum, prod, max, min, avg, mulsum or all
    #[arg(short = 'o', long, default_value = "sum", value_parser = words::op)]
    pub op: Choice<Operator>,

    /// A type by nccl-tests' name (int8, half, float, bfloat16, ...) or ours (i8, f16, f32, bf16, ...), or all
    /// [default: float, or bfloat16 for rmsnorm and moe]
    #[arg(short = 'd', long, value_name = "TYPE", value_parser = words::dtype)]
    pub datatype: Option<Choice<DataType>>,

    /// The root of broadcast, reduce, gather and scatter, or all
    #[arg(short = 'r', long, default_value = "0", value_parser = words::root, allow_negative_numbers = true)]
    pub root: Choice<usize>,

    /// 0 checks nothing; otherwise every result is checked, over at least this many iterations
    #[arg(short = 'c', long, value_name = "COUNT", default_value_t = 1)]
    pub check: usize,

    /// Whose time is shown
    #[arg(short = 'a', long, value_enum, default_value = "1")]
    pub average: Average,

    /// On a GPU, capture the iterations in graphs and replay them this many times
    #[arg(short = 'G', long, value_name = "LAUNCHES", default_value_t = 0, value_parser = value_parser!(u16))]
    pub cudagraph: u16,

    /// Register the buffers: 1 as a window that collectives ignore, 2 as a symmetric one
    #[arg(short = 'R', long = "local_register", alias = "local-register", value_name = "0|1|2")]
    #[arg(default_value_t = 0, value_parser = value_parser!(u8).range(..=2))]
    pub local_register: u8,

    /// NCCL's CTA policy: with 2, a GPU's copy engines move the data; 0 and 1 leave that to NCCL_CTA_POLICY
    #[arg(short = 'x', long = "cta_policy", alias = "cta-policy", value_name = "0|1|2")]
    #[arg(default_value_t = 0, value_parser = value_parser!(u8).range(..=2))]
    pub cta_policy: u8,

    /// Print one JSON document instead of the table
    #[arg(long)]
    pub json: bool,

    /// This process is one of the ranks that the command has started.
    #[arg(long, hide = true)]
    pub launched: bool,
}

impl Args {
    pub fn config(&self) -> Config {
        if self.cta_policy == 2 { Config::new().zero_ctas() } else { Config::new() }
    }
}

#[derive(Clone, Copy, Debug, serde::Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Average {
    /// That of rank 0
    #[value(name = "0")]
    Rank0,
    /// The mean of all ranks
    #[value(name = "1")]
    Mean,
    /// That of the fastest rank
    #[value(name = "2")]
    Min,
    /// That of the slowest rank
    #[value(name = "3")]
    Max,
}

impl Average {
    pub fn of(self, by_rank: &[f64]) -> f64 {
        let all = by_rank.iter().copied();
        match self {
            Self::Rank0 => by_rank[0],
            Self::Mean => all.sum::<f64>() / by_rank.len() as f64,
            Self::Min => all.fold(f64::INFINITY, f64::min),
            Self::Max => all.fold(0.0, f64::max),
        }
    }
}

fn positive() -> RangedU64ValueParser<usize> {
    (1..=u64::from(u32::MAX)).into()
}
