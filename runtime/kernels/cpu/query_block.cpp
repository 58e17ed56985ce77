#include <deque>

#include <tessera/runtime/kernels/cpu/exponential.h>
#include <tessera/runtime/kernels/cpu/packing.h>
#include <tessera/runtime/kernels/cpu/query_block.h>
#include <tessera/runtime/kernels/cpu/small_product.h>

// Keys are taken a few at a time, so that their logits stay in the core's caches. The logits
// have a row for each key and a column for each query. So each query has a lane of a vector to
// itself: its softmax needs no sum across lanes, and no other query changes a bit of its output.
namespace tessera::detail {
namespace {

constexpr int64_t kMostQueries = 256;
constexpr int64_t kKeysAtOnce = 48;
/// A logit is summed this many channels at a time. A long sum in fp32 loses digits, and exp turns a
/// logit's absolute error into its weight's relative error.
constexpr int64_t kChannelsAtOnce = 32;

/// Each block reads all the keys that it sees, so a long sequence gains from large blocks. In a
/// short one they would compute too many logits that the causal mask hides.
int64_t queries_at_once(const CpuAttention& attention) {
  constexpr int64_t kFewestQueries = 64;
  constexpr int64_t kKeysPerQuery = 16;
  return std::min(round_up(attention.key.size(2), kKeysPerQuery * kFewestQueries) / kKeysPerQuery,
                  kMostQueries);
}

/// A number for each query of a block.
using ForEachQuery = std::array<float, kMostQueries>;

/// Hands out matrices with unknown values, in memory that the thread's next Scratch uses again.
class Scratch {
 public:
  Matrix take(int64_t rows, int64_t columns) {
    thread_local std::deque<std::vector<Line>> buffers;
    buffers.resize(std::max(buffers.size(), taken_ + 1));
    auto& lines = buffers[taken_++];
    lines.resize(std::max<size_t>(lines.size(), rows * columns / kColumnUnit));
    return {lines.front().values.data(), rows, columns, columns};
  }

 private:
  struct alignas(kColumnUnit * sizeof(float)) Line {
    std::array<float, kColumnUnit> values;
  };

  size_t taken_ = 0;
};

TESSERA_INLINED inline void prefetch_row(const Matrix& matrix, int64_t row) {
  for (int64_t column = 0; row < matrix.rows && column < matrix.columns; column += kColumnUnit) {
    __builtin_prefetch(matrix.at(row, column), /*rw=*/0, /*locality=*/2);
  }
}

template <typename Set>
void add_rows(const Matrix& target, const Matrix& terms) {
  Set::run([=]() TESSERA_INLINED {
    for (int64_t row = 0; row < target.rows; ++row) {
      float* sums = target.at(row);
      const float* more = terms.at(row);
      int64_t column = 0;
      for (; column + kLanes<Set> <= target.columns; column += kLanes<Set>) {
        typename Set::Lanes sum;
        typename Set::Lanes term;
        load(sum, sums + column);
        load(term, more + column);
        store(sums + column, sum + term);
      }
      for (; column < target.columns; ++column) {
        sums[column] += more[column];
      }
    }
  });
}

template <typename Set>
class BlockAttention {
  using Lanes = Set::Lanes;

 public:
  explicit BlockAttention(const QueryBlock& block)
      : attention_(block.attention),
        batch_(block.batch),
        kv_head_(block.kv_head),
        size_(attention_.query.size(3)),
        padded_size_(round_up(size_, kColumnUnit)) {
    const int64_t group = attention_.query.size(1) / attention_.key.size(1);
    const int64_t first = block.index * queries_at_once(attention_);
    count_ = std::min(queries_at_once(attention_), group * attention_.query.size(2) - first);
    width_ = round_up(count_, kColumnUnit);
    for (int64_t query = 0, position = first / group, member = first % group; query < count_;
         ++query) {
      positions_[query] = position;
      heads_[query] = kv_head_ * group + member;
      if (++member == group) {
        member = 0;
        ++position;
      }
    }
    all_keys_ = seen_rows(attention_.key);
    all_values_ = seen_rows(attention_.value);
    queries_ = gathered(attention_.query);
    query_columns_ = as_columns(queries_);
    keys_ = scratch_.take(kKeysAtOnce, padded_size_);
    values_ = scratch_.take(kKeysAtOnce, padded_size_);
    logits_ = scratch_.take(kKeysAtOnce, width_);
  }

  void forward(const at::Tensor& output, const at::Tensor& logsumexp) {
    const auto mixed = scratch_.take(size_, width_);
    std::fill_n(mixed.data, size_ * width_, 0);
    // Never -inf, so that it can always be subtracted.
    ForEachQuery tops;
    tops.fill(std::numeric_limits<float>::lowest());
    ForEachQuery masses{};
    for (int64_t first = 0; first < all_keys_.rows; first += kKeysAtOnce) {
      const auto weights = logits_from(first);
      raise_tops(tops, masses, mixed, weights);
      weigh(weights, tops, masses, first + kKeysAtOnce);
      multiply_small(mixed, filled(values_, weights.rows).t(), weights, {.adds = true});
    }
    // As in LibTorch, a query whose logits are all -inf gets zeros.
    ForEachQuery inverses{};
    for_each_query(logsumexp, [&](int64_t query, const Matrix& row) {
      const float mass = masses[query];
      *row.data = mass == 0 ? 0 : tops[query] + std::log(mass);
      inverses[query] = mass == 0 ? 0 : 1 / mass;
    });
    scale_columns(mixed, inverses);
    scatter(output, mixed);
  }

  void backward(const QueryBlock::Gradients& all) {
    const auto upstream = gathered(all.of_output);
    const auto upstream_columns = as_columns(upstream);
    const auto shifts = numbers_of(all.logsumexp);
    const auto means = column_products(upstream_columns, as_columns(gathered(all.output)));
    const auto of_keys = seen_rows(all.of_key);
    const auto of_values = seen_rows(all.of_value);
    const auto of_queries = scratch_.take(size_, width_);
    const auto slopes = scratch_.take(kKeysAtOnce, width_);
    const auto terms = scratch_.take(kKeysAtOnce, padded_size_);
    const float scale = attention_.scale;
    for (int64_t first = 0; first < all_keys_.rows; first += kKeysAtOnce) {
      const auto weights = logits_from(first);
      const int64_t rows = weights.rows;
      const auto of_logits = slopes.rows_from(0, rows);
      multiply_small(of_logits, filled(values_, rows), upstream_columns,
                     {.longest_sum = kChannelsAtOnce});
      weigh_backward(weights, of_logits, shifts, means,
                     {of_keys.rows_from(first, rows), of_values.rows_from(first, rows),
                      upcoming(all_keys_, first + rows), upcoming(all_values_, first + rows)});
      multiply_small(of_queries, filled(keys_, rows).t(), of_logits,
                     {.scale = scale, .adds = first > 0});
      multiply_small(terms.rows_from(0, rows), of_logits.columns_from(0, count_), queries_,
                     {.scale = scale});
      add_rows<Set>(of_keys.rows_from(first, rows), terms);
      multiply_small(terms.rows_from(0, rows), weights.columns_from(0, count_), upstream);
      add_rows<Set>(of_values.rows_from(first, rows), terms);
    }
    scatter(all.of_query, of_queries);
  }

 private:
  /// Visits this block's rows of a tensor that is indexed as the queries are.
  template <typename Visit>
  void for_each_query(const at::Tensor& tensor, const Visit& visit) const {
    const auto rows = Matrix::of(tensor, {batch_});
    const int64_t head_stride = tensor.stride(1);
    for (int64_t query = 0; query < count_; ++query) {
      auto row = rows.rows_from(positions_[query], 1);
      row.data += heads_[query] * head_stride;
      visit(query, row);
    }
  }

  ForEachQuery numbers_of(const at::Tensor& tensor) const {
    ForEachQuery numbers{};
    for_each_query(tensor, [&](int64_t query, const Matrix& row) { numbers[query] = *row.data; });
    return numbers;
  }

  Matrix gathered(const at::Tensor& tensor) {
    const auto rows = scratch_.take(count_, padded_size_);
    for_each_query(tensor, [&](int64_t query, const Matrix& row) {
      pack<Set>(rows.rows_from(query, 1), row);
    });
    return rows;
  }

  Matrix as_columns(const Matrix& rows) {
    const auto columns = scratch_.take(size_, width_);
    pack<Set>(columns, filled(rows, count_).t());
    return columns;
  }

  /// Writes a column for each query to that query's row of `tensor`.
  void scatter(const at::Tensor& tensor, const Matrix& columns) {
    const auto rows = filled(scratch_.take(count_, padded_size_), count_);
    pack<Set>(rows, columns.columns_from(0, count_).t());
    for_each_query(tensor, [&](int64_t query, const Matrix& row) {
      std::copy_n(rows.at(query), size_, row.data);
    });
  }

  /// The rows that any of the queries sees, of a tensor that is indexed as the keys are.
  Matrix seen_rows(const at::Tensor& tensor) const {
    const auto rows = Matrix::of(tensor, {batch_, kv_head_});
    return attention_.is_causal ? rows.rows_from(0, positions_[count_ - 1] + 1) : rows;
  }

  /// The first rows of a padded matrix, without the padding.
  Matrix filled(const Matrix& padded, int64_t rows) const {
    return padded.rows_from(0, rows).columns_from(0, size_);
  }

  static Matrix upcoming(const Matrix& all, int64_t first) {
    return first < all.rows ? all.rows_from(first, kKeysAtOnce) : Matrix();
  }

  /// Copies the next keys and values to `keys_` and `values_`, and returns their masked logits.
  Matrix logits_from(int64_t first) const {
    const auto logits = logits_.rows_from(0, all_keys_.rows - first);
    const int64_t rows = logits.rows;
    pack<Set>(filled(keys_, rows), all_keys_.rows_from(first, rows));
    pack<Set>(filled(values_, rows), all_values_.rows_from(first, rows));
    multiply_small(logits, filled(keys_, rows), query_columns_,
                   {.scale = attention_.scale, .longest_sum = kChannelsAtOnce});
    if (attention_.mask.defined()) {
      for_each_query(attention_.mask, [&](int64_t query, const Matrix& terms) {
        for (int64_t row = 0; row < rows; ++row) {
          *logits.at(row, query) += *terms.at(0, first + row);
        }
      });
    }
    if (attention_.is_causal && first + rows - 1 > positions_[0]) {
      // The queries before a key are the first ones, and the last query sees every key.
      for (int64_t row = 0, earlier = 0; row < rows; ++row) {
        while (positions_[earlier] < first + row) {
          ++earlier;
        }
        std::fill_n(logits.at(row), earlier, -INFINITY);
      }
    }
    return logits;
  }

  /// The dot product of each column of one matrix with the same column of the other.
  static ForEachQuery column_products(const Matrix& left, const Matrix& right) {
    ForEachQuery products{};
    Set::run([&products, left, right]() TESSERA_INLINED {
      for (int64_t column = 0; column < left.columns; column += kLanes<Set>) {
        Lanes total{};
        for (int64_t first = 0; first < left.rows; first += kChannelsAtOnce) {
          Lanes sum{};
          for (int64_t row = first; row < std::min(first + kChannelsAtOnce, left.rows); ++row) {
            Lanes factor;
            Lanes other;
            load(factor, left.at(row) + column);
            load(other, right.at(row) + column);
            sum += factor * other;
          }
          total += sum;
        }
        store(&products[column], total);
      }
    });
    return products;
  }

  static void scale_columns(const Matrix& matrix, const ForEachQuery& factors) {
    Set::run([&factors, matrix]() TESSERA_INLINED {
      for (int64_t column = 0; column < matrix.columns; column += kLanes<Set>) {
        Lanes factor;
        load(factor, &factors[column]);
        for (int64_t row = 0; row < matrix.rows; ++row) {
          Lanes values;
          load(values, matrix.at(row) + column);
          store(matrix.at(row) + column, values * factor);
        }
      }
    });
  }

  /// Weights are relative to each query's largest logit so far, its top. This raises the tops to
  /// cover `logits`, and shrinks what has been summed under the lower ones.
  static void raise_tops(ForEachQuery& tops, ForEachQuery& masses, const Matrix& mixed,
                         const Matrix& logits) {
    ForEachQuery factors{};
    Set::run([&, logits]() TESSERA_INLINED {
      for (int64_t column = 0; column < logits.columns; column += kLanes<Set>) {
        Lanes before;
        load(before, &tops[column]);
        Lanes top = before;
        for (int64_t row = 0; row < logits.rows; ++row) {
          Lanes values;
          load(values, logits.at(row) + column);
          top = values > top ? values : top;
        }
        Lanes factor = before - top;
        exp_in_place<Set>(factor);
        Lanes mass;
        load(mass, &masses[column]);
        store(&masses[column], mass * factor);
        store(&tops[column], top);
        store(&factors[column], factor);
      }
    });
    scale_columns(mixed, factors);
  }

  /// Turns logits into weights, and adds them to `masses`. This waits for no memory, so it is the
  /// time to prefetch the keys and values from `next` on.
  void weigh(const Matrix& logits, const ForEachQuery& tops, ForEachQuery& masses,
             int64_t next) const {
    const auto keys = upcoming(all_keys_, next);
    const auto values = upcoming(all_values_, next);
    ForEachQuery sums{};
    Set::run([&, logits, keys, values]() TESSERA_INLINED {
      for (int64_t row = 0; row < logits.rows; ++row) {
        prefetch_row(keys, row);
        prefetch_row(values, row);
        for (int64_t column = 0; column < logits.columns; column += kLanes<Set>) {
          Lanes weights;
          Lanes top;
          Lanes sum;
          load(weights, logits.at(row) + column);
          load(top, &tops[column]);
          load(sum, &sums[column]);
          weights -= top;
          exp_in_place<Set>(weights);
          store(logits.at(row) + column, weights);
          store(&sums[column], sum + weights);
        }
      }
    });
    std::transform(sums.begin(), sums.begin() + logits.columns, masses.begin(), masses.begin(),
                   std::plus());
  }

  /// Turns logits into weights, and the weights' gradients (`slopes`) into the logits'.
  static void weigh_backward(const Matrix& logits, const Matrix& slopes, const ForEachQuery& shifts,
                             const ForEachQuery& means, const std::array<Matrix, 4>& needed_soon) {
    Set::run([&, logits, slopes]() TESSERA_INLINED {
      for (int64_t row = 0; row < logits.rows; ++row) {
        for (const auto& matrix : needed_soon) {
          prefetch_row(matrix, row);
        }
        for (int64_t column = 0; column < logits.columns; column += kLanes<Set>) {
          Lanes weights;
          Lanes shift;
          Lanes slope;
          Lanes mean;
          load(weights, logits.at(row) + column);
          load(shift, &shifts[column]);
          load(slope, slopes.at(row) + column);
          load(mean, &means[column]);
          weights -= shift;
          exp_in_place<Set>(weights);
          store(logits.at(row) + column, weights);
          store(slopes.at(row) + column, weights * (slope - mean));
        }
      }
    });
  }

  const CpuAttention& attention_;
  int64_t batch_;
  int64_t kv_head_;
  /// The channels of a head, and the queries of this block. Each is also padded to whole vectors.
  int64_t size_;
  int64_t padded_size_;
  int64_t count_ = 0;
  int64_t width_ = 0;
  std::array<int64_t, kMostQueries> positions_{};
  std::array<int64_t, kMostQueries> heads_{};
  Matrix all_keys_;
  Matrix all_values_;
  Scratch scratch_;
  Matrix queries_;
  Matrix query_columns_;
  Matrix keys_;
  Matrix values_;
  Matrix logits_;
};

}  // namespace

int64_t QueryBlock::count(const CpuAttention& attention) {
  const int64_t queries = attention.query.size(1) / attention.key.size(1) * attention.query.size(2);
  return round_up(queries, queries_at_once(attention)) / queries_at_once(attention);
}

void QueryBlock::forward(const at::Tensor& output, const at::Tensor& logsumexp) const {
  vectorised(
      [&]<typename Set>(Set /*set*/) { BlockAttention<Set>(*this).forward(output, logsumexp); });
}

void QueryBlock::backward(const Gradients& gradients) const {
  vectorised([&]<typename Set>(Set /*set*/) { BlockAttention<Set>(*this).backward(gradients); });
}

}  // namespace tessera::detail
