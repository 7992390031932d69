//! A record as nccl-tests' table. Every line but the rows starts with `#`, so scripts written for that read this.

use super::record::{Record, Row, Setting};

pub fn title(setting: &Setting) -> String {
    let Setting { oxccl_version, collective, ranks, ranks_are, warmup_iters, agg_iters, graph_launches, .. } = setting;
    let device = setting.gpu.as_deref().unwrap_or("the CPU");
    let hosts = if setting.hosts > 1 { format!(", across {} hosts", setting.hosts) } else { String::new() };
    [
        format!("# oxccl {oxccl_version}: {collective}, {ranks} ranks as {ranks_are} on {device}{hosts}\n"),
        format!("# warmup iters: {warmup_iters} agg iters: {agg_iters} graph: {graph_launches}"),
        format!(" local register: {} cta policy: {}\n#\n", setting.local_register, setting.cta_policy),
    ]
    .concat()
}

pub fn head(record: &Record) -> String {
    let names = ["time", "algbw", "busbw", "#wrong"];
    let units = ["(us)", "(GB/s)", "(GB/s)", ""];
    [
        title(&record.setting),
        format!("#{:>75}{:>34}\n", "out-of-place", "in-place"),
        line('#', ["size", "count", "type", "redop", "root"], [names; 2]),
        line('#', ["(B)", "(elements)", "", "", ""], [units; 2]),
    ]
    .concat()
}

pub fn row(row: &Row) -> String {
    let case = [
        row.size.to_string(),
        row.count.to_string(),
        row.dtype.unwrap_or("none").into(),
        row.redop.unwrap_or("none").into(),
        row.root.map_or("-1".into(), |root| root.to_string()),
    ];
    let timings = row.timings().map(|timing| {
        let wrong = timing.wrong.map_or("N/A".into(), |wrong| wrong.to_string());
        let [time, algbw, busbw] = [timing.time_us, timing.algbw_gbps, timing.busbw_gbps].map(|it| format!("{it:.2}"));
        [time, algbw, busbw, wrong]
    });
    line(' ', case, timings)
}

pub fn foot(record: &Record) -> String {
    verdict(record.wrong) + &format!("# Avg bus bandwidth    : {:.4}\n#\n", record.avg_busbw_gbps)
}

pub fn verdict(wrong: Option<u64>) -> String {
    let wrong = wrong.unwrap_or(0);
    format!("# Out of bounds values : {wrong} {}\n", if wrong == 0 { "OK" } else { "FAILED" })
}

/// For the tables whose columns are all alike.
pub fn even_line<const N: usize>(mark: char, cells: [impl std::fmt::Display; N]) -> String {
    let cells: String = cells.iter().map(|cell| format!(" {cell:>9}")).collect();
    format!("{mark}{}\n", cells.trim_end())
}

fn line<T: std::fmt::Display>(mark: char, [size, count, dtype, op, root]: [T; 5], timings: [[T; 4]; 2]) -> String {
    let timings = timings.map(|[time, algbw, busbw, wrong]| format!(" {time:>10} {algbw:>7} {busbw:>7} {wrong:>7}"));
    let line = format!("{mark}{size:>11} {count:>13} {dtype:>9} {op:>7} {root:>7}{}", timings.concat());
    format!("{}\n", line.trim_end())
}
