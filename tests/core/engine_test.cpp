// What engines and the harness agree on: the stages, and the C ABI.
#include <gmock/gmock.h>

#include "core/error.h"
#include "core/plugin.h"
#include "reference/schema.h"
#include "tests/support/oracle.h"

namespace firstdiff::test {

namespace {
using testing::ElementsAre;

Schema table_of(const std::string& name) { return reference::schema_of(load_model(oracle(name).model)); }

// What lies between mixer_norm and mixer_out.
std::string mixer_stages(const Schema& table, int layer) {
  std::string names;
  const auto stages = table.layer(layer).subspan(2);
  for (const StageInfo& stage : stages.first(stages.size() - 8))
    names.append(" ").append(name_of(stage.id.stage));
  return names.substr(1);
}

TEST(Stage, NamesRoundTripInOneSpelling) {
  for (const Stage stage : common_stages()) {
    const TensorId id{stage == Stage::embed || stage > Stage::output ? kNoLayer : 12, stage};
    EXPECT_EQ(parse_tensor_name(name_of(id)), id);
  }
  EXPECT_EQ(name_of(TensorId{3, Stage::k_cache}), "layers.3.k_cache");
  for (const char* name : {"layers.1.self_attn.o-proj", "rotary_emb"})
    EXPECT_EQ(name_of(parse_tensor_name(name).value()), name);
  for (const char* name :
       {"", "attn", "layers.", "layers.1", "layers.1.", "layers.01.attn", "layers.-1.embed", "layers.1_attn",
        "layers.1.logits", "layers.99999999999.attn", "layers.1.a/b", "a b", "3rd", "."}) {
    EXPECT_EQ(parse_tensor_name(name), std::nullopt) << name;
  }
}

TEST(Schema, ListsEachMixerInDataflowOrder) {
  const Schema hybrid = table_of("qwen3_5_sharded");
  EXPECT_EQ(mixer_stages(hybrid, 0),
            "qkv_proj z_proj b_proj a_proj conv conv_state scan recurrent_state scan_gated");
  EXPECT_EQ(mixer_stages(hybrid, 3),
            "q_proj k_proj v_proj q_norm k_norm q_rope k_rope k_cache v_cache attn attn_gated");
  EXPECT_EQ(mixer_stages(table_of("qwen2"), 1), "q_proj k_proj v_proj q_rope k_rope k_cache v_cache attn");
  EXPECT_EQ(mixer_stages(table_of("rwkv6qwen2_fast_decay"), 1),
            "shift_state r_proj k_proj v_proj gate_proj log_decay scan recurrent_state scan_gated");
  for (size_t i = 0; i < hybrid.all().size(); ++i)
    EXPECT_EQ(hybrid.order(hybrid.all()[i].id), static_cast<int>(i));
}

TEST(Schema, GivesShapesAndSources) {
  const Schema table = table_of("qwen3_5_sharded");
  EXPECT_THAT(table.at({3, Stage::q_proj}).row, ElementsAre(4, 64));
  EXPECT_EQ(table.at({3, Stage::k_cache}).head_width(), 32);
  EXPECT_EQ(table.at({3, Stage::k_cache}).source, (TensorId{3, Stage::k_rope}));
  EXPECT_EQ(table.at({1, Stage::input}).source, (TensorId{0, Stage::output}));
  EXPECT_EQ(table.at({0, Stage::conv_state}).rows, 3);
  EXPECT_EQ(table.at({0, Stage::conv_state}).width(), 160);
  EXPECT_EQ(table.at({0, Stage::recurrent_state}).rows, 6);
  EXPECT_EQ(table.at({kNoLayer, Stage::logits}).width(), 263);
  EXPECT_EQ(table.find({0, Stage::k_cache}), nullptr);
  EXPECT_EQ(table.find({4, Stage::input}), nullptr);
  EXPECT_THROW(table.at({kNoLayer, Stage::attn}), std::out_of_range);
}

// Echoes each operation, and fails as the model's name or the operation's says.
class FakeEngine : public Engine {
 public:
  explicit FakeEngine(EngineConfig config) : config_(std::move(config)) {
    if (config_.model == "bad") throw InputError("bad model");
    if (config_.model == "gpu") throw Unavailable("no device");
  }
  EngineInfo info() const override {
    return {"fake", config_.fault, FD_EMULATED, "{}", FD_CAN_FORK, config_.context};
  }
  void apply(const Op& op, Sink& sink) override {
    if (op.name == "stuck") throw NoProgress("no token");
    if (op.name == "odd") throw 7;
    sink.did(op);
    sink.recomputed(4);
    sink.token(9);
  }
  void states(int seq, Sink& sink) override {
    sink.tensor(seq, {2, Stage::k_cache},
                Tensor::from_values(config_.precision, {1, 2}, std::vector{0.5, -3.0}).view());
  }

 private:
  EngineConfig config_;
};

class Plugin : public testing::Test {
 protected:
  ~Plugin() override { plugin_->destroy(engine_); }

  int32_t create(const char* model) {
    const fd_config config{sizeof(fd_config), model, FD_BF16, 1, 77, 1, "a-fault", -1};
    return plugin_->create(&config, &engine_);
  }
  int32_t apply(const Op& op) { return plugin_->apply(engine_, AbiOp(op).get(), &sink_); }
  static Plugin& self(void* context) { return *static_cast<Plugin*>(context); }

  static void on_tensor(void* context, const fd_tensor* t) {
    const TensorView view{static_cast<DType>(t->dtype),
                          {t->shape, t->shape + t->rank},
                          {static_cast<const std::byte*>(t->data), 4}};
    EXPECT_EQ(std::tuple(t->seq, t->layer, std::string(t->stage), t->dtype),
              std::tuple(5, 2, "k_cache", FD_BF16));
    self(context).numbers_ = view.values();
  }

  const fd_plugin* plugin_ = export_plugin(
      [](const EngineConfig& config) -> std::unique_ptr<Engine> {
        return std::make_unique<FakeEngine>(config);
      },
      "[1]");
  fd_engine* engine_ = nullptr;
  std::vector<Op> ops_;
  std::vector<double> numbers_;
  const fd_sink sink_{sizeof(fd_sink),
                      this,
                      on_tensor,
                      [](void* context, int32_t position) { self(context).numbers_.push_back(position); },
                      [](void* context, const fd_op* op) { self(context).ops_.push_back(from_abi(*op)); },
                      [](void* context, int32_t token) { self(context).numbers_.push_back(token); }};
};

TEST_F(Plugin, CarriesEverythingAcrossTheAbi) {
  ASSERT_EQ(create("good"), FD_OK);
  EXPECT_STREQ(plugin_->faults(), "[1]");
  const fd_info& about = *plugin_->info(engine_);
  EXPECT_EQ(std::tuple(std::string(about.name), std::string(about.device), about.kernels, about.max_rollback),
            std::tuple("fake", "a-fault", FD_EMULATED, 77));

  const Op ragged{OpKind::generate, 1, 2, 3, {{0, {5, 6, 7}}, {4, {}}, {2, {8}}}, {11, 12}, "prefill"};
  const Op bare{OpKind::reset};
  EXPECT_EQ(apply(ragged), FD_OK);
  EXPECT_THAT(numbers_, ElementsAre(4, 9));
  EXPECT_EQ(apply(bare), FD_OK);
  const Op padded{.pieces = {{0, {5}}}, .padding = {Padding::right, 4}};
  EXPECT_EQ(apply(padded), FD_OK);
  EXPECT_TRUE(ops_ == (std::vector{ragged, bare, padded}));
  const AbiOp whole(padded);
  fd_op older = *whole.get();
  older.size = offsetof(fd_op, pad_side);
  EXPECT_EQ(from_abi(older).padding.side, Padding::none);

  EXPECT_EQ(plugin_->states(engine_, 5, &sink_), FD_OK);
  EXPECT_THAT(numbers_, ElementsAre(0.5, -3));
}

TEST_F(Plugin, TurnsExceptionsIntoStatuses) {
  EXPECT_EQ(create("bad"), FD_BAD_INPUT);
  EXPECT_STREQ(plugin_->last_error(), "bad model");
  EXPECT_EQ(create("gpu"), FD_UNAVAILABLE);
  ASSERT_EQ(create("good"), FD_OK);
  EXPECT_EQ(apply({.name = "stuck"}), FD_NO_PROGRESS);
  EXPECT_EQ(apply({.name = "odd"}), FD_ERROR);
  EXPECT_EQ(apply({.kind = static_cast<OpKind>(99)}), FD_ERROR);
  EXPECT_STREQ(plugin_->last_error(), "unknown operation 99");
}

}  // namespace
}  // namespace firstdiff::test
