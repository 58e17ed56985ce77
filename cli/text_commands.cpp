#include "text_commands.h"

#include <nlohmann/json.hpp>
#include <unistd.h>

#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/job/terminal.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/data/packed_rows.h>
#include <tessera/training/data/prepare.h>
#include <tessera/training/data/tokenizer.h>
#include <tessera/training/run/learner.h>

namespace tessera::cli {
namespace {

using Json = nlohmann::json;
using models::TokenIds;

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

std::string dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// Converts between text and tokens, with a folder's tokenizer or else one token for each byte.
class Codec {
 public:
  explicit Codec(const std::filesystem::path& folder)
      : is_bytes_(folder.empty()), python_(folder) {}

  TokenIds encode(const std::string& prompt, const GenerateRequest& request) {
    if (is_bytes_) {
      TESSERA_CHECK(!request.is_chat,
                    "--chat needs a tokenizer with a chat template, and the model has none.");
      const std::vector<unsigned char> bytes(prompt.begin(), prompt.end());
      return {bytes.begin(), bytes.end()};
    }
    auto messages = Json::array();
    if (request.system) {
      messages.push_back({{"role", "system"}, {"content", *request.system}});
    }
    messages.push_back({{"role", "user"}, {"content", prompt}});
    return python_.ask(request.is_chat ? Json{{"chat", messages}} : Json{{"text", prompt}})
        .get<TokenIds>();
  }

  std::string decode(const TokenIds& ids) {
    if (!is_bytes_) {
      return python_.ask({{"ids", ids}}).get<std::string>();
    }
    std::string bytes;
    for (const int64_t id : ids) {
      bytes +=
          id < 256 ? std::string(1, static_cast<char>(id)) : std::string(kReplacementCharacter);
    }
    // The round trip through JSON replaces bytes that are not valid UTF-8.
    return Json::parse(dump(bytes)).get<std::string>();
  }

  TokenIds end_tokens() {
    const auto end = is_bytes_ ? Json() : python_.ask(Json::object());
    return end.is_null() ? TokenIds() : TokenIds{end.get<int64_t>()};
  }

 private:
  bool is_bytes_;
  detail::Tokenizer python_;
};

/// Escapes control characters on a terminal, so that a model's output cannot send it commands.
void print_text(std::string_view text) {
  fmt::print("{}", isatty(STDOUT_FILENO) != 0 ? detail::printable(text, /*has_lines=*/true) : text);
  std::fflush(stdout);
}

/// Prints one row as it grows.
class TextStream {
 public:
  explicit TextStream(Codec& codec) : codec_(codec) {}

  void add(int64_t token) {
    ids_.push_back(token);
    // A character may take several tokens, so nothing is printed until it is complete.
    if (const auto text = codec_.decode(ids_); !text.ends_with(kReplacementCharacter)) {
      print_rest(text);
    }
  }
  void finish() { print_rest(codec_.decode(ids_) + "\n"); }

 private:
  void print_rest(std::string_view text) {
    print_text(text.substr(std::min(printed_, text.size())));
    printed_ = std::max(printed_, text.size());
  }

  Codec& codec_;
  TokenIds ids_;
  size_t printed_ = 0;
};

/// The last new token is never an input, and so needs no position.
void fit_new_tokens(GenerateRequest& request, const std::vector<TokenIds>& prompts,
                    const models::ModelConfig& config) {
  const auto positions = config.outline().longest_sequence;
  if (!positions) {
    return;
  }
  const int64_t longest = std::ssize(std::ranges::max(prompts, {}, &TokenIds::size));
  const int64_t room = *positions - longest + 1;
  auto& wanted = request.options.max_tokens;
  TESSERA_CHECK(room > 0, "a --prompt has {} tokens, but the model has only {} positions.", longest,
                *positions);
  TESSERA_CHECK(
      request.fits_model || wanted <= room,
      "--max-tokens is {}, but after a prompt of {} tokens the model's {} positions leave "
      "room for {}.",
      wanted, longest, *positions, room);
  wanted = std::min(wanted, room);
}

}  // namespace

void generate_text(const World& world, const TrainOptions& options, GenerateRequest request) {
  Codec codec(detail::tokenizer_folder(options.tokenizer, options.model));
  Json shared;
  detail::on_first_rank(world, "read the prompt", [&] {
    for (const auto& prompt : request.prompts) {
      shared["prompts"].push_back(codec.encode(prompt, request));
    }
    const auto named = models::end_tokens(options.model);
    shared["ends"] = named.empty() ? codec.end_tokens() : named;
  });
  shared = Json::parse(detail::everyone_in(world).exchange("read the prompt", shared.dump())[0]);
  const auto prompts = shared["prompts"].get<std::vector<TokenIds>>();
  request.options.end_tokens = shared["ends"].get<TokenIds>();
  request.options.seed = options.seed;
  fit_new_tokens(request, prompts, models::read_config(options.model));

  manual_seed(options.seed);
  auto pipelined = detail::load_model(world, options);
  TextStream stream(codec);
  const bool streams = world.rank() == 0 && !request.as_json && prompts.size() == 1;
  if (streams) {
    request.options.on_token = [&](size_t /*row*/, int64_t token) { stream.add(token); };
  }
  const auto start = std::chrono::steady_clock::now();
  const auto rows = models::generate(pipelined, prompts, request.options);
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  if (streams) {
    stream.finish();
    return;
  }
  for (size_t row = 0; row < rows.size() && world.rank() == 0; ++row) {
    const auto text = codec.decode(rows[row]);
    const Json line{{"ids", rows[row]},
                    {"text", text},
                    {"prompt_ids", prompts[row]},
                    {"tokens_per_s", static_cast<double>(rows[row].size()) / spent.count()}};
    print_text((request.as_json ? dump(line) : text) + "\n");
  }
}

void tokenize_data(const TrainOptions& options, const std::filesystem::path& output) {
  TESSERA_CHECK(!options.data.empty(), "--data is required: text, JSON Lines or Parquet.");
  TESSERA_CHECK(!detail::tokenizer_folder(options.tokenizer, options.model).empty(),
                "there is no tokenizer, and bytes need no tokenizing. Name a folder with --model "
                "or --tokenizer.");
  TESSERA_CHECK(!exists(output) || (is_directory(output) && is_empty(output)),
                "--output {} is not an empty folder. Name a new one.", output.string());
  detail::note_skipped_files(options.data);
  const auto prepared =
      detail::prepare_data(options.data, options.tokenizer, options.model, options.encoding);
  for (const auto& file : prepared.files) {
    TESSERA_CHECK(prepared.names.contains(file), "{} holds tokens already.", file.string());
  }
  for (size_t index = 0; index < prepared.files.size(); ++index) {
    auto folder = prepared.files[index];
    const auto& name = prepared.names.at(folder);
    if (!output.empty()) {
      const auto cached = std::exchange(
          folder, prepared.files.size() == 1 ? output : output / fmt::format("{:06}", index));
      detail::make_folder(folder);
      copy(cached, folder);
    }
    const detail::TokenFile ids(folder / detail::kTokenFolderFiles[0]);
    print_text(fmt::format("{}: {} tokens in {}\n", name, ids.size(), folder.string()));
  }
}

}  // namespace tessera::cli
