// Lets the plugin read a context that another program makes and drives, with one sequence. These functions
// are private to firstdiff: python/firstdiff/_llama_cpp_reader.py calls them, for llama-cpp-python.
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "harness/adapters/llama/reader.h"

namespace firstdiff::llama {
namespace {

// Takes a tensor's name, and its values in f16 or else in f32.
using Receive = void (*)(const char* name, int32_t is_f16, int32_t rank, const int64_t* shape,
                         const void* data);

class Receiver : public Sink {
 public:
  explicit Receiver(Receive receive) : receive_(receive) {}

  void tensor(int, TensorId id, const TensorView& value) override {
    const bool is_f16 = value.dtype == DType::f16;
    const Tensor copy = Tensor::from_values(is_f16 ? DType::f16 : DType::f32, value.shape, value.values());
    receive_(name_of(id).c_str(), is_f16, static_cast<int32_t>(value.shape.size()), value.shape.data(),
             copy.view().bytes.data());
  }

 private:
  Receive receive_;
};

// The text of the last call: its result, or why it failed.
std::string& reply() {
  static std::string text;
  return text;
}

// Returns an fd_status.
template <class Call>
int32_t replying(Call call) noexcept {
  try {
    call();
    return FD_OK;
  } catch (const InputError& error) {
    reply() = error.what();
    return FD_BAD_INPUT;
  } catch (const AdapterError& error) {
    reply() = error.what();
    return FD_ADAPTER_ERROR;
  } catch (const std::exception& error) {
    reply() = error.what();
    return FD_ERROR;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The folder of the llama.cpp whose headers the plugin was built with. It can read no other's contexts.
const char* firstdiff_llama_libraries() { return FIRSTDIFF_LLAMA_LIBRARY_DIR; }

const char* firstdiff_llama_reply() { return reply().c_str(); }

// Call it before the context is made from `params`, to which it adds the callback. The reply is JSON.
int32_t firstdiff_llama_attach(const char* file, llama_model* weights, llama_context_params* params,
                               int32_t taps, int32_t read_graph, int32_t read_state, Reader** attached) {
  return replying([&] {
    Settings settings = settings_in(*params);
    settings.read_graph = read_graph != 0;
    settings.read_state = read_state != 0;
    const EngineConfig config{.model = file, .context = static_cast<int>(params->n_ctx), .taps = taps != 0};
    auto reader = std::make_unique<Reader>(load_model_without_fingerprint(file), *weights, config, settings);
    params->cb_eval = reader->taps() ? Taps::callback : nullptr;
    params->cb_eval_user_data = reader->taps();
    reply() = nlohmann::json{{"precision", nlohmann::json::parse(reader->precision())},
                             {"conventions", reader->conventions()},
                             {"gpu", reader->gpu()}}
                  .dump();
    *attached = reader.release();
  });
}

// Sends the activations of the decode call that has just run these tokens, but not its logits.
int32_t firstdiff_llama_activations(Reader* reader, const int32_t* tokens, int32_t count, Receive receive) {
  return replying([&] {
    Receiver sink(receive);
    if (reader->taps())
      reader->taps()->send({{0, Tokens(tokens, tokens + count)}}, std::vector<Evaluated>(count), sink);
  });
}

int32_t firstdiff_llama_states(const Reader* reader, llama_context* context, Receive receive) {
  return replying([&] {
    Receiver sink(receive);
    reader->send_states(*context, 0, sink);
  });
}

void firstdiff_llama_detach(Reader* reader) { delete reader; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace firstdiff::llama
