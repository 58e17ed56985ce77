#pragma once

#include <map>
#include <memory>

#include <tessera/runtime/comm/backend.h>
#include <tessera/runtime/world.h>

namespace tessera::detail {

/// Messages between ranks over shared memory or Gloo. They arrive in the order they were sent.
/// Each direction is a group of its own, and a thread waits for the receiver, so `send` never does.
/// That thread never touches a GPU.
class Links {
 public:
  explicit Links(World world) : world_(std::move(world)) {}

  /// The tensors must not change until `flush` has returned.
  void send(int64_t receiver, Message message);
  /// Each of `targets` must have the dtype and the number of elements of what was sent.
  void receive(int64_t sender, const Message& targets) const;
  /// Returns when all that was sent has been received, or throws why it has not.
  void flush();

 private:
  struct Outbox;

  World world_;
  std::map<int64_t, std::shared_ptr<Outbox>> outboxes_;
};

}  // namespace tessera::detail
