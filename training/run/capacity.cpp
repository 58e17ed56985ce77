#include <fstream>

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <tessera/runtime/job/job.h>
#include <tessera/runtime/job/lifeline.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>
#include <tessera/training/options/costs.h>
#include <tessera/training/run/capacity.h>
#include <tessera/training/run/flags.h>

namespace tessera::detail {
namespace {

const char* const kMemoryAdvice =
    "Spread it over more devices or hosts with --dp-shard, --tp or --pp, or shrink a step with "
    "--batch, --seq, --micro-batches or --recompute block. `tessera explain` shows what a rank "
    "needs.";

double count_weights(const models::ModelConfig& config) {
  const Costs costs(config, /*length=*/1);
  const bool is_tied = config.outline().has_tied_head;
  return static_cast<double>(costs.depth) * costs.block_weights +
         (is_tied ? 1 : 2) * costs.table_weights;
}

/// The least that the average rank holds of a step: weights, gradients, the optimizer's state, and
/// one micro-batch's input to each block.
double least_step_bytes(const TrainOptions& options, const models::ModelConfig& config,
                        int64_t ranks) {
  const int moments = count_moments(options.optimizer);
  const auto replicas = static_cast<double>(options.dims.dp_replicate) *
                        std::max<double>(1, static_cast<double>(options.stages.tp.size()));
  // How many weights are frozen is not known before the model is built, so all may be.
  const bool has_frozen = has_adapters(options) || !options.tuning.frozen.empty();
  const int bytes = has_frozen ? (options.dtype == at::kBFloat16 ? 2 : 4)
                               : 4 * (options.steps > 0 ? 2 + moments : 1);
  // Experts may be spread over replicas.
  const auto& outline = config.outline();
  const double routed = outline.routed_weights * static_cast<double>(outline.blocks);
  const double state =
      bytes * ((count_weights(config) - routed) * replicas +
               routed * std::max(replicas / static_cast<double>(options.dims.ep), 1.0));
  const auto& listed = options.stages.micro_batches;
  const int64_t parts = listed.empty() ? options.micro_batches : std::ranges::max(listed);
  const double inputs = static_cast<double>(options.batch) /
                        static_cast<double>(std::max<int64_t>(parts, 1)) *
                        static_cast<double>(options.sequence_length) *
                        static_cast<double>(outline.width * outline.blocks) *
                        static_cast<double>(c10::elementSize(options.dtype));
  return (state + (options.steps > 0 ? inputs : 0)) / static_cast<double>(ranks);
}

double process_limit() {
  double least = INFINITY;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    least = std::min(least, static_cast<double>(limit.rlim_cur));
  }
  return least;
}

/// The least limit of this process's control group and of those above it, in either version.
double control_group_limit() {
  double least = INFINITY;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const auto fields = split(line, ':');
    if (fields.size() != 3 || !(fields[1].empty() || fields[1] == "memory")) {
      continue;
    }
    const char* const file = fields[1].empty() ? "memory.max" : "memory.limit_in_bytes";
    auto folder = std::filesystem::path("/sys/fs/cgroup") / fields[1];
    for (const auto& part : std::filesystem::path(fields[2])) {
      folder /= part.relative_path();
      if (double bytes = 0; std::ifstream(folder / file) >> bytes) {
        least = std::min(least, bytes);
      }
    }
  }
  return least;
}

std::string describe_size(const models::ModelConfig& config) {
  const double count = count_weights(config);
  return count < 1e9 ? fmt::format("a model of {:.3g} million parameters", count / 1e6)
                     : fmt::format("a model of {:.3g} billion parameters", count / 1e9);
}

}  // namespace

void check_fits_in_memory(const World& world, const TrainOptions& options,
                          const models::ModelConfig& config) {
  const int64_t local_ranks = Job::get().local_size;
  const auto& stages = options.stages;
  // The estimate is an average over ranks. It is skipped for unequal stages on several hosts, whose
  // purpose is to give a small host less than the average.
  const bool is_even = local_ranks == world.size() || (stages.tp.empty() && stages.blocks.empty());
  const double step =
      world.device().is_cpu() && is_even ? least_step_bytes(options, config, world.size()) : 0;
  // Every rank reads the whole batch, on the host.
  const double batch = 3 * sizeof(int64_t) * static_cast<double>(options.batch) *
                       static_cast<double>(options.sequence_length);
  const double needed = step + (options.steps > 0 ? batch : 0);
  // Other launchers may give each rank a control group of its own.
  const int64_t ranks_in_group = Lifeline::inherited() >= 0 ? local_ranks : 1;
  struct sysinfo host{};
  sysinfo(&host);
  const auto swap = static_cast<double>(host.totalswap) * host.mem_unit;
  for (const auto& [ranks, limit, holder] :
       {std::tuple(int64_t{1}, process_limit(), "a process may use"),
        std::tuple(ranks_in_group, control_group_limit() + swap, "its container or job may use"),
        std::tuple(local_ranks, static_cast<double>(host.totalram) * host.mem_unit + swap,
                   "this host has")}) {
    const double total = needed * static_cast<double>(ranks);
    TESSERA_CHECK(total <= limit,
                  "{} needs at least {:.1f} GB of memory here, but {} {:.1f} GB. {}",
                  describe_size(config), total / 1e9, holder, limit / 1e9, kMemoryAdvice);
  }
}

void explain_if_out_of_memory(const std::exception& error, const TrainOptions& options,
                              const models::ModelConfig& config) {
  // LibTorch's CPU allocator throws a plain c10::Error.
  const bool ran_out = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                       dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
                       message_of(error).find("can't allocate memory") != std::string::npos;
  TESSERA_CHECK(!ran_out, "{} ran out of memory on {} sequences of {} tokens. {}",
                describe_size(config), options.batch, options.sequence_length, kMemoryAdvice);
}

}  // namespace tessera::detail
