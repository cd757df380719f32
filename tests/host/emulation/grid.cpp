// Runs a kernel's threads as coroutines, each as far as its next shuffle or barrier. So the first thread that reads
// another's shared memory without a barrier finds NaN there.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <array>
#include <vector>

#include "builtins.h"

emulation::Index threadIdx, blockIdx;

namespace tgemm {

alignas(1024) uint8_t shared_memory[256 << 10];

}  // namespace tgemm

namespace emulation {
namespace {

struct Thread {
  ucontext_t context{};
  std::array<uint8_t, 32 << 10> stack{};
  std::array<uint64_t, 2> passed{};  // a thread can be one exchange ahead of the one that reads this
  unsigned exchanges = 0;
  bool done = false;
};

std::vector<Thread> cta(1024);
ucontext_t scheduler;
void (*body)(void*) = nullptr;
void* body_params = nullptr;

void run_thread() {
  body(body_params);
  cta[threadIdx.x].done = true;
}

void run_cta(unsigned threads) {
  for (unsigned i = 0; i < threads; ++i) {
    Thread& thread = cta[i];
    thread.exchanges = 0;
    thread.done = false;
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = thread.stack.data(), .ss_size = thread.stack.size()};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, run_thread, 0);
  }
  while (!cta[0].done) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      swapcontext(&scheduler, &cta[threadIdx.x].context);
      if (cta[threadIdx.x].done != cta[0].done) abort();  // a thread missed a shuffle or a barrier
    }
  }
}

}  // namespace

uint64_t exchange(uint64_t bits, unsigned lanes) {
  if (lanes >= 32) abort();
  Thread& own = cta[threadIdx.x];
  const unsigned turn = own.exchanges++ % 2;
  own.passed.at(turn) = bits;
  swapcontext(&own.context, &scheduler);
  return cta[threadIdx.x ^ lanes].passed.at(turn);
}

void run_grid(unsigned ctas, unsigned threads, unsigned shared_bytes, void (*thread)(void*), void* params) {
  body = thread;
  body_params = params;
  ASAN_POISON_MEMORY_REGION(tgemm::shared_memory, sizeof(tgemm::shared_memory));
  ASAN_UNPOISON_MEMORY_REGION(tgemm::shared_memory, shared_bytes);
  for (blockIdx.x = 0; blockIdx.x < ctas; ++blockIdx.x) {
    memset(tgemm::shared_memory, 0xFF, shared_bytes);
    run_cta(threads);
  }
}

}  // namespace emulation
