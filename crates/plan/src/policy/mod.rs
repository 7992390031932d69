//! The settings that steer the planner, as one typed value.

mod routes;
mod selection;

use std::collections::BTreeSet;

use oxccl_core::settings::Source;
use oxccl_core::{Collective, Result, Settings, error};

use self::routes::Tree;
use self::selection::Selection;
use crate::{Protocol, Topology};

const ALGORITHMS: &[&str] = &["Tree", "Ring", "PAT", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree"];
const PROTOCOLS: &[&str] = &["LL", "LL128", "Simple"];
/// An error quotes no more of a value than this.
const QUOTED_CHARS: usize = 60;

/// The algorithms of NCCL's that have a counterpart here, in the order of [`ALGORITHMS`].
#[derive(Clone, Copy)]
pub(crate) enum Name {
    Tree,
    Ring,
    Pat,
}

/// `OXCCL_ORDER`, `NCCL_ALGO`, `NCCL_PROTO`, `NCCL_RINGS` and `RCCL_TREES`. By default none is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub(crate) any_order: bool,
    algorithms: Selection,
    protocols: Selection,
    /// `None` if the variable is not set. Only those that some host could use are kept.
    rings: Option<Vec<Vec<usize>>>,
    trees: Option<Vec<Tree>>,
}

impl Policy {
    /// What `settings` say. A bad value is `InvalidUsage`.
    pub fn of(settings: &Settings) -> Result<Self> {
        Self::parse(|name| Ok(settings.planning.get(name).cloned()))
    }

    /// As [`Self::of`], with the variables read through `lookup`.
    pub fn parse(lookup: impl Fn(&str) -> Result<Option<(String, Source)>>) -> Result<Self> {
        let order = |text: &str| match text.to_ascii_lowercase().as_str() {
            "fixed" => Ok(false),
            "any" => Ok(true),
            _ => Err("expected one of fixed, any".to_owned()),
        };
        Ok(Self {
            any_order: read(&lookup, "OXCCL_ORDER", order)?.unwrap_or_default(),
            algorithms: read(&lookup, "NCCL_ALGO", |text| Selection::parse(text, ALGORITHMS))?.unwrap_or_default(),
            protocols: read(&lookup, "NCCL_PROTO", |text| Selection::parse(text, PROTOCOLS))?.unwrap_or_default(),
            rings: read(&lookup, "NCCL_RINGS", routes::rings)?,
            trees: read(&lookup, "RCCL_TREES", routes::trees)?,
        })
    }

    /// Whether reductions may leave the fixed order.
    pub fn allows_any_order(&self) -> bool {
        self.any_order
    }

    pub(crate) fn allows_algorithm(&self, collective: Collective, name: Name) -> bool {
        self.algorithms.allows(collective, name as usize)
    }

    pub(crate) fn protocols(&self, collective: Collective) -> Vec<Protocol> {
        let [ll, ll128, simple] = [0, 1, 2].map(|index| self.protocols.allows(collective, index));
        simple.then_some(Protocol::Staged).into_iter().chain((ll || ll128).then_some(Protocol::Packets)).collect()
    }

    /// The rings for a host of so many ranks. As in RCCL, trees override them.
    pub(crate) fn rings(&self, topology: &Topology, ranks: usize) -> impl Iterator<Item = &[usize]> {
        let rings = self.rings.as_ref().filter(|_| !self.has_trees_for(topology));
        rings.into_iter().flatten().map(Vec::as_slice).filter(move |ring| ring.len() == ranks)
    }

    /// The trees for a host of so many ranks.
    pub(crate) fn trees(&self, ranks: usize) -> impl Iterator<Item = &Tree> {
        self.trees.iter().flatten().filter(move |tree| tree.size() == ranks)
    }

    /// How many ranks of such a host are the root of a tree.
    pub(crate) fn tree_roots(&self, ranks: usize) -> usize {
        self.trees(ranks).map(Tree::root).collect::<BTreeSet<_>>().len()
    }

    /// A ring concerns only its host, so it is enough that some host has one.
    pub(crate) fn has_rings_for(&self, topology: &Topology) -> bool {
        topology.host_sizes().iter().any(|&ranks| self.rings(topology, ranks).next().is_some())
    }

    /// The trees' roots stand for their hosts on the network, so every host needs one.
    pub(crate) fn has_trees_for(&self, topology: &Topology) -> bool {
        topology.host_sizes().iter().all(|&ranks| self.trees(ranks).next().is_some())
    }

    pub(crate) fn remarks(&self, topology: &Topology) -> Vec<String> {
        let sizes = || topology.host_sizes().iter().copied();
        let mut remarks = Vec::new();
        match sizes().find(|&ranks| self.trees(ranks).next().is_none()) {
            _ if self.trees.is_none() => {}
            Some(ranks) => remarks.push(format!("RCCL_TREES is not used: it has no tree for a host of {ranks} ranks")),
            None => remarks.push("RCCL_TREES shapes only the double tree of an all-reduce".into()),
        }
        if self.rings.is_some() && self.has_trees_for(topology) {
            remarks.push("NCCL_RINGS is not used: RCCL_TREES overrides it".into());
        } else if self.rings.is_some() {
            let unserved = sizes().filter(|&ranks| self.rings(topology, ranks).next().is_none());
            remarks.extend(unserved.map(|ranks| format!("NCCL_RINGS has no usable ring for a host of {ranks} ranks")));
        }
        remarks
    }
}

fn read<T>(
    lookup: impl Fn(&str) -> Result<Option<(String, Source)>>,
    name: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    let Some((text, source)) = lookup(name)?.filter(|(text, _)| !text.trim().is_empty()) else { return Ok(None) };
    let text = text.trim();
    parse(text).map(Some).map_err(|fault| {
        let shown =
            text.char_indices().nth(QUOTED_CHARS).map_or(text.into(), |(end, _)| format!("{}...", &text[..end]));
        let place = if source == Source::Environment { String::new() } else { format!(" ({source})") };
        error!(InvalidUsage, "{name}={shown} is not valid{place}: {fault}")
    })
}
