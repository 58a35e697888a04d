// Fuzzes the parsers of the config file and the token file.
#include "apps/cli/settings.h"

#include <sys/mman.h>
#include <unistd.h>

#include <CLI/CLI.hpp>

#include "fuzz.h"
#include "protocol/transport/secret.h"
#include "util/fd.h"

namespace tiffin::fuzz {
namespace {

class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes)
      : file_(*Fd::open("make a file", [] { return ::memfd_create("input", MFD_CLOEXEC); })) {
    check(::write(file_.get(), bytes.data(), bytes.size()) == std::ssize(bytes), "it is written");
  }

  std::string path() const { return fmt::format("/proc/self/fd/{}", file_.get()); }

 private:
  Fd file_;
};

Seeds config_seeds() {
  return {"\xc3\xa9 = 1\n", "[\n",
          "memory = \"4GiB\"\nsocket = 'run/socket'\nsocket_mode = 0o660\ntls = true\n",
          "max-objects = 1_000\ndisk = [\"a\", \"/b\"]\n[quota]\nteam = \"1GiB\"\n\"a.b\" = 5\n",
          "quota = {a = 1.5e9}\nmemory = 4096 # bytes\nsocket = \"\"\"\\u00e9\"\"\"\n"};
}

// There is one flag of each type that `serve` has. Nothing acts on their values.
void run_config(std::string_view input) {
  const MemoryFile file(input);
  std::string text;
  std::vector<std::string> texts;
  std::uint32_t number = 0;
  CLI::App app;
  CLI::App& command = *app.add_subcommand("serve");
  cli::add_settings(command);
  command.add_option("--memory", text)->type_name("SIZE");
  command.add_option("--socket", text)->type_name("PATH");
  command.add_option("--socket-mode", text)->type_name("OCTAL");
  command.add_option("--max-objects", number);
  command.add_option("--disk", texts)->type_name("DIR");
  command.add_option("--quota", texts)->type_name("NAMESPACE=SIZE");
  command.add_flag("--tls");
  try {
    app.parse("serve --ignore-environment --config " + file.path());
  } catch (const cli::SettingError& bad) {
    check_message(bad.error.message);
  }
}

Seeds token_seeds() {
  return {"\xef\xbb\xbf secret\r\n", std::string("\xff\xfe"
                                                 "s\0e\0\n\0",
                                                 8)};
}

void run_token(std::string_view input) {
  const Result<std::string> token = transport::read_token_file(MemoryFile(input).path());
  if (!accepted(token)) return;
  check(!token->empty() && token->find_first_of("\r\n") == std::string::npos, "it is one line");
  const Result<std::string> secret = transport::secret_of(*token);
  check(!accepted(secret) || !secret->empty(), "a token file never means no token");
}

}  // namespace

std::vector<Target> settings_targets() {
  return {{"config", run_config, config_seeds, 500}, {"token", run_token, token_seeds, 3000}};
}

}  // namespace tiffin::fuzz
