#include <set>

#include <tessera/models/exported/formula.h>
#include <tessera/models/exported/graph.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>

namespace tessera::detail::pt2 {
namespace {

using TensorKind = ProgramTensor::Kind;

constexpr int64_t kSchemaVersion = 8;
constexpr size_t kLongestName = 1024;
constexpr size_t kMostNameParts = 64;
constexpr size_t kMostModules = 200'000;
/// Tensors may overlap in the file, or repeat their elements, so their size needs a limit of its
/// own.
constexpr int64_t kMostBytesPerFileByte = 4;
constexpr int64_t kMostExtraBytes = int64_t{1} << 28;

/// Runs `read`, and puts `what` before any error's message.
template <typename Read>
auto reading(std::string_view what, const Read& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();
    fail("{:.1024}: it does not follow the schema of torch.export: {:.300}.", what,
         reason.substr(reason.find("] ") + 2));
  } catch (const c10::Error& error) {
    fail("{:.1024}: {}", what, message_of(error));
  }
}

Sizes fixed_sizes(const std::vector<Extent>& extents) {
  Sizes sizes;
  for (const auto& extent : extents) {
    TESSERA_CHECK(extent.formula.empty(), "its shape is not fixed.");
    sizes.push_back(extent.example);
  }
  return sizes;
}

ArchivedTensor locate_tensor(const Json& metadata, std::string_view record) {
  ArchivedTensor tensor{dtype_in(metadata.at("dtype")), fixed_sizes(extents_in(metadata))};
  for (const auto& stride : list_in(metadata.at("strides"))) {
    tensor.strides.push_back(integer_in(stride.at("as_int")));
  }
  const int64_t offset = integer_in(metadata.at("storage_offset").at("as_int"));
  // In doubles nothing overflows, and all that passes is far below where they lose precision.
  const auto width = static_cast<double>(c10::elementSize(tensor.dtype));
  double elements = 1;
  double span = 1;
  bool is_valid = tensor.strides.size() == tensor.sizes.size() && offset >= 0;
  for (size_t dim = 0; is_valid && dim < tensor.sizes.size(); ++dim) {
    const auto size = static_cast<double>(std::max<int64_t>(tensor.sizes[dim], 1));
    elements *= size;
    span += (size - 1) * static_cast<double>(tensor.strides[dim]);
    is_valid =
        tensor.strides[dim] >= 0 && tensor.strides[dim] < (int64_t{1} << 48) && elements < 1e14;
  }
  TESSERA_CHECK(is_valid, "the shape {} with the strides {:.200} and the offset {} is not valid.",
                tensor.sizes, fmt::format("{}", tensor.strides), offset);
  if (product(tensor.sizes) == 0) {
    return tensor;
  }
  TESSERA_CHECK(!record.empty(), "it has no values. Export the model with real weights.");
  const double begin = static_cast<double>(offset) * width;
  TESSERA_CHECK(begin + span * width <= static_cast<double>(record.size()),
                "the shape {} needs {:.0f} bytes, but its record has {}.", tensor.sizes,
                begin + span * width, record.size());
  tensor.bytes = record.substr(static_cast<size_t>(begin), static_cast<size_t>(span * width));
  return tensor;
}

class ProgramReader {
 public:
  explicit ProgramReader(std::string_view file)
      : archive_(file),
        bytes_left_(kMostBytesPerFileByte * std::ssize(file) + kMostExtraBytes),
        model_(json_of("models/model.json")) {}

  Program read() {
    const int64_t version = integer_in(model_.at("schema_version").at("major"));
    TESSERA_CHECK(version == kSchemaVersion,
                  "its schema has the version {}, and only {} is known. Export it with a PyTorch "
                  "of this LibTorch's release.",
                  version, kSchemaVersion);
    const auto& module = model_.at("graph_module");
    add_module("");
    for (const auto& entry : list_in(module.at("module_call_graph"))) {
      // A further call of a module has a number after its name.
      const auto name = entry.at("fqn").get<std::string>();
      add_module(name.substr(0, name.find('@')));
    }
    const auto& specs = list_in(module.at("signature").at("input_specs"));
    for (const auto& spec : specs) {
      read_tensor(spec);
    }
    refuse_overlaps();
    for (const auto& spec : specs) {
      read_input(spec);
    }
    read_graph(module.at("graph"), names_, program_);
    for (const auto& spec : list_in(module.at("signature").at("output_specs"))) {
      read_output(spec);
    }
    TESSERA_CHECK(!program_.outputs.empty(), "the model returns no tensor.");
    read_constraints();
    find_lifetimes(program_);
    return std::move(program_);
  }

 private:
  Json json_of(const std::string& record) const {
    return parse_json(archive_.text_of(record), record);
  }

  const Json& metadata_of(const std::string& value) const {
    return model_.at("graph_module").at("graph").at("tensor_values").at(value);
  }

  static std::vector<std::string> parts_of(const std::string& name) {
    auto parts = split(std::string_view(name).substr(0, kLongestName), '.');
    TESSERA_CHECK(name.size() <= kLongestName && parts.size() <= kMostNameParts &&
                      std::ranges::count(parts, "") == 0,
                  "the name \"{:.200}\" must have 1 to {} parts, none empty, and {} bytes at most.",
                  name, kMostNameParts, kLongestName);
    return parts;
  }

  /// Adds the module, after any of its parents that are new.
  void add_module(const std::string& path) {
    if (paths_.contains(path)) {
      return;
    }
    if (!path.empty()) {
      add_parent(path);
    }
    TESSERA_CHECK(paths_.size() < kMostModules, "it is over the limit of {} modules.",
                  kMostModules);
    paths_.insert(path);
    program_.modules.push_back({path});
  }

  void add_parent(const std::string& name) {
    add_module(parts_of(name).size() > 1 ? name.substr(0, name.rfind('.')) : "");
  }

  void read_tensor(const Json& spec) {
    const auto [kind, value] = alternative_in(spec);
    if (kind == "user_input" || kind == "constant_input") {
      return;
    }
    TESSERA_CHECK(kind == "parameter" || kind == "buffer" || kind == "tensor_constant",
                  "an input of the kind \"{:.60}\" is not supported, since it is no tensor.", kind);
    const auto name = value.at(kind + "_name").get<std::string>();
    const auto argument = value.at("arg").at("name").get<std::string>();
    ProgramTensor tensor{kind == "parameter"                  ? TensorKind::Parameter
                         : kind == "tensor_constant"          ? TensorKind::Constant
                         : value.at("persistent").get<bool>() ? TensorKind::Buffer
                                                              : TensorKind::UnsavedBuffer};
    reading(name, [&] { read_payload(name, metadata_of(argument), tensor); });
    if (tensor.kind != TensorKind::Constant) {
      add_parent(name);
    }
    // Tied tensors are the same bytes under several names.
    const auto& stored = tensor.stored;
    const void* first_byte =
        stored.bytes.empty() ? static_cast<const void*>(&spec) : stored.bytes.data();
    const auto [place, is_new] =
        places_.try_emplace({first_byte, stored.sizes, stored.strides, stored.dtype, tensor.kind},
                            program_.tensors.size());
    if (is_new) {
      bytes_left_ -= stored.nbytes();
      TESSERA_CHECK(
          bytes_left_ >= 0,
          "with {}, of shape {}, its tensors are over the limit of {} times the file's size.", name,
          stored.sizes, kMostBytesPerFileByte);
      program_.slots.push_back({true, tensor.kind == TensorKind::Parameter});
      program_.tensors.push_back(std::move(tensor));
    }
    program_.tensors[place->second].names.push_back(name);
    TESSERA_CHECK(state_.emplace(name, place->second).second, "{:.200} is listed twice.", name);
    names_[argument] = place->second;
  }

  void read_payload(const std::string& name, const Json& in_graph, ProgramTensor& tensor) {
    const bool is_weight =
        tensor.kind == TensorKind::Parameter || tensor.kind == TensorKind::Buffer;
    const std::string folder = is_weight ? "weights" : "constants";
    auto& config = payloads_[folder];
    if (config.is_null()) {
      config = json_of(fmt::format("data/{0}/model_{0}_config.json", folder));
    }
    TESSERA_CHECK(config.at("config").contains(name), "the archive does not store it.");
    const auto& payload = config.at("config").at(name);
    TESSERA_CHECK(!payload.at("use_pickle").get<bool>(),
                  "it is pickled, and pickles are never read. Export the model with plain tensors, "
                  "and no subclass of them.");
    const auto& metadata = payload.at("tensor_meta");
    const auto record = payload.at("path_name").get<std::string>();
    tensor.stored = locate_tensor(metadata, archive_.bytes_of("data/" + folder + "/" + record));
    const auto expected = fixed_sizes(extents_in(in_graph));
    const auto dtype = dtype_in(in_graph.at("dtype"));
    TESSERA_CHECK(tensor.stored.sizes == expected && tensor.stored.dtype == dtype,
                  "it is stored as {} of shape {}, but the graph takes {} of shape {}.",
                  c10::toString(tensor.stored.dtype), tensor.stored.sizes, c10::toString(dtype),
                  expected);
    tensor.requires_grad = tensor.kind == TensorKind::Parameter &&
                           (at::isFloatingType(dtype) || at::isComplexType(dtype)) &&
                           metadata.at("requires_grad").get<bool>();
  }

  /// Parameters that share only some elements would come apart in training.
  void refuse_overlaps() const {
    std::multimap<const char*, const ProgramTensor*> by_start;
    for (const auto& tensor : program_.tensors) {
      const auto& stored = tensor.stored;
      if (tensor.requires_grad && !stored.bytes.empty() &&
          std::ssize(stored.bytes) == stored.nbytes()) {
        by_start.emplace(stored.bytes.data(), &tensor);
      }
    }
    const ProgramTensor* last = nullptr;
    for (const auto& [start, tensor] : by_start) {
      TESSERA_CHECK(
          last == nullptr || last->stored.bytes.data() + last->stored.bytes.size() <= start,
          "{} and {} share memory, but are not one tensor. Tie them whole, or clone one.",
          last->names[0], tensor->names[0]);
      last = tensor;
    }
  }

  Port port_for(const std::string& name, Slot slot) const {
    return reading(name, [&] {
      const auto& metadata = metadata_of(name);
      return Port{name, slot, dtype_in(metadata.at("dtype")), extents_in(metadata)};
    });
  }

  void read_input(const Json& spec) {
    const auto [kind, value] = alternative_in(spec);
    // An argument that is neither a tensor nor a dynamic number has become a constant of the graph.
    const auto name = kind == "user_input" ? name_in(value.at("arg")) : std::nullopt;
    if (!name) {
      return;
    }
    TESSERA_CHECK(value.at("arg").contains("as_tensor"),
                  "the input {:.200} is a dynamic number. Only tensors are supported.", *name);
    const auto& input = program_.inputs.emplace_back(port_for(*name, program_.slots.size()));
    const FormulaNames ones{.symbol = [](const std::string& /*symbol*/) { return 1; }};
    for (const auto& size : input.sizes) {
      TESSERA_CHECK(size.formula.empty() || evaluate_formula(size.formula, ones),
                    "the shape of {:.200} has the size {:.200}, which is not supported.", *name,
                    size.formula);
    }
    names_[*name] = input.slot;
    program_.slots.push_back({true, at::isFloatingType(input.dtype)});
  }

  void read_output(const Json& spec) {
    const auto [kind, value] = alternative_in(spec);
    if (kind == "user_output") {
      if (const auto& argument = value.at("arg"); argument.contains("as_tensor")) {
        const auto name = argument.at("as_tensor").at("name").get<std::string>();
        program_.outputs.push_back(port_for(name, slot_named(names_, name)));
      }
      return;
    }
    constexpr std::string_view kEnding = "_mutation";
    TESSERA_CHECK(kind.ends_with(kEnding), "a result of the kind \"{:.60}\" is not supported.",
                  kind);
    const auto what = kind.substr(0, kind.size() - kEnding.size());
    program_.updates.emplace_back(
        slot_named(what == "user_input" ? names_ : state_,
                   value.at(what + "_name").get<std::string>()),
        slot_named(names_, value.at("arg").at("name").get<std::string>()));
  }

  void read_constraints() {
    for (const auto& item : model_.at("range_constraints").items()) {
      const auto bound = [&](const char* key, int64_t otherwise) {
        return item.value().at(key).is_null() ? otherwise : integer_in(item.value().at(key));
      };
      // PyTorch lets the sizes 0 and 1 through where it has only assumed a size to be 2 or more.
      const int64_t least = bound("min_val", 0);
      program_.ranges[item.key()] = {least > 2 ? least : 0, bound("max_val", INT64_MAX)};
    }
    program_.guards = model_.value("guards_code", std::vector<std::string>());
  }

  Archive archive_;
  int64_t bytes_left_;
  Json model_;
  Program program_;
  std::map<std::string, Json> payloads_;
  std::set<std::string> paths_;
  /// Slots by the names in the graph, and by those of parameters and buffers.
  SlotNames names_;
  SlotNames state_;
  std::map<std::tuple<const void*, Sizes, Sizes, at::ScalarType, TensorKind>, Slot> places_;
};

}  // namespace

Program read_program(std::string_view file, std::string_view source) {
  return reading(source, [&] {
    auto program = ProgramReader(file).read();
    prepare_evaluation(program);
    return program;
  });
}

}  // namespace tessera::detail::pt2
