#include <map>

#include <ATen/ATen.h>
#include <ATen/ops/_to_copy_native.h>

#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/tensor/version.h>
#include <tessera/runtime/support/library.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {

struct WeightCopies::State {
  struct Entry {
    at::Tensor parameter;
    at::Tensor shard;
    at::Tensor copy;
    /// The parameter's version when the copy was written.
    std::optional<uint64_t> version;
    bool is_cast = false;
    bool is_being_written = false;
  };

  /// The entry of the shard that holds all of the dense `tensor`, or null.
  Entry* holder_of(const at::Tensor& tensor) {
    const auto* start = static_cast<const char*>(tensor.const_data_ptr());
    auto found = entries.upper_bound(start);
    if (found == entries.begin()) {
      return nullptr;
    }
    auto& [address, entry] = *--found;
    return entry.shard.storage().is_alias_of(tensor.storage()) &&
                   start + tensor.nbytes() <= address + entry.shard.nbytes()
               ? &entry
               : nullptr;
  }

  at::ScalarType dtype;
  /// By the address of the shard.
  std::map<const char*, Entry> entries;
};

namespace {

thread_local WeightCopies::State* lent_weight_copies = nullptr;

bool can_have_copy(const at::Tensor& tensor) {
  return tensor.is_cuda() && tensor.scalar_type() == at::kFloat && tensor.numel() > 0 &&
         tensor.is_non_overlapping_and_dense() && !tensor.is_neg() && !tensor._is_zerotensor();
}

/// `_to_copy` on a GPU. Autocast calls it for each use of a weight, mostly on a transposed view.
at::Tensor cast_or_lend(const at::Tensor& self, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> layout, std::optional<at::Device> device,
                        std::optional<bool> pins, bool non_blocking,
                        std::optional<at::MemoryFormat> format) {
  auto* const copies = lent_weight_copies;
  if (copies != nullptr && dtype == copies->dtype && can_have_copy(self) &&
      device.value_or(self.device()) == self.device() &&
      format.value_or(at::MemoryFormat::Preserve) == at::MemoryFormat::Preserve) {
    if (auto* entry = copies->holder_of(self)) {
      entry->is_cast = true;
      if (entry->version == version_of(entry->parameter)) {
        const at::AutoDispatchBelowADInplaceOrView guard;
        return entry->copy.as_strided(self.sizes(), self.strides(),
                                      self.storage_offset() - entry->shard.storage_offset());
      }
    }
  }
  return at::native::_to_copy(self, dtype, layout, device, pins, non_blocking, format);
}

}  // namespace

WeightCopies::WeightCopies(at::ScalarType dtype) : state_(std::make_shared<State>(State{dtype})) {
  [[maybe_unused]] static const auto& installed =
      lasting_library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA)
          .impl("_to_copy", cast_or_lend);
}

std::shared_ptr<void> WeightCopies::lend(const Tensors& parameters) {
  // A parameter may have been given other memory, so only entries that still match are kept.
  auto earlier = std::exchange(state_->entries, {});
  for (const auto& parameter : parameters) {
    if (const auto shard = local_values(parameter); can_have_copy(shard)) {
      const auto* address = static_cast<const char*>(shard.const_data_ptr());
      const auto found = earlier.find(address);
      const bool is_known = found != earlier.end() && found->second.parameter.is_same(parameter) &&
                            found->second.shard.is_set_to(shard);
      state_->entries.emplace(address, is_known ? found->second : State::Entry{parameter, shard});
    }
  }
  return std::make_shared<ScopedValue<State*>>(lent_weight_copies, state_.get());
}

at::Tensor WeightCopies::start_writing(const at::Tensor& parameter) {
  const auto shard = local_values(parameter);
  auto* entry = can_have_copy(shard) ? state_->holder_of(shard) : nullptr;
  if (entry == nullptr || !entry->is_cast || !entry->parameter.is_same(parameter)) {
    return {};
  }
  if (!entry->copy.defined()) {
    entry->copy = at::empty_like(shard, state_->dtype);
  }
  entry->is_being_written = true;
  return entry->copy;
}

void WeightCopies::finish_writing() {
  for (auto& [address, entry] : state_->entries) {
    if (std::exchange(entry.is_being_written, false)) {
      entry.version = version_of(entry.parameter);
    }
  }
}

}  // namespace tessera::detail
