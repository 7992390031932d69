//! The syntax of `nccl.conf`. It takes what NCCL does, and also what editors and shell habits make of such a file.

/// A line that sets one of NCCL's, RCCL's or our variables.
#[derive(Debug, PartialEq)]
pub struct Assignment {
    pub line: usize,
    pub name: String,
    /// Or what is wrong with the line, which matters only if the variable does.
    pub value: Result<String, &'static str>,
}

/// Other lines are passed over, as NCCL's would mean nothing to it either.
pub fn parse(bytes: &[u8]) -> Vec<Assignment> {
    let text = decode(bytes).replace("\r\n", "\n");
    text.split(['\n', '\r']).zip(1..).filter_map(|(text, line)| assignment(text, line)).collect()
}

pub fn is_ours(name: &str) -> bool {
    ["NCCL_", "RCCL_", "OXCCL_"].iter().any(|prefix| name.starts_with(prefix))
}

/// What is inside the quotes that `text` opens with, and what follows them.
pub fn quoted(text: &str) -> Option<(&str, &str)> {
    QUOTES.iter().find_map(|&(open, close)| text.strip_prefix(open)?.split_once(close))
}

const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];

/// The text of a file that a user wrote, in UTF-8 or UTF-16.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // Joining two files leaves a byte-order mark in the middle, and DOS ends a file with a control-Z.
    text.replace(['\u{feff}', '\u{1a}', '\0'], "")
}

fn assignment(text: &str, line: usize) -> Option<Assignment> {
    let text = text.trim();
    let text = text.strip_prefix("export").filter(|rest| rest.starts_with(char::is_whitespace)).unwrap_or(text).trim();
    let (name, rest) = text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()));
    let name = Some(name.to_ascii_uppercase()).filter(|name| is_ours(name))?;
    let value = match rest.trim_start().strip_prefix('=') {
        Some(value) => unquoted(value),
        // A shell's `export NAME`.
        None if uncommented(rest).is_empty() => return None,
        None => Err("expected NAME=value"),
    };
    Some(Assignment { line, name, value: value.map(str::to_owned) })
}

fn unquoted(value: &str) -> Result<&str, &'static str> {
    match quoted(value.trim_start()) {
        Some((inside, rest)) if uncommented(rest).is_empty() => Ok(inside),
        Some(_) => Err("text follows the closing quote"),
        None if QUOTES.iter().any(|quote| value.trim_start().starts_with(quote.0)) => Err("the quote is not closed"),
        None => Ok(uncommented(value)),
    }
}

/// As in a shell, a `#` inside a word is no comment, and a `;` may end the line.
fn uncommented(text: &str) -> &str {
    let comment = text.match_indices('#').find(|&(at, _)| text[..at].ends_with(char::is_whitespace));
    text[..comment.map_or(text.len(), |(at, _)| at)].trim().trim_end_matches(';').trim_end()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(line: &str) -> Result<String, &'static str> {
        let [assignment] = parse(line.as_bytes()).try_into().unwrap();
        assert_eq!(assignment.name, "NCCL_X");
        assignment.value
    }

    #[test]
    fn lines_are_read_as_people_write_them() {
        for (line, expected) in [
            ("NCCL_X=a", "a"),
            ("\t export  NCCL_X = a b \u{a0}", "a b"),
            ("nccl_x=a", "a"),
            ("NCCL_X==eth0", "=eth0"),
            ("NCCL_X=^=eth0,eth1", "^=eth0,eth1"),
            ("NCCL_X=a # why", "a"),
            ("NCCL_X= # nothing", ""),
            ("NCCL_X=a#b", "a#b"),
            ("NCCL_X=a;b;", "a;b"),
            ("NCCL_X=\" a # b \" # why", " a # b "),
            ("NCCL_X='it is \"a\"'", "it is \"a\""),
            ("NCCL_X=“a”", "a"),
        ] {
            assert_eq!(value(line).as_deref(), Ok(expected), "{line}");
        }
    }

    #[test]
    fn a_line_that_cannot_be_understood_is_not_guessed_at() {
        for line in ["NCCL_X a", "NCCL_X: a", "NCCL_X=\"a", "NCCL_X='a' b"] {
            assert!(value(line).is_err(), "{line}");
        }
    }

    #[test]
    fn other_lines_are_passed_over() {
        assert_eq!(parse(b"# NCCL_X=a\n  #NCCL_X=a\n; NCCL_X=a\n[nccl]\nFI_PROVIDER=efa\nexport NCCL_X\n\xe9\n"), []);
    }

    #[test]
    fn encodings_and_line_ends_make_no_difference() {
        let text = "# é\n\nNCCL_X=a\nNCCL_Y=b";
        let expected = parse(text.as_bytes());
        assert_eq!(expected[1], Assignment { line: 4, name: "NCCL_Y".into(), value: Ok("b".into()) });
        for end in ["\n", "\r\n", "\r"] {
            for mark in ["", "\u{feff}"] {
                let text = format!("{mark}{}{end}", text.replace('\n', end));
                assert_eq!(parse(text.as_bytes()), expected);
                for unit in [u16::to_le_bytes, u16::to_be_bytes] {
                    assert_eq!(parse(&text.encode_utf16().flat_map(unit).collect::<Vec<_>>()), expected);
                }
            }
        }
        assert_eq!(value("\u{feff}NCCL_X=a").as_deref(), Ok("a"));
    }
}
