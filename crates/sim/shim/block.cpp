// Runs one block on the calling OS thread; linked into every module.
//
// A sweep gives each ready thread one turn, which lasts until it reaches a barrier, sleeps or returns. Barriers open
// between sweeps. Each sweep has a new random order, so that code which lacks a barrier reads stale data.

#include <time.h>

#include "fiber.h"

__thread dim3 threadIdx, blockIdx, blockDim, gridDim;

// The twin of `Block` in src/kernel.rs.
struct Block {
    void* kernel;
    const char* parameters;
    size_t parameter_bytes;
    char* stacks;
    size_t stack_bytes;
    void (*back_off)(unsigned idle_turns);
    void* (*multicast)(const void* address, int nth);
    unsigned index, blocks, threads, seed;
};

namespace {

constexpr unsigned max_threads = 4 * warpSize;
constexpr size_t max_parameter_bytes = 4096;
constexpr size_t canary = 0x5afe57ac;

enum class State : char { ready, at_block_barrier, at_named_barrier, at_wave_barrier, returned };

class Scheduler {
public:
    explicit Scheduler(const Block& block) : block(block), live(block.threads), random(block.seed) {}

    const char* run();
    void run_thread();

    void end_turn(State state) {
        states[running] = state;
        fibers[running].switch_to(home);
    }

    bool vote(bool yes) {
        votes |= yes;
        end_turn(State::at_block_barrier);
        return outcome;
    }

    // For a wave's barrier, `terms` are its lanes. For a named one, they are its name and its count of threads.
    void wait_at(State barrier, unsigned long long terms) {
        barrier_terms[running] = terms;
        end_turn(barrier);
    }

    unsigned shuffle(unsigned long long lanes, unsigned value, int source) {
        offers[running] = value;
        wait_at(State::at_wave_barrier, lanes);
        value = offers[running - running % warpSize + source];
        wait_at(State::at_wave_barrier, lanes);
        return value;
    }

    const Block& block;

private:
    bool sweep();
    bool open_block_barrier();
    bool open_barrier_of(unsigned thread);
    bool open_barriers();
    char* stack(unsigned thread) const { return block.stacks + thread * block.stack_bytes; }

    // Every 64-bit ABI passes a struct of over 16 bytes in memory, so a longer one can stand for the kernel's own.
    template <size_t bytes>
    __noinline__ void call_kernel() {
        struct alignas(16) Parameters {
            char data[bytes];
        };
        reinterpret_cast<void (*)(Parameters)>(block.kernel)(*reinterpret_cast<Parameters*>(parameters));
    }

    unsigned live, running = 0;
    unsigned long long random;
    bool votes = false, outcome = false;
    State states[max_threads];
    unsigned long long barrier_terms[max_threads];
    unsigned offers[max_threads];
    Fiber home, fibers[max_threads];
    alignas(16) char parameters[max_parameter_bytes];
};

__thread Scheduler* scheduler;

const char* Scheduler::run() {
    __builtin_memcpy(parameters, block.parameters, block.parameter_bytes);
    for (unsigned thread = 0; thread < block.threads; thread++) {
        states[thread] = State::ready;
        fibers[thread].start([] { scheduler->run_thread(); }, stack(thread) + 16, block.stack_bytes - 16);
        // Guard pages would use up the process's mappings.
        *reinterpret_cast<size_t*>(stack(thread)) = canary;
    }
    for (unsigned idle = 0, spins = 0; live > 0;) {
        const unsigned live_before = live;
        const bool slept = sweep();
        if (open_barriers() || live < live_before) {
            idle = 0;
            // Waves that spin around barriers of their own look like progress for ever.
            if (slept && ++spins % 16 == 0) block.back_off(0);
        } else if (slept) {
            block.back_off(idle++);
        } else {
            return "its threads wait at different barriers";
        }
    }
    for (unsigned thread = 0; thread < block.threads; thread++) {
        if (*reinterpret_cast<size_t*>(stack(thread)) != canary) return "a thread overflowed its stack";
    }
    return nullptr;
}

void Scheduler::run_thread() {
    // Each thread copies the parameters, which would be most of a small launch's cost at the full size.
    const size_t bytes = block.parameter_bytes;
    if (bytes <= 128) call_kernel<128>();
    else if (bytes <= 512) call_kernel<512>();
    else if (bytes <= 1536) call_kernel<1536>();
    else call_kernel<max_parameter_bytes>();
    live--;
    end_turn(State::returned);
}

// Returns whether any thread slept.
bool Scheduler::sweep() {
    unsigned order[max_threads], count = 0;
    for (unsigned thread = 0; thread < block.threads; thread++) {
        if (states[thread] == State::ready) order[count++] = thread;
    }
    bool slept = false;
    while (count > 0) {
        random = random * 6364136223846793005 + 1442695040888963407;
        unsigned& drawn = order[(random >> 32) * count >> 32];
        threadIdx.x = running = drawn;
        drawn = order[--count];
        home.switch_to(fibers[running]);
        slept |= states[running] == State::ready;
    }
    return slept;
}

bool Scheduler::open_block_barrier() {
    for (unsigned thread = 0; thread < block.threads; thread++) {
        if (states[thread] != State::at_block_barrier && states[thread] != State::returned) return false;
    }
    for (unsigned thread = 0; thread < block.threads; thread++) {
        if (states[thread] == State::at_block_barrier) states[thread] = State::ready;
    }
    outcome = votes;
    votes = false;
    return true;
}

bool Scheduler::open_barrier_of(unsigned thread) {
    const State barrier = states[thread];
    const unsigned long long terms = barrier_terms[thread];
    const bool is_named = barrier == State::at_named_barrier;
    const unsigned first = is_named ? 0 : thread - thread % warpSize;
    const unsigned end = is_named || first + warpSize > block.threads ? block.threads : first + warpSize;
    const auto is_here = [&](unsigned other) { return states[other] == barrier && barrier_terms[other] == terms; };
    unsigned arrivals = 0;
    for (unsigned other = first; other < end; other++) {
        arrivals += is_here(other);
        if (!is_named && terms >> (other - first) & 1 && !is_here(other) && states[other] != State::returned)
            return false;
    }
    if (is_named && arrivals < unsigned(terms)) return false;
    for (unsigned other = first; other < end; other++) {
        if (is_here(other)) states[other] = State::ready;
    }
    return true;
}

bool Scheduler::open_barriers() {
    if (open_block_barrier()) return true;
    bool any = false;
    for (unsigned thread = 0; thread < block.threads; thread++) {
        if (states[thread] == State::at_named_barrier || states[thread] == State::at_wave_barrier) {
            any |= open_barrier_of(thread);
        }
    }
    return any;
}

}  // namespace

void __syncthreads() { scheduler->vote(false); }
int __syncthreads_or(int predicate) { return scheduler->vote(predicate != 0); }
void __barrier_sync_count(unsigned name, unsigned threads) {
    scheduler->wait_at(State::at_named_barrier, 1ull * name << 32 | threads);
}
void __syncwarp(unsigned long long lanes) { scheduler->wait_at(State::at_wave_barrier, lanes); }
unsigned __shfl_sync(unsigned long long lanes, unsigned value, int source) {
    return scheduler->shuffle(lanes, value, source);
}
void __nanosleep(unsigned) { scheduler->end_turn(State::ready); }
void* __oxccl_sim_multicast(const void* address, int nth) { return scheduler->block.multicast(address, nth); }

long long clock64() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// Returns what went wrong, or null.
extern "C" __global__ const char* oxccl_sim_run_block(const Block* block) {
    blockIdx = {block->index, 0, 0};
    blockDim = {block->threads, 1, 1};
    gridDim = {block->blocks, 1, 1};
    Scheduler own(*block);
    scheduler = &own;
    const char* fault = own.run();
    scheduler = nullptr;
    return fault;
}
