#include <doctest/doctest.h>

#include <tessera/dtensor/tensor/state.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/runtime/support/error.h>
#include <tessera/testing/assertions.h>

namespace tessera::testing {
namespace {

void report(const std::string& problem, const char* file, int line) {
  if (!problem.empty()) {
    ADD_FAIL_CHECK_AT(file, line, problem);
  }
  // Counts a passing check as an assertion, since a rank that asserts nothing fails its test.
  WARN(problem.empty());
}

using Compare = std::function<std::string(const at::Tensor& actual, const at::Tensor& expected)>;

void compare_parameters(const torch::nn::Module& actual, const torch::nn::Module& expected,
                        const Compare& compare, const char* file, int line) {
  const auto ours = detail::distinct_parameters(actual);
  const auto theirs = detail::distinct_parameters(expected);
  const auto name = &detail::NamedParameter::name;
  if (ours.empty() || !std::ranges::equal(ours, theirs, {}, name, name)) {
    report("the modules have no parameters, or not the same ones", file, line);
    return;
  }
  for (size_t index = 0; index < ours.size(); ++index) {
    const auto problem = compare(ours[index].tensor, theirs[index].tensor);
    report(problem.empty() ? problem : ours[index].name + ": " + problem, file, line);
  }
}

}  // namespace

std::string difference(const at::Tensor& actual, const at::Tensor& expected, Tolerance tolerance) {
  if (!actual.defined() || !expected.defined()) {
    return actual.defined() == expected.defined() ? "" : "only one of the tensors is defined";
  }
  const at::NoGradGuard no_grad;
  if (actual.sizes() != expected.sizes() || actual.scalar_type() != expected.scalar_type()) {
    return fmt::format("got {} {}, expected {} {}", c10::toString(actual.scalar_type()),
                       actual.sizes().vec(), c10::toString(expected.scalar_type()),
                       expected.sizes().vec());
  }
  const auto flat = [](const at::Tensor& tensor) {
    const auto whole = full_tensor(tensor).cpu().resolve_conj();
    return (whole.is_complex() ? at::view_as_real(whole) : whole).to(at::kDouble).flatten();
  };
  const auto ours = flat(actual);
  const auto theirs = flat(expected);
  const auto wrong =
      ~at::isclose(ours, theirs, tolerance.relative, tolerance.absolute, /*equal_nan=*/true);
  if (!wrong.any().item<bool>()) {
    return "";
  }
  const auto worst = (ours - theirs).abs().masked_fill(~wrong, -1).argmax().item<int64_t>();
  return fmt::format("{} of {} values differ; at index {} got {}, expected {}",
                     wrong.sum().item<int64_t>(), ours.numel(), worst, ours[worst].item<double>(),
                     theirs[worst].item<double>());
}

void assert_close(const at::Tensor& actual, const at::Tensor& expected, Tolerance tolerance,
                  const char* file, int line) {
  report(expected.defined() ? difference(actual, expected, tolerance) : "nothing is expected", file,
         line);
}

void assert_params_equal(const torch::nn::Module& actual, const torch::nn::Module& expected,
                         Tolerance tolerance, const char* file, int line) {
  const auto compare = [&](const auto& ours, const auto& theirs) {
    return difference(ours, theirs, tolerance);
  };
  compare_parameters(actual, expected, compare, file, line);
}

void assert_grads_close(const torch::nn::Module& actual, const torch::nn::Module& expected,
                        Tolerance tolerance, const char* file, int line) {
  bool any = false;
  const auto compare = [&](const at::Tensor& ours, const at::Tensor& theirs) -> std::string {
    const auto& gradient = ours.grad();
    any = any || gradient.defined();
    if (gradient.defined() && is_distributed_tensor(ours) &&
        (!is_distributed_tensor(gradient) ||
         detail::state_of(gradient)->spec->layout != detail::state_of(ours)->spec->layout)) {
      return "the gradient is not laid out as " + DistributedTensor(ours).describe();
    }
    return difference(gradient, theirs.grad(), tolerance);
  };
  compare_parameters(actual, expected, compare, file, line);
  report(any ? "" : "no parameter has a gradient", file, line);
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
    return "";
  } catch (const std::exception& error) {
    return detail::message_of(error);
  }
}

void assert_throws(const std::function<void()>& action, const std::vector<std::string>& parts,
                   const char* file, int line) {
  const auto message = error_of(action);
  std::string problem = message.empty() ? "nothing was thrown" : "";
  for (const auto& part : parts) {
    if (problem.empty() && message.find(part) == std::string::npos) {
      problem = fmt::format("the error lacks \"{}\": {}", part, message);
    }
  }
  report(problem, file, line);
}

}  // namespace tessera::testing
