#pragma once

#include <tessera/runtime/kernels/cuda/packs.h>

// The kernels of a transformer block. launch.h says how a body is run.
namespace tessera::detail::gpu {

/// RMS norm of `input`, or of `input + branch` if there is a branch. `sum` then gets that, in fp32.
struct NormBody {
  struct Sums {
    TESSERA_ON_GPU Sums operator+(const Sums& other) const { return {squares + other.squares}; }
    float squares;
  };

  TESSERA_ON_GPU Sums gather(int64_t row, int lane) const {
    Sums sums{};
    for (auto place = grid.first(row, lane); place.column < input.width;
         place.column += grid.step()) {
      Pack values = input.load(place);
      if (branch.values.exists()) {
        const Pack addends = branch.load(place);
        TESSERA_UNROLLED
        for (int slot = 0; slot < kPack; ++slot) {
          values[slot] += addends[slot];
        }
        sum.store(place, values);
        // A sum in half precision is normalised as it was rounded, as two separate ops would do.
        values = sum.load(place);
      }
      TESSERA_UNROLLED
      for (int slot = 0; slot < kPack; ++slot) {
        sums.squares += values[slot] * values[slot];
      }
    }
    return sums;
  }

  TESSERA_ON_GPU void finish(int64_t row, int lane, const Sums& sums) const {
    const float scale = 1 / sqrtf(sums.squares / static_cast<float>(input.width) + epsilon);
    for (auto place = grid.first(row, lane); place.column < input.width;
         place.column += grid.step()) {
      Pack values = (branch.values.exists() ? sum : input).load(place);
      const Pack gains = weight.load({0, place.column});
      TESSERA_UNROLLED
      for (int slot = 0; slot < kPack; ++slot) {
        values[slot] = values[slot] * scale * gains[slot];
      }
      output.store(place, values);
    }
  }

  RowGrid grid;
  Rows input;
  Rows branch;
  Rows weight;
  Rows sum;
  Rows output;
  float epsilon;
};

/// The input's gradient, plus `bypass` if there is one, goes to `of_input` and to any `of_branch`.
/// Each block adds its rows' share of the weight's gradient to its own row of `weight_parts`, so
/// that the order of the sum is fixed.
struct NormBackwardBody {
  struct Sums {
    TESSERA_ON_GPU Sums operator+(const Sums& other) const {
      return {squares + other.squares, products + other.products};
    }
    float squares;
    float products;
  };

  TESSERA_ON_GPU Sums gather(int64_t row, int lane) const {
    Sums sums{};
    for (auto place = grid.first(row, lane); place.column < input.width;
         place.column += grid.step()) {
      const Pack values = input.load(place);
      const Pack upstream = gradient.load(place);
      const Pack gains = weight.load({0, place.column});
      TESSERA_UNROLLED
      for (int slot = 0; slot < kPack; ++slot) {
        sums.squares += values[slot] * values[slot];
        sums.products += upstream[slot] * gains[slot] * values[slot];
      }
    }
    return sums;
  }

  TESSERA_ON_GPU void finish(int64_t row, int lane, const Sums& sums) const {
    const auto width = static_cast<float>(input.width);
    const float scale = 1 / sqrtf(sums.squares / width + epsilon);
    const float along = sums.products * scale / width;
    const int64_t block = row % grid.blocks;
    for (auto place = grid.first(row, lane); place.column < input.width;
         place.column += grid.step()) {
      const Pack values = input.load(place);
      const Pack upstream = gradient.load(place);
      const Pack gains = weight.load({0, place.column});
      Pack result = bypass.values.exists() ? bypass.load(place) : Pack{};
      Pack part = row == block ? Pack{} : weight_parts.load({block, place.column});
      TESSERA_UNROLLED
      for (int slot = 0; slot < kPack; ++slot) {
        const float normalized = values[slot] * scale;
        result[slot] += scale * (upstream[slot] * gains[slot] - normalized * along);
        part[slot] += upstream[slot] * normalized;
      }
      weight_parts.store({block, place.column}, part);
      of_input.store(place, result);
      if (of_branch.values.exists()) {
        of_branch.store(place, result);
      }
    }
  }

  RowGrid grid;
  Rows gradient;
  Rows bypass;
  Rows input;
  Rows weight;
  Rows of_input;
  Rows of_branch;
  Rows weight_parts;
  float epsilon;
};

struct SwiGluBody {
  TESSERA_ON_GPU int64_t items() const { return output.packs(); }

  TESSERA_ON_GPU void operator()(int64_t item) const {
    const Place place = output.place_of(item);
    const Pack gates = gate.load(place);
    Pack values = up.load(place);
    TESSERA_UNROLLED
    for (int slot = 0; slot < kPack; ++slot) {
      values[slot] *= gates[slot] / (1 + expf(-gates[slot]));
    }
    output.store(place, values);
  }

  Rows gate;
  Rows up;
  Rows output;
};

struct SwiGluBackwardBody {
  TESSERA_ON_GPU int64_t items() const { return of_gate.packs(); }

  TESSERA_ON_GPU void operator()(int64_t item) const {
    const Place place = of_gate.place_of(item);
    const Pack upstream = gradient.load(place);
    const Pack gates = gate.load(place);
    const Pack ups = up.load(place);
    Pack for_gate;
    Pack for_up;
    TESSERA_UNROLLED
    for (int slot = 0; slot < kPack; ++slot) {
      const float sigmoid = 1 / (1 + expf(-gates[slot]));
      const float common = upstream[slot] * sigmoid;
      for_gate[slot] = common * ups[slot] * (1 + gates[slot] * (1 - sigmoid));
      for_up[slot] = common * gates[slot];
    }
    of_gate.store(place, for_gate);
    of_up.store(place, for_up);
  }

  Rows gradient;
  Rows gate;
  Rows up;
  Rows of_gate;
  Rows of_up;
};

/// `input` is [batch, length, heads, size], with any strides but the last, since attention's
/// backward may put the heads outside the positions. An item turns a pack of pairs, or copies a
/// pack of the channels after them.
struct RotateBody {
  TESSERA_ON_GPU int64_t items_per_head() const {
    return count_packs(cosines.width) + count_packs(output.width - 2 * cosines.width);
  }
  TESSERA_ON_GPU int64_t items() const { return output.rows * items_per_head(); }

  TESSERA_ON_GPU void operator()(int64_t item) const {
    const int64_t pairs = cosines.width;
    const int64_t row = item / items_per_head();
    const int64_t pack = item % items_per_head();
    const int64_t token = row / heads;
    const int64_t source = token / length * batch_stride + token % length * position_stride +
                           row % heads * head_stride;
    if (pack >= count_packs(pairs)) {
      const int64_t column = 2 * pairs + (pack - count_packs(pairs)) * kPack;
      output.store({row, column}, input.load(source + column, output.width - column));
      return;
    }
    const int64_t column = pack * kPack;
    const int64_t count = pairs - column;
    const Pack cosine = cosines.load({token % cosines.rows, column});
    const Pack sine = sines.load({token % cosines.rows, column});
    Pack first = input.load(source + column, count);
    Pack second = input.load(source + pairs + column, count);
    TESSERA_UNROLLED
    for (int slot = 0; slot < kPack; ++slot) {
      const float turned = first[slot] * cosine[slot] - second[slot] * (sign * sine[slot]);
      second[slot] = second[slot] * cosine[slot] + first[slot] * (sign * sine[slot]);
      first[slot] = turned;
    }
    output.values.store(row * output.stride + column, count, first);
    output.values.store(row * output.stride + pairs + column, count, second);
  }

  Values input;
  int64_t batch_stride;
  int64_t position_stride;
  int64_t head_stride;
  int64_t length;
  int64_t heads;
  Rows cosines;
  Rows sines;
  Rows output;
  float sign;
};

}  // namespace tessera::detail::gpu
