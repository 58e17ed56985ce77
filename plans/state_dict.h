#pragma once

#include <map>

#include <torch/nn/module.h>

namespace tessera {

using StateDict = std::map<std::string, at::Tensor>;

/// The parameters and buffers themselves, by name. One that is shared appears once.
StateDict state_dict(const torch::nn::Module& module);

/// Unsharded, plain copies of the parameters and buffers, on every rank.
StateDict full_state_dict(const torch::nn::Module& module);

/// Copies whole tensors into the module, each rank keeping its part. Missing, surplus and misshapen
/// tensors, and those that differ by rank, are named in an error before anything changes.
void load_full_state_dict(torch::nn::Module& module, const StateDict& state);

namespace detail {

using Shapes = std::map<std::string, std::vector<int64_t>>;

/// Throws an error that names the differences, starting with `source`.
void check_shapes(const Shapes& expected, const Shapes& found, std::string_view source);
Shapes shapes_of(const StateDict& state);

}  // namespace detail
}  // namespace tessera
