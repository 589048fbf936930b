// The CUDA algorithms, as lists of launches.
#include <algorithm>

#include "ops/parity/exact.h"
#include "ops/parity/steps.h"

namespace gradvar::parity {
namespace {

constexpr const char* kSource = "ops/parity/cuda.cuh";
constexpr int kResidentBlocks = 2;         // per multiprocessor, at most
constexpr i64 kScratchBudget = 1LL << 30;  // bytes; past it, fewer blocks take part

template <class T>
Kernel kernel(const std::string& stem, size_t shared_bytes) {
  return {kSource, stem + (sizeof(T) == 4 ? "_f32" : "_f64"), kThreads, shared_bytes};
}

void finish(Call& call, const Sums* partial, i64 blocks, const Output& output) {
  call.launch({kSource, "parity_finish", kThreads, sizeof(FinishShared)}, 1,
              FinishParameters{partial, static_cast<int>(blocks), output.scale, output.result});
}

}  // namespace

template <class T>
void plan_relu(Call& call, const Network& net, Subcube cube, const Output& output) {
  const i64 units = net.widths[1];
  const i64 tiles = ceil_div(1LL << cube.bits, kThreads << kRegisterBits<T>);
  const i64 limbs = net.loss == Loss::kHinge ? kThreads * shallow_limbs<T>() : 0;
  const i64 blocks = std::min<i64>(tiles, call.multiprocessors() * kResidentBlocks);
  const SweepParameters job{net,
                            cube,
                            call.reserve<T>((units + 1) * kThreads),
                            call.reserve<double>(units * net.widths[0]),
                            call.reserve<Sums>(blocks),
                            call.reserve<double>(3 * units),
                            call.reserve<double>(2 * units * (net.widths[0] + 1)),
                            call.reserve<Limb>(blocks * limbs)};
  if (!call.ready()) return;
  call.launch(kernel<T>("parity_tables", 0), units, job);
  const char* stem = net.loss == Loss::kHinge ? "parity_sweep_hinge" : "parity_sweep";
  call.launch(kernel<T>(stem, sizeof(SweepShared<T>)), blocks, job);
  finish(call, job.partial, blocks, output);
}

template <class T>
void plan_layers(Call& call, const Network& net, const Points& points, const Output& output) {
  const LayerSizes sizes(net);
  const bool kinks = has_kinks(net);
  const i64 per_block = sizes.scratch_rows() * kTilePoints * (kinks ? sizeof(double) : sizeof(T));
  const i64 limbs = exact_limbs<T>(net);
  const i64 blocks =
      std::min<i64>({ceil_div(points.count, kTilePoints), call.multiprocessors() * kResidentBlocks,
                     ceil_div(kScratchBudget, per_block + limbs * sizeof(Limb))});
  const LayersParameters job{net,
                             points,
                             sizes.widest,
                             sizes.scratch_rows(),
                             call.reserve<char>(blocks * per_block),
                             call.reserve<double>(blocks * net.layers * kTilePoints),
                             output.summands,
                             call.reserve<Sums>(blocks),
                             output.tap,
                             call.reserve<Limb>(blocks * limbs)};
  if (!call.ready()) return;
  const std::string stem = output.tap.stride ? "parity_factors" : "parity_layers";
  call.launch(kinks ? kernel<T>(stem + "_kinks", sizeof(LayersShared<double>))
                    : kernel<T>(stem, sizeof(LayersShared<T>)),
              blocks, job);
  if (output.result) finish(call, job.partial, blocks, output);
}

template void plan_relu<float>(Call&, const Network&, Subcube, const Output&);
template void plan_relu<double>(Call&, const Network&, Subcube, const Output&);
template void plan_layers<float>(Call&, const Network&, const Points&, const Output&);
template void plan_layers<double>(Call&, const Network&, const Points&, const Output&);

}  // namespace gradvar::parity
