#include <caffe2/serialize/inline_container.h>

#include <tessera/models/exported/formula.h>
#include <tessera/runtime/io/json.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

const char* const kGraphRecord = "models/model.json";
const char* const kWeightsRecord = "data/weights/model_weights_config.json";

/// The records of the fixture's archive, to be changed and written again.
struct EditedExport {
  EditedExport() {
    caffe2::serialize::PyTorchStreamReader reader(original.string());
    for (const auto& name : reader.getAllRecords()) {
      if (!name.starts_with(".data/")) {
        const auto [bytes, size] = reader.getRecord(name);
        records[name].assign(static_cast<const char*>(bytes.get()), size);
      }
    }
    graph = nlohmann::json::parse(records.extract(kGraphRecord).mapped());
    weights = nlohmann::json::parse(records.extract(kWeightsRecord).mapped());
  }

  nlohmann::json& node(const std::string& op) {
    auto& nodes = graph["graph_module"]["graph"]["nodes"];
    return *std::find_if(nodes.begin(), nodes.end(), [&](const nlohmann::json& node) {
      return node["target"] == "torch.ops.aten." + op;
    });
  }
  nlohmann::json& table() { return weights["config"]["embedding.weight"]; }

  fs::path write() const {
    auto all = records;
    all.try_emplace(kGraphRecord, graph.dump());
    all.try_emplace(kWeightsRecord, weights.dump());
    caffe2::serialize::PyTorchStreamWriter writer((folder / "edited.pt2").string());
    for (const auto& [name, bytes] : all) {
      writer.writeRecord(name, bytes.data(), bytes.size(), compresses);
    }
    writer.writeEndOfFile();
    return folder / "edited.pt2";
  }

  void assert_refused(std::vector<std::string> parts) const {
    parts.emplace_back("edited.pt2");
    assert_throws([&] { load_exported(write()); }, parts);
  }

  fs::path original = fs::path(TESSERA_SOURCE_DIR) / "tests/fixtures/exported/decoder.pt2";
  TemporaryFolder folder;
  std::map<std::string, std::string> records;
  nlohmann::json graph;
  nlohmann::json weights;
  bool compresses = false;
};

}  // namespace

TEST_CASE("an export's pickled sample inputs are never read") {
  EditedExport file;
  file.records.at("data/sample_inputs/model.pt") = "no pickle at all";
  CHECK(load_exported(file.write())->name() == "Decoder");
}

TEST_CASE("an export may call only ATen's ops on tensors") {
  for (const auto& [target, cause] :
       std::map<std::string, std::string>{{"torch.ops.aten.from_file.default", "not allowed"},
                                          {"torch.ops.aten.set_.source_Storage", "not allowed"},
                                          {"torch.ops.aten._reshape_alias.default", "not allowed"},
                                          {"torch.ops.aten._print.default", "not allowed"},
                                          {"torch.ops.aten.save.default", "unknown"},
                                          {"torch.ops.aten.gelu.no_such_overload", "unknown"},
                                          {"torch.ops.my_library.gelu.default", "not supported"},
                                          {"torch.ops.higher_order.cond", "not supported"},
                                          {"os.system", "not supported"}}) {
    EditedExport file;
    file.node("gelu.default")["target"] = target;
    file.assert_refused({target, cause});
  }
}

TEST_CASE("a faulty export is refused with its cause") {
  EditedExport file;
  SUBCASE("another schema") {
    file.graph["schema_version"]["major"] = 9;
    file.assert_refused({"schema has the version 9"});
  }
  SUBCASE("a missing key") {
    file.graph["graph_module"].erase("signature");
    file.assert_refused({"schema", "signature"});
  }
  SUBCASE("a pickled weight") {
    file.table()["use_pickle"] = true;
    file.assert_refused({"embedding.weight", "pickled"});
  }
  SUBCASE("a shape past its record") {
    file.table()["tensor_meta"]["storage_offset"]["as_int"] = 1;
    file.assert_refused({"embedding.weight", "needs 16388 bytes"});
  }
  SUBCASE("a negative stride") {
    file.table()["tensor_meta"]["strides"][0]["as_int"] = -16;
    file.assert_refused({"embedding.weight", "not valid"});
  }
  SUBCASE("a shape other than the graph's") {
    file.table()["tensor_meta"]["sizes"][0]["as_int"] = 255;
    file.assert_refused({"[255, 16]", "the graph takes", "[256, 16]"});
  }
  SUBCASE("a huge tensor of one repeated element") {
    auto& metadata = file.table()["tensor_meta"];
    metadata["sizes"][0]["as_int"] = int64_t{1} << 36;
    metadata["strides"][0]["as_int"] = 0;
    file.graph["graph_module"]["graph"]["tensor_values"]["p_embedding_weight"] = metadata;
    file.assert_refused({"embedding.weight", "over the limit"});
  }
  SUBCASE("an argument of another type") {
    file.node("gelu.default")["inputs"][0]["arg"] = {{"as_string", "x"}};
    file.assert_refused({"aten.gelu.default", "not a supported Tensor"});
  }
  SUBCASE("a value that nothing makes") {
    file.node("gelu.default")["inputs"][0]["arg"]["as_tensor"]["name"] = "nowhere";
    file.assert_refused({"\"nowhere\" is used before"});
  }
  SUBCASE("a size that is no formula") {
    file.graph["graph_module"]["graph"]["tensor_values"]["tokens"]["sizes"][0]["as_expr"]
              ["expr_str"] = "__import__('os')";
    file.assert_refused({"shape of tokens", "not supported"});
  }
  SUBCASE("deep nesting") {
    file.records[kGraphRecord] = std::string(100'000, '[');
    file.assert_refused({"nested deeper than 64"});
  }
  SUBCASE("compressed weights") {
    file.compresses = true;
    file.assert_refused({"is compressed"});
  }
  SUBCASE("a pickle") {
    file.records["data.pkl"] = "anything";
    file.assert_refused({"torch.save or TorchScript"});
  }
  SUBCASE("no archive, or half of one") {
    const auto path = file.folder / "half.pt2";
    write_file(path, read_file(file.original).substr(0, 20'000));
    assert_throws([&] { load_exported(path); }, {"half.pt2", "truncated"});
    write_file(path, "text");
    assert_throws([&] { load_exported(path); }, {"half.pt2", "not a zip archive"});
  }
}

TEST_CASE("an exported model holds its inputs to the export's conditions") {
  EditedExport file;
  file.graph["guards_code"] = {"L['tokens'].size()[1] % 4 != 3"};
  file.graph["graph_module"]["graph"]["tensor_values"]["tokens"]["sizes"][0]["as_expr"]
            ["expr_str"] =
      "Add(Mul(Integer(2), Symbol('half', positive=True, integer=True)), Integer(1))";
  auto model = load_exported(file.write());
  CHECK(model(torch::ones({3, 6}, at::kLong)).size(0) == 3);
  assert_throws([&] { model(torch::ones({4, 6}, at::kLong)); }, {"1 plus a multiple of 2"});
  assert_throws([&] { model(torch::ones({3, 7}, at::kLong)); }, {"% 4 != 3"});
}

TEST_CASE("formulas follow Python's arithmetic") {
  const auto value_of = [](const std::string& text) {
    return detail::pt2::evaluate_formula(text, {});
  };
  CHECK(value_of("-7 // 2") == -4);
  CHECK(value_of("-7 % 3 + 2 * (3 - 1)") == 6);
  CHECK(value_of("1 <= 0 or max(1, 3) > 2 and 2 != 3") == 1);
  for (const std::string& text :
       {std::string("1 // 0"), std::string("9223372036854775807 + 1"), std::string("1 < 2 < 3"),
        std::string("2 ** 3"), std::string(100'000, '(')}) {
    CHECK_FALSE(value_of(text).has_value());
  }
}

}  // namespace tessera::testing
