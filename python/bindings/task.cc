#include "task.h"

namespace tiffin::python {
namespace {

Task consume(Task& task) {
  if (!task.run) throw nb::value_error("a task runs once");
  return {task.client, std::exchange(task.run, nullptr)};
}

class PythonJob {
 public:
  PythonJob(Task task, Seconds timeout) : task_(std::make_unique<Task>(std::move(task))) {
    const auto job_timeout = interruptible_options(timeout).timeout;
    const auto body = [task = task_.get()](const CallOptions& options) -> Result<Task::Finish> {
      return task->run(task->client, options);
    };
    job_.emplace(
        value_or_raise(without_gil([&] { return task_->client.submit(body, job_timeout); })));
  }

  // Once the job has ended, this also releases the Python buffers that it borrowed.
  bool wait(Seconds timeout) {
    constexpr std::chrono::milliseconds kSignalInterval{100};
    using Clock = std::chrono::steady_clock;
    const Clock::time_point deadline =
        Clock::now() + (timeout ? duration_of(*timeout, "timeout") : 2 * kMaxTimeout);
    while (!job().done()) {
      const Clock::duration remaining = deadline - Clock::now();
      if (remaining.count() <= 0) return false;
      without_gil(
          [&] { return job().wait_for(std::min<Clock::duration>(remaining, kSignalInterval)); });
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }
    collect_result();
    return true;
  }

  nb::object result() {
    // Another thread may be in collect_result(), with the GIL released.
    while (wait(std::nullopt) && !outcome_.is_valid()) without_gil([] { ::sched_yield(); });
    if (!failed_) return outcome_;
    PyErr_SetObject(outcome_.type().ptr(), outcome_.ptr());
    throw nb::python_error();
  }

  void cancel() {
    without_gil([&] { job().cancel(); });
    collect_result();
  }

  int descriptor() { return value_or_raise(job().descriptor()); }

 private:
  Job<Result<Task::Finish>>& job() { return job_.value(); }

  void collect_result() {
    const std::unique_ptr<Task> task = std::move(task_);
    if (!task) return;
    try {
      outcome_ = value_or_raise(job().take())();
    } catch (const nb::python_error& error) {
      failed_ = true;
      outcome_ = nb::borrow(error.value());
    }
  }

  std::unique_ptr<Task> task_;  // Declared before `job_`, whose destructor may still use it.
  std::optional<Job<Result<Task::Finish>>> job_;
  nb::object outcome_;
  bool failed_ = false;
};

}  // namespace

void bind_tasks(nb::module_& module) {
  nb::class_<PythonJob>(module, "Job")
      .def("wait", &PythonJob::wait, kAnyOrNone)
      .def("result", &PythonJob::result)
      .def("cancel", &PythonJob::cancel)
      .def("descriptor", &PythonJob::descriptor);

  nb::class_<Task>(module, "Task")
      .def(
          "run",
          [](Task& self, Seconds timeout) {
            const Task task = consume(self);
            const CallOptions options = interruptible_options(timeout);
            return without_gil([&] { return task.run(task.client, options); })();
          },
          kAnyOrNone)
      .def(
          "submit",
          [](Task& self, Seconds timeout) { return new PythonJob(consume(self), timeout); },
          kAnyOrNone);
}

}  // namespace tiffin::python
