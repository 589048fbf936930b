// The transform's kernels. A block keeps a whole tile in registers, up to 128 KiB, so a pass reads
// and writes memory once. A level is done within a thread, by a shuffle, or, for the three bits
// that number the warps, within a thread again after one exchange through shared memory.
#pragma once

#include "cuda/each.cuh"
#include "ops/fwht/params.h"

namespace gradvar::fwht {

// What a packet of T is in memory: 16 bytes, or 8 of a 16-bit dtype.
template <class Stored, class T>
struct alignas(sizeof(Stored) * Packet<T>::kSize) StoredPacket {
  Stored at[Packet<T>::kSize];
};

template <class T>
struct Exchange {
  Packet<T> packets[kWarps][kWarps][kWarp];
};
static_assert(sizeof(Exchange<float>) == kExchangeBytes);

// Where a thread's packets are. Indices in a tile add bit by bit, so a packet's place is the
// thread's own part plus a part that is the same for the whole block.
struct Cursor {
  i64 offset;
  int rows_left, columns_left;
};

GRADVAR_DEVICE Cursor advanced(const Pass& pass, const Cursor& cursor, int index) {
  const int row = index >> pass.column_bits, column = index - (row << pass.column_bits);
  return {cursor.offset + (row * pass.columns + column), cursor.rows_left - row,
          cursor.columns_left - column};
}

GRADVAR_DEVICE bool is_inside(const Cursor& cursor, int element) {
  return cursor.rows_left > 0 && cursor.columns_left > element;
}

template <class T, int Packets, bool Ragged>
struct Tile {
  static constexpr int kSize = Packet<T>::kSize;
  static constexpr int kSlot = kSize * kWarp;  // the elements that a warp loads at once
  static constexpr int kRounds = Packets / kWarps;
  static constexpr int kElements = kSlot * Packets * kWarps;

  T values[Packets][kSize];

  // The thread's first packet, when each warp starts `slots` after the one before.
  GRADVAR_DEVICE Cursor first_packet(const Pass& pass, int slots) {
    const i64 row = i64{blockIdx.x / pass.tiles_across} * (kElements >> pass.column_bits);
    const i64 column = i64{blockIdx.x % pass.tiles_across} << pass.column_bits;
    const Cursor corner{row * pass.columns + column,
                        static_cast<int>(lesser<i64>(pass.rows - row, kElements)),
                        static_cast<int>(lesser<i64>(pass.columns - column, kElements))};
    return advanced(pass, corner,
                    threadIdx.x / kWarp * slots * kSlot + threadIdx.x % kWarp * kSize);
  }

  // All loads are in flight before the first is converted.
  template <class Stored>
  __device__ __forceinline__ void load(const Pass& pass) {
    const Cursor first = first_packet(pass, Packets);
    const auto* from = static_cast<const Stored*>(pass.from);
    StoredPacket<Stored, T> loaded[Packets] = {};
#pragma unroll
    for (int k = 0; k < Packets; ++k) {
      const Cursor at = advanced(pass, first, k * kSlot);
      if constexpr (Ragged) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (is_inside(at, i)) loaded[k].at[i] = from[at.offset + i];
        }
      } else if (is_inside(at, 0)) {
        loaded[k] = *reinterpret_cast<const StoredPacket<Stored, T>*>(from + at.offset);
      }
    }
#pragma unroll
    for (int k = 0; k < Packets; ++k) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[k][i] = value_of(loaded[k].at[i]);
    }
  }

  // The exchange leaves the lanes alone, so stores are coalesced without a second one to undo it.
  template <class Stored>
  __device__ __forceinline__ void store(const Pass& pass, bool exchanged) const {
    const Cursor first = first_packet(pass, exchanged ? kRounds : Packets);
    const int slots = exchanged ? Packets : kRounds;
    const T scale = static_cast<T>(pass.scale);
    auto* to = static_cast<Stored*>(pass.to);
#pragma unroll
    for (int k = 0; k < Packets; ++k) {
      const Cursor at = advanced(pass, first, (k / kRounds * slots + k % kRounds) * kSlot);
      StoredPacket<Stored, T> packet;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        packet.at[i] = stored_as(values[k][i] * scale, Stored{});
        if (Ragged && is_inside(at, i)) to[at.offset + i] = packet.at[i];
      }
      if (!Ragged && is_inside(at, 0)) {
        *reinterpret_cast<StoredPacket<Stored, T>*>(to + at.offset) = packet;
      }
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
};

template <class T, int Packets, bool Ragged = false>
GRADVAR_DEVICE void transform_tile(const Pass& pass) {
  constexpr int kSize = Packet<T>::kSize;
  constexpr int kElementBits = ceil_log2(kSize), kPacketBits = ceil_log2(Packets);
  Tile<T, Packets, Ragged> tile;
  if (pass.from_dtype == kDtype<T> || sizeof(T) == 8) {
    tile.template load<T>(pass);
  } else if constexpr (sizeof(T) == 4) {
    pass.from_dtype == Dtype::kFloat16 ? tile.template load<Float16>(pass)
                                       : tile.template load<Bfloat16>(pass);
  }

  const unsigned of_lanes = pass.levels >> kElementBits, of_packets = of_lanes >> kLaneBits;
  const unsigned of_warps = of_packets >> kPacketBits;
  tile.template across_registers<1, kElementBits>(pass.levels);
  tile.across_lanes(of_lanes);
  tile.template across_registers<kSize, kPacketBits>(of_packets);
  if (of_warps) {
    tile.exchange();
    tile.template across_registers<kSize * Packets / kWarps, kWarpBits>(of_warps);
  }

  if (pass.to_dtype == kDtype<T> || sizeof(T) == 8) {
    tile.template store<T>(pass, of_warps);
  } else if constexpr (sizeof(T) == 4) {
    pass.to_dtype == Dtype::kFloat16 ? tile.template store<Float16>(pass, of_warps)
                                     : tile.template store<Bfloat16>(pass, of_warps);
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
