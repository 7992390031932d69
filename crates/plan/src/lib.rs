//! Schedules for collectives among many hosts: algorithms, cost model and verifier. Nothing here does any I/O.
//!
//! A [`Planner`] turns a [`Request`] into a [`Plan`], which is the same on every rank. Each rank then builds its own
//! [`Stage`]s from it, and [`verify`] checks those of all ranks together.
//!
//! ```
//! use oxccl_core::{Collective, DataType};
//! use oxccl_plan::{Phase, Planner, Policy, Request, Topology, verify};
//!
//! let planner = Planner::new(Topology::uniform(6, 4)?, Policy::default());
//! let plan = planner.plan(Request::new(Collective::AllReduce, 1 << 20, DataType::Bf16))?;
//! let stages = plan.stages(5, 0);
//! assert_eq!(stages[0].phase(), Phase::WithinHost);
//! assert_eq!(stages[1].phase(), Phase::BetweenHosts);
//! assert!(verify(&plan).is_ok());
//! # Ok::<(), oxccl_core::Error>(())
//! ```

#![forbid(unsafe_code)]

mod algorithm;
mod cost;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod grid;
mod plan;
mod planner;
mod policy;
mod request;
mod schedule;
mod step;
mod topology;
mod verify;

pub use algorithm::{Algorithm, Choice, Protocol};
pub use cost::{Prediction, StagePrediction};
pub use plan::{Plan, Recipe};
pub use planner::{Exclusion, Planner};
pub use policy::Policy;
pub use request::Request;
pub use schedule::Stage;
pub use step::{Arithmetic, Buffer, Cells, Event, MAX_CREDITS, Phase, Span, Step};
pub use topology::{Link, Links, MAX_RANKS, Topology};
pub use verify::{Fault, FaultKind, Proof, verify};
