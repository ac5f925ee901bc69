// reference::Pass trusts its caller, and would read out of bounds for a wrong shape. So every call from
// Python is first held against the schema.
#include "python/native/reference.h"

#include <fmt/format.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <map>
#include <set>
#include <thread>
#include <variant>

#include "core/error.h"
#include "core/suggest.h"
#include "core/text.h"

namespace firstdiff::python {
namespace {

using namespace pybind11::literals;
using reference::Departure;
using reference::elements;
using reference::Index;
using reference::Matrix;
using reference::Segment;
using reference::Site;

using Array = py::array_t<double, py::array::c_style | py::array::forcecast>;
using SiteName = std::variant<std::string, std::pair<std::string, std::string>>;  // a stage, or also a part

// A Site only points to the text of its part, and the diagnosis keeps sites after their block has returned.
using PartNames = std::set<std::string>;

Matrix matrix_of(const Array& array) {
  if (array.ndim() != 2) throw InputError(fmt::format("a matrix must have 2 axes, not {}", array.ndim()));
  return Matrix::Map(array.data(), array.shape(0), array.shape(1));
}

Parameters parameters_of(const std::optional<Array>& array) {
  return array ? Parameters(array->data(), array->data() + array->size()) : Parameters();
}

Array array_of(const Matrix& matrix) { return Array({matrix.rows(), matrix.cols()}, matrix.data()); }

// `names` are in the order of the enumerators.
template <class Enum>
Enum enumerator_named(const std::string& name, const std::vector<std::string>& names, const char* what) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end())
    throw InputError(fmt::format("{} is not a known {}{}", quote(name), what, suggest(name, names)));
  return static_cast<Enum>(found - names.begin());
}

// A copy of one of a pass's segments.
struct SegmentHandle : Segment {
  size_t index = 0;
};

// A Pass for one call of a block. Python may keep it for longer, so it can be closed.
class PassHandle {
 public:
  // The block must make each of `stages`, with `rows` rows for an activation.
  PassHandle(reference::Pass& pass, const Schema& schema, std::span<const StageInfo> stages, Index rows,
             PartNames& parts)
      : pass_(&pass), schema_(schema), stages_(stages), rows_(rows), parts_(parts) {}

  // Throws what the Pass itself has thrown, even if the block caught that and went on.
  void close() {
    pass_ = nullptr;
    if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
  }

  // A tensor that the block left out would never be compared, and the run could pass without it.
  Matrix result(py::handle returned, size_t segments) {
    for (const StageInfo& stage : stages_) {
      if (made_[stage.id.stage] == (stage.is_state() ? segments : 1)) continue;
      refuse(stage, stage.is_state() ? "the block must write it for every segment, even one with no rows"
                                     : "the schema has it, but the block did not make it");
    }
    if (!returned.is(last_)) refuse(stages_.back(), "the block must return it, as the Pass gave it");
    return matrix_of(returned.cast<Array>());
  }

  std::vector<SegmentHandle> segments() const {
    std::vector<SegmentHandle> all;
    for (const Segment& segment : open().segments()) all.push_back({segment, all.size()});
    return all;
  }

  Array value(const SiteName& name, const Array& array) {
    const Matrix x = matrix_of(array);
    return make(site_of(name), x.rows(), x.cols(), [&](Site site) { return pass_->value(site, x); });
  }

  Array linear(const SiteName& name, const Array& array, const py::object& weights,
               const std::optional<Array>& bias) {
    const Site site = site_of(name);
    Matrix x = matrix_of(array);
    const py::array weight = py::array::ensure(weights, py::array::c_style);  // read where it lies
    const auto type = weight ? parse_float_type(py::str(weight.dtype()).cast<std::string>()) : std::nullopt;
    if (!type || weight.ndim() != 2 || weight.size() == 0)
      refuse(site, "the weight must be a matrix of floating-point numbers");
    const Index outputs = weight.shape(0);
    require_shape(site, "the weight", {outputs, weight.shape(1)}, {outputs, x.cols()});
    const Linear linear{
        {*type,
         {outputs, x.cols()},
         {static_cast<const std::byte*>(weight.data()), static_cast<size_t>(weight.nbytes())}},
        parameters_of(bias)};
    if (bias) require_shape(site, "the bias", {bias->size()}, {outputs});
    // The judge keeps each product's noise under its site.
    if (!products_.insert(site).second) refuse(site, "two products cannot have the same site");
    return make(site, x.rows(), outputs, [&](Site) { return pass_->linear(site, linear, std::move(x)); });
  }

  Array norm(const SiteName& name, const Array& array, const std::optional<Array>& weight, double eps,
             double offset, const std::optional<Array>& bias, bool centred, int group) {
    const Site site = site_of(name);
    const Matrix x = matrix_of(array);
    const Norm norm{
        parameters_of(weight), offset,  eps,
        parameters_of(bias),   centred, group == 0 && !weight ? static_cast<int>(x.cols()) : group};
    if (weight) require_divides(site, "the weight's length", weight->size(), x.cols());
    require_divides(site, "the group", group < 0 ? group : norm.group_size(), x.cols());
    if (bias) require_shape(site, "the bias", {bias->size()}, {std::ssize(norm.weight)});
    return make(site, x.rows(), x.cols(), [&](Site) { return pass_->norm(site, norm, x); });
  }

  Array activate(const SiteName& name, const std::string& function, const Array& array) {
    const auto chosen = enumerator_named<Activation>(
        function, {"identity", "sigmoid", "silu", "softplus", "tanh", "exp", "gelu", "gelu_tanh", "relu"},
        "function");
    const Matrix x = matrix_of(array);
    return make(site_of(name), x.rows(), x.cols(),
                [&](Site site) { return pass_->activate(site, chosen, x); });
  }

  Array add(const SiteName& name, const Array& first, const Array& second) {
    return combine(name, first, second, [&](Site site, auto& a, auto& b) { return pass_->add(site, a, b); });
  }

  Array multiply(const SiteName& name, const Array& first, const Array& second) {
    return combine(name, first, second,
                   [&](Site site, auto& a, auto& b) { return pass_->multiply(site, a, b); });
  }

  Array rotate(const SiteName& name, const Array& array, const Array& frequencies, Index head_size,
               double theta, bool interleaved) {
    const Site site = site_of(name);
    const Matrix x = matrix_of(array);
    require_shape(site, "the input", {x.rows(), x.cols()}, {pass_rows(), x.cols()});
    require_divides(site, "the head size", head_size, x.cols());
    if (frequencies.size() == 0 || 2 * frequencies.size() > head_size)
      refuse(site, "there must be a frequency for each pair of a head's channels that turns");
    const Rope rope{parameters_of(frequencies), theta, interleaved};
    return make(site, x.rows(), x.cols(), [&](Site) { return pass_->rotate(site, rope, head_size, x); });
  }

  Array inner(const SiteName& name, const Array& array) {
    const Site site = part_of(name);
    const Matrix x = matrix_of(array);
    return array_of(released([&] { return pass_->inner(site, x); }));
  }

  Array dot(const SiteName& name, const Array& first, const Array& second, bool transposed) {
    const Site site = site_of(name);
    const Matrix a = matrix_of(first), b = matrix_of(second);
    require_shape(site, "the second factor", {b.rows(), b.cols()},
                  transposed ? Shape{b.rows(), a.cols()} : Shape{a.cols(), b.cols()});
    return array_of(
        released([&] { return transposed ? pass_->dot_transposed(site, a, b) : pass_->dot(site, a, b); }));
  }

  Array causal_softmax(const SiteName& name, const SegmentHandle& handle, const Array& array, Index reach) {
    const Site site = site_of(name);
    const Segment& segment = segment_of(handle);
    const Matrix scores = matrix_of(array);
    require_shape(site, "the scores", {scores.rows(), scores.cols()},
                  {segment.rows, segment.position + segment.rows});
    if (reach < 0) refuse(site, "the reach must be 0 or more");
    return array_of(released([&] {
      Matrix weights = Matrix::Zero(scores.rows(), scores.cols());
      if (segment.rows == 0) return weights;
      const reference::Mask mask = pass_->causal_mask(site.stage, segment, reach);
      for (Index t = 0; t < scores.rows(); ++t) {
        const Index seen = mask.end[t] - mask.begin[t];
        Eigen::RowVectorXd p = Eigen::RowVectorXd::Zero(seen + mask.padding);
        p.head(seen) = scores.row(t).segment(mask.begin[t], seen);
        pass_->softmax(site, elements(p));
        weights.row(t).segment(mask.begin[t], seen) = p.head(seen);
      }
      return weights;
    }));
  }

  std::vector<int> heads(const SiteName& name, int count, int sources, bool tiled) {
    const Site site = site_of(name);
    require_divides(site, "the number of shared heads", sources, count);
    const HeadMap map = released([&] { return pass_->heads(site, {count, sources, tiled}); });
    std::vector<int> read(count);
    for (int head = 0; head < count; ++head) read[head] = map.source(head);
    return read;
  }

  Array parameters(const SiteName& name, const Array& array) {
    const Site site = part_of(name);
    const Parameters values = parameters_of(array);
    if (values.empty()) refuse(site, "there are no values");
    const Index rows = array.ndim() > 1 ? array.shape(0) : 1;
    return array_of(released([&] { return pass_->parameters(site, values, rows); }));
  }

  Array earlier(const SiteName& name, const std::string& tensor) {
    const Site site = part_of(name);
    const std::optional<TensorId> id = parse_tensor_name(tensor);
    const StageInfo* stage = id ? schema_.find(*id) : nullptr;
    if (!stage || !stage->read_later || stage->is_state() || id->layer >= stages_.front().id.layer)
      refuse(site,
             quote(tensor) + " is not an activation of an earlier layer that the schema has as an input");
    return array_of(released([&] { return pass_->earlier(site, *id); }));
  }

  bool departs(const std::string& stage, const std::string& text, const std::string& kind) {
    const Site site = part_of(std::pair(stage, text));
    const auto chosen = enumerator_named<Departure::Kind>(
        kind, {"order", "function", "term", "layout", "mapping", "scale"}, "kind of departure");
    return released([&] { return pass_->departs(site, chosen); });
  }

  Array extend(const std::string& name, const SegmentHandle& handle, const Array& array) {
    const StageInfo& state = state_due(name, handle, false);
    const Segment& segment = segment_of(handle);
    const Matrix x = matrix_of(array);
    require_shape(state.id.stage, "the source", {x.rows(), x.cols()}, {pass_rows(), state.width()});
    ++made_[state.id.stage];
    return array_of(released([&]() -> Matrix {
      if (state.kind == StageKind::cache) return pass_->extend_cache(state.id.stage, segment, x);
      return pass_->extend_window(state.id.stage, segment, x, state.rows);
    }));
  }

  Array load(const std::string& name, const SegmentHandle& handle) {
    const StageInfo& state = state_due(name, handle, true);
    const Segment& segment = segment_of(handle);
    return array_of(
        released([&] { return pass_->load(state.id.stage, segment, state.rows, state.width()); }));
  }

  Array carry(const std::string& name, const Array& array) {
    const Stage state = stage_of(name).id.stage;
    Matrix value = matrix_of(array);
    return array_of(released([&] {
      pass_->rounding().carried(state, elements(value));
      return std::move(value);
    }));
  }

  void store(const std::string& name, const SegmentHandle& handle, const Array& array) {
    const StageInfo& state = state_due(name, handle, true);
    const Segment& segment = segment_of(handle);
    Matrix value = matrix_of(array);
    require_shape(state.id.stage, "the value", {value.rows(), value.cols()}, {state.rows, state.width()});
    ++made_[state.id.stage];
    released([&] { pass_->store(state.id.stage, segment, std::move(value)); });
  }

 private:
  reference::Pass& open() const {
    if (!pass_ || std::this_thread::get_id() != thread_)
      throw std::runtime_error("a Pass works only on its block's thread, until that block returns");
    return *pass_;
  }

  Index pass_rows() const {
    const auto all = open().segments();
    return all.empty() ? 0 : all.back().first + all.back().rows;
  }

  [[noreturn]] void refuse(Site site, const std::string& why) const {
    const std::string tensor = name_of(TensorId{stages_.front().id.layer, site.stage});
    throw InputError(fmt::format("the reference's {}{}: {}", tensor,
                                 site.part.empty() ? "" : fmt::format(" ({})", site.part), why));
  }
  [[noreturn]] void refuse(const StageInfo& stage, const std::string& why) const {
    refuse(stage.id.stage, why);
  }

  void require_shape(Site site, const char* what, const Shape& shape, const Shape& wanted) const {
    if (shape != wanted)
      refuse(site, fmt::format("{} is {}, not {}", what, to_string(shape), to_string(wanted)));
  }
  void require_divides(Site site, const char* what, Index size, Index whole) const {
    if (size <= 0 || whole <= 0 || whole % size != 0)
      refuse(site, fmt::format("{} is {}, which does not divide {}", what, size, whole));
  }

  const StageInfo& stage_of(const std::string& name) const {
    open();
    std::vector<std::string> names;
    for (const StageInfo& stage : stages_) {
      if (name_of(stage.id.stage) == name) return stage;
      names.emplace_back(name_of(stage.id.stage));
    }
    throw InputError(fmt::format("the reference's schema has no {} in the block that ends with {}{}",
                                 quote(name), name_of(stages_.back().id), suggest(name, names)));
  }

  Site site_of(const SiteName& name) {
    if (const auto* stage = std::get_if<std::string>(&name)) return stage_of(*stage).id.stage;
    const auto& [stage, part] = std::get<1>(name);
    return {stage_of(stage).id.stage, *parts_.insert(part).first};
  }

  Site part_of(const SiteName& name) {
    const Site site = site_of(name);
    if (site.part.empty()) refuse(site, "this call makes no tensor, so its site must also name a part");
    return site;
  }

  const Segment& segment_of(const SegmentHandle& handle) const {
    const auto all = open().segments();
    if (handle.index >= all.size() || all[handle.index].id != handle.id)
      throw InputError("the reference used a segment of another Pass");
    return all[handle.index];
  }

  // A segment may continue from the one before, so each state must go through them in their order.
  const StageInfo& state_due(const std::string& name, const SegmentHandle& handle, bool accumulated) {
    const StageInfo& state = stage_of(name);
    if (!state.is_state() || (state.kind == StageKind::accumulated) != accumulated)
      refuse(state, accumulated ? "it is not an accumulated state" : "it is neither a cache nor a window");
    if (made_[state.id.stage] != handle.index)
      refuse(state, "it must be written once for each segment, in their order");
    return state;
  }

  // Calls the Pass without the GIL, since it waits for threads that may be running other blocks.
  template <class Call>
  std::invoke_result_t<Call> released(Call call) {
    try {
      if (thrown_) std::rethrow_exception(thrown_);
      const py::gil_scoped_release unlocked;
      return call();
    } catch (...) {
      thrown_ = std::current_exception();
      throw std::runtime_error("the Pass has failed, and this block cannot go on");
    }
  }

  // For a call that taps its result, which has this shape, if the site is a stage.
  template <class Call>
  Array make(Site site, Index rows, Index columns, Call call) {
    if (columns == 0) refuse(site, "the value has no channels");
    if (site.part.empty()) {
      const StageInfo& stage = schema_.at({stages_.front().id.layer, site.stage});
      if (stage.is_state()) refuse(site, "it is a state, which `extend` or `store` writes");
      require_shape(site, "the value", {rows, columns}, {rows_, stage.width()});
      if (++made_[site.stage] > 1) refuse(site, "the block makes it twice; give the earlier site a part");
    }
    Array result = array_of(released([&] { return call(site); }));
    if (site == Site(stages_.back().id.stage)) last_ = result;
    return result;
  }

  template <class Call>
  Array combine(const SiteName& name, const Array& first, const Array& second, Call call) {
    const Site site = site_of(name);
    const Matrix a = matrix_of(first), b = matrix_of(second);
    require_shape(site, "the second operand", {b.rows(), b.cols()}, {a.rows(), a.cols()});
    return make(site, a.rows(), a.cols(), [&](Site) { return call(site, a, b); });
  }

  reference::Pass* pass_;
  std::thread::id thread_ = std::this_thread::get_id();
  const Schema& schema_;
  std::span<const StageInfo> stages_;
  Index rows_;
  PartNames& parts_;
  std::map<Stage, size_t> made_;  // how many times; for a state, once for each segment
  std::set<Site> products_;
  py::object last_;  // the array that was given for the block's last stage
  std::exception_ptr thrown_;
};

class PythonReference : public Reference {
 public:
  PythonReference(py::object blocks, ModelFacts facts)
      : Reference(std::move(facts)), blocks_(std::move(blocks)) {}
  PythonReference(const PythonReference&) = delete;
  PythonReference& operator=(const PythonReference&) = delete;
  ~PythonReference() override {
    const py::gil_scoped_acquire gil;
    blocks_ = py::object();
  }

  Matrix embed(reference::Pass& pass, std::span<const int32_t> tokens) const override {
    return run(pass, alone(Stage::embed), std::ssize(tokens), [&](const py::object& p) {
      return blocks_.attr("embed")(p, std::vector(tokens.begin(), tokens.end()));
    });
  }
  Matrix layer(reference::Pass& pass, int index, const Matrix& h) const override {
    return run(pass, schema.layer(index), h.rows(),
               [&](const py::object& p) { return blocks_.attr("layer")(p, index, array_of(h)); });
  }
  Matrix final_norm(reference::Pass& pass, const Matrix& h) const override {
    return run(pass, alone(Stage::final_norm), h.rows(),
               [&](const py::object& p) { return blocks_.attr("final_norm")(p, array_of(h)); });
  }
  Matrix head(reference::Pass& pass, const Matrix& x) const override {
    return run(pass, alone(Stage::logits), x.rows(),
               [&](const py::object& p) { return blocks_.attr("head")(p, array_of(x)); });
  }

  void follow(size_t convention, Site site, reference::Edits::Subject subject) const override {
    auto* departure = reference::as<Departure>(subject);
    if (departure && site.part == conventions.at(convention).summary) departure->taken = true;
  }

 private:
  std::span<const StageInfo> alone(Stage stage) const { return {&schema.at({kNoLayer, stage}), 1}; }

  // A Python exception leaves as Unwinding, which nothing in the harness takes for a finding.
  Matrix run(reference::Pass& pass, std::span<const StageInfo> stages, Index rows,
             const std::function<py::object(const py::object&)>& block) const {
    return with_python([&] {
      const py::object p = py::cast(PassHandle(pass, schema, stages, rows, parts_));
      auto& handle = p.cast<PassHandle&>();
      const NoJobs guard;
      py::object returned;
      try {
        returned = block(p);
      } catch (...) {
        handle.close();
        throw;
      }
      handle.close();
      return handle.result(returned, pass.segments().size());
    });
  }

  py::object blocks_;
  mutable PartNames parts_;  // the GIL guards it
};

// What the judge takes for granted, beyond what any schema obeys.
void require_judgeable(const Schema& schema) {
  const auto refuse = [](const std::string& why) { throw InputError("the reference's schema", why); };
  std::vector<Stage> outside;
  for (const StageInfo& stage : schema.all()) {
    const std::string name = name_of(stage.id);
    if (stage.id.layer == kNoLayer) outside.push_back(stage.id.stage);
    if (stage.kind == StageKind::opaque) refuse(name + " is opaque, so it cannot be judged");
    if (stage.is_state() && stage.id.layer == kNoLayer) refuse(name + " must be an activation");
    if (stage.is_state() && stage.kind != StageKind::cache && stage.rows == 0) refuse(name + " has no rows");
    if (stage.chosen > 0) refuse(name + " is a choice, which a Pass in Python cannot make");
    if (stage.kind != StageKind::cache && stage.kind != StageKind::window) continue;
    if (!stage.source || schema.at(*stage.source).width() != stage.width())
      refuse(name + " needs a source whose rows are as wide as its own");
  }
  if (schema.layers() == 0 || schema.embedding().size() != 1 ||
      outside != std::vector{Stage::embed, Stage::final_norm, Stage::logits})
    refuse("it must have embed, then one layer or more, then final_norm and logits, and nothing else");
  for (int layer = 0; layer < schema.layers(); ++layer) {
    const auto stages = schema.layer(layer);
    if (stages.empty() || stages.back().id.stage != Stage::output || stages.back().is_state() ||
        stages.back().width() != schema.hidden())
      refuse(fmt::format("layer {} must end with an output that is as wide as embed", layer));
  }
}

}  // namespace

std::shared_ptr<const Reference> adapt_reference(py::object blocks, ModelFacts facts) {
  require_judgeable(facts.schema);
  facts.vocab = static_cast<int>(facts.schema.at({kNoLayer, Stage::logits}).width());
  return std::make_shared<PythonReference>(std::move(blocks), std::move(facts));
}

void bind_pass(py::module_& module) {
  py::class_<SegmentHandle>(module, "Segment")
      .def_readonly("first", &SegmentHandle::first)
      .def_readonly("rows", &SegmentHandle::rows)
      .def_readonly("position", &SegmentHandle::position);
  py::class_<PassHandle>(module, "Pass")
      .def_property_readonly("segments", &PassHandle::segments)
      .def("value", &PassHandle::value)
      .def("linear", &PassHandle::linear, "site"_a, "x"_a, "weight"_a, "bias"_a = py::none())
      .def("norm", &PassHandle::norm, "site"_a, "x"_a, "weight"_a = py::none(), py::kw_only(), "eps"_a,
           "offset"_a = 0, "bias"_a = py::none(), "centred"_a = false, "group"_a = 0)
      .def("activate", &PassHandle::activate)
      .def("add", &PassHandle::add)
      .def("multiply", &PassHandle::multiply)
      .def("rotate", &PassHandle::rotate, "site"_a, "x"_a, "frequencies"_a, py::kw_only(), "head_size"_a,
           "theta"_a, "interleaved"_a = false)
      .def("inner", &PassHandle::inner)
      .def("dot", &PassHandle::dot, "site"_a, "a"_a, "b"_a, py::kw_only(), "transposed"_a = false)
      .def("causal_softmax", &PassHandle::causal_softmax, "site"_a, "segment"_a, "scores"_a, py::kw_only(),
           "reach"_a = 0)
      .def("heads", &PassHandle::heads, "site"_a, "count"_a, "sources"_a, py::kw_only(), "tiled"_a = false)
      .def("parameters", &PassHandle::parameters)
      .def("earlier", &PassHandle::earlier)
      .def("departs", &PassHandle::departs)
      .def("extend", &PassHandle::extend)
      .def("load", &PassHandle::load)
      .def("carry", &PassHandle::carry)
      .def("store", &PassHandle::store);
}

}  // namespace firstdiff::python
