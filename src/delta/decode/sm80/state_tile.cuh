#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "delta/decode/problem.h"
#include "delta/decode/sm80/operands.cuh"
#include "device/convert.cuh"
#include "device/sm80/cp_async.cuh"
#include "device/warp.cuh"

// A block's part of one state, in registers: every key, and a slice of the values. A thread has 8
// keys by 4 values in either layout, so the layout decides only which ones and how they travel.
namespace merganser::delta::decode::sm80 {

inline constexpr int kKeysPerThread = 8;
inline constexpr int kValuesPerThread = 4;

// For a pool that vectors cannot address. Its elements travel one by one, in any dtype.
struct AnyElement {};

// How many neighbours in memory a thread moves at a time.
template <typename Stored, StateLayout kLayout>
inline constexpr int kElementsPerVector = std::is_same_v<Stored, AnyElement> ? 1
                                          : kLayout == StateLayout::kv       ? kValuesPerThread
                                                                             : 16 / sizeof(Stored);

// Predicated, for the compiler would branch around each access.
__device__ inline void load_words_if(bool condition, std::uint32_t (&words)[4],
                                     std::uint64_t from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
      "  @p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(from), "r"(int{condition}));
}

__device__ inline void load_words_if(bool condition, std::uint32_t (&words)[2],
                                     std::uint64_t from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.L1::no_allocate.v2.b32 {%0, %1}, [%2]; }"
      : "+r"(words[0]), "+r"(words[1])
      : "l"(from), "r"(int{condition}));
}

__device__ inline void store_words_if(bool condition, const std::uint32_t (&words)[4],
                                      std::uint64_t to) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :
               : "r"(int{condition}), "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3])
               : "memory");
}

__device__ inline void store_words_if(bool condition, const std::uint32_t (&words)[2],
                                      std::uint64_t to) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }"
               :
               : "r"(int{condition}), "l"(to), "r"(words[0]), "r"(words[1])
               : "memory");
}

// The states of the pool. Slots may be any distance apart.
struct Pool {
  Strided<3> first;  // slot 0, indexed [HV, V, K]
  std::int64_t slot_bytes;
  int key_size, value_size;

  explicit Pool(const DecodeProblem& p)
      : first(first_slot(p.state)),
        slot_bytes(p.state.stride[0] * size_of(p.state.dtype)),
        key_size(p.key_size),
        value_size(p.value_size) {}
};

// With kIsWhole, every tile lies wholly inside its state.
template <typename Stored, StateLayout kLayout, int kTileKeys, int kTileValues,
          bool kIsWhole = false>
class StateTile {
 public:
  static constexpr int kKeys = kTileKeys;
  static constexpr int kValues = kTileValues;
  static constexpr int kKeyGroups = kKeys / kKeysPerThread;
  static constexpr int kValueGroups = kValues / kValuesPerThread;
  static constexpr int kThreads = kKeyGroups * kValueGroups;
  static constexpr bool kWhole = kIsWhole;
  static constexpr bool kHasVectors = !std::is_same_v<Stored, AnyElement>;
  static constexpr bool kKeysFirst = kLayout == StateLayout::kv;
  static constexpr int kElements = kKeysPerThread * kValuesPerThread;
  static constexpr int kVectorLength = kElementsPerVector<Stored, kLayout>;
  static constexpr int kVectors = kElements / kVectorLength;
  static constexpr int kVectorWords = ceil_div<int>(kVectorLength * sizeof(Stored), 4);
  static constexpr int kKeysPerVector = kKeysFirst ? 1 : kVectorLength;

  // Neighbouring lanes go along the axis that is contiguous.
  __device__ static int key_group() {
    return kKeysFirst ? threadIdx.x / kValueGroups : threadIdx.x % kKeyGroups;
  }
  __device__ static int first_value() {
    return kValuesPerThread * (kKeysFirst ? threadIdx.x % kValueGroups : threadIdx.x / kKeyGroups);
  }

  // An order of the keys in which a thread's i-th is at i * kKeyGroups + key_group(), so that
  // lanes read shared memory without bank conflicts.
  __device__ static unsigned place_of(unsigned key) {
    const unsigned vector = key / kKeysPerVector;
    return (vector / kKeyGroups * kKeysPerVector + key % kKeysPerVector) * kKeyGroups +
           vector % kKeyGroups;
  }

  // Calls visit(vector, inside, address) for this thread's vectors of the slice that begins at
  // `slice`.
  template <typename Visit>
  __device__ static void for_each_vector(const Pool& pool, std::int64_t slot, int head, int slice,
                                         Visit&& visit) {
    const int key = key_group() * kKeysPerVector;
    const int value = slice + first_value();
    const std::uint64_t corner = pool.first.address(head, value, key) + slot * pool.slot_bytes;
    const int keys_left = pool.key_size - key;
    const int values_left = pool.value_size - value;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const int element = vector * kVectorLength;
      const int i = kKeysFirst ? element / kValuesPerThread : element % kKeysPerThread;
      const int values_on = kKeysFirst ? element % kValuesPerThread : element / kKeysPerThread;
      const int keys_on = i * kKeyGroups;
      std::uint64_t address = corner;
      if (values_on > 0) address = stepped(address, values_on, pool.first.stride(1));
      if (keys_on > 0) address = stepped(address, keys_on, pool.first.stride(2));
      visit(vector, kWhole || (keys_on < keys_left && values_on < values_left), address);
    }
  }

  // Starts the loads, which `widen` completes. Whatever lies outside the state is zero.
  __device__ void load(const Pool& pool, std::int64_t slot, int head, int slice) {
    for_each_vector(pool, slot, head, slice, [&](int vector, bool inside, std::uint64_t address) {
      if constexpr (kHasVectors) {
        std::uint32_t words[kVectorWords]{};
        load_words_if(inside, words, address);
        set_vector(vector, words);
      } else {
        elements_[vector] = pool.first.to_float(pool.first.load_at(inside, address));
      }
    });
    __syncwarp();  // Or ptxas saves registers by starting these loads after others have arrived.
  }

  // Takes a vector as it is stored.
  __device__ void set_vector(int vector, const std::uint32_t (&words)[kVectorWords]) {
#pragma unroll
    for (int i = 0; i < kVectorWords; ++i)
      elements_[vector * kVectorLength + i] = __uint_as_float(words[i]);
  }

  // Converts what was loaded to float32. Call it once, and late: it waits for the loads.
  __device__ void widen() {
    if constexpr (sizeof(Stored) == 2) {
#pragma unroll
      for (int i = kElements - 2; i >= 0; i -= 2) {
        const float packed = elements_[i / kVectorLength * kVectorLength + i % kVectorLength / 2];
        const float2 pair = device::unpack<Stored>(__float_as_uint(packed));
        elements_[i] = pair.x;
        elements_[i + 1] = pair.y;
      }
    }
  }

  __device__ void store(const Pool& pool, std::int64_t slot, int head, int slice) const {
    for_each_vector(pool, slot, head, slice, [&](int vector, bool inside, std::uint64_t address) {
      const float* first = elements_ + vector * kVectorLength;
      if constexpr (kHasVectors) {
        std::uint32_t words[kVectorWords];
#pragma unroll
        for (int i = 0; i < kVectorWords; ++i) {
          if constexpr (sizeof(Stored) == 2) {
            words[i] = device::pack<Stored>(first[2 * i], first[2 * i + 1]);
          } else {
            words[i] = __float_as_uint(first[i]);
          }
        }
        store_words_if(inside, words, address);
      } else {
        pool.first.store_at(inside, address, pool.first.rounded(*first));
      }
    });
  }

  __device__ float& operator()(int key, int value) {
    return elements_[kKeysFirst ? key * kValuesPerThread + value : value * kKeysPerThread + key];
  }

 private:
  float elements_[kElements]{};
};

// Shared memory where a tile arrives without holding registers on its way. A thread takes back
// only what it sent for, so it waits for no other.
template <typename Tile>
class Staging {
 public:
  // A barrier must lie between the last `finish` and this.
  __device__ void start(const Pool& pool, std::int64_t slot, int head) {
    Tile::for_each_vector(pool, slot, head, 0, [&](int vector, bool inside, std::uint64_t address) {
      const std::uint32_t to = device::shared_address(&vectors_[vector][threadIdx.x]);
      device::cp_async::copy<sizeof(Vector)>(to, address, inside ? sizeof(Vector) : 0);
    });
  }

  __device__ void finish(Tile& tile, const Pool& /*pool*/, std::int64_t /*slot*/, int /*head*/) {
    device::cp_async::wait_all();
#pragma unroll
    for (int vector = 0; vector < Tile::kVectors; ++vector) {
      const Vector arrived = vectors_[vector][threadIdx.x];
      tile.set_vector(vector, arrived.words);
    }
    tile.widen();
  }

 private:
  struct alignas(4 * Tile::kVectorWords) Vector {
    std::uint32_t words[Tile::kVectorWords];
  };
  Vector vectors_[Tile::kVectors][Tile::kThreads];
};

// Single elements are too small for cp.async, and go straight to registers.
template <typename Tile>
  requires(!Tile::kHasVectors)
class Staging<Tile> {
 public:
  __device__ void start(const Pool& /*pool*/, std::int64_t /*slot*/, int /*head*/) {}
  __device__ void finish(Tile& tile, const Pool& pool, std::int64_t slot, int head) {
    tile.load(pool, slot, head, 0);
  }
};

template <typename Stored, StateLayout kLayout>
bool can_vectorize(const DecodeProblem& p) {
  constexpr int kVectorLength = kElementsPerVector<Stored, kLayout>;
  View<4> rows = p.state;
  if (kLayout == StateLayout::kv) std::swap(rows.stride[2], rows.stride[3]);
  return rows.rows_aligned(kVectorLength * sizeof(Stored)) &&
         (kLayout == StateLayout::kv ? p.value_size : p.key_size) % kVectorLength == 0;
}

// Calls visit.operator()<Stored, kLayout>() with the fastest way to move the pool's states.
template <typename Visit>
void dispatch_pool(const DecodeProblem& p, Visit&& visit) {
  const auto by_layout = [&]<typename Stored>(std::type_identity<Stored>) {
    if (can_vectorize<Stored, StateLayout::kv>(p)) {
      visit.template operator()<Stored, StateLayout::kv>();
    } else if (can_vectorize<Stored, StateLayout::vk>(p)) {
      visit.template operator()<Stored, StateLayout::vk>();
    } else {
      visit.template operator()<AnyElement, StateLayout::kv>();
    }
  };
  if (p.state.dtype == DType::float32) return by_layout(std::type_identity<float>{});
  device::dispatch_16_bit(p.state.dtype, by_layout);
}

}  // namespace merganser::delta::decode::sm80
