//! Ports that die, and peers that are only late or gone.

use std::thread;
use std::time::Duration;

use oxccl_contract::Event;
use oxccl_core::ErrorKind;
use oxccl_transport::{Key, Troubles};

use super::spy::{self, Fate};
use super::support::*;
use crate::verbs::abi::WRITE;

const PUTS: usize = 12;
const LEN: usize = 40_000;

/// Puts and notes in both directions, between registered and staged memory. `midway` is called while they are under
/// way. Each must end exactly once.
pub fn exchange(pair: &mut Pair, midway: impl FnOnce(&mut Pair)) {
    let make = |side: usize| {
        [Pages::host(PUTS * LEN), if side == 0 { Pages::device(PUTS * LEN) } else { Pages::host(PUTS * LEN) }]
    };
    let (sources, targets) = ([0, 1].map(make), [0, 1].map(make));
    let _held =
        [0, 1].map(|side| [&sources, &targets].map(|pages| pages[side][1].register(&pair.transports[side], [LEN + 5])));
    let place = |pages: &'_ [Pages; 2], kind: usize, index: usize| pages[kind % 2].memory.part(index * LEN, LEN);
    let mut midway = Some(midway);
    for index in 0..PUTS {
        if let Some(midway) = midway.take_if(|_| index == PUTS / 2) {
            midway(pair);
        }
        for side in 0..2 {
            pair.offer(1 - side, Key(0, index as u64), place(&targets[1 - side], index, index)).unwrap();
            pair.put(side, Key(0, index as u64), place(&sources[side], index / 2, index)).unwrap();
            pair.ends[side].channel.note(Key(1, index as u64), &[&[index as u8; 9000]]).unwrap();
        }
        pair.turn().unwrap();
    }
    let events = pair.try_events([3 * PUTS; 2]).unwrap();
    for (side, events) in events.iter().enumerate() {
        let notes = events.iter().filter(|event| matches!(event, Event::Note(..))).cloned();
        assert!(notes.eq((0..PUTS).map(|index| Event::Note(Key(1, index as u64), vec![index as u8; 9000]))));
        let (sent, found) = (sources[1 - side].each_ref().map(Pages::read), targets[side].each_ref().map(Pages::read));
        for index in 0..PUTS {
            let (key, range) = (Key(0, index as u64), index * LEN..(index + 1) * LEN);
            assert!(events.contains(&Event::Landed(key)) && events.contains(&Event::Reusable(key)));
            assert!(
                found[index % 2][range.clone()] == sent[index / 2 % 2][range],
                "put {index} to side {side} differs"
            );
        }
    }
}

#[test]
fn traffic_outlasts_a_port_that_goes_down() {
    in_guest!();
    let link = Link::new();
    // The deadline is many minutes.
    let mut pair = link.pair("NCCL_NET=IB-CAST NCCL_IB_QPS_PER_CONNECTION=2 NCCL_IB_TIMEOUT=25");
    let mut other = link.pair("NCCL_IB_TIMEOUT=25");
    exchange(&mut pair, |_| link.pull());
    spy::take(WRITE);
    exchange(&mut pair, |_| ());
    assert!(spy::take(WRITE).iter().all(|write| write.lane % 2 == 1));

    // Soft-RoCE fails a request that finds the port down. Another NIC would go on trying.
    spy::judge(|chain| if chain[0].lane == 0 { Fate::Dropped } else { Fate::Posted });
    other.ends[0].channel.note(Key(1, 1), &[b"round"]).unwrap();
    assert_eq!(other.try_events([0, 1]).unwrap()[1], [Event::Note(Key(1, 1), b"round".into())]);
}

/// The port stays up, and Soft-RoCE would try for ever.
#[test]
fn traffic_outlasts_a_rail_that_goes_silent() {
    in_guest!();
    let link = Link::new();
    let mut pair = link.pair(IMPATIENT);
    exchange(&mut pair, |pair| {
        assert_eq!(pair.ends[0].channel.troubles(), Troubles::default());
        link.impair("loss 100%");
    });
    let troubles = pair.ends.each_ref().map(|end| end.channel.troubles());
    assert!(troubles.iter().all(|it| it.errors == 1 && it.retries > 0), "{troubles:?}");
}

/// Everything is sent twice, and must be taken once.
#[test]
fn traffic_outlasts_a_rail_that_delivers_and_does_not_confirm() {
    in_guest!();
    for rail in 0..2 {
        spy::judge(|_| Fate::Posted);
        let unconfirmed =
            move |chain: &[spy::Seen]| if chain[0].lane == rail { Fate::Unconfirmed } else { Fate::Posted };
        exchange(&mut Pair::new(TWO_RAILS, [IMPATIENT, ""]), |_| spy::judge(unconfirmed));
    }
}

#[test]
fn a_write_that_a_lost_rail_holds_up_never_arrives() {
    in_guest!();
    const DELAY: Duration = Duration::from_millis(1500);
    let (link, source, target) = (Link::new(), Pages::host(8192), Pages::host(8192));
    let mut pair = link.pair("");
    let _held = [source.register(&pair.transports[0], []), target.register(&pair.transports[1], [])];
    pair.offer(1, Key(1, 1), target.memory).unwrap();
    pair.try_events([0, 0]).unwrap();
    pair.turn().unwrap();
    link.impair(&format!("delay {}ms", DELAY.as_millis()));
    pair.put(0, Key(1, 1), source.memory).unwrap();
    assert_eq!(spy::take(WRITE).iter().map(|write| write.lane).collect::<Vec<_>>(), [0]);
    thread::sleep(DELAY / 10);

    // Only the sender has cause to give up the rail.
    spy::judge(|chain| if chain[0].lane == 0 { Fate::Refused { taken: 0 } } else { Fate::Posted });
    pair.ends[0].channel.note(Key(2, 2), &[]).unwrap();
    pair.try_events([1, 2]).unwrap();
    assert!(source.read() == target.read());
    target.scramble();
    let reused = target.read();
    thread::sleep(DELAY);
    assert!(target.read() == reused, "the target was written after it had landed");
}

#[test]
fn the_loss_of_the_last_port_is_an_error() {
    in_guest!();
    let link = Link::new();
    let mut pair = link.pair_without_spare(IMPATIENT);
    link.pull();
    pair.ends[0].channel.note(Key(1, 1), &[b"lost"]).unwrap();
    let error = pair.ends[0].try_wait().unwrap_err();
    assert!(error.kind() == ErrorKind::Remote && error.message().starts_with("RDMA over spare"), "{error}");
    assert!(!pair.ends[0].channel.is_delivered());
}

#[test]
fn a_peer_that_does_not_poll_is_no_error() {
    in_guest!();
    let (source, target) = (Pages::host(600_000), Pages::host(600_000));
    let mut pair = Pair::new(TWO_RAILS, [IMPATIENT; 2]);
    pair.offer(1, Key(0, 0), target.memory).unwrap();
    pair.put(0, Key(0, 0), source.memory).unwrap();
    // More than the peer has bells, room and slots for.
    for index in 0..300 {
        pair.ends[0].channel.note(Key(1, index), &[&[1; 400]]).unwrap();
        pair.ends[0].poll_for(Duration::from_micros(300)).unwrap();
    }
    pair.ends[0].poll_for(pair.transports[0].deadline + Duration::from_millis(500)).unwrap();
    assert!(!pair.ends[0].channel.is_delivered());
    pair.try_events([1, 301]).unwrap();
    assert!(source.read() == target.read());
}

#[test]
fn credit_for_a_peer_that_has_left_is_no_error() {
    in_guest!();
    let Pair { ends: [mut receiver, mut sender], transports } = Pair::new(ONE_RAIL, [IMPATIENT; 2]);
    (0..4).for_each(|index| sender.channel.note(Key(index, 0), &[&[5; 16_000]]).unwrap());
    sender.deliver();
    drop(sender);
    receiver.poll_for(transports[0].deadline + Duration::from_millis(500)).unwrap();
    assert_eq!(std::iter::from_fn(|| receiver.take()).count(), 4);
    assert!(receiver.channel.is_delivered());
    let late = receiver.channel.note(Key(9, 9), &[]).and_then(|()| receiver.try_wait());
    assert_eq!(late.unwrap_err().kind(), ErrorKind::Remote);
}
