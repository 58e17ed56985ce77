#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <tessera/dtensor/device_mesh.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

/// Builds modules without memory. While it lives, this thread's calls of `uniform_`, `normal_`,
/// `fill_` and `zero_` on new tensors of 4096 elements or more are only recorded. Such a tensor
/// becomes replicated on `mesh`, and is filled when a plan shards it or when it is first used, with
/// the same values either way and on any mesh. They follow the seed, but are not the values that
/// the module gets without a DeferredInit.
class DeferredInit {
 public:
  explicit DeferredInit(DeviceMesh mesh);

 private:
  DeviceMesh mesh_;
  detail::ScopedValue<const DeviceMesh*> scope_;
  c10::impl::IncludeDispatchKeyGuard intercept_;
};

}  // namespace tessera
