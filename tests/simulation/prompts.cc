#include "prompts.h"

#include "tiffin/kv.h"

namespace tiffin::simulation {
namespace {

constexpr std::size_t kBlocks = 4;
constexpr std::size_t kPageBytes = 1024;
constexpr std::uint32_t kBlockTokens = 16;

// Each bit of the number chooses one block's tokens.
struct EnginePrompt {
  explicit EnginePrompt(std::size_t number)
      : layout(
            *kv::Layout::create("model", "", {{"kv", {0}, "uint8", kBlockTokens, {kPageBytes}}})) {
    transfer.page_tables.emplace_back();
    for (std::size_t block = 0; block < kBlocks; ++block) {
      const std::size_t prefix = (number % (2U << block)) + (block << kBlocks);
      tokens.insert(tokens.end(), kBlockTokens, static_cast<kv::Token>(prefix));
      kv.append(kPageBytes, static_cast<char>(prefix + 1));
      transfer.page_tables[0].push_back(static_cast<kv::PageId>(block));
    }
  }

  kv::Prompt prompt() const { return *kv::Prompt::create(layout, tokens); }
  kv::Pages pages_in(std::string& memory, bool is_shared) const {
    const kv::PagedTensor tensor{
        target_of(memory).data, 1, {{kBlocks, kPageBytes}, {kPageBytes, 1}}};
    return *kv::Pages::create(layout, {{{tensor}, 0, is_shared}});
  }

  kv::Layout layout;
  std::vector<kv::Token> tokens;
  std::string kv;
  kv::Transfer transfer;
};

}  // namespace

void prepare_prompts() { static_cast<void>(EnginePrompt(0).prompt().keys(0, 0)); }

void save_prompt(RecordingClient& client, std::size_t number) {
  EnginePrompt engine(number);
  static_cast<void>(client.timed("a save", [&](const CallOptions& call) {
    return kv::save(client.client_for({std::string(kPromptNamespace)}), engine.prompt(),
                    engine.pages_in(engine.kv, false), engine.transfer, {.wait_for_room = false},
                    call);
  }));
}

std::size_t load_prompt(RecordingClient& client, std::size_t number, bool is_shared) {
  EnginePrompt engine(number);
  const Client store = client.client_for({std::string(kPromptNamespace)});
  const kv::Prompt prompt = engine.prompt();
  const Result<kv::LeasedPrefix> leased =
      client.timed("a lease of a prompt",
                   [&](const CallOptions& call) { return kv::lease(store, prompt, 2s, {}, call); });
  if (!leased.ok() || leased->tokens == 0) return 0;
  engine.transfer.stop = leased->tokens;
  std::string memory(engine.kv.size(), '\0');
  const Result<kv::Moved> moved = client.timed("a load", [&](const CallOptions& call) {
    return kv::load_blocks(store, engine.pages_in(memory, is_shared),
                           *kv::plan_load(prompt, engine.transfer),
                           {.leased = true, .locations = leased->locations}, call);
  });
  std::size_t loaded = 0;
  for (std::size_t block = 0; moved.ok() && block < moved->done.size(); ++block) {
    if (!moved->done[block]) continue;
    ++loaded;
    const std::size_t at = block * kPageBytes;
    if (memory.compare(at, kPageBytes, engine.kv, at, kPageBytes) != 0)
      client.history().violate("a read is not exact",
                               fmt::format("block {} of prompt {}", block, number));
  }
  return loaded;
}

}  // namespace tiffin::simulation
