#include "harness/runner/worker.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/interrupt.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

using Clock = std::chrono::steady_clock;
using Killer = platform::Process::Killer;
using nlohmann::json;

constexpr double kLoadingFactor = 10;
constexpr std::chrono::seconds kTimeToQuit(5);

[[noreturn]] void throw_status(const json& failed) {
  const int status = failed.at("status");
  const std::string why = failed.at("message");
  if (status == FD_UNAVAILABLE) throw Unavailable(why);
  if (status == FD_ADAPTER_ERROR) throw AdapterError(why);
  throw EngineFailure(status == FD_NO_PROGRESS ? Cause::no_progress : Cause::engine_error, why);
}

// The most tokens that an engine may run for a step, or in generate, for its first token.
int64_t tokens_to_run(const Op& op, int context) {
  if (op.kind == OpKind::rollback) return context;  // It may run again all that it keeps.
  int64_t longest = op.padding.width;
  for (const Piece& piece : op.pieces) longest = std::max<int64_t>(longest, std::ssize(piece.tokens));
  return longest * std::ssize(op.pieces);
}

}  // namespace

Worker::Worker(const std::vector<std::string>& command, double timeout, bool grows)
    : process_(command), timeout_(timeout), grows_(grows) {}

// A worker that is idle gets a moment to end by itself, in which Python runs its exit handlers.
Worker::~Worker() {
  if (!destroyed_ || !send_message(process_.socket(), MessageKind::quit, "")) return;
  const auto deadline = Clock::now() + kTimeToQuit;
  receive_message(process_.socket(), [&](bool) { return !process_.has_ended() && Clock::now() < deadline; });
}

void Worker::request(MessageKind kind, const json& text, double seconds, const std::string& data) {
  started_ = Clock::now();
  allowed_ = seconds;
  destroyed_ = false;
  // If it has gone, `next` says why.
  send_message(process_.socket(), kind, text.dump(-1, ' ', false, json::error_handler_t::replace),
               std::as_bytes(std::span(data)));
}

Message Worker::next() {
  bool late = false, ended = false;
  auto message = receive_message(process_.socket(), [&](bool idle) {
    poll_interrupt();
    late = std::chrono::duration<double>(Clock::now() - started_).count() > allowed_;
    if (late || (idle && ended)) return false;
    if (idle) ended = process_.has_ended();  // a child of the engine's may still hold the socket
    return true;
  });
  if (message) return *std::move(message);
  const auto [how, killer] = process_.stop();
  if (late) throw EngineFailure(Cause::hang, fmt::format("the engine did not finish within {} s", allowed_));
  if (killer != Killer::none) {
    throw Unavailable("its process " + how +
                      (killer == Killer::forced ? ", as happens when memory runs out" : ", from outside"));
  }
  throw EngineFailure(Cause::crash, "the engine " + how);
}

json Worker::load(MessageKind kind, const json& text, const std::string& data) {
  request(kind, text, kLoadingFactor * timeout_, data);
  const Message message = next();
  json reply = json::parse(message.text);
  if (message.kind == MessageKind::done) return reply;
  if (reply.at("status") == FD_BAD_INPUT) throw InputError(reply.at("message").get<std::string>());
  throw_status(reply);
}

EngineInfo Worker::create(const EngineConfig& config, const StateSchedule& states) {
  context_ = config.context;
  std::vector<std::string> options;
  options.reserve(config.options.size());
  for (const auto& [key, value] : config.options) options.push_back(fmt::format("{}={}", key, value));
  const json settings{{"precision", static_cast<int>(config.precision)},
                      {"sequences", config.sequences},
                      {"context", config.context},
                      {"taps", config.taps},
                      {"states_every", states.capture().states_every},
                      {"kept_steps", states.capture().steps.runs()},
                      {"start_steps", states.capture().starts.runs()},
                      {"steps", states.steps_left()},
                      {"fault", config.fault},
                      {"fault_layer", config.fault_layer},
                      {"options", options}};
  const json info = load(MessageKind::create, settings, config.model);
  const int kernels = info.at("kernels");
  if (kernels < FD_ON_CPU || kernels > FD_EMULATED)
    throw InputError("the plugin's fd_info has an unknown value of `kernels`");
  return {info.at("name"),       info.at("device"),       static_cast<fd_kernels>(kernels),
          info.at("precision"),  info.at("capabilities"), info.at("max_rollback"),
          info.at("conventions")};
}

std::string Worker::faults() { return load(MessageKind::faults, nullptr); }

void Worker::destroy() {
  load(MessageKind::destroy, nullptr);
  destroyed_ = true;
}

void Worker::apply(const Op& op, Listener& listener) {
  const int64_t shares = grows_ ? (tokens_to_run(op, context_) + kTokensInTimeout - 1) / kTokensInTimeout : 1;
  request(MessageKind::apply, op_to_json(op), timeout_ * static_cast<double>(std::max<int64_t>(1, shares)));
  for (int tokens = 0;;) {
    const Message message = next();
    const json text = json::parse(message.text);
    const auto heard = Clock::now();
    switch (message.kind) {
      case MessageKind::tensor:
        listener.tensor(text.at(0), text.at(1),
                        {static_cast<DType>(text.at(2).get<int>()), text.at(3), message.data()},
                        {text.at(4), text.at(5)});
        started_ += Clock::now() - heard;  // a slow disk is not the engine's fault
        break;
      case MessageKind::recomputed:
        listener.recomputed(text);
        break;
      case MessageKind::did:
        try {
          listener.did(op_from_json(text, "an operation that the engine reported"));
        } catch (const InputError& error) {
          throw EngineFailure(Cause::engine_error, error.what());
        }
        break;
      case MessageKind::token:
        listener.token(text);
        if (++tokens <= op.count) started_ = Clock::now();
        break;
      case MessageKind::failed:
        throw_status(text);
      default:
        return;
    }
  }
}

}  // namespace firstdiff
