// Implements `tiffin bench` by running the Python package's benchmark, which measures the
// performance that a Python program sees.
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "apps/cli/commands.h"
#include "util/errors.h"

namespace tiffin::cli {
namespace {

Status run_bench(const std::vector<std::string>& arguments) {
  std::error_code ignored;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", ignored);
  // pip installs this program next to the interpreter that has the package.
  const std::filesystem::path sibling_python = self.parent_path() / "python3";
  std::vector<std::string> command_line{
      std::filesystem::exists(sibling_python, ignored) ? sibling_python : "python3", "-m"};
  const bool is_serving = !arguments.empty() && arguments.front() == "serving";
  if (is_serving) {
    command_line.emplace_back("tiffin.bench.serving");
  } else {
    command_line.insert(command_line.end(), {"tiffin.bench", "--program", self});
  }
  command_line.insert(command_line.end(), arguments.begin() + (is_serving ? 1 : 0),
                      arguments.end());
  std::vector<char*> pointers(command_line.size() + 1);
  std::ranges::transform(command_line, pointers.begin(),
                         [](std::string& word) { return word.data(); });
  ::execvp(pointers[0], pointers.data());
  return errno_error("run python3, which `tiffin bench` needs with the tiffin package");
}

}  // namespace

void add_bench(CLI::App& app, Status& status) {
  CLI::App& command =
      *app.add_subcommand("bench", "Benchmark this machine, or an engine with `bench serving`");
  command.prefix_command()->set_help_flag();
  command.callback([&command, &status] { status = run_bench(command.remaining()); });
}

}  // namespace tiffin::cli
