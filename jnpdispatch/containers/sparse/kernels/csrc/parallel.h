// Running numbered tasks on several threads. No result may depend on which thread takes which.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>

namespace jnpdispatch {

// In multiply-adds. Waking a thread takes about as long as this much work.
constexpr int64_t kWorkPerThread = 1 << 16;

class Pool {
 public:
  using Launch = std::function<void(std::function<void()>)>;

  Pool() = default;  // the calling thread alone
  Pool(int64_t threads, Launch launch) : threads_(threads), launch_(std::move(launch)) {}

  int64_t ThreadsFor(int64_t work) const {
    return std::max<int64_t>(1, std::min(threads_, work / kWorkPerThread));
  }

  // Calls task(i, worker) for each i below count, with worker below ThreadsFor(work).
  //
  // The caller works too, and waits only for tasks that have begun. So a busy pool cannot block it.
  void Run(int64_t count, int64_t work, const std::function<void(int64_t, int64_t)>& task) const {
    const int64_t workers = std::min(count, ThreadsFor(work));
    if (workers <= 1) {
      for (int64_t i = 0; i < count; ++i) task(i, 0);
      return;
    }
    auto job = std::make_shared<Job>(count, &task);
    for (int64_t worker = 1; worker < workers; ++worker) {
      launch_([job, worker] { job->Help(worker); });
    }
    job->Work(0);
    while (job->finished.load(std::memory_order_acquire) < count) std::this_thread::yield();
    if (job->error) std::rethrow_exception(job->error);
  }

  // Calls task(item, pool). Many items are shared out whole, and each of a few has every thread.
  template <typename F>
  void RunBatch(int64_t count, int64_t work, F task) const {
    if (count >= 4 * ThreadsFor(work)) {
      return Run(count, work, [&](int64_t item, int64_t) { task(item, Pool()); });
    }
    for (int64_t item = 0; item < count; ++item) task(item, *this);
  }

 private:
  struct Job {
    Job(int64_t count, const std::function<void(int64_t, int64_t)>* task)
        : count(count), task(task) {
      std::fegetenv(&environment);
    }

    void Work(int64_t worker) {
      for (int64_t i; (i = next.fetch_add(1)) < count;) {
        try {
          (*task)(i, worker);
        } catch (const std::exception&) {  // for the caller to throw
          if (!failed.exchange(true)) error = std::current_exception();
        }
        finished.fetch_add(1, std::memory_order_release);
      }
    }

    // A helper treats subnormal numbers as the caller does.
    void Help(int64_t worker) {
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&environment);
      Work(worker);
      std::fesetenv(&own);
    }

    const int64_t count;
    const std::function<void(int64_t, int64_t)>* task;  // dangles once every task has finished
    std::fenv_t environment;
    std::atomic<int64_t> next{0}, finished{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error;
  };

  int64_t threads_ = 1;
  Launch launch_;
};

}  // namespace jnpdispatch
