//! Making a channel's connections.
//!
//! Neither `connect` nor `accept` blocks, and neither need notice that the peer has given up. So both ends work in
//! short rounds, and tell each other over the wire after each how they stand.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use oxccl_core::{Error, Result, ensure, error};
use oxccl_transport::{Key, Wire};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::abi::{self, Address};
use crate::connection::Connection;
use crate::context::{Context, Listener};
use crate::control::{Kind, Reader, STANDING_RECEIVES, Writer};
use crate::data::Mover;

const ROUND: Duration = Duration::from_millis(20);

/// Those of a channel.
pub struct Parts {
    pub writer: Writer,
    pub reader: Reader,
    pub sender: Mover,
    pub receiver: Mover,
}

/// The first connection each way is for data, and the others are the control lanes.
pub fn connect(context: &Arc<Context>, wire: &mut dyn Wire, patience: Duration) -> Result<Parts> {
    let (name, deadline) = (&context.plugin.name, Deadline::after(patience));
    let lanes = STANDING_RECEIVES.div_ceil(abi::max_requests(context.plugin.version));
    let listening = (0..=lanes).map(|_| context.listen()).collect::<Result<(Vec<_>, Vec<_>)>>();
    let hello = listening.as_ref().map(|(_, addresses)| (name.clone(), addresses.clone())).map_err(Clone::clone);
    let (peers_name, addresses) = swap(wire, hello)?;
    ensure!(peers_name == *name, Mismatch, "the peer's network plugin is {peers_name}, and this rank's is {name}");
    ensure!((2..=STANDING_RECEIVES).contains(&addresses.len()), Remote, "the peer has {} listeners", addresses.len());

    let mut meeting = Meeting::new(context, listening?.0, addresses);
    together(wire, deadline, || meeting.step())?;
    let (mut outgoing, mut incoming) = meeting.finish();
    let (sender, receiver) = (Mover::new(outgoing.remove(0)), Mover::new(incoming.remove(0)));

    // A plugin may finish connecting only at the first send, and need polls at both ends for that, as libfabric's does.
    let mut control = Writer::new(outgoing).and_then(|mut writer| {
        writer.push(Kind::Greeting, Key(0, 0), &[]);
        Ok((writer, Reader::new(incoming)?))
    });
    let mut is_greeted = false;
    together(wire, deadline, || {
        let (writer, reader) = control.as_mut().map_err(|error| error.clone())?;
        is_greeted = is_greeted || reader.receive()?.is_some();
        reader.post()?;
        writer.advance()?;
        Ok(is_greeted && reader.is_ready() && writer.is_idle())
    })?;
    let (writer, reader) = control?;
    Ok(Parts { writer, reader, sender, receiver })
}

/// A connection from this rank to itself: its receiving end, and its sending end.
pub fn connect_to_self(context: &Arc<Context>, patience: Duration) -> Result<[Connection; 2]> {
    let ((listener, address), deadline) = (context.listen()?, Deadline::after(patience));
    let mut meeting = Meeting::new(context, vec![listener], vec![address]);
    while !round(deadline, || meeting.step())? {}
    let (mut outgoing, mut incoming) = meeting.finish();
    Ok([incoming.remove(0), outgoing.remove(0)])
}

/// Connections that are being made. Each is asked for until it is there.
struct Meeting<'a> {
    context: &'a Arc<Context>,
    incoming: Vec<(Listener, Option<Connection>)>,
    outgoing: Vec<(Address, Option<Connection>)>,
}

impl<'a> Meeting<'a> {
    fn new(context: &'a Arc<Context>, listeners: Vec<Listener>, addresses: Vec<Address>) -> Self {
        let incoming = listeners.into_iter().map(|listener| (listener, None)).collect();
        Self { context, incoming, outgoing: addresses.into_iter().map(|address| (address, None)).collect() }
    }

    /// Returns whether all are there.
    fn step(&mut self) -> Result<bool> {
        let mut is_complete = true;
        for (address, connection) in self.outgoing.iter_mut().filter(|(_, connection)| connection.is_none()) {
            *connection = self.context.connect(address)?;
            is_complete &= connection.is_some();
        }
        for (listener, connection) in self.incoming.iter_mut().filter(|(_, connection)| connection.is_none()) {
            *connection = listener.accept()?;
            is_complete &= connection.is_some();
        }
        Ok(is_complete)
    }

    fn finish(self) -> (Vec<Connection>, Vec<Connection>) {
        let outgoing = self.outgoing.into_iter().filter_map(|(_, connection)| connection).collect();
        (outgoing, self.incoming.into_iter().filter_map(|(_, connection)| connection).collect())
    }
}

#[derive(Clone, Copy)]
struct Deadline {
    start: Instant,
    patience: Duration,
}

impl Deadline {
    fn after(patience: Duration) -> Self {
        Self { start: Instant::now(), patience }
    }
}

/// Repeats `step` until it has returned true at both ends, or has failed at either.
fn together(wire: &mut dyn Wire, deadline: Deadline, mut step: impl FnMut() -> Result<bool>) -> Result<()> {
    loop {
        let own = round(deadline, &mut step);
        if swap(wire, own.clone())? && own? {
            return Ok(());
        }
    }
}

fn round(Deadline { start, patience }: Deadline, mut step: impl FnMut() -> Result<bool>) -> Result<bool> {
    let end = Instant::now() + ROUND;
    while !step()? {
        ensure!(start.elapsed() < patience, Timeout, "the network plugin has not connected after {patience:.1?}");
        if Instant::now() >= end {
            return Ok(false);
        }
        thread::sleep(Duration::from_micros(100));
    }
    Ok(true)
}

/// The peer's value, unless either end has failed.
fn swap<T: Serialize + DeserializeOwned>(wire: &mut dyn Wire, own: Result<T>) -> Result<T> {
    let answer = wire.swap(&postcard::to_stdvec(&own).expect("it has no value that cannot be encoded"));
    let garbled = |_| error!(Remote, "the peer's set-up is garbled");
    match (own, answer.and_then(|bytes| postcard::from_bytes::<Result<T>>(&bytes).map_err(garbled))) {
        // Either failure may have caused the other.
        (Err(own), Ok(Err(peers))) => Err(Error::new(own.kind(), format!("{own}; at the peer, {peers}"))),
        (Err(own), _) => Err(own),
        (Ok(_), answer) => answer?.map_err(|peers| error!(Remote, "at the peer, {peers}")),
    }
}
