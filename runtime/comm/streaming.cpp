#include <algorithm>
#include <cstring>

#include <tessera/runtime/comm/streaming.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tessera::detail {
namespace {

constexpr int64_t kLineBytes = 64;

}  // namespace

void copy_streaming(std::byte* destination, const std::byte* source, int64_t bytes) {
  int64_t done = 0;
#if defined(__x86_64__)
  // Streaming helps only with whole cache lines, so the unaligned ends use `memcpy`.
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(destination) % kLineBytes);
  done = std::min(bytes, (kLineBytes - offset) % kLineBytes);
  std::memcpy(destination, source, done);
  for (; done + kLineBytes <= bytes; done += kLineBytes) {
    __builtin_prefetch(source + done + 32 * kLineBytes);
    for (int64_t part = 0; part < kLineBytes; part += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(destination + done + part),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + done + part)));
    }
  }
#endif
  std::memcpy(destination + done, source + done, bytes - done);
}

void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace tessera::detail
