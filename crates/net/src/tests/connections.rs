//! Ports, dialling and sockets.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use oxccl_core::{ErrorKind, Result, ensure};
use rustix::event::PollFlags;
use rustix::net::sockopt;

use super::{LOOPBACK, settings};
use crate::port::MAX_STRANGERS;
use crate::proof::{Challenge, Credentials};
use crate::socket::{TICK, ready};
use crate::{Contact, Enquiry, Port, Socket, dial, dial_counting};

const KEY: [u8; 32] = [7; 32];

fn open() -> Port {
    Port::open(KEY, &settings(&[LOOPBACK])).unwrap()
}

fn dial_aside(contact: &Contact, key: [u8; 32], local: bool) -> thread::JoinHandle<Result<Socket>> {
    let contact = contact.clone();
    thread::spawn(move || dial(&contact, key, b"label", local, &settings(&[]), &|| Ok(())))
}

/// Serves the port until the dialler is through.
fn serve(port: &mut Port, dialler: thread::JoinHandle<Result<Socket>>) -> (Result<Socket>, Vec<(Socket, Vec<u8>)>) {
    let mut accepted = Vec::new();
    while !dialler.is_finished() {
        ready([(port.as_fd(), PollFlags::IN)], Duration::from_millis(1)).unwrap();
        accepted.extend(port.accept().unwrap());
    }
    (dialler.join().unwrap(), accepted)
}

fn connect(port: &mut Port, local: bool) -> [Socket; 2] {
    let (dialled, accepted) = serve(port, dial_aside(port.contact(), KEY, local));
    let [(accepted, label)] = accepted.try_into().unwrap();
    assert_eq!(label, b"label");
    [dialled.unwrap(), accepted]
}

#[test]
fn messages_of_any_size_pass_and_files_pass_locally() {
    for local in [true, false] {
        let [near, far] = connect(&mut open(), local);
        assert_eq!([near.is_local(), far.is_local()], [local; 2]);
        assert!(local || [&near, &far].iter().all(|socket| sockopt::tcp_nodelay(socket) == Ok(true)));
        let messages = [0, 1, 5 << 20].map(|len| (0..len).map(|index| (index % 251) as u8).collect::<Vec<_>>());
        thread::scope(|scope| {
            let file = local.then(|| near.as_fd());
            scope.spawn(|| {
                messages.iter().for_each({
                    let (near, file) = (&near, local.then(|| near.as_fd()));
                    move |bytes| near.send(bytes, file, None, &|| Ok(())).unwrap()
                })
            });
            for expected in &messages {
                let (bytes, received) = far.receive(5 << 20, None, &|| Ok(())).unwrap();
                assert!(bytes == *expected && received.is_some() == file.is_some());
            }
        });
        let kind = |limit| far.receive(limit, Some(Instant::now() + TICK), &|| Ok(())).unwrap_err().kind();
        assert_eq!(kind(1), ErrorKind::Timeout);
        near.send(b"long", None, None, &|| Ok(())).unwrap();
        assert_eq!(kind(3), ErrorKind::Remote);
    }
}

#[test]
fn a_wrong_key_gets_nowhere_and_a_closed_port_is_remote() {
    for local in [true, false] {
        let mut port = open();
        let contact = port.contact().clone();
        let (dialled, accepted) = serve(&mut port, dial_aside(&contact, [8; 32], local));
        assert!(dialled.unwrap_err().message().contains("another program or job answers") && accepted.is_empty());
        drop(port);
        let error = dial_aside(&contact, KEY, local).join().unwrap().unwrap_err();
        assert!(error.kind() == ErrorKind::Remote && error.message().starts_with("nobody listens at"), "{error:?}");
    }
}

#[test]
fn silent_and_garbled_strangers_are_dropped_and_block_nobody() {
    let mut port = open();
    let address = ("127.0.0.1", port.contact().port);
    let mut strangers: Vec<_> = (0..MAX_STRANGERS + 8).map(|_| TcpStream::connect(address).unwrap()).collect();
    let garbage: [&[u8]; 3] = [b"GET / HTTP/1.1\r\n\r\n", &[0xff; 64], b"\x03\0\0\0abc"];
    strangers.iter_mut().rev().zip(garbage).for_each(|(stranger, bytes)| stranger.write_all(bytes).unwrap());
    connect(&mut port, false);
    for index in [0, strangers.len() - 3, strangers.len() - 2, strangers.len() - 1] {
        strangers[index].set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let outcome = strangers[index].read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(outcome, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{index}: {outcome:?}");
    }
}

#[test]
fn a_listener_that_is_late_is_waited_for_past_the_silence_timeout() {
    for local in [true, false] {
        let (port, start) = (open(), Instant::now());
        let asked = Cell::new(0);
        let cancel = || {
            asked.set(asked.get() + 1);
            ensure!(start.elapsed() < Duration::from_millis(600), Aborted, "enough");
            Ok(())
        };
        let impatient = settings(&[("OXCCL_SILENCE_TIMEOUT", "0.2")]);
        assert_eq!(dial(port.contact(), KEY, b"", local, &impatient, &cancel).unwrap_err().kind(), ErrorKind::Aborted);
        assert!(asked.get() < 100, "it spins");
    }
}

#[test]
fn connections_that_are_started_again_are_counted() {
    let (listener, retries) = (TcpListener::bind("127.0.0.1:0").unwrap(), Cell::new(0));
    let mut contact = open().contact().clone();
    (contact.port, contact.addresses) = (listener.local_addr().unwrap().port(), vec![[127, 0, 0, 1].into()]);
    let hang_up = thread::spawn(move || listener.incoming().take(3).for_each(drop));
    let count = |more| retries.set(retries.get() + more);
    dial_counting(&contact, KEY, b"", false, &settings(&[LOOPBACK]), &|| Ok(()), &count).unwrap_err();
    hang_up.join().unwrap();
    // The next may still find the listener, before the last is refused.
    assert!(retries.get() >= 3, "{retries:?}");
}

#[test]
fn a_port_that_hangs_up_is_late_if_it_proves_the_key_and_else_gone() {
    for is_ours in [true, false] {
        let (listener, mut contact) = (TcpListener::bind("127.0.0.1:0").unwrap(), open().contact().clone());
        (contact.port, contact.addresses) = (listener.local_addr().unwrap().port(), vec![[127, 0, 0, 1].into()]);
        listener.set_nonblocking(true).unwrap();
        let impatient = settings(&[LOOPBACK, ("OXCCL_SILENCE_TIMEOUT", "0.1")]);
        let (mut enquiry, mut hang_ups) = (Enquiry::new(&contact, KEY, b"", false, &impatient).unwrap(), 0);
        // The pauses between so many add up to more than the timeout.
        while hang_ups < 9 && enquiry.advance().is_ok() {
            let Ok((mut caller, _)) = listener.accept() else {
                thread::sleep(Duration::from_millis(1));
                continue;
            };
            enquiry.advance().unwrap();
            assert_eq!(enquiry.unconnected_for(), None);
            let mut hello = [0; 4 + 24];
            caller.read_exact(&mut hello).unwrap();
            if is_ours {
                let challenge =
                    Challenge::new(&hello[4..]).unwrap().to_bytes(&Credentials { key: KEY, name: contact.name });
                caller.write_all(&[&(challenge.len() as u32).to_le_bytes()[..], &challenge].concat()).unwrap();
            }
            hang_ups += 1;
        }
        assert_eq!(hang_ups == 9, is_ours);
    }
}

#[test]
fn a_forked_child_keeps_no_socket_open() {
    let mut port = open();
    let (contact, [near, far]) = (port.contact().clone(), connect(&mut port, false));
    // SAFETY: the child only sleeps, until it is killed or its alarm rings.
    let child = unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(60);
            loop {
                libc::pause();
            }
        }
        child
    };
    drop((near, port));
    let received = far.receive(1, Some(Instant::now() + Duration::from_secs(20)), &|| Ok(()));
    let dialled = dial_aside(&contact, KEY, true).join().unwrap();
    // SAFETY: it is our own child.
    let was_alive = unsafe {
        let was_alive = libc::waitpid(child, std::ptr::null_mut(), libc::WNOHANG) == 0;
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
        was_alive
    };
    assert_eq!([received.unwrap_err().kind(), dialled.unwrap_err().kind()], [ErrorKind::Remote; 2]);
    assert!(was_alive);
}
