#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <tessera/runtime/comm/claims.h>
#include <tessera/runtime/comm/group.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/transport.h>
#include <tessera/runtime/job/activity.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

/// Fills a zeroed array, as far as the texts fit.
void write_texts(std::span<char> target, std::initializer_list<std::string_view> texts) {
  size_t used = 0;
  for (const auto text : texts) {
    used += text.copy(target.data() + used, target.size() - 1 - used);
  }
}

/// Runs before anything is sent, so that all ranks throw. A backend would notice a bad dtype only
/// on the ranks that have elements to reduce.
void check_reducible(ReduceOp op, at::ScalarType dtype) {
  const bool is_real = at::isIntegralType(dtype, /*includeBool=*/true)
                           ? !at::isBarebonesUnsignedType(dtype)
                           : at::isFloatingType(dtype) && at::elementSize(dtype) > 1;
  const bool is_complex = dtype == at::kComplexFloat || dtype == at::kComplexDouble;
  TESSERA_CHECK(is_real || (is_complex && op != ReduceOp::Max && op != ReduceOp::Min),
                "ranks cannot take the {} of {} tensors. Convert them to another dtype first.",
                to_string(op), c10::toString(dtype));
}

uint64_t hash_sizes(const std::vector<Message>& messages) {
  uint64_t hash = 0;
  for (const auto& message : messages) {
    hash = mix(hash, byte_size(message));
  }
  return hash;
}

/// Backends read raw memory, and are slow on a tensor with no adjacent elements.
void make_sendable(Message& message) {
  for (auto& piece : message) {
    if (piece.is_conj() || piece.is_neg() || piece._is_zerotensor()) {
      piece = materialized(piece);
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

/// A sum in fp16 may overflow where the average does not.
bool needs_fp32(const Purpose& purpose, const Message& output) {
  return purpose.op == ReduceOp::Avg && output[0].scalar_type() == at::kHalf;
}

Message widened_pieces(Message message) {
  std::ranges::transform(message, message.begin(), widened);
  return message;
}

/// `reduce` starts a collective that fills an fp32 stand-in for `output`.
Completion through_fp32(const Message& output,
                        const std::function<Completion(const Message&)>& reduce) {
  Message wide;
  for (const auto& piece : output) {
    wide.push_back(piece.new_empty(piece.sizes(), at::kFloat));
  }
  return [done = reduce(wide), wide, output] {
    done();
    for (size_t index = 0; index < wide.size(); ++index) {
      output[index].copy_(wide[index]);
    }
  };
}

Completion or_nothing(Completion completion) {
  return completion ? std::move(completion) : [] {};
}

}  // namespace

Group::Group(Membership members, BackendKind backend)
    : members_(std::move(members)), kind_(backend) {}

Backend& Group::host_backend() {
  if (!host_backend_) {
    host_backend_ = members_.transport->connect(members_, kind_);
  }
  return *host_backend_;
}

bool Group::uses_nccl(at::Device device) const {
  return device.is_cuda() && kind_ != BackendKind::Gloo;
}

Backend& Group::backend_for(at::Device device) {
  if (uses_nccl(device)) {
    if (!device_backend_) {
      device_backend_ = make_nccl_backend(members_, device, host_backend());
    }
    return *device_backend_;
  }
  return host_backend();
}

Call Group::begin_call(Collective kind, const Purpose& purpose, const at::Tensor& sample,
                       int64_t bytes, uint64_t sizes) {
  Call call{.kind = kind,
            .op = purpose.op == ReduceOp::Avg ? ReduceOp::Sum : purpose.op,
            .dtype = sample.scalar_type(),
            .uses_nccl = uses_nccl(sample.device()),
            .bytes = bytes,
            .tag = mix(mix(purpose.tag, sizes), static_cast<uint64_t>(purpose.op)),
            .sequence = ++calls_,
            .dims = sample.dim()};
  if (kind == Collective::AllReduce || kind == Collective::ReduceScatter) {
    check_reducible(call.op, call.dtype);
  }
  // A model has many tensors of equal shape, so the fingerprint includes the running module and
  // whether this is backward. That catches a rank that skips or reorders layers. Sends and
  // all-to-alls are exempt, since their two ends may be in different modules.
  if (kind != Collective::AllToAll && kind != Collective::Send) {
    call.is_in_backward = torch::autograd::get_current_graph_task_id() != -1;
    call.tag = mix_bytes(call.tag, Recording::module);
  }
  std::copy_n(sample.sizes().begin(), std::min<size_t>(call.dims, call.sizes.size()),
              call.sizes.begin());
  write_texts(call.axis, {purpose.axis});
  write_texts(call.origin, {Recording::op.empty() ? "user code" : Recording::op,
                            Recording::module.empty() ? "" : " of ", Recording::module});
  if (!purpose.axis.empty()) {
    Recording::add_collective(kind, purpose.axis, bytes);
  }
  Activity::get().record(call);
  return call;
}

Completion Group::carrying_claims(Call call, c10::function_ref<Completion(const Call&)> start) {
  if (!members_.transport->has_peers()) {
    return or_nothing(start(call));
  }
  CarriedClaims claims(ranks());
  call.claims = claims.hash();
  return [this, done = start(call), claims = std::move(claims), number = call.sequence,
          disputed = members_.disputed] {
    if (done) {
      done();
    }
    if (disputed->withLock([&](auto& numbers) { return numbers.erase(number) > 0; })) {
      claims.compare(*this);
    }
  };
}

std::string_view Group::backend_name(at::Device device) {
  const std::scoped_lock lock(mutex_);
  return size() == 1 ? "none" : backend_for(device).name();
}

void Group::connect(at::Device device) {
  const std::scoped_lock lock(mutex_);
  auto& backend = backend_for(device);
  // c10d makes NCCL's communicator in the first call, which all members must therefore join.
  if (uses_nccl(device) && !std::exchange(has_communicator_, true)) {
    const Message token{at::zeros({1}, at::dtype(at::kFloat).device(device))};
    const auto call = begin_call(Collective::AllReduce, {}, token[0], byte_size(token), 0);
    or_nothing(backend.all_reduce(call, token, token))();
  }
}

uint64_t Group::balance_of(const std::vector<Message>& sent,
                           const std::vector<Message>& received) const {
  uint64_t balance = 0;
  for (int64_t member = 0; member < size(); ++member) {
    balance += mix(mix(index(), member), byte_size(sent[member])) -
               mix(mix(member, index()), byte_size(received[member]));
  }
  return balance;
}

Completion Group::averaged(const Purpose& purpose, const Message& output, Completion sum) const {
  if (purpose.op != ReduceOp::Avg) {
    return sum;
  }
  return [sum = std::move(sum), output, members = size()] {
    sum();
    for (const auto& piece : output) {
      piece.div_(members);
    }
  };
}

Completion Group::all_reduce(const Purpose& purpose, Message input, const Message& output) {
  if (needs_fp32(purpose, output)) {
    return through_fp32(output, [&](const Message& wide) {
      return all_reduce(purpose, widened_pieces(input), wide);
    });
  }
  RECORD_USER_SCOPE("tessera::all_reduce");
  const std::scoped_lock lock(mutex_);
  make_sendable(input);
  uint64_t shapes = 0;
  for (const auto& piece : input) {
    shapes = mix_all(shapes, piece.sizes());
  }
  const auto call = begin_call(Collective::AllReduce, purpose, input[0], byte_size(input), shapes);
  return averaged(purpose, output, carrying_claims(call, [&](const Call& sent) {
                    return backend_for(input[0].device()).all_reduce(sent, input, output);
                  }));
}

Completion Group::all_gather(const Purpose& purpose, Message input,
                             const std::vector<Message>& outputs) {
  RECORD_USER_SCOPE("tessera::all_gather");
  const std::scoped_lock lock(mutex_);
  make_sendable(input);
  const auto call = begin_call(Collective::AllGather, purpose, input[0], total_size(outputs),
                               hash_sizes(outputs));
  return carrying_claims(call, [&](const Call& sent) {
    return backend_for(input[0].device()).all_gather(sent, input, outputs);
  });
}

Completion Group::all_gather_to_read(const Purpose& purpose, Message input, int64_t bytes,
                                     int64_t filled, OutputsIn outputs_in) {
  RECORD_USER_SCOPE("tessera::all_gather");
  const std::scoped_lock lock(mutex_);
  make_sendable(input);
  const auto call = begin_call(Collective::AllGather, purpose, input[0], filled, bytes);
  return carrying_claims(call, [&](const Call& sent) {
    return host_backend().all_gather_to_read(sent, input, bytes, outputs_in);
  });
}

Completion Group::reduce_scatter(const Purpose& purpose, std::vector<Message> inputs,
                                 const Message& output) {
  if (needs_fp32(purpose, output)) {
    std::ranges::transform(inputs, inputs.begin(), widened_pieces);
    return through_fp32(output,
                        [&](const Message& wide) { return reduce_scatter(purpose, inputs, wide); });
  }
  RECORD_USER_SCOPE("tessera::reduce_scatter");
  const std::scoped_lock lock(mutex_);
  std::ranges::for_each(inputs, make_sendable);
  const auto call = begin_call(Collective::ReduceScatter, purpose, output[0], total_size(inputs),
                               hash_sizes(inputs));
  return averaged(purpose, output, carrying_claims(call, [&](const Call& sent) {
                    return backend_for(output[0].device()).reduce_scatter(sent, inputs, output);
                  }));
}

Completion Group::all_to_all(const Purpose& purpose, int64_t bytes, std::vector<Message> inputs,
                             const std::vector<Message>& outputs) {
  RECORD_USER_SCOPE("tessera::all_to_all");
  const std::scoped_lock lock(mutex_);
  std::ranges::for_each(inputs, make_sendable);
  auto call = begin_call(Collective::AllToAll, purpose, inputs[0][0], bytes, 0);
  call.balance = balance_of(inputs, outputs);
  return carrying_claims(call, [&](const Call& sent) {
    return backend_for(inputs[0][0].device()).all_to_all(sent, inputs, outputs);
  });
}

Completion Group::send_receive(const PeerMessages& sent, const PeerMessages& received) {
  RECORD_USER_SCOPE("tessera::send_receive");
  const std::scoped_lock lock(mutex_);
  const auto by_member = [&](const PeerMessages& messages) {
    std::vector<Message> listed(size());
    for (const auto& [rank, message] : messages) {
      listed.at(std::ranges::find(ranks(), rank) - ranks().begin()) = message;
    }
    return listed;
  };
  auto inputs = by_member(sent);
  const auto outputs = by_member(received);
  std::ranges::for_each(inputs, make_sendable);
  // Both ends must name the same dtype, so each takes that of the lower rank's message.
  const bool sends_first =
      received.empty() || (!sent.empty() && ranks()[index()] < sent.begin()->first);
  const auto& sample = (sends_first ? sent : received).begin()->second.at(0);
  auto call = begin_call(Collective::Send, {}, sample, total_size(inputs) + total_size(outputs), 0);
  call.balance = balance_of(inputs, outputs);
  return or_nothing(backend_for(sample.device()).send_receive(call, inputs, outputs));
}

std::vector<std::vector<int64_t>> Group::share(const std::vector<int64_t>& values,
                                               std::string_view axis) {
  std::vector<std::vector<int64_t>> shared(size(), values);
  if (size() == 1) {
    return shared;
  }
  // Tensors that own their memory, since a backend may hold them after a timeout.
  // All start as this member's values, which is what a dry run leaves.
  const auto own_values = [&] {
    const auto tensor = at::empty({std::ssize(values)}, at::kLong);
    std::ranges::copy(values, tensor.data_ptr<int64_t>());
    return Message{tensor};
  };
  std::vector<Message> outputs(size());
  std::ranges::generate(outputs, own_values);
  all_gather({.axis = axis}, own_values(), outputs)();
  for (int64_t member = 0; member < size(); ++member) {
    std::copy_n(outputs[member][0].data_ptr<int64_t>(), values.size(), shared[member].begin());
  }
  return shared;
}

std::vector<std::string> Group::exchange(std::string_view purpose, const std::string& text) {
  return members_.transport->exchange(members_, exchanges_++, purpose, text);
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
