#include <numeric>

#include <tessera/training/explain/search.h>
#include <tessera/training/run/flags.h>

namespace tessera::detail {
namespace {

/// What it costs to start a collective.
constexpr double kLatencySeconds = 2e-5;
/// A product takes as long to read its weights as to multiply them with this many tokens.
constexpr double kTokensToReadWeights = 16;
/// Context parallelism leaves each rank at least this many tokens of a sequence.
constexpr int64_t kShortestShare = 128;
/// The estimate of memory is rough, so layouts somewhat above the limit go on to `explain` too.
constexpr double kFullestTried = 1.3;

std::vector<int64_t> divisors_of(int64_t number, int64_t most) {
  std::vector<int64_t> divisors;
  for (int64_t divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) {
      divisors.push_back(divisor);
    }
  }
  return divisors;
}

double parts_rounded_up(int64_t total, int64_t parts) {
  return std::ceil(static_cast<double>(total) / static_cast<double>(parts));
}

/// The time and the memory of one rank of the busiest stage.
class MeshEstimate {
 public:
  MeshEstimate(const Proposal& layout, const Demands& costs)
      : layout_(layout),
        costs_(costs),
        tp_(static_cast<double>(layout.dims.tp)),
        cp_(static_cast<double>(layout.dims.cp)),
        shards_(static_cast<double>(layout.dims.dp_shard) * cp_),
        blocks_(parts_rounded_up(costs.depth, layout.stages.pp)),
        rows_(parts_rounded_up(
            costs.batch, layout.micro_batches * layout.dims.dp_replicate * layout.dims.dp_shard)) {
    const auto& dims = layout.dims;
    const double tables = (layout.stages.pp > 1 ? 1 : 2) * costs.table_weights;
    const double dense = (costs.block_weights - costs.routed_weights) / tp_;
    const double routed = costs.routed_weights / static_cast<double>(std::lcm(dims.ep, dims.tp));
    const double stored_routed =
        costs.routed_weights /
        static_cast<double>(std::lcm(dims.ep, dims.tp * dims.cp * dims.dp_shard));
    used_ = blocks_ * (dense + routed) + tables / tp_;
    stored_ = (blocks_ * dense + tables / tp_) / shards_ + blocks_ * stored_routed;
    largest_unit_ = std::max({dense, routed, costs.table_weights / tp_});
  }

  double bytes() const {
    const auto waiting = std::min(layout_.micro_batches, layout_.stages.pp) * std::llround(blocks_);
    const double activations =
        rows_ * costs_.activation_bytes(waiting, layout_.recomputes) / (tp_ * cp_);
    // FSDP holds two gathered units and their gradients. Without it, narrow copies of all weights
    // are kept.
    const double copies =
        shards_ > 1 ? 2 * largest_unit_ * (costs_.number_bytes + costs_.gradient_bytes)
        : costs_.number_bytes < 4 && !layout_.recomputes ? costs_.number_bytes * used_
                                                         : 0;
    return costs_.state_bytes * stored_ + activations + copies;
  }

  /// One micro-batch passes all stages, and the rest follow at the pace of the slowest.
  double seconds(const Cluster& cluster, double flops_per_second) const {
    const double pass = flops_of_pass() / flops_per_second +
                        cluster.seconds_to_send(bytes_of_pass()) +
                        kLatencySeconds * blocks_ * collectives_of_block();
    const double summed = 2 * costs_.gradient_bytes * stored_ * others(layout_.dims.dp_replicate);
    return pass * static_cast<double>(layout_.micro_batches + layout_.stages.pp - 1) +
           stored_ * costs_.update_flops / flops_per_second + cluster.seconds_to_send(summed);
  }

 private:
  /// The share of a group's data that is on other ranks.
  static double others(int64_t ranks) { return 1 - 1 / static_cast<double>(ranks); }

  double flops_of_pass() const {
    const double block = costs_.flops_of_block(layout_.recomputes);
    const double last_blocks =
        std::floor(static_cast<double>(costs_.depth) / static_cast<double>(layout_.stages.pp));
    const double of_row = std::max(blocks_ * block, last_blocks * block + costs_.head_flops);
    const double share =
        parts_rounded_up(costs_.heads, layout_.dims.tp) / static_cast<double>(costs_.heads);
    return rows_ * of_row * share / cp_ + 6 * kTokensToReadWeights * used_;
  }

  double bytes_of_pass() const {
    const auto& dims = layout_.dims;
    const double hidden = rows_ * costs_.boundary * costs_.number_bytes;
    const auto choices = static_cast<double>(costs_.routing.num_experts_per_tok);
    // In hidden states: eight moves for TP, three of the keys and values, and four of routed
    // tokens.
    const double moves = 8 * others(dims.tp) / cp_ + 3 * others(dims.cp) / tp_ +
                         4 * choices * others(dims.ep) / (tp_ * cp_);
    return hidden * (blocks_ * moves * (layout_.recomputes ? 1.5 : 1) +
                     (layout_.stages.pp > 1 ? 2 / (tp_ * cp_) : 0)) +
           (used_ - stored_) * (2 * costs_.number_bytes + costs_.gradient_bytes);
  }

  double collectives_of_block() const {
    return (tp_ > 1 ? 8 : 0) + (cp_ > 1 ? 6 : 0) + (shards_ > 1 ? 3 : 0) +
           (layout_.dims.ep > 1 ? 5 : 0);
  }

  const Proposal& layout_;
  const Demands& costs_;
  double tp_;
  double cp_;
  double shards_;
  double blocks_;
  /// This rank's rows of a micro-batch.
  double rows_;
  /// The weights that this rank multiplies with, those that it stores, and FSDP's largest unit.
  double used_;
  double stored_;
  double largest_unit_;
};

std::vector<ParallelDims> meshes_of(int64_t ranks, const Demands& costs) {
  std::vector<ParallelDims> meshes;
  for (const int64_t tp : divisors_of(ranks, std::min(costs.heads, kMostTensorRanks))) {
    for (const int64_t cp :
         divisors_of(ranks / tp, std::max<int64_t>(costs.length / kShortestShare, 1))) {
      const int64_t data = ranks / tp / cp;
      for (const int64_t shards : divisors_of(data, data)) {
        for (const int64_t ep : divisors_of(ranks, costs.routing.num_local_experts)) {
          meshes.push_back({data / shards, shards, tp, cp, ep});
        }
      }
    }
  }
  return meshes;
}

}  // namespace

Demands::Demands(const TrainOptions& job, const models::ModelConfig& config)
    : Costs(config, job.sequence_length),
      batch(job.batch),
      length(job.sequence_length),
      routing(config.outline().routing),
      number_bytes(static_cast<double>(c10::elementSize(job.dtype))) {
  // Adapters are too small to count.
  const bool trains = !has_adapters(job);
  const int moments = count_moments(job.optimizer);
  gradient_bytes = trains ? 4 : 0;
  state_bytes = trains ? 4 * (2 + moments) : number_bytes;
  // Clipping and the update are bound by memory.
  update_flops = trains ? 75 * (2 + moments) : 0;
}

double Demands::activation_bytes(int64_t passes, bool recomputes) const {
  const auto count = static_cast<double>(passes);
  return number_bytes *
         (recomputes ? count * boundary + block_activations : count * block_activations);
}

std::vector<Proposal> search_meshes(const Demands& costs, const Cluster& cluster) {
  const auto least = [&](double Cluster::Device::* what) {
    return kGiga * (std::ranges::min(cluster.devices, {}, what).*what);
  };
  const double speed = least(&Cluster::Device::speed);
  const double memory = least(&Cluster::Device::memory_gb);
  const int64_t ranks = std::ssize(cluster.devices);
  std::vector<Proposal> found;
  for (const int64_t stages : divisors_of(ranks, costs.depth)) {
    for (const auto& dims : meshes_of(ranks / stages, costs)) {
      // Halve the rows of a micro-batch, down to one for each rank.
      const int64_t most = std::max<int64_t>(costs.batch / (dims.dp_replicate * dims.dp_shard), 1);
      for (int64_t parts = 1; parts < 2 * most; parts *= 2) {
        for (const bool recomputes : {false, true}) {
          Proposal layout{dims, {.pp = stages}, std::min(parts, most), recomputes};
          const MeshEstimate estimate(layout, costs);
          layout.fullness = estimate.bytes() / memory;
          if (layout.fullness <= kFullestTried) {
            layout.seconds = estimate.seconds(cluster, speed);
            found.push_back(std::move(layout));
          }
        }
      }
    }
  }
  return found;
}

}  // namespace tessera::detail
