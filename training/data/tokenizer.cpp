#include <csignal>
#include <cstring>

#include <nlohmann/json.hpp>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tessera/runtime/support/error.h>
#include <tessera/text_tool.h>
#include <tessera/training/data/tokenizer.h>

namespace tessera::detail {
namespace {

std::string python_program() {
  if (const char* chosen = std::getenv("TESSERA_PYTHON")) {
    return chosen;
  }
  return access(kPythonOfBuild, X_OK) == 0 ? kPythonOfBuild : "python3";
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  std::ranges::transform(texts, std::back_inserter(pointers),
                         [](std::string& text) { return text.data(); });
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

std::string_view text_tool_source() {
  return kTextToolSource;
}

Tokenizer::~Tokenizer() {
  if (process_ > 0) {
    kill(process_, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(process_, nullptr, 0));
  }
}

void Tokenizer::start() {
  std::array<int, 2> ends{};
  TESSERA_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0,
                "cannot start the tokenizer: {}.", std::strerror(errno));
  socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  std::vector<std::string> arguments{python_program(), "-c", kTextToolSource, folder_.string()};
  // Without PYTHONSAFEPATH, a user's file in the working directory could be taken for a Python
  // module.
  std::vector<std::string> environment{"PYTHONSAFEPATH=1", "HF_HUB_OFFLINE=1",
                                       "TRANSFORMERS_VERBOSITY=error"};
  for (char* const* variable = environ; *variable != nullptr; ++variable) {
    environment.emplace_back(*variable);
  }
  posix_spawn_file_actions_t actions{};
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDOUT_FILENO);
  pid_t process = -1;
  const int error = posix_spawnp(&process, arguments[0].c_str(), &actions, nullptr,
                                 pointers_to(arguments).data(), pointers_to(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  TESSERA_CHECK(error == 0,
                "text needs Python, but {} cannot be started: {}. Install Python 3, or name it in "
                "TESSERA_PYTHON.",
                arguments[0], std::strerror(error));
  process_ = process;
}

nlohmann::json Tokenizer::ask(const nlohmann::json& request) {
  std::string line;
  try {
    line = request.dump() + "\n";
  } catch (const nlohmann::json::type_error&) {
    fail("the tokenizer takes only UTF-8, in prompts and in the names of files.");
  }
  if (process_ < 0) {
    start();
  }
  const auto check_alive = [](int64_t count) {
    TESSERA_CHECK(count > 0, "the tokenizer's Python process has ended without an answer.");
    return count;
  };
  for (std::string_view rest = line; !rest.empty();) {
    rest.remove_prefix(check_alive(
        TEMP_FAILURE_RETRY(send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL))));
  }
  std::string answer;
  for (std::array<char, 4096> buffer{}; !answer.ends_with('\n');) {
    answer.append(
        buffer.data(),
        check_alive(TEMP_FAILURE_RETRY(read(socket_.get(), buffer.data(), buffer.size()))));
  }
  auto reply = nlohmann::json::parse(answer);
  TESSERA_CHECK(!reply.contains("error"), "{}", reply["error"].get<std::string>());
  return reply["result"];
}

}  // namespace tessera::detail
