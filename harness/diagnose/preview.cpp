#include "harness/diagnose/preview.h"

#include <algorithm>

namespace firstdiff {
namespace {

constexpr Index kFewestRows = 4;           // fewer take as long, since the weights must be read all the same
constexpr Index kFewestElements = 2048;    // so that a fit to them is as good as one to all
constexpr Index kLeastSaving = 3;          // all rows over the first ones
constexpr double kPlainlyWrong = 8;        // mean z², of which the right rival leaves at most 2
constexpr double kRuledOutShare = 0.75;    // of the squared error; an explanation may leave 0.25
constexpr double kSameReplayShare = 0.02;  // of that error, by which the short replay may differ

Case first_rows_of(const Case& c, Index rows) {
  Scene scene{c.window, c.inputs};
  scene.window.spans[0].rows = static_cast<int>(rows);
  for (const auto& [key, state] : c.states) {
    if (key.first == c.evidence->history()[c.window.spans[0].node].parent) scene.states[key] = state;
  }
  return {*c.evidence, std::move(scene)};
}

bool concerns(const Rival& rival, Site site) {
  const Site seen = site.part == kAsRead ? Site(site.stage) : site;
  return !rival.site || *rival.site == site || std::ranges::count(rival.watches, seen) > 0;
}

// A part of a tensor in its place at the top of the whole, for as long as an edit takes.
class InWhole {
 public:
  InWhole(Matrix& part, const Matrix& whole, bool& fits) : part_(part), fits_(fits), rows_(whole.rows()) {
    fits_ = fits_ && part.cols() == whole.cols() && part.rows() <= whole.rows();
    if (!fits_) return;
    value = whole;
    value.topRows(part.rows()) = part;
  }
  InWhole(const InWhole&) = delete;
  InWhole& operator=(const InWhole&) = delete;
  ~InWhole() {
    fits_ = fits_ && value.rows() == rows_ && value.cols() == part_.cols();
    if (fits_) part_ = value.topRows(part_.rows());
  }

  Matrix value;

 private:
  Matrix& part_;
  bool& fits_;
  Index rows_;
};

}  // namespace

// What each operation was given in an exact replay of all the rows.
class Preview::Wholes {
 public:
  Wholes(const Case& c, Stage target) : segment_(c.window.segments(c.evidence->history()).at(0)) {
    const auto keep = [&](Site site, Rival::Subject subject, const LaneView& lane) {
      if (input_.size() == 0 && c.window.part != Window::embed) {
        input_ = lane.input();
        if (c.inputs[0].before_last) before_last_ = lane.before_last();
      }
      Given& given = given_[{site, subject.index()}];
      if (++given.calls == 1) std::visit([&](const auto* each) { note(given, *each); }, subject);
    };
    replay(c, {.lanes = 0, .edit = keep, .only = target});
  }

  // Returns false if the edit could not be made.
  bool edit(const Rival& rival, Rival::Subject subject, const LaneView& lane, double factor) const {
    const LaneView view{lane.site, [this] { return input_; }, [this] { return before_last_; }, lane.rounding,
                        lane.notes};
    const auto found = given_.find({lane.site, subject.index()});
    if (found == given_.end()) return false;
    const Given& given = found->second;
    const Apply apply = [&](Rival::Subject whole) { rival.edit(whole, view, factor); };
    if (given.calls == 1 || (given.a.size() == 0 && !given.rotation && !given.mask))
      return std::visit([&](auto* each) { return change(*each, given, apply); }, subject);

    // It comes once for each head or expert. A factor is the same for all, and so is what a head is spared.
    if (!reference::as<reference::Result>(subject) || !rival.watches.empty()) return false;
    if (rival.cause == Cause::scale && rival.fitted && !rival.tell) {
      apply(subject);
      return true;
    }
    if (lane.site.stage != Stage::attn) return false;
    Matrix value = given.a;
    reference::Result first{value, given.b};
    apply(&first);
    return std::ranges::equal(reference::elements(value), reference::elements(given.a));
  }

 private:
  using Apply = std::function<void(Rival::Subject)>;

  struct Given {
    int calls = 0;
    Matrix a, b;
    std::optional<reference::Rotation> rotation;
    std::optional<reference::Mask> mask;
  };

  static void note(Given& given, const reference::Result& r) {
    std::tie(given.a, given.b) = std::tie(r.value, r.input);
  }
  static void note(Given& given, const reference::Terms& t) {
    std::tie(given.a, given.b) = std::tie(t.a, t.b);
  }
  static void note(Given& given, const reference::Product& p) { given.a = p.input; }
  static void note(Given& given, const reference::Decay& d) { given.a = d.value; }
  static void note(Given& given, const reference::StateRead& s) { given.a = s.value; }
  static void note(Given& given, const reference::StateWritten& s) { given.a = s.value; }
  static void note(Given& given, const reference::Rotation& r) { given.rotation = r; }
  void note(Given& given, const reference::Mask& m) const {
    given.mask.emplace(reference::Mask{segment_, m.length, m.begin, m.end, m.reach, m.padding, m.chunked});
  }
  template <class Setting>
  static void note(Given&, const Setting&) {}

  // Calls edit(a, b) with the two parts in their wholes.
  template <class Edit>
  static bool in_wholes(Matrix& a, Matrix& b, const Given& given, Edit edit) {
    bool fits = true;
    if (InWhole one(a, given.a, fits), other(b, given.b, fits); fits) edit(one.value, other.value);
    return fits;
  }
  template <class Make>
  static bool in_whole(Matrix& part, const Given& given, const Apply& apply, Make make) {
    Matrix none;
    return in_wholes(part, none, given, [&](Matrix& whole, Matrix&) {
      auto subject = make(whole);
      apply(&subject);
    });
  }

  static bool change(reference::Result& r, const Given& given, const Apply& apply) {
    Matrix input = r.input;
    return in_wholes(r.value, input, given, [&](Matrix& a, Matrix& b) {
      reference::Result whole{a, b};
      apply(&whole);
    });
  }
  static bool change(reference::Terms& t, const Given& given, const Apply& apply) {
    return in_wholes(t.a, t.b, given, [&](Matrix& a, Matrix& b) {
      reference::Terms whole{a, b, t.names};
      apply(&whole);
    });
  }
  static bool change(reference::Product& p, const Given& given, const Apply& apply) {
    return in_whole(p.input, given, apply, [&](Matrix& x) { return reference::Product{p.linear, x}; });
  }
  static bool change(reference::Decay& d, const Given& given, const Apply& apply) {
    return in_whole(d.value, given, apply, [](Matrix& x) { return reference::Decay{x}; });
  }
  bool change(reference::StateRead& s, const Given& given, const Apply& apply) const {
    return in_whole(s.value, given, apply, [&](Matrix& x) { return reference::StateRead{segment_, x}; });
  }
  bool change(reference::StateWritten& s, const Given& given, const Apply& apply) const {
    return in_whole(s.value, given, apply, [&](Matrix& x) { return reference::StateWritten{segment_, x}; });
  }
  static bool change(reference::Rotation& r, const Given& given, const Apply& apply) {
    const size_t rows = r.positions.size();
    r = given.rotation.value();
    apply(&r);
    r.positions.resize(rows);
    r.ends.resize(std::min(rows, r.ends.size()));
    return true;
  }
  static bool change(reference::Mask& m, const Given& given, const Apply& apply) {
    reference::Mask whole = given.mask.value();
    apply(&whole);
    whole.begin.resize(m.begin.size());
    whole.end.resize(m.end.size());
    if (std::ranges::max(whole.end) > m.length) return false;  // it shows later tokens
    std::tie(m.begin, m.end, m.reach, m.padding, m.chunked) =
        std::tie(whole.begin, whole.end, whole.reach, whole.padding, whole.chunked);
    return true;
  }
  template <class Setting>
  static bool change(Setting& setting, const Given&, const Apply& apply) {
    apply(&setting);
    return true;
  }

  reference::Segment segment_;
  Matrix input_, before_last_;
  std::map<std::pair<Site, size_t>, Given> given_;  // by the kind of subject
};

std::unique_ptr<Preview> Preview::of(const Trial& trial) {
  const Case& c = trial.first_span();
  const NodeRows& target = trial.target();
  if (c.window.part == Window::embed || c.evidence->model.is_lazy() || !c.window.last_only.empty() ||
      c.window.spans.size() > 1 || target.check.stage->is_state())
    return nullptr;
  const Matrix z = target.z();
  for (Index rows = kFewestRows; kLeastSaving * rows <= target.rows; rows *= 2) {
    if (rows * z.cols() < kFewestElements || !(z.topRows(rows).cwiseAbs2().mean() >= kPlainlyWrong)) continue;
    auto preview = std::make_unique<Preview>(trial, rows);
    // The step's traced states may have steered those rows, and the short replay lacks some of them.
    const Matrix exact = target.exact().topRows(rows);
    if ((preview->short_trial_.target().exact() - exact).squaredNorm() <=
        kSameReplayShare * (target.engine().topRows(rows) - exact).squaredNorm())
      return preview;
    break;
  }
  return nullptr;
}

Preview::Preview(const Trial& trial, Index rows)
    : trial_(trial),
      short_case_(first_rows_of(trial.first_span(), rows)),
      short_trial_(short_case_, trial.target().check.stage->id),
      wholes_(std::make_unique<Wholes>(trial.first_span(), trial.target().check.stage->id.stage)) {}

Preview::~Preview() = default;

// Without a site of its own, it also sees what the rival watches.
Rival Preview::on_first_rows(const Rival& rival, char& is_unfit) const {
  is_unfit = rival.piece > 0 || rival.extent || rival.second || (rival.declare && !rival.watches.empty());
  return {.cause = rival.cause,
          .site = rival.declare ? rival.site : std::nullopt,
          .apply =
              [this, &rival, &is_unfit](Rival::Subject subject, const LaneView& lane, double factor) {
                if (!is_unfit && concerns(rival, lane.site))
                  is_unfit = !wholes_->edit(rival, subject, lane, factor);
              },
          .fitted = rival.fitted,
          .declare = rival.declare,
          .starts = rival.starts};
}

std::optional<Matrix> Preview::predict(const Rival& rival, double factor) const {
  char is_unfit = 0;
  const Rival own = on_first_rows(rival, is_unfit);
  Matrix rows = short_trial_.predict(Trial::Screened{&own, factor, 0});
  return is_unfit ? std::nullopt : std::optional(std::move(rows));
}

std::vector<Trial::Screened> Preview::screen(std::span<const Rival> rivals) const {
  std::vector<char> is_unfit(rivals.size());
  std::vector<Rival> own(rivals.size());
  for (size_t i = 0; i < rivals.size(); ++i) own[i] = on_first_rows(rivals[i], is_unfit[i]);

  std::vector<Trial::Screened> all;
  const std::vector<Trial::Screened> roughly = short_trial_.screen(own);
  std::vector<char> goes_on = is_unfit;
  for (const Trial::Screened& each : roughly) {
    const auto i = each.rival - own.data();
    if (each.misfit < kRuledOutShare) goes_on[i] = 1;
    if (!goes_on[i]) all.push_back({&rivals[i], each.factor, each.misfit});
  }
  std::vector<const Rival*> left;
  for (size_t i = 0; i < rivals.size(); ++i) {
    if (goes_on[i]) left.push_back(&rivals[i]);
  }
  std::ranges::copy(trial_.screen(left), std::back_inserter(all));
  std::ranges::stable_sort(all, {}, &Trial::Screened::misfit);
  return all;
}

}  // namespace firstdiff
