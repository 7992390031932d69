//! The fuzzer's entry: all that is read until the ranks have met. Nothing here resolves or dials what it has read.

use std::io;
use std::sync::{Arc, LazyLock};

use oxccl_core::settings::Terms;
use oxccl_core::{Patience, Settings};
use oxccl_fuzzing::Input;

use crate::door::Seeker;
use crate::excuse::Excuse;
use crate::greeting::Greeting;
use crate::id::Venue;
use crate::launch::{Variables, pmi};
use crate::link::Link;
use crate::matchmaker::desk::{Desk, Visitor};
use crate::matchmaker::{Answer, Request};
use crate::message::Message;
use crate::proof::{Challenge, Credentials, Hello};
use crate::tree::Tree;
use crate::wait::SetUpWait;
use crate::{Launch, Socket, UniqueId, Watch};

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings::parse(|_| None).unwrap());

/// The first byte chooses the parser.
pub fn run(bytes: &[u8]) {
    let (mut input, parsers) = (Input(bytes), [id, first_words, messages, exchange, matchmaker, pmi, launcher]);
    parsers[input.below(parsers.len())](input);
}

fn id(mut input: Input) {
    let _ = String::from_utf8_lossy(input.0).parse::<UniqueId>();
    let _ = UniqueId::from_bytes(input.0);
    // No fuzzer guesses a checksum.
    let Ok(id) = UniqueId::from_bytes(UniqueId::sealed(input.array()).as_bytes()) else { return };
    for id in [id, id.derive("fuzz", 1), id.for_launch(1), id.localized(), id.renewed(&[1])] {
        assert_eq!(id.to_string().parse(), Ok(id));
    }
    Input(&postcard::to_stdvec(&id.venue()).unwrap()).value::<Venue>().unwrap();
}

/// No proof is found without the key, no excuse passes for a greeting, and a greeting is of a rank that can exist.
fn first_words(Input(bytes): Input) {
    let (credentials, hello) = (Credentials { key: [1; 32], name: [2; 8] }, Hello::new().unwrap());
    assert_eq!(hello.answer(&credentials, bytes, &[]), None);
    let challenge = Challenge::new(bytes).or_else(|| Challenge::new(&hello.to_bytes())).unwrap();
    assert_eq!(challenge.check(&credentials, bytes), None);
    if let Some(excuse) = Excuse::from_label(bytes) {
        assert!(Greeting::from_bytes(bytes).is_none() && Excuse::from_label(&excuse.to_label()) == Some(excuse));
    }
    if let Some((greeting, rest)) = Greeting::from_bytes(bytes) {
        assert!(greeting.rank < greeting.size && [&greeting.to_bytes(), rest].concat() == bytes);
        let ours = Greeting::new(0, 2);
        assert_eq!(Greeting::check(&ours, &greeting).is_ok(), Greeting::check(&greeting, &ours).is_ok());
    }
}

fn messages(mut input: Input) {
    Input::value::<Answer>(&mut { input });
    if let Some(terms) = Input::value::<Terms>(&mut { input }) {
        let compare = |one, other| Terms::compare([(0, one), (1, other)]).is_ok();
        assert_eq!(compare(&terms, &SETTINGS.terms), compare(&SETTINGS.terms, &terms));
    }
    if let Some(Message::Missing(missing)) = input.value() {
        assert!(!missing.to_string().is_empty());
    }
}

/// A rank hears the bytes from its parent or from a child. It ends, with an error or with one part for each rank.
fn exchange(mut input: Input) {
    let (size, is_parent) = (2 + input.below(4), input.flag());
    let (greeting, watch): (_, Watch) = (Greeting::new(1, size), Arc::new(|_| Ok(())));
    let wait = || SetUpWait::new(1, Patience::new(&SETTINGS), &watch);
    let seeker = Seeker { id: UniqueId::local().unwrap(), greeting, settings: SETTINGS.socket.clone() };
    let [ours, theirs] = Socket::pair().unwrap();
    let _ = rustix::io::write(theirs, input.0);
    let link = Link::new(ours, 0, SETTINGS.socket.silence_timeout).unwrap();
    let mut tree = Tree::join(seeker, &mut wait()).unwrap();
    tree.adopt(if is_parent { link.expecting_answer_to(greeting) } else { link }, is_parent);
    while let Ok((parts, _)) = tree.exchange(b"own".into(), None, wait()) {
        assert!(parts.len() == size && (is_parent || parts[1] == b"own"));
    }
}

/// Whoever checks in gets one answer, and a parent is a hub that came earlier.
fn matchmaker(mut input: Input) {
    let (mut desk, mut hubs) = (Desk::new(input.flag()), Vec::new());
    loop {
        let (number, topic) = (input.below(4) as u64, [input.below(2) as u8; 16]);
        let (visitor, Some(request)) = (Visitor { number, is_near: number == 0 }, input.value()) else { return };
        let hub = if let Request::CheckIn { rank, contact } = &request { Some((*rank, contact.clone())) } else { None };
        let answers = desk.hear(visitor, topic, request);
        assert!(answers.len() <= 2 && (hub.is_none() || answers.last().is_some_and(|(to, _)| *to == visitor)));
        for (_, answer) in answers {
            if let Answer::Parent { rank, contact } = answer {
                assert!(hubs.contains(&(rank, contact)));
            }
        }
        hubs.extend(hub);
    }
}

fn pmi(mut input: Input) {
    let ours = input.flag().then(|| "text".to_owned());
    if let Ok(text) = pmi::converse(input.0, io::sink(), ours) {
        assert!(String::from_utf8_lossy(input.0).contains(&format!("value={text}")));
    }
}

/// Lines of `NAME=value`.
fn launcher(input: Input) {
    let text = String::from_utf8_lossy(input.0);
    let value = |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    let lookup = |name: &str| value(name).filter(|_| name != "PMI_FD").map(str::to_owned);
    if let Ok(launch) = Launch::read(&Variables(&lookup), &SETTINGS.socket) {
        assert!(launch.rank < launch.size);
    }
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("set_up", run);
}
