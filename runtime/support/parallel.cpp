#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <tessera/runtime/support/parallel.h>

namespace tessera::detail {

void for_each_task(int64_t count, c10::function_ref<void(int64_t task)> run) {
  const auto run_some = [&](int64_t first, int64_t length) {
    for (int64_t task = first; task < first + length; ++task) {
      run(task);
    }
  };
  if (count == 1 || at::get_num_threads() == 1) {
    run_some(0, count);
    return;
  }
  // `at::parallel_for` would need us to link LibTorch's OpenMP. A TensorIterator over a dummy
  // tensor, with one byte for each task, runs on the same threads.
  const auto tasks = at::empty({count}, at::kByte);
  at::TensorIterator::borrowing_nullary_op(tasks).for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t length) {
        run_some(data[0] - static_cast<const char*>(tasks.const_data_ptr()), length);
      },
      /*grain_size=*/1);
}

}  // namespace tessera::detail
