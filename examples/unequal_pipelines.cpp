// Trains a Llama on two pipelines of unequal shape, as one process would on the union batch:
//
//     tessera run -n 4 build/bin/unequal_pipelines README.md [MODEL] [STEPS] [OPTION...]
//
// The options are "gpipe" in place of 1F1B, "sgd" in place of Adam, and "trace=FILE".
// A MODEL that is a Hugging Face folder brings its weights.

#include <chrono>
#include <iostream>

#include <sys/resource.h>

#include <tessera/tessera.h>

using namespace tessera;

constexpr int64_t kBatch = 6;
constexpr int64_t kLength = 64;
constexpr int64_t kBatchesPerStep = 2;

struct Settings {
  std::string data;
  std::string model = "tiny";
  int64_t steps = 20;
  Scheduler schedule = one_f_one_b;
  bool uses_sgd = false;
  std::string trace;
};

void train_unequal(const Settings& settings) {
  const auto world = World::from_environment({.keeps_freed_memory = true});
  manual_seed(0);

  // Three ranks take two thirds of each batch, in two stages. The fourth takes the rest alone.
  const auto config = models::read_config(settings.model);
  const auto last_third = models::block_name(config, models::block_count(config) * 2 / 3);
  const PipelineLayouts layouts{
      PipelineLayout::split_at({last_third})
          .on_meshes({{.tp = 2}, {.tp = 1}})
          .with_batch_share(2)
          .with_micro_batches(4),
      PipelineLayout::unsplit().with_batch_share(1),
  };
  auto [model, pipeline] = models::load(settings.model, world, layouts, {}, {settings.schedule});

  std::unique_ptr<optim::Optimizer> optimizer;
  if (settings.uses_sgd) {
    optimizer = std::make_unique<optim::SGD>(pipeline.stage(), optim::SgdOptions{.lr = 0.1});
  } else {
    optimizer = std::make_unique<optim::Adam>(pipeline.stage());
  }
  const TokenData data(settings.data, {.sequence_length = kLength,
                                       .vocab_size = model->vocab_size(),
                                       .shuffle_seed = 0,
                                       .model = settings.model});

  // Every token of the step weighs the same, whichever pipeline it goes through.
  constexpr double kTokens = kBatchesPerStep * kBatch * kLength;
  const auto mean_loss = [](const at::Tensor& logits, const at::Tensor& targets) {
    return cross_entropy(logits, targets, {.reduction = at::Reduction::Sum}) / kTokens;
  };

  Trace trace;
  for (int64_t step = 0; step < settings.steps; ++step) {
    trace.record(!settings.trace.empty() && step + 1 == settings.steps);
    const auto start = std::chrono::steady_clock::now();
    optimizer->zero_grad();
    double loss = 0;
    for (int64_t part = 0; part < kBatchesPerStep; ++part) {
      const auto batch = data.batch((step * kBatchesPerStep + part) * kBatch, kBatch);
      loss += pipeline.forward_backward(batch.inputs, batch.targets, mean_loss).item<double>();
    }
    clip_grad_norm(pipeline, /*max_norm=*/1);
    optimizer->step();
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    if (world.rank() == 0) {
      std::cout << "step " << step + 1 << " loss " << loss << ", " << kTokens / spent.count()
                << " tokens/s\n"
                << std::flush;
    }
  }
  if (!settings.trace.empty()) {
    trace.write(world, settings.trace);
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::cout << "rank " << world.rank() << " peaked at " << usage.ru_maxrss / 1024 << " MB\n";
}

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count >= 2,
                "usage: unequal_pipelines DATA [MODEL] [STEPS] [gpipe] [sgd] [trace=FILE]");
    Settings settings{.data = arguments[1]};
    settings.model = count > 2 ? arguments[2] : settings.model;
    settings.steps = count > 3 ? std::stoll(arguments[3]) : settings.steps;
    for (int index = 4; index < count; ++index) {
      if (const std::string option = arguments[index]; option == "gpipe") {
        settings.schedule = gpipe;
      } else if (option == "sgd") {
        settings.uses_sgd = true;
      } else {
        TORCH_CHECK(option.starts_with("trace="), "unknown option ", option);
        settings.trace = option.substr(option.find('=') + 1);
      }
    }
    train_unequal(settings);
  });
}
