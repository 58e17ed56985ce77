#include <tessera/runtime/comm/message_cursor.h>

namespace tessera::detail {
namespace {

class DryBackend final : public Backend {
 public:
  explicit DryBackend(int64_t member) : member_(member) {}

  std::string_view name() const override { return "dry run"; }

  Completion all_reduce(const Call& /*call*/, const Message& /*input*/,
                        const Message& /*output*/) override {
    return {};
  }
  Completion all_gather(const Call& call, const Message& input,
                        const std::vector<Message>& outputs) override {
    // Small inputs are copied, since later shapes may depend on gathered counts. Large outputs must
    // stay untouched, so that they take no memory.
    constexpr int64_t kMostBytes = 128 << 10;
    // Ranks compare values by a gather that names no mesh axis, and there they must seem to agree.
    const bool is_comparison = call.axis[0] == 0;
    for (int64_t member = 0; member < std::ssize(outputs); ++member) {
      if (is_comparison || (member == member_ && byte_size(input) <= kMostBytes)) {
        MessageCursor source(input);
        MessageCursor(outputs[member])
            .write(source, std::min(byte_size(input), byte_size(outputs[member])));
      }
    }
    return {};
  }
  Completion reduce_scatter(const Call& /*call*/, const std::vector<Message>& /*inputs*/,
                            const Message& /*output*/) override {
    return {};
  }
  Completion all_to_all(const Call& /*call*/, const std::vector<Message>& /*inputs*/,
                        const std::vector<Message>& /*outputs*/) override {
    return {};
  }
  Completion send_receive(const Call& /*call*/, const std::vector<Message>& /*sent*/,
                          const std::vector<Message>& /*received*/) override {
    return {};
  }

 private:
  int64_t member_;
};

}  // namespace

std::unique_ptr<Backend> make_dry_backend(int64_t member) {
  return std::make_unique<DryBackend>(member);
}

}  // namespace tessera::detail
