// A matrix term is a sum of one outer product for each position. Inner products need only those.
#pragma once

#include "ops/inner/tiles.h"

namespace gradvar::inner {

using per_sample::Kind;
using per_sample::Term;

// Whether the term is such a sum, which a grouped convolution is not.
inline bool has_positions(const Term& term) {
  return term.kind != Kind::kElementwise && term.group_rows == term.rows;
}

inline i64 position_count(const Term& term, i64 samples) {
  return (is_ragged(term.pieces) ? term.pieces.ragged_count : samples) * term.positions();
}

// How many of them to take at a time.
i64 positions_at_once(const Call& call, const Term& term, i64 item_bytes, i64 most);

// Some of a term's positions as dense rows, without its factor, in workspace that stays reserved.
template <class T>
struct Positions {
  Positions(Call& call, const Term& term, Span span);

  Owners owners;
  const i64* table_rows;  // as LabelPositions::rows
  T *left_data, *right_data;
  Rows left, right;  // a lookup has no left
};

template <class T>
void add_blocks(Call& call, const AddBlocks& job);

}  // namespace gradvar::inner
