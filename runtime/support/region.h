#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tessera::detail {

using Sizes = std::vector<int64_t>;

struct Interval {
  int64_t begin;
  int64_t end;

  int64_t length() const { return end - begin; }
  bool operator==(const Interval&) const = default;
};

/// A set of indices along one dim: sorted intervals that are not empty and do not touch.
using Intervals = std::vector<Interval>;

/// A set of elements: the product of one index set for each dim.
/// A rank stores the elements of its region in the order of their global indices.
using Region = std::vector<Intervals>;

/// Adds an interval that begins at or after the end of the set.
void append(Intervals& set, Interval next);

Intervals intersect(const Intervals& left, const Intervals& right);
Region intersect(const Region& left, const Region& right);

/// How many of the set's indices are below `limit`.
int64_t count(const Intervals& set, int64_t limit = INT64_MAX);

/// The set's indices, one by one.
Sizes indices(const Intervals& set);

Region whole_region(const Sizes& sizes);
Sizes sizes_of(const Region& region);
int64_t product(const Sizes& sizes, size_t begin = 0, size_t end = SIZE_MAX);

/// Where `part` lies in a tensor that stores `whole`, which contains it.
Region locate(const Region& part, const Region& whole);

/// For example "[0:2, 0:1|4:5]".
std::string to_string(const Region& region);

}  // namespace tessera::detail
