#include "primitives/product/gpu_plan.h"

#include <algorithm>

#include "cuda/alignment.h"
#include "primitives/product/jobs.h"
#include "runtime/each.h"

namespace gradvar::product {
namespace {

// With fewer summands the work is storing the results, which the other engine does in wider runs.
constexpr double kLeastTensorDepth = 16;
constexpr i64 kLeastStridedDepth = 16;  // it fills each sample up to whole slabs
constexpr i64 kLeastPlaneDepth = 256;
// Unaligned runs leave the last tile or slab of a line to single elements.
constexpr i64 kLeastUnalignedLine = 256;

template <class T>
Kernel kernel(const std::string& stem, size_t shared_bytes) {
  return {Clear::kSource, stem + (sizeof(T) == 4 ? "_f32" : "_f64"), kThreads, shared_bytes};
}

double depth_of_output(const Product& job) {
  return job.pieces.per_sample * samples_of(job.target, 0) * job.left.positions.length;
}

Operand operand_of(const Call& call, const Product& job) {
  const Dtype dtype = job.left.dtype;
  const double depth = job.target.weights ? job.left.positions.length : depth_of_output(job);
  if (dtype != job.right.dtype || depth < kLeastTensorDepth) return Operand::kNone;
  const Operand wanted = dtype == Dtype::kFloat16                      ? Operand::kFloat16
                         : dtype == Dtype::kBfloat16                   ? Operand::kBfloat16
                         : dtype == Dtype::kFloat32 && job.allows_tf32 ? Operand::kTf32
                                                                       : Operand::kNone;
  return wanted != Operand::kNone && call.architecture() >= 80 ? wanted : Operand::kNone;
}

Loading loading_of(const View& view, int run, bool tiles_hold_whole_runs) {
  if (tiles_hold_whole_runs && has_runs(view, view.features, view.positions, run)) {
    return {Loading::kAlignedRuns, false};
  }
  if (has_runs(view, view.positions, view.features, run)) return {Loading::kAlignedRuns, true};
  const bool along_depth = !runs_along_features(view);
  const Axes& line = along_depth ? view.positions : view.features;
  const bool is_long = is_contiguous(view, line) && line.length >= kLeastUnalignedLine;
  return {is_long ? Loading::kUnalignedRuns : Loading::kElements, along_depth};
}

// Hands the product to the strided loop, if it suits that.
template <class T>
void try_strided(Reading& reading, const Product& job) {
  const Target& target = job.target;
  const i64 length = job.left.positions.length;
  bool suits = !is_ragged(job.pieces), joins = !target.weights;
  for (int side = 0; side < 2; ++side) {
    const View& view = side ? job.right : job.left;
    const Loading loading = reading.loadings[side];
    const Axes& lines = reading.along_depth ? view.features : view.positions;
    suits &= loading.unit == Loading::kAlignedRuns && loading.along_depth == reading.along_depth &&
             lines.count == 1;
    // Multiply-adds take a slab as it is, with no conversion, transposition or weights.
    suits &= reading.operand != Operand::kNone || (view.dtype == kDtype<T> && !target.weights);
    const i64 next_sample = samples_of(target, 0) > 1 ? target.outputs * view.sample_stride : 0;
    joins &= length == 1 || next_sample == length * view.positions.stride[0];
    reading.line_strides[side] = length == 1 ? next_sample : lines.stride[0];
  }
  const i64 depth = length * (joins ? samples_of(target, 0) : 1);
  const bool can_be_cut = job.planes == 1 || joins || samples_of(target, 0) == 1;
  reading.joins_samples = joins;
  reading.is_strided = suits && can_be_cut && depth >= kLeastStridedDepth &&
                       std::max(depth, target.samples) < 1LL << 30;
}

// Those that do not return at once.
template <class T>
i64 busy_tiles(const Product& job) {
  const Tiling tiling = tiling_of(job, kSide<T>, kSide<T>);
  return job.symmetric ? job.target.outputs * tiling.row_tiles * (tiling.row_tiles + 1) / 2
                       : tile_count(job, tiling);
}

}  // namespace

template <class T>
Reading reading_of(const Call& call, const Product& job) {
  const Operand operand = sizeof(T) == 4 ? operand_of(call, job) : Operand::kNone;
  const int run = 16 / (operand == Operand::kNone ? sizeof(T) : item_bytes(job.left.dtype));
  // A run of features must not cross the edge of a band or a group.
  const Band& band = job.target.band;
  const bool whole_rows =
      band.first_row % run == 0 && band.rows % run == 0 && job.group_rows % run == 0;
  const Loading left = loading_of(job.left, run, whole_rows);
  const Loading right = loading_of(job.right, run, band.columns % run == 0);
  Reading reading{operand, false, {left, right}, false, false, {}};
  if (operand != Operand::kNone) {  // its runs must lie in the slabs' direction
    reading.along_depth = (left.unit >= right.unit ? left : right).along_depth;
    for (Loading& loading : reading.loadings) {
      if (loading.along_depth != reading.along_depth) loading.unit = Loading::kElements;
    }
  }
  try_strided<T>(reading, job);
  return reading;
}

template <class T>
int planes_for(const Call& call, const Product& job) {
  if (!call.on_gpu()) return 1;
  const auto most = static_cast<i64>(depth_of_output(job)) / kLeastPlaneDepth;
  return static_cast<int>(
      std::max(1LL, std::min(most, 2 * call.multiprocessors() / busy_tiles<T>(job))));
}

// The rates are those of an H100's data sheet and of the kernels' shared loads, not measured ones.
template <class T>
double time_of(const Call& call, const Product& job) {
  constexpr double kStartAndEnd = 48;  // of a tile, in summands
  const Operand operand = reading_of<T>(call, job).operand;
  const double rate = operand == Operand::kNone   ? 4.0 / sizeof(T)
                      : operand == Operand::kTf32 ? 3
                                                  : 6;
  const i64 waves = ceil_div(busy_tiles<T>(job) * job.planes, call.multiprocessors());
  return kLaunchTime +
         (depth_of_output(job) / job.planes + kStartAndEnd) * waves * kSide<T> * kSide<T> / rate;
}

template <class T>
void launch(Call& call, const Product& job) {
  if (!call.ready()) return;
  const Tiling tiling = tiling_of(job, kSide<T>, kSide<T>);
  const i64 plane_depth =
      job.planes == 1
          ? 1LL << 62
          : round_up(ceil_div(static_cast<i64>(depth_of_output(job)), job.planes), kLocated);
  const ProductParameters parameters{job, tiling, reading_of<T>(call, job), plane_depth};
  const Kernel matrix = engine_kernel<T>(Clear::kSource, "product_matrix", parameters.reading);
  call.launch(is_outer(job) ? kernel<T>("product_outer", sizeof(OuterShared<T>)) : matrix,
              tile_count(job, tiling) * job.planes, parameters);
}

template <class T>
void launch(Call& call, Elementwise job, i64 depth) {
  const Band& band = job.target.band;
  const i64 width = width_of(job.target);
  if (is_scaled_copy(job)) {
    return call.launch(kernel<T>("product_copy", 0), ceil_div(width, kInFlight * kThreads), job);
  }
  const auto suits_runs = [](const View& view) {
    return !view.data || has_runs(view, view.features, view.positions, kColumnRun);
  };
  const bool in_runs = suits_runs(job.left) && suits_runs(job.right) && width % kColumnRun == 0 &&
                       band.first_row * band.columns % kColumnRun == 0;
  const int size = in_runs ? kColumnRun : 1;
  // Across features, 32 columns side by side keep the reads in whole sectors.
  const int most = runs_along_features(job.left) && width >= 32 ? kThreads * size / 32 : kThreads;
  for (job.parts = 1; job.parts < most && 16 * job.parts <= depth;) job.parts *= 2;
  const i64 blocks = ceil_div(job.target.outputs * width / size, kThreads / job.parts);
  call.launch(
      kernel<T>(in_runs ? "product_runs" : "product_elementwise", sizeof(ElementwiseShared)),
      grid_for(call, blocks), job);
}

template <class T>
void launch(Call& call, const Scatter& job, i64 threads) {
  call.launch(kernel<T>("product_scatter", 0), grid_for(call, ceil_div(threads, kThreads)), job);
}

#define GRADVAR_PLANS(T)                                       \
  template void launch<T>(Call&, const Product&);              \
  template void launch<T>(Call&, Elementwise, i64);            \
  template void launch<T>(Call&, const Scatter&, i64);         \
  template Reading reading_of<T>(const Call&, const Product&); \
  template int planes_for<T>(const Call&, const Product&);     \
  template double time_of<T>(const Call&, const Product&);
GRADVAR_PLANS(float)
GRADVAR_PLANS(double)

}  // namespace gradvar::product
