#pragma once

#include <tessera/training/optimizers.h>

namespace tessera::optim {

struct MuonOptions {
  double lr = 1e-3;
  double momentum = 0.95;
  bool nesterov = true;
  double weight_decay = 0.1;
  /// Parameters with one of these as a part of their dotted name use AdamW, as do those with fewer
  /// than two dims. They share `lr` and `weight_decay`.
  std::vector<std::string> adamw_names{"embed_tokens", "tok_embeddings", "lm_head", "output", "wte",
                                       "wpe"};
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
};

/// Momentum, orthogonalised by five Newton-Schulz steps in bf16. Each sharded matrix is assembled
/// on one owner among the ranks that shard it, and replicas repeat the work. Given equal gradients
/// and equal thread counts, parameters are equal bit for bit on every mesh. In a parameter of three
/// dims of a module named "experts", each expert is a matrix of its own.
class Muon final : public Optimizer {
 public:
  explicit Muon(const torch::nn::Module& module, MuonOptions options = {});

 private:
  std::vector<std::string> state_kinds(const Slot& slot) const override;
  void update(const std::vector<Slot*>& slots) override;

  bool is_matrix(const Slot& slot) const;
  void update_by_adamw(Slot& slot) const;
  at::Tensor direction(Slot& slot) const;
  void apply(const Slot& slot, const at::Tensor& orthogonal) const;

  MuonOptions options_;
};

}  // namespace tessera::optim
