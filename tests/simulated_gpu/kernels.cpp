// Runs each op that has a CPU kernel on the device's memory, after CUDA's checks.

#include <ATen/ATen.h>
#include <ATen/native/ForeachUtils.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <tessera/dtensor/rules/operands.h>
#include <tessera/runtime/support/library.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/simulation.h"

namespace tessera::simulated_gpu {
namespace {

using torch::jit::Stack;

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

c10::Device device_of_call(const Stack& arguments) {
  for (const auto& value : arguments) {
    if (value.isDevice() && value.toDevice().has_index()) {
      return value.toDevice();
    }
  }
  std::optional<c10::Device> found;
  detail::for_each_operand(arguments, [&](const at::Tensor& tensor) {
    found = !found && tensor.is_cuda() ? tensor.device() : found;
  });
  return found.value_or(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice());
}

/// Only a number that is read, by an elementwise op or as a value to write, may stay on the host.
/// Indices may too, but are copied first. A mask of them is counted first.
void check_operands(const c10::OperatorHandle& op, const Stack& arguments, c10::Device device) {
  const auto& schema = op.schema();
  detail::for_each_placed_operand(arguments, [&](const at::Tensor& tensor, size_t index, int64_t) {
    const auto& argument = schema.arguments()[index];
    const bool takes_number = op.hasTag(at::Tag::pointwise) ||
                              schema.name().starts_with("aten::floor_divide") ||
                              argument.name().starts_with("value");
    const bool is_index = argument.name() == "indices" && arguments[index].isList();
    if (is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool)) {
      note_stall(schema.name());
    }
    const bool is_number = takes_number && tensor.dim() == 0 && !is_written(argument);
    TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && (is_number || is_index)),
                schema.name(), " runs on ", device, ", but its ", argument.name(), " is on ",
                tensor.device(), ".");
  });
}

/// The parameters, gradients and both moments must be alike, even where they are empty.
void check_fused_adam(const Stack& arguments) {
  const auto list = [&](size_t index) { return arguments[index].toTensorVector(); };
  TORCH_CHECK(at::native::check_fast_path_restrictions({list(0), list(1), list(2), list(3)}),
              "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout");
}

bool tells_the_host(const c10::OperatorHandle& op, const Stack& arguments) {
  const auto& name = op.schema().name();
  if (name == "aten::repeat_interleave") {
    return arguments.back().isNone();
  }
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index");
}

/// Only CUDA's softmax goes from fp16 to fp32 by itself. Returns the dtype to go back to, if any.
std::optional<at::ScalarType> widen_softmax(const c10::FunctionSchema& schema, Stack& arguments) {
  if (const auto flag = schema.argumentIndexWithName("half_to_float");
      flag && arguments[*flag].toBool()) {
    arguments[0] = arguments[0].toTensor().to(at::kFloat);
    arguments[*flag] = false;
  } else if (const auto dtype = schema.argumentIndexWithName("input_dtype")) {
    return std::exchange(arguments[*dtype], arguments[0].toTensor().scalar_type()).toScalarType();
  }
  return std::nullopt;
}

/// Whether the op only makes a view, allocates, or reads a tensor's description.
bool launches_nothing(const c10::FunctionSchema& schema) {
  const auto& results = schema.returns();
  const bool is_view =
      !results.empty() && results[0].alias_info() != nullptr && !schema.is_mutable();
  return is_view || schema.name().starts_with("aten::empty") || schema.name() == "aten::resize_" ||
         schema.name() == "aten::set_" || schema.name() == "aten::is_set_to";
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  const auto device = device_of_call(arguments);
  check_operands(op, arguments, device);
  if (schema.name().starts_with("aten::_fused_adam")) {
    check_fused_adam(arguments);
  }
  if (tells_the_host(op, arguments)) {
    note_stall(schema.name());
  }
  std::optional<DeviceOp> counted;
  if (!launches_nothing(schema)) {
    counted.emplace();
  }
  Loan loan(device);
  Stack lent;
  for (const auto& value : arguments) {
    lent.push_back(value.isDevice()    ? c10::Device(c10::kCPU)
                   : value.isStorage() ? loan.to_host(value.toStorage())
                                       : value);
  }
  detail::transform_operands(
      lent, [&](size_t, const at::Tensor& tensor) { return loan.to_host(tensor); });
  Stack results = lent;
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto dtype = widen_softmax(schema, results);
    op.callBoxedForDispatchKey(c10::DispatchKey::CPU, results);
    if (dtype) {
      results[0] = results[0].toTensor().to(*dtype);
    }
  }
  detail::for_each_placed_operand(lent, [&](const at::Tensor& tensor, size_t index, int64_t) {
    if (is_written(schema.arguments()[index])) {
      loan.to_device(tensor);
    }
  });
  detail::transform_operands(
      results, [&](size_t, const at::Tensor& tensor) { return loan.to_device(tensor); });
  std::ranges::move(results, std::back_inserter(*stack));
}

at::Tensor& copy_anywhere(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  if (target.is_cpu() != source.is_cpu() && target.numel() > 0) {
    if (!non_blocking || !(target.is_cpu() ? target : source).is_pinned()) {
      note_stall("a copy between the host and the device");
    }
  }
  TORCH_CHECK(target.is_cpu() || source.is_cpu() || target.device() == source.device(),
              "a rank has one GPU, but copies from ", source.device(), " to ", target.device());
  const DeviceOp counted;
  Loan loan(target.device());
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  loan.to_host(target).copy_(loan.to_host(source));
  return target;
}

}  // namespace

void install_kernels() {
  auto& library = detail::lasting_library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findSchema(name);
        op && name.name.starts_with("aten::") &&
        op->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
  library.impl("copy_", copy_anywhere);
}

}  // namespace tessera::simulated_gpu
