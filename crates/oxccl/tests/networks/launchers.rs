//! Meeting with no id passed around.

use std::time::Duration;
use std::{env, fs, thread};

use crate::lab::{all_do, check_sums, hosts, sh};

crate::tests!(comm_id_in_each_form, comm_id_gone_wrong, each_launchers_variables, open_mpi, mpich);

fn name_the_hosts() {
    // As on Debian, where a host's own name stands for loopback, the first address leads nowhere from the others.
    sh("printf '127.0.1.1 node01\\n10.0.0.1 node01\\n' > /run/hosts; mount --bind /run/hosts /etc/hosts");
}

fn comm_id_in_each_form() {
    name_the_hosts();
    let hosts = hosts(["10.0.0.1/24 fd00::1/64", "10.0.0.2/24 fd00::2/64"]);
    for address in ["10.0.0.1:5000", "[fd00::1]:5000", "node01:5000"] {
        let settings = format!("NCCL_COMM_ID={address} RESOLV_MULTI=on");
        let ranks = [0, 1, 0, 1].map(|host| hosts[host].start(&settings));
        assert_eq!(ranks[0].tell("make").answer(), ranks[1].tell("make").answer());
        // Rank 0 comes last.
        (1..4).for_each(|rank| _ = ranks[rank].tell(&format!("join own {rank} 4")));
        thread::sleep(Duration::from_millis(100));
        ranks[0].tell("join own 0 4");
        ranks.iter().for_each(|rank| _ = rank.says(&["done"]));
        // The same id again, first beside the last communicator and then after it.
        all_do(&ranks, |rank| format!("join own {rank} 4"));
        all_do(&ranks, |_| "leave".into());
        all_do(&ranks, |rank| format!("join own {rank} 4"));
        check_sums(&ranks);
    }
}

fn comm_id_gone_wrong() {
    let hosts = hosts(["10.0.0.1/24", "10.0.0.2/24"]);
    let start = |host: usize, more: &str| hosts[host].start(&format!("NCCL_COMM_ID=10.0.0.1:5000 {more}"));
    start(1, "").tell("join own 0 2").says(&["InvalidUsage: NCCL_COMM_ID=10.0.0.1:5000 must be", "eth0 (10.0.0.2)"]);
    start(1, "OXCCL_TIMEOUT=2").tell("join own 1 2").says(&["Timeout", "rank 0 does not listen at NCCL_COMM_ID="]);
    start(1, "NCCL_COMM_ID=10.9.0.1:1").tell("join own 1 2").says(&["cannot reach rank 0 at NCCL_COMM_ID=10.9.0.1:1"]);
    start(1, "NCCL_COMM_ID=a.invalid:1").tell("join own 1 2").says(&["cannot find the host of NCCL_COMM_ID=a.invalid"]);

    let first = start(0, "OXCCL_SECRET=one");
    first.tell("join own 0 2");
    start(1, "OXCCL_SECRET=two").tell("join own 1 2").says(&["InvalidUsage", "OXCCL_SECRET must read the same"]);
    let second = start(1, "OXCCL_SECRET=one");
    [second.tell("join own 1 2"), &first].iter().for_each(|rank| _ = rank.says(&["done"]));
}

fn each_launchers_variables() {
    name_the_hosts();
    let hosts = hosts(["10.0.0.1/24", "10.0.0.2/24"]);
    let mpi = "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE={each} PMIX_NAMESPACE=a@1";
    for variables in [
        "RANK={rank} WORLD_SIZE=4 LOCAL_RANK={local} LOCAL_WORLD_SIZE={each} MASTER_ADDR=10.0.0.1 MASTER_PORT=29500",
        "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES={hosts} SLURM_STEP_NODELIST=node[01-02] \
         SLURM_JOB_ID=7 SLURM_STEP_ID=0 RESOLV_MULTI=on",
        &format!("{mpi} MASTER_ADDR=10.0.0.1"),
        "PMI_RANK={rank} PMI_SIZE=4 MPI_LOCALRANKID={local} MPI_LOCALNRANKS={each} MASTER_ADDR=10.0.0.1 MASTER_PORT=1",
    ] {
        for each in [4, 2] {
            let ranks = [0, 1, 2, 3].map(|rank| {
                let values = [("{rank}", rank), ("{local}", rank % each), ("{each}", each), ("{hosts}", 4 / each)];
                let fill = |text: String, (name, value): (&str, usize)| text.replace(name, &value.to_string());
                hosts[rank / each].start(&values.into_iter().fold(variables.to_owned(), fill))
            });
            (0..2).for_each(|_| all_do(&ranks, |_| "launch".into()));
            ranks[3].tell("seat").says(&["3 of 4"]);
            check_sums(&ranks);
        }
    }
    let alone = hosts[0].start(&mpi.replace("{rank}", "0").replace("{each}", "2"));
    alone.tell("launch").says(&["InvalidUsage: mpirun cannot pass an id", "set NCCL_COMM_ID"]);
}

fn open_mpi() {
    let flags = "--allow-run-as-root --bind-to none --prtemca plm_ssh_agent /run/ssh";
    under_mpirun("NETWORKS_OPEN_MPI", flags, "--prefix $FOLDER --host");
}

fn mpich() {
    under_mpirun("NETWORKS_MPICH", "-launcher ssh -launcher-exec /run/ssh", "-hosts");
}

/// The real launcher, with a stand-in for `ssh`.
fn under_mpirun(variable: &str, flags: &str, hosts_flag: &str) {
    const SSH: &str = r#"while [ "${1#-}" != "$1" ]; do shift; done; host=$1; shift
        exec ip netns exec $host unshare --uts sh -c "hostname $host; $*""#;
    const RANK: &str = r#"printf "launch\nlaunch\nsum 999 $2\n" | NCCL_HOSTID=$(hostname) NETWORKS_ROLE=rank "$1""#;
    let _hosts = hosts(["10.0.0.1/24", "10.0.0.2/24"]);
    for (path, script) in [("/run/ssh", SSH), ("/run/rank", &format!("{RANK} >> /run/answers"))] {
        fs::write(path, format!("#!/bin/sh\nexport OXCCL_DEVICE=cpu\n{script}\n")).unwrap();
    }
    sh("chmod +x /run/ssh /run/rank; ip link set lo up; ip address add 10.0.0.9/24 dev switch; hostname head");
    sh("printf '127.0.0.1 localhost\\n10.0.0.9 head\\n10.0.0.1 host0\\n10.0.0.2 host1\\n' > /run/hosts");
    sh("mount --bind /run/hosts /etc/hosts");
    let (folder, program) = (env::var(variable).expect(variable), env::current_exe().unwrap());
    for (places, labels) in [("host0:4", "0 0 0 0"), ("host0:2,host1:2", "0 0 1 1")] {
        sh(&format!(
            "FOLDER='{folder}'; : > /run/answers; HOME=/run TMPDIR=/run timeout 120 \"$FOLDER/bin/mpiexec\" {flags} \
             {hosts_flag} {places} -n 4 /run/rank {program:?} '{labels}'"
        ));
        assert_eq!(fs::read_to_string("/run/answers").unwrap(), "done\n".repeat(12), "{places}");
    }
}
