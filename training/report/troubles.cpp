#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/job/lifeline.h>
#include <tessera/runtime/job/terminal.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>
#include <tessera/training/report/troubles.h>

namespace tessera::detail {

Troubles::Troubles(const World& world, const TrainOptions& options)
    : world_(world),
      options_(options),
      signals_(/*speaks=*/world.rank() == 0 && Lifeline::inherited() < 0) {}

void Troubles::stop(const std::string& cause) {
  must_stop_ = true;
  causes_.push_back(cause);
}

bool Troubles::attempt(const std::function<void()>& action) {
  const auto failure = failure_of(action);
  if (!failure.empty()) {
    stop(failure);
  }
  return failure.empty();
}

void Troubles::output_failed(const std::string& output, const std::string& cause) {
  if (!failed_outputs_.insert(output).second) {
    return;
  }
  causes_.push_back(cause);
  must_stop_ |= options_.export_folder.empty();
  if (!must_stop_ && !is_winding_up_ && world_.rank() == 0) {
    tell_user(fmt::format("Warning: {} The run goes on to make its export.", cause));
  }
}

bool Troubles::write_together(const std::string& output, const std::function<void()>& write) {
  try {
    write();
    return true;
  } catch (const SharedError& error) {
    // After any other error the ranks may be out of step, and can only end.
    output_failed(output, message_of(error));
    return false;
  }
}

void Troubles::pipe_closed() {
  must_stop_ |= !options_.checkpoint.empty();
  output_failed("standard output", "standard output was closed.");
}

std::string Troubles::gather(bool was_cut_short) const {
  auto own = causes_;
  if (const int number = StopSignals::last(); number != 0 && was_cut_short) {
    own.insert(own.begin(), fmt::format("stopped by signal {} ({}).", number, strsignal(number)));
  }
  std::vector<std::string> lines;
  for (const auto& text :
       everyone_in(world_).exchange("end the run", fmt::to_string(fmt::join(own, "\n")))) {
    for (const auto& line : split(text, '\n')) {
      if (!line.empty() && std::ranges::count(lines, line) == 0) {
        lines.push_back(line);
      }
    }
  }
  return fmt::to_string(fmt::join(lines, "\n"));
}

}  // namespace tessera::detail
