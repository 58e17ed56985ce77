#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

// How kernels read and write memory. A thread takes a pack of eight neighbours at a time, in loads
// of 16 bytes where the address allows, and computes in fp32.

#ifdef __CUDA_ARCH__
// A pack stays in registers only if every index into it is known to the compiler.
#define TESSERA_UNROLLED _Pragma("unroll")
#define TESSERA_ON_GPU __host__ __device__ __forceinline__
#else
#define TESSERA_UNROLLED
#define TESSERA_ON_GPU C10_HOST_DEVICE inline
#endif

namespace tessera::detail::gpu {

constexpr int kPack = 8;
using Pack = std::array<float, kPack>;

TESSERA_ON_GPU int64_t count_packs(int64_t elements) {
  return (elements + kPack - 1) / kPack;
}

/// A pack as it lies in memory.
template <typename Element>
struct alignas(sizeof(Element) == 1 ? 8 : 16) StoredPack {
  static TESSERA_ON_GPU bool fits(const Element* address, int64_t count) {
    return count >= kPack && reinterpret_cast<uintptr_t>(address) % alignof(StoredPack) == 0;
  }

  std::array<Element, kPack> elements;
};

template <typename Element>
TESSERA_ON_GPU Pack load_pack(const Element* source, int64_t count) {
  Pack pack;
  if (StoredPack<Element>::fits(source, count)) {
    const auto stored = *reinterpret_cast<const StoredPack<Element>*>(source);
    TESSERA_UNROLLED
    for (int slot = 0; slot < kPack; ++slot) {
      pack[slot] = static_cast<float>(stored.elements[slot]);
    }
  } else {
    TESSERA_UNROLLED
    for (int slot = 0; slot < kPack; ++slot) {
      pack[slot] = slot < count ? static_cast<float>(source[slot]) : 0.F;
    }
  }
  return pack;
}

template <typename Element>
TESSERA_ON_GPU void store_pack(Element* target, int64_t count, const Pack& pack) {
  StoredPack<Element> stored;
  TESSERA_UNROLLED
  for (int slot = 0; slot < kPack; ++slot) {
    stored.elements[slot] = static_cast<Element>(pack[slot]);
  }
  if (StoredPack<Element>::fits(target, count)) {
    *reinterpret_cast<StoredPack<Element>*>(target) = stored;
    return;
  }
  TESSERA_UNROLLED
  for (int slot = 0; slot < kPack; ++slot) {
    if (slot < count) {
      target[slot] = stored.elements[slot];
    }
  }
}

/// `Bool` is only written.
enum class Format : uint8_t { Float, BFloat16, Half, Bool };

/// A tensor's memory. All threads take the same branch on its format, so one compiled kernel can
/// serve every mix of dtypes.
struct Values {
  TESSERA_ON_GPU bool exists() const { return data != nullptr; }

  /// Reads `count` elements, or a whole pack if that is fewer. The rest of the pack is zero.
  TESSERA_ON_GPU Pack load(int64_t offset, int64_t count) const {
    if (format == Format::Float) {
      return load_pack(static_cast<const float*>(data) + offset, count);
    }
    return format == Format::BFloat16
               ? load_pack(static_cast<const c10::BFloat16*>(data) + offset, count)
               : load_pack(static_cast<const c10::Half*>(data) + offset, count);
  }

  TESSERA_ON_GPU void store(int64_t offset, int64_t count, const Pack& pack) const {
    if (format == Format::Float) {
      store_pack(static_cast<float*>(data) + offset, count, pack);
    } else if (format == Format::BFloat16) {
      store_pack(static_cast<c10::BFloat16*>(data) + offset, count, pack);
    } else if (format == Format::Half) {
      store_pack(static_cast<c10::Half*>(data) + offset, count, pack);
    } else {
      store_pack(static_cast<bool*>(data) + offset, count, pack);
    }
  }

  void* data = nullptr;
  Format format = Format::Float;
};

/// Where a pack begins.
struct Place {
  int64_t row;
  int64_t column;
};

/// A tensor as a matrix whose rows are dense, though there may be gaps between them.
struct Rows {
  TESSERA_ON_GPU Pack load(Place place) const {
    return values.load(place.row * stride + place.column, width - place.column);
  }
  TESSERA_ON_GPU void store(Place place, const Pack& pack) const {
    values.store(place.row * stride + place.column, width - place.column, pack);
  }

  /// The packs are numbered row by row. The last of a row may be short.
  TESSERA_ON_GPU int64_t packs() const { return rows * count_packs(width); }
  TESSERA_ON_GPU Place place_of(int64_t pack) const {
    return {pack / count_packs(width), pack % count_packs(width) * kPack};
  }

  Values values;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t stride = 0;
};

/// How a kernel that sums along rows is launched. Block b takes rows b, b + blocks and so on, and
/// its lanes take the packs of a row in turn.
struct RowGrid {
  static constexpr int kFewLanes = 32;
  static constexpr int kManyLanes = 256;

  TESSERA_ON_GPU Place first(int64_t row, int lane) const { return {row, int64_t{lane} * kPack}; }
  TESSERA_ON_GPU int64_t step() const { return int64_t{lanes} * kPack; }

  int64_t rows;
  int64_t blocks;
  int lanes;
};

}  // namespace tessera::detail::gpu
