#include "harness/trace/arranged.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "core/text.h"

namespace firstdiff {
namespace {

class SentFile : public SentTrace {
 public:
  SentFile(std::shared_ptr<const Trace> trace, const Mapping& mapping) : trace_(std::move(trace)) {
    header = trace_->header();
    shows_order = false;
    std::map<TensorId, Joint> joints;  // one that is ignored has no parts
    for (const auto& [key, shape] : trace_->shapes()) {
      const auto [found, fresh] = joints.try_emplace(key.id);
      try {
        if (fresh && !mapping.ignores(name_of(key.id))) found->second = mapping.tensors(name_of(key.id));
      } catch (const InputError& error) {
        throw InputError(trace_->file(), error.what());
      }
      if (found->second.parts.empty()) continue;
      tensors.push_back({key.event, key.seq, found->second, shape});
      keys_.push_back(key);
    }
  }

  std::unique_ptr<Reader> reader() const override { return std::make_unique<FileReader>(*this); }
  std::filesystem::path file(std::optional<int> event) const override { return trace_->file(event); }
  InputError refusal(size_t i, const std::string& cause) const override {
    return {file(keys_[i].event), fmt::format("step {}: {}", header.events[keys_[i].event].step, cause)};
  }

 private:
  struct FileReader : Reader {
    explicit FileReader(const SentFile& file) : keys(file.keys_), own(file.trace_->reader()) {}

    TensorView values(size_t tensor, int64_t first, int64_t count) override {
      last = own->read_rows(keys[tensor], 1, first, count);
      return last.view();
    }
    std::optional<std::vector<Trace::Rows>> changed_rows(size_t tensor, int64_t width) override {
      return own->changed_rows(keys[tensor], width);
    }

    const std::vector<TensorKey>& keys;
    std::unique_ptr<Trace::Reader> own;
    Tensor last;
  };

  std::shared_ptr<const Trace> trace_;
  std::vector<TensorKey> keys_;
};

// The parts of a joined tensor of some shape.
class Parts {
 public:
  Parts(const Joint& joint, const Shares& shares, const Shape& shape) : groups_(joint.groups) {
    std::vector<std::string> names;
    for (const TensorId id : joint.parts) {
      parts_.push_back(&shares.at(id));
      width_ += parts_.back()->stage.width();
      names.push_back(fmt::format("{} of {}", parts_.back()->stage.width(), name_of(id)));
    }
    int64_t row = 1;
    for (auto axis = shape.rbegin(); axis != shape.rend() && row < width_; ++axis) row *= *axis;
    if (shape.size() == 1 ? row % width_ != 0 : row != width_) {
      throw InputError(fmt::format("a joined tensor has shape {}, where each row should have {} channels: {}",
                                   to_string(shape), width_, fmt::join(names, ", ")));
    }
    rows_ = element_count(shape) / width_;
    columns_of_part(parts_, groups_, parts_.size());
  }

  Shape shape(size_t part) const { return {rows_, parts_[part]->stage.width()}; }
  Tensor take(const TensorView& joined, size_t part) const {
    return take_columns(joined, width_, columns_of_part(parts_, groups_, part));
  }
  // Values of the flattened part.
  Tensor take(const Layout::Values& joined, size_t part, int64_t first, int64_t count) const {
    return values_among_rows(parts_[part]->stage.width(), first, count, [&](int64_t row, int64_t rows) {
      return take(joined(row * width_, rows * width_), part);
    });
  }

 private:
  int groups_;
  std::vector<const Share*> parts_;
  int64_t width_ = 0, rows_ = 0;
};

// Puts pairs that are in the other order into the model's.
Tensor with_pairs_in_order(const Tensor& tensor, const RotarySpan& span) {
  std::vector<Columns> from{{0, span.first}};
  for (int64_t i = 0; i < 2 * span.pairs; ++i) {
    const int64_t source =
        span.order == Pairs::halves ? 2 * (i % span.pairs) + i / span.pairs : i / 2 + i % 2 * span.pairs;
    from.push_back({span.first + source, 1});
  }
  const int64_t end = span.first + 2 * span.pairs;
  from.push_back({end, span.period - end});
  Tensor ordered = take_columns(tensor.view(), span.period, from);
  ordered.shape = tensor.shape;
  return ordered;
}

}  // namespace

int SentTrace::tokens_of(const SentTensor& tensor) const {
  const Op& op = header.events[tensor.event].op;
  const auto piece = std::ranges::find(op.pieces, tensor.seq, &Piece::seq);
  return op.kind == OpKind::eval && piece != op.pieces.end() ? static_cast<int>(piece->tokens.size()) : 0;
}

std::shared_ptr<const SentTrace> as_sent(std::shared_ptr<const Trace> trace, const Mapping& mapping) {
  return std::make_shared<SentFile>(std::move(trace), mapping);
}

std::vector<NamedPart> as_recorded(const Mapping& mapping, const std::string& name, const TensorView& value) {
  std::vector<NamedPart> all;
  if (mapping.ignores(name)) return all;
  const Schema* table = mapping.model().table;
  const Joint joint = mapping.tensors(name);
  if (joint.parts.size() == 1) {
    TensorView& tensor = all.emplace_back(NamedPart{name_of(joint.parts[0]), value}).value;
    // The recorder would refuse a shape that shows the declared order.
    if (table && !mapping.layout.axes_of(table->at(joint.parts[0])).empty())
      tensor.shape = {element_count(value.shape)};
    return all;
  }
  Shares shares;
  for (const TensorId id : joint.parts) shares.emplace(id, share_of(*table, table->at(id)).value());
  const Parts parts(joint, shares, value.shape);
  for (size_t i = 0; i < joint.parts.size(); ++i) {
    const auto copy = std::make_shared<Tensor>(parts.take(value, i));
    all.push_back({name_of(joint.parts[i]), copy->view(), copy});
  }
  return all;
}

std::vector<Layout> layouts_of(const SentTrace& sent, const SentTensor& tensor, const OwnLayout& layout,
                               const Shares& shares) {
  std::optional<Parts> parts;
  if (tensor.joint.parts.size() > 1) parts.emplace(tensor.joint, shares, tensor.shape);
  std::vector<Layout> all;
  for (const TensorId id : tensor.joint.parts) {
    const StageInfo& stage = shares.at(id).stage;
    const AxisOrder order = layout.axes_of(stage);
    Shape shape = parts ? parts->shape(all.size()) : tensor.shape;
    if (!order.empty() && (parts || !sent.shows_order)) shape = {element_count(shape)};
    all.emplace_back(stage, shape, sent.tokens_of(tensor), order);
  }
  return all;
}

Shares whole_shares(const SentTrace& sent, const Schema* table, std::optional<TensorId> only) {
  Shares shares;
  for (const SentTensor& tensor : sent.tensors) {
    if (!table || (only && std::ranges::count(tensor.joint.parts, *only) == 0)) continue;
    for (const TensorId id : tensor.joint.parts) {
      if (!shares.contains(id)) shares.emplace(id, share_of(*table, table->at(id)).value());
    }
  }
  return shares;
}

ArrangedTrace::ArrangedTrace(std::shared_ptr<const SentTrace> sent, const Mapping& mapping, Shares shares)
    : sent_(std::move(sent)), shares_(std::move(shares)) {
  header_ = sent_->header;
  for (const auto& [id, share] : shares_) {
    const std::optional<Pairs> pairs = mapping.layout.pairs_of(id.stage);
    if (!pairs) continue;
    const RotarySpans& spans = mapping.model().rotary();
    const auto span = spans.find(id);
    if (span == spans.end() || span->second.order == *pairs) continue;
    if (share.stage.width() % span->second.period != 0) {
      throw InputError(sent_->file(), fmt::format("this rank has a part of a head of {}, so its rotary pairs "
                                                  "cannot be put in order",
                                                  name_of(id)));
    }
    permuted_.insert(*span);
  }
  for (size_t i = 0; i < sent_->tensors.size(); ++i) {
    try {
      add(i, mapping);
    } catch (const InputError& error) {
      throw sent_->refusal(i, error.what());
    }
  }
}

void ArrangedTrace::add(size_t index, const Mapping& mapping) {
  const SentTensor& tensor = sent_->tensors[index];
  const std::vector<TensorId>& ids = tensor.joint.parts;
  std::vector<Layout> layouts;
  if (mapping.model().table) {
    if (!std::ranges::all_of(ids, [&](TensorId id) { return shares_.contains(id); })) return;
    layouts = layouts_of(*sent_, tensor, mapping.layout, shares_);
  }
  for (size_t part = 0; part < ids.size(); ++part) {
    const TensorKey key{tensor.event, tensor.seq, ids[part]};
    Entry entry{index, part};
    Shape shape = tensor.shape;
    if (!layouts.empty()) {
      shape = entry.layout.emplace(layouts[part]).shape();
      entry.last_row = mapping.takes_last_row(shares_.at(key.id).stage);
      if (entry.last_row) shape[0] = 1;
    }
    if (!entries_.emplace(key, std::move(entry)).second)
      throw InputError(name_of(key.id) + " is there twice");
    shapes_[key] = std::move(shape);
  }
}

class ArrangedTrace::Arranger : public Reader {
 public:
  explicit Arranger(const ArrangedTrace& trace) : Reader(trace), of_(trace), sent_(trace.sent_->reader()) {}

  std::vector<Rows> changed_rows(const TensorKey& key, int64_t width) override {
    const Entry& entry = of_.entries_.at(key);
    const bool keeps_rows = entry.layout && entry.layout->keeps_rows() && !entry.last_row &&
                            of_.sent_->tensors[entry.tensor].joint.parts.size() == 1 &&
                            width % entry.layout->width() == 0;
    auto known = keeps_rows ? sent_->changed_rows(entry.tensor, width) : std::nullopt;
    return known ? *std::move(known) : Reader::changed_rows(key, width);
  }

 private:
  Tensor read_values(const TensorKey& key, int64_t first, int64_t count) override {
    const Entry& entry = of_.entries_.at(key);
    if (!entry.layout) return Tensor::copy_of(sent_->values(entry.tensor, first, count));
    return values_among_rows(entry.layout->width(), first, count, [&](int64_t row, int64_t rows) {
      Tensor tensor = in_order_of_axes(entry, entry.last_row ? entry.layout->shape()[0] - rows : row, rows);
      const auto span = of_.permuted_.find(key.id);
      if (span != of_.permuted_.end()) tensor = with_pairs_in_order(tensor, span->second);
      return tensor;
    });
  }

  Tensor in_order_of_axes(const Entry& entry, int64_t row, int64_t rows) {
    const SentTensor& sent = of_.sent_->tensors[entry.tensor];
    const Layout::Values whole = [&](int64_t first, int64_t count) {
      return sent_->values(entry.tensor, first, count);
    };
    if (sent.joint.parts.size() == 1) return entry.layout->arrange(whole, row, rows);
    const Parts parts(sent.joint, of_.shares_, sent.shape);
    Tensor taken;
    const auto part = [&](int64_t first, int64_t count) {
      taken = parts.take(whole, entry.part, first, count);
      return taken.view();
    };
    return entry.layout->arrange(part, row, rows);
  }

  const ArrangedTrace& of_;
  std::unique_ptr<SentTrace::Reader> sent_;
};

std::unique_ptr<Trace::Reader> ArrangedTrace::reader() const { return std::make_unique<Arranger>(*this); }

}  // namespace firstdiff
