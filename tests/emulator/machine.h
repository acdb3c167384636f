// Runs a CUDA kernel's threads as fibers on one core. A warp, chosen at random, runs until it blocks, so a
// missing barrier shows as a wrong result, and a wait that can hang as a deadlock.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

namespace machine {

inline unsigned long long end;  // an address that no asynchronous copy may touch
inline bool overread;           // whether one did

constexpr unsigned LANES = 32;
constexpr int BARRIERS = 16;     // of a block
constexpr int OFFER_BYTES = 16;  // the most that a lane exchanges
constexpr int SHARED_ALIGNMENT = 1024;
constexpr int JUMP_WORDS = 5;  // of __builtin_setjmp's buffer
constexpr size_t STACK_BYTES = 32 << 10;

struct Barrier {
  uint32_t generation = 0;
  uint32_t arrived = 0;
  uint32_t any[2] = {};
};

struct Warp {
  Barrier barrier;
  alignas(OFFER_BYTES) char values[2][LANES][OFFER_BYTES];
};

struct Thread {
  void* resume[JUMP_WORDS];
  bool begun = false;
  bool done = false;
  const uint32_t* watched = nullptr;  // it sleeps while *watched == unchanged
  uint32_t unchanged = 0;
  const uint32_t* polled = nullptr;
  uint32_t last_poll = 0;
  struct Copy {
    void* to;
    const void* from;
    int real;
  };
  std::vector<Copy> copies;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  bool ready() const { return !done && !(watched && *watched == unchanged); }
};

struct Block {
  unsigned index, running;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Barrier barriers[BARRIERS];
  std::unique_ptr<unsigned char, decltype(&free)> shared;

  Block(unsigned index, unsigned count, size_t bytes)
      : index(index),
        running(count),
        threads(count),
        warps(count / LANES),
        shared((unsigned char*)aligned_alloc(SHARED_ALIGNMENT, (bytes / SHARED_ALIGNMENT + 1) * SHARED_ALIGNMENT),
               free) {
    memset(shared.get(), 0xFF, bytes);  // NaN in every type
  }
};

struct Index {
  unsigned x;
};
inline Index thread_index, block_index, grid_size;
inline Block* block;
inline Thread* self;
inline void* scheduler[JUMP_WORDS];
inline void (*body)();

inline unsigned lane() { return thread_index.x % LANES; }

[[gnu::noinline, noreturn]] inline void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] inline void sleep_while(const uint32_t* watched, uint32_t unchanged) {
  if (*watched != unchanged) return;
  self->watched = watched;
  self->unchanged = unchanged;
  if (!__builtin_setjmp(self->resume)) jump(scheduler);
  self->watched = nullptr;
}

// Returns whether any of the `count` threads brought `flag`.
inline bool meet(Barrier& barrier, unsigned count, bool flag = false) {
  uint32_t generation = barrier.generation;
  if (barrier.arrived++ == 0) barrier.any[generation % 2] = 0;
  barrier.any[generation % 2] |= flag;
  if (barrier.arrived == count) {
    barrier.arrived = 0;
    ++barrier.generation;
  }
  sleep_while(&barrier.generation, generation);
  return barrier.any[generation % 2];
}

// Each lane offers a value. Returns a function from a lane to its value, good until the exchange after next.
template <class T> auto exchange(const T& mine) {
  static_assert(sizeof(T) <= OFFER_BYTES);
  Warp& warp = block->warps[thread_index.x / LANES];
  auto values = warp.values[warp.barrier.generation % 2];
  memcpy(values[lane()], &mine, sizeof mine);
  meet(warp.barrier, LANES);
  return [values](unsigned lane) {
    T value;
    memcpy(&value, values[lane], sizeof value);
    return value;
  };
}

inline void leave() {
  self->done = true;
  --block->running;
  jump(scheduler);
}

inline void begin() {
  body();
  leave();
}

[[gnu::noinline]] inline void run(unsigned thread) {
  self = &block->threads[thread];
  thread_index.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (self->begun) jump(self->resume);
  self->begun = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {self->stack.get(), 0, STACK_BYTES};
  makecontext(&context, begin, 0);
  setcontext(&context);
}

inline bool run_warp(unsigned warp) {
  bool ever = false;
  for (bool moved = true; moved; ever |= moved) {
    moved = false;
    for (unsigned thread = LANES * warp; thread < LANES * (warp + 1); ++thread) {
      if (!block->threads[thread].ready()) continue;
      run(thread);
      moved = true;
    }
  }
  return ever;
}

// At most `resident` blocks exist at a time. Returns false on a deadlock.
inline bool launch(unsigned blocks, unsigned threads, size_t shared_bytes, unsigned resident) {
  static std::mt19937 random(0);
  grid_size.x = blocks;
  std::vector<std::unique_ptr<Block>> live;
  for (unsigned next = 0; next < blocks || !live.empty();) {
    while (next < blocks && live.size() < resident) {
      live.push_back(std::make_unique<Block>(next++, threads, shared_bytes));
    }
    bool moved = false;
    size_t warps = live.size() * (threads / LANES);
    size_t first = random() % warps;
    for (size_t i = 0; i < warps && !moved; ++i) {
      block = live[(first + i) % live.size()].get();
      block_index.x = block->index;
      moved = run_warp((first + i) % warps / live.size());
    }
    if (!moved) return false;
    if (!block->running) live.erase(std::find_if(live.begin(), live.end(), [](auto& b) { return b.get() == block; }));
  }
  return true;
}

}  // namespace machine
