// The copies of many tensors that CUDA makes in one kernel, if they are dense, and else one by one.

#include <ATen/ATen.h>
#include <ATen/native/ForeachUtils.h>

#include <tessera/runtime/support/library.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/simulation.h"

namespace tessera::simulated_gpu {
namespace {

std::vector<at::Tensor> all_on_host(Loan& loan, at::TensorList tensors) {
  std::vector<at::Tensor> lent;
  for (const auto& tensor : tensors) {
    TORCH_CHECK(tensor.is_cuda(), "a batched copy mixes devices.");
    lent.push_back(loan.to_host(tensor));
  }
  return lent;
}

bool are_contiguous_as(const at::Tensor& model, at::TensorList tensors) {
  return model.is_contiguous() && std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
           return tensor.is_contiguous() && tensor.dtype() == model.dtype();
         });
}

void copy_each(at::TensorList targets, at::TensorList sources, bool non_blocking) {
  at::native::check_foreach_api_restrictions(targets, sources);
  if (!at::native::_check_tensors_share_device_and_dtype({targets, sources}, true) ||
      !at::native::_check_tensors_share_sizes_and_strides({targets, sources})) {
    at::native::foreach_tensor_copy_list_kernel_slow_(targets, sources, non_blocking);
    return;
  }
  Loan loan(targets[0].device());
  at::_foreach_copy_(all_on_host(loan, targets), all_on_host(loan, sources));
}

at::Tensor& join_chunks(at::TensorList tensors, int64_t dim, int64_t chunks, at::Tensor& out) {
  if (!are_contiguous_as(out, tensors)) {
    return at::native::_chunk_cat_out(tensors, dim, chunks, out);
  }
  Loan loan(out.device());
  auto lent = loan.to_host(out);
  loan.to_device(at::_chunk_cat_out(lent, all_on_host(loan, tensors), dim, chunks));
  return out;
}

void split_into(const at::Tensor& whole, at::IntArrayRef sizes, int64_t dim, at::TensorList out) {
  if (!are_contiguous_as(whole, out)) {
    at::native::split_with_sizes_copy_out(whole, sizes, dim, out);
    return;
  }
  Loan loan(whole.device());
  at::split_with_sizes_copy_out(all_on_host(loan, out), loan.to_host(whole), sizes, dim);
}

}  // namespace

void install_batched_copies() {
  auto& library = detail::lasting_library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA);
  library.impl("_foreach_copy_", copy_each);
  library.impl("_chunk_cat.out", join_chunks);
  library.impl("split_with_sizes_copy.out", split_into);
}

}  // namespace tessera::simulated_gpu
