// Switching between stacks on one OS thread.
#pragma once

#if defined(__x86_64__) && !defined(OXCCL_SIM_PORTABLE_FIBERS)

// Saves the registers that a callee must keep on this stack, and takes them from the other.
extern "C" void oxccl_sim_switch(void** from, void* to);
asm(R"(
    .pushsection .text
    .globl oxccl_sim_switch
    .hidden oxccl_sim_switch
    .type oxccl_sim_switch, @function
oxccl_sim_switch:
    .irp name, rbp, rbx, r12, r13, r14, r15
    push %\name
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp name, r15, r14, r13, r12, rbx, rbp
    pop %\name
    .endr
    ret
    .popsection
)");

class Fiber {
public:
    // `entry` must not return, and the stack must end at a multiple of 16.
    void start(void (*entry)(), char* stack, size_t bytes) {
        // Six registers, the address to resume at, and a null return address that ends backtraces.
        void** frame = reinterpret_cast<void**>(stack + bytes) - 8;
        frame[6] = reinterpret_cast<void*>(entry);
        frame[7] = nullptr;
        top = frame;
    }

    void switch_to(Fiber& next) { oxccl_sim_switch(&top, next.top); }

private:
    void* top;
};

#else

#include <ucontext.h>

class Fiber {
public:
    void start(void (*entry)(), char* stack, size_t bytes) {
        getcontext(&context);
        context.uc_stack.ss_sp = stack;
        context.uc_stack.ss_size = bytes;
        context.uc_link = nullptr;
        makecontext(&context, entry, 0);
    }

    void switch_to(Fiber& next) { swapcontext(&context, &next.context); }

private:
    ucontext_t context;
};

#endif
