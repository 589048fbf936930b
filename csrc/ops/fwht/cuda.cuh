// The transform's kernels. A block keeps a whole tile in registers, up to 128 KiB, so a pass reads
// and writes memory once. A level is done within a thread, by a shuffle, or, for the three bits
// that number the warps, within a thread again after one exchange through shared memory.
#pragma once

#include "cuda/each.cuh"
#include "ops/fwht/params.h"

namespace gradvar::fwht {

// What a packet of T is in memory: 16 bytes, or 8 of a 16-bit dtype.
template <class Stored, class T>
struct StoredPacket {
  Stored at[Packet<T>::kSize];
};

// A packet travels as whole words. Loaded as halves, it would be unpacked at once, and the next
// load would wait for that.
template <int Bytes>
struct alignas(Bytes) Words {
  unsigned at[Bytes / 4];
};

template <class T>
struct Exchange {
  Packet<T> packets[kWarps][kWarps][kWarp];
};
static_assert(sizeof(Exchange<float>) == kExchangeBytes);

// A thread's first packet, and how much of the array lies past it.
struct Cursor {
  char* address;
  int rows, columns;
};

GRADVAR_DEVICE bool reaches(const Cursor& first, const Step& step, int element = 0) {
  return first.rows > step.rows && first.columns - element > step.columns;
}

// A ragged tile's packets may be misaligned or cut short, so it moves single elements.
template <class T, int Packets, bool Ragged>
struct Tile {
  static constexpr int kSize = Packet<T>::kSize;
  static constexpr int kRounds = Packets / kWarps;
  static constexpr int kElements = kSize * Packets * kThreads;

  T values[Packets][kSize];

  template <class Stored>
  GRADVAR_DEVICE Cursor first_packet(const Pass& pass, const Access& side) {
    const int bits = pass.column_bits;
    const unsigned index = threadIdx.x / kWarp * side.warp_stride + threadIdx.x % kWarp * kSize;
    const i64 row = i64{blockIdx.x / pass.tiles_across} * (kElements >> bits) + (index >> bits);
    const i64 column = (i64{blockIdx.x % pass.tiles_across} << bits) + (index & ((1 << bits) - 1));
    return {side.data + (row * pass.columns + column) * sizeof(Stored),
            static_cast<int>(lesser<i64>(pass.rows - row, kElements)),
            static_cast<int>(lesser<i64>(pass.columns - column, kElements))};
  }

  // All loads are in flight before the first is converted.
  template <class Stored>
  __device__ __forceinline__ void load(const Pass& pass) {
    using Loaded = Words<kSize * sizeof(Stored)>;
    const Cursor first = first_packet<Stored>(pass, pass.from);
    Loaded loaded[Packets] = {};
#pragma unroll
    for (int k = 0; k < Packets; ++k) {
      const Step& step = pass.from.steps[k];
      if constexpr (Ragged) {
        StoredPacket<Stored, T> packet{};
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          const char* address = first.address + step.bytes + i * sizeof(Stored);
          if (reaches(first, step, i)) packet.at[i] = raw_at<Stored>(address);
        }
        loaded[k] = bit_cast<Loaded>(packet);
      } else if (reaches(first, step)) {
        loaded[k] = *reinterpret_cast<const Loaded*>(first.address + step.bytes);
      }
    }
#pragma unroll
    for (int k = 0; k < Packets; ++k) {
      const auto packet = bit_cast<StoredPacket<Stored, T>>(loaded[k]);
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[k][i] = value_of(packet.at[i]);
    }
  }

  // The exchange leaves the lanes alone, so stores are coalesced without a second one to undo it.
  template <class Stored>
  __device__ __forceinline__ void store(const Pass& pass) const {
    const Cursor first = first_packet<Stored>(pass, pass.to);
    const T scale = static_cast<T>(pass.scale);
#pragma unroll
    for (int k = 0; k < Packets; ++k) {
      const Step& step = pass.to.steps[k];
      char* address = first.address + step.bytes;
      StoredPacket<Stored, T> packet;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        packet.at[i] = stored_as(values[k][i] * scale, Stored{});
        if (Ragged && reaches(first, step, i)) reinterpret_cast<Stored*>(address)[i] = packet.at[i];
      }
      if (!Ragged && reaches(first, step))
        store_packet(address, bit_cast<Words<sizeof packet>>(packet));
    }
  }

  // Bit b of `levels` pairs the thread's values that are Distance * 2^b apart.
  template <int Distance, int Count>
  __device__ __forceinline__ void across_registers(unsigned levels) {
    if (levels & 1) {
#pragma unroll
      for (int pair = 0; pair < Packets * kSize / 2; ++pair) {
        const int i = pair + (pair & -Distance), j = i + Distance;
        const T low = values[i / kSize][i % kSize], high = values[j / kSize][j % kSize];
        values[i / kSize][i % kSize] = low + high;
        values[j / kSize][j % kSize] = low - high;
      }
    }
    if constexpr (Count > 1) across_registers<2 * Distance, Count - 1>(levels >> 1);
  }

  __device__ __forceinline__ void across_lanes(unsigned levels) {
#pragma unroll 1  // keeps the largest tile's code within the instruction cache
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (!(levels & distance)) continue;
      const T sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
      for (int i = 0; i < Packets * kSize; ++i) {
        T& value = values[i / kSize][i % kSize];
        value = sign * value + __shfl_xor_sync(0xffffffffu, value, distance);
      }
    }
  }

  // Swaps the warp's number with the top three bits of the packet's, 32 KiB at a time. A warp
  // always touches 512 adjacent bytes, so no two lanes want the same bank.
  __device__ __forceinline__ void exchange() {
    auto& shared = GRADVAR_SHARED(Exchange<T>);
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round) __syncthreads();  // the round before has been read
#pragma unroll
      for (int other = 0; other < kWarps; ++other) {
        Packet<T> packet;
#pragma unroll
        for (int i = 0; i < kSize; ++i) packet.at[i] = values[other * kRounds + round][i];
        shared.packets[other][warp][lane] = packet;
      }
      __syncthreads();
#pragma unroll
      for (int other = 0; other < kWarps; ++other) {
        load_packets(values[other * kRounds + round], shared.packets[warp][other][lane].at);
      }
    }
  }

  __device__ __forceinline__ void transform(unsigned levels) {
    constexpr int kElementBits = ceil_log2(kSize), kPacketBits = ceil_log2(Packets);
    const unsigned of_lanes = levels >> kElementBits, of_packets = of_lanes >> kLaneBits;
    const unsigned of_warps = of_packets >> kPacketBits;
    across_registers<1, kElementBits>(levels);
    across_lanes(of_lanes);
    across_registers<kSize, kPacketBits>(of_packets);
    if (of_warps) {
      exchange();
      across_registers<kSize * Packets / kWarps, kWarpBits>(of_warps);
    }
  }
};

template <class T, int Packets, bool Ragged = false>
GRADVAR_DEVICE void transform_tile(const Pass& pass) {
  Tile<T, Packets, Ragged> tile;
  if (pass.from.dtype == kDtype<T> || sizeof(T) == 8) {
    tile.template load<T>(pass);
  } else if constexpr (sizeof(T) == 4) {
    pass.from.dtype == Dtype::kFloat16 ? tile.template load<Float16>(pass)
                                       : tile.template load<Bfloat16>(pass);
  }

  // A level behind a branch costs a register move per pair, so whole tiles have a path without.
  constexpr unsigned kAll = Tile<T, Packets, Ragged>::kElements - 1;
  !Ragged&& pass.levels == kAll ? tile.transform(kAll) : tile.transform(pass.levels);

  if (pass.to.dtype == kDtype<T> || sizeof(T) == 8) {
    tile.template store<T>(pass);
  } else if constexpr (sizeof(T) == 4) {
    pass.to.dtype == Dtype::kFloat16 ? tile.template store<Float16>(pass)
                                     : tile.template store<Bfloat16>(pass);
  }
}

// The number is the packets per thread. The float32 kernels serve the 16-bit dtypes too.
GRADVAR_KERNEL(fwht_f32_8, Pass, kThreads, 4, transform_tile<float, 8>)
GRADVAR_KERNEL(fwht_f32_16, Pass, kThreads, 2, transform_tile<float, 16>)
GRADVAR_KERNEL(fwht_f32_32, Pass, kThreads, 1, transform_tile<float, 32>)
GRADVAR_KERNEL(fwht_f32_ragged, Pass, kThreads, 3, transform_tile<float, 8, true>)
GRADVAR_KERNEL(fwht_f64_8, Pass, kThreads, 4, transform_tile<double, 8>)
GRADVAR_KERNEL(fwht_f64_16, Pass, kThreads, 2, transform_tile<double, 16>)
GRADVAR_KERNEL(fwht_f64_32, Pass, kThreads, 1, transform_tile<double, 32>)
GRADVAR_KERNEL(fwht_f64_ragged, Pass, kThreads, 3, transform_tile<double, 8, true>)
GRADVAR_FOR_EACH(fwht_copy, Copy)

}  // namespace gradvar::fwht
