// Redirects the state folder, so that the tests' nodes write no tokens or records to the real home.
#include <cstdlib>

#include "support.h"

namespace tiffin::test {
namespace {

class UserFolders : public ::testing::Environment {
 public:
  void SetUp() override {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no test has started a thread yet.
    ::setenv("XDG_STATE_HOME", folder_.emplace().path().c_str(), 1);
  }
  void TearDown() override { folder_.reset(); }

 private:
  std::optional<TemporaryFolder> folder_;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): GoogleTest registers tests so too.
const auto* const kUserFolders = ::testing::AddGlobalTestEnvironment(new UserFolders);

}  // namespace
}  // namespace tiffin::test
