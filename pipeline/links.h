#pragma once

#include <map>
#include <memory>

#include <ATen/core/Tensor.h>

#include <tessera/runtime/world.h>

namespace tessera::detail {

/// Plain tensors from one rank to another, which arrive in the order in which they were sent.
/// Each direction is a group of its own, and a thread waits for the receiver, so `send` never does.
class Links {
 public:
  explicit Links(World world) : world_(std::move(world)) {}

  /// The tensor must not change until `flush` has returned.
  void send(int64_t receiver, at::Tensor tensor);
  /// `target` must have the dtype and the number of elements of what was sent.
  void receive(int64_t sender, const at::Tensor& target) const;
  /// Returns when all that was sent has been received, or throws why it has not.
  void flush();

 private:
  struct Outbox;

  World world_;
  std::map<int64_t, std::shared_ptr<Outbox>> outboxes_;
};

}  // namespace tessera::detail
