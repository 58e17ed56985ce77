#pragma once

#include <map>
#include <mutex>

#include <tessera/runtime/comm/backend.h>
#include <tessera/runtime/world.h>

namespace tessera::detail {

/// What a collective is about, besides its data.
struct Purpose {
  /// The mesh axes that it runs along. Without any, it is not recorded.
  std::string_view axis;
  /// Must be equal on all members: a hash of the tensors' shapes and layouts.
  uint64_t tag = 0;
  ReduceOp op = ReduceOp::Sum;
};

/// Messages to or from some members of a group, by their ranks in the world.
using PeerMessages = std::map<int64_t, Message>;

/// Some ranks of a world. Every collective passes here, to be recorded and given a fingerprint.
/// Lists have one message for each member. The backend connects on first use.
class Group {
 public:
  Group(Membership members, BackendKind backend);

  const Ranks& ranks() const { return members_.ranks; }
  int64_t size() const { return std::ssize(members_.ranks); }
  int64_t index() const { return members_.index; }
  std::string_view backend_name(at::Device device);
  bool uses_nccl(at::Device device) const;
  /// Connects the backend now. Every member must call it, and it must precede any `send_receive`
  /// over NCCL.
  void connect(at::Device device);

  [[nodiscard]] Completion all_reduce(const Purpose& purpose, Message input, const Message& output);
  [[nodiscard]] Completion all_gather(const Purpose& purpose, Message input,
                                      const std::vector<Message>& outputs);
  /// See `Backend::all_gather_to_read`. Of the `bytes`, the outputs cover `filled`.
  [[nodiscard]] Completion all_gather_to_read(const Purpose& purpose, Message input, int64_t bytes,
                                              int64_t filled, OutputsIn outputs_in);
  [[nodiscard]] Completion reduce_scatter(const Purpose& purpose, std::vector<Message> inputs,
                                          const Message& output);
  /// `bytes` is the size of all that the group exchanges, which no one member's messages show.
  [[nodiscard]] Completion all_to_all(const Purpose& purpose, int64_t bytes,
                                      std::vector<Message> inputs,
                                      const std::vector<Message>& outputs);
  /// See `Backend::send_receive`. There must be a message. Not recorded.
  [[nodiscard]] Completion send_receive(const PeerMessages& sent, const PeerMessages& received);

  /// Every member's values, which must be equally many. It is recorded if it names an `axis`.
  std::vector<std::vector<int64_t>> share(const std::vector<int64_t>& values,
                                          std::string_view axis = {});
  /// The ranks whose value is not the first member's. Not recorded.
  Ranks dissenters(uint64_t value);

  /// Every member's text, through rank 0 of the job. It is slow, but needs no backend.
  std::vector<std::string> exchange(std::string_view purpose, const std::string& text);

 private:
  Backend& backend_for(at::Device device);
  Backend& host_backend();
  Call begin_call(Collective kind, const Purpose& purpose, const at::Tensor& sample, int64_t bytes,
                  uint64_t sizes);
  /// Starts `call` with this thread's pending claims, which its completion compares.
  Completion carrying_claims(Call call, c10::function_ref<Completion(const Call&)> start);
  /// This member's part of `Call::balance`.
  uint64_t balance_of(const std::vector<Message>& sent, const std::vector<Message>& received) const;
  Completion averaged(const Purpose& purpose, const Message& output, Completion sum) const;

  Membership members_;
  BackendKind kind_;
  int64_t calls_ = 0;
  int64_t exchanges_ = 0;
  bool has_communicator_ = false;
  std::mutex mutex_;
  std::unique_ptr<Backend> host_backend_;
  std::unique_ptr<Backend> device_backend_;
};

}  // namespace tessera::detail
