#include <cstdlib>
#include <vector>

#include <caffe2/serialize/inline_container.h>
#include <sanitizer/lsan_interface.h>

#include <tessera/models/exported/formula.h>
#include <tessera/models/exported/program.h>
#include <tessera/runtime/support/text.h>

namespace {

namespace pt2 = tessera::detail::pt2;

/// A file is either refused with its name, or every tensor of it can be read. The model is not run,
/// since a graph may rightly ask for any amount of memory and time.
void read_pt2(std::string_view file) {
  // No spare capacity, so that the sanitizer sees a read of even one byte past the end.
  const std::vector<char> exact(file.begin(), file.end());
  try {
    const auto program = pt2::read_program({exact.data(), exact.size()}, "fuzzed");
    for (const auto& tensor : program.tensors) {
      for (const char byte : tensor.stored.bytes) {
        [[maybe_unused]] const volatile char seen = byte;
      }
      if (tensor.stored.nbytes() < 1 << 20) {
        tensor.stored.read(tessera::detail::whole_region(tensor.stored.sizes));
      }
    }
  } catch (const c10::Error& error) {
    if (!error.msg().starts_with("fuzzed")) {
      std::abort();
    }
  }
}

/// An archive whose graph and list of weights are the first two lines. Mutations of a whole archive
/// would rarely keep its sizes and offsets right.
std::string archive_of(const std::vector<std::string>& lines) {
  std::string file;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* bytes, size_t count) {
    file.append(static_cast<const char*>(bytes), count);
    return count;
  });
  const auto add = [&](const char* name, const std::string& bytes) {
    writer.writeRecord(name, bytes.data(), bytes.size());
  };
  add("archive_format", "pt2");
  add("models/model.json", lines[0]);
  add("data/weights/model_weights_config.json", lines[1]);
  add("data/weights/weight_0", std::string(64, '\1'));
  writer.writeEndOfFile();
  return file;
}

}  // namespace

extern "C" const char* __lsan_default_options() {
  return "print_suppressions=0";
}

/// LibTorch's reader leaks its index of an archive when its constructor throws.
extern "C" const char* __lsan_default_suppressions() {
  return "leak:mz_zip_reader";
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  read_pt2(input);
  if (const auto lines = tessera::detail::split(input, '\n'); lines.size() >= 3) {
    read_pt2(archive_of(lines));
    pt2::evaluate_formula(lines[2], {[](auto&&...) { return 3; }, [](auto&&...) { return 4; }});
  }
  return 0;
}
