// A block's share of one pass over a request, as the producer announces it.
#pragma once
#include "arguments.cuh"
#include "sizes.cuh"

struct alignas(CHUNK_BYTES) Split {
  int entry, first_query, first_row, rows;
  int tokens;
  int seen;    // tokens that the first query sees, and each later one sees one more; with a mask, all do
  int parts;   // partials that make up the pass: 1 if this is all of it. 0 marks the end of a block's splits
  int rank;    // the place of this split's first among them
  int leader;  // a number for the block that has the pass's first tokens; those that have the next follow it

  // With INVARIANT: see cuts.cuh.
  int piece;        // tokens
  int first_piece;  // the place of the pass's in the pool

  DEVICE i64 offset(const Shapes& shapes, const RowStrides& strides, u32 row) const {
    u32 query = first_query + shapes.heads.quotient(first_row + row);
    return u32(entry) * strides.request + query * strides.query +
           shapes.heads.remainder(first_row + row) * strides.head;
  }
  DEVICE int stretch(const Shapes& shapes) const { return INVARIANT ? piece : shapes.stretch; }
};
