//! What one check has found.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// Its area, a dot and its subject, such as `limits.descriptors`. Scripts rely on these.
    pub check: String,
    pub verdict: Verdict,
    pub message: String,
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Worth knowing, and no fault.
    Note,
    /// Jobs are slower, or some kinds of them fail.
    Warning,
    /// Jobs fail.
    Problem,
}

/// The name of a check.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, message: impl Display) -> Finding {
        Finding { check: self.0.into(), verdict: Verdict::Ok, message: message.to_string(), remedy: None }
    }

    pub fn note(self, message: impl Display) -> Finding {
        Finding { verdict: Verdict::Note, ..self.ok(message) }
    }

    pub fn warning(self, message: impl Display, remedy: impl Display) -> Finding {
        Finding { verdict: Verdict::Warning, remedy: Some(remedy.to_string()), ..self.ok(message) }
    }

    pub fn problem(self, message: impl Display, remedy: impl Display) -> Finding {
        Finding { verdict: Verdict::Problem, ..self.warning(message, remedy) }
    }
}

/// For tests: the check and the message of each finding that has a remedy.
#[cfg(test)]
pub fn faults(findings: Vec<Finding>) -> Vec<String> {
    let faulty = findings.into_iter().filter(|finding| finding.remedy.is_some());
    faulty.map(|finding| format!("{:?} {}: {}", finding.verdict, finding.check, finding.message)).collect()
}
