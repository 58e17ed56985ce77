#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tessera/runtime/support/region.h>

namespace tessera::detail {

void append(Intervals& set, Interval next) {
  if (next.length() <= 0) {
    return;
  }
  if (!set.empty() && set.back().end == next.begin) {
    set.back().end = next.end;
  } else {
    set.push_back(next);
  }
}

Intervals intersect(const Intervals& left, const Intervals& right) {
  Intervals common;
  auto first = left.begin();
  auto second = right.begin();
  while (first != left.end() && second != right.end()) {
    append(common, {std::max(first->begin, second->begin), std::min(first->end, second->end)});
    ++(first->end < second->end ? first : second);
  }
  return common;
}

Region intersect(const Region& left, const Region& right) {
  Region common(left.size());
  for (size_t dim = 0; dim < left.size(); ++dim) {
    common[dim] = intersect(left[dim], right[dim]);
  }
  return common;
}

int64_t count(const Intervals& set, int64_t limit) {
  int64_t total = 0;
  for (const auto& interval : set) {
    total += std::clamp(limit, interval.begin, interval.end) - interval.begin;
  }
  return total;
}

Sizes indices(const Intervals& set) {
  Sizes all;
  all.reserve(count(set));
  for (const auto& interval : set) {
    for (int64_t index = interval.begin; index < interval.end; ++index) {
      all.push_back(index);
    }
  }
  return all;
}

Region whole_region(const Sizes& sizes) {
  Region region(sizes.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    append(region[dim], {0, sizes[dim]});
  }
  return region;
}

Sizes sizes_of(const Region& region) {
  Sizes sizes(region.size());
  std::ranges::transform(region, sizes.begin(), [](const auto& set) { return count(set); });
  return sizes;
}

int64_t product(const Sizes& sizes, size_t begin, size_t end) {
  int64_t total = 1;
  for (size_t dim = begin; dim < std::min(end, sizes.size()); ++dim) {
    total *= sizes[dim];
  }
  return total;
}

Region locate(const Region& part, const Region& whole) {
  Region positions(part.size());
  for (size_t dim = 0; dim < part.size(); ++dim) {
    auto holder = whole[dim].begin();
    int64_t stored = 0;
    for (const auto& interval : part[dim]) {
      for (; holder->end < interval.end; ++holder) {
        stored += holder->length();
      }
      const int64_t begin = stored + interval.begin - holder->begin;
      append(positions[dim], {begin, begin + interval.length()});
    }
  }
  return positions;
}

std::string to_string(const Region& region) {
  std::vector<std::string> dims;
  for (const auto& set : region) {
    std::string text;
    for (const auto& interval : set) {
      text += fmt::format("{}{}:{}", text.empty() ? "" : "|", interval.begin, interval.end);
    }
    dims.push_back(text.empty() ? "none" : text);
  }
  return fmt::format("[{}]", fmt::join(dims, ", "));
}

}  // namespace tessera::detail
