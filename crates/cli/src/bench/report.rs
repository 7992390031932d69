//! Rank 0's output: results on stdout, and progress on stderr if that is a terminal.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use oxccl::Communicator;

use super::record::{Record, Row};
use super::{Args, table};

pub struct Report {
    record: Record,
    as_json: bool,
    /// It is drawn only between cases: a thread that ticked would take a core from the ranks.
    progress: ProgressBar,
}

impl Report {
    pub fn new(args: &Args, comm: &Communicator, rows: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {elapsed}")?;
        let progress = ProgressBar::new(rows as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        progress.tick();
        Ok(Self { record: Record::new(args, comm)?, as_json: args.json, progress })
    }

    pub fn add(&mut self, row: Row) -> io::Result<()> {
        let head = if self.record.results.is_empty() { table::head(&self.record) } else { String::new() };
        let text = head + &table::row(&row);
        self.record.results.push(row);
        self.progress.inc(1);
        if self.as_json { Ok(()) } else { self.progress.suspend(|| print(&text)) }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.progress.finish_and_clear();
        self.record.close();
        print(&if self.as_json {
            serde_json::to_string_pretty(&self.record)? + "\n"
        } else {
            table::foot(&self.record)
        })
    }
}

pub fn print(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())
}
