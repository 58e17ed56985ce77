#pragma once

#include "support/common.h"
#include "support/metrics.h"

namespace tessera::testing {

using Strings = std::vector<std::string>;

struct Outcome {
  int status;
  std::string output;
  std::string errors;
};

/// The built `tessera`, running in `folder` in a process group of its own.
class Program {
 public:
  /// `arguments` are separated by spaces.
  Program(const fs::path& folder, const std::string& arguments, bool on_terminal = false);
  ~Program();

  /// Fails if the program ends first.
  void wait_until(const std::function<bool()>& condition);
  /// To the first process alone, as `kill` sends it.
  void signal(int number) const;
  /// To every process, as a terminal sends Ctrl-C.
  void signal_group(int number) const;
  /// As `head` does when it has its lines.
  void close_output();
  /// Returns once every rank has ended too.
  Outcome finish();
  /// What it has printed so far.
  const std::string& output() const { return printed_; }
  std::string errors() const;
  /// Those that the first process has started.
  std::vector<pid_t> children() const;

 private:
  /// False once no process has the output open.
  bool read_output();

  pid_t process_;
  int output_;
  int errors_;
  std::string printed_;
};

/// Losses and gradient norms agree, step for step.
void assert_same_steps(const Metrics& actual, const Metrics& expected, double relative = 1e-4);

/// A folder with text.txt to train on, and config.json for a very small Llama with dropout.
struct Workspace : TemporaryFolder {
  /// `train` with `flags`, and with the flags of a run of four steps where they leave one out.
  static std::string command(const std::string& flags = "");

  Workspace();

  /// The program must succeed, with nothing on its standard error. Returns its output.
  std::string run(const std::string& arguments) const;
  /// Runs `command(flags)`. Returns the steps of this run alone.
  Metrics train(const std::string& flags = "") const;
  Metrics metrics() const;
  /// Zero before the first.
  int64_t last_step() const;
  /// The program must fail with one short message that has each of `parts`.
  void assert_refused(const std::string& arguments, const Strings& parts) const;
  /// The sorted names in a subfolder, but for its record of outputs, separated by spaces.
  std::string list(const fs::path& name) const;
};

int64_t occurrences(std::string_view text, std::string_view part);

}  // namespace tessera::testing
