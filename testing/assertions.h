#pragma once

#include <torch/nn/module.h>

#include <tessera/dtensor/distributed_tensor.h>

// Each takes plain and distributed tensors alike, so every rank must call it.
// A mismatch is a doctest failure that says where the values differ most.
namespace tessera::testing {

/// An element may be off by `absolute + relative * |expected|`. NaN equals NaN.
struct Tolerance {
  double relative = 1e-5;
  double absolute = 1e-6;
};

inline constexpr Tolerance kExact{0, 0};

/// Empty if the shapes, dtypes and values agree, and otherwise how they differ.
std::string difference(const at::Tensor& actual, const at::Tensor& expected,
                       Tolerance tolerance = {});

void assert_close(const at::Tensor& actual, const at::Tensor& expected, Tolerance tolerance = {},
                  const char* file = __builtin_FILE(), int line = __builtin_LINE());

/// The two modules have the same parameters, by default bit for bit.
void assert_params_equal(const torch::nn::Module& actual, const torch::nn::Module& expected,
                         Tolerance tolerance = kExact, const char* file = __builtin_FILE(),
                         int line = __builtin_LINE());

/// Their gradients agree, and each of `actual`'s is laid out as its parameter is.
void assert_grads_close(const torch::nn::Module& actual, const torch::nn::Module& expected,
                        Tolerance tolerance = {}, const char* file = __builtin_FILE(),
                        int line = __builtin_LINE());

/// The message of what `action` throws, or "" if it does not.
std::string error_of(const std::function<void()>& action);

/// `action` throws an error whose message has each of `parts`.
void assert_throws(const std::function<void()>& action, const std::vector<std::string>& parts,
                   const char* file = __builtin_FILE(), int line = __builtin_LINE());

}  // namespace tessera::testing
