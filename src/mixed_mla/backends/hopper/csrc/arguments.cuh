// What a decode launch is told. The kernel is compiled with FORMAT, ROWS, MODE and BLOCKS_PER_SM defined.
#pragma once
#include "base.cuh"

enum Mode { CONTIGUOUS, PAGES, SLOTS };  // how tokens are found: Ragged; Paged and PageList; Sparse
constexpr int TILE = 64;                 // tokens: the M of wgmma
constexpr int CONSUMERS = 256, PRODUCERS = 128, THREADS = CONSUMERS + PRODUCERS;

struct IndexTensor {
  i64 strides[3];  // bytes
  int wide, given;
  DEVICE Index load(const u8* data, u32 i, u32 j = 0) const {
    Index index;
    index.load(data + i * strides[0] + j * strides[1], wide, given);
    return index;
  }
};

struct RowStrides {  // bytes, in q or out
  i64 request, query, head;
};

// What the shapes of a call decide: `Shapes` in arguments.py.
struct Shapes {
  IndexTensor indptr, lengths, indices, q_indptr;
  SlotStrides data, rope, scales;
  RowStrides q, q_rope, out;
  int requests;        // under Sparse, each query is one
  int q_len, queries;  // in each request (0 if q is packed), and in all
  int slots, pages;
  int list_length;  // entries in a row of a page table or of Sparse's indices, or in all of a page list
  int last_page;    // whether `lengths` counts only the tokens of the last page
  int rope_apart, causal, invariant;
  Type q_type, out_type;
  int team, each;  // see Schedule
  Divisor teams, workers, crew, heads, page_size, lists;  // lists: Sparse's for each entry of the batch
};

struct Arguments {
  const u8 *indptr, *lengths, *indices, *q_indptr;
  const u8 *data, *rope, *scales;
  const u8 *q, *q_rope;
  const float* q_scale;
  u8* out;
  float* lse;
  float* scratch;  // partials, then their LSEs
  u32* counters;   // zero before and after
  float softmax_scale;
  Shapes shapes;
};

#ifdef TRACE
#define MARK(t, i) if (threadIdx.x == t) { u64* at_ = (u64*)(dynamic_shared() + SHARED_BYTES - 128) + i; if (i == 0 || i > 7 || *at_ == 0) *at_ = clock64(); }
#else
#define MARK(t, i)
#endif
