#include <map>
#include <numbers>

#include <ATen/ATen.h>

#include <tessera/models/activations.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {

Activation activation_named(const std::string& name, const char* key) {
  using Input = const at::Tensor&;
  constexpr Activation kGelu = [](Input input) { return at::gelu(input); };
  constexpr Activation kTanhGelu = [](Input input) { return at::gelu(input, "tanh"); };
  constexpr Activation kSilu = [](Input input) { return at::silu(input); };
  static const std::map<std::string, Activation> known{
      {"gelu", kGelu},
      {"gelu_10", [](Input input) { return at::gelu(input).clamp(-10, 10); }},
      {"gelu_accurate", kTanhGelu},
      {"gelu_fast", kTanhGelu},
      {"gelu_new", kTanhGelu},
      {"gelu_python", kGelu},
      {"gelu_python_tanh", kTanhGelu},
      {"gelu_pytorch_tanh", kTanhGelu},
      {"hardswish", [](Input input) { return at::hardswish(input); }},
      {"laplace",
       [](Input input) {
         return (((input - 0.707107) / (0.282095 * std::numbers::sqrt2)).erf() + 1) / 2;
       }},
      {"leaky_relu", [](Input input) { return at::leaky_relu(input); }},
      {"linear", [](Input input) { return input; }},
      {"mish", [](Input input) { return at::mish(input); }},
      {"quick_gelu", [](Input input) { return input * (1.702 * input).sigmoid(); }},
      {"relu", [](Input input) { return input.relu(); }},
      {"relu2", [](Input input) { return input.relu().square(); }},
      {"relu6", [](Input input) { return at::relu6(input); }},
      {"sigmoid", [](Input input) { return input.sigmoid(); }},
      {"silu", kSilu},
      {"sqrtsoftplus", [](Input input) { return at::softplus(input).sqrt(); }},
      {"swish", kSilu},
      {"tanh", [](Input input) { return input.tanh(); }},
  };
  std::vector<std::string> names;
  for (const auto& [known_name, activation] : known) {
    if (known_name == name) {
      return activation;
    }
    names.push_back(known_name);
  }
  detail::fail("{} \"{}\" is not one of {}.", key, name, fmt::join(names, ", "));
}

}  // namespace tessera::models
