#include <numeric>

#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tessera/dtensor/comm/activity.h>
#include <tessera/dtensor/comm/c10d_backend.h>
#include <tessera/dtensor/support/error.h>

namespace tessera::detail {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

/// Calls `visit` with each piece and the part of the byte buffer that stands for it.
template <typename Visit>
void for_each_piece(const Message& message, const at::Tensor& buffer, int64_t offset, Visit visit) {
  for (const auto& piece : message) {
    if (piece.numel() > 0) {
      auto* data = buffer.data_ptr<uint8_t>() + offset;
      visit(piece, at::from_blob(data, piece.sizes(), buffer.options().dtype(piece.dtype())));
      offset += piece.numel() * piece.element_size();
    }
  }
}

void pack(const Message& message, const at::Tensor& buffer, int64_t offset = 0) {
  for_each_piece(message, buffer, offset, [](auto& piece, const auto& flat) { flat.copy_(piece); });
}

void unpack(const Message& message, const at::Tensor& buffer, int64_t offset = 0) {
  for_each_piece(message, buffer, offset, [](auto& piece, const auto& flat) { piece.copy_(flat); });
}

/// Keeps every message in a buffer aligned for any dtype.
int64_t padded_size(const Message& message) {
  return (byte_size(message) + 15) / 16 * 16;
}

/// NCCL has sums of these. It lacks other dtypes, and its maxima may drop NaN, so we take those.
bool is_native_reduction(const Call& call) {
  return call.op == ReduceOp::Sum &&
         (call.dtype == at::kFloat || call.dtype == at::kDouble || call.dtype == at::kHalf ||
          call.dtype == at::kBFloat16 || call.dtype == at::kInt || call.dtype == at::kLong);
}

/// Reduces the equal parts of a byte buffer, one for each member, into `output`.
void reduce_parts(const Call& call, const at::Tensor& buffer, int64_t members,
                  const Message& output) {
  if (byte_size(output) == 0) {
    return;
  }
  const auto parts = buffer.view(call.dtype).view({members, -1});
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
  unpack(output, reduced.view(at::kByte));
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
      if (std::uncaught_exceptions() > 0 || Activity::get().failure()) {
        backend_->abort();
      } else {
        backend_->shutdown();
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nothing more can be done
    }
  }

  std::string_view name() const override { return name_; }

  Completion all_reduce(const Call& call, const Message& input, const Message& output) override {
    agree(call);
    const auto sent = allocate(padded_size(input), /*zeroed_tail=*/true);
    pack(input, sent);
    if (is_native_reduction(call)) {
      std::vector<at::Tensor> tensors{sent.view(call.dtype)};
      return then(call, sent.numel() > 0 ? backend_->allreduce(tensors) : Work(),
                  [=] { unpack(output, sent); });
    }
    const auto received = allocate(sent.numel() * size());
    return then(call, gather(received, sent),
                [=, members = size()] { reduce_parts(call, received, members, output); });
  }

  Completion all_gather(const Call& call, const Message& input,
                        const std::vector<Message>& outputs) override {
    agree(call);
    const int64_t part = padded_size(*std::ranges::max_element(outputs, {}, byte_size));
    const auto sent = allocate(part);
    const auto received = allocate(part * size());
    pack(input, sent);
    return then(call, gather(received, sent), [=] {
      for (int64_t member = 0; member < std::ssize(outputs); ++member) {
        unpack(outputs[member], received, member * part);
      }
    });
  }

  // NCCL's own reduce-scatter takes only equal parts.
  Completion reduce_scatter(const Call& call, const std::vector<Message>& inputs,
                            const Message& output) override {
    agree(call);
    const auto received = allocate(padded_size(output) * size());
    return then(call, exchange(inputs, received, std::vector(size(), padded_size(output))),
                [=, members = size()] { reduce_parts(call, received, members, output); });
  }

  Completion all_to_all(const Call& call, const std::vector<Message>& inputs,
                        const std::vector<Message>& outputs) override {
    agree(call);
    std::vector<int64_t> sizes;
    std::ranges::transform(outputs, std::back_inserter(sizes), padded_size);
    const auto received = allocate(std::reduce(sizes.begin(), sizes.end()));
    return then(call, exchange(inputs, received, sizes), [=] {
      int64_t offset = 0;
      for (const auto& output : outputs) {
        unpack(output, received, std::exchange(offset, offset + padded_size(output)));
      }
    });
  }

 private:
  int64_t size() const { return std::ssize(members_.ranks); }

  at::Tensor allocate(int64_t bytes, bool zeroed_tail = false) const {
    auto buffer = at::empty({bytes}, at::TensorOptions(device_).dtype(at::kByte));
    if (zeroed_tail) {
      buffer.slice(0, -16).zero_();
    }
    return buffer;
  }

  Work gather(at::Tensor received, at::Tensor sent) {
    return sent.numel() > 0 ? backend_->_allgather_base(received, sent) : Work();
  }

  Work exchange(const std::vector<Message>& inputs, at::Tensor received,
                std::vector<int64_t> received_sizes) {
    std::vector<int64_t> sizes;
    std::ranges::transform(inputs, std::back_inserter(sizes), padded_size);
    auto sent = allocate(std::reduce(sizes.begin(), sizes.end()));
    int64_t offset = 0;
    for (const auto& input : inputs) {
      pack(input, sent, std::exchange(offset, offset + padded_size(input)));
    }
    return backend_->alltoall_base(received, sent, received_sizes, sizes);
  }

  /// A collective of no data among the hosts' threads. It waits for no kernel.
  void agree(const Call& call) {
    if (const auto finish = host_.all_gather(call, {}, std::vector<Message>(size()))) {
      finish();
    }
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
};

}  // namespace

std::unique_ptr<Backend> adapt_c10d(c10::intrusive_ptr<c10d::Backend> backend,
                                    const Membership& members, at::Device device, Backend& host) {
  return std::make_unique<C10dBackend>(std::move(backend), members, device, host);
}

}  // namespace tessera::detail
