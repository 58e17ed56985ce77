#pragma once

#include <ranges>
#include <vector>

#include <c10/core/Device.h>

#include <tessera/runtime/support/memory_meter.h>

namespace tessera::detail {

template <typename Signature>
class KernelRow;

/// The kernels of one op, by device. They take plain tensors, and know no mesh.
template <typename Result, typename... Arguments>
class KernelRow<Result(Arguments...)> {
 public:
  using Function = Result(Arguments...);

  struct Kernel {
    Function* run;
    /// Whether the kernel takes these arguments, by their shapes and dtypes. Null if it takes all.
    bool (*suits)(Arguments...) = nullptr;
    /// What a dry run calls in place of `run`, if not the row's portable version.
    Function* rehearse = nullptr;
  };

  /// `portable` is made of LibTorch's ops, so it runs on any device. A row whose kernels replace
  /// one op of LibTorch's has none.
  explicit KernelRow(Function* portable = nullptr) : portable_(portable) {}

  /// The kernel is preferred to those that were added before it. No other thread may be using the
  /// row, and ops on distributed tensors that have run before keep their earlier choice.
  void add(c10::DeviceType device, const Kernel& kernel) { kernels_.emplace_back(device, kernel); }

  bool has_kernel_for(c10::Device device) const {
    return std::ranges::count(kernels_, device.type(), &Entry::first) > 0;
  }

  /// The function for these arguments. Null means LibTorch's own op.
  Function* find(c10::Device device, Arguments... arguments) const {
    for (const auto& [type, kernel] : kernels_ | std::views::reverse) {
      if (type != device.type() || (kernel.suits != nullptr && !kernel.suits(arguments...))) {
        continue;
      }
      // A kernel reads and writes memory itself, so a dry run could not skip its work.
      if (skips_values) {
        return kernel.rehearse != nullptr ? kernel.rehearse : portable_;
      }
      return kernel.run;
    }
    return portable_;
  }

  /// Only for a row that has a portable version.
  Result operator()(c10::Device device, Arguments... arguments) const {
    return find(device, arguments...)(arguments...);
  }

 private:
  using Entry = std::pair<c10::DeviceType, Kernel>;

  Function* portable_;
  std::vector<Entry> kernels_;
};

}  // namespace tessera::detail
