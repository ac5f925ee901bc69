#include "python/native/traced.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <variant>

#include "core/error.h"
#include "core/model/model.h"
#include "reference/schema.h"
#include "reference/traced/block.h"
#include "reference/traced/traced.h"

namespace firstdiff::python {
namespace {

namespace traced = reference::traced;
using reference::Index;
using traced::Graph;
using traced::GraphPtr;
using Addresses = py::array_t<double, 0>;

// Its last owner may be any thread.
std::shared_ptr<py::object> shared(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

// As with_python, but Python's InputError becomes ours, which the jobs can add to.
template <class Call>
auto call_tracer(Call call) {
  return with_python([&] {
    try {
      return call();
    } catch (const py::error_already_set& error) {
      if (!error.matches(py::module_::import("firstdiff._errors").attr("InputError"))) throw;
      throw InputError(py::str(error.value()).attr("encode")("utf-8", "replace").cast<std::string>());
    }
  });
}

// The Python object also keeps the data that the nodes point to.
GraphPtr graph_of(py::handle graph) {
  if (graph.is_none()) return nullptr;
  return {shared(py::reinterpret_borrow<py::object>(graph)), graph.cast<const Graph*>()};
}

void let_choose(Graph& graph, py::object trace) {
  graph.with_choices = [trace = shared(std::move(trace))](int block, const auto& choices) {
    return call_tracer([&] { return graph_of((*trace)(block, choices)); });
  };
}

class PythonTracer : public traced::Tracer {
 public:
  explicit PythonTracer(py::object source) : source_(shared(std::move(source))) {}

  GraphPtr whole(const std::vector<int32_t>& tokens, bool narrow) const override {
    return call_tracer([&] { return graph_of(source_->attr("whole")(tokens, narrow)); });
  }

  std::vector<GraphPtr> stepwise(std::span<const Step> steps, bool narrow) const override {
    return call_tracer([&] {
      py::list given;
      for (const Step& step : steps) given.append(py::make_tuple(step.parent, step.tokens));
      std::vector<GraphPtr> graphs;
      for (const py::handle graph : source_->attr("stepwise")(given, narrow))
        graphs.push_back(graph_of(graph));
      return graphs;
    });
  }

 private:
  std::shared_ptr<py::object> source_;
};

traced::Operand operand_of(const Graph& graph, const Addresses& addresses) {
  std::vector<Index> strides(addresses.strides(), addresses.strides() + addresses.ndim());
  for (Index& stride : strides) stride /= static_cast<Index>(sizeof(double));
  return traced::Operand::of(addresses.data(), {addresses.shape(), static_cast<size_t>(addresses.ndim())},
                             strides, graph.size());
}

const traced::Node& node_at(const Graph& graph, int node) {
  if (node < 0 || node >= static_cast<int>(graph.size())) throw py::index_error("no such node");
  return graph[node];
}

// A type's name, a shape, and the bytes; or else quantised weights.
using PlainData = std::tuple<std::string, Shape, py::array_t<uint8_t, py::array::c_style>>;
using Data = std::variant<PlainData, TensorView>;

int add_node(Graph& graph, traced::Op op, traced::Held held, Index rows, Index columns, int block, int key,
             const std::shared_ptr<traced::Place>& place, const std::vector<Addresses>& operands,
             std::vector<double> numbers, const std::vector<Data>& data) {
  traced::Node node{op, held, rows, columns, block, key, place, {}, std::move(numbers)};
  for (const Addresses& addresses : operands) node.operands.push_back(operand_of(graph, addresses));
  for (const Data& each : data) {
    if (const auto* view = std::get_if<TensorView>(&each)) {
      node.data.push_back(*view);
      continue;
    }
    const auto& [type, shape, bytes] = std::get<PlainData>(each);
    node.data.push_back({parse_float_type(type).value(), shape,
                         std::as_bytes(std::span(bytes.data(), static_cast<size_t>(bytes.size())))});
  }
  return graph.add(std::move(node));
}

bool is_static(const Graph& graph, const Addresses& addresses) {
  const auto holds = [&](int node) { return node_at(graph, node).is_static; };
  return addresses.size() == 0 ||
         (holds(static_cast<int>(static_cast<int64_t>(*addresses.data()) >> traced::kOffsetBits)) &&
          std::ranges::all_of(operand_of(graph, addresses).sources, holds));
}

// The node whose value the addresses are, all of it and in order.
std::optional<int> whole_node(const Graph& graph, const Addresses& addresses) {
  const traced::Operand operand = operand_of(graph, addresses);
  if (operand.runs.size() != 1 || (operand.size > 1 && operand.runs[0].step != 1)) return std::nullopt;
  const traced::Node& node = graph[operand.sources[0]];
  return operand.size == node.rows * node.columns ? std::optional(operand.sources[0]) : std::nullopt;
}

}  // namespace

std::shared_ptr<const Reference> open_traced(py::handle host, ModelFacts facts, bool trust_remote_code) {
  return call_tracer([&] {
    const py::object source =
        host.attr("open_source")(py::bytes(facts.path.string()), text(facts.reference), trust_remote_code);
    facts.family = source.attr("family").cast<std::string>();
    facts.schema = parse_schema(source.attr("schema").cast<std::string>(), facts.family);
    facts.vocab = source.attr("vocabulary").cast<int>();
    if (facts.fingerprint.empty()) facts.fingerprint = source.attr("fingerprint")().cast<std::string>();
    const auto followed = source.attr("conventions").cast<std::vector<std::string>>();
    for (const Convention& convention : reference::builtin_conventions()) {
      if (std::ranges::count(followed, convention.name) > 0) facts.conventions.push_back(convention);
    }
    return traced::make_reference(std::move(facts), std::make_shared<PythonTracer>(source));
  });
}

void bind_graphs(py::module_& module) {
  py::enum_<traced::Op> ops(module, "Op");
#define FIRSTDIFF_VALUE(name) ops.value(#name, traced::Op::name);
  FIRSTDIFF_TRACED_OPS(FIRSTDIFF_VALUE)
#undef FIRSTDIFF_VALUE
  py::enum_<traced::Held>(module, "Held")
      .value("narrow", traced::Held::narrow)
      .value("wide", traced::Held::wide)
      .value("exact", traced::Held::exact);
  module.attr("OFFSET_BITS") = traced::kOffsetBits;
  module.def("is_builtin_family", is_builtin_family);
  module.def("common_stages", [] {
    std::vector<std::string_view> names;
    for (const Stage stage : common_stages()) names.push_back(name_of(stage));
    return names;
  });
  py::class_<traced::Place, std::shared_ptr<traced::Place>>(module, "Place")
      .def(py::init<std::string, std::string>());
  py::class_<Graph>(module, "Graph", py::dynamic_attr())
      .def(py::init<Index, Index>())
      .def("add", add_node)
      .def("name",
           [](Graph& graph, int node, const std::vector<std::string>& names) {
             std::vector<Stage> stages(names.size());
             std::ranges::transform(names, stages.begin(), own_stage);
             graph.name(node, std::move(stages));
           })
      .def("finish", &Graph::finish)
      .def("let_choose", let_choose)
      .def("is_static", is_static)
      .def("whole_node", whole_node)
      .def("nodes_in", [](const Graph& graph,
                          const Addresses& addresses) { return operand_of(graph, addresses).sources; })
      .def("evaluate",
           [](const Graph& graph, const Addresses& addresses) {
             const reference::Matrix values = traced::evaluate_static(graph, operand_of(graph, addresses));
             return py::array_t<double>(values.size(), values.data());
           })
      .def("columns", [](const Graph& graph, int node) { return node_at(graph, node).columns; })
      .def("is_by_token", [](const Graph& graph, int node) { return node_at(graph, node).is_by_token(); })
      .def("sources", [](const Graph& graph, int node) {
        std::vector<int> all;
        for (const traced::Operand& operand : node_at(graph, node).operands)
          std::ranges::copy_if(operand.sources, std::back_inserter(all),
                               [&](int n) { return !graph[n].is_static; });
        return all;
      });
}

}  // namespace firstdiff::python
