// Results are stored in cells. A cell is up to a chunk of shorts: the pairs of columns that one thread has of one row,
// a pair from each strip of a side. This is where they belong in the output.
#pragma once
#include "schedule.cuh"

constexpr int CELL_PAIRS = UPRIGHT ? CHUNK_WORDS : STRIPS;
constexpr int CELL_COLUMNS = 2 * CELL_PAIRS;
using Cell = u32[CELL_PAIRS];

// A cell as one access to memory takes it.
template <int WORDS> struct Vector;
template <> struct Vector<1> {
  using Type = u32;
};
template <> struct Vector<2> {
  using Type = uint2;
};
template <> struct Vector<CHUNK_WORDS> {
  using Type = uint4;
};
using StoredCell = Vector<CELL_PAIRS>::Type;

// A row's cells go by quads, then warps, then sides. A warp's of one side make a set.
constexpr u32 SET_CELLS = QUADS;
constexpr u32 ROW_CELLS = LATENT / CELL_COLUMNS;
constexpr u32 SIDE_CELLS = ROW_CELLS / SIDES;
constexpr u32 ROW_SETS = ROW_CELLS / SET_CELLS;
constexpr u32 SIDE_SETS = ROW_SETS / SIDES;
static_assert(UPRIGHT || SIDE_SETS == WARPS);

DEVICE u32 pair_of(const StoredCell& cell, int m) { return ((const u32*)&cell)[m]; }
DEVICE StoredCell stored(const Cell& pairs) {
  StoredCell cell;
  UNROLL for (int m = 0; m < CELL_PAIRS; ++m) {
    ((u32*)&cell)[m] = pairs[m];
  }
  return cell;
}

// The first of the columns in which a set has its pairs number m.
DEVICE u32 first_column(u32 side, u32 warp, int m) {
  if constexpr (UPRIGHT) return side * SIDE_COLUMNS + SET_CELLS * CELL_COLUMNS * warp + MATRIX * m;
  u32 own = Format::first_column(warp, m);
  return side * SIDE_COLUMNS + own;
}

// Where a cell's first pair belongs in the output.
DEVICE u16* place_of(const Arguments& args, const Split& split, u32 row, u32 side, u32 warp, u32 quad) {
  u32 in_set;
  if constexpr (UPRIGHT) {
    in_set = quad / QUAD * (QUAD * CELL_COLUMNS) + quad % QUAD * 2;
  } else if constexpr (!Format::COLUMNS_APART) {
    in_set = 2 * quad;
  } else {
    in_set = quad % 2 * MATRIX + quad / 2 * 2;  // quads have traded columns to make neighbours
  }
  return (u16*)(args.out + split.offset(args.shapes, args.shapes.out, row)) + first_column(side, warp, 0) + in_set;
}

// Of a cell by its number among all rows'.
DEVICE u16* place_of(const Arguments& args, const Split& split, u32 cell) {
  return place_of(args, split, cell / ROW_CELLS, cell / SIDE_CELLS % SIDES, cell / SET_CELLS % SIDE_SETS,
                  cell % SET_CELLS);
}

DEVICE void store_cell(u16* place, const Cell& pairs) {
  UNROLL for (int m = 0; m < CELL_PAIRS; ++m) {
    *(u32*)(place + first_column(0, 0, m)) = pairs[m];
  }
}

DEVICE void store_lse(const Arguments& args, const Split& split, u32 row, float base_2) {
  const Shapes& shapes = args.shapes;
  args.lse[(split.entry * shapes.q_len + split.first_query) * shapes.heads.value + split.first_row + row] =
      base_2 * LN_2;
}
