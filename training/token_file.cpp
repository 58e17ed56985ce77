#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include <tessera/dtensor/support/error.h>
#include <tessera/training/token_file.h>

namespace tessera::detail {
namespace {

constexpr size_t kSampleBytes = 1 << 16;

bool is_utf8(std::string_view bytes, bool is_cut_off) {
  while (is_cut_off && !bytes.empty() && (bytes.back() & 0x80) != 0) {
    bytes.remove_suffix(1);
  }
  // The JSON library has the validator that the standard library lacks.
  try {
    return !nlohmann::json(bytes).dump().empty();
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
}

/// Such a file would pass for text, and the model would learn noise.
bool is_packed(std::string_view bytes) {
  using namespace std::string_view_literals;
  constexpr std::array<std::pair<size_t, std::string_view>, 14> kSignatures{{
      {0, "PK\x03\x04"},
      {0, "\x1f\x8b"},          // gzip
      {0, "\x28\xb5\x2f\xfd"},  // zstd
      {0, "\x04\x22\x4d\x18"},  // lz4
      {0, "\3757zXZ"},
      {0, "7z\xbc\xaf"},
      {4, "1AY&SY"},  // bzip2
      {257, "ustar\0"sv},
      {257, "ustar  \0"sv},
      {0, "PAR1\x15"},
      {0, "ARROW1"},
      {0, "\xff\xff\xff\xff"},  // An Arrow stream, as `datasets` saves it
      {0, "\x89HDF"},
      {4, "\0\0\0\0{\""sv},  // safetensors
  }};
  return std::ranges::any_of(kSignatures, [&](const auto& signature) {
    return bytes.substr(std::min(signature.first, bytes.size())).starts_with(signature.second);
  });
}

bool has_tokenizer(const Path& model) {
  constexpr std::array kFiles{"tokenizer.json", "tokenizer_config.json", "tokenizer.model",
                              "vocab.json"};
  std::error_code unreadable;
  return !model.empty() && std::ranges::any_of(kFiles, [&](const char* name) {
    return exists(model / name, unreadable);
  });
}

}  // namespace

TokenFile::TokenFile(const Path& path) : file_(path) {
  const auto bytes = file_.bytes();
  TESSERA_CHECK(!is_packed(bytes),
                "{} is an archive or a table. Unpack its text, or write token ids with numpy.save.",
                path.string());
  if (is_npy(bytes) || path.extension() == ".npy") {
    tokens_ = parse_npy(bytes, path.string());
    return;
  }
  TESSERA_CHECK(path.extension() != ".bin" ||
                    bytes.substr(0, kSampleBytes).find('\0') == std::string_view::npos,
                "{}: a .bin file does not say how wide its token ids are. Convert it with "
                "numpy.save(\"ids.npy\", numpy.fromfile(FILE, DTYPE)).",
                path.string());
  tokens_ = {as_utf8(bytes, converted_, path.string())};
}

std::vector<std::string> text_oddities(const Path& path, const Path& model) {
  if (is_npy(MappedFile(path).bytes())) {
    return {};
  }
  const TokenFile file(path);
  const auto start = file.tokens().bytes.substr(0, kSampleBytes);
  std::vector<std::string> found;
  const auto note = [&](bool holds, std::string_view oddity) {
    if (holds) {
      found.push_back(
          fmt::format("{} {}. Its bytes are the tokens, as they are.", path.string(), oddity));
    }
  };
  note(has_tokenizer(model), "is text, and the model's tokenizer is not applied to it");
  note(start.find('\r') != std::string_view::npos, "has CR or CRLF line ends");
  note(start.find('\0') != std::string_view::npos,
       "has zero bytes, as UTF-16 without a byte order mark does");
  note(!is_utf8(start, /*is_cut_off=*/start.size() == kSampleBytes), "is not UTF-8");
  return found;
}

}  // namespace tessera::detail
