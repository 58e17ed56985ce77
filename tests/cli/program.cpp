#include "cli/program.h"

#include <csignal>

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

namespace tessera::testing {
namespace {

/// The end to read and the end to write.
std::array<int, 2> open_output(bool on_terminal) {
  std::array<int, 2> ends{};
  if (on_terminal) {
    ends[0] = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    REQUIRE(unlockpt(ends[0]) == 0);
    ends[1] = open(ptsname(ends[0]), O_WRONLY | O_NOCTTY | O_CLOEXEC);
  } else {
    REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
  }
  return ends;
}

}  // namespace

Program::Program(const fs::path& folder, const std::string& arguments, bool on_terminal)
    : errors_(memfd_create("errors", MFD_CLOEXEC)) {
  Strings words{TESSERA_BIN_DIR "/tessera"};
  std::istringstream stream(arguments);
  words.insert(words.end(), std::istream_iterator<std::string>(stream), {});
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](auto& word) { return word.data(); });
  // Appending, so that ranks do not overwrite each other's messages.
  REQUIRE(fcntl(errors_, F_SETFL, O_APPEND) == 0);
  const auto ends = open_output(on_terminal);
  output_ = ends[0];

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors_, STDERR_FILENO);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error =
      posix_spawn(&process_, pointers[0], &actions, &attributes, pointers.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  REQUIRE_MESSAGE(error == 0, words[0], ": ", std::string(std::strerror(error)));
}

Program::~Program() {
  if (process_ > 0) {
    kill(-process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
  close(output_);
  close(errors_);
}

bool Program::read_output() {
  if (output_ < 0) {
    return false;
  }
  pollfd ready{output_, POLLIN};
  if (poll(&ready, 1, /*timeout=*/1) <= 0) {
    return true;
  }
  std::array<char, 4096> bytes{};
  const ssize_t count = read(output_, bytes.data(), bytes.size());
  printed_.append(bytes.data(), std::max<ssize_t>(count, 0));
  return count > 0;
}

void Program::wait_until(const std::function<bool()>& condition) {
  while (!condition()) {
    if (!read_output()) {
      FAIL("the program ended early: ", finish().errors);
    }
  }
}

void Program::signal(int number) const {
  REQUIRE((process_ > 0 && kill(process_, number) == 0));
}

void Program::signal_group(int number) const {
  REQUIRE((process_ > 0 && kill(-process_, number) == 0));
}

void Program::close_output() {
  close(std::exchange(output_, -1));
}

std::string Program::errors() const {
  return read_file(fmt::format("/proc/self/fd/{}", errors_));
}

std::vector<pid_t> Program::children() const {
  std::istringstream listed(read_file(fmt::format("/proc/{0}/task/{0}/children", process_)));
  return {std::istream_iterator<pid_t>(listed), {}};
}

Outcome Program::finish() {
  while (read_output()) {
  }
  int status = 0;
  waitpid(std::exchange(process_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), printed_, errors()};
}

void assert_same_steps(const Metrics& actual, const Metrics& expected, double relative) {
  REQUIRE_FALSE(expected.empty());
  REQUIRE(actual.column("step") == expected.column("step"));
  for (const char* key : {"loss", "grad_norm"}) {
    assert_close(torch::tensor(actual.column(key)), torch::tensor(expected.column(key)),
                 {relative, 0});
  }
}

Workspace::Workspace() {
  std::string text;
  for (int number = 0; number < 60; ++number) {
    text += fmt::format("The square of {} is {}.\n", number, number * number);
  }
  write_file(path / "text.txt", text);
  auto config = tiny_llama();
  config.vocab_size = 128;
  config.attention_dropout = 0.1;
  write_file(path / "config.json", models::config_json(config));
}

std::string Workspace::command(const std::string& flags) {
  std::string words = "train ";
  for (const std::string_view usual : {"--model config.json", "--data text.txt", "--batch 4",
                                       "--seq 16", "--steps 4", "--metrics metrics.jsonl"}) {
    if (flags.find(usual.substr(0, usual.find(' ') + 1)) == std::string::npos) {
      words += fmt::format("{} ", usual);
    }
  }
  return words + flags + " ";
}

int64_t Workspace::last_step() const {
  const auto lines = metrics();
  return lines.empty() ? 0 : lines.back().at("step").get<int64_t>();
}

std::string Workspace::run(const std::string& arguments) const {
  const auto outcome = Program(path, arguments).finish();
  INFO(arguments);
  CHECK(outcome.errors == "");
  REQUIRE(outcome.status == 0);
  return outcome.output;
}

Metrics Workspace::train(const std::string& flags) const {
  remove(path / "metrics.jsonl");
  run(command(flags));
  return metrics();
}

Metrics Workspace::metrics() const {
  return Metrics::read(path / "metrics.jsonl");
}

void Workspace::assert_refused(const std::string& arguments, const Strings& parts) const {
  const auto outcome = Program(path, arguments).finish();
  INFO(arguments, "\n", outcome.errors);
  CHECK(outcome.status > 0);
  CHECK(outcome.errors.starts_with("error: "));
  CHECK(occurrences(outcome.errors, "error: ") == 1);
  CHECK(occurrences(outcome.errors, "\n") <= 3);
  CHECK(outcome.errors.size() < 400);
  for (const auto& part : parts) {
    CHECK_MESSAGE(occurrences(outcome.errors, part) > 0, part);
  }
}

std::string Workspace::list(const fs::path& name) const {
  std::set<std::string> names;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(path / name, absent)) {
    names.insert(entry.path().filename());
  }
  names.erase(".outputs.json");
  return fmt::format("{}", fmt::join(names, " "));
}

int64_t occurrences(std::string_view text, std::string_view part) {
  int64_t count = 0;
  for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

}  // namespace tessera::testing
