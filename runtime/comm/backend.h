#pragma once

#include <array>
#include <functional>
#include <memory>
#include <set>
#include <span>

#include <ATen/core/Tensor.h>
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

int64_t byte_size(const Message& message);

class Transport;

struct Membership {
  Ranks ranks;
  /// This rank's place in `ranks`.
  int64_t index;
  /// Unique to the group, for the store.
  std::string key;
  std::chrono::milliseconds timeout;
  /// A link's sender waits on a second thread, which must not take the core from the first.
  bool is_link = false;
  /// Only a Group needs it, to connect its backend.
  const Transport* transport = nullptr;
  /// The numbers of the calls whose claims differed, until the group has compared those.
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
  virtual Completion reduce_scatter(const Call& call, const std::vector<Message>& inputs,
                                    const Message& output) = 0;
  virtual Completion all_to_all(const Call& call, const std::vector<Message>& inputs,
                                const std::vector<Message>& outputs) = 0;
  /// Starts all of these sends and receives together, so two members may send to each other at
  /// once. An empty message is none. Under NCCL, members that have no message do not call it. The
  /// host's backends need a group of two.
  virtual Completion send_receive(const Call& call, const std::vector<Message>& sent,
                                  const std::vector<Message>& received) = 0;
};

/// Null, on every member, unless all of them can map the same memory. Then `obstacle` says why, or
/// is empty if they are simply on different hosts.
std::unique_ptr<Backend> make_shm_backend(const Membership& members, std::string& obstacle);
/// It moves nothing between ranks. It leaves outputs as they are, but for this member's own part of
/// a small gather. In `Group::share`, every member gives what this one gives.
std::unique_ptr<Backend> make_dry_backend(int64_t member);
std::unique_ptr<Backend> make_gloo_backend(const Membership& members);
/// NCCL checks nothing, so the members compare their calls through `host`.
std::unique_ptr<Backend> make_nccl_backend(const Membership& members, at::Device device,
                                           Backend& host);

}  // namespace tessera::detail
