//! A file as a tree of elements, within limits that keep a wrong file from costing much time, memory or stack.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Display;
use std::path::Path;

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

const MAX_BYTES: usize = 1 << 20;
const MAX_ELEMENTS: usize = 4096;
pub const MAX_DEPTH: usize = 32;
const MAX_VALUE_BYTES: usize = 4096;

/// The error is a reason, which the caller puts after the file's name.
pub type Parsed<T> = Result<T, String>;

#[derive(Default)]
pub struct Element {
    pub name: String,
    pub children: Vec<Element>,
    attributes: BTreeMap<String, String>,
    line: usize,
}

impl Element {
    /// A nameless element that holds those of the file.
    pub fn load(path: &Path) -> Parsed<Self> {
        let bytes = oxccl_core::read_file(path, MAX_BYTES).map_err(|cause| format!("cannot read it: {cause}"))?;
        Self::parse(&oxccl_core::settings::decode(&bytes))
    }

    fn parse(text: &str) -> Parsed<Self> {
        let mut reader = Reader::from_str(text);
        let lines = Vec::from_iter(text.match_indices('\n').map(|(offset, _)| offset as u64));
        let line_at = |offset| lines.partition_point(|&end| end < offset) + 1;
        let (mut current, mut open, mut count) = (Self::default(), Vec::new(), 0);
        loop {
            let line = line_at(reader.buffer_position());
            let fault = |why: &dyn Display| format!("line {line}: {why}");
            let event = reader.read_event().map_err(|why| fault(&root_cause(&why)))?;
            if let Event::Start(tag) | Event::Empty(tag) = &event {
                count += 1;
                if count > MAX_ELEMENTS || open.len() == MAX_DEPTH {
                    return Err(fault(&format!("there can be {MAX_ELEMENTS} elements, at most {MAX_DEPTH} deep")));
                }
                open.push(std::mem::replace(&mut current, Self::new(tag, line).map_err(|why| fault(&why))?));
            }
            match event {
                Event::End(_) | Event::Empty(_) => {
                    let parent = open.pop().ok_or_else(|| fault(&"this closes no element"))?;
                    let closed = std::mem::replace(&mut current, parent);
                    current.children.push(closed);
                }
                Event::Text(stray) if !stray.trim().is_empty() => {
                    let line = line + stray[..stray.len() - stray.trim_start().len()].matches('\n').count();
                    return Err(format!("line {line}: expected an element, not text"));
                }
                Event::Eof if open.is_empty() => return Ok(current),
                Event::Eof => return Err(current.fault("is never closed")),
                _ => {}
            }
        }
    }

    fn new(tag: &BytesStart<'_>, line: usize) -> Parsed<Self> {
        let mut attributes = BTreeMap::new();
        for attribute in tag.attributes().with_checks(false) {
            let attribute = attribute.map_err(|why| root_cause(&why))?;
            let value = attribute.normalized_value(XmlVersion::Implicit1_0).map_err(|why| root_cause(&why))?;
            let name = attribute.key.into_inner();
            if value.len() > MAX_VALUE_BYTES {
                return Err(format!("a value has more than {MAX_VALUE_BYTES} bytes"));
            }
            if attributes.insert(name.to_owned(), value.trim().to_owned()).is_some() {
                return Err(format!("{name} is given twice"));
            }
        }
        Ok(Self { name: tag.name().into_inner().to_owned(), children: Vec::new(), attributes, line })
    }

    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    /// An attribute, unless it is empty, as NCCL leaves those that it could not find out.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.attributes.get(name).map(String::as_str).filter(|text| !text.is_empty())
    }

    pub fn optional<T>(&self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Parsed<Option<T>> {
        let parsed =
            |text| parse(text).ok_or_else(|| self.fault(&format!("has {name}=\"{text}\": expected {expected}")));
        self.text(name).map(parsed).transpose()
    }

    pub fn required<T>(&self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Parsed<T> {
        self.optional(name, expected, parse)?.ok_or_else(|| self.fault(&format!("has no {name}")))
    }

    pub fn fault(&self, what: &str) -> String {
        format!("line {}: <{}> {what}", self.line, self.name)
    }
}

/// The parser's outer errors say only that the XML is bad.
fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
