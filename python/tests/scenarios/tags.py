"""Tagged messages."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import oxccl
from scenarios import BARRIER, child_of, irecv, isend, numbers, raises, summing, until


def main(world):
    comm = child_of(world)
    for test in (any_order, any_source, beside_collectives, threads, refusals, leaving):
        test(comm)
    mismatch(child_of(world))
    timeout(world)


def any_order(comm):
    """Every rank sends all before it receives any, and waits for a send first."""
    peers, counts = [peer for peer in range(3) if peer != comm.rank], [0, 1, 512, 513, 700_001, *[3] * 70]
    messages = [(peer, tag) for peer in peers for tag in range(len(counts))]
    works = [isend(comm, numbers(100 * comm.rank + tag, counts[tag]), peer, -tag) for peer, tag in messages]
    random.Random(comm.rank).shuffle(messages)
    got = {(peer, tag): numbers(-1, counts[tag]) for peer, tag in messages}
    works += [irecv(comm, data, peer, -tag) for (peer, tag), data in got.items()]
    assert all(work.wait() for work in works)
    assert all(data == numbers(100 * peer + tag, counts[tag]) for (peer, tag), data in got.items())

    works = [isend(comm, numbers(nth, 1000 * (nth % 2) + 1), peer, 5) for peer in peers for nth in range(4)]
    for peer in peers:
        for nth in range(4):
            irecv(comm, data := numbers(-1, 1000 * (nth % 2) + 1), peer, 5).wait()
            assert data[-1] == nth
    assert all(work.wait() for work in works)


def any_source(comm):
    if comm.rank != 0:
        isend(comm, numbers(comm.rank, 1000), 0, 9).wait()
    for _ in range(2 * (comm.rank == 0)):
        work = irecv(comm, data := numbers(0, 1000), None, 9)
        assert work.wait()
        assert work.source == data[-1] != 0


def beside_collectives(comm):
    """Rank 1 comes to the collective only once rank 0, which is in it, has served a message."""
    data, total, heard = numbers(comm.rank, 500_000), numbers(1), []
    if comm.rank == 0:
        irecv(comm, data, 1).add_done_callback(lambda _: heard.append(isend(comm, data, 2)))
    elif comm.rank == 1:
        isend(comm, data, 0).wait()
    else:
        until(irecv(comm, data, 0).done)
    comm.submit(*summing(total))
    assert (data[-1], total[0]) == (1, 3)


def threads(comm):
    def body(tag):
        for nth in range(20):
            work = isend(comm, numbers(nth + tag, 600), (comm.rank + 1) % 3, tag)
            irecv(comm, data := numbers(-1, 600), (comm.rank - 1) % 3, tag).wait()
            assert work.wait()
            assert data[-1] == nth + tag

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(body, range(3)))


def refusals(comm):
    for peer, why in [(3, "peer 3 is out of range"), (comm.rank, "itself")]:
        with raises(oxccl.InvalidArgumentError, why):
            isend(comm, numbers(0), peer)


def leaving(comm):
    """What a rank sent outlives it, and its leaving fails only the messages that need it."""
    comm.submit(*BARRIER)
    if comm.rank == 0:
        isend(comm, numbers(7), 1, 1).wait()
        never = irecv(comm, numbers(0), 1, 2)
        assert not never.wait(timedelta(seconds=0.01))
        comm.close()
        with raises(oxccl.AbortedError, "destroyed the communicator before the message"):
            never.wait()
        return
    with raises(oxccl.RemoteError, f"recv with tag 3 on rank {comm.rank} needs rank 0, .*has destroyed"):
        irecv(comm, numbers(0), 0, 3).wait()
    if comm.rank == 1:
        irecv(comm, data := numbers(0), 0, 1).wait()
        isend(comm, data, 2).wait()
    else:
        irecv(comm, data := numbers(0), None).wait()
    assert data[0] == 7


def mismatch(comm):
    message = (
        "tag 4 from rank 0 to rank 1: rank 0 called send with count 8000 bytes, but rank 1 called recv with count 8"
    )
    if comm.rank < 2:
        with raises(oxccl.MismatchError if comm.rank else oxccl.RemoteError, message):
            (irecv(comm, numbers(0), 0, 4) if comm.rank else isend(comm, numbers(0, 1000), 1, 4)).wait()


def timeout(world):
    """It counts only while a thread waits."""
    comm = world._native.split(0, 0, timedelta(seconds=1))
    comm.open_post()
    if comm.rank == 0:
        with raises(oxccl.TimedOutError, r"rank 0 has waited 1\.\d s for any rank in recv with tag 6"):
            irecv(comm, numbers(0), None, 6).wait()
    world.barrier()
