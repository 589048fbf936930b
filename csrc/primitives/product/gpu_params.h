// What the product's kernels and their launch plans agree on.
#pragma once

#include "primitives/product/params.h"

namespace gradvar::product {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;   // elements that a thread of a sum or a copy loads at once
constexpr int kColumnRun = 4;  // adjacent columns of a sum that one load fetches, where it can

// Of a tile. With multiply-adds, each of 16 x 16 threads has two 16-byte runs of rows and two of
// columns.
template <class T>
constexpr int kSide = 16 * 2 * 16 / sizeof(T);

// How the general loop reads a factor.
struct Loading {
  enum Unit { kElements, kUnalignedRuns, kAlignedRuns } unit;
  bool along_depth;  // the direction of runs, and of adjacent threads
};

// What tensor cores are given. With kNone they are not used.
enum class Operand { kNone, kFloat16, kBfloat16, kTf32 };

struct Reading {
  Operand operand;
  bool along_depth;  // the direction of the slabs' lines in shared memory
  Loading loadings[2];
  // The strided loop takes over where both factors are aligned runs in that direction, and their
  // lines lie evenly apart.
  bool is_strided;
  bool joins_samples;  // an output's samples follow each other as its positions do
  i64 line_strides[2];
};

struct ProductParameters {
  Product job;
  Tiling tiling;
  Reading reading;
  i64 plane_depth;  // a multiple of kLocated
};

// An engine's threads, and its shared memory: so many stages, each a slab of both factors.
template <class T, int Side>
struct FmaShape {
  using Value = T;
  static constexpr int kSide = Side, kThreads = product::kThreads, kDepth = 16;
  static constexpr int kLineBytes = Side * sizeof(T) + 16, kSlabBytes = kDepth * kLineBytes;
  static constexpr int kStages = kSlabBytes > 8192 ? 2 : 3;  // two blocks fit on any card
};

template <int Side>
struct TensorShape {
  using Value = float;
  static constexpr int kSide = Side, kThreads = 2 * Side, kResidentBlocks = 256 / kThreads;
  static constexpr int kSlabBytes = 16384, kStages = 3;
};

constexpr int kLocated = 128;  // positions of each factor that the general loop finds at a time
constexpr i64 kAbsent = -(1LL << 62);  // the offset of what only fills a slab up

// Each member of Place has an array, so that adjacent threads read from different banks.
struct Places {
  i64 offset[kLocated];
  int at[3][kLocated];
};

// Where a tile's summands lie, in the left and the right factor.
template <class T>
struct Located {
  Places features[2], positions[2];
  int following[2][kLocated];  // positions of the same piece, from this one on
  T weights[kLocated];
  Cursor cursors[2][kLocated];
};

template <class Shape>
struct EngineShared {
  union alignas(128) {
    char stages[Shape::kStages][2][Shape::kSlabBytes];
    struct {
      char slabs[2][Shape::kSlabBytes];
      Located<typename Shape::Value> located;
    } general;
  };
  // Kept here through the main loop, which has no register to spare.
  Tile tile;
  i64 depth;
  bool is_spoiled;
  double scratch[Shape::kThreads / 32];
};

template <class T>
struct OuterShared {
  alignas(16) T factors[2][kSide<T>];
};

struct ElementwiseShared {
  double parts[kColumnRun][kThreads];
};

}  // namespace gradvar::product
