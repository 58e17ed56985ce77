#include <filesystem>

#include <tessera/runtime/job/job.h>
#include <tessera/runtime/job/rank_variables.h>
#include <tessera/runtime/launch/launcher.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>
#include <tessera/testing/ranks.h>

namespace tessera::testing {
namespace {

/// Tells a rank which test is its own, since doctest's filters are only patterns.
const char* const kTestVariable = "TESSERA_TEST_CASE";

int assertions = 0;

[[noreturn]] void fail_rank(const std::string& cause) {
  std::fflush(nullptr);
  std::_Exit(run_main([&] { detail::fail("{}", cause); }));
}

/// A rank's reporter: it prints nothing, and turns the first failure into the job's.
class RankReporter final : public doctest::IReporter {
 public:
  explicit RankReporter(const doctest::ContextOptions& /*options*/) {}

  void log_assert(const doctest::AssertData& data) override {
    ++assertions;
    if (data.m_failed && (data.m_at & doctest::assertType::is_warn) == 0) {
      const bool expected_throw = !data.m_threw && data.m_decomp.size() == 0;
      fail_at(data.m_file, data.m_line,
              fmt::format("{}( {} ) {}", doctest::assertString(data.m_at), data.m_expr,
                          data.m_threw     ? fmt::format("threw {}", data.m_exception.c_str())
                          : expected_throw ? "did not throw"
                                           : fmt::format("is false: {}", data.m_decomp.c_str())));
    }
  }

  void log_message(const doctest::MessageData& data) override {
    if ((data.m_severity & doctest::assertType::is_warn) == 0) {
      fail_at(data.m_file, data.m_line, data.m_string.c_str());
    }
    fmt::print("{}\n", data.m_string.c_str());
  }

  void test_case_exception(const doctest::TestCaseException& error) override {
    // An exception that leaves a SUBCASE is reported without its text. `run_as_rank` will catch it.
    if (!error.is_crash && std::uncaught_exceptions() == 0) {
      fail_rank(error.error_string.c_str());
    }
  }

  void report_query(const doctest::QueryData& /*data*/) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_start(const doctest::TestCaseData& /*data*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*data*/) override {}
  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*signature*/) override {}
  void subcase_end() override {}
  void test_case_skipped(const doctest::TestCaseData& /*data*/) override {}

  static std::string contexts(int count, const std::function<std::string(int)>& text_of) {
    std::string text;
    for (int index = 0; index < count; ++index) {
      text += "\n  with " + text_of(index);
    }
    return text;
  }

 private:
  [[noreturn]] static void fail_at(const char* file, int line, const std::string& text) {
    fail_rank(fmt::format("{}:{}: {}{}", file, line, text,
                          contexts(get_num_active_contexts(), [](int index) {
                            std::ostringstream stream;
                            get_active_contexts()[index]->stringify(&stream);
                            return stream.str();
                          })));
  }
};

DOCTEST_REGISTER_REPORTER("tessera-rank", 1, RankReporter);

void run_as_rank(void (*body)(const World& world)) {
  try {
    const bool uses_gloo = detail::environment_variable("TESSERA_TEST_BACKEND") == "gloo";
    const bool uses_gpu = detail::environment_variable("TESSERA_TEST_DEVICE") == "cuda";
    auto backend = uses_gloo ? BackendKind::Gloo : BackendKind::Auto;
    if (uses_gpu && detail::environment_variable("TESSERA_TEST_BACKEND") == "nccl") {
      // NCCL lets ranks share a GPU if each poses as a host of its own.
      setenv("NCCL_HOSTID", fmt::format("rank-{}", detail::read_rank_variables().rank).c_str(), 1);
      backend = BackendKind::Nccl;
    }
    const auto world = World::from_environment({.backend = backend,
                                                .device = uses_gpu ? c10::kCUDA : c10::kCPU,
                                                .timeout = std::chrono::seconds(60),
                                                .threads = 1});
    manual_seed(0);
    body(world);
    world.barrier();
  } catch (const std::exception& error) {
    fail_rank("the test threw: " + detail::message_of(error) +
              RankReporter::contexts(RankReporter::get_num_stringified_contexts(), [](int index) {
                return RankReporter::get_stringified_contexts()[index].c_str();
              }));
  }
  if (assertions == 0) {
    fail_rank("the test asserted nothing");
  }
}

}  // namespace

void run_on_ranks(std::initializer_list<int> rank_counts, void (*body)(const World& world)) {
  const auto& test = *doctest::getContextOptions()->currentTest;
  const auto identity = fmt::format("{}:{}", test.m_file.c_str(), test.m_line);
  if (const char* wanted = std::getenv(kTestVariable)) {
    if (identity == wanted) {
      run_as_rank(body);
    }
    return;
  }
  std::string filter = test.m_name;
  std::ranges::replace_if(filter, [](char letter) { return letter == ',' || letter == '\\'; }, '?');
  const std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe"),
                                         "--test-case=" + filter, "--reporters=tessera-rank",
                                         "--no-skip"};
  for (const int ranks : rank_counts) {
    const auto failure = detail::launch(
        command, {.ranks = ranks, .environment = {fmt::format("{}={}", kTestVariable, identity)}});
    const auto report = failure ? fmt::format("on {} ranks, {}", ranks, failure->cause) : "";
    CHECK_MESSAGE(!failure.has_value(), report);
  }
}

}  // namespace tessera::testing
