// The inner products of whole gradients, for one tile of pairs of samples at a time.
#pragma once

#include <vector>

#include "ops/inner/matrices.h"

namespace gradvar::inner {

struct Span {
  i64 first, count;
};

// One parameter's gradients for two sets of samples, as matrices of one shape. They may be one
// object.
struct Pair {
  const Gradients *a, *b;

  // The inner product of two outer products is the product of the factors' inner products.
  bool is_factored() const {
    return a->rank_one() && b->rank_one() && !a->scale.data && !b->scale.data;
  }
};

// Holds up to `entries` of them. It shares `gram`, whose result it overwrites.
template <class T>
class GradientTile {
 public:
  GradientTile(Call& call, i64 entries, const Gram<T>& gram);

  // [sample of a][sample of b], over all the parameters.
  double* of(const std::vector<Pair>& parameters, Span rows, Span columns);

 private:
  void add(Floats first, Floats second, double factor, i64 rows, i64 columns);
  void add_factored(const Gradients& a, const Gradients& b);
  void add_bands(const Gradients& a, const Gradients& b);

  Call& call_;
  const Gram<T>& first_;
  const Gram<T> second_;
  double* total_;
  bool filled_ = false;
};

// How many samples a tile is high, if it is to occupy the whole device: a multiple of kTileUnit.
constexpr i64 kTileUnit = 64;

inline i64 tile_height(const Call& call) {
  return call.on_gpu() ? round_up(lesser(16 * call.multiprocessors(), 2048), kTileUnit)
                       : 6 * kTileUnit;
}

inline i64 tile_width(const Call& call) { return (call.on_gpu() ? 2 : 4) * tile_height(call); }

// body(span), for `count` things in runs of at most `length`.
template <class Body>
void for_spans(i64 count, i64 length, Body body) {
  for (i64 first = 0; first < count; first += length)
    body(Span{first, lesser(length, count - first)});
}

}  // namespace gradvar::inner
