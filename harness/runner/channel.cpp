#include "harness/runner/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

namespace firstdiff {
namespace {

constexpr int kPollMilliseconds = 50;
constexpr uint64_t kMaxBytes = uint64_t{1} << 36;  // beyond this, the stream is garbage

bool send_all(int socket, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) bytes = bytes.subspan(sent);
  }
  return true;
}

bool receive_all(int socket, std::span<std::byte> bytes, const std::function<bool(bool)>& keep_waiting) {
  while (!bytes.empty()) {
    const ssize_t got = recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) return false;
    if (got > 0) bytes = bytes.subspan(got);
    pollfd waiting{socket, POLLIN, 0};
    const bool idle = got < 0 && poll(&waiting, 1, kPollMilliseconds) == 0;
    if (!keep_waiting(idle)) return false;
  }
  return true;
}

}  // namespace

bool send_message(int socket, MessageKind kind, const std::string& text, std::span<const std::byte> data) {
  const std::array<uint64_t, 3> head{static_cast<uint64_t>(kind), text.size(), data.size()};
  const std::string front = std::string(reinterpret_cast<const char*>(head.data()), sizeof(head)) + text;
  return send_all(socket, std::as_bytes(std::span(front))) && send_all(socket, data);
}

std::optional<Message> receive_message(int socket, const std::function<bool(bool)>& keep_waiting) {
  const auto fill = [&](auto& container) {
    return receive_all(socket, std::as_writable_bytes(std::span(container)), keep_waiting);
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
