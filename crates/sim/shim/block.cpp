// Runs one block on the calling OS thread; linked into every module.
//
// A sweep gives each ready thread one turn, which lasts until it reaches a barrier, sleeps or returns. Barriers open
// between sweeps. Each sweep has a new random order, so that code which lacks a barrier reads stale data.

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
    unsigned index, blocks, threads, seed;
};

namespace {

constexpr unsigned max_threads = 128;
constexpr size_t max_parameter_bytes = 4096;
constexpr size_t canary = 0x5afe57ac;

enum class State : char { ready, at_block_barrier, at_wave_barrier, returned };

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

private:
    bool sweep();
    bool open_barrier(State barrier, unsigned first, unsigned end);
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

    const Block& block;
    unsigned live, running = 0;
    unsigned long long random;
    bool votes = false, outcome = false;
    State states[max_threads];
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

bool Scheduler::open_barrier(State barrier, unsigned first, unsigned end) {
    bool any = false;
    for (unsigned thread = first; thread < end; thread++) {
        if (states[thread] == barrier) any = true;
        else if (states[thread] != State::returned) return false;
    }
    for (unsigned thread = first; thread < end; thread++) {
        if (states[thread] == barrier) states[thread] = State::ready;
    }
    return any;
}

bool Scheduler::open_barriers() {
    if (open_barrier(State::at_block_barrier, 0, block.threads)) {
        outcome = votes;
        votes = false;
        return true;
    }
    bool any = false;
    for (unsigned first = 0; first < block.threads; first += warpSize) {
        const unsigned end = first + warpSize;
        any |= open_barrier(State::at_wave_barrier, first, end < block.threads ? end : block.threads);
    }
    return any;
}

}  // namespace

void __syncthreads() { scheduler->vote(false); }
int __syncthreads_or(int predicate) { return scheduler->vote(predicate != 0); }
void __syncwarp() { scheduler->end_turn(State::at_wave_barrier); }
void __nanosleep(unsigned) { scheduler->end_turn(State::ready); }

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
