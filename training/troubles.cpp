#include <tessera/dtensor/comm/lifeline.h>
#include <tessera/dtensor/comm/terminal.h>
#include <tessera/dtensor/comm/together.h>
#include <tessera/dtensor/comm/world_state.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/text.h>
#include <tessera/training/troubles.h>

namespace tessera::detail {

Troubles::Troubles(const World& world, const TrainOptions& options)
    : world_(world),
      options_(options),
      signals_(/*speaks=*/world.rank() == 0 && Lifeline::inherited() < 0) {}

bool Troubles::add(const std::string& cause) {
  // A full disk fails every save, each under another name.
  constexpr size_t kMostCauses = 4;
  const bool is_new = std::ranges::count(causes_, cause) == 0;
  if (is_new && (causes_.size() < kMostCauses || must_stop_ || is_winding_up_)) {
    causes_.push_back(cause);
  }
  return is_new;
}

void Troubles::stop(const std::string& cause) {
  must_stop_ = true;
  add(cause);
}

bool Troubles::attempt(const std::function<void()>& action) {
  const auto failure = failure_of(action);
  if (!failure.empty()) {
    stop(failure);
  }
  return failure.empty();
}

void Troubles::output_failed(const std::string& cause) {
  if (options_.export_folder.empty() || is_winding_up_) {
    stop(cause);
  } else if (add(cause) && world_.rank() == 0) {
    tell_user(fmt::format("Warning: {} The run goes on to make its export.", cause));
  }
}

bool Troubles::write_together(const std::function<void()>& write) {
  try {
    write();
    return true;
  } catch (const SharedError& error) {
    // After any other error the ranks may be out of step, and can only end.
    output_failed(message_of(error));
    return false;
  }
}

void Troubles::pipe_closed() {
  const std::string cause = "standard output was closed.";
  if (options_.checkpoint.empty()) {
    output_failed(cause);
  } else {
    stop(cause);
  }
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
