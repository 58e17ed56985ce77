#pragma once

#include <cfloat>

#include <tessera/runtime/kernels/cuda/packs.h>

// The kernels of the loss and of the update. launch.h says how a body is run.
namespace tessera::detail::gpu {

/// Reads the logits once: a sum of exponentials is rescaled whenever a larger logit turns up.
struct LogitStatisticsBody {
  struct Sums {
    TESSERA_ON_GPU Sums operator+(const Sums& other) const {
      const float both = fmaxf(top, other.top);
      return {both, mass * expf(top - both) + other.mass * expf(other.top - both),
              total + other.total};
    }
    float top;
    float mass;
    float total;
  };

  TESSERA_ON_GPU Sums gather(int64_t row, int lane) const {
    Sums sums{-FLT_MAX, 0, 0};
    for (auto place = grid.first(row, lane); place.column < logits.width;
         place.column += grid.step()) {
      Pack values = logits.load(place);
      float top = sums.top;
      TESSERA_UNROLLED
      for (int slot = 0; slot < kPack; ++slot) {
        sums.total += values[slot];
        values[slot] = place.column + slot < logits.width ? values[slot] : -INFINITY;
        top = fmaxf(top, values[slot]);
      }
      sums.mass *= expf(sums.top - top);
      sums.top = top;
      TESSERA_UNROLLED
      for (int slot = 0; slot < kPack; ++slot) {
        sums.mass += expf(values[slot] - top);
      }
    }
    return sums;
  }

  TESSERA_ON_GPU void finish(int64_t row, int lane, const Sums& sums) const {
    if (lane == 0) {
      statistics[row] = sums.top;
      statistics[grid.rows + row] = sums.mass;
      statistics[2 * grid.rows + row] = needs_sums ? sums.total : 0;
    }
  }

  RowGrid grid;
  Rows logits;
  float* statistics;
  bool needs_sums;
};

/// The members are those of `LogitGradient`.
struct LogitGradientBody {
  TESSERA_ON_GPU int64_t items() const { return output.packs(); }

  TESSERA_ON_GPU void operator()(int64_t item) const {
    const Place place = output.place_of(item);
    const float shift = top[place.row];
    const float scale = scales[place.row];
    const float smoothing = upstream[place.row] * smoothing_share;
    const float at_target = at_targets[place.row];
    const int64_t target_slot = columns[place.row] - place.column;
    Pack values = logits.load(place);
    TESSERA_UNROLLED
    for (int slot = 0; slot < kPack; ++slot) {
      values[slot] =
          expf(values[slot] - shift) * scale - smoothing + (slot == target_slot ? at_target : 0);
    }
    output.store(place, values);
  }

  Rows logits;
  const float* top;
  const float* scales;
  const float* upstream;
  float smoothing_share;
  const int64_t* columns;
  const float* at_targets;
  Rows output;
};

/// Adam on several fp32 tensors, whose packs are numbered one tensor after another.
struct AdamBody {
  /// A kernel's arguments may take 4 KiB.
  static constexpr int kMostTensors = 40;

  struct Entry {
    float* parameter;
    const float* gradient;
    float* average;
    float* square;
    const float* step;
    Values copy;
    int64_t elements;
    int64_t first_item;
  };

  TESSERA_ON_GPU int64_t items() const {
    return count == 0 ? 0
                      : entries[count - 1].first_item + count_packs(entries[count - 1].elements);
  }

  TESSERA_ON_GPU const Entry& entry_of(int64_t item) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      if (const int middle = (low + high) / 2; entries[middle].first_item <= item) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return entries[low];
  }

  TESSERA_ON_GPU void operator()(int64_t item) const {
    const Entry& entry = entry_of(item);
    const int64_t offset = (item - entry.first_item) * kPack;
    const int64_t left = entry.elements - offset;
    Pack parameter = load_pack(entry.parameter + offset, left);
    Pack average = load_pack(entry.average + offset, left);
    Pack square = load_pack(entry.square + offset, left);
    const Pack gradient = load_pack(entry.gradient + offset, left);
    const float factor = gradient_factor != nullptr ? *gradient_factor : 1;
    // `1 - pow(beta, step)` would lose most of its digits in fp32, where beta is near 1.
    const float step_size = rate / -expm1f(*entry.step * log_beta1);
    const float root_correction = sqrtf(-expm1f(*entry.step * log_beta2));
    TESSERA_UNROLLED
    for (int slot = 0; slot < kPack; ++slot) {
      const float slope = gradient[slot] * factor + gradient_decay * parameter[slot];
      average[slot] += average_share * (slope - average[slot]);
      square[slot] = beta2 * square[slot] + square_share * slope * slope;
      parameter[slot] -= parameter_decay * parameter[slot];
      parameter[slot] -=
          step_size * average[slot] / (sqrtf(square[slot]) / root_correction + epsilon);
    }
    store_pack(entry.parameter + offset, left, parameter);
    store_pack(entry.average + offset, left, average);
    store_pack(entry.square + offset, left, square);
    if (entry.copy.exists()) {
      entry.copy.store(offset, left, parameter);
    }
  }

  std::array<Entry, kMostTensors> entries;
  int count;
  const float* gradient_factor;
  float rate;
  float log_beta1;
  float log_beta2;
  float beta2;
  /// 1 - beta1 and 1 - beta2.
  float average_share;
  float square_share;
  float epsilon;
  /// Adam's decay, and AdamW's times the rate. One of them is zero.
  float gradient_decay;
  float parameter_decay;
};

}  // namespace tessera::detail::gpu
