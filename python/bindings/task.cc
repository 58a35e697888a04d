#include "task.h"

namespace tiffin::python {
namespace {

Task take(Task& task) {
  if (!task.run) throw nb::value_error("a task runs once");
  return {task.client, std::exchange(task.run, nullptr)};
}

class PythonJob {
 public:
  PythonJob(Task task, Seconds timeout) : task_(std::make_unique<Task>(std::move(task))) {
    const auto limit = blocking_call(timeout).timeout;
    const auto body = [task = task_.get()](const CallOptions& options) -> Result<Task::Finish> {
      return task->run(task->client, options);
    };
    job_.emplace(value_of(without_gil([&] { return task_->client.submit(body, limit); })));
  }

  // Once the job has ended, this also gives its buffers back.
  bool wait(Seconds timeout) {
    constexpr std::chrono::milliseconds kSignalInterval{100};
    using Clock = std::chrono::steady_clock;
    const Clock::time_point until =
        Clock::now() + (timeout ? duration_of(*timeout, "timeout") : 2 * kMaxTimeout);
    while (!job().done()) {
      const Clock::duration left = until - Clock::now();
      if (left.count() <= 0) return false;
      without_gil([&] { return job().wait_for(std::min<Clock::duration>(left, kSignalInterval)); });
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }
    settle();
    return true;
  }

  nb::object result() {
    // Another thread may be in settle(), without the GIL.
    while (wait(std::nullopt) && !outcome_.is_valid()) without_gil([] { ::sched_yield(); });
    if (!failed_) return outcome_;
    PyErr_SetObject(outcome_.type().ptr(), outcome_.ptr());
    throw nb::python_error();
  }

  void cancel() {
    without_gil([&] { job().cancel(); });
    settle();
  }

  int descriptor() { return value_of(job().descriptor()); }

 private:
  Job<Result<Task::Finish>>& job() { return job_.value(); }

  void settle() {
    const std::unique_ptr<Task> task = std::move(task_);
    if (!task) return;
    try {
      outcome_ = value_of(job().take())();
    } catch (const nb::python_error& error) {
      failed_ = true;
      outcome_ = nb::borrow(error.value());
    }
  }

  std::unique_ptr<Task> task_;  // Before the job, which uses it until it is destroyed.
  std::optional<Job<Result<Task::Finish>>> job_;
  nb::object outcome_;
  bool failed_ = false;
};

}  // namespace

void bind_tasks(nb::module_& module) {
  nb::class_<PythonJob>(module, "Job")
      .def("wait", &PythonJob::wait, nb::arg().none())
      .def("result", &PythonJob::result)
      .def("cancel", &PythonJob::cancel)
      .def("descriptor", &PythonJob::descriptor);

  nb::class_<Task>(module, "Task")
      .def(
          "run",
          [](Task& self, Seconds timeout) {
            const Task task = take(self);
            const CallOptions options = blocking_call(timeout);
            return without_gil([&] { return task.run(task.client, options); })();
          },
          nb::arg().none())
      .def(
          "submit", [](Task& self, Seconds timeout) { return new PythonJob(take(self), timeout); },
          nb::arg().none());
}

}  // namespace tiffin::python
