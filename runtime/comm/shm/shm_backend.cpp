#include <cstring>

#include <tessera/runtime/comm/message_cursor.h>
#include <tessera/runtime/comm/shm/common_memory.h>

namespace tessera::detail {
namespace {

using Cursors = c10::SmallVector<MessageCursor, 2>;

Cursors cursors_over(const std::vector<Message>& messages) {
  Cursors cursors;
  for (const auto& message : messages) {
    cursors.emplace_back(message);
  }
  return cursors;
}

/// Collectives among ranks of one host. They finish before they return: the ranks' own cores do
/// the copying, so there is nothing to overlap with.
class ShmBackend final : public Backend {
 public:
  explicit ShmBackend(ShmChannel channel)
      : channel_(std::move(channel)),
        self_(channel_.members().index),
        size_(std::ssize(channel_.members().ranks)),
        lane_bytes_(channel_.lane_bytes()) {}

  std::string_view name() const override { return "shm"; }

  Completion all_reduce(const Call& call, const Message& input, const Message& output) override {
    MessageCursor source(input);
    MessageCursor target(output);
    // For a short message, every rank reduces all of it. That takes one barrier, where a
    // reduce-scatter and an all-gather take two.
    if (const int64_t most = size_ == 2 ? lane_bytes_ : std::min<int64_t>(lane_bytes_, 4096);
        source.remaining() <= most) {
      in_rounds(
          call, source.remaining(), most, [&] { MessageCursor(source).read(post(), most); },
          [&] { reduce(call, source, target, &ShmBackend::posted_by); });
      return {};
    }
    auto sources = in_shares(source);
    auto targets = in_shares(target);
    in_rounds(
        call, longest(sources), lane_bytes_, [&] { deal(sources, self_); },
        [&] {
          reduce(call, sources[self_], targets[self_], &ShmBackend::dealt_by, post());
          channel_.meet(call);
          collect_posts(targets, lane_bytes_);
        });
    return {};
  }

  Completion all_gather(const Call& call, const Message& input,
                        const std::vector<Message>& outputs) override {
    MessageCursor source(input);
    MessageCursor own = source;
    auto targets = cursors_over(outputs);
    const int64_t step = size_ == 2 ? lane_bytes_ : ShmChannel::kSlotBytes;
    in_rounds(
        call, source.remaining(), step, [&] { source.read(post(), step); },
        [&] {
          collect_posts(targets, step);
          // This rank's own part is copied a round ahead, so that the next round's send finds those
          // bytes in the cache.
          targets[self_].write(own, own.remaining() - source.remaining() + step);
        });
    return {};
  }

  Completion all_gather_to_read(const Call& call, const Message& input, int64_t bytes,
                                OutputsIn outputs_in) override {
    std::vector<CommonMemory::Usage> usages(size_, common_.usage());
    constexpr size_t kUsageBytes = sizeof(CommonMemory::Usage);
    in_rounds(
        call, 0, 1,
        [&] { std::memcpy(channel_.outgoing().data.data(), usages.data(), kUsageBytes); },
        [&] {
          for (int64_t member = 0; member < size_; ++member) {
            std::memcpy(&usages[member], channel_.incoming(member).data.data(), kUsageBytes);
          }
        });
    const auto memory = common_.take(bytes, usages, channel_.members());
    if (!memory.defined()) {
      return Backend::all_gather_to_read(call, input, bytes, outputs_in);
    }
    {
      // The cursor must end before the barrier, since that publishes its streaming stores.
      MessageCursor source(input);
      MessageCursor(outputs_in(memory)[self_]).write(source, source.remaining());
    }
    channel_.meet(call);
    return {};
  }

  Completion reduce_scatter(const Call& call, const std::vector<Message>& inputs,
                            const Message& output) override {
    auto sources = cursors_over(inputs);
    MessageCursor target(output);
    in_rounds(
        call, longest(sources), lane_bytes_, [&] { deal(sources, self_); },
        [&] { reduce(call, sources[self_], target, &ShmBackend::dealt_by); });
    return {};
  }

  Completion all_to_all(const Call& call, const std::vector<Message>& inputs,
                        const std::vector<Message>& outputs) override {
    auto sources = cursors_over(inputs);
    auto targets = cursors_over(outputs);
    in_rounds(
        call, longest(sources), lane_bytes_, [&] { deal(sources); },
        [&] {
          for (int64_t member = 0; member < size_; ++member) {
            targets[member].write(dealt_by(member), lane_bytes_);
          }
        });
    return {};
  }

  Completion send_receive(const Call& call, const std::vector<Message>& sent,
                          const std::vector<Message>& received) override {
    const int64_t other = 1 - self_;
    MessageCursor source(sent[other]);
    MessageCursor target(received[other]);
    in_rounds(
        call, source.remaining(), lane_bytes_,
        [&] { source.read(channel_.lane(other), lane_bytes_); },
        [&] { target.write(channel_.lane(other), lane_bytes_); });
    return {};
  }

 private:
  static int64_t longest(const Cursors& cursors) {
    return std::ranges::max_element(cursors, {}, &MessageCursor::remaining)->remaining();
  }

  /// Splits a message into one part for each member, at multiples of 64 bytes so that no element is
  /// divided.
  Cursors in_shares(MessageCursor& whole) const {
    const int64_t share = (whole.remaining() + 64 * size_ - 1) / (64 * size_) * 64;
    Cursors shares;
    for (int64_t member = 0; member < size_; ++member) {
      shares.push_back(whole.split(share));
    }
    return shares;
  }

  /// Runs rounds of `step` bytes until the longest message of any rank has passed.
  template <typename Send, typename Receive>
  void in_rounds(const Call& call, int64_t extent, int64_t step, Send send, Receive receive) {
    channel_.outgoing().call = call;
    channel_.outgoing().extent = extent;
    for (int64_t done = 0; done == 0 || done < extent; done += step) {
      send();
      channel_.meet(call);
      if (done == 0) {
        c10::SmallVector<Call, 8> calls;
        for (int64_t member = 0; member < size_; ++member) {
          calls.push_back(channel_.incoming(member).call);
          extent = std::max(extent, channel_.incoming(member).extent);
        }
        check_calls_agree(calls, channel_.members());
      }
      receive();
    }
  }

  /// Where this rank writes for all the others to read.
  std::byte* post() {
    return size_ == 2 ? channel_.lane(1 - self_) : channel_.outgoing().data.data();
  }

  const std::byte* posted_by(int64_t member) const {
    return size_ == 2 ? channel_.lane(member) : channel_.incoming(member).data.data();
  }

  const std::byte* dealt_by(int64_t member) const { return channel_.lane(member); }

  void deal(Cursors& sources, int64_t skipped = -1) const {
    for (int64_t member = 0; member < size_; ++member) {
      if (member != skipped) {
        sources[member].read(channel_.lane(member), lane_bytes_);
      }
    }
  }

  void collect_posts(Cursors& targets, int64_t limit) const {
    for (int64_t member = 0; member < size_; ++member) {
      if (member != self_) {
        targets[member].write(posted_by(member), limit);
      }
    }
  }

  /// Reduces what the others have sent in a round with this rank's part, which is read in place.
  void reduce(const Call& call, MessageCursor& own, MessageCursor& target,
              const std::byte* (ShmBackend::*sent_by)(int64_t) const,
              std::byte* copy = nullptr) const {
    c10::SmallVector<const std::byte*, 16> inputs(size_);
    const int64_t length = std::min(target.remaining(), lane_bytes_);
    for (int64_t done = 0; done < length;) {
      const int64_t bytes = std::min(length - done, own.adjacent());
      for (int64_t member = 0; member < size_; ++member) {
        inputs[member] = member == self_ ? own.take(bytes) : (this->*sent_by)(member) + done;
      }
      target.write_reduced(call, inputs, bytes, copy != nullptr ? copy + done : nullptr);
      done += bytes;
    }
  }

  ShmChannel channel_;
  CommonMemory common_;
  int64_t self_;
  int64_t size_;
  int64_t lane_bytes_;
};

}  // namespace

std::unique_ptr<Backend> make_shm_backend(ShmChannel channel) {
  return std::make_unique<ShmBackend>(std::move(channel));
}

}  // namespace tessera::detail
