//! What is made of each launcher's variables.

use oxccl_core::Result;

use super::settings;
use crate::launch::{Launcher, Variables, Way};
use crate::{Launch, UniqueId};

const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2 \
                        OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=prterun-head-7@1";
const HYDRA: &str = "PMI_RANK=7 PMI_SIZE=8 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4";
const SLURM: &str = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=8 SLURM_NTASKS=16 SLURM_LOCALID=0 SLURM_STEP_NUM_NODES=2 \
                     SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[07,09] SLURM_JOB_NODELIST=gpu[01-09]";

/// The last definition stands.
fn read(parts: &[&str]) -> Result<Launch> {
    let all: Vec<_> = parts.iter().flat_map(|part| part.split(' ')).filter_map(|it| it.split_once('=')).rev().collect();
    let lookup = |asked: &str| all.iter().find(|(name, _)| *name == asked).map(|(_, value)| value.to_string());
    Launch::read(&Variables(&lookup), &settings(&all).socket)
}

fn way(parts: &[&str]) -> Way {
    read(parts).unwrap().way
}

fn host(parts: &[&str]) -> Option<String> {
    let Way::WorkedOut(_, endpoint) = way(parts) else { panic!("{parts:?}") };
    endpoint.map(|endpoint| endpoint.host)
}

#[test]
fn the_innermost_launcher_gives_the_seat() {
    for (parts, expected) in [
        (&[SLURM][..], (4, 8, 0)),
        (&[SLURM, "PMI_RANK=4 PMI_SIZE=8"], (4, 8, 0)),
        (&[SLURM, HYDRA], (7, 8, 3)),
        (&[SLURM, OPEN_MPI, "RANK=0 WORLD_SIZE=2"], (6, 8, 2)),
        (&[SLURM, OPEN_MPI, TORCHRUN], (5, 8, 1)),
        (&["RANK=1 WORLD_SIZE=2 NCCL_COMM_ID=head:1"], (1, 2, 1)),
    ] {
        let launch = read(parts).unwrap();
        assert_eq!((launch.rank, launch.size, launch.local_rank), expected, "{parts:?}");
    }
}

#[test]
fn each_has_a_way_to_an_id() {
    assert_eq!(host(&[TORCHRUN]).unwrap(), "head");
    assert_eq!(host(&[TORCHRUN, "MASTER_ADDR=[fd00::1]"]).unwrap(), "fd00::1");
    assert_eq!(host(&[SLURM]).unwrap(), "gpu07");
    assert_eq!(host(&[SLURM, "SLURM_STEP_NODELIST=r[2-3]-n[07,09-12]b,login"]).unwrap(), "r2-n07b");
    assert_eq!(host(&[SLURM, "SLURM_STEP_NODELIST=a,b[1-2]"]).unwrap(), "a");
    assert_eq!([way(&[OPEN_MPI]), way(&[SLURM, HYDRA])], [Launcher::OpenMpi, Launcher::Hydra].map(Way::Through));
    let id = UniqueId::local().unwrap();
    for (launcher, one_host) in [
        (TORCHRUN, "LOCAL_WORLD_SIZE=8"),
        (OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=8"),
        (HYDRA, "MPI_LOCALNRANKS=8"),
        (SLURM, "SLURM_STEP_NUM_NODES=1"),
    ] {
        assert_eq!(host(&[launcher, one_host]), None);
        assert_eq!(host(&[launcher, one_host, "NCCL_COMM_ID=other:1"]).unwrap(), "other");
        assert_eq!(way(&[launcher, &format!("OXCCL_ID={id}")]), Way::Given(id));
    }
}

#[test]
fn ranks_of_a_job_agree_and_jobs_differ() {
    for (launcher, other_rank, other_job) in [
        (TORCHRUN, "RANK=0 LOCAL_RANK=0 TORCHELASTIC_RESTART_COUNT=1", "MASTER_PORT=29501"),
        (SLURM, "SLURM_PROCID=0", "SLURM_STEP_ID=1"),
    ] {
        let port = |change| match way(&[launcher, change]) {
            Way::WorkedOut(_, Some(endpoint)) => endpoint.port,
            other => panic!("{other:?}"),
        };
        assert_eq!(way(&[launcher]), way(&[launcher, other_rank]));
        assert_ne!(port(""), port(other_job));
    }
}

#[test]
fn what_is_missing_or_wrong_is_named() {
    for (parts, expected) in [
        (&[][..], "start this with `oxccl run`, torchrun, mpirun or srun"),
        (&["RANK=0"], "WORLD_SIZE is not set"),
        (&["RANK=0 WORLD_SIZE=2"], "set NCCL_COMM_ID"),
        (&[TORCHRUN, "RANK=8"], "RANK=8 is out of range for WORLD_SIZE=8"),
        (&[TORCHRUN, "LOCAL_RANK=-1"], "LOCAL_RANK is not valid"),
        (&[TORCHRUN, "MASTER_PORT="], "MASTER_PORT is not"),
        (&[TORCHRUN, "OXCCL_ID=12"], "OXCCL_ID is not valid"),
        (&[SLURM, "SLURM_STEP_NODELIST=gpu[07"], "SLURM_STEP_NODELIST=gpu[07 is not valid"),
        (&["SLURM_PROCID=0 SLURM_NTASKS=4 ENVIRONMENT=BATCH"], "start it with srun"),
    ] {
        let error = read(parts).unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}
