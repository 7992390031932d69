//! The rank's side: it reads one order a line, and answers each with a line.

use std::io::{self, Write};
use std::net::TcpStream;
use std::{fs, mem};

use oxccl::{Communicator, Config, DataType, ReduceOp, Result, UniqueId, bf16};

pub fn obey() {
    let mut comm = None;
    for line in io::stdin().lines().map(|line| line.unwrap()) {
        match carry_out(&line.split(' ').collect::<Vec<_>>(), &mut comm) {
            Ok(answer) => println!("{answer}"),
            Err(error) => println!("{error:?}"),
        }
    }
}

fn carry_out(order: &[&str], comm: &mut Option<Communicator>) -> Result<String> {
    let number = |word: &str| word.parse::<usize>().unwrap();
    match *order {
        ["make"] => return UniqueId::new().map(|id| id.to_string()),
        ["threads"] => return Ok(fs::read_dir("/proc/self/task").unwrap().count().to_string()),
        ["links"] => {
            let records = oxccl_recorder::survey()?.records.into_iter().map(|(_, record)| record);
            let own = records.filter(|record| record.identity.rank == comm.as_ref().unwrap().rank());
            let links = Vec::from_iter(own.filter(|it| it.identity.pid == std::process::id()).flat_map(|it| it.links));
            let (retries, errors) = (links.iter().any(|it| it.retries > 0), links.iter().filter(|it| it.errors > 0));
            return Ok(format!("retries {retries}, errors {:?}", Vec::from_iter(errors.map(|link| link.peer))));
        }
        ["seat"] => return Ok(comm.as_ref().map(|comm| format!("{} of {}", comm.rank(), comm.size())).unwrap()),
        ["join", id, rank, size] => {
            let id = if id == "own" { UniqueId::new()? } else { id.parse()? };
            *comm = Some(Communicator::join(&id, number(rank), number(size), &Config::new())?);
        }
        ["launch"] => *comm = Some(Communicator::from_env(&Config::new())?),
        ["split", color] => *comm = comm.as_ref().unwrap().split(color.parse().ok(), 0, None)?,
        ["recover"] => {
            let lost = comm.as_ref().unwrap().lost_ranks()?;
            *comm = Some(comm.as_ref().unwrap().shrink(&lost, None)?);
            return Ok(format!("lost {lost:?}"));
        }
        ["grow", id, size] => {
            *comm = Some(comm.as_ref().unwrap().grow(id.parse().ok().as_ref(), number(size), None)?)
        }
        ["leave"] => *comm = None,
        ["sum", count, ref hosts @ ..] => {
            let hosts: Vec<_> = hosts.iter().map(|host| number(host)).collect();
            return sum(comm.as_ref().unwrap(), number(count), &hosts);
        }
        // SAFETY: the child only sleeps, until its namespace ends.
        ["fork"] => unsafe {
            match libc::fork() {
                0 => loop {
                    libc::pause();
                },
                child => assert!(child > 0),
            }
        },
        ["stray", address] => {
            for bytes in [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &[0xff; 999], b"\x18\0\0\0oxccl-hi0123456789abcdef"] {
                let mut stream = std::iter::repeat_with(|| TcpStream::connect(address)).flatten().next().unwrap();
                let _ = stream.write_all(bytes);
                mem::forget(stream);
            }
        }
        _ => panic!("{order:?}"),
    }
    Ok("done".into())
}

/// In `bf16`, whose bits depend on which ranks count as one host.
fn sum(comm: &Communicator, count: usize, hosts: &[usize]) -> Result<String> {
    let input = |rank: usize| {
        let noise = move |index: usize| ((index as u64 * 257 + rank as u64 + 1).pow(2) * 40_503 % 65_521) as f32;
        (0..count).map(move |index| bf16::from_f32(noise(index % 9973) / 64.0 - 500.0))
    };
    let mut values: Vec<_> = input(comm.rank()).collect();
    comm.all_reduce_in_place(&mut values, ReduceOp::Sum)?;
    let inputs: Vec<Vec<_>> = (0..comm.size()).map(|rank| input(rank).flat_map(bf16::to_ne_bytes).collect()).collect();
    let inputs: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
    let expected = oxccl_reference::reduce_across(DataType::Bf16, ReduceOp::Sum, &inputs, hosts, None, None);
    Ok(if values.into_iter().flat_map(bf16::to_ne_bytes).eq(expected) { "done" } else { "wrong bits" }.into())
}
