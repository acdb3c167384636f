// What a decode launch is told. The kernel is compiled with FORMAT, MODE, ROWS and SHARED_BYTES defined.
#pragma once
#include "base.cuh"

enum Mode { CONTIGUOUS, PAGES, SLOTS };  // how tokens are found: Ragged; Paged and PageList; Sparse
constexpr int TILE = 64;                 // tokens: the M of wgmma

// A block's warpgroups form a pipeline. The producer copies tiles. The scorers take them in turn, and make
// probabilities. The accumulators weigh the values by those, and share the columns. Few rows leave most of the
// work in decoding, which is the scorers'; many fill the accumulators' registers.
constexpr int SCORERS = ROWS == 64 ? 1 : 2, ACCUMULATORS = 3 - SCORERS;
constexpr int WARPGROUP = 128, CONSUMERS = (SCORERS + ACCUMULATORS) * WARPGROUP, THREADS = CONSUMERS + WARPGROUP;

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
  i64 scales_extent;   // bytes from the first scale to past the last
  int requests;        // under Sparse, each query is one
  int q_len, queries;  // in each request (0 if q is packed), and in all
  int slots, pages;
  int list_length;  // entries in a row of a page table or of Sparse's indices, or in all of a page list
  int last_page;    // whether `lengths` counts only the tokens of the last page
  int in_bulk;      // whether a whole tile is one run of bytes, and so are its scales
  int rope_apart, causal, invariant;
  Type q_type, out_type;
  int each;     // see Schedule
  int stretch;  // tokens, in whole tiles: see stretch.cuh
  Divisor team, teams, workers, crew, heads, page_size, lists;  // lists: Sparse's for each entry of the batch
};

struct Arguments {
  const u8 *indptr, *lengths, *indices, *q_indptr;
  const u8 *data, *rope, *scales;
  const u8 *q, *q_rope;
  const float* q_scale;
  u8* out;
  float* lse;
  u8* partials;
  u32* counters;  // zero before and after
  float softmax_scale;
  Shapes shapes;
};
