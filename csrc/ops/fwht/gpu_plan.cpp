// Cuts a dense transform into passes for a GPU. Each pass costs about one copy, so there are as few
// as registers allow, on the smallest tiles that need no more: those leave room for more blocks.
#include "ops/fwht/steps.h"

namespace gradvar::fwht {
namespace {

constexpr int kSmallest = ceil_log2(kFewestPackets), kLargest = ceil_log2(kMostPackets);

// Tiles hold float32, unless the dtype is float64.
int packet_bits(Dtype dtype) { return dtype == Dtype::kFloat64 ? 1 : 2; }

// `size` is the logarithm of the packets per thread.
int tile_bits(Dtype dtype, int size) { return packet_bits(dtype) + kLaneBits + size + kWarpBits; }

// A tile's rows are at least 8 packets wide, which is a cache line, unless the array's are
// narrower.
int levels_that_fit(Dtype dtype, int size, i64 width) {
  return tile_bits(dtype, size) - lesser(ceil_log2(width), packet_bits(dtype) + 3);
}

int count_passes(const Dense& job, int size) {
  int passes = 0, done = 0;
  do {
    done += levels_that_fit(job.dtype, size, job.width << done);
    ++passes;
  } while (done < job.levels);
  return passes;
}

// Whether some packet would be misaligned, or cross the end of a row.
bool is_ragged(const Dense& job) {
  const i64 packet = 1 << packet_bits(job.dtype);
  const i64 row = is_power_of_two(job.width) ? job.groups * job.width << job.levels : job.width;
  const u64 addresses = reinterpret_cast<u64>(job.from) | reinterpret_cast<u64>(job.to);
  return row % packet || addresses % (packet * item_bytes(job.dtype));
}

// The largest tiles that the job uses. Ragged kernels come in the smallest size only.
int largest_size(const Dense& job) {
  int size = kSmallest;
  while (!is_ragged(job) && count_passes(job, size) > count_passes(job, kLargest)) ++size;
  return size;
}

// The exchange swaps the warp's number with the top bits of the packet's.
Access access(const Pass& pass, const void* data, Dtype dtype, int size, bool exchanged) {
  const int slot = 1 << (packet_bits(dtype) + kLaneBits);  // what a warp moves at once
  const int packets = 1 << size, in_a_row = exchanged ? packets / kWarps : packets;
  Access side{static_cast<char*>(const_cast<void*>(data)), dtype, in_a_row * slot, {}};
  for (int packet = 0; packet < packets; ++packet) {
    const int index = (packet / in_a_row * packets + packet % in_a_row) * slot;
    const int rows = index >> pass.column_bits, columns = index - (rows << pass.column_bits);
    side.steps[packet] = {(rows * pass.columns + columns) * item_bytes(dtype), rows, columns};
  }
  return side;
}

// One pass, over all the levels of `part`, from and to these dtypes.
void launch_pass(Call& call, const Dense& part, Dtype from, Dtype to, bool ragged) {
  int size = kSmallest;
  while (levels_that_fit(part.dtype, size, part.width) < part.levels) ++size;
  const int bits = tile_bits(part.dtype, size);
  int column_bits = lesser(ceil_log2(part.width), bits - part.levels);
  const unsigned levels = ((1u << part.levels) - 1) << column_bits;
  i64 rows = part.groups << part.levels, columns = part.width;
  if (columns == 1 << column_bits) {  // tiles are contiguous, so packets may span rows
    columns *= rows, rows = 1, column_bits = bits;
  }
  const i64 across = ceil_div(columns, 1 << column_bits);
  const std::string name = std::string(part.dtype == Dtype::kFloat64 ? "fwht_f64_" : "fwht_f32_") +
                           (ragged ? "ragged" : std::to_string(1 << size));
  const bool exchanges = levels >> (bits - kWarpBits);
  Pass pass{{}, {}, rows, columns, column_bits, static_cast<unsigned>(across), levels, part.scale};
  pass.from = access(pass, part.from, from, size, false);
  pass.to = access(pass, part.to, to, size, exchanges);
  call.launch({Copy::kSource, name, kThreads, exchanges ? kExchangeBytes : size_t{0}},
              across * ceil_div(rows, 1 << (bits - column_bits)), pass);
}

}  // namespace

int gpu_passes(const Dense& job) { return count_passes(job, largest_size(job)); }

void transform_on_gpu(Call& call, const Dense& job, float* wide) {
  const int size = largest_size(job);
  void* const between = wide ? wide : job.to;
  const Dtype between_dtype = wide ? Dtype::kFloat32 : job.dtype;
  int done = 0;
  do {
    const i64 width = job.width << done;
    const int left = job.levels - done, now = lesser(left, levels_that_fit(job.dtype, size, width));
    const bool first = done == 0, last = now == left;
    launch_pass(call,
                {first ? job.from : between, last ? job.to : between, job.dtype,
                 job.groups << (left - now), now, width, last ? job.scale : 1},
                first ? job.dtype : between_dtype, last ? job.dtype : between_dtype,
                is_ragged(job));
    done += now;
  } while (done < job.levels);
}

}  // namespace gradvar::fwht
