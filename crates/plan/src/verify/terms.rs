//! Expressions over the ranks' inputs. Each is stored once, so equal ones have equal numbers.

use std::collections::HashMap;

pub type Term = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// An element of this rank's input.
    Input(u32),
    /// An element of the part that its cell stands for. Naming no rank lets a gathered buffer be one run.
    Part,
    /// Times this rank's scalar.
    Scaled(Term, u32),
    Combined(Term, Term),
    /// Times two to this power.
    Shifted(Term, i8),
    Divided(Term),
    /// Plus this rank's bias.
    Biased(Term, u32),
    Rounded(Term),
}

#[derive(Default)]
pub struct Terms {
    nodes: Vec<Node>,
    numbers: HashMap<Node, Term>,
}

impl Terms {
    pub fn make(&mut self, node: Node) -> Term {
        match node {
            Node::Shifted(term, 0) => term,
            Node::Rounded(term) if matches!(self.node(term), Node::Input(_) | Node::Part | Node::Rounded(_)) => term,
            _ => *self.numbers.entry(node).or_insert_with(|| {
                self.nodes.push(node);
                self.nodes.len() as Term - 1
            }),
        }
    }

    /// `wrap(term)` if `condition` holds, else `term`.
    pub fn make_if(&mut self, condition: bool, term: Term, wrap: impl Fn(Term) -> Node) -> Term {
        if condition { self.make(wrap(term)) } else { term }
    }

    /// Combines `terms` in the fixed order.
    pub fn tree(&mut self, terms: &[Term]) -> Term {
        if let [only] = terms {
            return *only;
        }
        let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
        let node = Node::Combined(self.tree(left), self.tree(right));
        self.make(node)
    }

    pub fn node(&self, term: Term) -> Node {
        self.nodes[term as usize]
    }
}
