#include <ATen/record_function.h>
#include <nlohmann/json.hpp>

#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/io/file.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/trace.h>

namespace tessera {
namespace {

struct Event {
  std::string name;
  double start;
  double duration;
  uint64_t thread;
  bool is_collective;
};

struct Span final : at::ObserverContext {
  std::optional<double> start;
  bool is_op = false;
};

std::mutex events_mutex;
std::vector<Event> events;
thread_local int open_ops = 0;

double microseconds() {
  return std::chrono::duration<double, std::micro>(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

std::unique_ptr<at::ObserverContext> begin_span(const at::RecordFunction& function) {
  auto span = std::make_unique<Span>();
  span->is_op = function.scope() == at::RecordScope::FUNCTION;
  if (!span->is_op || open_ops++ == 0) {
    span->start = microseconds();
  }
  return span;
}

void end_span(const at::RecordFunction& function, at::ObserverContext* context) {
  const auto& span = *static_cast<Span*>(context);
  open_ops -= span.is_op ? 1 : 0;
  if (span.start) {
    // Drops this prefix, since viewers truncate long names, and all backward ops would look alike.
    constexpr std::string_view kBackward = "autograd::engine::evaluate_function: ";
    const std::string name = function.name();
    const std::scoped_lock lock(events_mutex);
    events.push_back({name.substr(name.starts_with(kBackward) ? kBackward.size() : 0), *span.start,
                      microseconds() - *span.start, function.threadId(),
                      !span.is_op && name.starts_with("tessera::")});
  }
}

/// Every rank's text, joined, as bytes in one collective.
std::string gather_text(detail::Group& group, std::string text) {
  const auto lengths = group.share({std::ssize(text)});
  if (group.size() == 1) {
    return text;
  }
  const auto as_message = [](std::string& bytes) {
    return detail::Message{at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
  };
  std::vector<std::string> texts(group.size());
  std::vector<detail::Message> outputs;
  for (int64_t member = 0; member < group.size(); ++member) {
    texts[member].resize(lengths[member][0]);
    outputs.push_back(as_message(texts[member]));
  }
  group.all_gather({}, as_message(text), outputs)();
  return fmt::format("{}", fmt::join(texts, ",\n"));
}

}  // namespace

Trace::Trace()
    : callback_(at::addGlobalCallback(
          at::RecordFunctionCallback(begin_span, end_span)
              .scopes({at::RecordScope::FUNCTION, at::RecordScope::USER_SCOPE}))) {
  record(false);
}

Trace::~Trace() {
  at::removeCallback(callback_);
  events.clear();
}

void Trace::record(bool enabled) {
  (enabled ? at::reenableCallback : at::disableCallback)(callback_);
}

void Trace::write(const World& world, const std::filesystem::path& path) {
  record(false);
  std::string text = nlohmann::json{{"ph", "M"},
                                    {"name", "process_name"},
                                    {"pid", world.rank()},
                                    {"args", {{"name", fmt::format("rank {}", world.rank())}}}}
                         .dump();
  for (const auto& event : events) {
    text += ",\n" + nlohmann::json{{"ph", "X"},
                                   {"name", event.name},
                                   {"cat", event.is_collective ? "collective" : "compute"},
                                   {"ts", event.start},
                                   {"dur", event.duration},
                                   {"pid", world.rank()},
                                   {"tid", event.thread}}
                        .dump();
  }
  text = gather_text(detail::everyone_in(world), std::move(text));
  detail::on_first_rank(world, "write a trace", [&] {
    detail::write_synced(path, "{\"traceEvents\": [\n" + text + "\n]}\n");
  });
}

}  // namespace tessera
