#include <tessera/models/exported/language_model.h>
#include <tessera/models/hugging_face/peft.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/run/model_source.h>
#include <tessera/training/train_options.h>

namespace tessera::detail {

Path default_model() {
  const auto preset = TrainOptions().model;
  return is_preset(preset) ? preset : Path("preset:" + preset.string());
}

std::string describe_weights(const Path& source) {
  const auto name = source.string();
  if (is_preset(source)) {
    return "new weights for the preset " + name.substr(name.find(':') + 1);
  }
  if (is_exported(source)) {
    return "the weights of the export " + name;
  }
  return (has_weights(source) ? "the weights of the folder " : "new weights for the config ") +
         name;
}

void check_model_source(const Path& source) {
  const bool is_weights = is_regular_file(source) && (source.extension() == ".safetensors" ||
                                                      source.stem().extension() == ".index" ||
                                                      source.filename() == "pytorch_model.bin");
  TESSERA_CHECK(!is_weights, "--model {} is one file of a model. Name its folder: --model {}",
                source.string(), source.has_parent_path() ? source.parent_path().string() : ".");
  TESSERA_CHECK(
      !is_regular_file(source) || (source.extension() != ".pt" && source.extension() != ".pth"),
      "--model {}: if torch.export.save wrote this file, end its name in .pt2. The files of "
      "torch.save and of TorchScript cannot be trained.",
      source.string());
  TESSERA_CHECK(!has_weights(source) || exists(source / "config.json") ||
                    !exists(source / kAdapterConfigFile),
                "--model {0} holds PEFT adapters, and not a model. Give their base model as "
                "--model, with --adapter {0}",
                source.string());
  TESSERA_CHECK(!has_weights(source) || exists(source / "config.json") ||
                    !(newest_step(source) || exists(source / "checkpoint.json")),
                "--model {} holds a checkpoint, and not a model. Export it first: repeat the "
                "command that saved it with --export DIR, and then give --model DIR. To go on with "
                "that run, use --checkpoint.",
                source.string());
}

}  // namespace tessera::detail
