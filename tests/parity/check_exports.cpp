// Runs exports for exported_test.py to compare: check_exports TP FOLDER NAME...
// For NAME.pt2 it reads the batch in NAME.safetensors, writes the loss and the gradients to
// NAME.ours.safetensors, and prints a line of JSON on what the step cost. The ranks that TP leaves
// over shard the weights and the batch.

#include <iostream>

#include <nlohmann/json.hpp>

#include <tessera/runtime/io/safetensors.h>
#include <tessera/tessera.h>

using namespace tessera;

namespace {

/// Those of tensor parallelism, without the loss's own.
std::vector<std::string> collectives_in(const CollectiveRecorder& recorder) {
  std::vector<std::string> kinds;
  for (const auto& record : recorder.collectives()) {
    if (record.axis == "tp" && record.op != "cross_entropy") {
      kinds.push_back(to_string(record.kind));
    }
  }
  return kinds;
}

void write_results(const std::string& file, const StateDict& results) {
  std::vector<tessera::detail::SafetensorsWriter::Entry> entries;
  for (const auto& [name, tensor] : results) {
    entries.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
  }
  tessera::detail::SafetensorsWriter writer(file, entries);
  for (const auto& [name, tensor] : results) {
    writer.write(tensor);
  }
}

void check(const std::string& path, const DeviceMesh& mesh) {
  const ParallelMesh roles(mesh);
  const bool is_alone = mesh.size() == 1;
  auto model = is_alone ? load_exported(path + ".pt2") : load_exported(path + ".pt2", mesh);
  const auto plan = infer_plan(*model, model->example_inputs(), roles.tensor());
  if (!is_alone) {
    parallelize_module(*model, roles.tensor(), plan);
  }
  if (roles.shards_weights()) {
    for (const auto& block : model->blocks()) {
      fully_shard(*block, roles.weights());
    }
    fully_shard(*model, roles.weights());
  }
  const tessera::detail::SafetensorsFile batch(path + ".safetensors");
  const auto read = [&](const std::string& name) {
    const auto& stored = batch.tensors.at(name);
    const auto whole = stored.read(tessera::detail::whole_region(stored.sizes));
    return roles.shards_weights() ? shard_batch(whole, roles.batch()) : whole;
  };
  Tensors inputs;
  for (const auto& name : model->input_names()) {
    inputs.push_back(read("input." + name));
  }

  const CollectiveRecorder all;
  CollectiveRecorder recorder;
  const auto loss = cross_entropy(model->forward(inputs), read("targets"));
  nlohmann::json report{{"plan", plan.source}, {"forward", collectives_in(recorder)}};
  recorder.clear();
  loss.backward();
  report["backward"] = collectives_in(recorder);
  report["fallbacks"] = all.fallbacks();
  report["table"] = all.to_string();

  StateDict results{{"loss", full_tensor(loss.detach())}};
  int64_t held = 0;
  int64_t whole = 0;
  for (const auto& parameter : model->named_parameters()) {
    held += is_alone ? parameter->numel() : DistributedTensor(*parameter).to_local().numel();
    whole += parameter->numel();
    if (parameter->grad().defined()) {
      results["grad." + parameter.key()] = full_tensor(parameter->grad());
    }
  }
  report["share"] = static_cast<double>(held) / static_cast<double>(whole);
  if (mesh.world().rank() == 0) {
    write_results(path + ".ours.safetensors", results);
    std::cout << report.dump() << '\n' << std::flush;
  }
}

}  // namespace

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count > 3, "usage: check_exports TP FOLDER NAME...");
    const auto world = World::from_environment({.device = at::kCPU});
    const int64_t tp = std::stoll(arguments[1]);
    const auto mesh = ParallelDims{.dp_shard = world.size() / tp, .tp = tp}.build_mesh(world);
    for (int index = 3; index < count; ++index) {
      check(std::filesystem::path(arguments[2]) / arguments[index], mesh);
    }
  });
}
