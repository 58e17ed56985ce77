#include <tessera/dtensor/comm/job.h>
#include <tessera/dtensor/comm/launcher.h>
#include <tessera/dtensor/dispatch/registry.h>
#include <tessera/dtensor/support/error.h>

#include "train_flags.h"

namespace tessera::cli {
namespace {

using Strings = std::vector<std::string>;

/// More ranks than this on one host are taken for a typing mistake.
constexpr int kMostLocalRanks = 1024;

int launch_and_report(const Strings& command, const detail::LaunchOptions& options) {
  const auto failure = detail::launch(command, options);
  if (failure) {
    fmt::print(stderr, "error: {}\n", failure->cause);
  }
  return failure ? failure->status : 0;
}

void add_run_flags(CLI::App& run, detail::LaunchOptions& options) {
  run.add_option("-n,--nproc-per-node", options.ranks, "Ranks on this host")
      ->required()
      ->check(CLI::Range(1, kMostLocalRanks));
  run.add_option("--nnodes", options.nodes, "Hosts, each of which runs this command")
      ->check(CLI::Range(1, 1 << 16));
  run.add_option("--node-rank", options.node_rank, "This host's number, from 0")
      ->check(CLI::Range(0, 1 << 16));
  run.add_option("--master-addr", options.master_addr,
                 "The address of host 0, on which alone the store listens")
      ->capture_default_str();
  run.add_option("--master-port", options.master_port, "The store's port (default a free one)")
      ->check(CLI::Range(0, 65535));
  run.add_option("--max-restarts", options.max_restarts,
                 "Start all ranks again after a failure, up to this often (default 0)")
      ->check(CLI::Range(0, 1 << 20));
  run.add_option_function<double>(
         "--timeout",
         [&](double seconds) {
           TESSERA_CHECK(!std::isnan(seconds), "--timeout must be a number.");
           options.timeout = std::chrono::milliseconds(std::llround(1000 * seconds));
         },
         "Seconds to wait for the launchers of the other hosts (default 300)")
      ->check(CLI::Range(0.001, 1e9));
  run.prefix_command()->usage("tessera run -n N [OPTIONS] PROGRAM [ARGS...]");
}

int run_program(Strings command, const detail::LaunchOptions& options) {
  if (!command.empty() && command[0] == "--") {
    command.erase(command.begin());
  }
  TESSERA_CHECK(!command.empty(), "run: name a program, as in `tessera run -n 2 ./trainer`.");
  TESSERA_CHECK(!command[0].starts_with('-'), "run: unknown flag {}. See `tessera run --help`.",
                command[0]);
  return launch_and_report(command, options);
}

int run_training(TrainFlags& flags, Strings arguments) {
  flags.finish();
  const int64_t ranks = flags.train.dims.size();
  if (detail::Job::is_launched() || ranks == 1) {
    train(World::from_environment(flags.world), flags.train);
    return 0;
  }
  TESSERA_CHECK(ranks <= kMostLocalRanks, "the mesh has {} ranks, but one host starts {} at most.",
                ranks, kMostLocalRanks);
  check_options(flags.train);
  arguments[0] = std::filesystem::read_symlink("/proc/self/exe");
  return launch_and_report(arguments, {.ranks = static_cast<int>(ranks)});
}

int list_rules() {
  const auto ops = ops_with_rules();
  fmt::print("{}\n{} overloads have a sharding rule\n", fmt::join(ops, "\n"), ops.size());
  return 0;
}

int dispatch(int count, char** arguments) {
  CLI::App app("Tessera shards LibTorch models over many processes.", "tessera");
  app.set_version_flag("--version", TESSERA_VERSION);
  detail::LaunchOptions launch_options;
  auto* run =
      app.add_subcommand("run", "Start a program as several ranks, with torchrun's variables");
  add_run_flags(*run, launch_options);
  auto* train = app.add_subcommand(
      "train", "Train or fine-tune a language model, starting the ranks that its mesh needs");
  TrainFlags flags(*train);
  auto* rules = app.add_subcommand("rules", "List the ops that have a sharding rule");
  app.require_subcommand(0, 1);
  try {
    app.parse(count, arguments);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  if (run->parsed()) {
    return run_program(run->remaining(), launch_options);
  }
  if (train->parsed()) {
    return run_training(flags, {arguments, arguments + count});
  }
  if (rules->parsed()) {
    return list_rules();
  }
  fmt::print(stderr, "{}", app.help());
  return 2;
}

}  // namespace
}  // namespace tessera::cli

int main(int count, char** arguments) {
  int status = 0;
  const int failure = tessera::run_main([&] { status = tessera::cli::dispatch(count, arguments); });
  return failure != 0 ? failure : status;
}
