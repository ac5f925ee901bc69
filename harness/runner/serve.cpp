#include "harness/runner/serve.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/platform/process.h"
#include "core/platform/signals.h"
#include "core/plugin.h"
#include "harness/runner/channel.h"
#include "harness/runner/driver.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

using nlohmann::json;

constexpr int kMaxRank = 8;

void reply(MessageKind kind, const json& text, std::span<const std::byte> data = {}) {
  const std::string header = text.dump(-1, ' ', false, json::error_handler_t::replace);
  if (send_message(platform::kParentSocket, kind, header, data)) return;
  // Had the worker read those bytes itself, it would have crashed, and so it does.
  if (errno == EFAULT) {
    std::fputs("firstdiff: a tensor's data is not in readable host memory\n", stderr);
    platform::raise_memory_fault();
  }
  end_worker();
}

std::string text_or(const char* text, const char* otherwise) { return text ? text : otherwise; }

class Server {
 public:
  explicit Server(const fd_plugin& plugin) : plugin_(plugin) {}

  json handle(const Message& message) {
    const MessageKind kind = message.kind;
    const json request = json::parse(message.text);
    if (kind == MessageKind::faults) return text_or(plugin_.faults ? plugin_.faults() : nullptr, "[]");
    if (kind == MessageKind::create) {
      model_.assign(reinterpret_cast<const char*>(message.buffer.get()), message.size);
      return create(request);
    }
    if (kind == MessageKind::destroy) {
      if (plugin_.destroy) plugin_.destroy(engine_);
      return nullptr;
    }
    const Op op = op_from_json(request, "the step");
    require(plugin_.apply(engine_, AbiOp(op).get(), &sink_));
    send_states(op, false);
    return nullptr;
  }

 private:
  void require(int status) const {
    if (status != FD_OK) fail_request(status, text_or(plugin_.last_error(), "the engine gave no reason"));
  }

  json create(const json& request) {
    const std::string fault = request["fault"];
    const auto steps_in = [&](const char* key) {
      return Ranges(request[key].get<std::vector<Ranges::Run>>());
    };
    states_ = StateSchedule(request["states_every"], request["steps"], steps_in("kept_steps"),
                            steps_in("start_steps"));
    const std::vector<std::string> options = request["options"];
    const std::vector<const char*> option_list = c_strings(options);
    const fd_config config{sizeof(fd_config),
                           model_.c_str(),
                           request["precision"],
                           request["sequences"],
                           request["context"],
                           request["taps"].get<bool>(),
                           fault.empty() ? nullptr : fault.c_str(),
                           request["fault_layer"],
                           option_list.data()};
    require(plugin_.create(&config, &engine_));
    const fd_info* info = plugin_.info(engine_);
    if (!info || info->size < offsetof(fd_info, conventions) + sizeof(info->conventions)) {
      fail_request(FD_BAD_INPUT, "the plugin's fd_info lacks a required field");
    }
    std::vector<std::string> conventions;
    for (const char* const* name = info->conventions; name && *name; ++name) conventions.emplace_back(*name);
    return {{"conventions", conventions},
            {"name", text_or(info->name, "unnamed engine")},
            {"device", text_or(info->device, "")},
            {"kernels", info->kernels},
            {"precision", text_or(info->precision, "{}")},
            {"capabilities", info->capabilities},
            {"max_rollback", info->max_rollback}};
  }

  void send_states(const Op& op, bool inner) {
    if (!plugin_.states) return;
    for (const int seq : states_.after(op, inner)) require(plugin_.states(engine_, seq, &sink_));
  }

  static void on_tensor(void*, const fd_tensor* t, const char* file, int32_t line) {
    const std::string stage = text_or(t->stage, "");
    const std::string name =
        t->layer == kNoLayer ? stage : "layers." + std::to_string(t->layer) + "." + stage;
    if (t->dtype < FD_F32 || t->dtype > FD_F64 || t->rank < 0 || t->rank > kMaxRank) {
      fail_request(FD_ERROR, name + " was sent with an impossible type or rank");
    }
    const Shape shape(t->shape, t->shape + t->rank);
    int64_t bytes = byte_size(static_cast<DType>(t->dtype), 1);
    for (const int64_t extent : shape) {
      if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes))
        fail_request(FD_ERROR, name + " was sent with an impossible shape");
    }
    if (bytes > 0 && !t->data) fail_request(FD_ERROR, name + " was sent with no data");
    if (static_cast<uint64_t>(bytes) > kMostMessageBytes) {
      fail_request(FD_UNAVAILABLE, name + " has shape " + to_string(shape) + ", over the limit of " +
                                       std::to_string(kMostMessageBytes >> 30) +
                                       " GiB for one tensor; use shorter steps");
    }
    reply(MessageKind::tensor, {t->seq, name, t->dtype, shape, text_or(file, ""), line},
          {static_cast<const std::byte*>(t->data), static_cast<size_t>(bytes)});
  }

  static void on_did(void* server, const fd_op* abi) {
    try {
      // An older plugin may have copied its request, with a size that is more than its own struct has.
      fd_op unpadded{};
      std::memcpy(&unpadded, abi, offsetof(fd_op, pad_side));
      const Op op = from_abi(unpadded);
      static_cast<Server*>(server)->send_states(op, true);
      reply(MessageKind::did, op_to_json(op));
    } catch (const std::bad_alloc&) {
      fail_request(FD_UNAVAILABLE, "out of memory");
    } catch (const std::exception& error) {
      fail_request(FD_ERROR, std::string("the engine reported an impossible operation: ") + error.what());
    }
  }

  const fd_plugin& plugin_;
  std::string model_;
  fd_engine* engine_ = nullptr;
  StateSchedule states_;
  const fd_sink sink_{.size = sizeof(fd_sink),
                      .context = this,
                      .tensor = [](void* server, const fd_tensor* t) { on_tensor(server, t, nullptr, 0); },
                      .recomputed = [](void*, int32_t position) { reply(MessageKind::recomputed, position); },
                      .did = on_did,
                      .token = [](void*, int32_t token) { reply(MessageKind::token, token); },
                      .tensor_at = on_tensor};
};

void die_with_harness() {
  std::thread([] {
    platform::await_parents_end();
    end_worker();
  }).detach();
}

// An uncaught std::bad_alloc would abort, as a crash does. Any thread may throw one, so no message can be
// sent. The worker ends by SIGKILL instead, as it does when the kernel finds no memory for it.
void die_of_bad_alloc() {
  static const std::terminate_handler otherwise = std::set_terminate([] {
    try {
      if (const std::exception_ptr thrown = std::current_exception()) std::rethrow_exception(thrown);
    } catch (const std::bad_alloc&) {
      end_worker();
    } catch (...) {
      otherwise();
    }
    otherwise();
  });
}

}  // namespace

void start_worker() {
  if (!platform::adopt_parent_socket()) {
    std::fputs("firstdiff starts this program itself\n", stderr);
    std::_Exit(2);
  }
  die_of_bad_alloc();
  die_with_harness();
}

void serve(const fd_plugin& plugin) noexcept {
  Server server(plugin);
  for (;;) {
    const auto request = receive_message(platform::kParentSocket, [](bool) { return true; });
    if (!request || request->kind == MessageKind::quit) return;
    const json result = server.handle(*request);
    std::fflush(nullptr);
    reply(MessageKind::done, result);
  }
}

void fail_request(int status, const std::string& message) {
  std::fflush(nullptr);
  reply(MessageKind::failed, {{"status", status}, {"message", message}});
  end_worker();
}

void end_worker() {
  std::fflush(nullptr);
  platform::end_own_group();
}

}  // namespace firstdiff
