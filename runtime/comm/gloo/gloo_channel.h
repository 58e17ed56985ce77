#pragma once

#include <atomic>

#include <tessera/runtime/comm/c10d_backend.h>

namespace tessera::detail {

/// Gloo's connection to a member has failed. That is usually a symptom of another failure, which
/// the job's hub may know.
struct LostConnection : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Swaps bytes among a group's members with Gloo's sends, on the calling thread.
///
/// Gloo aborts the process when a message is longer than its receiver expects, but accepts a
/// shorter one. So a first message of bounded size carries the call, with the data if that fits,
/// and longer data follows only once the calls agree. Gloo's own collectives would allow no such
/// check.
class GlooChannel {
 public:
  using Bytes = std::span<std::byte>;

  /// Where to receive a member's bytes. If `data` is null, the channel provides a buffer.
  struct Room {
    std::byte* data = nullptr;
    int64_t size = 0;
  };

  explicit GlooChannel(Membership members);
  ~GlooChannel();

  const Membership& members() const { return members_; }
  void connect();
  void close();

  /// Sends each member its bytes, and returns where each member's bytes for this rank now are. They
  /// stay there until the next call. Without `call`, the members must already have agreed.
  std::vector<const std::byte*> trade(const Call* call, const std::vector<Bytes>& sent,
                                      const std::vector<Room>& rooms);
  /// A scratch buffer. It is valid until `release`, as are those that `trade` provides, and is then
  /// reused.
  std::byte* borrow(int64_t bytes);
  void release() { borrowed_ = 0; }
  /// For any thread: the ranks that the channel is waiting for.
  Ranks awaited() const;

 private:
  struct Post {
    int64_t member;
    Bytes bytes;
  };

  void agree(const Call& call, const std::vector<Bytes>& sent);
  void transfer(const std::vector<Post>& receives, const std::vector<Post>& sends);
  std::byte* box(const at::Tensor& boxes, int64_t member) const;

  Membership members_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  /// The most bytes of data that fit in the first message, behind the `Call`.
  int64_t capacity_;
  at::Tensor inboxes_;
  at::Tensor outboxes_;
  std::vector<at::Tensor> scratch_;
  size_t borrowed_ = 0;
  std::atomic<int64_t> awaited_ = -1;
};

}  // namespace tessera::detail
