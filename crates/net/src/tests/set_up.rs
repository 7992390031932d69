//! Sessions, on one host and on several.
//!
//! An id whose maker seems to be elsewhere, with a hub of another name on each pretended host, needs no namespaces:
//! the hubs then find each other over loopback.

use std::iter;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use oxccl_core::{Error, ErrorKind, Exchange, Result, error};
use rustix::event::PollFlags;
use serde::de::DeserializeOwned;

use super::{LOOPBACK, new_id, settings};
use crate::contact::Place;
use crate::door::{Entrance, Seeker};
use crate::excuse::Excuses;
use crate::greeting::Greeting;
use crate::id::Venue;
use crate::link::Link;
use crate::matchmaker::{self, Answer, Request};
use crate::message::Message;
use crate::socket::{TICK, ready};
use crate::uplink::Uplink;
use crate::{Contact, Port, Session, UniqueId, dial, excuse, listeners};

/// Host 0 is the maker's.
fn on_host(id: &UniqueId, host: usize) -> UniqueId {
    match id.venue() {
        Venue::Maker(contact) if host > 0 => {
            id.at(&Venue::Maker(Contact { place: Place(host.to_le_bytes()), ..contact }))
        }
        _ => *id,
    }
}

fn open(id: &UniqueId, rank: usize, size: usize) -> Result<Session> {
    Session::open(id, rank, size, &settings(&[LOOPBACK]), Arc::new(|_| Ok(())))
}

/// Gives whether the session was local, and its id.
fn attend(id: UniqueId, rank: usize, size: usize) -> JoinHandle<Result<(bool, UniqueId)>> {
    let gather = move |session: &mut Session| {
        for len in [1, 3000] {
            let part = |rank: usize| format!("{rank:len$}");
            assert_eq!(session.all_gather(&part(rank))?, (0..size).map(part).collect::<Vec<_>>());
        }
        Ok((session.is_local(), session.id()))
    };
    thread::spawn(move || open(&id, rank, size)?.conduct(gather).map(|(facts, _)| facts))
}

fn errors<T: std::fmt::Debug>(ranks: impl IntoIterator<Item = JoinHandle<Result<T>>>) -> Vec<Error> {
    ranks.into_iter().collect::<Vec<_>>().into_iter().map(|rank| rank.join().unwrap().unwrap_err()).collect()
}

#[test]
fn ranks_meet_in_trees_of_any_shape() {
    for (size, hosts) in [(1, 1), (2, 1), (2, 2), (7, 3), (40, 40), (70, 1), (80, 2)] {
        let id = new_id();
        let ranks: Vec<_> = (0..size).map(|rank| attend(on_host(&id, rank % hosts), rank, size)).collect();
        for rank in ranks {
            assert_eq!(rank.join().unwrap().map(|(is_local, _)| is_local), Ok(hosts == 1), "{size} on {hosts}");
        }
    }
}

#[test]
fn derived_ids_serve_hosts_that_are_not_the_makers() {
    let id = new_id();
    let ranks: Vec<_> =
        (0..6).map(|it| attend(on_host(&id.derive("a", it as u64 / 2), 1 + it % 2), it % 2, 2)).collect();
    ranks.into_iter().for_each(|rank| assert!(!rank.join().unwrap().unwrap().0));
}

#[test]
fn only_other_hosts_need_the_maker() {
    let gone = Port::open([0; 32], &settings(&[LOOPBACK])).unwrap().contact().clone();
    let id = new_id().at(&Venue::Maker(gone));
    let early = attend(id, 0, 2);
    thread::sleep(2 * TICK);
    assert!([attend(id, 1, 2), early].map(|rank| rank.join().unwrap().unwrap().0) == [true; 2]);
    let error = &errors([attend(on_host(&id, 1), 1, 2)])[0];
    assert!(error.message().starts_with("rank 1 cannot reach the process that made the unique id"), "{error}");
    assert!(error.message().contains("127.0.0.1:"), "{error}");
}

#[test]
fn a_rank_that_ends_or_fails_is_named_to_all() {
    for (hosts, failure) in [1, 2, 3].into_iter().flat_map(|it| [(it, None), (it, Some(error!(System, "no memory")))]) {
        let id = new_id();
        let start = |rank| thread::spawn(move || open(&on_host(&id, rank % hosts), rank, 3)?.conduct(Session::barrier));
        let others = [start(0), start(1)];
        let mut culprit = open(&on_host(&id, 2 % hosts), 2, 3).unwrap();
        culprit.barrier().unwrap();
        let expected = match &failure {
            Some(error) => (culprit.fail(error), "rank 2 failed during set-up: no memory").1,
            None => (drop(culprit), "rank 2 ended during set-up").1,
        };
        assert_eq!(errors(others), vec![error!(Remote, "{expected}"); 2]);
    }
}

#[test]
fn a_hub_that_fails_as_it_joins_its_parent_passes_on_the_cause() {
    let (id, cause) = (new_id(), error!(Remote, "rank 2 ended during set-up"));
    // The parent is played by hand, so that the child fails before it has heard that it is accepted.
    let parent = Seeker { id: on_host(&id, 1), greeting: Greeting::new(1, 3), settings: settings(&[LOOPBACK]).socket };
    let mut entrance = Entrance::new(Port::open_tcp(parent.key(), &parent.settings).unwrap(), &parent);
    let mut dialling = matchmaker::dial(&parent.id, &[], &parent.settings).unwrap().unwrap();
    let socket = iter::repeat_with(|| dialling.advance(TICK).unwrap()).flatten().next().unwrap();
    let mut visit = Link::new(socket, 0, parent.settings.silence_timeout).unwrap();
    visit.send(&Request::CheckIn { rank: 1, contact: entrance.port.contact().clone() }).unwrap();
    assert_eq!(next_message(&mut visit), Ok(Answer::First));

    let mut child = Uplink::new(&Seeker { id: on_host(&id, 2), greeting: Greeting::new(0, 3), ..parent }).unwrap();
    let (mut own_entrance, mut excuses) = (None, Excuses::default());
    let mut claim = loop {
        assert!(child.advance(&mut own_entrance, &mut excuses).unwrap().is_none());
        if let Some(claim) = entrance.claims(&mut excuses).unwrap().pop() {
            break claim;
        }
        thread::sleep(Duration::from_millis(1));
    };
    child.report(cause.clone(), Duration::ZERO);
    assert!(matches!(next_message(&mut claim.link), Ok(Message::Failed(told)) if told == cause));
}

fn next_message<T: DeserializeOwned>(link: &mut Link) -> Result<T> {
    loop {
        ready([link.event()], TICK)?;
        if let Some(message) = link.receive_as()? {
            return Ok(message);
        }
    }
}

#[test]
fn a_failure_is_kept_for_hosts_that_come_later() {
    for (first, second) in [(0, 1), (1, 0), (1, 2)] {
        // With an address list of its own, it shares its matchmaker with no other test's ids.
        let id = UniqueId::made_with(&settings(&[LOOPBACK, ("NCCL_SOCKET_FAMILY", "AF_INET")]).socket).unwrap();
        open(&on_host(&id, first), 0, 2).unwrap().fail(&error!(System, "no memory"));
        let expected = error!(Remote, "rank 0 failed during set-up: no memory");
        assert_eq!(errors([attend(on_host(&id, second), 1, 2)]), [expected], "{first} then {second}");
    }
}

#[test]
fn bad_claims_on_other_hosts_are_named_to_all() {
    let cases =
        [([(0, 3), (1, 3), (1, 3)], "rank 1 is claimed twice"), ([(0, 3), (1, 3), (2, 4)], "disagree on nranks")];
    let started = cases.map(|(claims, text)| {
        let id = new_id();
        let start = |(host, (rank, size))| attend(on_host(&id, host), rank, size);
        (claims.into_iter().enumerate().map(start).collect::<Vec<_>>(), text)
    });
    for (ranks, text) in started {
        for error in errors(ranks) {
            assert!(error.kind() == ErrorKind::InvalidArgument && error.message().contains(text), "{error:?}");
        }
    }
}

#[test]
fn a_late_claim_from_another_host_is_refused() {
    let id = new_id();
    for rank in [attend(on_host(&id, 1), 0, 2), attend(on_host(&id, 2), 1, 2)] {
        rank.join().unwrap().unwrap();
    }
    for error in errors([0, 3].map(|host| attend(on_host(&id, host), 1, 2))) {
        assert_eq!(error, error!(InvalidArgument, "rank 1 is claimed twice: this unique id has already been used"));
    }
}

#[test]
fn a_rank_that_never_comes_is_named_on_every_host() {
    let id = new_id();
    let patient = [attend(id, 0, 5), attend(on_host(&id, 1), 1, 5), attend(on_host(&id, 2), 4, 5)];
    let impatient = settings(&[LOOPBACK, ("OXCCL_TIMEOUT", "3")]);
    let session = Session::open(&on_host(&id, 2), 2, 5, &impatient, Arc::new(|_| Ok(()))).unwrap();
    let error = session.conduct(|_| Ok(())).unwrap_err();
    assert!(error.kind() == ErrorKind::Timeout && error.message().contains("for rank 3 in set-up"), "{error:?}");
    assert_eq!(errors(patient), vec![error; 3]);
}

#[test]
fn an_address_serves_one_communicator_after_another_and_is_then_freed() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let socket = settings(&[("NCCL_COMM_ID", &address)]).socket;
    let id = UniqueId::for_job("", socket.comm_id.as_ref(), &socket).unwrap();
    let error = open(&id, 0, 2).map(drop).unwrap_err();
    assert!(error.message().starts_with(&format!("rank 0 cannot listen at NCCL_COMM_ID={address}")), "{error}");
    drop(taken);

    let thrice = |rank| thread::spawn(move || [(); 3].map(|()| attend(id, rank, 2).join().unwrap().unwrap().1));
    let [one, zero] = [thrice(1), thrice(0)].map(|rank| rank.join().unwrap());
    assert!(zero == one && zero[0] != zero[1] && zero[0] != id);
    TcpListener::bind(address).unwrap();
}

/// Spelled out, since it is what versions that do not exist yet will send.
fn greeting_of_version_999(rank: u8, size: u8) -> Vec<u8> {
    [&[0xe7, 3, 0, 0, rank, 0, 0, 0, size, 0, 0, 0][..], b"and more"].concat()
}

#[test]
fn a_member_of_another_version_is_named_to_all() {
    let id = UniqueId::local().unwrap();
    let hub = open(&id, 0, 3).unwrap();
    let ranks = [thread::spawn(move || hub.conduct(|_| Ok((true, id))).map(|(facts, _)| facts)), attend(id, 1, 3)];
    let label = greeting_of_version_999(2, 3);
    let stranger = dial(&id.hub(), id.key("set-up"), &label, true, &settings(&[]), &|| Ok(())).unwrap();
    assert_eq!(stranger.receive(12, None, &|| Ok(())).unwrap().0[4..], [0, 0, 0, 0, 3, 0, 0, 0]);
    for error in errors(ranks) {
        assert!(error.message().contains("rank 2 speaks wire version 999, but rank 0 speaks"), "{error}");
        assert_eq!(error.kind(), ErrorKind::Mismatch);
    }
}

#[test]
fn a_hub_of_another_version_is_named() {
    let id = UniqueId::local().unwrap();
    let mut hub = Port::with(id.key("set-up"), id.hub(), vec![listeners::near(&id.hub()).unwrap()]).unwrap();
    let member = attend(id, 1, 2);
    let (socket, _) = loop {
        assert_eq!(ready([(hub.as_fd(), PollFlags::IN)], Duration::from_secs(30)), Ok(vec![true]));
        if let Some(proven) = hub.accept().unwrap().pop() {
            break proven;
        }
    };
    socket.send(&greeting_of_version_999(0, 2), None, None, &|| Ok(())).unwrap();
    let error = &errors([member])[0];
    assert!(error.message().starts_with("ranks have different versions of oxccl: rank 1 speaks"), "{error}");
    assert!(error.message().ends_with("but rank 0 speaks 999"), "{error}");
}

fn stay_away(id: &UniqueId, rank: usize, size: usize) {
    let watch: crate::Watch = Arc::new(|_| Ok(()));
    excuse(id, (rank, size), &error!(InvalidArgument, "{}", "it has no GPU. ".repeat(50)), &watch);
}

#[track_caller]
fn assert_excused(errors: Vec<Error>, rank: usize) {
    let expected = format!("rank {rank} failed during set-up: it has no GPU");
    assert!(errors.iter().all(|error| error.message().starts_with(&expected)), "{errors:?}");
}

#[test]
fn an_excuse_reaches_every_host_and_every_latecomer() {
    for (hosts, is_early) in [(1, true), (1, false), (2, true), (2, false), (4, true), (4, false)] {
        let id = new_id();
        let start = |rank: usize| attend(on_host(&id, rank % hosts), rank, 4);
        let before = Vec::from_iter((0..3).filter(|_| !is_early).map(start));
        thread::sleep(TICK);
        stay_away(&on_host(&id, 3 % hosts), 3, 4);
        assert_excused(errors(before.into_iter().chain((0..3).filter(|_| is_early).map(start))), 3);
        // The hub that failed may still be telling the matchmaker.
        thread::sleep(TICK);
        assert_excused(errors([start(0)]), 3);
    }
}

#[test]
fn an_excuse_spoils_no_later_set_up_at_its_address() {
    // The others go on without rank 1, whether or not they have tried with it, or another takes its place.
    for (has_tried, size) in [(false, 2), (true, 2), (true, 3)] {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let socket = settings(&[("NCCL_COMM_ID", &address)]).socket;
        let job = format!("stale excuse {}", std::process::id());
        let id = UniqueId::for_job(&job, socket.comm_id.as_ref(), &socket).unwrap();
        stay_away(&id, 1, 3);
        if has_tried {
            assert_excused(errors([0, 2].map(|rank| attend(id, rank, 3))), 1);
        }
        let mut ranks = Vec::from_iter((0..size).filter(|&rank| rank != 1).map(|rank| attend(id, rank, size)));
        // Longer than an excuse lets ranks wait.
        thread::sleep(Duration::from_millis(1200));
        assert!(!ranks[0].is_finished(), "{size} ranks: {:?}", ranks.remove(0).join());
        ranks.push(attend(id, 1, size));
        ranks.into_iter().for_each(|rank| _ = rank.join().unwrap().unwrap());
    }
}

#[test]
fn an_excuse_needs_no_maker() {
    let free = || TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    for (address, rank) in [(String::new(), 1), (free(), 1), (free(), 0)] {
        let socket = settings(&[("NCCL_COMM_ID", &address)]).socket;
        let job = format!("excuse {}", std::process::id());
        let id = UniqueId::for_job(&job, socket.comm_id.as_ref(), &socket).unwrap();
        stay_away(&id, rank, 2);
        assert_excused(errors([attend(id, 1 - rank, 2)]), rank);
        let second_tries = [0, 1].map(|rank| attend(id, rank, 2));
        second_tries.into_iter().for_each(|rank| _ = rank.join().unwrap().unwrap());
    }
}
