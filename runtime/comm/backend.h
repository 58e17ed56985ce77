#pragma once

#include <array>
#include <functional>
#include <memory>
#include <set>
#include <span>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/Synchronized.h>

#include <tessera/runtime/job/call.h>
#include <tessera/runtime/job/job.h>
#include <tessera/runtime/recorder.h>
#include <tessera/runtime/support/collective.h>

namespace tessera::detail {

/// Tensors with any strides, sent as their elements in row-major order, one tensor after another.
using Message = std::vector<at::Tensor>;

/// Finishes a collective. Its outputs are valid, and its inputs free, once this has been called.
using Completion = std::function<void()>;

/// Gives the outputs of an all-gather, as views of `memory`, a tensor of bytes.
using OutputsIn = c10::function_ref<std::vector<Message>(const at::Tensor& memory)>;

int64_t byte_size(const Message& message);

class Transport;

struct Membership {
  Ranks ranks;
  /// This rank's place in `ranks`.
  int64_t index;
  /// A name that is unique to the group. It prefixes the group's keys in the store and the hub.
  std::string key;
  std::chrono::milliseconds timeout;
  /// Whether the group is a one-way link between two ranks. A link never spins while it waits,
  /// since its sending thread would take the core from the compute thread.
  bool is_link = false;
  /// How the group connects its backend. The backends themselves do not use it.
  const Transport* transport = nullptr;
  /// The sequence numbers of calls whose claims (see claims.h) differed between members. The group
  /// removes each when it compares those claims.
  std::shared_ptr<c10::Synchronized<std::set<int64_t>>> disputed =
      std::make_shared<c10::Synchronized<std::set<int64_t>>>();
};

/// Throws the same error on every rank unless all of `calls`, one for each member, agree.
void check_calls_agree(std::span<const Call> calls, const Membership& members);

/// Moves data among the ranks of one group. Lists have a message for each member, of any size.
/// Reductions are never Avg, and their pieces all have the call's dtype.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string_view name() const = 0;

  virtual Completion all_reduce(const Call& call, const Message& input, const Message& output) = 0;
  virtual Completion all_gather(const Call& call, const Message& input,
                                const std::vector<Message>& outputs) = 0;
  /// An all-gather on the CPU whose result, of `bytes` bytes on every member, is only ever read. So
  /// the members may all get the same memory, and each copy only its own part there.
  virtual Completion all_gather_to_read(const Call& call, const Message& input, int64_t bytes,
                                        OutputsIn outputs_in);
  virtual Completion reduce_scatter(const Call& call, const std::vector<Message>& inputs,
                                    const Message& output) = 0;
  virtual Completion all_to_all(const Call& call, const std::vector<Message>& inputs,
                                const std::vector<Message>& outputs) = 0;
  /// Starts all of these sends and receives together, so two members may send to each other at
  /// once. An empty message is skipped. Under NCCL, members that have no message do not call it.
  /// Shared memory and Gloo need a group of exactly two.
  virtual Completion send_receive(const Call& call, const std::vector<Message>& sent,
                                  const std::vector<Message>& received) = 0;
};

/// Null, on every member, unless all of them can map the same memory. Then `obstacle` says why, or
/// is empty if they are simply on different hosts.
std::unique_ptr<Backend> make_shm_backend(const Membership& members, std::string& obstacle);
/// The backend of a dry run, which moves nothing between ranks. It leaves outputs as they are,
/// except for this member's own part of a small all-gather. In `Group::share`, every member seems
/// to give what this one gives.
std::unique_ptr<Backend> make_dry_backend(int64_t member);
std::unique_ptr<Backend> make_gloo_backend(const Membership& members);
/// NCCL checks nothing, so the members compare their calls through `host`.
std::unique_ptr<Backend> make_nccl_backend(const Membership& members, at::Device device,
                                           Backend& host);

}  // namespace tessera::detail
