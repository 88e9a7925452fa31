#include "fiber.h"

#include <sys/mman.h>

#include "state.h"

using namespace simulator;

extern "C" void simulator_first_resume();

/* The switch saves what the calling convention asks a callee to keep. It leaves by a jump: the processor would predict
 * a return wrongly every time. */
#if defined(__x86_64__)

asm(R"(
    .pushsection .text
    .globl simulator_switch, simulator_first_resume
    .hidden simulator_switch, simulator_first_resume
simulator_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
simulator_first_resume:
    .cfi_startproc
    .cfi_undefined rip
    mov %r14, %rdi
    call *%r15
    .cfi_endproc
    .popsection
)");
constexpr int saved_words = 7, return_word = 6;

#elif defined(__aarch64__)

asm(R"(
    .pushsection .text
    .balign 4
    .globl simulator_switch, simulator_first_resume
    .hidden simulator_switch, simulator_first_resume
simulator_switch:
    sub sp, sp, 160
    stp x19, x20, [sp, 0]; stp x21, x22, [sp, 16]; stp x23, x24, [sp, 32]
    stp x25, x26, [sp, 48]; stp x27, x28, [sp, 64]; stp x29, x30, [sp, 80]
    stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, 0]; ldp x21, x22, [sp, 16]; ldp x23, x24, [sp, 32]
    ldp x25, x26, [sp, 48]; ldp x27, x28, [sp, 64]; ldp x29, x30, [sp, 80]
    ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
    add sp, sp, 160
    br x30
simulator_first_resume:
    .cfi_startproc
    .cfi_undefined x30
    mov x0, x20
    blr x19
    .cfi_endproc
    .popsection
)");
constexpr int saved_words = 20, return_word = 11;

#else
#error "The simulator switches fibers on x86-64 and aarch64 only"
#endif

namespace
{

/* Not a power of two, so that the tops of the stacks spread over the cache. A guard page for each would use up the
 * process's mappings, so the lowest word is a canary instead. */
constexpr size_t stack_bytes = (32 << 10) + 320;
constexpr size_t batch = 128;
constexpr uint64_t canary = 0x5afe57ac5afe57ac;

std::mutex pool_mutex;
auto &pool = *new std::vector<char *>;

void grow_pool()
{
    void *slab = mmap(nullptr, batch * stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slab == MAP_FAILED) {
        fault("no memory for the threads' stacks");
    }
    madvise(slab, batch * stack_bytes, MADV_NOHUGEPAGE);
    for (size_t i = 0; i < batch; i++) {
        pool.push_back(static_cast<char *>(slab) + i * stack_bytes);
        memcpy(pool.back(), &canary, sizeof canary);
    }
}

} // namespace

Stacks::~Stacks()
{
    std::lock_guard<std::mutex> guard(pool_mutex);
    pool.insert(pool.end(), spare.begin(), spare.end());
}

char *Stacks::take()
{
    if (spare.empty()) {
        std::lock_guard<std::mutex> guard(pool_mutex);
        if (pool.size() < batch) {
            grow_pool();
        }
        spare.assign(pool.end() - batch, pool.end());
        pool.resize(pool.size() - batch);
    }
    char *stack = spare.back();
    spare.pop_back();
    return stack;
}

bool Stacks::give_back(char *stack)
{
    spare.push_back(stack);
    return memcmp(stack, &canary, sizeof canary) == 0;
}

void *simulator::prepare_fiber(char *stack, void (*start)(void *), void *argument)
{
    void **saved = reinterpret_cast<void **>(stack + stack_bytes) - saved_words;
    saved[0] = reinterpret_cast<void *>(start);
    saved[1] = argument;
    saved[return_word] = reinterpret_cast<void *>(simulator_first_resume);
    return saved;
}
