// Runs the llama.cpp engine through the command line.
#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "core/temp_dir.h"
#include "tests/core/edit.h"
#include "tests/support/support.h"

namespace firstdiff::test {

namespace fs = std::filesystem;
using nlohmann::json;
using testing::HasSubstr;

inline fs::path stored(const std::string& oracle) {
  return fixtures_dir() / "oracles" / oracle / "model.gguf";
}

// The model's file, with one run of its F32 weights changed.
inline std::string changed(const Model& model, std::span<const double> weights, double (*change)(double)) {
  std::string before, after;
  for (const double weight : weights) {
    before += bytes_of(static_cast<float>(weight));
    after += bytes_of(static_cast<float>(change(weight)));
  }
  std::string file = read_file(model.path);
  return file.replace(file.find(before), before.size(), after);
}

struct Outcome {
  int status;
  json report;
  std::string errors;

  bool is_b9222() const {
    return report.at("engine").at("device").get<std::string>().ends_with("ggml 0.12.0");
  }
  std::vector<std::string> conventions() const { return report.at("engine").at("conventions"); }
  double worst_score() const { return report.at("worst_passing").at("score"); }
  std::string first() const {
    if (!report.is_object()) return errors;
    const json& found = report.at("first");
    if (found.is_null()) return "nothing";
    return fmt::format("step {}, sequence {}, layer {}, {}", found["step"].dump(), found["seq"].dump(),
                       found["layer"].dump(), found["stage"].dump());
  }
};

class Llama : public testing::Test {
 protected:
  void SetUp() override {
    if (!fs::exists(build_dir() / "lib/firstdiff/llama.cpp.so"))
      GTEST_SKIP() << "the llama.cpp engine is not built: ./dev llama PREFIX builds it";
  }

  fs::path write(const std::string& name, const std::string& content) const {
    write_file(dir_.path() / name, content);
    return dir_.path() / name;
  }

  // The later runs use a llama.cpp with this one of the alterations in alterations.cpp.
  void alter(const std::string& alteration) {
    environment_ = fmt::format("ALTERATION={} LD_PRELOAD='{}/tests/libllama_alterations.so'", alteration,
                               build_dir().string());
  }

  void set_environment(const std::string& assignments) { environment_ = assignments; }

  Outcome run(const fs::path& model, const std::string& arguments = "") const {
    const fs::path out = dir_.path() / "stdout", err = dir_.path() / "stderr";
    const int status = std::system(fmt::format("OMP_NUM_THREADS=1 {} '{}/bin/firstdiff' run --json --engine "
                                               "llama.cpp --model '{}' {} >'{}' 2>'{}'",
                                               environment_, build_dir().string(), model.string(), arguments,
                                               out.string(), err.string())
                                       .c_str());
    return {WEXITSTATUS(status), json::parse(read_file(out), nullptr, false), read_file(err)};
  }

  fs::path made(const std::string& preset) const {
    const fs::path folder = dir_.path() / preset;
    const std::string command = fmt::format("'{}/bin/firstdiff' make-model {} '{}' >/dev/null",
                                            build_dir().string(), preset, folder.string());
    EXPECT_EQ(std::system(command.c_str()), 0) << command;
    return folder / "model.gguf";
  }

  // By the llama-quantize with which the tests were built.
  static bool can_quantise() { return fs::exists(fs::path(FIRSTDIFF_LLAMA) / "bin/llama-quantize"); }
  fs::path quantised(const fs::path& source, const std::string& type) const {
    fs::path file = dir_.path() / (type + ".gguf");
    const std::string command = fmt::format("'{}/bin/llama-quantize' '{}' '{}' {} 1 >/dev/null 2>&1",
                                            FIRSTDIFF_LLAMA, source.string(), file.string(), type);
    EXPECT_EQ(std::system(command.c_str()), 0) << command;
    return file;
  }

  std::string steps(const std::string& list) const {
    return fmt::format("--scenario '{}'", write("steps.json", R"({"steps": [)" + list + "]}").string());
  }

  Outcome expect_pass(const fs::path& model, const std::string& arguments) const {
    SCOPED_TRACE(model.string() + " " + arguments);
    Outcome outcome = run(model, arguments);
    EXPECT_EQ(outcome.status, 0) << outcome.errors << outcome.report.dump(1);
    if (outcome.status == 0) {
      EXPECT_EQ(outcome.report["coverage"]["tensors_tapped"], outcome.report["coverage"]["tensors"]);
    }
    return outcome;
  }

  static void expect_refusal(const Outcome& outcome, const std::string& reason, const std::string& advice) {
    EXPECT_EQ(outcome.status, 2) << outcome.report.dump(1);
    EXPECT_THAT(outcome.errors, testing::AllOf(HasSubstr(reason), HasSubstr(advice)));
  }

 private:
  TempDir dir_;
  std::string environment_;
};

}  // namespace firstdiff::test
