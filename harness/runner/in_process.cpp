#include "harness/runner/in_process.h"

#include "core/error.h"
#include "core/interrupt.h"

namespace firstdiff {
namespace {

// Gives an engine's exception the meaning that it has across the C ABI.
[[noreturn]] void rethrow_as_failure() {
  try {
    throw;
  } catch (const Unavailable&) {
    throw;
  } catch (const AdapterError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw Unavailable("out of memory");
  } catch (const NoProgress& error) {
    throw EngineFailure(Cause::no_progress, error.what());
  } catch (const std::exception& error) {
    throw EngineFailure(Cause::engine_error, error.what());
  }
}

}  // namespace

// What the listener throws unwinds through the engine, which may swallow it or turn it into an error of its
// own. So the relay keeps it.
class InProcess::Relay : public Sink {
 public:
  Relay(InProcess& owner, Listener& listener) : owner_(owner), listener_(listener) {}

  void tensor(int seq, TensorId id, const TensorView& value) override { tensor_at(seq, id, value, {}); }
  void tensor_at(int seq, TensorId id, const TensorView& value, const SourceLine& place) override {
    keep_error([&] { listener_.tensor(seq, name_of(id), value, place); });
  }
  void recomputed(int position) override {
    keep_error([&] { listener_.recomputed(position); });
  }
  void did(const Op& op) override {
    send_states(op, true);
    keep_error([&] { listener_.did(op); });
  }
  void token(int32_t token) override {
    keep_error([&] { listener_.token(token); });
  }

  void send_states(const Op& op, bool inner) {
    for (const int seq : owner_.states_.after(op, inner)) owner_.engine_->states(seq, *this);
  }

  void throw_kept_error() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  template <class Call>
  void keep_error(Call call) {
    throw_kept_error();
    try {
      call();
    } catch (...) {
      error_ = std::current_exception();
      throw;
    }
  }

  InProcess& owner_;
  Listener& listener_;
  std::exception_ptr error_;
};

InProcess::InProcess(const EngineMaker& make, const EngineConfig& config, StateSchedule states)
    : states_(std::move(states)) {
  try {
    engine_ = make(config);
  } catch (const InputError&) {
    throw;
  } catch (const std::exception&) {
    rethrow_as_failure();
  }
}

void InProcess::apply(const Op& op, Listener& listener) {
  poll_interrupt();
  Relay relay(*this, listener);
  try {
    engine_->apply(op, relay);
    relay.send_states(op, false);
  } catch (const std::exception&) {
    relay.throw_kept_error();
    rethrow_as_failure();
  }
  relay.throw_kept_error();
}

}  // namespace firstdiff
