#include <functional>

#include <c10/util/ScopeExit.h>

#include "support/common.h"

// This is a world of one rank in a fresh process, so nothing has patched LibTorch until it says so.
namespace tessera::testing {
namespace {

using PlainOp = std::function<at::Tensor(const at::Tensor&)>;

/// One use of each op whose kernel the library replaces.
std::map<std::string, PlainOp> patched_ops() {
  using X = const at::Tensor&;
  const auto rows = torch::tensor({2, 0, 2});
  const auto recurrent = [](auto module) {
    module->to(at::kDouble);
    return [module](X x) mutable { return std::get<0>(module(x.unsqueeze(1))); };
  };
  const auto packed = [lstm = torch::nn::LSTM(6, 3)](X x) mutable {
    lstm->to(at::kDouble);
    const auto input =
        torch::nn::utils::rnn::pack_padded_sequence(x.view({2, 2, 6}), torch::tensor({2, 1}));
    const auto output = std::get<0>(lstm->forward_with_packed_input(input));
    return std::get<0>(torch::nn::utils::rnn::pad_packed_sequence(output));
  };
  const auto spectrum = [](X x) {
    return at::stft(x, 4, 1, {}, at::ones({4}, x.options()), true, "reflect", false, {}, true);
  };
  return {
      {"max", [](X x) { return std::get<0>(x.max(1)); }},
      {"min", [](X x) { return std::get<0>(x.min(0, true)); }},
      {"topk", [](X x) { return std::get<0>(x.topk(2)); }},
      {"sort", [](X x) { return std::get<0>(x.sort(0)); }},
      {"median", [](X x) { return std::get<0>(x.median(1)); }},
      {"kthvalue", [](X x) { return std::get<0>(x.kthvalue(2)); }},
      {"mode", [](X x) { return std::get<0>(x.mode()); }},
      {"cummax", [](X x) { return std::get<0>(x.cummax(1)); }},
      {"sum", [](X x) { return x.sum(1) * x.sum(); }},
      {"mean", [](X x) { return x.mean(0) * x.mean(); }},
      {"mask", [](X x) { return x.index({x > 0}); }},
      {"masked_select", [](X x) { return x.masked_select(x > 0); }},
      {"index", [=](X x) { return x.index({rows}); }},
      {"index_select", [=](X x) { return x.index_select(0, rows); }},
      {"gather", [=](X x) { return x.gather(0, rows.view({1, 3})); }},
      {"embedding", [=](X x) { return at::embedding(x, rows); }},
      {"embedding_bag", [=](X x) { return F::embedding_bag(rows.view({1, 3}), x); }},
      {"one_hot", [=](X x) { return at::one_hot(rows, 4).to(at::kDouble).mm(x); }},
      {"batch_norm",
       [](X x) { return F::batch_norm(x, {}, {}, F::BatchNormFuncOptions().training(true)); }},
      {"instance_norm", [](X x) { return F::instance_norm(x.unsqueeze(0)); }},
      {"max_pool1d", [](X x) { return at::max_pool1d(x, 2); }},
      {"quantile", [](X x) { return x.quantile(0.3, 1); }},
      {"nanquantile", [](X x) { return x.nanquantile(0.3, 1); }},
      {"tensor_split", [](X x) { return x.tensor_split(torch::tensor({1, 3}))[1]; }},
      {"ctc_loss",
       [](X x) {
         return at::ctc_loss(x.unsqueeze(1).log_softmax(-1), torch::tensor({{1, 2}}),
                             torch::tensor({4}), torch::tensor({2}));
       }},
      {"stft", [=](X x) { return at::view_as_real(spectrum(x)); }},
      {"istft", [=](X x) { return at::istft(spectrum(x), 4, 1, {}, at::ones({4}, x.options())); }},
      {"lstm", recurrent(torch::nn::LSTM(6, 3))},
      {"gru", recurrent(torch::nn::GRU(6, 3))},
      {"rnn", recurrent(torch::nn::RNN(6, 3))},
      {"packed lstm", packed},
  };
}

/// What a program can see of an op: its values, the name of its node, and its errors.
struct Observed {
  Tensors values;
  std::string words;
};

Observed observe(const PlainOp& op) {
  Observed seen;
  const auto attempt = [&](const std::function<void()>& action) {
    const auto error = error_of(action);
    seen.words += error.substr(0, error.find('\n')) + ";";
  };
  const auto values = counting({4, 6}).to(at::kDouble).mul(1.7).sin();
  attempt([&] {
    const auto input = values.clone().requires_grad_();
    const auto output = op(input);
    seen.words += output.grad_fn()->name();
    const auto first = torch::autograd::grad({output.pow(3).sum()}, {input}, {}, true, true)[0];
    seen.values.insert(seen.values.end(), {output.detach(), first.detach()});
    first.square().sum().backward();
    seen.values.push_back(input.grad());
  });
  attempt([&] {
    const auto level = torch::autograd::forward_ad::enter_dual_level();
    const auto leave =
        c10::make_scope_exit([&] { torch::autograd::forward_ad::exit_dual_level(level); });
    const auto output = op(at::_make_dual(values, values.cos(), static_cast<int64_t>(level)));
    seen.values.push_back(output._fw_grad(level));
  });
  attempt([&] {
    const c10::InferenceMode inference;
    seen.values.push_back(op(values.clone()));
  });
  return seen;
}

}  // namespace

TEST_CASE_RANKS("plain tensors behave alike before and after the library patches LibTorch", 1) {
  const auto ops = patched_ops();
  std::map<std::string, Observed> before;
  for (const auto& [name, op] : ops) {
    before[name] = observe(op);
  }
  const auto max = c10::Dispatcher::singleton().findSchemaOrThrow("aten::max_pool1d", "");
  REQUIRE_FALSE(max.hasKernelForDispatchKey(c10::DispatchKey::AutogradCPU));

  Hooked<torch::nn::LinearImpl> layer(4, 4);
  parallelize_module(*layer, line_mesh(world), {{"", Recompute()}});
  layer(shard_batch(torch::ones({2, 4}), line_mesh(world))).sum().backward();
  REQUIRE(max.hasKernelForDispatchKey(c10::DispatchKey::AutogradCPU));

  for (const auto& [name, op] : ops) {
    CAPTURE(name);
    const auto after = observe(op);
    CHECK(after.words == before[name].words);
    REQUIRE(after.values.size() == before[name].values.size());
    REQUIRE(after.values.size() >= 3);
    for (size_t index = 0; index < after.values.size(); ++index) {
      assert_close(after.values[index], before[name].values[index], kExact);
    }
  }

  const auto target = torch::zeros({3});
  const auto source = torch::ones({3});
  target.set_data(source);
  CHECK(target.is_alias_of(source));

  torch::manual_seed(3);
  const auto draws = torch::rand({2}, at::kDouble);
  torch::manual_seed(3);
  torch::rand({1}, at::kDouble);
  const auto another = World::from_environment();
  assert_close(torch::rand({}, at::kDouble), draws[1], kExact);
}

}  // namespace tessera::testing
