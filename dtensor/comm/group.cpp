#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <tessera/dtensor/comm/group.h>
#include <tessera/dtensor/comm/recording.h>
#include <tessera/dtensor/support/error.h>

namespace tessera::detail {
namespace {

Call begin_call(Collective kind, const Purpose& purpose, const at::Tensor& sample, int64_t bytes) {
  if (!purpose.axis.empty()) {
    Recording::add_collective(kind, purpose.axis, bytes);
  }
  const auto op = purpose.op == ReduceOp::Avg ? ReduceOp::Sum : purpose.op;
  Call call{kind, op, sample.scalar_type(), bytes, purpose.tag, {}};
  fmt::format_to_n(call.origin.data(), call.origin.size() - 1, "{}{}{}",
                   Recording::op.empty() ? "user code" : Recording::op,
                   Recording::module.empty() ? "" : " of ", Recording::module);
  return call;
}

/// Backends read raw memory, and are slow on a tensor with no adjacent elements.
void make_sendable(Message& message) {
  for (auto& piece : message) {
    if (piece.is_conj() || piece.is_neg()) {
      piece = piece.resolve_conj().resolve_neg();
    }
    if (piece.dim() > 0 && piece.stride(-1) != 1) {
      piece = piece.contiguous();
    }
  }
}

int64_t total_size(const std::vector<Message>& messages) {
  int64_t bytes = 0;
  for (const auto& message : messages) {
    bytes += byte_size(message);
  }
  return bytes;
}

Completion or_nothing(Completion completion) {
  return completion ? std::move(completion) : [] {};
}

}  // namespace

Group::Group(Membership members, BackendKind backend)
    : members_(std::move(members)), kind_(backend) {}

Backend& Group::backend_for(at::Device device) {
  if (device.is_cuda() && kind_ != BackendKind::Gloo) {
    if (!device_backend_) {
      device_backend_ = make_nccl_backend(members_, device);
    }
    return *device_backend_;
  }
  if (!host_backend_ && kind_ != BackendKind::Gloo) {
    host_backend_ = make_shm_backend(members_);
    TESSERA_CHECK(host_backend_ || kind_ != BackendKind::SharedMemory,
                  "the shm backend was asked for, but {} cannot share memory. Use auto or gloo.",
                  name_ranks(ranks()));
  }
  if (!host_backend_) {
    host_backend_ = make_gloo_backend(members_);
  }
  return *host_backend_;
}

std::string_view Group::backend_name(at::Device device) {
  const std::scoped_lock lock(mutex_);
  return size() == 1 ? "none" : backend_for(device).name();
}

Completion Group::averaged(const Purpose& purpose, const Message& output, Completion sum) const {
  if (purpose.op != ReduceOp::Avg) {
    return or_nothing(std::move(sum));
  }
  return [sum = or_nothing(std::move(sum)), output, members = size()] {
    sum();
    for (const auto& piece : output) {
      piece.div_(members);
    }
  };
}

Completion Group::all_reduce(const Purpose& purpose, Message input, const Message& output) {
  RECORD_USER_SCOPE("tessera::all_reduce");
  const std::scoped_lock lock(mutex_);
  make_sendable(input);
  const auto call = begin_call(Collective::AllReduce, purpose, input[0], byte_size(input));
  return averaged(purpose, output, backend_for(input[0].device()).all_reduce(call, input, output));
}

Completion Group::all_gather(const Purpose& purpose, Message input,
                             const std::vector<Message>& outputs) {
  RECORD_USER_SCOPE("tessera::all_gather");
  const std::scoped_lock lock(mutex_);
  make_sendable(input);
  const auto call = begin_call(Collective::AllGather, purpose, input[0], total_size(outputs));
  return or_nothing(backend_for(input[0].device()).all_gather(call, input, outputs));
}

Completion Group::reduce_scatter(const Purpose& purpose, std::vector<Message> inputs,
                                 const Message& output) {
  RECORD_USER_SCOPE("tessera::reduce_scatter");
  const std::scoped_lock lock(mutex_);
  std::ranges::for_each(inputs, make_sendable);
  const auto call = begin_call(Collective::ReduceScatter, purpose, output[0], total_size(inputs));
  return averaged(purpose, output,
                  backend_for(output[0].device()).reduce_scatter(call, inputs, output));
}

Completion Group::all_to_all(const Purpose& purpose, int64_t bytes, std::vector<Message> inputs,
                             const std::vector<Message>& outputs) {
  RECORD_USER_SCOPE("tessera::all_to_all");
  const std::scoped_lock lock(mutex_);
  std::ranges::for_each(inputs, make_sendable);
  const auto call = begin_call(Collective::AllToAll, purpose, inputs[0][0], bytes);
  return or_nothing(backend_for(inputs[0][0].device()).all_to_all(call, inputs, outputs));
}

std::vector<std::vector<int64_t>> Group::share(const std::vector<int64_t>& values) {
  std::vector<std::vector<int64_t>> shared(size(), values);
  if (size() == 1) {
    return shared;
  }
  const auto as_message = [](std::vector<int64_t>& list) {
    return Message{at::from_blob(list.data(), {std::ssize(list)}, at::kLong)};
  };
  std::vector<int64_t> own = values;
  std::vector<Message> outputs;
  std::ranges::transform(shared, std::back_inserter(outputs), as_message);
  all_gather({}, as_message(own), outputs)();
  return shared;
}

std::vector<std::string> Group::exchange(std::string_view purpose, const std::string& text) {
  return Job::get().exchange(fmt::format("{}/{}", members_.key, exchanges_++), ranks(), text,
                             members_.timeout, purpose);
}

Ranks Group::dissenters(uint64_t value) {
  const auto values = share({static_cast<int64_t>(value)});
  Ranks different;
  for (int64_t member = 1; member < size(); ++member) {
    if (values[member] != values[0]) {
      different.push_back(ranks()[member]);
    }
  }
  return different;
}

}  // namespace tessera::detail
