#include <tessera/dtensor/comm/message_cursor.h>
#include <tessera/dtensor/comm/reduce_kernel.h>
#include <tessera/dtensor/comm/shm_channel.h>

namespace tessera::detail {
namespace {

constexpr int64_t kSlotBytes = ShmChannel::kSlotBytes;

std::vector<MessageCursor> cursors_over(const std::vector<Message>& messages) {
  return {messages.begin(), messages.end()};
}

/// Collectives among ranks of one host. They finish before they return: the ranks' own cores do
/// the copying, so there is nothing to overlap with.
class ShmBackend final : public Backend {
 public:
  explicit ShmBackend(ShmChannel channel)
      : channel_(std::move(channel)),
        ranks_(channel_.members().ranks),
        self_(channel_.members().index),
        size_(std::ssize(ranks_)),
        lane_bytes_(kSlotBytes / size_ / 64 * 64) {}

  std::string_view name() const override { return "shm"; }

  Completion all_reduce(const Call& call, const Message& input, const Message& output) override {
    MessageCursor source(input);
    MessageCursor own = source;
    MessageCursor target(output);
    // With many ranks, each reduces one lane and shares it, in place of reading every slot whole.
    const bool in_lanes = size_ > 2 && source.remaining() > 4096;
    const int64_t step = in_lanes ? lane_bytes_ * size_ : kSlotBytes;
    in_rounds(
        call, source.remaining(), step, [&](std::byte* slot) { source.read(slot, step); },
        [&] {
          in_lanes ? reduce_in_lanes(call, target) : reduce_into(call, target, 0, step, own);
        });
    return {};
  }

  Completion all_gather(const Call& call, const Message& input,
                        const std::vector<Message>& outputs) override {
    MessageCursor source(input);
    auto targets = cursors_over(outputs);
    in_rounds(
        call, source.remaining(), kSlotBytes,
        [&](std::byte* slot) { source.read(slot, kSlotBytes); },
        [&] { collect(targets, 0, kSlotBytes); });
    return {};
  }

  Completion reduce_scatter(const Call& call, const std::vector<Message>& inputs,
                            const Message& output) override {
    auto sources = cursors_over(inputs);
    MessageCursor target(output);
    in_rounds(
        call, longest(sources), lane_bytes_, [&](std::byte* slot) { deal(sources, slot, self_); },
        [&] { reduce_into(call, target, self_ * lane_bytes_, lane_bytes_, sources[self_]); });
    return {};
  }

  Completion all_to_all(const Call& call, const std::vector<Message>& inputs,
                        const std::vector<Message>& outputs) override {
    auto sources = cursors_over(inputs);
    auto targets = cursors_over(outputs);
    in_rounds(
        call, longest(sources), lane_bytes_, [&](std::byte* slot) { deal(sources, slot); },
        [&] { collect(targets, self_ * lane_bytes_, lane_bytes_); });
    return {};
  }

 private:
  using Pointers = c10::SmallVector<const std::byte*, 16>;

  static int64_t longest(const std::vector<MessageCursor>& cursors) {
    return std::ranges::max_element(cursors, {}, &MessageCursor::remaining)->remaining();
  }

  /// Runs rounds of `step` bytes until the longest message of any rank has passed.
  template <typename Send, typename Receive>
  void in_rounds(const Call& call, int64_t extent, int64_t step, Send send, Receive receive) {
    channel_.outgoing().call = call;
    channel_.outgoing().extent = extent;
    for (int64_t done = 0; done == 0 || done < extent; done += step) {
      send(channel_.outgoing().data.data());
      channel_.meet(call);
      if (done == 0) {
        c10::SmallVector<Call, 8> calls;
        for (int64_t member = 0; member < size_; ++member) {
          calls.push_back(channel_.incoming(member).call);
          extent = std::max(extent, channel_.incoming(member).extent);
        }
        check_calls_agree(calls, ranks_);
      }
      receive();
    }
  }

  /// Fills each member's lane of this rank's slot.
  void deal(std::vector<MessageCursor>& sources, std::byte* slot, int64_t skipped = -1) const {
    for (int64_t member = 0; member < size_; ++member) {
      if (member != skipped) {
        sources[member].read(slot + member * lane_bytes_, lane_bytes_);
      }
    }
  }

  void collect(std::vector<MessageCursor>& targets, int64_t offset, int64_t limit) const {
    for (int64_t member = 0; member < size_; ++member) {
      targets[member].write(channel_.incoming(member).data.data() + offset, limit);
    }
  }

  Pointers slots_at(int64_t offset) const {
    Pointers pointers;
    for (int64_t member = 0; member < size_; ++member) {
      pointers.push_back(channel_.incoming(member).data.data() + offset);
    }
    return pointers;
  }

  /// Reduces one range of the others' slots with this rank's part, which is read in place.
  void reduce_into(const Call& call, MessageCursor& target, int64_t offset, int64_t limit,
                   MessageCursor& own) const {
    for (int64_t done = 0; done < limit && target.remaining() > 0;) {
      const int64_t bytes = std::min({target.remaining(), limit - done, own.adjacent()});
      auto inputs = slots_at(offset + done);
      inputs[self_] = own.take(bytes);
      target.write_reduced(call, inputs, bytes);
      done += bytes;
    }
    target.finish_writing();
  }

  void reduce_in_lanes(const Call& call, MessageCursor& target) {
    const int64_t bytes = std::min(target.remaining(), lane_bytes_ * size_);
    const int64_t lane = (bytes + 64 * size_ - 1) / (64 * size_) * 64;
    reduce_arrays(channel_.outgoing().data.data(), slots_at(self_ * lane),
                  std::clamp<int64_t>(bytes - self_ * lane, 0, lane), call.dtype, call.op);
    channel_.meet(call);
    for (const auto* reduced : slots_at(0)) {
      target.write(reduced, lane);
    }
  }

  ShmChannel channel_;
  Ranks ranks_;
  int64_t self_;
  int64_t size_;
  int64_t lane_bytes_;
};

}  // namespace

std::unique_ptr<Backend> make_shm_backend(ShmChannel channel) {
  return std::make_unique<ShmBackend>(std::move(channel));
}

}  // namespace tessera::detail
