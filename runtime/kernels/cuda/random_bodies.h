#pragma once

#include <ATen/native/Math.h>

#include <tessera/runtime/kernels/cuda/packs.h>
#include <tessera/runtime/kernels/formula.h>

// The kernels that draw random values. launch.h says how a body is run.
namespace tessera::detail::gpu {

/// The two uniform values in (0, 1) that Philox4x32-10 gives for one counter.
struct LevelPair {
  static TESSERA_ON_GPU double level_of(uint64_t high, uint64_t low) {
    return (static_cast<double>((high << 32 | low) >> 12) + 0.5) * 0x1p-52;
  }

  static TESSERA_ON_GPU LevelPair at(uint64_t key, int64_t counter) {
    std::array<uint32_t, 4> words{static_cast<uint32_t>(counter),
                                  static_cast<uint32_t>(counter >> 32), 0, 0};
    auto low_key = static_cast<uint32_t>(key);
    auto high_key = static_cast<uint32_t>(key >> 32);
    TESSERA_UNROLLED
    for (int round = 0; round < 10; ++round, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
      const uint64_t first = words[0] * uint64_t{0xD2511F53};
      const uint64_t second = words[2] * uint64_t{0xCD9E8D57};
      words = {
          static_cast<uint32_t>(second >> 32) ^ words[1] ^ low_key, static_cast<uint32_t>(second),
          static_cast<uint32_t>(first >> 32) ^ words[3] ^ high_key, static_cast<uint32_t>(first)};
    }
    return {counter, level_of(words[0], words[1]), level_of(words[2], words[3])};
  }

  int64_t counter;
  double even;
  double odd;
};

/// Gives each element of a shard the level of its row-major index in the whole tensor.
struct Field {
  static constexpr int kMostDims = 8;
  static constexpr int kMostRuns = 64;

  /// The shard's positions along a dim, up to `end`, are `shift` below their global indices.
  struct Run {
    int64_t end;
    int64_t shift;
  };

  struct Dim {
    int64_t held;
    int64_t stride;
    int first_run;
  };

  TESSERA_ON_GPU int64_t index_along(const Dim& dim, int64_t position) const {
    int run = dim.first_run;
    while (position >= runs[run].end) {
      ++run;
    }
    return position + runs[run].shift;
  }

  /// `quantile` of the levels of the pack at `place`.
  template <typename Quantile>
  TESSERA_ON_GPU Pack draw(Place place, const Quantile& quantile) const {
    int64_t start = offset;
    for (int dim = ndim - 2; dim >= 0; --dim) {
      start += index_along(dims[dim], place.row % dims[dim].held) * dims[dim].stride;
      place.row /= dims[dim].held;
    }
    Pack pack{};
    LevelPair pair{-1, 0, 0};
    TESSERA_UNROLLED
    for (int slot = 0; slot < kPack; ++slot) {
      if (place.column + slot < dims[ndim - 1].held) {
        const int64_t index = start + index_along(dims[ndim - 1], place.column + slot);
        if (index >> 1 != pair.counter) {
          pair = LevelPair::at(key, index >> 1);
        }
        pack[slot] = static_cast<float>(quantile((index & 1) == 0 ? pair.even : pair.odd));
      }
    }
    return pack;
  }

  std::array<Dim, kMostDims> dims;
  std::array<Run, kMostRuns> runs;
  int ndim;
  uint64_t key;
  int64_t offset;
};

/// A kernel for each kind, so that dropout's does not pay for the registers of the normal's.
template <Formula::Kind kKind>
struct FillBody {
  TESSERA_ON_GPU int64_t items() const { return output.packs(); }

  TESSERA_ON_GPU double value_at(double level) const {
    if constexpr (kKind == Formula::Kind::Uniform) {
      return fmin(formula.shift + formula.scale * floor(level * formula.steps) / formula.steps,
                  formula.top);
    } else if constexpr (kKind == Formula::Kind::Normal) {
      return formula.shift + formula.scale * calc_ndtri(level);
    } else {
      return level < formula.chance ? formula.scale : 0;
    }
  }

  TESSERA_ON_GPU void operator()(int64_t item) const {
    const Place place = output.place_of(item);
    output.store(place, field.draw(place, [this](double level) { return value_at(level); }));
  }

  Field field;
  Formula formula;
  Rows output;
};

struct DropoutBody {
  TESSERA_ON_GPU int64_t items() const { return output.packs(); }

  TESSERA_ON_GPU void operator()(int64_t item) const {
    const Place place = output.place_of(item);
    const Pack kept = field.draw(place, [this](double level) { return level < keep; });
    Pack values = input.load(place);
    TESSERA_UNROLLED
    for (int slot = 0; slot < kPack; ++slot) {
      values[slot] = values[slot] * kept[slot] * scale;
    }
    output.store(place, values);
    mask.store(place, kept);
  }

  Field field;
  double keep;
  float scale;
  Rows input;
  Rows output;
  Rows mask;
};

}  // namespace tessera::detail::gpu
