//! What the conformance suite cannot see or arrange: the pages, the heap, and one exact order of events.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use oxccl_core::{
    Call, Collective, DataType, ErrorKind, Exchange, Put, Result, Scalar, Settings, Transfer, Wait, Windows, error,
};
use oxccl_net::{Session, UniqueId};
use oxccl_node::{HostAllocation, Lifeline, Pace, Roster, block_on};
use oxccl_watch::Lookout;

use crate::HostEngine;
use crate::area::SLOT_BYTES;
use crate::copy::{AdaptiveCopier, Copier};
use crate::ring::{CELLS, Ends, Pair};

const WINDOW_BYTES: usize = 1 << 20;

struct Rank {
    engine: HostEngine,
    windows: Windows,
    window: Arc<HostAllocation>,
    _lifeline: Lifeline,
}

impl Rank {
    /// Two ranks, each with a window.
    fn pair() -> [Self; 2] {
        let (id, settings) = (&UniqueId::new().unwrap(), &Settings::from_env().unwrap());
        let join = |rank| {
            let session = Session::open(id, rank, 2, settings, Arc::new(|_| Ok(()))).unwrap();
            session.conduct(|session| Self::open(session, settings)).unwrap().0
        };
        thread::scope(|scope| [0, 1].map(|rank| scope.spawn(move || join(rank))).map(|rank| rank.join().unwrap()))
    }

    fn open(session: &mut Session, settings: &Settings) -> Result<Self> {
        let lookout = Lookout::new(0, (session.rank(), session.size()), None, Arc::default(), settings)?;
        let (roster, _lifeline) = Roster::open(session, settings, lookout)?;
        let (mut engine, mut windows) = (HostEngine::open(session, roster, 0)?, Windows::default());
        let window = HostAllocation::new(WINDOW_BYTES)?;
        windows.insert(0, window.range(), true, engine.map_window(session, &window.range())?);
        Ok(Self { engine, windows, window, _lifeline })
    }

    /// Does `collective` in place on all of `buffer`, which has an even length.
    fn run(&mut self, collective: Collective, buffer: &mut [u8], adjust: impl Fn(Call) -> Call) {
        let count = buffer.len() / if collective.has_parts() { 2 } else { 1 };
        let call = adjust(Call::new(collective, buffer.as_ptr(), buffer.as_mut_ptr(), count, DataType::U8));
        // SAFETY: the buffer has the size that the call implies.
        block_on(unsafe { self.engine.run(&call, &self.windows, Pace::Block) }).unwrap();
    }

    /// The pages of this rank's slots that take memory.
    fn staging_pages(&self) -> usize {
        let in_slot = |step| {
            let (slot, mut pages) = (self.engine.area.slot(self.engine.roster.rank(), step), [0; SLOT_BYTES / 4096]);
            // SAFETY: the slot is mapped, and no system has smaller pages than `pages` allows for.
            assert_eq!(unsafe { libc::mincore(slot.cast(), SLOT_BYTES, pages.as_mut_ptr()) }, 0);
            pages.iter().filter(|&&page| page & 1 == 1).count()
        };
        (0..3).map(in_slot).sum()
    }
}

fn on_both(ranks: &mut [Rank; 2], work: impl Fn(&mut Rank) + Sync) {
    thread::scope(|scope| ranks.iter_mut().for_each(|rank| _ = scope.spawn(|| work(rank))));
}

fn poll<T>(operation: Pin<&mut impl Future<Output = T>>) -> Poll<T> {
    operation.poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn windows_stage_nothing_and_suspending_frees_what_other_memory_staged() {
    let mut ranks = Rank::pair();
    on_both(&mut ranks, |rank| {
        // SAFETY: the window has that many bytes, and the peer reads them only during the call.
        let window = unsafe { std::slice::from_raw_parts_mut(rank.window.as_ptr(), WINDOW_BYTES) };
        window.fill(3);
        rank.run(Collective::AllReduce, window, |call| call);
        assert!(window.iter().all(|&sum| sum == 6));
        assert_eq!(rank.staging_pages(), 0);
    });
    for _ in 0..2 {
        on_both(&mut ranks, |rank| {
            let mut heap = vec![4; WINDOW_BYTES];
            rank.run(Collective::AllReduce, &mut heap, |call| call);
            assert!(heap.iter().all(|&sum| sum == 8));
        });
        for rank in &mut ranks {
            assert_ne!(rank.staging_pages(), 0);
            rank.engine.suspend().unwrap();
            assert_eq!(rank.staging_pages(), 0);
        }
    }
}

#[test]
fn sums_that_are_written_past_the_caches_are_right() {
    const COUNT: usize = 40_001;
    on_both(&mut Rank::pair(), |Rank { engine, windows, window, .. }| {
        engine.tuning.stream_from = 0;
        let (rank, mut heap) = (engine.roster.rank(), vec![0f32; 4 * COUNT]);
        // SAFETY: the window has that many bytes, and the peer reads them only during the calls.
        let window = unsafe { std::slice::from_raw_parts_mut(window.as_ptr().cast(), 4 * COUNT) };
        for memory in [window, &mut heap] {
            for collective in [Collective::AllReduce, Collective::Reduce, Collective::ReduceScatter] {
                let (input, output) = memory.split_at_mut(2 * COUNT);
                input.iter_mut().zip(0..).for_each(|(value, index)| *value = (index * (rank + 1)) as f32);
                output.fill(-1.0);
                let call =
                    Call::new(collective, input.as_ptr().cast(), output.as_mut_ptr().cast(), COUNT, DataType::F32);
                // SAFETY: both buffers have room for two parts.
                block_on(unsafe { engine.run(&call, windows, Pace::Block) }).unwrap();
                let (start, written) =
                    (rank * COUNT * usize::from(collective.has_parts()), call.recv_bytes(rank, 2) / 4);
                let expected = |index| if index < written { (3 * (start + index)) as f32 } else { -1.0 };
                assert!(output.iter().enumerate().all(|(index, &sum)| sum == expected(index)), "{collective}");
            }
        }
    });
}

#[test]
fn a_window_is_not_trusted_once_its_rank_has_failed() {
    let ([mut root, mut reader], progress) = (Rank::pair(), Cell::new(false));
    let [root_call, reader_call] = [&root, &reader].map(|Rank { window, .. }| {
        Call::new(Collective::Broadcast, window.as_ptr(), window.as_ptr(), WINDOW_BYTES, DataType::U8)
    });
    let (roster, pace) = (root.engine.roster.clone(), Pace::Poll(&progress));
    // SAFETY: each call is on its rank's window, and only this thread runs.
    let (mut root, mut reader) = unsafe {
        let (root, reader) =
            (root.engine.run(&root_call, &root.windows, pace), reader.engine.run(&reader_call, &reader.windows, pace));
        (Box::pin(root), pin!(reader))
    };
    // The root gets as far as posting the closing step, and gives up before the reader has read anything.
    assert!(poll(reader.as_mut()).is_pending() && poll(root.as_mut()).is_pending());
    roster.fail(error!(Aborted, "no patience"));
    while poll(root.as_mut()).is_pending() {}

    let Poll::Ready(Err(error)) = poll(reader.as_mut()) else { panic!("the reader did not fail") };
    assert_eq!(error.message(), "broadcast #1 on rank 1 needs rank 0, which aborted its communicator");
}

#[test]
fn waiting_for_a_signal_from_oneself_that_never_came_is_an_error() {
    let [Rank { mut engine, .. }, _] = Rank::pair();
    // SAFETY: there is no data.
    unsafe { engine.put(&Put::signal_only(0), 0) };
    engine.wait(&Wait::new(0, 1)).unwrap();
    assert_eq!(engine.wait(&Wait::new(0, 1)).unwrap_err().kind(), ErrorKind::InvalidUsage);
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[test]
fn calls_do_not_allocate() {
    on_both(&mut Rank::pair(), |rank| {
        let (peer, mut buffer, mut other) = (1 - rank.engine.roster.rank(), vec![1; 1 << 20], vec![1; 1 << 20]);
        let before = ALLOCATIONS.get();
        for bytes in [8, 1 << 20] {
            let (buffer, other) = (&mut buffer[..bytes], other.as_mut_ptr());
            rank.run(Collective::AllReduce, buffer, |call| call);
            rank.run(Collective::AllToAll, buffer, |call| call);
            rank.run(Collective::AllReduce, buffer, |call| call.with_scale(Scalar::of(2u8)).with_bias(other));
            let transfers = [
                Transfer::recv(other, bytes, DataType::U8, peer),
                Transfer::send(buffer.as_ptr(), bytes, DataType::U8, peer),
            ];
            // SAFETY: both buffers have that many bytes.
            block_on(unsafe { rank.engine.transfer(&transfers, Pace::Block) }).unwrap();
        }
        assert_eq!(ALLOCATIONS.get(), before);
    });
}

#[test]
fn no_order_of_sends_and_receives_gives_a_buffer_two_owners() {
    const FRAGMENT: usize = 128;
    let memory = HostAllocation::new(Pair::bytes(FRAGMENT)).unwrap();
    // SAFETY: the memory is new, and starts on a page.
    let pairs = [false, true].map(|is_higher| unsafe { Pair::at(memory.as_ptr(), FRAGMENT, is_higher) });
    let mut ends =
        [false, true].map(|is_higher| Ends::new(is_higher, AdaptiveCopier::new(Copier::String, Duration::ZERO)));
    let message = |sender: usize, nth: u64| vec![2 * nth + sender as u64; (nth % 17) as usize];
    let (mut random, mut refusals) = (1u64, 0);
    let (mut filled, mut emptied) = ([0; 2], [0; 2]);
    for _ in 0..100_000 {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let (side, sends) = ((random >> 63) as usize, random >> 62 & 1 == 1);
        let (waiting, end) = (filled[side] - emptied[1 - side], &mut ends[side]);
        if sends {
            let sent = message(side, filled[side]);
            // SAFETY: the message has that many bytes.
            let pushed = unsafe { end.push(pairs[side], sent.as_ptr().cast(), (0, 8 * sent.len())) };
            assert_eq!(pushed.is_none(), waiting == CELLS as u64);
            refusals += usize::from(pushed.is_none());
            filled[side] += u64::from(pushed.is_some());
        } else if let Some(bytes) = end.peek(pairs[side]) {
            let (expected, mut got) = (message(1 - side, emptied[side]), vec![0u64; bytes as usize / 8]);
            // SAFETY: as above.
            unsafe { end.pop(pairs[side], got.as_mut_ptr().cast(), (0, bytes as usize), Copier::String) };
            assert_eq!(got, expected);
            emptied[side] += 1;
        }
    }
    assert!(refusals > 0 && emptied.iter().all(|&count| count > 10_000));
}
