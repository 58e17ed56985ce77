#include <regex>

#include "support/common.h"

namespace tessera::testing {
namespace {

const fs::path kRoot = TESSERA_SOURCE_DIR;

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(kRoot / folder)) {
    if (entry.is_regular_file()) {
      files.push_back(entry.path());
    }
  }
  return files;
}

/// Each part of `text` that lies between `open` and the next `close`.
std::vector<std::string> parts_between(const std::string& text, const std::string& open,
                                       const std::string& close) {
  std::vector<std::string> parts;
  for (size_t begin = 0; (begin = text.find(open, begin)) != std::string::npos;) {
    begin += open.size();
    parts.push_back(text.substr(begin, text.find(close, begin) - begin));
  }
  return parts;
}

std::string without_spaces(std::string text) {
  std::erase_if(text, [](unsigned char letter) { return std::isspace(letter) != 0; });
  return text;
}

/// From the bottom up. A room's own rooms count as part of it.
const std::vector<std::string> kRooms{"runtime/support/",
                                      "runtime/kernels/",
                                      "runtime/io/",
                                      "runtime/job/",
                                      "runtime/launch/",
                                      "runtime/comm/",
                                      "dtensor/layout/",
                                      "dtensor/rules/",
                                      "dtensor/tensor/",
                                      "dtensor/dispatch/",
                                      "dtensor/ops/",
                                      "dtensor/torch_hooks/",
                                      "plans/hooks/",
                                      "plans/gradients/",
                                      "plans/styles/",
                                      "plans/recompute/",
                                      "plans/infer/",
                                      "testing/",
                                      "fsdp/",
                                      "pipeline/",
                                      "models/",
                                      "training/optim/",
                                      "training/data/",
                                      "training/checkpoint/",
                                      "training/options/",
                                      "training/report/",
                                      "training/run/",
                                      "training/explain/",
                                      "cli/"};

/// A public header stands at the top of its folder, and belongs to the room that has its source.
size_t level_of(const fs::path& file) {
  for (size_t level = 0; level < kRooms.size(); ++level) {
    const fs::path room = kRooms[level];
    const auto source = kRoot / room / file.filename().replace_extension(".cpp");
    if (file.string().starts_with(kRooms[level]) ||
        (file.parent_path() == room.parent_path().parent_path() && exists(source))) {
      return level;
    }
  }
  FAIL(file.string(), " is in no room");
  return 0;
}

TEST_CASE("a folder includes only those below it") {
  for (const char* folder : {"runtime", "dtensor", "plans", "testing", "fsdp", "pipeline", "models",
                             "training", "cli"}) {
    for (const auto& file : files_in(folder)) {
      const std::string name = file.lexically_relative(kRoot);
      for (const auto& included : parts_between(read_file(file), "#include <tessera/", ">")) {
        if (file.filename() != "CMakeLists.txt" && included.find('/') != std::string::npos) {
          CHECK_MESSAGE(level_of(included) <= level_of(name), name, " includes ", included);
        }
      }
    }
  }
}

TEST_CASE("models and training reach the insides of tensors and plans only by the extension API") {
  const std::regex inside(R"(#include <tessera/(dtensor|plans)/\w+/|\bstate_of\b)");
  for (const char* folder : {"models", "training"}) {
    for (const auto& file : files_in(folder)) {
      const auto text = read_file(file);
      std::smatch found;
      CHECK_MESSAGE(!std::regex_search(text, found, inside), file.string(), " has ", found.str());
    }
  }
}

TEST_CASE("the docs' C++ is taken from files that are compiled, and their links lead somewhere") {
  std::string compiled;
  for (const char* folder : {"examples", "tests"}) {
    for (const auto& file : files_in(folder)) {
      compiled += file.extension() == ".cpp" || file.extension() == ".h"
                      ? without_spaces(read_file(file))
                      : "";
    }
  }
  auto pages = files_in("docs");
  pages.insert(pages.end(), {kRoot / "README.md", kRoot / "CONTRIBUTING.md"});
  std::erase_if(pages, [](const fs::path& page) { return page.extension() != ".md"; });
  for (const auto& page : pages) {
    CAPTURE(page);
    const auto text = read_file(page);
    for (const auto& code : parts_between(text, "```cpp\n", "```")) {
      CHECK_MESSAGE(compiled.find(without_spaces(code)) != std::string::npos, code);
    }
    const auto prose = std::regex_replace(text, std::regex("`[^`\n]*`"), "");
    for (const auto& link : parts_between(prose, "](", ")")) {
      const auto target = link.substr(0, link.find('#'));
      if (link.find_first_of(" :&") == std::string::npos && !link.empty()) {
        CHECK_MESSAGE(exists(page.parent_path() / target), link);
      }
    }
  }
}

}  // namespace
}  // namespace tessera::testing
