#include <algorithm>
#include <map>

#include <fmt/format.h>

#include <tessera/dtensor/layout/owners.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

using Runs = Owners::Runs;

void push(Runs& runs, Owners::Run next) {
  if (next.length <= 0) {
    return;
  }
  if (!runs.empty() && runs.back().owner == next.owner) {
    runs.back().length += next.length;
  } else {
    runs.push_back(next);
  }
}

Runs slice_runs(const Runs& runs, int64_t begin, int64_t end) {
  Runs result;
  int64_t start = 0;
  for (const auto& run : runs) {
    push(result, {std::min(start + run.length, end) - std::max(start, begin), run.owner});
    start += run.length;
  }
  return result;
}

/// How many times `runs` repeats a shorter pattern. They are read as a ring, since the last run of
/// one repeat may have merged with the first of the next.
int64_t repetitions(Runs ring) {
  if (ring.front().owner == ring.back().owner) {
    ring.front().length += ring.back().length;
    ring.pop_back();
  }
  const auto length = std::ssize(ring);
  for (int64_t period = 2; period <= length / 2; ++period) {
    if (length % period == 0 && std::equal(ring.begin() + period, ring.end(), ring.begin())) {
      return length / period;
    }
  }
  return 1;
}

/// Runs whose "owner" tells apart the pairs of owners in two assignments of one dim.
Runs refine(const Runs& left, Runs right) {
  std::map<std::pair<int64_t, int64_t>, int64_t> cells;
  Runs result;
  auto other = right.begin();
  for (auto run : left) {
    while (run.length > 0) {
      const int64_t length = std::min(run.length, other->length);
      const auto cell = cells.try_emplace({run.owner, other->owner}, std::ssize(cells)).first;
      push(result, {length, cell->second});
      run.length -= length;
      other->length -= length;
      other += other->length == 0 ? 1 : 0;
    }
  }
  return result;
}

int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace

Owners::Owners(const Runs& pattern, int64_t repeats) {
  if (repeats == 0) {
    return;
  }
  for (const auto& run : pattern) {
    push(pattern_, run);
    period_ += run.length;
  }
  if (pattern_.size() == 1) {
    pattern_.front().length = period_ *= repeats;
    repeats_ = 1;
  } else if (!pattern_.empty()) {
    const int64_t inside = repetitions(pattern_);
    period_ /= inside;
    repeats_ = repeats * inside;
    pattern_ = slice_runs(pattern_, 0, period_);
  }
}

Owners Owners::chunked(int64_t size, int64_t parts, ShardOptions options,
                       std::span<const Owners> earlier) {
  if (std::exchange(options.zigzag, false)) {
    options.balanced = true;
    auto runs = chunked(size, 2 * parts, options, earlier).unrolled();
    for (auto& run : runs) {
      run.owner = std::min(run.owner, 2 * parts - 1 - run.owner);
    }
    return Owners(runs);
  }
  if (options.first_block > 1) {
    const int64_t block = size / (options.blocks - 1 + options.first_block);
    std::vector<Owners> blocks;
    for (int64_t begin = 0, scale = options.first_block; begin < size;
         begin += block * std::exchange(scale, 1)) {
      std::vector<Owners> within;
      for (const auto& cut : earlier) {
        within.push_back(cut.sliced(begin, begin + block * scale));
      }
      blocks.push_back(
          chunked(block * scale, parts, {1, options.unit * scale, options.balanced}, within));
    }
    return concatenated(blocks);
  }
  Runs cells;
  for (int64_t block = 0; block < options.blocks; ++block) {
    push(cells, {size / options.blocks, block});
  }
  for (const auto& cut : earlier) {
    cells = refine(cells, cut.unrolled());
  }
  std::map<int64_t, int64_t> totals;
  for (const auto& run : cells) {
    totals[run.owner] += run.length;
  }
  // For each cell, the part that is being filled and how many indices have been dealt.
  std::map<int64_t, std::pair<int64_t, int64_t>> progress;
  Runs result;
  for (auto [length, cell] : cells) {
    const int64_t units = divide_up(totals[cell], options.unit);
    for (auto& [part, dealt] = progress[cell]; length > 0;) {
      const int64_t filled = options.balanced
                                 ? (part + 1) * (units / parts) + std::min(part + 1, units % parts)
                                 : (part + 1) * divide_up(units, parts);
      const int64_t taken = std::min(length, filled * options.unit - dealt);
      push(result, {taken, part});
      dealt += taken;
      length -= taken;
      part += dealt == filled * options.unit ? 1 : 0;
    }
  }
  return Owners(result);
}

Owners Owners::concatenated(std::span<const Owners> pieces) {
  Runs result;
  for (const auto& piece : pieces) {
    std::ranges::copy(piece.unrolled(), std::back_inserter(result));
  }
  return Owners(result);
}

std::optional<int64_t> Owners::sole_owner() const {
  return pattern_.size() == 1 ? std::optional(pattern_.front().owner) : std::nullopt;
}

int64_t Owners::owner_of(int64_t index) const {
  return slice_runs(pattern_, index % period_, period_).front().owner;
}

Intervals Owners::held_by(int64_t owner) const {
  Intervals held;
  int64_t start = 0;
  for (int64_t repeat = 0; repeat < repeats_; ++repeat) {
    for (const auto& run : pattern_) {
      if (run.owner == owner) {
        append(held, {start, start + run.length});
      }
      start += run.length;
    }
  }
  return held;
}

Owners Owners::merged(int64_t outer, int64_t inner) const {
  Runs runs = pattern_;
  for (auto& run : runs) {
    run.length *= inner;
  }
  return Owners(runs, repeats_ * outer);
}

std::optional<Owners> Owners::factor(int64_t size, int64_t inner) const {
  if (const auto owner = sole_owner()) {
    return Owners({{size, *owner}});
  }
  if (period_ == 0 || inner == 0 || size * inner % period_ != 0) {
    return std::nullopt;
  }
  Runs runs = pattern_;
  for (auto& run : runs) {
    if (run.length % inner != 0) {
      return std::nullopt;
    }
    run.length /= inner;
  }
  return Owners(runs, size * inner / period_);
}

Owners Owners::sliced(int64_t begin, int64_t end) const {
  return Owners(slice_runs(unrolled(), begin, end));
}

Owners Owners::reversed() const {
  return Owners(Runs(pattern_.rbegin(), pattern_.rend()), repeats_);
}

Owners Owners::digit(int64_t stride, int64_t base) const {
  Runs runs = pattern_;
  for (auto& run : runs) {
    run.owner = run.owner / stride % base;
  }
  return Owners(runs, repeats_);
}

uint64_t Owners::hash() const {
  uint64_t hash = mix(0, repeats_);
  for (const auto& run : pattern_) {
    hash = mix(mix(hash, run.length), run.owner);
  }
  return hash;
}

std::string Owners::to_string() const {
  constexpr size_t kMostShown = 8;
  std::string text;
  for (size_t index = 0; index < pattern_.size(); ++index) {
    if (pattern_.size() > kMostShown && index == 2) {
      text += " ...";
      index = pattern_.size() - 1;
    }
    text += fmt::format("{}{}@{}", text.empty() ? "" : " ", pattern_[index].length,
                        pattern_[index].owner);
  }
  return repeats_ > 1 ? fmt::format("{}x({})", repeats_, text) : text;
}

Runs Owners::unrolled() const {
  Runs runs;
  for (int64_t repeat = 0; repeat < repeats_; ++repeat) {
    for (const auto& run : pattern_) {
      push(runs, run);
    }
  }
  return runs;
}

}  // namespace tessera::detail
