#pragma once

#include <nlohmann/json_fwd.hpp>
#include <sys/types.h>

#include <tessera/runtime/io/file.h>
#include <tessera/runtime/job/sockets.h>

namespace tessera::detail {

/// The text of text_tool.py.
std::string_view text_tool_source();

/// Hugging Face's tokenizer for a folder, in a Python process that starts at the first request and
/// ends with this object. TESSERA_PYTHON names another Python than the one of the build.
class Tokenizer {
 public:
  explicit Tokenizer(Path folder) : folder_(std::move(folder)) {}
  ~Tokenizer();
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  /// `text_tool.py` lists the requests. Its errors are thrown here.
  nlohmann::json ask(const nlohmann::json& request);

 private:
  void start();

  Path folder_;
  pid_t process_ = -1;
  Descriptor socket_;
};

}  // namespace tessera::detail
