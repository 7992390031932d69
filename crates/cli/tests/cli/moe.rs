//! `oxccl bench moe`.

use std::process::Command;

use crate::support::{Ended, checked_json, oxccl, results, simulated};

const SMALL: &str = "bench moe --hidden 64 --inter 32 --iters 1";

fn assert_is_right(mut command: Command) {
    let document = checked_json(&mut command);
    for row in results(&document) {
        let figure = |name: &str| row[name].as_f64().unwrap();
        assert!(0.0 < figure("error") && figure("error") < 0.01 && figure("bound_us") > 0.0, "{row}");
    }
}

#[test]
fn it_is_right_on_the_cpu() {
    for flags in ["-n 1 -d f16", "-n 3 --experts 2", "-n 2 --hosts 2 --experts 17 --topk 9"] {
        assert_is_right(oxccl(&format!("{SMALL} --tokens 1,20 {flags}")));
    }
    let table = Ended::run(&mut oxccl(&format!("{SMALL} -n 2 --threads --tokens 3,5"))).expect(0, "");
    assert_eq!(Vec::from_iter(table.rows().iter().map(|row| (row[0], row[7]))), [("3", "0"), ("5", "0")]);
}

#[test]
fn it_is_right_on_a_gpu() {
    for flags in ["-n 1", "-n 2 -G 1"] {
        let mut command = simulated(oxccl(&format!("{SMALL} --tokens 5 -w 0 --device cuda {flags}")));
        command.env("OXCCL_SIM_SMS", "2");
        assert_is_right(command);
    }
}

#[test]
fn bad_flags_are_named() {
    for (words, text) in [
        ("moe -e 1M", "--tokens and --hidden"),
        ("moe -d f32", "f16 or bf16"),
        ("moe --hidden 8,16", "one --hidden"),
        ("moe --hidden 12", "no multiple of 8"),
        ("moe --experts 4 --topk 5", "--topk 5 is more than --experts 4"),
        ("moe --hidden 1000000 --inter 4000000000", "of memory is available"),
        ("rmsnorm --topk 1", "only moe"),
    ] {
        Ended::run(&mut oxccl(&format!("bench {words} -n 2"))).expect(1, text);
    }
}
