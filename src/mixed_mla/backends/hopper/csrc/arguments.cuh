// What a decode launch is told. The kernel is compiled with what `variant` in variants.py defines.
// arguments.py packs these structs as they are declared here.
#pragma once
#include "base.cuh"
//
#include <sm90.cuh>  // in brackets, like ptx.cuh

constexpr int LATENT = LATENT_WIDTH, WIDTH = LATENT_WIDTH + ROTARY_WIDTH;

enum Mode { CONTIGUOUS, PAGES, SLOTS };  // how tokens are found: Ragged; Paged and PageList; Sparse
constexpr int TILE = 64;                 // tokens: the M of wgmma

// A block's warpgroups form a pipeline. The producer copies tiles. The scorers take them in turn, and make
// probabilities. The accumulators weigh the values by those, and share the columns. Few rows leave most of the
// work in decoding, which is the scorers'; many fill the accumulators' registers.
constexpr int SCORERS = ROWS == 64 ? 1 : 2, ACCUMULATORS = 3 - SCORERS;
constexpr int WARPGROUP = 128, CONSUMERS = (SCORERS + ACCUMULATORS) * WARPGROUP, THREADS = CONSUMERS + WARPGROUP;

struct IndexTensor {
  i64 outer, inner, step;  // bytes: along the first two axes, and along the last of a list of pages or slots
  int wide, given;
  DEVICE Index load(const u8* data, u32 i, u32 j = 0) const {
    Index index;
    index.load(data + i * outer + j * inner, wide, given);
    return index;
  }
};

struct RowStrides {  // bytes, in q or out
  i64 request, query, head;
};

// What stays the same from step to step.
struct OfSpec {
  SlotStrides data, rope, scales;
  i64 scales_extent;  // bytes from the first scale to past the last
  int q_len;          // queries in each request, or 0 if q is packed
  int slots, pages;
  int last_page;  // whether `lengths` counts only the tokens of the last page
  int in_bulk;    // whether a whole tile is one run of bytes, and so are its scales
  int rope_apart, causal, invariant;
  Type q_type, out_type;
  int stretch;  // tokens, in whole tiles: see stretch.cuh
  Divisor heads, page_size;
  Divisor lists;  // Sparse's, for each entry of the batch
};

struct OfLayout {
  IndexTensor indptr, lengths, indices;
  int list_length;  // entries in a row of a page table or of Sparse's indices, or in all of a page list
};

struct OfRows {
  IndexTensor q_indptr;
  RowStrides q, q_rope, out;
};

// See Schedule.
struct OfGrid {
  int requests;  // under Sparse, each query is one
  int queries;   // in all requests
  int each;
  Divisor team, teams, workers, crew;
};

// All that the shapes of a call decide, in parts that the host remakes only when they change.
struct Shapes : OfLayout, OfRows, OfSpec, OfGrid {
};

struct Scratch {
  u8* partials;
  u32* counters;  // zero before and after
};

struct Arguments {
  const u8 *indptr, *lengths, *indices, *q_indptr;
  const u8 *data, *rope, *scales;
  const u8 *q, *q_rope;
  const float* q_scale;
  u8* out;
  float* lse;
  Scratch scratch;
  float softmax_scale;
  Shapes shapes;
};
