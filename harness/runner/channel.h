// Messages between the harness and its worker, over a socket.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace firstdiff {

enum class MessageKind : uint64_t {
  // to the worker
  create,  // the fields of fd_config, and when to send states; the data is the model's path
  faults,
  apply,    // an op
  destroy,  // after which create may come again
  quit,
  // from the worker; every request but quit ends with `done` or `failed`
  tensor,
  recomputed,
  did,
  token,
  done,
  failed,  // status and message
};

constexpr uint64_t kMostMessageBytes = uint64_t{1} << 36;  // Beyond this, the stream is taken for garbage.

struct Message {
  std::span<const std::byte> data() const { return {buffer.get(), size}; }

  MessageKind kind = MessageKind::done;
  std::string text;                     // JSON
  std::unique_ptr<std::byte[]> buffer;  // A vector would first fill gigabytes with zeros.
  size_t size = 0;
};

// False if the other side has gone.
bool send_message(int socket, MessageKind kind, const std::string& text,
                  std::span<const std::byte> data = {});

// Nothing if the other side has gone, or `keep_waiting` says no. It is asked often, even while data flows.
std::optional<Message> receive_message(int socket, const std::function<bool(bool idle)>& keep_waiting);

}  // namespace firstdiff
