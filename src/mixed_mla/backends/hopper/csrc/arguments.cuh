// What a decode launch is told. The kernel is compiled with what `variant` in variants.py defines.
// cuda/structs.py reads these structs from this file, and arguments.py fills them.
#pragma once
#include "base.cuh"

enum Mode { CONTIGUOUS, PAGES, SLOTS };  // how tokens are found: Ragged; Paged and PageList; Sparse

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
  int rope_apart, causal;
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
struct Grid {
  int each;
  Divisor team, teams, workers, crew;
};

struct OfGrid {
  int requests;  // under Sparse, each query is one
  int queries;   // in all requests
  Grid grid;
  Grid narrow;  // for a packed q, with the crew that a single query takes
};

// All that the shapes of a call decide, in parts that the host remakes only when they change.
struct Shapes : OfLayout, OfRows, OfSpec, OfGrid {};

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

struct MaskStrides {  // bytes
  i64 request, query, token;
};

struct Options {
  const float* sinks;
  const u8* mask;
  MaskStrides mask_strides;
  int lse_without_sinks;
};

// The PARAMETER of a kernel that is compiled with SINKS, MASKED or EXTRA. Any other takes the `Arguments` alone.
struct Extended {
  Arguments first;
  Arguments extra;  // of the second cache and its layout: the queries and the grid are the first's
  Options options;
};

DEVICE const Options& options_of(const Arguments& args) { return ((const Extended&)args).options; }
DEVICE const Arguments& source_of(const Arguments& args, u32 extra) { return (&args)[extra]; }
