//! Each launcher's environment variables.

use std::fmt::Display;
use std::str::FromStr;

use oxccl_core::{Result, ensure, error};

/// The environment, or a test's stand-in for it.
pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// An empty one is not set.
    pub fn get(&self, name: &str) -> Option<String> {
        (self.0)(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| text.parse().map_err(|cause| error!(InvalidUsage, "{name} is not valid: {cause}"));
        self.get(name).map(parse).transpose()
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The first of `names` that is set, or else the last.
    fn first<'a>(&self, names: &[&'a str]) -> &'a str {
        names.iter().find(|name| self.has(name)).unwrap_or(&names[names.len() - 1])
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    /// Also `oxccl run`, and whatever else sets `RANK` and `WORLD_SIZE`.
    Torchrun,
    OpenMpi,
    /// That of MPICH, and of the libraries that come from it, such as Intel's.
    Hydra,
    Slurm,
}

impl Launcher {
    /// One launcher often starts another, and the variables of both are then set. The inner one is meant.
    pub fn of(vars: &Variables) -> Result<Self> {
        let signs: [(Self, &[&str]); 8] = [
            (Self::Torchrun, &["RANK", "LOCAL_RANK"]),
            (Self::OpenMpi, &["OMPI_COMM_WORLD_RANK"]),
            (Self::Hydra, &["PMI_RANK", "MPI_LOCALRANKID"]),
            (Self::Torchrun, &["RANK"]),
            // It may speak PMI too.
            (Self::Slurm, &["SLURM_PROCID"]),
            (Self::Hydra, &["PMI_RANK"]),
            (Self::Torchrun, &["WORLD_SIZE"]),
            (Self::Torchrun, &["OXCCL_ID"]),
        ];
        let found = signs.iter().find(|(_, names)| names.iter().all(|name| vars.has(name)));
        found.map(|(launcher, _)| *launcher).ok_or_else(|| {
            error!(InvalidUsage, "RANK is not set: start this with `oxccl run`, torchrun, mpirun or srun")
        })
    }

    /// The rank, the number of ranks, and the rank on this host.
    pub fn seat(self, vars: &Variables) -> Result<(usize, usize, usize)> {
        let [rank_name, size_name, local_name] = match self {
            Self::Torchrun => ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
            Self::OpenMpi => ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
            Self::Hydra => ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
            Self::Slurm => ["SLURM_PROCID", vars.first(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]), "SLURM_LOCALID"],
        };
        let required = |name| vars.parsed::<usize>(name)?.ok_or_else(|| error!(InvalidUsage, "{name} is not set"));
        let (rank, size) = (required(rank_name)?, required(size_name)?);
        ensure!(rank < size, InvalidUsage, "{rank_name}={rank} is out of range for {size_name}={size}");
        // A batch script has the variables of rank 0, but runs alone.
        let is_script = vars.get("ENVIRONMENT").is_some_and(|kind| kind == "BATCH") && !vars.has("SLURM_STEP_ID");
        ensure!(
            self != Self::Slurm || size == 1 || !is_script,
            InvalidUsage,
            "{size_name}={size}, but the batch script started only this process: start it with srun"
        );
        Ok((rank, size, vars.parsed(local_name)?.unwrap_or(rank)))
    }

    /// The same on all hosts, and different for jobs that run at the same time. It may be empty.
    pub fn job(self, vars: &Variables) -> String {
        let names: &[&str] = match self {
            Self::Torchrun => &["TORCHELASTIC_RUN_ID"],
            // The last is a random key, before version 5.
            Self::OpenMpi => &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"],
            Self::Hydra => &[],
            Self::Slurm => &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        };
        let names = names.iter().chain(&["MASTER_PORT"]);
        names.filter_map(|name| Some(format!("{name}={} ", vars.get(name)?))).collect()
    }

    /// Whether that is certain.
    pub fn is_on_one_host(self, vars: &Variables, size: usize) -> Result<bool> {
        let (name, value) = match self {
            Self::Torchrun => ("LOCAL_WORLD_SIZE", size),
            Self::OpenMpi => ("OMPI_COMM_WORLD_LOCAL_SIZE", size),
            Self::Hydra => ("MPI_LOCALNRANKS", size),
            Self::Slurm => (vars.first(&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"]), 1),
        };
        Ok(vars.parsed(name)? == Some(value))
    }

    /// Rank 0's, if that is known.
    pub fn first_host(self, vars: &Variables) -> Result<Option<String>> {
        if let Some(host) = vars.get("MASTER_ADDR") {
            // Without it, two jobs on one host could not be told apart.
            let is_named = !self.job(vars).is_empty();
            ensure!(is_named, InvalidUsage, "MASTER_ADDR is set, but MASTER_PORT is not");
            return Ok(Some(host.trim_start_matches('[').trim_end_matches(']').to_owned()));
        }
        let name = vars.first(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"]);
        let first = |list: String| {
            first_node(&list)
                .ok_or_else(|| error!(InvalidUsage, "{name}={list} is not valid: expected a list of nodes"))
        };
        vars.get(name).filter(|_| self == Self::Slurm).map(first).transpose()
    }
}

/// `rack[2-3]-gpu[07,09-12],login` starts with `rack2-gpu07`.
fn first_node(mut list: &str) -> Option<String> {
    let mut node = String::new();
    loop {
        let (text, rest) = list.split_at(list.find(['[', ']', ',']).unwrap_or(list.len()));
        node.push_str(text);
        let Some(rest) = rest.strip_prefix('[') else {
            return (!node.is_empty() && !rest.starts_with(']')).then_some(node);
        };
        let (ranges, rest) = rest.split_once(']')?;
        node.push_str(ranges.split([',', '-']).next().filter(|number| number.parse::<u64>().is_ok())?);
        list = rest;
    }
}
