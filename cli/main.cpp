#include <fcntl.h>
#include <unistd.h>

#include <tessera/dtensor/registry.h>
#include <tessera/runtime/job/job.h>
#include <tessera/runtime/job/terminal.h>
#include <tessera/runtime/launch/launcher.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/explain.h>
#include <tessera/training/explain/proposal.h>
#include <tessera/training/run/model_source.h>
#include <tessera/training/run/run_inputs.h>
#include <tessera/training/run/stages.h>

#include "flag_section.h"
#include "text_commands.h"
#include "train_flags.h"

namespace tessera::cli {
namespace {

using Strings = std::vector<std::string>;

/// More ranks than this on one host are taken for a typing mistake.
constexpr int kMostLocalRanks = 1024;

int launch_and_report(const Strings& command, const detail::LaunchOptions& options) {
  const auto failure = detail::launch(command, options);
  if (failure) {
    detail::tell_user("error: " + failure->cause);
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
  run.prefix_command()->footer(
      "The program and its arguments come last: tessera run -n 2 ./trainer --steps 5");
}

int run_program(Strings command, const detail::LaunchOptions& options) {
  std::ranges::transform(command, command.begin(), unshielded);
  if (!command.empty() && command[0] == "--") {
    command.erase(command.begin());
  }
  TESSERA_CHECK(!command.empty(), "run: name a program, as in `tessera run -n 2 ./trainer`.");
  TESSERA_CHECK(!command[0].starts_with('-'), "run: unknown flag {}. See `tessera run --help`.",
                command[0]);
  return launch_and_report(command, options);
}

/// Runs `job` as one rank, or starts the ranks that the mesh needs. Ranks take long to start, so
/// `check` runs before that.
int run_on_mesh(const TrainFlags& flags, Strings arguments, const std::function<void()>& check,
                const std::function<void(const World&)>& job) {
  const int64_t ranks = detail::count_ranks(flags.train);
  if (detail::Job::is_launched() || ranks == 1) {
    job(World::from_environment(flags.world));
    return 0;
  }
  TESSERA_CHECK(ranks <= kMostLocalRanks, "the mesh has {} ranks, but one host starts {} at most.",
                ranks, kMostLocalRanks);
  check();
  arguments[0] = std::filesystem::read_symlink("/proc/self/exe");
  return launch_and_report(arguments, {.ranks = static_cast<int>(ranks)});
}

int run_training(TrainFlags& flags, const Strings& arguments) {
  flags.finish();
  const auto check = [&] {
    const auto options = detail::completed(flags.train);
    detail::check_options(options);
    std::ignore = detail::RunInputs(options);
  };
  return run_on_mesh(flags, arguments, check,
                     [&](const World& world) { train(world, flags.train); });
}

int run_evaluation(TrainFlags& flags, const Strings& arguments, bool as_json) {
  flags.finish();
  const auto check = [&] {
    const auto options = detail::completed(flags.train);
    detail::check_options(options);
    detail::open_whole(options.data, options);
  };
  return run_on_mesh(flags, arguments, check, [&](const World& world) {
    const auto [loss, tokens] = evaluate(world, flags.train);
    TESSERA_CHECK(std::isfinite(loss), "the loss is not finite.");
    if (world.rank() == 0 && as_json) {
      fmt::print("{}\n",
                 nlohmann::json{{"loss", loss}, {"tokens", tokens}, {"perplexity", std::exp(loss)}}
                     .dump());
    } else if (world.rank() == 0) {
      fmt::print("loss {:.4f}, perplexity {:.4g}, over {} tokens\n", loss, std::exp(loss), tokens);
    }
  });
}

void add_generation_flags(CLI::App& command, GenerateRequest& request) {
  std::map<std::string, FlagKind> kinds;
  const Section text{command, kinds, "Generation"};
  auto& options = request.options;
  text.add(command.add_option("--prompt", request.prompts, "Repeat it for a batch"), "TEXT",
           FlagKind::Texts)
      ->required()
      ->allow_extra_args(false);
  text.toggle("--chat", request.is_chat,
              "Take the prompt as a user's message, in the chat template");
  text.add(command.add_option("--system", request.system, "The system message"), "TEXT",
           FlagKind::Text)
      ->needs("--chat");
  text.count("--max-tokens", options.max_tokens, 0, "New tokens, at most", 1 << 24);
  text.number("--temperature", options.temperature, "0 is greedy");
  text.count("--top-k", options.top_k, 0, "Sample among this many tokens; 0 is all");
  text.number("--top-p", options.top_p, "Sample among the likeliest tokens that have this chance");
  text.toggle("--json", request.as_json, "Print a line of JSON for each prompt");
}

int run_generation(TrainFlags& flags, const Strings& arguments, const GenerateRequest& request) {
  flags.finish();
  // Decoding runs one token at a time, which sequence parallelism cannot shard. The KV cache holds
  // the whole batch, so there are no micro-batches either.
  flags.train.plan.sequence_parallel = false;
  flags.train.micro_batches = 1;
  flags.train.stages.micro_batches.clear();
  return run_on_mesh(
      flags, arguments, [] {},
      [&](const World& world) { generate_text(world, flags.train, request); });
}

int explain_training(TrainFlags& flags, int64_t rank, bool as_json) {
  flags.finish();
  auto& options = flags.train;
  if (options.fits_longest_example) {
    options.sequence_length = detail::within_positions(options.sequence_length, options.model);
  }
  const auto explanation = explain(options, rank);
  fmt::print("{}", as_json ? explanation.json() : explanation.table());
  for (const auto& layout : detail::lay_out(options, models::read_config(options.model))) {
    if (!as_json && !layout.split_points.empty()) {
      const auto schedule = detail::scheduler_of(options.stages)(
          std::ssize(layout.meshes), std::ssize(layout.split_points) + 1,
          std::min(layout.micro_batches, layout.batch_share));
      fmt::print("\nSchedule\n{}", schedule.timeline());
    }
  }
  return 0;
}

/// The flags of `tessera propose` that describe the devices.
struct DeviceFlags {
  explicit DeviceFlags(CLI::App& command) {
    command
        .add_option(
            "--devices", devices,
            R"(A number of like devices, or a JSON file: {"devices": [{"speed": GFLOP/s, "memory_gb": GB}, ...]})")
        ->required();
    const auto positive = CLI::Range(1e-9, 1e12);
    command.add_option("--memory-gb", memory_gb, "Of each like device")->check(positive);
    command.add_option("--speed", speed, "Their sustained GFLOP/s (default 100)")->check(positive);
    command.add_option("--link-gb-per-s", link_gb_per_s, "Between any two devices (default 10)")
        ->check(positive);
  }

  detail::Cluster cluster() const {
    constexpr int64_t kMostLikeDevices = 1 << 14;
    detail::Cluster result;
    if (int64_t count = 0; CLI::detail::lexical_cast(devices, count)) {
      TESSERA_CHECK(count > 0 && count <= kMostLikeDevices,
                    "--devices must be between 1 and {}, or a file.", kMostLikeDevices);
      TESSERA_CHECK(memory_gb, "--devices {} needs --memory-gb, the memory of each.", count);
      result.devices.assign(count, {speed.value_or(100), memory_gb.value()});
    } else {
      TESSERA_CHECK(
          !memory_gb && !speed,
          "{} gives each device's speed and memory, so leave out --speed and --memory-gb.",
          devices);
      result = detail::read_cluster(devices);
    }
    result.link_gb_per_s = link_gb_per_s.value_or(result.link_gb_per_s);
    return result;
  }

  std::string devices;
  std::optional<double> memory_gb;
  std::optional<double> speed;
  std::optional<double> link_gb_per_s;
};

int propose_layouts(TrainFlags& flags, const DeviceFlags& devices) {
  flags.finish();
  const auto [best, even] = detail::propose(flags.train, devices.cluster());
  const auto print = [](const std::string& title, const detail::Proposal& proposal) {
    fmt::print("{}, {}:\n  {}\n", title,
               std::isfinite(proposal.seconds) ? fmt::format("{:.4g} s a step", proposal.seconds)
                                               : "too large for memory",
               proposal.flags());
  };
  for (const auto& proposal : best) {
    print(fmt::format("{}, {:.3g} GB at the peak",
                      &proposal == best.data() ? "Proposal" : "Alternative",
                      static_cast<double>(proposal.peak_bytes) / 1e9),
          proposal);
  }
  if (even) {
    print("Even split", *even);
  }
  return 0;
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
  bool as_json = false;
  auto* eval = app.add_subcommand("eval", "Give a model's loss over all of the data");
  TrainFlags evaluated(*eval, Command::Eval);
  eval->add_flag("--json", as_json, "Print JSON");

  auto* generate = app.add_subcommand("generate", "Continue a prompt, or answer it as a chat");
  GenerateRequest generation;
  add_generation_flags(*generate, generation);
  TrainFlags generating(*generate, Command::Generate);

  auto* tokenize = app.add_subcommand("tokenize", "Tokenize data as `train` would, ahead of time");
  TrainFlags tokenized(*tokenize, Command::Tokenize);
  std::string output;
  tokenize->add_option("--output", output, "A new folder for the tokens, which --data then takes");

  auto* explain = app.add_subcommand(
      "explain",
      "Show the layouts, collectives and memory of `train` with the same flags, from shapes alone");
  TrainFlags explained(*explain);
  int64_t rank = 0;
  explain->add_option("--rank", rank, "The rank to play")->capture_default_str();
  explain->add_flag("--json", as_json, "Print JSON in place of a table");

  auto* propose = app.add_subcommand(
      "propose", "Search the layouts of some devices, and print the fastest that fit");
  DeviceFlags devices(*propose);
  TrainFlags proposed(*propose, Command::Propose);

  auto* rules = app.add_subcommand("rules", "List the ops that have a sharding rule");
  app.require_subcommand(0, 1);
  try {
    parse_verbatim(app, count, arguments);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  if (run->parsed()) {
    return run_program(run->remaining(), launch_options);
  }
  if (train->parsed()) {
    return run_training(flags, {arguments, arguments + count});
  }
  if (eval->parsed()) {
    return run_evaluation(evaluated, {arguments, arguments + count}, as_json);
  }
  if (generate->parsed()) {
    generation.fits_model = generate->count("--max-tokens") == 0;
    return run_generation(generating, {arguments, arguments + count}, generation);
  }
  if (tokenize->parsed()) {
    tokenized.finish();
    tokenize_data(tokenized.train, output.empty() ? "" : to_path(output, "--output"));
    return 0;
  }
  if (explain->parsed()) {
    return explain_training(explained, rank, as_json);
  }
  if (propose->parsed()) {
    return propose_layouts(proposed, devices);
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
  // Puts /dev/null in place of a closed stdout or stderr. Otherwise a file opened later would take
  // that descriptor, and get the program's messages.
  while (fcntl(STDERR_FILENO, F_GETFD) < 0 || fcntl(STDOUT_FILENO, F_GETFD) < 0) {
    if (open("/dev/null", O_RDWR) < 0) {
      return 1;
    }
  }
  int status = 0;
  const int failure = tessera::run_main([&] { status = tessera::cli::dispatch(count, arguments); });
  return failure != 0 ? failure : status;
}
