#include "reference/traced/graph.h"

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>

namespace firstdiff::reference::traced {
namespace {

constexpr double kZero = 0;

class OperandWriter {
 public:
  explicit OperandWriter(size_t nodes) : nodes_(nodes) {}

  void append(const double* addresses, Index count, Index stride) {
    for (Index i = 0; i < count;) {
      const double first = addresses[i * stride];
      const int node = node_of(first);
      const bool goes_on = i + 1 < count && node_of(addresses[(i + 1) * stride]) == node;
      const double step = goes_on ? addresses[(i + 1) * stride] - first : 0;
      Index length = 1;
      for (double next = first + step; i + length < count && addresses[(i + length) * stride] == next;
           next += step)
        ++length;
      // A long step may have led into another node.
      while (node_of(addresses[(i + length - 1) * stride]) != node) --length;
      append(node, static_cast<int64_t>(first) - (int64_t{node} << kOffsetBits), length,
             static_cast<int64_t>(step));
      i += length;
    }
  }

  Operand operand;

 private:
  int node_of(double address) const {
    if (!(address >= 0 && address < static_cast<double>(nodes_ << kOffsetBits)))
      throw std::invalid_argument("a tensor holds something other than addresses");
    return static_cast<int>(static_cast<int64_t>(address) >> kOffsetBits);
  }

  void append(int node, int64_t first, int64_t count, int64_t step) {
    if (!operand.runs.empty()) {
      Operand::Run& last = operand.runs.back();
      const int64_t gap = last.count == 1 ? first - last.first : last.step;
      if (operand.sources[last.source] == node && first == last.first + gap * last.count &&
          (count == 1 || step == gap)) {
        last.step = static_cast<int32_t>(gap);
        last.count += static_cast<uint32_t>(count);
        return;
      }
    }
    const auto [place, fresh] = places_.try_emplace(node, operand.sources.size());
    if (fresh) operand.sources.push_back(node);
    operand.runs.push_back({place->second, static_cast<uint32_t>(first), static_cast<uint32_t>(count),
                            static_cast<int32_t>(step)});
  }

  size_t nodes_;
  std::map<int, uint32_t> places_;
};

template <class Visit>
void for_each_source(const Node& node, Visit visit) {
  for (const Operand& operand : node.operands) std::ranges::for_each(operand.sources, visit);
}

}  // namespace

Place::Place(std::string part_text, std::string source_text)
    : part(std::move(part_text)),
      source(std::move(source_text)),
      without{part + " has only its second operand", part + " has only its first operand",
              "the step starts from a zero state, as if " + part + " had been zero for all earlier tokens",
              "the step starts from a zero state: " + part + " reads zeros for the tokens before it"} {}

Operand Operand::of(const double* addresses, std::span<const Index> shape, std::span<const Index> strides,
                    size_t nodes) {
  // Axes that follow each other in memory are walked as one.
  std::vector<std::pair<Index, Index>> axes{{1, 0}};
  Index size = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    size *= shape[i];
    if (shape[i] == 1) continue;
    if (axes.back().first == 1 || axes.back().second == shape[i] * strides[i]) {
      axes.back() = {axes.back().first * shape[i], strides[i]};
    } else {
      axes.emplace_back(shape[i], strides[i]);
    }
  }
  const auto [length, stride] = axes.back();
  axes.pop_back();
  OperandWriter writer(nodes);
  for (Index line = 0; line * length < size; ++line) {
    Index offset = 0, rest = line;
    for (auto axis = axes.rbegin(); axis != axes.rend(); rest /= (axis++)->first)
      offset += rest % axis->first * axis->second;
    writer.append(addresses + offset, length, stride);
  }
  writer.operand.size = size;
  writer.operand.columns = shape.empty() ? 1 : shape.back();
  writer.operand.runs.shrink_to_fit();
  return std::move(writer.operand);
}

Graph::Graph(Index first_position, Index count) : position(first_position), tokens(count) {
  add({.rows = 1,
       .columns = 1,
       .place = std::make_shared<Place>("zero", ""),
       .data = {{DType::f64, {1}, std::as_bytes(std::span(&kZero, 1))}}});
}

int Graph::add(Node node) {
  node.is_static = node.op != Op::lookup && node.op != Op::copy && !node.is_state();
  for_each_source(node, [&](int source) { node.is_static = node.is_static && nodes_[source].is_static; });
  if (node.is_static) node.key = -1;
  for (Operand& operand : node.operands) {
    if (node.is_by_token()) operand.columns = operand.size / tokens;
    for (const Operand::Run& run : operand.runs) {
      const Node& source = nodes_[operand.sources[run.source]];
      const int64_t last = run.first + int64_t{run.step} * (run.count - 1);
      if (std::max<int64_t>(run.first, last) >= source.rows * source.columns)
        throw std::invalid_argument("an address is past the end of its node");
    }
  }
  const int number = static_cast<int>(nodes_.size());
  if (node.is_by_token()) by_key_[node.key] = number;
  nodes_.push_back(std::move(node));
  return number;
}

void Graph::finish() {
  std::vector<bool> live(nodes_.size());
  for (int n = static_cast<int>(nodes_.size()) - 1; n >= 0; --n) {
    Node& node = nodes_[n];
    if (!live[n] && !node.is_fork() && (node.stages.empty() || node.op == Op::load)) {
      node.operands = {};
      continue;
    }
    for_each_source(node, [&](int source) {
      live[source] = true;
      nodes_[source].uses += nodes_[source].block == node.block ? 1 : 0;
    });
    blocks_.resize(std::max<size_t>(blocks_.size(), node.block + 1));
    blocks_[node.block].push_back(n);
  }
  for (std::vector<int>& block : blocks_) {
    std::ranges::reverse(block);
    find_owners(block);
    find_loops(block);
  }
}

std::span<const int> Graph::block(int index) const {
  return index < std::ssize(blocks_) ? std::span(blocks_[index]) : std::span<const int>();
}

int Graph::find(int key) const {
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? -1 : found->second;
}

// What leads only to a state goes with the next stage.
void Graph::find_owners(std::span<const int> block) {
  std::map<int, int> first_reader;
  const auto last =
      std::find_if(block.rbegin(), block.rend(), [&](int n) { return nodes_[n].is_activation(); });
  if (last == block.rend()) return;
  int next = *last;
  for (auto each = block.rbegin(); each != block.rend(); ++each) {
    Node& node = nodes_[*each];
    if (node.is_activation()) first_reader[*each] = next = *each;
    const auto reader = first_reader.find(*each);
    node.owner = nodes_[reader == first_reader.end() ? next : reader->second].stages.front();
    if (reader == first_reader.end()) continue;
    for_each_source(node, [&](int source) {
      int& known = first_reader.try_emplace(source, reader->second).first->second;
      known = std::min(known, reader->second);
    });
  }
}

void Graph::find_loops(std::span<const int> block) {
  std::map<int, std::set<Stage>> reads, feeds;  // by node
  for (const int n : block) {
    if (nodes_[n].op == Op::load) reads[n] = {nodes_[n].stages.front()};
    for_each_source(nodes_[n], [&](int source) {
      if (const auto found = reads.find(source); found != reads.end())
        reads[n].insert(found->second.begin(), found->second.end());
    });
  }
  // One state may feed another, a step later. Each round follows one more such step.
  std::map<Stage, std::set<Stage>> later;
  for (bool grew = !reads.empty(); grew;) {
    grew = false;
    for (auto each = block.rbegin(); each != block.rend(); ++each) {
      Node& node = nodes_[*each];
      std::set<Stage>& fed = feeds[*each];
      if (node.op == Op::store) {
        fed = later[node.stages.front()];
        fed.insert(node.stages.front());
      }
      if (node.op == Op::load && later[node.stages.front()] != fed) {
        later[node.stages.front()] = fed;
        grew = true;
      }
      for_each_source(node, [&](int source) { feeds[source].insert(fed.begin(), fed.end()); });
      node.in_loop = std::ranges::any_of(reads[*each], [&](Stage state) { return fed.contains(state); });
    }
  }
}

}  // namespace firstdiff::reference::traced
