//! The findings: as text while they come, or as one JSON document at the end.

use std::process::ExitCode;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::finding::{Finding, Verdict};
use crate::print;
use crate::units::counted;

const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Setting {
    pub name: String,
    pub value: String,
    pub source: String,
}

#[derive(Default)]
pub struct Report {
    is_json: bool,
    findings: Vec<Finding>,
    pub settings: Vec<Setting>,
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, ..Self::default() }
    }

    pub fn add(&mut self, finding: Finding) -> Result<()> {
        if !self.is_json {
            let title = area(&finding);
            if self.findings.last().is_none_or(|last| area(last) != title) {
                print(format_args!("{}{title}\n", if self.findings.is_empty() { "" } else { "\n" }))?;
            }
            let label = match finding.verdict {
                Verdict::Ok => "ok",
                Verdict::Note => "note",
                Verdict::Warning => "WARNING",
                Verdict::Problem => "PROBLEM",
            };
            let remedy = finding.remedy.as_ref().map(|remedy| format!("Remedy: {remedy}"));
            for (nth, line) in finding.message.lines().chain(remedy.as_deref()).enumerate() {
                print(format_args!("  {:<9}{line}\n", if nth == 0 { label } else { "" }))?;
            }
        }
        self.findings.push(finding);
        Ok(())
    }

    pub fn finish(self) -> Result<ExitCode> {
        let count = |verdict| self.findings.iter().filter(|finding| finding.verdict == verdict).count();
        let (problems, warnings) = (count(Verdict::Problem), count(Verdict::Warning));
        if self.is_json {
            let document = json!({
                "format_version": FORMAT_VERSION,
                "oxccl_version": env!("CARGO_PKG_VERSION"),
                "problems": problems,
                "warnings": warnings,
                "findings": self.findings,
                "settings": self.settings,
            });
            print(format_args!("{document:#}\n"))?;
        } else {
            print(format_args!("\n{}, {}\n", counted(problems, "problem"), counted(warnings, "warning")))?;
        }
        Ok(if problems == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn area(finding: &Finding) -> String {
    match finding.check.split('.').next().unwrap_or_default() {
        "gpus" => "GPUs".into(),
        area => area.char_indices().map(|(at, it)| if at == 0 { it.to_ascii_uppercase() } else { it }).collect(),
    }
}
