#include "harness/runner/channel.h"

#include <array>

#include "core/platform/process.h"

namespace firstdiff {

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
  if (!fill(head) || head[0] > static_cast<uint64_t>(MessageKind::failed) || head[1] > kMostMessageBytes ||
      head[2] > kMostMessageBytes) {
    return std::nullopt;
  }
  Message message{static_cast<MessageKind>(head[0]), std::string(head[1], ' '),
                  std::make_unique_for_overwrite<std::byte[]>(head[2]), head[2]};
  const std::span data(message.buffer.get(), message.size);
  if (!fill(message.text) || !fill(data)) return std::nullopt;
  return message;
}

}  // namespace firstdiff
