//! The messages that `docs/troubleshooting.md` quotes must be the product's.

use std::fs;
use std::path::Path;

/// The text of the sources under `path`, without their tests and comments, and with broken strings joined.
fn source(path: &Path) -> String {
    // The doctor and the stress program quote messages too.
    if path.file_stem().is_some_and(|stem| stem == "tests" || stem == "doctor" || stem == "stress") {
        return String::new();
    }
    if let Ok(entries) = fs::read_dir(path) {
        return entries.map(|entry| source(&entry.unwrap().path())).collect();
    }
    let is_source = path.extension().is_some_and(|extension| extension == "rs" || extension == "py");
    let text = if is_source { fs::read_to_string(path).unwrap() } else { String::new() };
    let lines = text.lines().map(str::trim).take_while(|line| *line != "mod tests {");
    let code = lines.filter(|line| !line.starts_with("//"));
    code.map(|line| line.strip_suffix('\\').map_or(format!("{line}\n"), Into::into)).collect()
}

/// A cell's code spans. Those with a backtick in them have two at each end.
fn quotations(cell: &str) -> impl Iterator<Item = &str> {
    cell.split(if cell.contains("``") { "``" } else { "`" }).skip(1).step_by(2)
}

#[test]
fn every_quoted_message_is_in_the_source() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let source = source(&root.join("crates")) + &source(&root.join("python"));
    let page = fs::read_to_string(root.join("docs/troubleshooting.md")).unwrap();
    let cells = page.lines().filter(|line| line.starts_with("| `")).map(|row| row.split('|').nth(1).unwrap());
    let parts = Vec::from_iter(cells.flat_map(quotations).flat_map(|message| message.split("...")).map(str::trim));
    let unknown = Vec::from_iter(parts.iter().filter(|part| !source.contains(**part)));
    assert!(parts.len() > 100 && unknown.is_empty(), "no message has {unknown:#?}");
}
