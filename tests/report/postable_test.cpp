// What is taken out of a report before it is posted.
#include "harness/report/postable.h"

#include <gtest/gtest.h>

namespace firstdiff {
namespace {

std::string as_posted(const std::string& message) {
  Report report;
  report.scenarios.push_back({.first = Finding{.message = message}});
  return postable(report, {}).scenarios[0].first.value().message;
}

TEST(Postable, APathLosesItsFoldersWhereverItStands) {
  EXPECT_EQ(as_posted(R"(no "/home/a/My Models/x/w.bin" at </home/a/e.cu:7>;/home/a/y)"),
            R"(no ".../w.bin" at <.../e.cu:7>;.../y)");
  EXPECT_EQ(as_posted("3/4 of a/b/c, see https://example.org/a/b"),
            "3/4 of a/b/c, see https://example.org/a/b");
}

TEST(Postable, TokensAreLeftOut) {
  EXPECT_EQ(as_posted("chose token 44 after position 1, not token 7"),
            "chose token ... after position 1, not token ...");
}

}  // namespace
}  // namespace firstdiff
