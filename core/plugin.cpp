#include "core/plugin.h"

#include <algorithm>
#include <cstddef>

#include "core/error.h"
#include "core/text.h"

struct fd_engine {
  std::unique_ptr<firstdiff::Engine> engine;
  firstdiff::EngineInfo info;
  std::vector<const char*> conventions;
  fd_info abi_info;  // points into `info`
};

namespace firstdiff {
namespace {

EngineFactory factory = nullptr;
std::string fault_list;
std::string last_error;

class AbiSink : public Sink {
 public:
  explicit AbiSink(const fd_sink& sink) : sink_(sink) {}

  void tensor(int seq, TensorId id, const TensorView& value) override { tensor_at(seq, id, value, {}); }
  void tensor_at(int seq, TensorId id, const TensorView& value, const SourceLine& place) override {
    const fd_tensor tensor{sizeof(fd_tensor),
                           seq,
                           id.layer,
                           name_of(id.stage).data(),
                           static_cast<int32_t>(value.dtype),
                           static_cast<int32_t>(value.shape.size()),
                           value.shape.data(),
                           value.bytes.data()};
    fd_tap_at(place.file.c_str(), place.line, &sink_, &tensor);
  }
  void recomputed(int position) override { sink_.recomputed(sink_.context, position); }
  void did(const Op& op) override { sink_.did(sink_.context, AbiOp(op).get()); }
  void token(int32_t token) override { sink_.token(sink_.context, token); }

 private:
  const fd_sink& sink_;
};

// No exception crosses the ABI.
template <class Call>
int32_t guarded(Call call) noexcept {
  const auto fail = [](const char* why, fd_status status) {
    last_error = why;
    return status;
  };
  try {
    call();
    return FD_OK;
  } catch (const InputError& error) {
    return fail(error.what(), FD_BAD_INPUT);
  } catch (const Unavailable& error) {
    return fail(error.what(), FD_UNAVAILABLE);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", FD_UNAVAILABLE);
  } catch (const AdapterError& error) {
    return fail(error.what(), FD_ADAPTER_ERROR);
  } catch (const NoProgress& error) {
    return fail(error.what(), FD_NO_PROGRESS);
  } catch (const std::exception& error) {
    return fail(error.what(), FD_ERROR);
  } catch (...) {
    return fail("unknown exception", FD_ERROR);
  }
}

int32_t create(const fd_config* config, fd_engine** out) {
  return guarded([&] {
    auto handle = std::make_unique<fd_engine>();
    EngineConfig settings{
        config->model,     static_cast<DType>(config->precision), config->sequences,  config->context,
        config->taps != 0, config->fault ? config->fault : "",    config->fault_layer};
    for (const char* const* option = config->options; option && *option; ++option) {
      const std::string text = *option;
      const size_t equals = std::min(text.find('='), text.size());
      settings.options[text.substr(0, equals)] = text.substr(std::min(equals + 1, text.size()));
    }
    handle->engine = factory(settings);
    const EngineInfo& info = handle->info = handle->engine->info();
    handle->conventions = c_strings(info.conventions);
    handle->abi_info = {sizeof(fd_info),   info.name.c_str(),         info.device.c_str(),
                        info.kernels,      info.precision.c_str(),    info.capabilities,
                        info.max_rollback, handle->conventions.data()};
    *out = handle.release();
  });
}

int32_t apply(fd_engine* handle, const fd_op* op, const fd_sink* abi_sink) {
  AbiSink sink(*abi_sink);
  return guarded([&] { handle->engine->apply(from_abi(*op), sink); });
}

int32_t states(fd_engine* handle, int32_t seq, const fd_sink* abi_sink) {
  AbiSink sink(*abi_sink);
  return guarded([&] { handle->engine->states(seq, sink); });
}

}  // namespace

const fd_plugin* export_plugin(EngineFactory create_engine, std::string faults) {
  factory = create_engine;
  fault_list = std::move(faults);
  static const fd_plugin plugin{
      .size = sizeof(fd_plugin),
      .abi_version = FD_ABI_VERSION,
      .create = create,
      .apply = apply,
      .states = states,
      .info = [](fd_engine* handle) -> const fd_info* { return &handle->abi_info; },
      .destroy = [](fd_engine* handle) { delete handle; },
      .last_error = [] { return last_error.c_str(); },
      .faults = [] { return fault_list.c_str(); },
  };
  return &plugin;
}

void refuse_options(const EngineConfig& config) {
  if (config.options.empty()) return;
  throw InputError("this engine takes no options, so not " + quote(config.options.begin()->first));
}

std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), &std::string::c_str);
  return pointers;
}

AbiOp::AbiOp(const Op& op) {
  for (const Piece& piece : op.pieces) {
    seqs_.push_back(piece.seq);
    lengths_.push_back(static_cast<int32_t>(piece.tokens.size()));
    tokens_.insert(tokens_.end(), piece.tokens.begin(), piece.tokens.end());
  }
  op_ = {.size = sizeof(fd_op),
         .kind = static_cast<int32_t>(op.kind),
         .seq = op.seq,
         .source = op.source,
         .count = op.count,
         .pieces = static_cast<int32_t>(seqs_.size()),
         .piece_seqs = seqs_.data(),
         .piece_lengths = lengths_.data(),
         .tokens = tokens_.data(),
         .stops = static_cast<int32_t>(op.stop.size()),
         .stop_tokens = op.stop.data(),
         .name = op.name.empty() ? nullptr : op.name.c_str(),
         .pad_side = op.padding.side,
         .pad_width = op.padding.width};
}

Op from_abi(const fd_op& op) {
  if (op.kind < FD_OP_EVAL || op.kind > FD_OP_GENERATE) {
    throw std::invalid_argument("unknown operation " + std::to_string(op.kind));
  }
  Op result{static_cast<OpKind>(op.kind), op.seq, op.source, op.count};
  const int32_t* next = op.tokens;
  for (int i = 0; i < op.pieces; ++i) {
    result.pieces.push_back({op.piece_seqs[i], Tokens(next, next + op.piece_lengths[i])});
    next += op.piece_lengths[i];
  }
  result.stop.assign(op.stop_tokens, op.stop_tokens + op.stops);
  if (op.name) result.name = op.name;
  if (op.size >= offsetof(fd_op, pad_width) + sizeof(op.pad_width) && op.pad_side != FD_PAD_NONE)
    result.padding = {op.pad_side == FD_PAD_LEFT ? Padding::left : Padding::right, op.pad_width};
  return result;
}

}  // namespace firstdiff
