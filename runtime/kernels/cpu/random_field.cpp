#include <ATen/ATen.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include <tessera/runtime/kernels/cpu/kernels.h>

namespace tessera::detail {
namespace {

template <typename Element>
class FieldWriter {
 public:
  FieldWriter(Element* output, const Region& region, const Sizes& sizes, uint64_t key,
              const Quantile& quantile)
      : output_(output), region_(region), sizes_(sizes), key_(key), quantile_(quantile) {}

  /// Writes the held elements of the dims from `dim` on, whose first has the index `start`.
  void write(size_t dim, int64_t start) {
    if (dim == sizes_.size()) {
      write_run(start, 1);
      return;
    }
    const int64_t stride = product(sizes_, dim + 1);
    for (const auto& interval : region_[dim]) {
      if (dim + 1 == sizes_.size()) {
        write_run(start + interval.begin, interval.length());
        continue;
      }
      for (int64_t index = interval.begin; index < interval.end; ++index) {
        write(dim + 1, start + index * stride);
      }
    }
  }

 private:
  /// Each counter of the generator gives four words, and so two elements.
  void write_run(int64_t first, int64_t length) {
    at::Philox4_32 engine(key_, 0, first / 2);
    if (first % 2 == 1) {
      engine();
      engine();
    }
    for (int64_t done = 0; done < length; ++done) {
      const uint64_t high = engine();
      const uint64_t bits = (high << 32 | engine()) >> 12;
      *output_++ =
          static_cast<Element>(quantile_.of_number((static_cast<double>(bits) + 0.5) * 0x1p-52));
    }
  }

  Element* output_;
  const Region& region_;
  const Sizes& sizes_;
  uint64_t key_;
  const Quantile& quantile_;
};

void fill_random_on_cpu(const at::Tensor& shard, const Region& region, const Sizes& sizes,
                        uint64_t key, int64_t offset, const Quantile& quantile) {
  const bool fits_float = shard.is_floating_point() && shard.scalar_type() != at::kDouble;
  const auto dtype = fits_float ? at::kFloat : at::kDouble;
  const bool in_place = shard.is_contiguous() && shard.scalar_type() == dtype;
  const auto values = in_place ? shard : at::empty(shard.sizes(), dtype);
  if (fits_float) {
    FieldWriter(values.data_ptr<float>(), region, sizes, key, quantile).write(0, offset);
  } else {
    FieldWriter(values.data_ptr<double>(), region, sizes, key, quantile).write(0, offset);
  }
  if (!in_place) {
    shard.copy_(values);
  }
}

}  // namespace

void add_cpu_random_values(KernelTable& table) {
  // A dry run does nothing here, since the portable version's temporaries would count as memory.
  table.fill_random.add(at::kCPU, {.run = fill_random_on_cpu,
                                   .rehearse = [](const at::Tensor&, const Region&, const Sizes&,
                                                  uint64_t, int64_t, const Quantile&) {}});
}

}  // namespace tessera::detail
