#include <numeric>

#include <torch/autograd.h>

#include <tessera/dtensor/all_to_all.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/row_exchange.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

using namespace detail;

namespace {

struct LinearMaps final : torch::CustomClassHolder {
  LinearMaps(TensorFunction forward, TensorFunction adjoint)
      : forward(std::move(forward)), adjoint(std::move(adjoint)) {}

  TensorFunction forward;
  TensorFunction adjoint;
  std::string module{Recording::module};
};

struct LinearMap : torch::autograd::Function<LinearMap> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const c10::intrusive_ptr<LinearMaps>& maps) {
    context->saved_data["maps"] = c10::IValue::make_capsule(maps);
    return maps->forward(input);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto kept = context->saved_data["maps"].toCapsule();
    const auto& maps = static_cast<const LinearMaps&>(*kept);
    const ScopedValue<std::string_view> module(Recording::module, maps.module);
    return {map_linearly(gradients[0], maps.adjoint, maps.forward), {}};
  }
};

int64_t count_rows(const RowExchange::Pieces& pieces) {
  int64_t rows = 0;
  for (const auto& range : std::views::join(pieces)) {
    rows += range.length();
  }
  return rows;
}

std::vector<Message> messages_of(const at::Tensor& rows, const RowExchange::Pieces& pieces) {
  std::vector<Message> messages;
  for (const auto& ranges : pieces) {
    auto& message = messages.emplace_back();
    for (const auto& range : ranges) {
      if (range.length() > 0) {
        message.push_back(rows.slice(0, range.begin, range.end));
      }
    }
    if (message.empty()) {
      message.push_back(rows.slice(0, 0, 0));
    }
  }
  return messages;
}

at::Tensor exchange_rows(const RowExchange& exchange, const at::Tensor& rows,
                         std::string_view operation, bool has_gradient) {
  const ScopedValue op(Recording::op, operation);
  auto sizes = rows.sizes().vec();
  sizes[0] = count_rows(exchange.received);
  auto result = rows.new_empty(sizes);
  // A rank that needs no gradient would be missing from backward's exchange, so ranks compare that.
  const uint64_t tag = mix_all(has_gradient ? 1 : 0, rows.sizes().slice(1));
  exchange.grid->line(exchange.axes)
      .group->all_to_all({.axis = exchange.axis, .tag = tag},
                         exchange.total * product(sizes, 1) * rows.element_size(),
                         messages_of(rows.contiguous(), exchange.sent),
                         messages_of(result, exchange.received))();
  return result;
}

bool needs_gradient(const at::Tensor& tensor) {
  return at::GradMode::is_enabled() && tensor.requires_grad();
}

at::Tensor send_checked(const RowExchange& exchange, const at::Tensor& rows) {
  TESSERA_CHECK(!is_distributed_tensor(rows),
                "AllToAll: the rows must be a plain tensor. Take this rank's with to_local.");
  TESSERA_CHECK(rows.dim() > 0 && rows.size(0) == count_rows(exchange.sent),
                "AllToAll: the counts add up to {} rows, but the tensor has the shape {}.",
                count_rows(exchange.sent), rows.sizes().vec());
  return exchange.sent.size() == 1
             ? rows.clone(at::MemoryFormat::Contiguous)
             : exchange(rows, needs_gradient(rows) ? "AllToAll" : "AllToAll without a gradient");
}

}  // namespace

at::Tensor detail::map_linearly(const at::Tensor& input, TensorFunction forward,
                                TensorFunction adjoint) {
  return LinearMap::apply(input,
                          c10::make_intrusive<LinearMaps>(std::move(forward), std::move(adjoint)));
}

at::Tensor RowExchange::operator()(const at::Tensor& rows, std::string_view operation) const {
  const auto running = [operation, has_gradient = needs_gradient(rows)](RowExchange exchange) {
    return [=, exchange = std::move(exchange)](const at::Tensor& values) {
      return exchange_rows(exchange, values, operation, has_gradient);
    };
  };
  return map_linearly(rows, running(*this), running(reversed()));
}

RowExchange RowExchange::reversed() const {
  return {grid, axes, axis, received, sent, total};
}

AllToAll::AllToAll(const std::vector<int64_t>& counts, const DeviceMesh& mesh) {
  TESSERA_CHECK(std::ssize(counts) == mesh.size() && std::ranges::min(counts) >= 0,
                "AllToAll: {} needs {} counts that are not negative, but got {}.", mesh.to_string(),
                mesh.size(), counts);
  const ScopedValue<std::string_view> op(Recording::op, "AllToAll");
  const auto& line = grid_of(mesh).line(mask_of(mesh));
  const auto all = line.group->share(counts, line.name);
  RowExchange exchange{MeshState::of(mesh).grid,
                       mask_of(mesh),
                       line.name,
                       RowExchange::Pieces(counts.size()),
                       RowExchange::Pieces(counts.size()),
                       0};
  // A slice of a mesh may list its ranks in another order than the group does.
  const auto& members = line.group->ranks();
  const int64_t own = mesh.local_rank();
  int64_t sent = 0;
  int64_t received = 0;
  for (const int64_t rank : mesh.ranks()) {
    const size_t member = std::ranges::find(members, rank) - members.begin();
    const int64_t outgoing = counts[received_counts_.size()];
    const int64_t incoming = received_counts_.emplace_back(all[member][own]);
    exchange.sent[member] = {{sent, sent + outgoing}};
    exchange.received[member] = {{received, received + incoming}};
    exchange.total += std::reduce(all[member].begin(), all[member].end());
    sent += outgoing;
    received += incoming;
  }
  exchange_ = std::make_shared<RowExchange>(std::move(exchange));
}

at::Tensor AllToAll::send(const at::Tensor& rows) const {
  return send_checked(*exchange_, rows);
}

at::Tensor AllToAll::send_back(const at::Tensor& rows) const {
  return send_checked(exchange_->reversed(), rows);
}

}  // namespace tessera
