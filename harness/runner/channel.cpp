#include "harness/runner/channel.h"

#include <array>

#include "core/platform/process.h"

namespace firstdiff {
namespace {

constexpr uint64_t kMaxBytes = uint64_t{1} << 36;  // beyond this, the stream is garbage

}  // namespace

bool send_message(int socket, MessageKind kind, const std::string& text, std::span<const std::byte> data) {
  const std::array<uint64_t, 3> head{static_cast<uint64_t>(kind), text.size(), data.size()};
  const std::string front = std::string(reinterpret_cast<const char*>(head.data()), sizeof(head)) + text;
  return platform::send_all(socket, std::as_bytes(std::span(front))) && platform::send_all(socket, data);
}

std::optional<Message> receive_message(int socket, const std::function<bool(bool)>& keep_waiting) {
  const auto fill = [&](auto& container) {
    return platform::receive_all(socket, std::as_writable_bytes(std::span(container)), keep_waiting);
  };
  std::array<uint64_t, 3> head{};
  if (!fill(head) || head[0] > static_cast<uint64_t>(MessageKind::failed) || head[1] > kMaxBytes ||
      head[2] > kMaxBytes) {
    return std::nullopt;
  }
  Message message{static_cast<MessageKind>(head[0]), std::string(head[1], ' '),
                  std::vector<std::byte>(head[2])};
  if (!fill(message.text) || !fill(message.data)) return std::nullopt;
  return message;
}

}  // namespace firstdiff
