#include <unordered_set>

#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tessera/runtime/comm/c10d_backend.h>
#include <tessera/runtime/comm/flat_buffer.h>
#include <tessera/runtime/job/activity.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

using Messages = std::vector<Message>;

constexpr size_t kMostKnownCalls = 1 << 15;

std::vector<int64_t> padded_sizes(const Messages& messages) {
  std::vector<int64_t> sizes;
  std::ranges::transform(messages, std::back_inserter(sizes), padded_size);
  return sizes;
}

/// NCCL's gather and reduce-scatter take only equal parts.
int64_t widest_part(const Messages& messages) {
  return std::ranges::max(padded_sizes(messages));
}

/// Whether NCCL does this reduction. It lacks other dtypes, and its max and min may drop NaN, so
/// for those the ranks exchange the values and reduce them locally.
bool is_native_reduction(const Call& call) {
  return call.op == ReduceOp::Sum &&
         (call.dtype == at::kFloat || call.dtype == at::kDouble || call.dtype == at::kHalf ||
          call.dtype == at::kBFloat16 || call.dtype == at::kInt || call.dtype == at::kLong);
}

/// Reduces the equal parts of `bytes`, one for each member, into `output`.
void reduce_parts(const Call& call, const at::Tensor& bytes, int64_t members,
                  const FlatBuffer& output) {
  if (bytes.numel() == 0) {
    return;
  }
  const auto parts = bytes.view(call.dtype).view({members, -1});
  const auto reduced = [&] {
    switch (call.op) {
      case ReduceOp::Max:
        return parts.amax(0);
      case ReduceOp::Min:
        return parts.amin(0);
      case ReduceOp::Product:
        return parts.prod(0, /*keepdim=*/false, call.dtype);
      default:
        return parts.sum(0, /*keepdim=*/false, call.dtype);
    }
  }();
  output.bytes().copy_(reduced.view(at::kByte));
  output.unpack();
}

class C10dBackend final : public Backend {
 public:
  C10dBackend(c10::intrusive_ptr<c10d::Backend> backend, Membership members, at::Device device,
              Backend& host)
      : backend_(std::move(backend)),
        members_(std::move(members)),
        device_(device),
        host_(host),
        name_(backend_->getBackendName()) {}

  // An orderly shutdown waits for all collectives, which after a failure never end.
  ~C10dBackend() override {
    try {
      if (std::uncaught_exceptions() > 0 || Activity::get().failure() || *breakage_) {
        backend_->abort();
      } else {
        backend_->shutdown();
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nothing more can be done
    }
  }

  std::string_view name() const override { return name_; }

  Completion all_reduce(const Call& call, const Message& input, const Message& output) override {
    return compared(call, [&] { return launch_all_reduce(call, input, output); });
  }

  Completion all_gather(const Call& call, const Message& input, const Messages& outputs) override {
    return compared(call, [&] { return launch_all_gather(call, input, outputs); });
  }

  Completion reduce_scatter(const Call& call, const Messages& inputs,
                            const Message& output) override {
    return compared(call, [&] { return launch_reduce_scatter(call, inputs, output); });
  }

  Completion all_to_all(const Call& call, const Messages& inputs,
                        const Messages& outputs) override {
    return compared(call, [&] { return launch_all_to_all(call, inputs, outputs); });
  }

  // The members do not compare this call, since that needs all of them, and only some take part.
  Completion send_receive(const Call& call, const Messages& sent,
                          const Messages& received) override {
    refuse_if_broken();
    const auto sources = buffer_for_each_piece(sent);
    const auto targets = buffer_for_each_piece(received);
    for (const auto& [member, buffer] : sources) {
      buffer.pack();
    }
    backend_->startCoalescing();
    for (const auto& [member, buffer] : sources) {
      std::vector tensors{buffer.bytes()};
      backend_->send(tensors, member, /*tag=*/0);
    }
    for (const auto& [member, buffer] : targets) {
      std::vector tensors{buffer.bytes()};
      backend_->recv(tensors, member, /*tag=*/0);
    }
    // The completion holds the sources too, since the GPU reads them until then.
    return then(call, backend_->endCoalescing(), [sources, targets] {
      for (const auto& [member, buffer] : targets) {
        buffer.unpack();
      }
    });
  }

 private:
  Completion launch_all_reduce(const Call& call, const Message& input, const Message& output) {
    const auto result = flat({output}, padded_size(output));
    if (is_native_reduction(call)) {
      result.pack({input});
      std::vector<at::Tensor> tensors{result.bytes().view(call.dtype)};
      return then(call, tensors[0].numel() > 0 ? backend_->allreduce(tensors) : Work(),
                  [=] { result.unpack(); });
    }
    const auto sent = packed({input}, padded_size(input));
    const auto received = allocate(sent.numel() * size());
    return then(call, gather(received, sent),
                [=, members = size()] { reduce_parts(call, received, members, result); });
  }

  Completion launch_all_gather(const Call& call, const Message& input, const Messages& outputs) {
    const int64_t part = widest_part(outputs);
    const auto received = flat(outputs, part);
    return then(call, gather(received.bytes(), packed({input}, part)), [=] { received.unpack(); });
  }

  Completion launch_reduce_scatter(const Call& call, const Messages& inputs,
                                   const Message& output) {
    const int64_t part = widest_part(inputs);
    if (part == 0) {
      return {};
    }
    auto sent = packed(inputs, part);
    const auto result = flat({output}, part);
    if (is_native_reduction(call)) {
      auto values = sent.view(call.dtype);
      auto sums = result.bytes().view(call.dtype);
      return then(call, backend_->_reduce_scatter_base(sums, values), [=] { result.unpack(); });
    }
    auto received = allocate(sent.numel());
    std::vector<int64_t> sizes(size(), part);
    return then(call, backend_->alltoall_base(received, sent, sizes, sizes),
                [=, members = size()] { reduce_parts(call, received, members, result); });
  }

  Completion launch_all_to_all(const Call& call, const Messages& inputs, const Messages& outputs) {
    auto sent_sizes = padded_sizes(inputs);
    auto received_sizes = padded_sizes(outputs);
    const FlatBuffer sent(inputs, sent_sizes, device_);
    const FlatBuffer received(outputs, received_sizes, device_);
    sent.pack();
    auto source = sent.bytes();
    auto target = received.bytes();
    return then(call, backend_->alltoall_base(target, source, received_sizes, sent_sizes),
                [=] { received.unpack(); });
  }

  int64_t size() const { return std::ssize(members_.ranks); }

  at::Tensor allocate(int64_t bytes) const {
    return at::empty({bytes}, at::TensorOptions(device_).dtype(at::kByte));
  }

  FlatBuffer flat(const Messages& messages, int64_t part) const {
    return {messages, std::vector(messages.size(), part), device_};
  }

  /// Each tensor gets a buffer of its own, so that a contiguous one is sent or received in place.
  std::vector<std::pair<int, FlatBuffer>> buffer_for_each_piece(const Messages& messages) const {
    std::vector<std::pair<int, FlatBuffer>> buffers;
    for (int member = 0; member < size(); ++member) {
      for (const auto& piece : messages[member]) {
        const Message alone{piece};
        buffers.emplace_back(member, flat({alone}, byte_size(alone)));
      }
    }
    return buffers;
  }

  at::Tensor packed(const Messages& messages, int64_t part) const {
    const auto buffer = flat(messages, part);
    buffer.pack();
    return buffer.bytes();
  }

  Work gather(at::Tensor received, at::Tensor sent) {
    return sent.numel() > 0 ? backend_->_allgather_base(received, sent) : Work();
  }

  void refuse_if_broken() const {
    if (*breakage_) {
      std::rethrow_exception(*breakage_);
    }
  }

  /// The members compare `call` in a collective of no data among the hosts, which waits for no
  /// kernel. Between hosts that takes a round trip, so it runs beside the launch, and must have
  /// ended before the results are used.
  Completion compared(const Call& call, c10::function_ref<Completion()> launch) {
    refuse_if_broken();
    auto comparison = host_.all_gather(call, {}, std::vector<Message>(size()));
    if (!comparison) {
      return launch();
    }
    // NCCL may connect during a call of a new kind or size, and block until its peers make that
    // call too. A rank that was blocked there could not report a disagreement.
    const uint64_t signature =
        mix_all(call.tag, std::array{static_cast<int64_t>(call.kind), static_cast<int64_t>(call.op),
                                     static_cast<int64_t>(call.dtype), call.bytes,
                                     static_cast<int64_t>(call.balance)});
    if (!known_calls_.contains(signature)) {
      comparison();
      if (known_calls_.size() == kMostKnownCalls) {
        known_calls_.clear();
      }
      known_calls_.insert(signature);
      return launch();
    }
    return [comparison = std::move(comparison), finish = launch(), backend = backend_,
            breakage = breakage_] {
      try {
        comparison();
      } catch (const std::exception&) {
        // The kernel may never end, and would hold up all that the GPU is given later.
        if (!std::exchange(*breakage, std::current_exception())) {
          backend->abort();
        }
        throw;
      }
      if (finish) {
        finish();
      }
    };
  }

  Completion then(const Call& call, Work work, std::function<void()> finish) const {
    return [call, work = std::move(work), finish = std::move(finish), ranks = members_.ranks] {
      try {
        if (work) {
          work->wait();
        }
      } catch (const std::exception& error) {
        if (const auto cause = Activity::get().failure()) {
          Activity::get().blame(*cause);
        }
        fail("{} failed among {}: {}", describe(call), name_ranks(ranks), message_of(error));
      }
      finish();
    };
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  Membership members_;
  at::Device device_;
  Backend& host_;
  std::string name_;
  /// Hashes of the calls on which the members have agreed before.
  std::unordered_set<uint64_t> known_calls_;
  /// Set once the comparison of a launched call has failed, which leaves the communicator unusable.
  std::shared_ptr<std::exception_ptr> breakage_ = std::make_shared<std::exception_ptr>();
};

}  // namespace

std::unique_ptr<Backend> adapt_c10d(c10::intrusive_ptr<c10d::Backend> backend,
                                    const Membership& members, at::Device device, Backend& host) {
  return std::make_unique<C10dBackend>(std::move(backend), members, device, host);
}

}  // namespace tessera::detail
