// Stands in for NCCL: Gloo moves copies, and the results appear only at `wait`.

#include <thread>

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tessera/runtime/comm/c10d_backend.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/simulation.h"

namespace tessera::simulated_gpu {
namespace {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

at::Tensor seen_from_host(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cuda() && tensor.is_contiguous(), "NCCL takes contiguous CUDA tensors.");
  return Loan(tensor.device()).to_host(tensor);
}

at::Tensor bytes_of(const at::Tensor& tensor) {
  return tensor.view(at::kByte);
}

/// NCCL forbids launches from several threads, whose order would differ from rank to rank.
void check_launching_thread() {
  static const auto first = std::this_thread::get_id();
  TORCH_CHECK(std::this_thread::get_id() == first, "NCCL was launched from a second thread.");
}

void refuse_shared_gpus(const detail::Membership& members) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const auto gpus = detail::Job::get().exchange(
      members.key + "/gpus", members.ranks,
      c10::str(visible != nullptr ? visible : "", " ", int{at::accelerator::getDeviceIndex()}),
      members.timeout);
  TORCH_CHECK(std::set(gpus.begin(), gpus.end()).size() == gpus.size(), "Duplicate GPU detected.");
}

/// A group of sends and receives.
class GroupedWork final : public c10d::Work {
 public:
  void add(c10d::Backend& gloo, const at::Tensor& tensor, int peer, bool sends) {
    std::vector copy{seen_from_host(tensor).clone()};
    works_.push_back(sends ? gloo.send(copy, peer, /*tag=*/0) : gloo.recv(copy, peer, /*tag=*/0));
    (sends ? sent_ : received_).emplace_back(tensor, copy[0]);
    if (!sends) {
      bytes_of(seen_from_host(tensor)).fill_(0xff);
    }
  }

  /// A GPU with one hardware queue runs nothing else until the group has ended.
  void wait_for_peers() {
    for (const auto& work : std::exchange(works_, {})) {
      work->wait(std::chrono::seconds(60));
    }
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    for (const auto& [tensor, copy] : sent_) {
      TORCH_CHECK(bytes_of(seen_from_host(tensor)).equal(bytes_of(copy)),
                  "a send's input was written while it ran.");
    }
    for (const auto& [tensor, copy] : received_) {
      seen_from_host(tensor).copy_(copy);
    }
    return true;
  }

 private:
  std::vector<WorkPointer> works_;
  /// The device's tensors, each with the copy that travels.
  std::vector<std::pair<at::Tensor, at::Tensor>> sent_;
  std::vector<std::pair<at::Tensor, at::Tensor>> received_;
};

class DelayedWork final : public c10d::Work {
 public:
  using Start = std::function<WorkPointer(at::Tensor& output, at::Tensor& input)>;

  DelayedWork(at::Tensor output, at::Tensor input, const Start& start)
      : output_(std::move(output)),
        input_(std::move(input)),
        sent_(seen_from_host(input_).clone()),
        received_(output_.is_same(input_) ? sent_ : at::empty_like(seen_from_host(output_))),
        work_(start(received_, sent_)) {
    bytes_of(seen_from_host(output_)).fill_(0xff);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    work_->wait(timeout);
    // Gloo's thread holds the copies a little longer, and tests that count memory would see them.
    while (work_.use_count() > 1) {
      std::this_thread::yield();
    }
    TORCH_CHECK(bytes_of(seen_from_host(output_)).eq(0xff).all().item<bool>(),
                "a collective's output was written while it ran.");
    TORCH_CHECK(output_.is_same(input_) || bytes_of(seen_from_host(input_)).equal(bytes_of(sent_)),
                "a collective's input was written while it ran.");
    seen_from_host(output_).copy_(received_);
    return true;
  }

 private:
  at::Tensor output_;
  at::Tensor input_;
  at::Tensor sent_;
  at::Tensor received_;
  WorkPointer work_;
};

class SimulatedNccl final : public c10d::Backend {
 public:
  explicit SimulatedNccl(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as c10d declares it
  const std::string getBackendName() const override { return "nccl"; }

  WorkPointer allreduce(std::vector<at::Tensor>& tensors,
                        const c10d::AllreduceOptions& options) override {
    return delayed(tensors[0], tensors[0], [&](at::Tensor& output, at::Tensor& /*input*/) {
      std::vector<at::Tensor> copies{output};
      return gloo_->allreduce(copies, options);
    });
  }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input,
                              const c10d::AllgatherOptions& options) override {
    return delayed(output, input, [&](at::Tensor& received, at::Tensor& sent) {
      return gloo_->_allgather_base(received, sent, options);
    });
  }

  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    return delayed(output, input, [&](at::Tensor& received, at::Tensor& sent) {
      return gloo_->_reduce_scatter_base(received, sent, options);
    });
  }

  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input,
                            std::vector<int64_t>& output_sizes, std::vector<int64_t>& input_sizes,
                            const c10d::AllToAllOptions& options) override {
    return delayed(output, input, [&](at::Tensor& received, at::Tensor& sent) {
      return gloo_->alltoall_base(received, sent, output_sizes, input_sizes, options);
    });
  }

  void startCoalescing() override {
    check_launching_thread();
    TORCH_CHECK(has_communicator_, "all ranks must join the first call of an NCCL communicator.");
    group_ = c10::make_intrusive<GroupedWork>();
  }

  WorkPointer send(std::vector<at::Tensor>& tensors, int peer, int /*tag*/) override {
    open_group().add(*gloo_, tensors[0], peer, /*sends=*/true);
    return {};
  }

  WorkPointer recv(std::vector<at::Tensor>& tensors, int peer, int /*tag*/) override {
    open_group().add(*gloo_, tensors[0], peer, /*sends=*/false);
    return {};
  }

  WorkPointer endCoalescing() override {
    open_group().wait_for_peers();
    return std::exchange(group_, {});
  }

 private:
  GroupedWork& open_group() {
    TORCH_CHECK(group_, "a send or a receive is outside an NCCL group.");
    return *group_;
  }

  WorkPointer delayed(const at::Tensor& output, const at::Tensor& input,
                      const DelayedWork::Start& start) {
    check_launching_thread();
    has_communicator_ = true;
    return c10::make_intrusive<DelayedWork>(output, input, start);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::intrusive_ptr<GroupedWork> group_;
  bool has_communicator_ = false;
};

}  // namespace

void install_collectives() {
  detail::connect_gpus =
      [](const detail::Membership& members) -> c10::intrusive_ptr<c10d::Backend> {
    // The host's own Gloo backend may have the group's key already.
    auto apart = members;
    apart.key += "/simulated";
    refuse_shared_gpus(apart);
    return c10::make_intrusive<SimulatedNccl>(detail::connect_gloo(apart));
  };
}

}  // namespace tessera::simulated_gpu
