//! The syntax of `NCCL_RINGS` and `RCCL_TREES`. A GPU's number is its rank's place in the host.
//!
//! One value may serve hosts of several sizes, so a ring or tree that is well formed but does not have each of
//! 0 to n - 1 once is passed over, as in RCCL.

use oxccl_core::MAX_LOCAL_RANKS;

const MAX_ROUTES: usize = 128;
const MAX_CHILDREN: usize = 3;

/// Rings joined by `|`, such as `N0 0 2 1 3 N1|3 1 2 0`. The NICs are checked and dropped: each rail has its own.
pub fn rings(text: &str) -> Result<Vec<Vec<usize>>, String> {
    Ok(each(text, "rings", ring)?.into_iter().flatten().collect())
}

/// Trees joined by `|`, such as `(0(1(3))(2))`.
pub fn trees(text: &str) -> Result<Vec<Tree>, String> {
    let trees = each(text, "trees", Tree::parse)?;
    Ok(trees.into_iter().filter(|tree| is_permutation(&Vec::from_iter(tree.0.iter().map(|node| node.0)))).collect())
}

fn each<T>(text: &str, what: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    let routes = || text.split('|').filter(|route| !route.is_empty());
    if routes().count() > MAX_ROUTES {
        return Err(format!("there are more than {MAX_ROUTES} {what}"));
    }
    routes().map(parse).collect()
}

fn ring(mut text: &str) -> Result<Option<Vec<usize>>, String> {
    // For each NIC, how many GPUs come before it.
    let (mut gpus, mut nics) = (Vec::new(), Vec::new());
    while let Some(start) = text.find(|c: char| c == 'N' || c.is_ascii_digit()) {
        text = &text[start..];
        if let Some(rest) = text.strip_prefix('N') {
            text = rest;
            number(&mut text)?;
            nics.push(gpus.len());
        } else {
            gpus.push(number(&mut text)?);
        }
        if gpus.len().max(nics.len()) > MAX_LOCAL_RANKS {
            return Err(format!("a ring has more than {MAX_LOCAL_RANKS} GPUs or NICs"));
        }
    }
    let nics_fit = nics.is_empty() || nics == [0, gpus.len()];
    Ok((nics_fit && !gpus.is_empty() && is_permutation(&gpus)).then_some(gpus))
}

/// Takes a number off the front.
fn number(text: &mut &str) -> Result<usize, String> {
    let (digits, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    if digits.is_empty() {
        return Err(expected("a number", rest));
    }
    *text = rest;
    digits.parse::<i32>().map(|number| number as usize).map_err(|_| "a number is too large".into())
}

fn expected(what: &str, rest: &str) -> String {
    rest.chars().next().map_or_else(|| format!("expected {what} at the end"), |c| format!("expected {what}, not `{c}`"))
}

fn is_permutation(gpus: &[usize]) -> bool {
    (0..gpus.len()).all(|gpu| gpus.contains(&gpu))
}

/// Each GPU with its parent, the root first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree(Vec<(usize, Option<usize>)>);

impl Tree {
    fn parse(mut text: &str) -> Result<Self, String> {
        let mut tree = Self(Vec::new());
        tree.subtree(&mut text, None)?;
        if text.is_empty() { Ok(tree) } else { Err(expected("`|` after a tree", text)) }
    }

    fn subtree(&mut self, text: &mut &str, parent: Option<usize>) -> Result<(), String> {
        // This bounds the recursion too.
        if self.size() == MAX_LOCAL_RANKS {
            return Err(format!("a tree has more than {MAX_LOCAL_RANKS} GPUs"));
        }
        *text = text.strip_prefix('(').ok_or_else(|| expected("`(`", text))?;
        let gpu = number(text)?;
        self.0.push((gpu, parent));
        for _ in 0..MAX_CHILDREN {
            if text.starts_with('(') {
                self.subtree(text, Some(gpu))?;
            }
        }
        if text.starts_with('(') {
            return Err(format!("GPU {gpu} has more than {MAX_CHILDREN} subtrees"));
        }
        *text = text.strip_prefix(')').ok_or_else(|| expected("`)`", text))?;
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn root(&self) -> usize {
        self.0[0].0
    }

    pub fn parent(&self, gpu: usize) -> Option<usize> {
        self.0.iter().find(|node| node.0 == gpu)?.1
    }

    pub fn children(&self, gpu: usize) -> impl Iterator<Item = usize> {
        self.0.iter().filter(move |node| node.1 == Some(gpu)).map(|node| node.0)
    }

    /// The most edges above any GPU.
    pub fn depth(&self) -> usize {
        let edges_above = |gpu| std::iter::successors(self.parent(gpu), |&gpu| self.parent(gpu)).count();
        (0..self.size()).map(edges_above).max().unwrap_or(0)
    }

    /// The most children of any GPU.
    pub fn fan(&self) -> usize {
        (0..self.size()).map(|gpu| self.children(gpu).count()).max().unwrap_or(0)
    }
}
