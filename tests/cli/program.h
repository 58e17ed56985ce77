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
  /// Returns once every rank has ended too.
  Outcome finish();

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
  static constexpr const char* kTrain =
      "train --model config.json --data text.txt --batch 4 "
      "--seq 16 --steps 4 --metrics metrics.jsonl ";
  Workspace();

  /// The program must succeed, with nothing on its standard error. Returns its output.
  std::string run(const std::string& arguments) const;
  /// Runs `kTrain` and then `flags`, which override it. Returns the steps of this run alone.
  Metrics train(const std::string& flags = "") const;
  Metrics metrics() const;
  /// The program must fail with one short message that has each of `parts`.
  void assert_refused(const std::string& arguments, const Strings& parts) const;
  /// The sorted names in a subfolder, separated by spaces.
  std::string list(const fs::path& name) const;
};

int64_t occurrences(std::string_view text, std::string_view part);

}  // namespace tessera::testing
