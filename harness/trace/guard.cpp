#include "harness/trace/guard.h"

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "core/error.h"
#include "core/interrupt.h"
#include "core/platform/machine.h"
#include "core/platform/signals.h"

namespace firstdiff {
namespace {

// The outcome comes by the socket as well, since a host that ignores SIGCHLD gets no exit status.
struct Envelope {
  enum Kind : uint32_t { began, message, ended, threw } kind;
  uint32_t size;
};

constexpr size_t kLargestMessage = 64 << 20;
constexpr size_t kBatchBytes = 1 << 15;  // Each write wakes the listener, so messages go in batches.

}  // namespace

std::optional<Mishap> Guard::listen(const Send& receive) {
  const auto fill = [&](std::span<std::byte> bytes) {
    return platform::receive_all(process_.socket(), bytes, [](bool) {
      poll_interrupt();
      return true;
    });
  };
  Envelope envelope{};
  const auto head = std::as_writable_bytes(std::span(&envelope, 1));
  if (!fill(head))
    throw InputError(program_, "this part of firstdiff " + process_.stop().how + " before it read anything");
  std::string text;
  while (fill(head) && envelope.size <= kLargestMessage) {
    text.resize(envelope.size);
    if (!fill(std::as_writable_bytes(std::span(text)))) break;
    if (envelope.kind == Envelope::ended) return std::nullopt;
    if (envelope.kind != Envelope::message) return Mishap{text};
    receive(text);
  }
  return Mishap();
}

int serve_as_guard(double seconds, size_t bytes, const std::function<void(const Send&)>& work) {
  if (!platform::adopt_parent_socket()) {
    std::fputs("firstdiff starts this program itself\n", stderr);
    return 2;
  }
  std::string batch;
  const auto post = [&](Envelope::Kind kind, std::string_view text) {
    const Envelope envelope{kind, static_cast<uint32_t>(text.size())};
    batch.append(reinterpret_cast<const char*>(&envelope), sizeof envelope).append(text);
    if (kind != Envelope::message || batch.size() >= kBatchBytes) {
      if (!platform::send_all(platform::kParentSocket, std::as_bytes(std::span(batch)))) std::_Exit(1);
      batch.clear();
    }
    platform::limit_cpu_time(seconds);
  };
  platform::crash_quietly();
  platform::limit_new_memory(bytes);
  post(Envelope::began, {});
  try {
    work([&](std::string_view message) { post(Envelope::message, message); });
    post(Envelope::ended, {});
  } catch (const std::bad_alloc&) {
    return 1;
  } catch (const std::exception& error) {
    post(Envelope::threw, error.what());
  }
  return 0;
}

}  // namespace firstdiff
