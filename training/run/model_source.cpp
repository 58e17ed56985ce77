#include <cstring>

#include <sys/mman.h>

#include <tessera/runtime/support/error.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/run/model_source.h>
#include <tessera/training/train_options.h>

namespace tessera::detail {
namespace {

/// A file in memory with the default preset's config. It is empty until one is needed.
Path& preset_stand_in() {
  static Path path;
  return path;
}

bool is_stand_in(const Path& source) {
  return !source.empty() && source == preset_stand_in();
}

}  // namespace

Path default_model() {
  auto preset = TrainOptions().model;
  if (is_preset(preset)) {
    return preset;
  }
  // `read_config` looks in the working directory first, so it is asked from one with no models.
  const auto working = std::filesystem::current_path();
  std::filesystem::current_path("/proc");
  const auto config = models::read_config(preset);
  std::filesystem::current_path(working);
  const int file = memfd_create("preset", MFD_CLOEXEC);
  TESSERA_CHECK(file >= 0, "cannot make a file in memory: {}.", std::strerror(errno));
  preset_stand_in() = fmt::format("/proc/self/fd/{}", file);
  write_synced(preset_stand_in(), models::config_json(config));
  return preset_stand_in();
}

bool is_built_in(const Path& source) {
  return is_stand_in(source) || is_preset(source);
}

std::string name_model(const Path& source) {
  return is_stand_in(source) ? TrainOptions().model.string() : source.string();
}

std::string describe_weights(const Path& source) {
  return (has_weights(source)   ? "the weights of the folder "
          : is_built_in(source) ? "new weights for the preset "
                                : "new weights for the config ") +
         name_model(source);
}

void check_model_source(const Path& source) {
  const bool is_weights = is_regular_file(source) && (source.extension() == ".safetensors" ||
                                                      source.stem().extension() == ".index" ||
                                                      source.filename() == "pytorch_model.bin");
  TESSERA_CHECK(!is_weights, "--model {} is one file of a model. Name its folder: --model {}",
                source.string(), source.has_parent_path() ? source.parent_path().string() : ".");
  TESSERA_CHECK(!has_weights(source) || exists(source / "config.json") ||
                    !(newest_step(source) || exists(source / "checkpoint.json")),
                "--model {} holds a checkpoint, and not a model. Export it first: repeat the "
                "command that saved it with --export DIR, and then give --model DIR. To go on with "
                "that run, use --checkpoint.",
                source.string());
}

}  // namespace tessera::detail
