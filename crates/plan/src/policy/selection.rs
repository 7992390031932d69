//! The syntax of `NCCL_ALGO` and `NCCL_PROTO`: entries joined by `;`, each `[function:][^]name,name...`.

use oxccl_core::Collective::{self, *};

const FUNCTION_NAMES: &[&str] = &["Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce"];
const FUNCTIONS: [Collective; 5] = [Broadcast, Reduce, AllGather, ReduceScatter, AllReduce];

/// For each function, a bit for each name that is left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Selection([u8; FUNCTIONS.len()]);

impl Selection {
    pub fn parse(text: &str, names: &[&str]) -> Result<Self, String> {
        let mut selection = Self::default();
        for (index, entry) in pieces(text, ';').enumerate() {
            let (functions, list) = match entry.split_once(':') {
                Some((function, list)) => {
                    let function = find(function.trim(), FUNCTION_NAMES)?;
                    (function..function + 1, list.trim())
                }
                None if index == 0 => (0..FUNCTIONS.len(), entry),
                None => return Err(format!("only the first entry may lack a function, as `{entry}` does")),
            };
            let (is_inverted, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
            let named = pieces(list, ',').try_fold(0u8, |bits, word| find(word, names).map(|name| bits | 1 << name))?;
            if named == 0 {
                return Err(format!("`{entry}` names nothing"));
            }
            selection.0[functions].fill(if is_inverted { named } else { !named });
        }
        Ok(selection)
    }

    /// Collectives that the syntax has no word for are never restricted.
    pub fn allows(self, collective: Collective, name: usize) -> bool {
        FUNCTIONS.iter().position(|&it| it == collective).is_none_or(|function| self.0[function] >> name & 1 == 0)
    }
}

/// As in NCCL, a separator too many does no harm.
fn pieces(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).map(str::trim).filter(|piece| !piece.is_empty())
}

fn find(word: &str, names: &[&str]) -> Result<usize, String> {
    let found = names.iter().position(|name| name.eq_ignore_ascii_case(word));
    found.ok_or_else(|| format!("`{word}` is not one of {}", names.join(", ")))
}
