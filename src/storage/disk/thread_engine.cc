// The fallback I/O engine for hosts without io_uring. It does blocking I/O on a thread pool.
#include "storage/disk/io_queue.h"
#include "util/thread.h"

namespace tiffin::disk {
namespace {

struct ThreadEngine final : IoEngine {
  ~ThreadEngine() override {
    for (Thread& thread : threads) thread.join();
  }

  std::vector<Thread> threads;
};

}  // namespace

void run_blocking_io(IoQueue& queue, File& file) {
  while (std::unique_ptr<Operation> operation = queue.wait_and_start()) {
    const bool ok = file.transfer_all(operation->direction(), operation->memory_left(),
                                      operation->offset_left());
    queue.finish(std::move(operation), ok);
  }
}

Result<std::unique_ptr<IoEngine>> start_thread_engine(IoQueue& queue, File& file) {
  auto engine = std::make_unique<ThreadEngine>();
  while (engine->threads.size() < IoQueue::kDepth / 2) {
    Result<Thread> thread = start_thread("tiffin-io", [&] { run_blocking_io(queue, file); });
    if (!thread.ok() && engine->threads.empty()) return thread.error();
    if (!thread.ok()) break;
    engine->threads.push_back(std::move(*thread));
  }
  return engine;
}

}  // namespace tiffin::disk
